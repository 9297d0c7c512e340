"""The files that are derived from the code. `python -m tests.surface` regenerates them."""

import json

from covey.project.schemas import schema_of
from tests.support import ROOT
from tests.surface import cli, http, pages, python

_SURFACES = {"python": python.lines, "cli": cli.lines, "http": http.lines}
FILES = [
    *(ROOT / f"tests/surface/{name}.txt" for name in _SURFACES),
    *(ROOT / f"schemas/{kind}.schema.json" for kind in ("covey", "agent", "workflow")),
    *(ROOT / f"docs/{name}.md" for name in pages.GENERATORS),
]


def today(file):
    name = file.name.partition(".")[0]
    if file.suffix == ".md":
        return pages.regenerated(name, file.read_text(encoding="utf-8"))
    if file.suffix == ".json":
        return json.dumps(schema_of(name), indent=2, ensure_ascii=False) + "\n"
    return "".join(f"{line}\n" for line in _SURFACES[name]())
