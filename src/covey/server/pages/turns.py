"""What was said within a turn of a conversation, between its message and its result."""

from dataclasses import asdict

from covey.execution.wait_steps import text_of
from covey.journal.store import Store
from covey.server.run_cache import events_after
from covey.types import events as ev
from covey.types.conversation import HANDOFFS_NOTE, SCREENED_NOTE, STEERING_NOTE
from covey.types.taint import CLEAN
from covey.types.values import Json


async def exchanges(store: Store, run: str, agent: str) -> Json:
    """The turn's questions, answers, steering, early replies and handoffs, speaker and sources."""
    turn = _Turn(agent)
    async for event in events_after(store, run, 0):
        turn.apply(event)
    sources = [*map(asdict, turn.taint.sources)]
    return {"speaker": turn.speaker, "exchanges": [*turn.said.values()], "sources": sources}


class _Turn:
    def __init__(self, agent: str) -> None:
        self.speaker = agent
        self.taint = CLEAN
        self.said: dict[tuple[str, str], Json] = {}
        self._taken_over_by: set[str] = set()
        self._answers: dict[str, str] = {}
        """The id of each step's latest answer."""
        self._speakers: set[str] = set()
        """The steps of the agents that have spoken to the user."""
        self._replies: dict[str, str] = {}
        """For each of those steps, the text of its model's latest reply, if that called no tool."""

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.WaitStarted() if event.wait.question:
                self._add("question", event.wait.id, by=self.speaker, **asdict(event.wait.question))
            case ev.WaitEnded() if ("question", event.id) in self.said and event.answer.expired:
                self._add("expiry", event.id)
            case ev.WaitEnded() if ("question", event.id) in self.said:
                files = [each["name"] for each in event.answer.data.get("files", ())]
                self._add("answer", event.id, text=text_of(event.answer.data), files=files)
                self._answers[event.step] = event.id
            case ev.Tainted():
                self.taint |= event.taint
            case ev.Steered():
                self._add("steering", event.id, text=event.text, is_unread=True)
            case ev.HandedOff():
                self._add(
                    "handoff", str(event.seq), by=event.agent, to=event.to, reason=event.reason
                )
                self.speaker = event.to
            case ev.Noted() if event.name == HANDOFFS_NOTE and not event.step:
                self._taken_over_by = set(event.data.values())
            case ev.StepStarted(action="agent") if event.name in {
                self.speaker,
                *self._taken_over_by,
            }:
                self.speaker = event.name
                self._speakers.add(event.step)
            case ev.StepCompleted(value={"message": dict(message)}) if not event.withheld:
                if (agent := event.step.rpartition("/")[0]) in self._speakers:
                    self._replies[agent] = "" if message.get("calls") else message.get("text", "")
            case ev.Noted() if event.name.startswith(STEERING_NOTE):
                self._read_steering(event)
            case ev.Noted() if event.name.startswith(SCREENED_NOTE) and event.step in self._answers:
                self.said["answer", self._answers[event.step]]["text"] = event.data
            case ev.RunEnded() if event.outcome.next_turn:  # That turn shows them as its message.
                self.said = {key: e for key, e in self.said.items() if not e.get("is_unread")}

    def _read_steering(self, note: ev.Noted) -> None:
        """The user has seen the reply that a message interrupted, so that reply stays in view."""
        if reply := self._replies.pop(note.step, ""):
            self._add("reply", str(note.seq), by=self.speaker, text=reply)
        for id, text in note.data.items():
            if message := self.said.pop(("steering", id), None):
                self.said["steering", id] = message | {"text": text, "is_unread": False}

    def _add(self, kind: str, id: str, **facts: Json) -> None:
        self.said[kind, id] = {"kind": kind, "id": id, **facts}
