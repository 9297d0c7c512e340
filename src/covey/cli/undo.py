"""Commands that show what a run has changed, and take that back: `diff` and `undo`."""

from typing import TYPE_CHECKING

import click

from covey.cli.loading import from_journal
from covey.cli.options import json_option
from covey.cli.output import command, note, print_json, print_table, print_text, whoami

if TYPE_CHECKING:
    from covey.types.values import Json


@click.command(epilog="\b\nExample:\n  covey undo order-7 --dry-run")
@click.argument("run")
@click.option("--to", metavar="STEP", help="Undo only this step and the later ones.")
@click.option("--dry-run", is_flag=True, help="Only show the plan.")
@json_option
def undo(run: str, to: str | None, dry_run: bool, as_json: bool) -> int:
    """End a run for good, and undo its effects and its changes to files."""
    from covey.cli.invocation import Invocation

    if dry_run:
        plan = from_journal(lambda runtime: runtime.undo(run, to=to, dry_run=True))
        print_json(plan) if as_json else print_effects(plan)
        return 0
    with Invocation() as invocation:
        outcome = invocation.execute(invocation.runtime.undo(run, to=to, by=whoami()))
        if as_json:
            print_json(outcome.to_json())
        elif outcome.status == "completed":
            print_effects(outcome.result)
            if any(e.get("files") and e["status"] == "undone" for e in outcome.result):
                note(f"To reverse this undo of the files: {command('undo', outcome.run)}")
        invocation.explain(outcome)
        return invocation.exit_code(outcome)


@click.command(epilog="\b\nExample:\n  covey diff 3f9c2a71b0de")
@click.argument("run")
@json_option
def diff(run: str, as_json: bool) -> None:
    """Print what a run has changed in the workspace, as a patch."""
    patch = from_journal(lambda runtime: runtime.diff(run))
    if as_json:
        print_json({"run": run, "diff": patch})
    elif patch:
        print_text(patch.removesuffix("\n"))
    else:
        note("The run has changed no file.")


def print_effects(effects: list["Json"]) -> None:
    from covey.types.values import clip

    if not effects:
        return note("The run has had no effects.")
    rows = [
        (
            e["step"],
            clip(" ".join([e["undo"] or "", *e.get("files", ())]), 80),
            e["status"].replace("_", " "),
            e["run"],
        )
        for e in effects
    ]
    return print_table(("STEP", "UNDO", "STATUS", "RUN"), rows)


COMMANDS = (undo, diff)
