"""Commands that read the journal, and the one that erases from it."""

import math
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from covey.cli.audit import audit
from covey.cli.options import age, json_option, label_option, run_filters
from covey.cli.output import (
    command,
    cost,
    note,
    pretty,
    print_json,
    print_table,
    print_text,
    printable,
    question_text,
    seconds,
    spending,
)

if TYPE_CHECKING:
    from covey.cli.progress import Remark
    from covey.execution.step_state import StepState
    from covey.journal.listing import RunInfo
    from covey.runtime.runtime import Runtime
    from covey.types.errors import Failure
    from covey.types.events import Event
    from covey.types.feedback import Feedback
    from covey.types.outcome import Status, Wait


@click.command(epilog="\b\nExample:\n  covey runs --status failed --newer-than 1d")
@run_filters
@json_option
def runs(as_json: bool, limit: int, labels: Any, **filters: Any) -> None:
    """List runs, newest first."""
    from covey.cli.invocation import from_journal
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
        "COST": cost(info.usage).removeprefix("cost "),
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
    from covey.cli.invocation import from_journal
    from covey.execution.run_state import RunState
    from covey.execution.undo import UNDO_SUFFIX
    from covey.reports import tree
    from covey.reports.feedback import feedback_on
    from covey.runtime.runtime import config_of

    async def read(runtime: "Runtime") -> tuple[list["Event"], list["RunInfo"], list["Feedback"]]:
        events, infos = await runtime.events(run), await runtime.runs(run, run + UNDO_SUFFIX)
        return events, infos, await feedback_on(config_of(runtime).store, run, events)

    events, (*undos, info), feedback = from_journal(read)
    state = RunState(events)
    if messages:
        return _print_messages(
            events, "" if step is None else tree.find_step(state, step).key, as_json
        )
    if step is not None:
        return print_json(tree.detail(tree.find_step(state, step), info.status))
    outcome = state.outcome or state.outcome_so_far(info.status, state.top.usage)
    if as_json:
        steps = [tree.summary(each, info.status) for each in state.top.children.values()]
        more = {"forked_from": state.started.forked_from, "steps": steps}
        more["feedback"] = [each.to_json() for each in feedback]
        more["undo"] = undos[0].run if undos else None
        return print_json(info.to_json() | outcome.to_json() | more)

    heading = ", ".join(filter(None, [f"run {run} {info.status}", spending(outcome.usage)]))
    lines = [heading, *_steps(state.top, info.status, _notes_by_step(events), 0)]
    if (lost := state.top.lost).tokens:
        lines.append(f"Reserved for calls that a crash cut off: {spending(lost)}")
    lines += [f"Waiting on {e.id}: {question_text(e.question)}" for e in outcome.approvals]
    others = (each for each in outcome.waits if each.kind != "approval")
    lines += [f"Waiting in {each.step} for {each}" for each in others]
    lines += [f"It asks: {each}" for each in outcome.questions]
    lines += [f"Undone by run {each.run}, which is {each.status}" for each in undos]
    lines += [f"Feedback: {each}" for each in feedback if each.step is None]
    if outcome.error:
        lines.append(f"Error ({outcome.error.kind}): {outcome.error}")
        lines += _traceback(state.top, outcome.error)
    if (result := outcome.result) is not None:
        label = (
            "Work so far" if outcome.status in ("failed", "interrupted", "cancelled") else "Result"
        )
        lines.append(f"{label}: {result if isinstance(result, str) else pretty(result)}")
    return print_text(printable("\n".join(lines)))


def _traceback(step: "StepState", error: "Failure") -> list[str]:
    """The traceback of the exception that ended the run. Handled exceptions are skipped."""
    if step.traceback and step.error and step.error.message in error.message:
        return [step.traceback.rstrip()]
    return next(filter(None, (_traceback(each, error) for each in step.children.values())), [])


def _print_messages(events: list["Event"], step: str, as_json: bool) -> None:
    from covey.types.bus import Interest, content_of
    from covey.types.values import as_text, clip

    interest = Interest()
    below = (each for each in events if not step or f"{each.step}/".startswith(f"{step}/"))
    found = interest.among(below)
    if as_json:
        return print_json(found)
    if not found:
        return note("There are no messages.")
    rows = [
        (
            f"{each.time:%H:%M:%S}",
            each.type,
            f"{each.sender} -> {each.recipient or 'all'}",
            clip(as_text({k: v for k, v in content_of(each).items() if v is not None}), 500),
        )
        for each in map(interest.typed, found)
    ]
    return print_table(("TIME (UTC)", "TYPE", "FROM -> TO", "CONTENT"), rows)


def _notes_by_step(events: list["Event"]) -> dict[str, list["Remark"]]:
    """Decisions, detours and handoffs, by the step that took them. Steering goes to the root."""
    from covey.cli.progress import Remark, topic_of
    from covey.types.events import StepStarted

    root = next((each.step for each in events if isinstance(each, StepStarted)), "")
    notes: dict[str, list[Remark]] = {}
    for event in events:
        if isinstance(event, Remark) and (topic := topic_of(event)):
            notes.setdefault(root if topic == "steering" else event.step, []).append(event)
    return notes


def _steps(
    parent: "StepState", run: "Status", notes: dict[str, list["Remark"]], depth: int
) -> Iterator[str]:
    from covey.cli.progress import MARKS, Remark, describe_note, topic_of

    below: list[StepState | Remark] = [*parent.children.values(), *notes.get(parent.key, ())]
    for each in sorted(below, key=lambda it: it.seq if isinstance(it, Remark) else it.first_seq):
        if isinstance(each, Remark):
            yield f"{'  ' * depth}{MARKS[topic_of(each)][0]} {describe_note(each)}"
        else:
            yield f"{'  ' * depth}{_step(each, run)}"
            yield from _steps(each, run, notes, depth + 1)


def _is_sleeping(step: "StepState") -> bool:
    """Whether all that a waiting step waits for is timers and signals."""
    waiting = [each for each in (step, *step.walk()) if each.is_waiting]
    return bool(waiting) and all(e.wait and e.wait.kind in ("timer", "signal") for e in waiting)


def _exchange(step: "StepState") -> str:
    """A question for the user, with its answer."""
    from covey.execution.wait_steps import text_of
    from covey.types.values import clip

    if not (step.wait and step.wait.question):
        return ""
    asked, end = clip(step.wait.question.question, 100), step.wait_end
    if end is None or end.answer.expired:
        return asked
    return f"{asked} → {clip(text_of(end.answer.data), 100)}"


def _step(step: "StepState", run: "Status") -> str:
    from covey.cli.progress import MARKS, step_label
    from covey.reports.tree import status_of
    from covey.types.values import clip

    status = status_of(step, run)
    model = step.attempts[-1].model if step.attempts else step.name
    facts = [
        model if step.action == "model" else _exchange(step),
        "" if status == "completed" else status,
        "" if step.ended_at is None else seconds(step.ended_at - step.started_at),
        spending(step.usage),
        f"run {step.adopted.child}" if step.adopted else "",
        f"{len(step.retries)} retried" if step.retries else "",
        *(answer.verdict for _, answer in step.answers),
        clip(step.error.message, 100) if step.error and not step.causes else "",
    ]
    label = step_label(step.key, step.action, step.name)
    mark, _ = MARKS["sleeping" if status == "waiting" and _is_sleeping(step) else status]
    return f"{mark} {label}  {', '.join(filter(None, facts))}"


@click.command(epilog="\b\nExample:\n  covey export 3f9c2a71b0de tests/refund.jsonl")
@click.argument("run")
@click.argument("file")
def export(run: str, file: str) -> None:
    """Write a run to one file, which `replay` and `covey.testing` can read."""
    from covey.cli.invocation import from_journal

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
    from covey.cli.invocation import from_journal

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
    from covey.cli.invocation import from_journal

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
    note(f"{'Would erase' if dry_run else 'Erased'} {len(erased)} run{'s' * (len(erased) != 1)}.")
    if spared:
        hint = "Cancel them first." if unfinished else "Add --unfinished to erase those too."
        note(f"Spared {len(spared)} unfinished. {hint}")
    if user:
        note(f"This leaves the user's memory. To erase all of a user: {command('forget', user)}")


COMMANDS = (runs, show, audit, export, backup, purge)
