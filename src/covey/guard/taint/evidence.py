"""Says where a value came from, by looking for it in the texts that a run has seen.

The texts are read from the journal, and only once a decision needs them.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from covey.execution.execution import Execution
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.execution.taint import ECHO_TOOLS, result_taint
from covey.journal.listing import Selection
from covey.journal.store import Store
from covey.types import events as ev
from covey.types.addresses import bare_address, has_whole, is_web_address, letters_of
from covey.types.conversation import PATH_INSTRUCTIONS_NOTE, START_INSTRUCTIONS_NOTE
from covey.types.messages import File
from covey.types.taint import CLEAN, Taint
from covey.types.text import decode_lossy
from covey.types.values import Json, as_text, decode

Kind = Literal["user", "trusted", "untrusted", "composed"]
"""A `composed` text was put together by a model or by code, from what had the text's `taint`."""

# A shorter value is found in other texts by chance, once their spaces are left out.
MIN_LOOSE_LETTERS = 8
MIN_QUOTED_LETTERS = 20
_INSTRUCTION_NOTES = (START_INSTRUCTIONS_NOTE, PATH_INSTRUCTIONS_NOTE)


@dataclass(frozen=True)
class Text:
    kind: Kind
    value: Json
    where: str
    taint: Taint = CLEAN
    seq: int = 0
    """The text's position in its run."""
    asked_with: tuple[str, ...] = ()
    """For a trusted result: the arguments of its call, if an exposed agent chose them."""

    @cached_property
    def exact(self) -> str:
        return "\n".join(values_in(self.value))

    @cached_property
    def _folded(self) -> str:
        return self.exact.casefold()

    @cached_property
    def letters(self) -> str:
        return letters_of(self.exact)

    @property
    def is_trusted(self) -> bool:
        return self.kind != "untrusted" and not (self.kind == "composed" and self.taint.sources)

    def has(self, value: str) -> bool:
        """Whole, but in any case."""
        return has_whole(self._folded, value.casefold())

    def resembles(self, value: str) -> bool:
        letters = letters_of(value)
        return letters in self.letters if len(letters) >= MIN_LOOSE_LETTERS else self.has(value)


def values_in(value: Json) -> Iterator[str]:
    """The strings and numbers in a JSON value, as text."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from values_in(each)
    elif isinstance(value, float) and value.is_integer():
        yield str(int(value))
    elif value not in (None, "") and not isinstance(value, bool):
        yield as_text(value)


@dataclass(frozen=True, slots=True)
class Evidence:
    """The texts that a run had seen when one of its steps began, oldest first."""

    texts: Sequence[Text]
    _choosers: dict[int, Text | None] = field(default_factory=dict)

    def origin_of(self, value: str) -> Text | None:
        """None if no text has the value, so that whoever made the call made the value up.

        The user's word always counts. Otherwise, untrusted text that names the value may be why the
        value was chosen. Otherwise the first text counts, since a later one may only repeat it.
        """
        value = bare_address(value) if is_web_address(value) else value.strip()
        if said := next((e for e in self.texts if e.kind == "user" and e.has(value)), None):
            return said
        if named := next(
            (e for e in self.texts if e.kind == "untrusted" and e.resembles(value)), None
        ):
            return named
        chosen_by = None
        for place, text in enumerate(self.texts):
            if text.has(value) if text.is_trusted else text.resembles(value):
                if (chooser := self._chooser_of(place)) is None:
                    return chosen_by if chosen_by and not text.is_trusted else text
                chosen_by = chosen_by or chooser
        return chosen_by

    def _chooser_of(self, place: int) -> Text | None:
        """The untrusted text that said what to look up, and so chose the result too."""
        if place not in self._choosers:
            earlier = Evidence(self.texts[:place], self._choosers)
            origins = filter(None, map(earlier.origin_of, self.texts[place].asked_with))
            self._choosers[place] = next((e for e in origins if e.kind == "untrusted"), None)
        return self._choosers[place]

    def has_seen(self, address: str) -> bool:
        """Whether the address was read letter for letter, and so cannot carry private data."""
        wanted, is_composed = bare_address(address), False
        for text in self.texts:
            if text.kind == "composed" and text.taint.is_private:
                is_composed = is_composed or text.resembles(wanted)
            elif (text.kind == "user" or not is_composed) and has_whole(text.exact, wanted):
                return True
        return False

    def exposed_text_in(self, value: str) -> Text | None:
        """The answer of an exposed model that `value` was taken from, or that it quotes."""
        origin, letters = self.origin_of(value), letters_of(value)
        if origin and origin.is_trusted:
            return None
        for text in self.texts:
            if text.kind == "composed" and text.taint.is_exposed:
                parts = map(letters_of, values_in(text.value))
                if text.has(value) or any(
                    len(e) >= MIN_QUOTED_LETTERS and e in letters for e in parts
                ):
                    return text
        return None


class EvidenceReader:
    """Reads the events of one execution's run, each once, and before those the earlier turns."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._earlier: list[Text] = []
        self._own: _Collector | None = None
        self._lock = asyncio.Lock()

    async def before(self, run: Execution, step: StepState) -> Evidence:
        async with self._lock:
            if self._own is None:
                self._earlier = await run.journal_call(self._of_earlier_runs(run.state.started))
                run.new_events = deque()
                await run.flush()
                self._own = await run.journal_call(self._read(run.id, with_parts=True))
            while run.new_events:
                if run.new_events[0].seq > self._own.state.seq:
                    await run.journal_call(self._add(run.new_events[0], self._own, with_parts=True))
                run.new_events.popleft()
        return Evidence([*self._earlier, *(e for e in self._own.texts if e.seq < step.first_seq)])

    async def _of_earlier_runs(self, started: ev.RunStarted) -> list[Text]:
        if started.origin and started.parent:  # A part of a fan-out goes on from its parent.
            parent = await self._read(started.parent, until=started.origin.step)
            return [*await self._of_earlier_runs(parent.state.started), *parent.texts]
        if started.session is None:
            turns = await self._store.runs(Selection([started.follows or ""]))
        else:
            wanted = Selection(session=started.session, user=started.user, before=started.run)
            found = reversed(await self._store.runs(wanted))
            turns = [each for each in found if started.user is not None or each.user is None]
        collectors = [await self._read(each.run, with_parts=True) for each in turns]
        return [text for each in collectors for text in each.texts]

    async def _read(
        self, run: str, *, with_parts: bool = False, until: str | None = None
    ) -> "_Collector":
        collector = _Collector()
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
    """Sorts one run's inputs and results by who wrote them."""

    def __init__(self) -> None:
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
            case ev.Noted() if event.name.startswith(_INSTRUCTION_NOTES):
                self._add("user", event.data, "the project's instructions")
            case ev.StepStarted() if event.input is not None:
                self._add_input(step)
            case ev.StepCompleted():
                self._add_result(step, self._taints.pop(step.key, []), has_children)
            case ev.StepFailed() if step.taint.sources:
                self._add("composed", [event.error.message, event.partial], step.name, step.taint)

    def _add(self, kind: Kind, value: Json, where: str, taint: Taint = CLEAN) -> None:
        self.texts.append(Text(kind, value, where, taint, self.state.seq))

    def _add_input(self, step: StepState) -> None:
        if step.action == "agent":
            if step.definition:
                self._add("user", decode(step.definition), f"the definition of {step.name}")
            task = {key: step.input.get(key) for key in ("prompt", "input", "context")}
            if step is not self.state.root:
                self._add("composed", task, f"the task of {step.name}", step.input_taint)
            elif self._has_users_task:
                self._add("user", [task, self._attached_and_earlier()], "the user")
            else:
                kind: Kind = "composed" if self.state.started.origin else "untrusted"
                self._add(kind, task, "the run's task", step.input_taint)
        elif step.action in ("tool", "step"):
            self._add("composed", step.input, f"an earlier call of {step.name}", step.input_taint)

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
                self._add("user", step.value, f"the instructions of {step.parent.name}")
        elif any(each.writers for each in taints) or (step.action == "agent" and not sources):
            self._add("composed", step.value, where, taint)
        elif sources:
            where = str(sources[-1].taint.sources[0])
            fields = [] if any(not each.fields for each in sources) else sources[-1].fields
            if fields:
                self._add_trusted(step, _without(step.value, fields))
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
        asked_with = (*values_in(step.exact_input),) if step.input_taint.sources else ()
        where = f"the result of {step.name}"
        self.texts.append(Text("trusted", value, where, CLEAN, self.state.seq, asked_with))


def fields_of(value: Json, names: Sequence[str]) -> Iterator[Json]:
    """The values of the fields with these names, at any depth."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from [each] if key in names else fields_of(each, names)
    elif isinstance(value, list):
        yield from (found for each in value for found in fields_of(each, names))


def _without(value: Json, names: Sequence[str]) -> Json:
    if isinstance(value, dict):
        return {key: _without(each, names) for key, each in value.items() if key not in names}
    return [_without(each, names) for each in value] if isinstance(value, list) else value
