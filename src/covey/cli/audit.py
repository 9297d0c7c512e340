"""`covey audit`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from covey.cli.loading import from_journal
from covey.cli.options import json_option
from covey.cli.output import EXIT_FAILED, note, print_json, print_text, printable

if TYPE_CHECKING:
    from covey.journal.listing import RunInfo
    from covey.reports.audit import Line, LogLevel
    from covey.runtime.runtime import Runtime
    from covey.types.events import Event


@click.command(epilog="\b\nExample:\n  covey audit 3f9c2a71b0de --log-level detailed")
@click.argument("run")
@click.option(
    "--log-level",
    type=click.Choice(["minimal", "standard", "detailed"]),
    help="minimal omits content, standard cuts long values, and detailed shows all. "
    "Default: the workflow's level, or standard.",
)
@click.option(
    "--verify", is_flag=True, help="Check the entries' signatures first. Exits 1 if one is wrong."
)
@json_option
def audit(run: str, log_level: "LogLevel | None", verify: bool, as_json: bool) -> int:
    """Print a run's inputs, outputs, tool calls, decisions and approvals, in order."""
    from covey.reports.audit import trail

    async def read(runtime: "Runtime") -> tuple[list["Event"], "RunInfo"]:
        return await runtime.events(run), (await runtime.runs(run))[0]

    checked = from_journal(lambda runtime: runtime.verify(run)) if verify else None
    verdict = {"verified": not checked.problem, "problem": checked.problem} if checked else {}
    if checked and checked.problem:
        if as_json:
            print_json({"run": run} | verdict)
        note(f"error: run {run} does not verify: {checked.problem}")
        return EXIT_FAILED
    events, info = from_journal(read)
    lines = trail(events, log_level)
    if as_json:
        entries = [line.to_json() for line in lines]
        print_json(
            {"run": run, "agent": info.agent, "status": info.status, "entries": entries} | verdict
        )
    else:
        rows = [f"run {run} {info.status}", *(row for line in lines for row in _rows(line))]
        # Escape newlines, or a value could pass itself off as an entry.
        print_text("\n".join(printable(row).replace("\n", "\\n") for row in rows))
    if checked:
        note(f"Verified: all {checked.entries:,} entries are as they were written.")
    return 0


def _rows(line: "Line") -> Iterator[str]:
    from covey.types.outcome import iso

    entry = line.entry
    facts = [f"{key}={_json(value)}" for key, value in entry.facts.items() if value is not None]
    where = f"{entry.step.key} ({entry.agent})".lstrip()
    yield "  ".join(filter(None, [iso(entry.at), entry.event, where, " ".join(facts)]))
    yield from (f"    {name}: {_json(value)}" for name, value in line.content.items())
    yield from (f"    {name}: [withheld]" for name in line.withheld)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


COMMANDS = (audit,)
