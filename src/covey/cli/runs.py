"""Commands that list, show, export and erase runs."""

import math
import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from covey.cli.loading import from_journal
from covey.cli.options import age, json_option, label_option, run_filters
from covey.cli.output import (
    command,
    cost,
    counted,
    note,
    print_json,
    print_table,
    print_text,
    seconds,
)

if TYPE_CHECKING:
    from covey.journal.listing import RunInfo
    from covey.runtime.runtime import Runtime
    from covey.types.outcome import Wait


@click.command(epilog="\b\nExample:\n  covey runs --status failed --newer-than 1d")
@run_filters
@json_option
def runs(as_json: bool, limit: int, labels: Any, **filters: Any) -> None:
    """List runs, newest first."""
    from covey.runtime.runtime import config_of

    fetch_limit = min(limit, sys.maxsize - 1) + 1 if limit else None

    async def read(runtime: "Runtime") -> tuple[list["RunInfo"], dict[str, list["Wait"]]]:
        found = await runtime.runs(labels=dict(labels), limit=fetch_limit, **filters)
        return found, await config_of(runtime).store.open_waits([info.run for info in found])

    found, waits = from_journal(read)
    shown = found[: limit or None]
    if as_json:
        print_json([e.to_json() | {"waits": [w.to_json() for w in waits[e.run]]} for e in shown])
    elif shown:
        rows = [_row(info, waits[info.run]) for info in shown]
        unused = [name for name in ("USER", "WAITS FOR") if not any(row[name] for row in rows)]
        header = [name for name in rows[0] if name not in unused]
        print_table(header, [[row[name] for name in header] for row in rows])
    else:
        note("No runs.")
    if len(shown) < len(found):
        note(f"These are the newest {limit}. Use --limit 0 for all.")


def _waiting_for(waits: list["Wait"]) -> str:
    more = f" and {len(waits) - 1} more" if len(waits) > 1 else ""
    return f"{min(waits, key=lambda wait: wait.until or math.inf)}{more}" if waits else ""


def _row(info: "RunInfo", waits: list["Wait"]) -> dict[str, str]:
    return {
        "RUN": info.run,
        "AGENT": info.agent,
        "STATUS": info.status,
        "STARTED": f"{seconds(max(0, time.time() - info.started_at))} ago",
        "TOKENS": f"{info.usage.tokens:,}",
        "COST": cost(info.usage),
        "USER": info.user or "",
        "LABELS": " ".join(f"{key}={value}" for key, value in info.labels.items()),
        "WAITS FOR": _waiting_for(waits),
    }


@click.command(
    epilog="\b\nExamples:\n  covey show 3f9c2a71b0de\n  covey show 3f9c2a71b0de clerk/turn-2"
)
@click.argument("run")
@click.argument("step", required=False)
@click.option("--messages", is_flag=True, help="Print the messages of the run, or of STEP.")
@json_option
def show(run: str, step: str | None, messages: bool, as_json: bool) -> None:
    """Print a run's tree of steps, or exactly what went into one STEP and came out.

    If an exception ended the run, its traceback is printed too. A STEP is printed as JSON.
    """
    from covey.cli.run_report import show_run

    show_run(run, step, messages=messages, as_json=as_json)


@click.command(epilog="\b\nExample:\n  covey export 3f9c2a71b0de tests/refund.jsonl")
@click.argument("run")
@click.argument("file")
def export(run: str, file: str) -> None:
    """Write a run to one file, which `replay` and `covey.testing` can read."""

    from_journal(lambda runtime: runtime.export(run, file))
    note(f"Wrote {file}. Replay it with: {command('replay', file)}")


@click.command(epilog="\b\nExample:\n  covey backup ~/backups/journal.db")
@click.argument("file")
@json_option
def backup(file: str, as_json: bool) -> None:
    """Copy the journal to FILE, and its key to FILE-key. Runs may go on meanwhile.

    To restore it, stop all that uses the journal, and move every .covey/journal.db* away. Then copy
    FILE to .covey/journal.db, and FILE-key to .covey/journal.db-key.
    """
    written = [str(path) for path in from_journal(lambda runtime: runtime.backup(file))]
    if as_json:
        print_json({"files": written})
    note(f"Wrote {' and '.join(written)}.")


@click.command(epilog="\b\nExample:\n  covey purge --older-than 30d --dry-run")
@click.argument("ids", nargs=-1, metavar="[RUN]...")
@label_option("Only runs with this label.")
@click.option("--user", help="Only this user's runs.")
@click.option(
    "--older-than",
    type=age,
    metavar="AGE",
    help="Only runs last active more than AGE ago, such as 30d.",
)
@click.option("--unfinished", is_flag=True, help="Erase waiting and interrupted runs too.")
@click.option("--dry-run", is_flag=True, help="Only list what would be erased.")
@json_option
def purge(
    ids: tuple[str, ...],
    labels: Any,
    user: str | None,
    older_than: timedelta | None,
    unfinished: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Erase the runs that match every given filter, with their files, snapshots and worktrees."""

    async def erase(runtime: "Runtime") -> tuple[list[str], list[str]]:
        chosen: dict[str, Any] = {"labels": dict(labels), "user": user, "older_than": older_than}
        matching = [info.run for info in await runtime.runs(*ids, **chosen)]
        erased = await runtime.purge(*ids, **chosen, unfinished=unfinished, dry_run=dry_run)
        return erased, sorted(set(matching) - set(erased))

    erased, spared = from_journal(erase)
    if as_json:
        print_json({"purged": erased, "spared": spared, "dry_run": dry_run})
    elif erased:
        print_text("\n".join(erased))
    note(f"{'Would erase' if dry_run else 'Erased'} {counted(len(erased), 'run')}.")
    if spared:
        hint = "Cancel them first." if unfinished else "Add --unfinished to erase those too."
        note(f"Spared {len(spared)} unfinished. {hint}")
    if user:
        note(f"This leaves the user's memory. To erase all of a user: {command('forget', user)}")


COMMANDS = (runs, show, export, backup, purge)
