"""Results as Markdown."""

from collections.abc import Iterable, Sequence

from results import (
    COLD,
    FAN_OUT,
    LONG_LOOP,
    MEMORY,
    SHORT_LOOP,
    STORED,
    Figure,
    Json,
    contenders,
    median,
    shown,
)

DETAILS = {  # By kind of workload, heading: key in a sample.
    "cold": {"wall s": "process_wall_s", "CPU s": "process_cpu_s", "peak MB": "rss_mb"},
    "loop": {"CPU ms/turn": "cpu_ms", "wall ms/turn": "wall_ms", "gap ms": "gap_ms"},
    "fanout": {"wall s": "wall_s", "CPU s": "cpu_s", "peak MB": "rss_mb"},
}
# How many times less than Agno.
GOALS = {SHORT_LOOP: 2.5, LONG_LOOP: 6, FAN_OUT: 3.5, MEMORY: 1, COLD: 1}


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
    return table(["contender", *columns, f"range of {heading}"], rows)


def side_by_side(results: Json) -> str:
    figures = (SHORT_LOOP, LONG_LOOP, STORED, FAN_OUT, MEMORY, COLD)
    rows = [
        [f"`{name}`", *(_cell(figure, figure.of(results, name)) for figure in figures)]
        for name in contenders(results)
    ]
    return table(["", *(f"{figure.title}, {figure.unit}" for figure in figures)], rows)


def against_goals(results: Json) -> str:
    rows = []
    for figure, goal in GOALS.items():
        ours, agno, floor = (float(figure.of(results, n)) for n in ("covey", "agno", "floor"))
        verdict = _verdict(agno / ours >= goal)
        ratios = f"{agno / ours:.2f}", f"{goal:g}", verdict, f"{ours / floor:.1f}"
        rows.append([f"{figure.title}, {figure.unit}", *ratios])
    header = ["", "Agno / covey", "Goal: at least", "", "covey / floor"]
    return table(header, rows)


def _cell(figure: Figure, value: float | str) -> str:
    """A failure is told once, in its workload's first column."""
    return "" if isinstance(value, str) and figure in (STORED, MEMORY) else shown(value)


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"
