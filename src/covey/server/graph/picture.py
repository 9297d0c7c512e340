"""A graph as SVG. The page's stylesheet gives it its colours, by class."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from markupsafe import Markup

from covey.server.graph.layout import Cell, Link, Size, lay_out
from covey.types.values import Json, clip

# Sizes for 13px text. The browser chooses the font, so the character width is generous.
CHARACTER, LINE = 7.2, 16
HEIGHT, PADDING, TITLE = 34, 14, 26
MAX_LABEL_LENGTH = 44
TIP = 6


@dataclass(frozen=True, slots=True)
class _Part:
    size: Size
    markup: Markup
    """Drawn from its top left corner."""


def svg(graph: Json) -> Markup:
    whole = _contents(graph, None)
    width, height = (round(each) + 2 * PADDING for each in whole.size)
    return Markup(
        '<svg class="graph" role="group" aria-label="The workflow, and the path that was taken" '
        'width="{0}" height="{1}" viewBox="-{2} -{2} {0} {1}">{3}</svg>'
    ).format(width, height, PADDING, whole.markup)


def _contents(graph: Json, box: str | None) -> _Part:
    """Lay out one box. A nested box counts as one large node, and arrows stop at its edge."""
    nodes = {each["id"]: each for each in graph["nodes"]}
    parts = {id: _node(graph, each) for id, each in nodes.items() if each["box"] == box}

    def here(id: str | None) -> str | None:
        return id if id is None or id in parts else here(nodes[id]["box"])

    arrows: dict[tuple[str, str, str], Json] = {}
    for arrow in graph["arrows"]:
        start, end = here(arrow["start"]), here(arrow["end"])
        if start and end and start != end:
            key = (start, end, clip(arrow["label"], MAX_LABEL_LENGTH))
            arrows[key] = max(arrow, arrows.get(key, arrow), key=lambda each: each["taken"])
    links = [Link(a, b, (_width(text), LINE if text else 0)) for a, b, text in arrows]
    layout = lay_out({id: part.size for id, part in parts.items()}, links)
    drawn = [*map(_arrow, layout.routes, arrows.values())]
    for id, part in parts.items():
        cell = layout.cells[id]
        drawn.append(_moved(part.markup, cell.x - cell.width / 2, cell.y - cell.height / 2))
    return _Part((layout.width, layout.height), Markup().join(drawn))


def _node(graph: Json, node: Json) -> _Part:
    count = f" ({node['steps']})" if node["steps"] > 1 else ""
    label = clip(node["label"], MAX_LABEL_LENGTH) + count
    if node["shape"] == "box":
        inside = _contents(graph, node["id"])
        width = max(inside.size[0], _width(label)) + 2 * PADDING
        height = inside.size[1] + TITLE + PADDING + 4
        markup = Markup(
            '<g class="box {}"><rect width="{:.0f}" height="{:.0f}" rx="8"/>'
            '<text x="10" y="18">{}</text></g>'
        ).format(node["status"], width, height, label)
        contents = _moved(inside.markup, (width - inside.size[0]) / 2, TITLE + 4)
        return _Part((width, height), markup + contents)
    width = _width(label) + 2 * PADDING + 12 * (node["shape"] in ("choice", "person"))
    step = Markup(' data-step="{}"').format(node["step"]) if node["step"] else ""
    markup = Markup(
        '<g class="node {} {}"{}><title>{}: {}</title>{}'
        '<text x="{:.0f}" y="{:.0f}" text-anchor="middle" dominant-baseline="central">{}</text></g>'
    ).format(
        *(node["shape"], node["status"], step, node["label"], node["status"]),
        *(_outline(node["shape"], round(width)), width / 2, HEIGHT / 2, label),
    )
    return _Part((width, HEIGHT), markup)


def _outline(shape: str, width: int) -> Markup:
    if shape not in ("choice", "person"):
        radius = HEIGHT // 2 if shape == "point" else 6
        return Markup('<rect width="{}" height="{}" rx="{}"/>').format(width, HEIGHT, radius)
    half, far = HEIGHT // 2, width - 12
    hexagon = f"12,0 {far},0 {width},{half} {far},{HEIGHT} 12,{HEIGHT} 0,{half}"
    slanted = f"12,0 {width},0 {far},{HEIGHT} 0,{HEIGHT}"
    return Markup('<polygon points="{}"/>').format(hexagon if shape == "choice" else slanted)


def _arrow(route: Sequence[Cell], arrow: Json) -> Markup:
    direction = 1 if route[0].y < route[-1].y else -1
    points = list(_points(route, direction))
    (x, y), state = points[-1], "taken" if arrow["taken"] else "idle"
    points[-1] = (x, y - direction * TIP)
    curves = (
        f"C{ax:.0f},{(ay + by) / 2:.0f} {bx:.0f},{(ay + by) / 2:.0f} {bx:.0f},{by:.0f}"
        for (ax, ay), (bx, by) in pairwise(points)
    )
    line = f"M{points[0][0]:.0f},{points[0][1]:.0f}{''.join(curves)}"
    tip = f"M{x:.0f},{y:.0f}l-4,{-direction * TIP}h8z"
    markup = Markup(
        '<path class="edge {0}{1}" fill="none" d="{2}"/><path class="tip {0}" d="{3}"/>'
    )
    drawn = markup.format(state, " dotted" * arrow["dotted"], line, tip)
    if not arrow["label"]:
        return drawn
    return drawn + Markup(
        '<text class="label {}" x="{:.0f}" y="{:.0f}" text-anchor="middle" '
        'dominant-baseline="central"><title>{}</title>{}</text>'
    ).format(state, route[1].x, route[1].y, arrow["label"], clip(arrow["label"], MAX_LABEL_LENGTH))


def _points(route: Sequence[Cell], direction: int) -> Iterator[tuple[float, float]]:
    """An arrow's points. Each end shifts toward the next point, so that arrows stay apart."""
    first, *between, last = route

    def at_edge(cell: Cell, toward: Cell, side: int) -> tuple[float, float]:
        max_shift = max(cell.width / 2 - 20, 0)
        shift = max(-max_shift, min(max_shift, (toward.x - cell.x) / 4))
        return cell.x + shift, cell.y + side * cell.height / 2

    yield at_edge(first, between[0], direction)
    yield from ((cell.x, cell.y) for cell in between if cell.height or between[1:])
    yield at_edge(last, between[-1], -direction)


def _moved(markup: Markup, x: float, y: float) -> Markup:
    return Markup('<g transform="translate({:.0f},{:.0f})">{}</g>').format(x, y, markup)


def _width(text: str) -> float:
    return CHARACTER * sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
