"""Runs the jobs, and prints one Markdown table."""

import importlib
import pkgutil
import sys
from itertools import zip_longest

from benchmarks import growth
from benchmarks.growth.measuring import JOBS


def main(wanted: list[str]) -> None:
    for module in pkgutil.iter_modules(growth.__path__):
        if module.name != "__main__":
            importlib.import_module(f"{growth.__name__}.{module.name}")
    names = sorted({name for each in JOBS for name in each.names})
    if unknown := {*wanted} - {*names}:
        sys.exit(f"unknown job {min(unknown)}. Choose from: {' '.join(names)}")
    if not __debug__:
        sys.exit("the jobs check their work with assert. Run without -O.")
    print("| Usual size | Measured | At that size | At ten times | Ratio |\n|---|---|---|---|---|")
    for each in JOBS:
        if not wanted or each.names & {*wanted}:
            usual, large = each.at_both_sizes()
            for size, name in zip_longest([f"{each.size:,} {each.what}"], usual, fillvalue=""):
                a, b = usual[name], large[name]
                print(f"| {size} | {name} | {a:,.0f} | {b:,.0f} | {b / a:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
