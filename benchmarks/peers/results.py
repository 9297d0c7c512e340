"""Reads what `run.py` measured."""

import statistics
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Figure:
    title: str
    unit: str
    workload: str
    key: str

    def of(self, results: Json, name: str) -> float | str:
        """A contender's median, or why it has none."""
        workload = results["workloads"][self.workload]
        return workload["failed"].get(name) or median(workload, name, self.key)


SHORT_LOOP = Figure("20 turns", "CPU ms a turn", "loop20", "cpu_ms")
LONG_LOOP = Figure("200 turns", "CPU ms a turn", "loop200", "cpu_ms")
STORED = Figure("200 turns", "KB on disk", "loop200", "disk_kb")
PRICED = Figure("Priced, 200 chunks", "CPU ms a turn", "priced", "cpu_ms")
FAN_OUT = Figure("1,000 runs at once", "seconds", "fanout", "wall_s")
MEMORY = Figure("1,000 runs at once", "peak MB", "fanout", "rss_mb")
COLD = Figure("Cold start", "seconds", "cold", "process_wall_s")


def contenders(results: Json) -> list[str]:
    return list(results["workloads"]["cold"]["samples"])


def median(workload: Json, name: str, key: str) -> float:
    return float(statistics.median(sample[key] for sample in workload["samples"][name]))


def ratios(workload: Json, key: str) -> list[float]:
    """covey / floor in each round. The two run back to back, so a slow spell cancels out."""
    rounds = zip(workload["samples"]["covey"], workload["samples"]["floor"], strict=True)
    return [ours[key] / floor[key] for ours, floor in rounds]


def shown(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:#.3g}".rstrip(".")
