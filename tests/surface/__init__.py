"""What people write scripts against, as text. `python -m tests.surface` renews the files."""

from pathlib import Path

from tests.surface import cli, http, python

_SURFACES = {"python": python.lines, "cli": cli.lines, "http": http.lines}
FILES = [Path(__file__).with_name(f"{name}.txt") for name in _SURFACES]


def today(file):
    return "".join(f"{line}\n" for line in _SURFACES[file.stem]())
