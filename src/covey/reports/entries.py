"""A run's events as the entries of its audit trail, before any settings filter them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, TypeAlias

from covey.execution import requests
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.types import events as ev
from covey.types.errors import Failure
from covey.types.messages import File
from covey.types.outcome import Approval, iso
from covey.types.values import Json, decode

Category: TypeAlias = Literal[
    "agent_inputs",
    "agent_outputs",
    "tool_calls",
    "decision_rationale",
    "approvals",
    "internal_prompts",
]
INPUTS: Final = "agent_inputs"
OUTPUTS: Final = "agent_outputs"
TOOLS: Final = "tool_calls"
DECISIONS: Final = "decision_rationale"
APPROVALS: Final = "approvals"
PROMPTS: Final = "internal_prompts"

_AGENT_DATA: tuple[Category, ...] = (INPUTS, OUTPUTS)
_ANYTHING: tuple[Category, ...] = (INPUTS, OUTPUTS, TOOLS, DECISIONS, APPROVALS)
# For each action: the prefix of its entries' names, and the category of its final entry.
_KINDS: dict[ev.Action, tuple[str, Category]] = {
    "agent": ("agent", OUTPUTS),
    "tool": ("tool", TOOLS),
    "step": ("tool", TOOLS),
    "model": ("model", PROMPTS),
}


@dataclass(frozen=True, slots=True)
class Content:
    """A value, and the other categories whose content it can carry."""

    value: Json
    may_quote: tuple[Category, ...] = ()
    copy_of: Category | None = None


@dataclass(slots=True)
class AuditEntry:
    seq: int
    at: float
    step: StepState
    agent: str
    category: Category | None
    """None for the run's own entries, which no setting removes."""
    event: str
    facts: dict[str, Json] = field(default_factory=dict)
    """Names and verdicts, which show at every level."""
    content: dict[str, Content] = field(default_factory=dict)


def entries_of(events: Sequence[ev.Event], state: RunState) -> list[AuditEntry]:
    """`state` must have been built from all the `events`."""
    reader = _Reader(state)
    for event in events:
        reader.read(event)
    return reader.entries


def is_policy_verdict(note: ev.Noted) -> bool:
    return note.name.partition("#")[0] == "policy"


class _Reader:
    def __init__(self, state: RunState) -> None:
        self.entries: list[AuditEntry] = []
        self._state = state
        self._begun: set[StepState] = set()
        self._calls: dict[str, AuditEntry] = {}
        self._arguments: dict[str, Json] = {}
        self._effects: dict[str, int] = {}
        self._asked: dict[str, Approval] = {}
        self._workflows: set[str] = set()
        # A workflow keeps the answer to a review among its results, so from then on they quote it.
        self._reviews: tuple[Category, ...] = ()

    def read(self, event: ev.Event) -> None:
        step = self._state.step_of(event)
        match event:
            case ev.RunStarted() | ev.RunResumed() | ev.RunEnded():
                self._run(event)
            case ev.ApprovalAsked() | ev.ApprovalAnswered() | ev.ApprovalWithdrawn():
                self._approval(event)
            case ev.WaitStarted() | ev.WaitEnded() | ev.WaitWithdrawn():
                self._wait(event)
            case ev.Steered() | ev.HandedOff():
                self._conversation(event)
            case ev.Noted():
                self._note(event)
            case ev.Tainted(taint=taint) if taint.sources:
                sources = Content([*map(str, taint.sources)], _ANYTHING)
                self._add(event, None, "read_untrusted", sources=sources)
            case ev.Published():
                facts = {"type": event.type, "sender": event.sender, "recipient": event.recipient}
                content = Content(event.content, _ANYTHING)
                self._add(event, OUTPUTS, "message", facts, content=content)
            case ev.Adopted() if not (event.child_seq or event.usage.tokens):
                self._add(event, None, "handed_over", {"to_run": event.child})
            case ev.StepKept() | ev.StepReset():
                self._add(event, None, "step_kept" if type(event) is ev.StepKept else "step_reset")
            case ev.StepStarted() if event.action in ("agent", "model"):
                self._begin(step, event)
            case ev.StepCompleted() | ev.StepFailed() | ev.StepCancelled() | ev.StepRetried():
                if step.action in _KINDS:
                    self._end(step, event)
            case _ if step.action in ("tool", "step"):
                self._call(step, event)

    def _conversation(self, event: ev.Steered | ev.HandedOff) -> None:
        if isinstance(event, ev.Steered):
            text = Content(event.text, _ANYTHING)
            self._add(event, None, "steered", {"by": event.by}, text=text)
        else:
            reason = Content(event.reason, _ANYTHING)
            self._add(event, DECISIONS, "handoff", {"to": event.to}, reason=reason)

    def _add(
        self,
        event: ev.Event,
        category: Category | None,
        name: str,
        facts: dict[str, Json] | None = None,
        **content: Content,
    ) -> AuditEntry:
        step = self._state.step_of(event)
        agents = (each.name for each in step.lineage() if each.action == "agent" and each.name)
        agent = next(agents, self._state.started.agent)
        entry = AuditEntry(event.seq, event.at, step, agent, category, name, facts or {}, content)
        self.entries.append(entry)
        return entry

    def _run(self, event: ev.RunStarted | ev.RunResumed | ev.RunEnded) -> None:
        # The task and the result are left out, since the root agent's entries have them.
        if isinstance(event, ev.RunStarted):
            keys = ("by", "user", "session", "labels", "correlation_id", "forked_from", "parent")
            facts = {key: getattr(event, key) for key in keys if getattr(event, key)}
            self._add(event, None, "run_started", facts)
        elif isinstance(event, ev.RunResumed):
            self._add(event, None, "run_resumed", {"by": event.by} if event.by else {})
        else:
            entry = self._add(event, None, "run_ended", {"status": event.outcome.status})
            if error := event.outcome.error:
                entry.facts["kind"] = error.kind
                entry.content["message"] = Content(error.message, _ANYTHING, OUTPUTS)

    def _begin(self, step: StepState, event: ev.StepStarted) -> None:
        if step in self._begun:
            return
        self._begun.add(step)
        if event.kind == "workflow":
            self._workflows.add(step.key)
        if step.action == "agent":
            self._add(event, INPUTS, "agent_input").content.update(self._task(step))
        else:
            request = Content(_request(step), _ANYTHING)
            self._add(event, PROMPTS, "model_request", {"model": step.name}, request=request)

    def _task(self, step: StepState) -> Iterator[tuple[str, Content]]:
        task, given = step.exact_input or {}, self._state.started.task
        for key in ("prompt", "input"):
            if key in task:  # Unless the run's caller gave it, it may be made from results.
                yield key, Content(task[key], () if task[key] == given.get(key) else (OUTPUTS,))
        if "files" in task:
            yield "files", Content([_file(each) for each in task["files"]])
        if "context" in task:
            yield "context", Content(task["context"], self._reviews, OUTPUTS)
        if "history" in task:
            yield "history", Content([*map(_message, task["history"])], _ANYTHING, OUTPUTS)

    def _call(self, step: StepState, event: ev.Event) -> None:
        """List a call at the point where it was requested, with the arguments that it ran with."""
        key, facts = step.key, {"tool": step.name}
        match event:
            case ev.StepStarted() if event.input is not None:
                self._arguments[key], self._effects[key] = event.input, 0
                arguments = _call_content(step, event.input)
                self._calls[key] = self._add(event, TOOLS, "tool_call", facts, arguments=arguments)
            case ev.StepChanged():
                self._arguments[key], content = event.input, self._calls[key].content
                if not self._effects[key]:
                    content.setdefault("original_arguments", content["arguments"])
                    content["arguments"] = _call_content(step, event.input)
            case ev.EffectIntended():
                if self._effects[key]:
                    arguments = _call_content(step, self._arguments[key])
                    self._add(event, TOOLS, "tool_repeated", facts, arguments=arguments)
                self._effects[key] += 1
            case ev.EffectPostponed():
                self._effects[key] -= 1

    def _end(self, step: StepState, event: ev.Event) -> None:
        word, category = _KINDS[step.action]
        facts = {} if word == "agent" else {word: step.name}
        match event:
            case ev.StepCompleted() if word == "agent":
                quoted = self._reviews if step.key in self._workflows else ()
                self._add(event, category, "agent_output", result=Content(event.value, quoted))
            case ev.StepCompleted() if word == "tool":
                self._add(
                    event, category, "tool_result", facts, result=_call_content(step, event.value)
                )
            case ev.StepCompleted():
                facts["model"] = step.attempts[-1].model if step.attempts else step.name
                reply = Content(_message(event.value["message"]), (OUTPUTS, TOOLS))
                self._add(event, category, "model_reply", facts, reply=reply)
            case ev.StepFailed():
                entry = self._failure(event, category, f"{word}_failed", facts, event.error)
                if event.partial is not None:
                    entry.content["partial"] = Content(event.partial, (OUTPUTS, *self._reviews))
            case ev.StepRetried():
                self._failure(event, category, f"{word}_retried", facts, event.error)
            case ev.StepCancelled():
                self._add(event, category, f"{word}_cancelled", facts)

    def _failure(
        self, event: ev.Event, category: Category, name: str, facts: Json, error: Failure
    ) -> AuditEntry:
        message = Content(error.message, _ANYTHING)
        return self._add(event, category, name, facts | {"kind": error.kind}, message=message)

    def _note(self, event: ev.Noted) -> None:
        data = event.data
        if event.topic == "decision":
            facts = {key: data[key] for key in ("about", "rule", "outcome")}
            values = Content(data["values"], (*_AGENT_DATA, *self._reviews))
            self._add(event, DECISIONS, "decision", facts, values=values)
        elif event.topic == "detour":
            facts = {"about": data["step"], "action": data["action"], "to": data["to"]}
            self._add(event, DECISIONS, "detour", facts, reason=Content(data["reason"], _ANYTHING))
        elif is_policy_verdict(event):
            tool = self._state.step_of(event).name
            self._add(event, DECISIONS, "policy", {"tool": tool, **data})

    def _wait(self, event: ev.WaitStarted | ev.WaitEnded | ev.WaitWithdrawn) -> None:
        if isinstance(event, ev.WaitStarted):
            facts = {key: event.wait.to_json()[key] for key in ("id", "kind", "name", "until")}
            entry = self._add(event, None, "wait_started", facts)
            if event.wait.question:
                entry.content["question"] = Content(event.wait.question.question, _ANYTHING)
        elif isinstance(event, ev.WaitWithdrawn):
            self._add(event, None, "wait_withdrawn", {"id": event.id})
        elif event.answer.expired:
            self._add(event, None, "wait_expired", {"id": event.id})
        else:
            facts = {"id": event.id, "signal_id": event.answer.note, "by": event.answer.by}
            data = Content(event.answer.data, _ANYTHING)
            self._add(event, None, "signal_received", facts, data=data)

    def _approval(
        self, event: ev.ApprovalAsked | ev.ApprovalAnswered | ev.ApprovalWithdrawn
    ) -> None:
        if isinstance(event, ev.ApprovalAsked):
            asked = self._asked[event.approval.id] = event.approval
            facts = {"kind": asked.kind, "tool": asked.tool, "expires_at": iso(asked.expires_at)}
            entry = self._add(event, APPROVALS, "approval_asked", {"id": asked.id} | facts)
            entry.content["question"] = Content(asked.question, _quoted_by_question(asked))
            if asked.data is not None:
                entry.content["data"] = Content(asked.data, _quoted_by_data(asked, entry.step))
        elif isinstance(event, ev.ApprovalWithdrawn):
            self._add(event, APPROVALS, "approval_withdrawn", {"id": event.id})
        elif event.answer.expired:
            self._add(event, APPROVALS, "approval_expired", {"id": event.id})
        else:
            answer = event.answer
            verdict = {"id": event.id, "approved": answer.approved, "by": answer.by}
            entry = self._add(event, APPROVALS, "approval_answered", verdict)
            if self._asked[event.id].kind == "gate":
                self._reviews = (APPROVALS,)
            quoted = _quoted_by_data(self._asked[event.id], entry.step)
            said = {
                "note": Content(answer.note or None),
                "data": Content(answer.data, quoted),
                "arguments": Content(answer.arguments, quoted),
            }
            entry.content = {key: each for key, each in said.items() if each.value is not None}


def _call_content(step: StepState, value: Json) -> Content:
    """The values of a delegation or a `ctx.step` may quote agents' inputs and outputs."""
    return Content(value, _AGENT_DATA if step.action == "step" or step.name == "delegate" else ())


def _quoted_by_data(asked: Approval, step: StepState) -> tuple[Category, ...]:
    if asked.kind == "gate":
        return _quoted_by_question(asked) or _AGENT_DATA
    return (TOOLS, *_call_content(step, None).may_quote)


def _quoted_by_question(asked: Approval) -> tuple[Category, ...]:
    if asked.kind != "gate":
        return (TOOLS,)  # The question can name a file.
    # A workflow's request for a review repeats the failure.
    return _ANYTHING if isinstance(asked.data, dict) and "failure" in asked.data else ()


def _request(step: StepState) -> Json:
    """Only what this request adds to the request in `after`, so that the trail grows linearly."""
    if step.changed_input is not None:
        request = requests.exact(step)
    else:
        as_text = ("tools", "output_schema")
        request = {k: decode(v) if k in as_text else v for k, v in step.input.items()}
    return request | {"messages": [*map(_message, request["messages"])]}


def _message(message: Json) -> Json:
    shown = {key: value for key, value in message.items() if key != "native"}
    return shown | {"files": [*map(_file, shown["files"])]} if "files" in shown else shown


def _file(file: Json) -> Json:
    size = len(File.from_json(file).data)
    return {"name": file["name"], "media_type": file["media_type"], "bytes": size}
