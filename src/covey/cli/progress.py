"""Follows a run's events for the terminal: a live tree, and the log that -v prints."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from covey.cli.output import comma_separated, cost, note, seconds, spending
from covey.execution.undo import UNDO_SUFFIX
from covey.types import events as ev
from covey.types.messages import Reply
from covey.types.outcome import Wait, status_of
from covey.types.usage import NOTHING, Usage
from covey.types.values import Json, as_text, clip

MARKS = {
    "running": ("●", "cyan"),
    "completed": ("✓", "green"),
    "failed": ("✗", "red"),
    "rejected": ("✗", "magenta"),
    "waiting": ("?", "yellow"),
    "sleeping": ("◷", "yellow"),  # Waiting for a timer or a signal, and not for a person.
    "cancelled": ("○", "dim"),
    "interrupted": ("○", "yellow"),
    "decision": ("◆", "blue"),
    "detour": ("↪", "yellow"),
    "handoff": ("→", "blue"),
    "steering": ("»", "blue"),
}
TODO_MARKS = {"completed": "[x]", "in_progress": "[>]"}
FRAMES_PER_SECOND = 10
MAX_FINISHED_SHOWN = 6
MAX_STREAMED_CHARACTERS = 600

Remark = ev.Noted | ev.Steered | ev.HandedOff


@dataclass(slots=True, eq=False)
class Node:
    action: str
    name: str
    agent: str
    started: float
    is_workflow: bool = False
    """Also true for a group in a workflow. Child steps have names that the author chose."""
    about: str = ""
    status: str = "running"
    ended: float | None = None
    usage: Usage = NOTHING
    streamed: str = ""
    todos: Json = None
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    hidden: int = 0
    """Finished children that were dropped, to keep the tree short and its memory flat."""


@dataclass(frozen=True, slots=True)
class Line:
    indent: int
    status: str | None
    text: str
    remark: str = ""


class Progress:
    """An event subscriber that builds the tree. A resumed run shows only the steps that run now."""

    def __init__(self, *, verbose: bool) -> None:
        self._verbose = verbose
        self.verdicts: dict[str, str] = {}
        """How each approval was answered, by its id."""
        self._top = Node("agent", "", "", 0)
        self._open: dict[str, Node] = {"": self._top}
        self._run = ""

    def __call__(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunStarted | ev.RunResumed):
            if event.run != self._run + UNDO_SUFFIX:  # An undo is shown below the run it undoes.
                self._top = Node("agent", "", "", 0)
            self._open, self._run = {"": self._top}, event.run
        elif isinstance(event, ev.StepStarted):
            self._start(event)
        elif isinstance(event, ev.RunEnded):
            if event.outcome.next_turn != self._run:  # The next turn begins before this comes.
                self._stop_all(event)
        elif isinstance(event, ev.Steered):
            self._note(next(iter(self._top.children), self._top), event)
        elif event.step and (node := self._open.get(event.step)):
            self._update(node, event)

    def _start(self, event: ev.StepStarted) -> None:
        parent = self._open.get(event.step.rpartition("/")[0], self._top)
        agent = event.name if event.action == "agent" else parent.agent
        node = Node(event.action, event.name, agent, event.at, parent=parent)
        node.is_workflow = event.kind == "workflow" or event.action == "group"
        if parent.is_workflow:
            node.name = step_label(event.step, event.action, event.name)
        if event.action == "tool" and event.name == "delegate":  # Show only the child agent.
            self._open[event.step] = node
            node.children = parent.children
            return
        if event.name == "todowrite" and event.input:
            parent.todos = event.input.get("todos")
        elif event.action == "approval" and event.input:
            node.about = clip(event.input["question"], 60)
        elif event.action == "tool" and isinstance(event.input, dict):
            node.about = clip(" ".join(as_text(value) for value in event.input.values()), 60)
        self._open[event.step] = node
        parent.children.append(node)

    def _update(self, node: Node, event: ev.Event) -> None:
        match event:
            case ev.TextDelta() if self._verbose or not event.thinking:
                node.streamed = (node.streamed + event.text)[-MAX_STREAMED_CHARACTERS:]
            case ev.Spent():
                node.name = event.model
                above: Node | None = node
                while above:
                    above.usage += event.usage
                    above = above.parent
            case ev.StepRetried():
                node.streamed, node.about = "", f"retrying: {clip(event.error.message, 60)}"
                if self._verbose:
                    note(f"[{node.agent}][{node.name}] retry in {event.delay:.1f}s: {event.error}")
            case ev.ApprovalAsked():
                node.status = "waiting"
            case ev.WaitStarted():
                node.status = "waiting" if event.wait.question else "sleeping"
                node.about = _describe_wait(event.wait)
            case ev.ApprovalAnswered():
                node.status, self.verdicts[event.id] = "running", event.answer.verdict
            case ev.Noted() | ev.HandedOff() if topic_of(event):
                self._note(node, event)
            case ev.StepCompleted():
                if node.action == "model" and self._verbose:
                    _log_call(node, Reply.from_json(event.value))
                self._end(node, event, "completed")
            case ev.StepFailed():
                node.about = clip(event.error.message, 80)
                self._end(node, event, status_of(event.error))
            case ev.StepCancelled():
                self._end(node, event, "cancelled")

    def _note(self, node: Node, event: Remark) -> None:
        text, topic = describe_note(event), topic_of(event)
        node.children.append(Node("note", text, node.agent, event.at, status=topic, ended=event.at))
        _drop_oldest(node)
        if self._verbose:
            note(f"[{node.agent}] {topic}: {text}")

    def _end(self, node: Node, event: ev.Event, status: str) -> None:
        del self._open[event.step]
        node.status, node.ended, node.streamed = status, event.at, ""
        if node.action == "wait" and status != "failed":
            node.about = ""
        assert node.parent is not None
        # Drop the node: its agent's lines already show the model usage and the to-do list.
        if status == "completed" and (node.action == "model" or node.name == "todowrite"):
            node.parent.children.remove(node)
        _drop_oldest(node.parent)

    def _stop_all(self, event: ev.RunEnded) -> None:
        outcome, status = event.outcome, event.outcome.status
        waits = {each.step: each for each in outcome.waits if each.kind != "approval"}
        asking = [each.step for each in outcome.waits if each.kind in ("approval", "question")]
        for key, node in self._open.items():
            node.ended, node.streamed = event.at, ""
            node.status = status if status in ("waiting", "cancelled") else "interrupted"
            if status == "waiting" and not any(f"{e}/".startswith(f"{key}/") for e in asking):
                node.status = "sleeping"
            if node.action == "wait":  # A resumed step does not announce its wait again.
                node.about = _describe_wait(waits[key]) if key in waits else ""

    def lines(self) -> Iterator[Line]:
        for node in self._top.children:
            yield from _lines(node, 0)


def step_label(key: str, action: str, name: str) -> str:
    """The end of a step's key: in brackets for a group, and with the agent if that differs."""
    own = key.rpartition("/")[2]
    if action == "group":
        return f"[{own}]"
    return f"{own} ({name})" if action == "agent" and name not in own else own


def _describe_wait(wait: Wait) -> str:
    return clip(wait.question.question, 60) if wait.question else f"waits for {wait}"


def topic_of(event: Remark) -> str:
    """The event's key in `MARKS`. Empty for a note that is not shown."""
    if isinstance(event, ev.Noted):
        return event.topic or ""
    return "steering" if isinstance(event, ev.Steered) else "handoff"


def describe_note(event: Remark) -> str:
    """A decision, a detour, a handoff or a steering message, on one line."""
    if isinstance(event, ev.Steered):
        return clip(f"steered{f' by {event.by}' if event.by else ''}: {event.text}", 200)
    if isinstance(event, ev.HandedOff):
        return clip(f"handed to {event.to}: {event.reason}".removesuffix(": "), 200)
    data = event.data
    if event.topic == "decision":
        values = ", ".join(f"{key} = {as_text(value)}" for key, value in data["values"].items())
        text = f"{data['about']}: {data['rule']} → {as_text(data['outcome'])}"
        return clip(f"{text} ({values})" if values else text, 200)
    step = data["step"].removeprefix(f"{event.step}/")
    action = data["action"].replace("_", " ") + (f" to {data['to']}" if data["to"] else "")
    return clip(f"{step}: {action}: {data['reason']}", 200)


def _drop_oldest(owner: Node) -> None:
    finished = [each for each in owner.children if each.ended is not None]
    if len(finished) > MAX_FINISHED_SHOWN:
        owner.children.remove(finished[0])
        (owner.parent if owner.action == "tool" and owner.parent else owner).hidden += 1


def _lines(node: Node, indent: int) -> Iterator[Line]:
    elapsed = seconds(max(0, (node.ended or time.time()) - node.started))
    remark = "" if node.action == "note" else comma_separated(elapsed, spending(node.usage))
    yield Line(indent, node.status, f"{node.name} {node.about}".strip(), remark)
    for todo in node.todos if isinstance(node.todos, list) else ():
        if isinstance(todo, dict):
            mark = TODO_MARKS.get(str(todo.get("status")), "[ ]")
            yield Line(indent + 1, None, f"{mark} {clip(str(todo.get('content')), 200)}")
    if node.hidden:
        yield Line(indent + 1, None, f"… {node.hidden} earlier")
    for child in node.children:
        yield from _lines(child, indent + 1)
    if node.streamed.strip():
        yield Line(indent + 1, "streamed", node.streamed.strip())


def _log_call(node: Node, reply: Reply) -> None:
    prefix, usage = f"[{node.agent}][{node.name}]", node.usage
    if thinking := reply.message.thinking.strip():
        note(f"{prefix} thinking: {thinking}")
    action = clip(", ".join(call.name for call in reply.message.calls), 200) or "answer"
    note(
        f'{prefix} action="{action}" input_tokens={usage.input_tokens} '
        f"output_tokens={usage.output_tokens} cached_tokens={usage.cached_tokens} "
        f"cost={cost(usage)}"
    )
