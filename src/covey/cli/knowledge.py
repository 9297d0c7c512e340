"""`covey knowledge`: index and search collections of documents."""

import contextlib
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, TypeVar

import click

from covey.cli.options import json_option, search_limit_option
from covey.cli.output import comma_separated, is_terminal, masked, note, print_json, print_text

if TYPE_CHECKING:
    from covey.knowledge.sync import SyncReport
    from covey.runtime.runtime import Runtime

T = TypeVar("T")

SHOWN_CHARACTERS = 300


@click.group(epilog="\b\nExample:\n  covey knowledge search handbook 'parental leave'")
def knowledge() -> None:
    """Index and search the documents under `knowledge` in covey.yaml."""


@knowledge.command(epilog="\b\nExample:\n  covey knowledge sync handbook")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@json_option
def sync(names: tuple[str, ...], as_json: bool) -> None:
    """Index what has changed, in these collections or in all, and name the unreadable files."""
    from covey.runtime.runtime import config_of

    async def sync_all(runtime: "Runtime") -> dict[str, "SyncReport"]:
        config = config_of(runtime)
        for name in () if names else await config.knowledge.remove_undeclared():
            note(f"{name} is no longer in covey.yaml, so its passages are removed.")
        return {name: await _sync(runtime, name) for name in names or config.settings.knowledge}

    reports = _in_project(sync_all)
    if as_json:
        print_json([{"name": name, **asdict(report)} for name, report in reports.items()])
    elif not reports:
        note("covey.yaml has no `knowledge`.")
    for name, report in reports.items():
        for path, cause in report.unreadable.items():
            note(f"warning: {path}: {cause}")
        if not as_json:
            print_text(
                f"{name}: {report.files:,} files, {report.passages:,} passages "
                f"({report.indexed:,} files indexed now, {report.removed:,} old versions removed)"
            )


async def _sync(runtime: "Runtime", name: str) -> "SyncReport":
    from covey.cli.bar import Bar
    from covey.types.events import Progress

    bar = Bar()
    async with bar.showing() if is_terminal(sys.stderr) else contextlib.nullcontext():
        return await runtime.knowledge(name).sync(
            lambda done, total: bar(Progress(done=done, total=total))
        )


@knowledge.command(epilog="\b\nExample:\n  covey knowledge search handbook 'parental leave' --json")
@click.argument("name")
@click.argument("query")
@search_limit_option
@click.option("--user", help="Also search the documents that this user may see.")
@click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="KEY=VALUE",
    help="Also search the documents that this label gives access to.",
)
@json_option
def search(
    name: str, query: str, limit: int, user: str | None, labels: tuple[str, ...], as_json: bool
) -> None:
    """List the passages that match QUERY best."""
    from covey.types.values import clip

    if wrong := [each for each in labels if "=" not in each]:
        raise click.UsageError(f"--label {wrong[0]}: write KEY=VALUE")
    given = dict(each.split("=", 1) for each in labels)
    found = _in_project(
        lambda runtime: runtime.knowledge(name).search(query, limit, user=user, labels=given)
    )
    if as_json:
        print_json([each.to_json() for each in found])
        return
    if not found:
        note(f"Nothing in {name} matches.")
    for each in found:
        where = comma_separated(each.source, each.location)
        print_text(f"{each.score:.2f}  {where}\n      {clip(masked(each.text), SHOWN_CHARACTERS)}")


def _in_project(work: Callable[["Runtime"], Awaitable[T]]) -> T:
    """The whole project is read, since its other files may have rules on what may be read."""
    from covey.cli.invocation import Invocation

    with Invocation(shows_progress=False) as invocation:
        return invocation.wait(work(invocation.runtime))


COMMANDS = (knowledge,)
