"""Results as an SVG chart: a panel for each workload, and a bar for each contender."""

from collections.abc import Iterator
from html import escape

from results import COLD, FAN_OUT, LONG_LOOP, PRICED, SHORT_LOOP, Figure, Json, contenders, shown

PANELS = (SHORT_LOOP, LONG_LOOP, PRICED, FAN_OUT, COLD)
WIDTH, NAMES, MAX_BAR, ROW, HEADING = 420, 130, 220, 20, 50
OURS, FLOOR, PEER = "#1f6feb", "#d0d7de", "#8c959f"


def chart(results: Json) -> str:
    height = HEADING + ROW * len(contenders(results))
    size = f'width="{2 * WIDTH}" height="{(len(PANELS) + 1) // 2 * height + ROW}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        "<title>What each framework adds to a model call. Shorter is better.</title>",
        f'<rect {size} fill="white"/>',
    ]
    for place, figure in enumerate(PANELS):
        lines.append(f'<g transform="translate({place % 2 * WIDTH} {place // 2 * height})">')
        lines += [*_panel(results, figure), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def _panel(results: Json, figure: Figure) -> Iterator[str]:
    values = {name: figure.of(results, name) for name in contenders(results)}
    measured = {name: value for name, value in values.items() if not isinstance(value, str)}
    title = f'<tspan font-weight="bold">{figure.title}</tspan>, {figure.unit}'
    yield f'<text x="{NAMES}" y="{HEADING - 14}" font-size="13">{title}</text>'
    for row, name in enumerate(sorted(values, key=lambda name: measured.get(name, float("inf")))):
        top = HEADING + row * ROW
        length = MAX_BAR * measured.get(name, 0) / max(measured.values())
        colour = OURS if name.startswith("covey") else FLOOR if "floor" in name else PEER
        yield f'<text x="{NAMES - 8}" y="{top + 11}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{NAMES}" y="{top}" width="{length:.1f}" height="14" fill="{colour}"/>'
        label = escape(shown(values[name]))
        yield f'<text x="{NAMES + length + 5:.1f}" y="{top + 11}">{label}</text>'
