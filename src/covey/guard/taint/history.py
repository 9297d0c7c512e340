"""Reads a run's texts from the journal, and sorts them by who wrote them.

This happens only once a decision needs them, since a run's state drops the finished steps.
"""

import asyncio
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from covey.execution.execution import Execution
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.execution.taint import ECHO_TOOLS, result_taint
from covey.guard.taint.evidence import Evidence, Kind, Text, Texts
from covey.guard.taint.values import fields_of, values_in, without_fields
from covey.journal.listing import Selection
from covey.journal.sessions import earlier_turns
from covey.journal.store import Store
from covey.types import events as ev
from covey.types.conversation import PATH_INSTRUCTIONS_NOTE, START_INSTRUCTIONS_NOTE
from covey.types.messages import File
from covey.types.taint import CLEAN, Taint
from covey.types.text import decode_lossy
from covey.types.values import Json, decode

FIRST_SEQ = -(2**60)
MAX_CONVERSATIONS = 20


@dataclass(slots=True)
class _EarlierRuns:
    turns: list[tuple[str, bytes]] = field(default_factory=list)
    runs_read: set[str] = field(default_factory=set)
    texts: Texts = field(default_factory=Texts)
    end: int = FIRST_SEQ

    def add(self, texts: Iterable[Text]) -> None:
        for text in texts:
            self.texts.add(replace(text, seq=self.end))
            self.end += 1


Conversations = dict[tuple[str, str | None], _EarlierRuns]
"""By session and user, the least recently used first. So a turn reads only the turn before it."""


class EvidenceReader:
    """Reads the events of one execution's run, each once, and before those the earlier turns."""

    def __init__(self, store: Store, conversations: Conversations) -> None:
        self._store, self._conversations = store, conversations
        self._runs_read: set[str] = set()
        self._texts = Texts()
        self._own: _Collector | None = None
        self._lock = asyncio.Lock()

    async def before(self, run: Execution, step: StepState) -> Evidence:
        async with self._lock:
            if self._own is None:
                self._texts = await run.journal_call(self._of_earlier_runs(run.state.started))
                run.new_events = deque()
                await run.flush()
                self._own = await run.journal_call(self._read(run.id, with_parts=True))
            while run.new_events:
                if run.new_events[0].seq > self._own.state.seq:
                    await run.journal_call(self._add(run.new_events[0], self._own, with_parts=True))
                run.new_events.popleft()
            for text in self._own.texts:
                self._texts.add(text)
            self._own.texts.clear()
        return Evidence(self._texts, step.first_seq)

    async def _of_earlier_runs(self, started: ev.RunStarted) -> Texts:
        parents: list[Text] = []
        while started.origin and started.parent:  # A part of a fan-out goes on from its parent.
            parent = await self._read(started.parent, until=started.origin.step)
            parents, started = parent.texts + parents, parent.state.started
        if started.session is not None and not parents:
            earlier = await self._conversation_before(started, (started.session, started.user))
        else:
            earlier = _EarlierRuns()
            await self._read_turns(earlier, await self._earlier_turns(started))
            earlier.add(parents)
        return earlier.texts.continued(earlier.end)

    async def _conversation_before(
        self, started: ev.RunStarted, key: tuple[str, str | None]
    ) -> _EarlierRuns:
        turns = await self._earlier_turns(started)
        earlier = self._conversations.pop(key, None)
        if earlier is None or earlier.turns != turns[: len(earlier.turns)]:
            earlier = _EarlierRuns()
        self._runs_read |= earlier.runs_read
        await self._read_turns(earlier, turns)
        self._conversations[key] = earlier
        if len(self._conversations) > MAX_CONVERSATIONS:
            del self._conversations[next(iter(self._conversations))]
        return earlier

    async def _earlier_turns(self, started: ev.RunStarted) -> list[tuple[str, bytes]]:
        if started.session is not None:
            return await self._store.read(partial(earlier_turns, run=started.run))
        return [(e.run, b"") for e in await self._store.runs(Selection([started.follows or ""]))]

    async def _read_turns(self, earlier: _EarlierRuns, turns: list[tuple[str, bytes]]) -> None:
        for run, _ in turns[len(earlier.turns) :]:
            earlier.add((await self._read(run, with_parts=True)).texts)
        earlier.turns, earlier.runs_read = turns, set(self._runs_read)

    async def _read(
        self, run: str, *, with_parts: bool = False, until: str | None = None
    ) -> "_Collector":
        collector = _Collector(self._runs_read)
        self._runs_read.add(run)
        for event in await self._store.verified_events(run):
            if event.step == until:
                break
            await self._add(event, collector, with_parts=with_parts)
        return collector

    async def _add(self, event: ev.Event, into: "_Collector", *, with_parts: bool) -> None:
        """With `with_parts`, a step that ran as a child run brings that run's texts."""
        adopted = isinstance(event, ev.StepCompleted) and into.state.step(event.step).adopted
        if adopted and with_parts:
            part = await self._read(adopted.child, with_parts=True)
            into.texts += (replace(each, seq=event.seq) for each in part.texts)
        into.apply(event)


class _Collector:
    """`runs_read` are the runs whose own texts are collected too."""

    def __init__(self, runs_read: set[str]) -> None:
        self._runs_read = runs_read
        self.state = RunState(forget=True)
        self.texts: list[Text] = []
        self._taints: dict[str, list[ev.Tainted]] = {}
        self._has_users_task = True

    def apply(self, event: ev.Event) -> None:
        step = self.state.step(event.step)
        has_children = bool(step.children)  # The state forgets those of a completed step.
        self.state.apply(event)
        match event:
            case ev.Tainted():
                self._taints.setdefault(event.step, []).append(event)
                self._has_users_task &= not event.of_task
                if step.action == "model":  # A page that its provider's search has found.
                    self._add("untrusted", event.subject, event.subject)
            case ev.Steered():
                self._add("user", event.text, "the user")
            case ev.Noted() if event.name.startswith(
                (START_INSTRUCTIONS_NOTE, PATH_INSTRUCTIONS_NOTE)
            ):
                self._add("user", event.data, "the project's instructions")
            case ev.StepStarted() if event.input is not None:
                self._add_input(step)
            case ev.StepCompleted():
                self._add_result(step, self._taints.pop(step.key, []), has_children)
            case ev.StepFailed() if step.taint:
                self._add("composed", [event.error.message, event.partial], step.name, step.taint)

    def _add(self, kind: Kind, value: Json, where: str, taint: Taint = CLEAN) -> Text:
        self.texts.append(text := Text(kind, value, where, taint, self.state.seq))
        return text

    def _has_unread_sources(self, taints: Sequence[ev.Tainted]) -> bool:
        writers = (writer for each in taints for writer in each.writers)
        return any(writer.partition("/")[0] not in self._runs_read for writer in writers)

    def _add_input(self, step: StepState) -> None:
        assert step.parent is not None
        # Until the parent has had a model's reply, only code can have built this input.
        kind: Kind = "task" if step.parent.reply_taint is None else "composed"
        if step.action in ("tool", "step"):
            self._add(kind, step.input, f"an earlier call of {step.name}", step.input_taint)
        elif step.action == "agent":
            if step.definition:
                # A function may have built the agent from what it had read.
                is_fixed = not (step.parent.is_user_code and step.input_taint.sources)
                where = f"the definition of {step.name}"
                self._add("user" if is_fixed else "trusted", decode(step.definition), where)
            task = {key: step.input.get(key) for key in ("prompt", "input", "context")}
            if step is self.state.root:
                self._add_task_of_run(step, task)
            else:
                self._add(kind, task, f"the task of {step.name}", step.input_taint)

    def _add_task_of_run(self, root: StepState, task: Json) -> None:
        if self._has_users_task:
            self._add("user", [task, self._attached_and_earlier()], "the user")
        else:
            kind: Kind = "task" if self.state.started.origin else "untrusted"
            self._add(kind, task, "the run's task", root.input_taint)
        of_history = [each for each in self._taints.get("", ()) if not each.of_task]
        if self._has_unread_sources(of_history):  # The turn was purged, or this run is a fork.
            history = root.input.get("history")
            text = self._add("composed", history, "an earlier turn", root.input_taint)
            text.has_unread_sources = True

    def _attached_and_earlier(self) -> list[str]:
        """The user's text files, and the user's messages in a history that the caller gave."""
        task = self.state.started.task
        files = (File.from_json(each) for each in task.get("files", ()))
        # A fork's history has its original's notices, which tools and models have a part in.
        messages = () if self.state.started.forked_from else task.get("history", ())
        said = [each.get("text", "") for each in messages if each["role"] == "user"]
        return [*said, *(decode_lossy(each.data) for each in files if not each.is_media)]

    def _add_result(self, step: StepState, taints: list[ev.Tainted], has_children: bool) -> None:
        assert step.parent is not None
        where, taint = f"the result of {step.name}", result_taint(step)
        sources = [each for each in taints if each.taint.sources and not each.writers]
        if step.action in ("model", "group") or step.name in ECHO_TOOLS:
            return
        if step.action == "step" and not step.parent.is_user_code:
            if step.name == "instructions":
                kind: Kind = "trusted" if taint.sources else "user"
                self._add(kind, step.value, f"the instructions of {step.parent.name}")
        elif any(each.writers for each in taints) or (step.action == "agent" and not sources):
            text = self._add("composed", step.value, where, taint)
            text.is_agent_output, text.has_unread_sources = True, self._has_unread_sources(taints)
        elif sources:
            where = str(sources[-1].taint.sources[0])
            fields = [] if any(not each.fields for each in sources) else sources[-1].fields
            if fields:
                self._add_trusted(step, without_fields(step.value, fields))
            self._add(
                "untrusted", [*fields_of(step.value, fields)] if fields else step.value, where
            )
        elif step.action == "approval" or (step.wait and step.wait.question):
            self._add("user", step.value, "the user")
        elif has_children:
            self._add("composed", step.value, where, taint)
        else:
            self._add_trusted(step, step.value)

    def _add_trusted(self, step: StepState, value: Json) -> None:
        text = self._add("trusted", value, f"the result of {step.name}")
        if step.input_taint.sources:
            text.asked_with = (*values_in(step.exact_input),)
