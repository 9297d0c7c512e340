"""`covey memory`: read, search and change what agents remember."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, TypeVar

import click

from covey.cli.loading import from_journal
from covey.cli.options import json_option, search_limit_option, together, value_argument, value_of
from covey.cli.output import (
    EXIT_FAILED,
    counted,
    masked,
    note,
    print_json,
    print_table,
    print_value,
)

if TYPE_CHECKING:
    from covey.state.memory.api import Memory

T = TypeVar("T")

_options = together(
    click.option(
        "--user", help="The user whose memory to use. Default: the memory of runs without a user."
    ),
    json_option,
)


@click.group(
    epilog="\b\nExamples:\n  covey memory put diet 'Ann eats no meat' --user ann\n"
    "  covey memory search 'what does she eat' --user ann"
)
def memory() -> None:
    """Read, search and change memory, which is kept apart for each user."""


@memory.command(epilog="\b\nExample:\n  covey memory put diet 'Ann eats no meat' --user ann")
@click.argument("key")
@value_argument
@_options
def put(key: str, value: str, text: bool, user: str | None, as_json: bool) -> None:
    """Store a value. VALUE is JSON, or else text; - reads it from stdin."""
    content = value_of(value, text=text)
    _with_memory(user, lambda opened: opened.put(key, content))
    if as_json:
        print_json({"key": key})
    note(f'Stored "{key}".')


@memory.command(epilog="\b\nExample:\n  covey memory get diet --user ann")
@click.argument("key")
@_options
def get(key: str, user: str | None, as_json: bool) -> int:
    """Print a key's value. Exits 1 if there is none."""
    absent = object()
    value = _with_memory(user, lambda opened: opened.get(key, absent))
    if as_json:
        print_json(None if value is absent else {"key": key, "value": value})
    elif value is absent:
        note(f'There is no key "{key}" {_where(user)}.')
    else:
        print_value(value)
    return EXIT_FAILED if value is absent else 0


@memory.command(epilog="\b\nExample:\n  covey memory search 'what does she eat' --user ann")
@click.argument("query")
@search_limit_option
@_options
def search(query: str, limit: int, user: str | None, as_json: bool) -> None:
    """List the entries most like QUERY, best first."""
    from covey.types.values import as_text, clip

    matches = _with_memory(user, lambda opened: opened.search(query, limit))
    if as_json:
        print_json([*map(asdict, matches)])
    elif matches:
        cells = ((f"{m.score:.2f}", m.key, as_text(m.value)) for m in matches)
        rows = [[clip(masked(cell), 500) for cell in row] for row in cells]
        print_table(["SCORE", "KEY", "VALUE"], rows)
    else:
        note(f"Nothing matches {_where(user)}.")


@memory.command("list", epilog="\b\nExample:\n  covey memory list --user ann")
@click.argument("prefix", default="")
@_options
def list_(prefix: str, user: str | None, as_json: bool) -> None:
    """List every key, or those that start with PREFIX."""
    keys = _with_memory(user, lambda opened: opened.keys(prefix))
    if as_json:
        print_json(keys)
    elif keys:
        print_value("\n".join(keys))
    else:
        note(f"There are no {'such ' * bool(prefix)}keys {_where(user)}.")


@memory.command(epilog="\b\nExample:\n  covey memory delete diet --user ann")
@click.argument("key")
@_options
def delete(key: str, user: str | None, as_json: bool) -> None:
    """Delete a key."""
    _report_deleted(int(_with_memory(user, lambda opened: opened.delete(key))), user, as_json)


@memory.command(epilog="\b\nExample:\n  covey memory clear --user ann")
@click.argument("prefix", default="")
@_options
def clear(prefix: str, user: str | None, as_json: bool) -> None:
    """Erase every key of one user, or those that start with PREFIX."""
    _report_deleted(_with_memory(user, lambda opened: opened.clear(prefix)), user, as_json)


def _with_memory(user: str | None, work: Callable[["Memory"], Awaitable[T]]) -> T:
    return from_journal(lambda runtime: work(runtime.memory(user)))


def _report_deleted(count: int, user: str | None, as_json: bool) -> None:
    if as_json:
        print_json({"deleted": count})
    note(f"Deleted {counted(count, 'key')} {_where(user)}.")


def _where(user: str | None) -> str:
    return "for runs without a user" if user is None else f'for the user "{user}"'


COMMANDS = (memory,)
