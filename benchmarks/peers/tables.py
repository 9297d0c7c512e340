"""Results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence

from results import (
    COLD,
    FAN_OUT,
    LONG_LOOP,
    MEMORY,
    PRICED,
    SHORT_LOOP,
    STORED,
    Figure,
    Json,
    contenders,
    median,
    ratios,
    shown,
)

DETAILS = {  # By kind of workload, heading: key in a sample.
    "cold": {"wall s": "process_wall_s", "CPU s": "process_cpu_s", "peak MB": "rss_mb"},
    "loop": {"CPU ms/turn": "cpu_ms", "wall ms/turn": "wall_ms", "gap ms": "gap_ms"},
    "priced": {"CPU ms/turn": "cpu_ms", "wall ms/turn": "wall_ms", "cost $": "usd"},
    "fanout": {"wall s": "wall_s", "CPU s": "cpu_s", "peak MB": "rss_mb"},
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def in_detail(workload: Json) -> str:
    columns = DETAILS[workload["kind"]] | {"disk KB": "disk_kb", "server CPU s": "server_cpu_s"}
    heading, first = next(iter(columns.items()))
    rows = []
    for name, samples in workload["samples"].items():
        if why := workload["failed"].get(name):
            rows.append([name, why])
            continue
        values = [sample[first] for sample in samples]
        spread = f"{shown(min(values))} to {shown(max(values))} in {len(values)}"
        rows.append([name, *(shown(median(workload, name, k)) for k in columns.values()), spread])
    text = table(["contender", *columns, f"range of {heading}"], rows)
    if all(n in workload["samples"] and n not in workload["failed"] for n in ("covey", "floor")):
        text += f"\n\ncovey / floor, {heading}: {_with_quartiles(ratios(workload, first))}"
    return text


def side_by_side(results: Json) -> str:
    figures = (SHORT_LOOP, LONG_LOOP, STORED, PRICED, FAN_OUT, MEMORY, COLD)
    rows = [
        [
            f"`{name}`",
            results["versions"].get(name, ""),
            *(_cell(figure, figure.of(results, name)) for figure in figures),
        ]
        for name in contenders(results)
    ]
    rows.append(["**covey / floor**", "", *(_ratio(figure, results) for figure in figures)])
    return table(["", "Version", *(f"{figure.title}, {figure.unit}" for figure in figures)], rows)


def _cell(figure: Figure, value: float | str) -> str:
    """A failure is told once, in its workload's first column."""
    return "" if isinstance(value, str) and figure in (STORED, MEMORY) else shown(value)


def _ratio(figure: Figure, results: Json) -> str:
    if figure is STORED:  # The floor stores nothing.
        return ""
    return f"**{statistics.median(ratios(results['workloads'][figure.workload], figure.key)):.2f}**"


def _with_quartiles(values: list[float]) -> str:
    if len(values) == 1:
        return f"{values[0]:.2f}"
    low, middle, high = statistics.quantiles(values, method="inclusive")
    return f"{middle:.2f}, with half of the rounds between {low:.2f} and {high:.2f}"
