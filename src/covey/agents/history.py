"""Builds the messages that a new turn's agent gets from the earlier turns of its conversation."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile

from covey.execution import requests
from covey.execution.middleware.approval import correction_notice
from covey.execution.run_state import RunState
from covey.execution.screening import REFUSED_MESSAGE, result_was_withheld, shown_task
from covey.execution.step_state import StepState
from covey.execution.wait_steps import text_of
from covey.journal.sessions import EarlierTurns
from covey.journal.store import Store
from covey.reports.conversation import runs_of
from covey.types import events as ev
from covey.types.conversation import HANDOFFS_NOTE, SUCCESSOR_NOTE
from covey.types.effects import Effect
from covey.types.messages import Message, Reply
from covey.types.taint import StoredTaint
from covey.types.task import Task
from covey.types.values import as_text, decode, digest

NOTE = "history"
# The limit for a message or a result that no model has seen, because its turn ended first.
MAX_UNSEEN_CHARACTERS = 10_000
# Only the turn that cut a text can page through the rest.
_PAGING_HINT = re.compile(r' (Read them|Go on) with read_result\(id="[^"]*", offset=\d+\)\.(?=\])')


@dataclass(frozen=True, slots=True)
class History:
    messages: tuple[Message, ...]
    """Valid for any provider: every call has its result."""
    unknown_effects: tuple[Effect, ...]
    handoffs: dict[str, str]
    unread_steering: list[ev.Steered]
    """The messages that came too late for their turn, and began no turn of their own."""
    taints: list[StoredTaint]
    """The taints of the steps whose words the messages have."""


async def history_until(store: Store, latest: str | None) -> History:
    """The conversation up to the end of the turn `latest`."""
    handoffs: dict[str, str] = {}
    later_handoffs: list[ev.HandedOff] = []
    parts: list[list[Message]] = []
    built: list[Message] = []
    unknown: list[Effect] = []
    superseded: set[str] = set()
    unread: list[ev.Steered] = []
    passed_on: set[str] = set()
    taints: list[StoredTaint] = []
    while latest:
        state = RunState(await store.verified_events(latest))
        before = await store.turns_before(latest)
        unread[:0] = (each for each in _left_unread(state) if each.id not in passed_on)
        passed_on |= state.steering_ids
        handoffs = dict((state.top.notes or {}).get(HANDOFFS_NOTE, {}))
        later_handoffs += _handoffs_in(state)
        given, own = _messages(state)
        parts.append(own)
        taints += _taints(state)
        # A turn stores the history that it was given. If that is current, no earlier turn is read.
        is_current = await _is_current(store, state, before)
        if not is_current:  # Only the earlier turns show which of their effects are settled.
            superseded |= {each.step for each in state.inherited_effects if each.superseded}
            state.inherited_effects = []
        unknown += (each for each in state.unknown_effects() if each.step not in superseded)
        if is_current and _has_normalized_history(state):
            built = given
        elif is_current:
            parts.append(given)
        latest = None if is_current else before.latest
    added = _distinct_ids([*chain.from_iterable(reversed(parts))], built)
    portable = (*built, *map(_portable, added))
    # A turn that waited may have handed off after later turns ended.
    for each in sorted(later_handoffs, key=lambda each: each.at):
        handoffs[each.agent] = each.to
        handoffs.pop(each.to, None)
    return History(portable, tuple(unknown), handoffs, unread, taints)


async def _is_current(store: Store, turn: RunState, before: EarlierTurns) -> bool:
    """Whether no earlier turn has continued or been erased since `turn` was given its history."""
    noted, started = (turn.top.notes or {}).get(NOTE), turn.started
    if started.session is None or not isinstance(noted, str):
        return started.session is None or noted == before.fingerprint
    # Journals of formats 1 to 4 have a digest there.
    runs = await runs_of(store, started.session, started.user)
    earlier = takewhile(lambda info: info.run != started.run, runs)
    return noted == digest([[info.run, info.updated_at] for info in earlier])


def _has_normalized_history(turn: RunState) -> bool:
    """Whether the turn's history came from `history_until`, and not from its caller or a hook."""
    is_changed = turn.root is not None and turn.root.changed_input is not None
    return not (is_changed or "history" in turn.started.task)


def _portable(message: Message) -> Message:
    # Signed thinking is bound to one model, one set of tools and one prefix.
    return replace(message.without_thinking(), text=_PAGING_HINT.sub("", message.text))


def _left_unread(state: RunState) -> list[ev.Steered]:
    """A run that can still be resumed keeps the messages for its own model."""
    outcome = state.outcome
    is_over = outcome and outcome.status == "completed" and not outcome.next_turn
    return [*state.unread_steering.values()] if is_over else []


def _taints(state: RunState) -> Iterator[StoredTaint]:
    """A model's tool results are in the history, even if its answer carried no taint."""
    root = state.root
    task = Task.from_json(root.exact_input if root and root.input is not None else {})
    speakers = [root, _answering(root), *_participants(_answering(root), task)] if root else []
    for step in dict.fromkeys([state.top, *speakers]):
        if step.taint:
            yield StoredTaint(step.taint, f"{state.started.run}/{step.key}")


def _handoffs_in(state: RunState) -> Iterator[ev.HandedOff]:
    """Omits a handoff whose target a hook refused, since it would block every later turn."""
    for step in state.top.walk():
        if handoff := step.handed_to:
            target = step.children.get(handoff.to)
            if not (target and target.error and not target.children):
                yield handoff


def _answering(step: StepState) -> StepState:
    """The agent to which earlier handoffs led the turn, or `step` if there were none."""
    successor = step.children.get((step.notes or {}).get(SUCCESSOR_NOTE, ""))
    return _answering(successor) if successor else step


def _messages(state: RunState) -> tuple[list[Message], list[Message]]:
    """The history that a turn kept, and the messages that it added."""
    root = state.root
    begun = root is not None and root.input is not None
    task = Task.from_json(root.exact_input if root and begun else state.started.task)
    first = root and _answering(root)
    participants = list(_participants(first, task))
    others = [each for agent in participants for each in _exchanges(agent)]
    if root is None or first is None or (last := _last_model_call(first)) is None:
        message = _message_with_files(participants) or Message("user", _unanswered_message(state))
        return list(task.history), [message, *others, _closing_message(state)]

    messages = requests.messages(last)
    compacted = messages[: len(task.history)] != list(task.history)
    given = [] if compacted else list(task.history)
    own = messages[len(given) :]
    if last.status == "completed":
        own += _last_round(last)
    if any(map(result_was_withheld, first.lineage())) or (
        last.withheld and root.status != "completed"
    ):
        # The closing message has the result as the hooks let it through, if they did.
        own = _without_answers(own)
    own += others
    answered = state.outcome and state.outcome.status == "completed"
    if not (answered and own[-1].role == "assistant" and own[-1].text):
        own.append(_closing_message(state))
    return given, own


def _message_with_files(agents: Iterable[StepState]) -> Message | None:
    """The user's message as a model saw it, if it had attachments that the provider accepted."""
    for agent in agents:
        if (last := _last_model_call(agent)) and (task := Task.from_json(agent.exact_input)).files:
            messages = requests.messages(last)
            if tuple(messages[: len(task.history)]) == tuple(task.history):
                return messages[len(task.history)]
    return None


def _last_model_call(agent: StepState) -> StepState | None:
    """What a hook or a provider refused must not come back to the model as history."""
    steps = reversed(agent.children.values())
    asked = (step for step in steps if step.action == "model" and step.status != "new")
    return next((step for step in asked if not step.error), None)


def _without_answers(messages: Iterable[Message]) -> list[Message]:
    blanked = (replace(each, text="") if each.role == "assistant" else each for each in messages)
    return [each for each in blanked if each.role != "assistant" or each.calls]


def _participants(step: StepState | None, task: Task) -> Iterator[StepState]:
    """The questions, and the model agents that were given the user's message, below the root.

    Left out are delegates, routers, whose output is typed, and parts that ran side by side.
    """
    for child in step.children.values() if step else ():
        if child.action == "wait" and child.wait and child.wait.question:
            yield child
        elif child.action in ("agent", "group") and not child.overlapped:
            if child.kind == "model" and "output" not in decode(child.definition or "{}"):
                has_message = child.input.get("prompt", "") == task.prompt
                if has_message or "history" in child.input:
                    yield child
            yield from _participants(child, task)


def _exchanges(step: StepState) -> list[Message]:
    """A question with its answer, or a model agent's tool calls, results and steering messages."""
    if step.wait and step.wait.question:
        if step.status != "completed":
            return []
        answer = text_of(step.value) if step.wait.question.schema is None else as_text(step.value)
        return [
            Message("assistant", step.wait.question.question),
            Message("user", answer or "(none)"),
        ]
    if (last := _last_model_call(step)) is None:
        return []
    messages = requests.messages(last)
    given = list(Task.from_json(step.exact_input).history)
    after_task = len(given) + 1 if messages[: len(given)] == given else 1
    last_round = _last_round(last) if last.status == "completed" else []
    return _without_answers([*messages[after_task:], *last_round])


def _unanswered_message(state: RunState) -> str:
    """The user's message, for a turn whose first agent made no model call that succeeded."""
    outcome = state.outcome
    by_a_person = any(step.answers for step in state.steps.values())
    if outcome and outcome.status == "rejected" and not (by_a_person or _rejected_a_result(state)):
        return REFUSED_MESSAGE
    task = Task.from_json(shown_task(state))
    text = "\n\n".join(filter(None, [as_text(task.input or ""), task.prompt])) or "Begin."
    return text if outcome is None or outcome.status != "failed" else _cut(text)


def _rejected_a_result(state: RunState) -> bool:
    """Whether a hook or a `reject_if` rejected a result, and not the user's message."""
    has_result = state.root is not None and state.root.value is not None
    judged = (step for step in state.steps.values() if step.error and result_was_withheld(step))
    return has_result or any(judged)


def _cut(text: str) -> str:
    return text[:MAX_UNSEEN_CHARACTERS] + "\n[cut]" * (len(text) > MAX_UNSEEN_CHARACTERS)


def _last_round(step: StepState) -> list[Message]:
    assert step.parent is not None
    message = Reply.from_json(step.value).message
    turn = int(step.key.rpartition("turn-")[2].partition("#")[0])
    results = []
    for number, call in enumerate(message.calls, 1):
        made = step.parent.children.get(requests.call_name(turn, number, call.name))
        is_error = made is not None and made.status == "failed"
        text = (correction_notice(made) if made else "") + _result(made)
        results.append(Message("tool", text, call_id=call.id, is_error=is_error))
    return [message, *results] if message.text or results else []


def _result(step: StepState | None) -> str:
    if step is None:
        return "This call did not run."
    if step.error:
        return f"Error: {step.error}"
    if step.status == "completed":
        return _cut(as_text(step.value))
    if step.in_doubt:
        return "This call was interrupted, and its outcome is unknown."
    if any(each.asking for each in (step, *step.walk())):
        return "Pending: this call is waiting for a person's approval. Do not make it again."
    if any(each.is_waiting for each in step.walk()):
        return "Pending: this call is waiting for a timer, a signal or an answer. Do not repeat it."
    return "This call has not finished."


def _closing_message(state: RunState) -> Message:
    outcome = state.outcome
    if outcome and outcome.status == "completed":
        return Message("assistant", as_text(outcome.result) or "(no answer)")
    if outcome and outcome.status == "waiting":
        questions = " ".join(approval.question for approval in state.approvals.values())
        about = f"approval: {questions}" if questions else "a timer, a signal or an answer"
        return Message("assistant", f"[This turn is pending, waiting for {about}]")
    status = outcome.status if outcome else "interrupted"
    cause = f": {outcome.error}" if outcome and outcome.error else ""
    return Message("assistant", f"[This turn ended {status}{cause}]")


def _distinct_ids(messages: Sequence[Message], earlier: Iterable[Message]) -> list[Message]:
    """Replace missing or repeated call ids. Results follow their calls, so match by position."""
    has_calls = any(message.calls for message in messages)
    seen = {call.id for message in earlier for call in message.calls} if has_calls else set()
    waiting: list[str] = []
    result = []
    for message in messages:
        if message.calls:
            calls = []
            for call in message.calls:
                id = f"call_{digest(len(seen))}" if not call.id or call.id in seen else call.id
                seen.add(id)
                calls.append(replace(call, id=id))
            waiting = [call.id for call in calls]
            message = replace(message, calls=tuple(calls))
        elif message.role == "tool":
            message = replace(message, call_id=waiting.pop(0))
        result.append(message)
    return result
