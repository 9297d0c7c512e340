"""`covey blackboard`: read, change, pause or throttle a board."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

import click

from covey.cli.loading import from_journal
from covey.cli.options import json_option, value_argument, value_of
from covey.cli.output import (
    EXIT_FAILED,
    command,
    counted,
    masked,
    note,
    print_json,
    print_table,
    print_value,
    whoami,
)

if TYPE_CHECKING:
    from covey.state.blackboard.api import Blackboard

T = TypeVar("T")

_if_version = click.option(
    "--if-version",
    type=click.IntRange(0),
    metavar="N",
    help="Fail unless the key is at version N. 0 means that the key is absent.",
)


@click.group(
    epilog="\b\nExamples:\n  covey blackboard list run:3f9c2a71b0de\n"
    "  covey blackboard write prices gold 2400 --ttl 60"
)
def blackboard() -> None:
    """Read and change blackboards. BOARD is a shared one's name, or run:ID for a run's own."""


@blackboard.command("list", epilog="\b\nExample:\n  covey blackboard list prices")
@click.argument("board", required=False)
@click.argument("prefix", default="")
@json_option
def list_(board: str | None, prefix: str, as_json: bool) -> None:
    """List the boards, or the entries of one."""
    from covey.types.values import as_text, clip

    if board is None:
        counts = from_journal(lambda runtime: runtime.blackboards())
        listed = [{"board": name, "keys": count} for name, count in counts.items()]
        columns = ["board", "keys"]
    else:
        listed = [each.to_json() for each in _with_board(board, lambda opened: opened.list(prefix))]
        columns = ["key", "version", "by", "value"]
    if as_json:
        print_json(listed)
    elif listed:
        rows = [[clip(masked(as_text(each[key])), 500) for key in columns] for each in listed]
        print_table([key.upper() for key in columns], rows)
    else:
        note("There are no blackboards." if board is None else "There are no entries.")


@blackboard.command(epilog="\b\nExample:\n  covey blackboard get prices gold --wait 30")
@click.argument("board")
@click.argument("key")
@click.option(
    "--wait",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Wait this long for the key to be written.",
)
@json_option
def get(board: str, key: str, wait: float | None, as_json: bool) -> int:
    """Print a key's value. Exits 1 if there is none."""
    entry = _with_board(board, lambda b: b.wait(key, timeout=wait) if wait else b.read(key))
    if as_json:
        print_json(entry and entry.to_json())
    elif entry:
        print_value(entry.value)
    else:
        note(f'{board} has no key "{key}".')
    return 0 if entry else EXIT_FAILED


@blackboard.command(epilog="\b\nExample:\n  covey blackboard write prices gold 2400 --ttl 60")
@click.argument("board")
@click.argument("key")
@value_argument
@click.option(
    "--ttl",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Expire the key after this long.",
)
@_if_version
@json_option
def write(board: str, key: str, value: str, text: bool, as_json: bool, **options: Any) -> None:
    """Write a key. VALUE is JSON, or else text; - reads it from stdin."""
    content = value_of(value, text=text)
    version = _change(board, lambda opened: opened.write(key, content, **options))
    if as_json:
        print_json({"key": key, "version": version})
    note(f'"{key}" is at version {version}.')


@blackboard.command(epilog="\b\nExample:\n  covey blackboard delete prices gold")
@click.argument("board")
@click.argument("key")
@_if_version
@json_option
def delete(board: str, key: str, if_version: int | None, as_json: bool) -> None:
    """Delete a key."""
    deleted = _change(board, lambda opened: opened.delete(key, if_version=if_version))
    _report_deleted(int(deleted), as_json)


@blackboard.command(epilog="\b\nExample:\n  covey blackboard clear prices metal/")
@click.argument("board")
@click.argument("prefix", default="")
@json_option
def clear(board: str, prefix: str, as_json: bool) -> None:
    """Delete every key, or those that start with PREFIX."""
    _report_deleted(_change(board, lambda opened: opened.clear(prefix)), as_json)


@blackboard.command(epilog="\b\nExample:\n  covey blackboard status prices")
@click.argument("board")
@json_option
def status(board: str, as_json: bool) -> None:
    """Say whether a board is paused or throttled."""
    controls = _with_board(board, lambda opened: opened.controls())
    if as_json:
        return print_json(asdict(controls))
    spacing = f", with writes {controls.throttle:g} s apart" * bool(controls.throttle)
    return print_value(f"{board} is {'paused' if controls.paused else 'open'}{spacing}")


@blackboard.command(epilog="\b\nExample:\n  covey blackboard pause prices")
@click.argument("board")
@json_option
def pause(board: str, as_json: bool) -> None:
    """Make writes wait. Reads go on."""
    _control(board, lambda opened: opened.pause(), as_json)


@blackboard.command(epilog="\b\nExample:\n  covey blackboard resume prices")
@click.argument("board")
@json_option
def resume(board: str, as_json: bool) -> None:
    """Let writes go on."""
    _control(board, lambda opened: opened.resume(), as_json)


@blackboard.command(epilog="\b\nExample:\n  covey blackboard throttle prices 0.5")
@click.argument("board")
@click.argument("seconds", type=click.FloatRange(0))
@json_option
def throttle(board: str, seconds: float, as_json: bool) -> None:
    """Keep writes SECONDS apart. 0 removes the throttle."""
    _control(board, lambda opened: opened.throttle(seconds), as_json)


def _with_board(board: str, work: Callable[["Blackboard"], Awaitable[T]]) -> T:
    return from_journal(lambda runtime: work(runtime.blackboard(board, by=whoami())))


def _change(board: str, work: Callable[["Blackboard"], Awaitable[T]]) -> T:
    """Apply a change. If the board is paused, fail at once and do not wait."""
    from covey.types.errors import CoveyError

    async def unless_paused(opened: "Blackboard") -> T:
        if (controls := await opened.controls()).throttle > 1:
            note(f"note: writes to {board} are {controls.throttle:g} s apart, so this may wait.")
        if controls.paused:
            hint = command("blackboard", "resume", board)
            raise CoveyError(f"{board} is paused. To lift that: {hint}", kind="paused")
        return await work(opened)

    return _with_board(board, unless_paused)


def _control(board: str, work: Callable[["Blackboard"], Awaitable[None]], as_json: bool) -> None:
    _with_board(board, work)
    click.get_current_context().invoke(status, board=board, as_json=as_json)


def _report_deleted(count: int, as_json: bool) -> None:
    if as_json:
        print_json({"deleted": count})
    note(f"Deleted {counted(count, 'key')}.")


COMMANDS = (blackboard,)
