"""Draws the chart, and puts the figures in docs/performance.md. As a script, from results.json."""

import json
from pathlib import Path

from chart import chart
from results import Json
from tables import side_by_side

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).resolve().parents[2] / "docs/performance.md"
START, END = "<!-- Written by benchmarks/peers/publish.py. -->", "<!-- End of what it writes. -->"


def publish(results: Json) -> None:
    picture = PAGE.with_suffix(".svg")
    picture.write_text(chart(results))
    before, rest = PAGE.read_text().split(START)
    parts = [
        before + START,
        f"![The next table, as bars]({picture.name})",
        side_by_side(results),
        f"Medians, on {results['machine']}. The last row is the median of each round's ratio.",
        END + rest.split(END)[1],
    ]
    PAGE.write_text("\n\n".join(parts))


if __name__ == "__main__":
    publish(json.loads(RESULTS.read_text()))
