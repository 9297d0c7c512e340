"""`covey trace`: what derives from an untrusted source, and how to take it back."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from covey.cli.loading import from_journal
from covey.cli.options import json_option
from covey.cli.output import (
    EXIT_USAGE,
    command,
    is_terminal,
    note,
    print_json,
    print_table,
    print_text,
    whoami,
)

if TYPE_CHECKING:
    from covey.reports.trace import Trace
    from covey.types.values import Json


@click.command(epilog="\b\nExample:\n  covey trace https://example.com/offer --undo")
@click.argument("source")
@click.option("--undo", is_flag=True, help="Undo those effects, and remove those memories.")
@click.option("--dry-run", is_flag=True, help="With --undo, only show the plan.")
@click.option("-y", "--yes", is_flag=True, help="With --undo, do not ask first.")
@json_option
def trace(source: str, undo: bool, dry_run: bool, yes: bool, as_json: bool) -> int:
    """List the runs, effects and memories that derive from SOURCE.

    SOURCE is an address, a host, a file in the workspace, an untrusted tool, or RUN/STEP.
    """
    if (dry_run or yes) and not undo:
        raise click.UsageError("--dry-run and --yes go with --undo")
    found = from_journal(lambda runtime: runtime.trace(source))
    if not undo:
        print_json(found.to_json()) if as_json else _print_trace(found)
        return 0
    plan = from_journal(lambda runtime: runtime.undo_trace(found, dry_run=True))
    if not as_json:
        _print_plan(found, plan)
    has_work = found.memories or any(each["status"] in ("planned", "in_doubt") for each in plan)
    if has_work and not dry_run and (yes or _confirmed()):
        return _undo(found, as_json=as_json)
    if as_json:
        print_json(found.to_json() | {"plan": plan})
    if has_work and not dry_run:
        note(f"Nothing was changed. To go ahead: {command('trace', source, '--undo', '--yes')}")
        return EXIT_USAGE
    return 0


def _confirmed() -> bool:
    return is_terminal(sys.stdin) and click.confirm("Go ahead?", err=True)


def _undo(found: "Trace", *, as_json: bool) -> int:
    from covey.cli.invocation import Invocation

    with Invocation(shows_progress=False) as invocation:
        outcomes = invocation.execute(invocation.runtime.undo_trace(found, by=whoami()))
        plan = invocation.wait(invocation.runtime.undo_trace(found, dry_run=True))
        if as_json:
            print_json(found.to_json() | {"plan": plan, "undos": [e.to_json() for e in outcomes]})
        undone = sum(each["status"] == "undone" for each in plan)
        note(f"Effects undone: {undone}. Memories removed: {len(found.memories)}.")
        unfinished = [each for each in outcomes if each.status != "completed"]
        for outcome in unfinished:
            invocation.explain(outcome)
        return invocation.exit_code(unfinished[0]) if unfinished else 0


def _print_trace(found: "Trace") -> None:
    from covey.types.values import as_text

    if not (found.runs or found.memories):
        return note(f"Nothing in the journal derives from {found.source}.")
    runs = [(e.run, e.agent, e.status, e.user or "", e.title) for e in found.runs]
    _print_section(("RUN", "AGENT", "STATUS", "USER", "TASK"), runs)
    effects = [(f"{e.run}/{e.step}", e.name, as_text(e.arguments)) for e in found.effects]
    _print_section(("EFFECT", "CALL", "ARGUMENTS"), effects)
    return _print_memories(found, "MEMORY")


def _print_plan(found: "Trace", plan: list["Json"]) -> None:
    if not (plan or found.memories):
        return note(f"No effect or memory derives from {found.source}.")
    rows = [
        (f"{e['run']}/{e['step']}", e["undo"] or "", e["status"].replace("_", " ")) for e in plan
    ]
    _print_section(("EFFECT", "UNDO", "STATUS"), rows)
    _print_memories(found, "MEMORY TO REMOVE")
    for run in dict.fromkeys(each["run"] for each in plan if each["ends_run"]):
        note(f"Run {run} has not ended. It is cancelled, which undoes all of its effects.")
    return None


def _print_memories(found: "Trace", title: str) -> None:
    rows = [(each.key, each.user or "", each.writer) for each in found.memories]
    _print_section((title, "USER", "STORED BY"), rows)


def _print_section(header: tuple[str, ...], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print_table(header, rows)
        print_text("")


COMMANDS = (trace,)
