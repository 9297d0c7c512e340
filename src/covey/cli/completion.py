"""Shell completion. It never runs the project's code."""

import contextlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from covey.cli.loading import from_journal

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

MAX_RUNS = 50
# A shell puts what is chosen on the command line without quotes.
_NEEDS_NO_QUOTES = re.compile(r"[\w@%+=:,./-]+")


class _Path(click.types.StringParamType):
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        return [CompletionItem(incomplete, type=self._kind)]


class _Name(click.types.StringParamType):
    def __init__(self, names: Callable[[], Iterable[str]]) -> None:
        self._names = names

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        from covey.types.errors import CoveyError

        try:
            with contextlib.chdir(Path(ctx.find_root().params.get("folder") or ".").expanduser()):
                names = filter(_NEEDS_NO_QUOTES.fullmatch, self._names())
        except (CoveyError, OSError):  # The command itself will say what is wrong.
            return []
        return [CompletionItem(name) for name in names if name.startswith(incomplete)]


def _agents() -> list[str]:
    from covey.project.static_names import agent_names

    return agent_names(Path.cwd())


def _runs() -> list[str]:
    return [each.run for each in from_journal(lambda runtime: runtime.runs(limit=MAX_RUNS))]


def _approvals() -> list[str]:
    return [each.id for each in from_journal(lambda runtime: runtime.approvals())]


def _examples() -> list[str]:
    from covey.project.examples import examples

    return sorted(examples())


_BY_PLACEHOLDER = {
    "FILE": _Path("file"),
    "SOURCE": _Path("file"),
    "DIR": _Path("dir"),
    "NAME": _Name(_agents),
    "AGENT": _Name(_agents),
    "RUN": _Name(_runs),
    "EXAMPLE": _Name(_examples),
    "approve ID": _Name(_approvals),
    "reject ID": _Name(_approvals),
}


def add_completions(command: click.Command) -> None:
    """Choose each parameter's completion by its metavar, so that every command gets completion."""
    for parameter in command.params:
        written = parameter.metavar or parameter.human_readable_name
        word = re.split(r"\W", written.lstrip("["))[0]
        offer = _BY_PLACEHOLDER.get(f"{command.name} {word}") or _BY_PLACEHOLDER.get(word)
        if offer and parameter.type is click.STRING:
            parameter.type = offer
    if isinstance(command, click.Group):
        for each in command.commands.values():
            add_completions(each)
