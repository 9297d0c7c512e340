"""The names of a project's agents that can be found without running any of its code."""

import ast
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from covey.project.discovery import agent_files, python_files, stem_of, workflow_files
from covey.project.source import parse_yaml, read_text
from covey.types.errors import ConfigError


def agent_names(folder: Path) -> list[str]:
    """Skips broken files. Other frameworks' agents are missed: finding them needs an import."""
    settings = [*folder.glob("covey.yaml"), *folder.glob("covey.yml")]
    readers: list[tuple[list[Path], Callable[[Path], Iterable[str]]]] = [
        (agent_files(folder), lambda path: [stem_of(path)]),
        (python_files(folder), _functions),
        (workflow_files(folder), lambda path: _keys(path, "orchestration")),
        (settings, lambda path: _keys(path, "agents", "pools", "strategies")),
    ]
    names: set[str] = set()
    for paths, read in readers:
        for path in paths:
            with suppress(ConfigError, OSError, SyntaxError, ValueError):
                names.update(read(path))
    return sorted(names)


def _keys(path: Path, *blocks: str) -> Iterator[str]:
    top = parse_yaml(read_text(path, path.name), path.name).value
    for block in blocks:
        if isinstance(top, dict) and isinstance(top.get(block), dict):
            yield from map(str, top[block])


def _functions(path: Path) -> Iterator[str]:
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for decorator in node.decorator_list:
                if ast.unparse(decorator).partition("(")[0] in ("covey.agent", "agent"):
                    keywords = {each.arg: each.value for each in getattr(decorator, "keywords", ())}
                    yield ast.literal_eval(keywords["name"]) if "name" in keywords else node.name
