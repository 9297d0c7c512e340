"""What `covey show` prints: a run's tree of steps, one step, or the run's messages."""

from collections.abc import Iterator

from covey.cli.loading import from_journal
from covey.cli.output import (
    comma_separated,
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
from covey.cli.progress import MARKS, Remark, describe_note, step_label, topic_of
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.execution.undo import UNDO_SUFFIX
from covey.execution.wait_steps import text_of
from covey.journal.listing import RunInfo
from covey.reports import tree
from covey.reports.feedback import feedback_on
from covey.runtime.runtime import Runtime, config_of
from covey.types.bus import Interest, content_of
from covey.types.errors import Failure
from covey.types.events import Event, StepStarted
from covey.types.feedback import Feedback
from covey.types.outcome import Status
from covey.types.values import as_text, clip


def show_run(run: str, step: str | None, *, messages: bool, as_json: bool) -> None:
    async def read(runtime: Runtime) -> tuple[list[Event], list[RunInfo], list[Feedback]]:
        events, infos = await runtime.events(run), await runtime.runs(run, run + UNDO_SUFFIX)
        return events, infos, await feedback_on(config_of(runtime).store, run, events)

    events, (*undos, info), feedback = from_journal(read)
    state = RunState(events)
    if messages:
        key = "" if step is None else tree.find_step(state, step).key
        return _print_messages(events, key, as_json)
    if step is not None:
        return print_json(tree.detail(tree.find_step(state, step), info.status))
    outcome = state.outcome or state.outcome_so_far(info.status, state.top.usage)
    if as_json:
        steps = [tree.summary(each, info.status) for each in state.top.children.values()]
        more = {"forked_from": state.started.forked_from, "steps": steps}
        more["feedback"] = [each.to_json() for each in feedback]
        more["undo"] = undos[0].run if undos else None
        return print_json(info.to_json() | outcome.to_json() | more)

    heading = comma_separated(f"run {run} {info.status}", spending(outcome.usage))
    lines = [heading, *_tree_lines(state.top, info.status, _notes_by_step(events), 0)]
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
        is_partial = outcome.status in ("failed", "interrupted", "cancelled")
        label = "Work so far" if is_partial else "Result"
        lines.append(f"{label}: {result if isinstance(result, str) else pretty(result)}")
    return print_text(printable("\n".join(lines)))


def _traceback(step: StepState, error: Failure) -> list[str]:
    """The traceback of the exception that ended the run. Handled exceptions are skipped."""
    if step.traceback and step.error and step.error.message in error.message:
        return [step.traceback.rstrip()]
    return next(filter(None, (_traceback(each, error) for each in step.children.values())), [])


def _print_messages(events: list[Event], step: str, as_json: bool) -> None:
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


def _notes_by_step(events: list[Event]) -> dict[str, list[Remark]]:
    """Decisions, detours and handoffs, by the step that took them. Steering goes to the root."""
    root = next((each.step for each in events if isinstance(each, StepStarted)), "")
    notes: dict[str, list[Remark]] = {}
    for event in events:
        if isinstance(event, Remark) and (topic := topic_of(event)):
            notes.setdefault(root if topic == "steering" else event.step, []).append(event)
    return notes


def _tree_lines(
    parent: StepState, run: Status, notes: dict[str, list[Remark]], depth: int
) -> Iterator[str]:
    below: list[StepState | Remark] = [*parent.children.values(), *notes.get(parent.key, ())]
    for each in sorted(below, key=lambda it: it.seq if isinstance(it, Remark) else it.first_seq):
        if isinstance(each, Remark):
            yield f"{'  ' * depth}{MARKS[topic_of(each)][0]} {describe_note(each)}"
        else:
            yield f"{'  ' * depth}{_describe_step(each, run)}"
            yield from _tree_lines(each, run, notes, depth + 1)


def _is_sleeping(step: StepState) -> bool:
    """Whether a waiting step waits only for timers and signals."""
    waiting = [each for each in (step, *step.walk()) if each.is_waiting]
    return bool(waiting) and all(e.wait and e.wait.kind in ("timer", "signal") for e in waiting)


def _question_and_answer(step: StepState) -> str:
    """A question for the user, with its answer."""
    if not (step.wait and step.wait.question):
        return ""
    asked, end = clip(step.wait.question.question, 100), step.wait_end
    if end is None or end.answer.expired:
        return asked
    return f"{asked} → {clip(text_of(end.answer.data), 100)}"


def _describe_step(step: StepState, run: Status) -> str:
    status = tree.status_of(step, run)
    model = step.attempts[-1].model if step.attempts else step.name
    facts = [
        model if step.action == "model" else _question_and_answer(step),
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
    return f"{mark} {label}  {comma_separated(*facts)}"
