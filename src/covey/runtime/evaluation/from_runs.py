"""Turns a recorded run into a case, with what the run saw and what people thought of it."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence

from covey.agents.excerpts import PAGER
from covey.execution.run_state import RunState
from covey.execution.step_state import WRITES_STATE, StepState
from covey.execution.wait_steps import text_of
from covey.guard.grants.guardian import REQUEST_ACCESS
from covey.journal.store import Store
from covey.reports.feedback import feedback_on, ranked, verdict_of
from covey.runtime.evaluation.checks import is_call
from covey.runtime.evaluation.recorded import (
    agent_entry,
    overlaps,
    state_address,
    step_below_root,
)
from covey.runtime.undo.plan import UNDO_AGENT
from covey.types import events as ev
from covey.types.conversation import HANDOFFS_NOTE
from covey.types.feedback import Feedback
from covey.types.outcome import Outcome
from covey.types.values import Json, digest, plain

# These only work on the conversation or on the agent's own files, so they run as they are today.
_NOT_RECORDED = (
    PAGER,
    "skill",
    "tool_search",
    "todowrite",
    "ask_user",
    "handoff",
    "delegate",
    REQUEST_ACCESS,
)
# covey stopped such a call before its tool ran, and will decide again.
_REFUSALS = ("rejected", "expired", "budget", "config")


def can_be_a_case(started: ev.RunStarted) -> bool:
    """False for a batch, an evaluation, a trial, an undo and a part of a fan-out."""
    terms = started.terms
    return not (
        terms.is_batch_or_evaluation or terms.trial or started.origin or started.agent == UNDO_AGENT
    )


async def case_from(store: Store, run: str) -> Json:
    """None if the run cannot be a case. Secrets are masked."""
    events = await store.events(run)
    state = RunState(events)
    started, root = state.started, state.root
    if not can_be_a_case(started):
        return None
    task = root.input if root and root.input is not None else started.task
    steps = sorted([each async for each in _steps(store, state.top)], key=lambda e: e.started_at)
    case = {"id": run, "run": run, **task, "user": started.user, "labels": started.labels}
    case |= _script(steps) | {"handoffs": (state.top.notes or {}).get(HANDOFFS_NOTE)}
    case = {key: value for key, value in case.items() if key == "input" or value}
    feedback = await feedback_on(store, run, events)
    return case | {"tools": _recorded_calls(steps)} | _checks(state.outcome, steps, feedback)


async def _steps(store: Store, parent: StepState) -> AsyncIterator[StepState]:
    """Without the steps inside an effect, since a case does not run the effect's code."""
    for step in parent.children.values():
        if step.adopted and await store.ends(step.adopted.child):
            step = RunState(await store.events(step.adopted.child)).top
        yield step
        if not step.effect:
            async for each in _steps(store, step):
                yield each


def _recorded_calls(steps: Sequence[StepState]) -> list[Json]:
    calls, writes = [], []
    for step in steps:
        is_state = step.action == "tool" and step.name.startswith(("memory_", "blackboard_"))
        if step.kind == WRITES_STATE:
            writes.append(state_address(step.name, step.input))
        # The trial makes the run's writes too, and then reads its own.
        uses_own_writes = is_state and overlaps(state_address(step.name, step.input), writes)
        if step.name in _NOT_RECORDED or uses_own_writes:
            continue
        is_plain_function = step.action == "agent" and step.is_user_code and not step.children
        if is_plain_function and step.status == "completed" and step_below_root(step.key):
            calls.append((step, {"tool": agent_entry(step.name), "result": step.value}))
        is_read = is_call(step) and not step.children
        was_refused = step.error and step.error.kind in _REFUSALS and not step.effect
        if step.finished and (step.effect or is_read) and not was_refused:
            ending = {"error": plain(step.error)} if step.error else {"result": step.value}
            calls.append((step, {"tool": step.name, "arguments": step.exact_input, **ending}))
    return _with_steps_if_ambiguous(calls)


def _with_steps_if_ambiguous(entries: Sequence[tuple[StepState, Json]]) -> list[Json]:
    """Equal calls of concurrent steps may come in another order, so those name their steps."""
    keys = [digest([entry["tool"], entry.get("arguments")]) for _, entry in entries]
    counts = Counter(keys)
    return [
        entry | ({"step": step_below_root(step.key)} if counts[key] > 1 else {})
        for key, (step, entry) in zip(keys, entries, strict=True)
    ]


def _script(steps: Sequence[StepState]) -> dict[str, list[Json]]:
    """An approver's correction is left out: the agent should get the arguments right by itself."""
    script, approvals = defaultdict(list), []
    for step in steps:
        for approval, answer in step.answers:
            if approval.kind != "unknown_outcome":
                given = {"tool": approval.tool or "approve", "approve": answer.approved}
                extra = {"note": answer.note or None, "data": answer.data}
                approvals.append((step, given | {k: v for k, v in extra.items() if v is not None}))
        if step.wait and step.wait_end and not (answer := step.wait_end.answer).expired:
            if step.wait.question:
                script["answers"].append(answer.data.get("input", text_of(answer.data)))
            else:
                script["signals"].append({"name": step.wait.name, "data": answer.data})
    return {"approvals": _with_steps_if_ambiguous(approvals), **script}


def _checks(
    outcome: Outcome | None, steps: Sequence[StepState], feedback: Sequence[Feedback]
) -> dict[str, Json]:
    status, result = (outcome.status, outcome.result) if outcome else ("interrupted", None)
    verdict = verdict_of(feedback)
    opinions = [e for e in ranked(feedback) if e.step is None and e.verdict == verdict]
    expected = [each.expected for each in opinions if each.expected is not None]
    checks: dict[str, Json] = {}
    if notes := [each.note for each in feedback if each.note]:
        checks["note"] = "\n".join(notes)
    is_good = verdict == "good"
    if expected or (is_good and status == "completed"):
        checks["expected"] = expected[-1] if expected else result
    elif opinions and status == "completed":
        checks["unexpected"] = result
    objected = {each.step for each in feedback if each.step}
    for step in (each for each in steps if each.key in objected and each.action == "tool"):
        was_corrected = step.answers[-1][1].approved
        key = "expected_calls" if was_corrected else "unexpected_calls"
        checks.setdefault(key, []).append({"tool": step.name, "arguments": step.exact_input})
    # A run that was bad, or that failed, should complete. Any other should end as it did.
    should_change = (opinions and not is_good) or "unexpected_calls" in checks
    stays = status in ("rejected", "waiting") and not should_change
    return checks | {"status": status if stays else "completed"}
