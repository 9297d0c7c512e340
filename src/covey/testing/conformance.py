"""What every adapter must do, as classes of pytest tests.

Subclass `Basics`, and those of the others that apply, in a class whose name starts with `Test`.
"""

import asyncio
import tempfile
import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from covey.agents.function import FunctionAgent
from covey.agents.model import ModelAgent
from covey.execution.context import Context
from covey.execution.middleware.hooks import after
from covey.runtime.runtime import Runtime
from covey.testing.scripted import ScriptedModel, call
from covey.types import events as ev
from covey.types.messages import File
from covey.types.outcome import Outcome
from covey.types.task import Task
from covey.types.values import as_text
from covey.workflows.patterns.sequential import Sequential

S = TypeVar("S", bound="_Suite")

NAME = "subject"
TIMEOUT = 60


class Brain:
    """Stands in for an agent's model or service. Have the agent's fake model call `answer`."""

    INPUT_TOKENS, OUTPUT_TOKENS = 700, 30
    """The usage that the fake model should report for each answer."""

    def __init__(self) -> None:
        self.heard: list[str] = []
        self.reply: Callable[[str], str] = lambda heard: "The answer is marigold."
        self._was_asked, self._may_answer = threading.Event(), threading.Event()
        self._may_answer.set()

    def answer(self, heard: str) -> str:
        """`heard` is all the text that reached the model. This may block, and may raise."""
        self.heard.append(heard)
        self._was_asked.set()
        if not self._may_answer.wait(TIMEOUT):
            raise TimeoutError("the event loop was blocked while the agent waited for its answer")
        return self.reply(heard)


def _test(test: Callable[[S], Awaitable[None]]) -> Callable[[S], None]:
    """Each test has an event loop, a journal and a brain of its own, and needs no pytest plugin."""

    async def run_async(self: S) -> None:
        async with AsyncExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self.brain = Brain()
            try:
                await test(self)
            finally:
                self.brain._may_answer.set()

    def run(self: S) -> None:
        asyncio.run(run_async(self))

    # With `__wrapped__`, pytest would inspect the async function in place of `run`.
    wraps(test)(run).__dict__.pop("__wrapped__")
    return run


class _Suite:
    brain: Brain
    _stack: AsyncExitStack
    _folder: Path

    def make(self, brain: Brain) -> object:
        """A new agent, as `runtime.add` takes it, that answers with `brain`."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Further keywords for `Runtime`, such as `adapters`."""
        return {}

    def _runtime(self, subject: Any, *others: Any, **settings: Any) -> Runtime:
        journal = self._folder / "journal.db"
        runtime = Runtime(others, journal=journal, **self.settings() | settings)
        self._stack.push_async_callback(runtime.aclose)
        runtime.add(NAME, subject)
        return runtime

    async def _until_asked(self) -> None:
        assert await asyncio.to_thread(self.brain._was_asked.wait, TIMEOUT), "it never asked"


def _fail(heard: str) -> str:
    raise RuntimeError("out of order")


def _text_of(outcome: Outcome) -> str:
    assert (outcome.status, outcome.error) == ("completed", None), outcome
    return as_text(outcome.result)


class Basics(_Suite):
    @_test
    async def test_it_is_given_the_prompt_the_input_and_the_context(self) -> None:
        earlier = FunctionAgent(lambda: "context-juniper", name="earlier")
        runtime = self._runtime(self.make(self.brain), Sequential("both", agents=[earlier, NAME]))

        outcome = await runtime.run("both", "prompt-{é}-aspen", input={"topic": "input-birch"})

        assert "marigold" in _text_of(outcome), outcome
        heard = "\n".join(self.brain.heard)
        for part in ("prompt-{é}-aspen", "input-birch", "context-juniper"):
            assert part in heard, f"{part} is not in {heard}"

    @_test
    async def test_an_attached_file_reaches_it_or_is_refused(self) -> None:
        file = File("notes.txt", b"file-willow")

        outcome = await self._runtime(self.make(self.brain)).run(NAME, "Go.", files=[file])

        heard = "\n".join(self.brain.heard)
        if outcome.error:
            assert (outcome.error.kind, heard) == ("input", ""), outcome
            assert file.name in outcome.error.message, outcome
        else:
            assert "file-willow" in heard or file.base64 in heard, f"the file is not in {heard}"

    @_test
    async def test_it_is_delegated_to_and_hooked(self) -> None:
        model = ScriptedModel([call("delegate", agent=NAME, prompt="Go."), "Done."])
        hook = after(lambda _, result: [result, "hooked"], agent=NAME, action="agent")
        lead = ModelAgent("lead", agents=[NAME], model=model)

        await self._runtime(self.make(self.brain), lead, middleware=[hook]).run("lead")

        told = model.requests[-1].messages[-1].text
        assert "marigold" in told, told
        assert "hooked" in told, told

    @_test
    async def test_a_resume_does_not_run_it_again(self) -> None:
        async def gated(task: Task, ctx: Context) -> Any:
            outcome = await ctx.call(NAME, "Go.")
            await ctx.approve("Go on?")
            return outcome.result

        waiting = await self._runtime(self.make(self.brain), gated).run("gated")
        asked, later = len(self.brain.heard), self._runtime(self.make(self.brain), gated)

        assert "marigold" in _text_of(await later.approve(waiting.approvals[0].id))
        assert len(self.brain.heard) == asked

    @_test
    async def test_no_call_sees_another(self) -> None:
        words = ["aspen", "birch", "cedar"]
        self.brain.reply = lambda heard: " ".join(
            f"{w}-seen" for w in words if f"{w}-task" in heard
        )
        runtime = self._runtime(self.make(self.brain))

        outcomes = [await runtime.run(NAME, "aspen-task")]
        outcomes += await asyncio.gather(*(runtime.run(NAME, f"{w}-task") for w in words[1:]))

        seen = [[w for w in words if f"{w}-seen" in _text_of(each)] for each in outcomes]
        assert seen == [[word] for word in words], seen

    @_test
    async def test_a_failure_is_no_result(self) -> None:
        self.brain.reply = _fail

        outcome = await self._runtime(self.make(self.brain)).run(NAME, "Go.")

        assert self.brain.heard, outcome
        in_doubt = [each.kind for each in outcome.approvals] == ["unknown_outcome"]
        assert outcome.status == "failed" or in_doubt, outcome

    @_test
    async def test_the_event_loop_goes_on_while_it_waits(self) -> None:
        self.brain._may_answer.clear()
        running = await self._runtime(self.make(self.brain)).start(NAME, "Go.")

        await self._until_asked()
        self.brain._may_answer.set()

        assert "marigold" in _text_of(await running)
        assert len(self.brain.heard) == 1, "it had to ask again"

    @_test
    async def test_a_cancel_leaves_no_task_and_it_can_be_used_again(self) -> None:
        runtime = self._runtime(self.make(self.brain))
        await runtime.run(NAME, "First.")  # This may start long-lived tasks.
        lasting = asyncio.all_tasks()
        self.brain._was_asked.clear()
        self.brain._may_answer.clear()
        running = await runtime.start(NAME, "Go.")
        await self._until_asked()

        await runtime.cancel(running.id)

        assert (await running).status == "cancelled"
        if left := asyncio.all_tasks() - lasting:
            left = (await asyncio.wait(left, timeout=TIMEOUT / 4))[1]
        assert not left, f"these went on after the cancel: {left}"
        self.brain._may_answer.set()
        assert "marigold" in _text_of(await runtime.run(NAME, "Again."))


class Streams(_Suite):
    @_test
    async def test_its_answer_is_streamed_once(self) -> None:
        events = self._runtime(self.make(self.brain)).stream(NAME, "Go.")

        text = "".join([each.text async for each in events if isinstance(each, ev.TextDelta)])

        assert text.count("The answer is marigold.") == 1, text


class ReportsUsage(_Suite):
    @_test
    async def test_its_tokens_are_counted_once_and_stop_what_follows(self) -> None:
        twice = Sequential("twice", agents=[NAME, {"agent": NAME, "name": "again"}])
        runtime = self._runtime(self.make(self.brain), twice)

        stopped = await runtime.run("twice", "Go.", budget={"tokens": 100})
        assert (stopped.error and stopped.error.kind, len(self.brain.heard)) == ("budget", 1)
        used = (await runtime.resume(stopped.run, budget={"tokens": 10_000})).usage

        expected = (2 * Brain.INPUT_TOKENS, 2 * Brain.OUTPUT_TOKENS)
        assert (used.input_tokens, used.output_tokens) == expected, used


class Structured(_Suite):
    def make_structured(self, brain: Brain) -> object:
        """An agent whose output is `{city: str, scores: list[float]}`. `brain` gives it as JSON."""
        raise NotImplementedError

    @_test
    async def test_structured_output_comes_back_as_json(self) -> None:
        value = {"city": "Málaga", "scores": [1.5, 2]}
        self.brain.reply = lambda heard: as_text(value)

        outcome = await self._runtime(self.make_structured(self.brain)).run(NAME, "Go.")

        assert (outcome.result, outcome.error) == (value, None), outcome


class Effects(_Suite):
    def make_with_tool(self, brain: Brain, effect: Callable[[], object]) -> object:
        """An agent that calls a tool, which calls `effect`, and then answers with `brain`."""
        raise NotImplementedError

    @_test
    async def test_after_a_tool_call_a_failure_is_not_repeated_unasked(self) -> None:
        effects: list[None] = []
        self.brain.reply = lambda heard: _fail(heard) if effects else "Use the tool."
        runtime = self._runtime(self.make_with_tool(self.brain, lambda: effects.append(None)))

        stopped = await runtime.run(NAME, "Go.")
        assert len(effects) == 1, stopped
        resumed = await runtime.resume(stopped.run)

        assert len(effects) == 1, "the tool was called again"
        assert [each.kind for each in resumed.approvals] == ["unknown_outcome"], resumed


class FailsWithoutEffects(_Suite):
    """For an adapter that sets `job.may_have_effects`."""

    @_test
    async def test_before_any_tool_call_a_failure_is_simply_tried_again(self) -> None:
        answer, self.brain.reply = self.brain.reply, _fail
        runtime = self._runtime(self.make(self.brain))
        failed = await runtime.run(NAME, "Go.")
        assert failed.status == "failed", failed

        self.brain.reply = answer

        assert "marigold" in _text_of(await runtime.resume(failed.run))


class Pauses(_Suite):
    def make_pausing(self, brain: Brain, effect: Callable[[], object]) -> object:
        """An agent that pauses once for a person, calls `effect` if they approve, and answers."""
        raise NotImplementedError

    async def _answered(self, *, approved: bool) -> list[None]:
        """The answer goes to a new runtime and a new agent, as it would in another process."""
        effects: list[None] = []

        def runtime() -> Runtime:
            return self._runtime(self.make_pausing(self.brain, lambda: effects.append(None)))

        waiting = await runtime().run(NAME, "Go.")
        assert (waiting.status, effects) == ("waiting", []), waiting
        (asked,) = waiting.approvals
        assert asked.agent == NAME

        later = runtime()
        _text_of(await (later.approve if approved else later.reject)(asked.id))
        return effects

    @_test
    async def test_its_pause_is_an_approval(self) -> None:
        assert len(await self._answered(approved=True)) == 1

    @_test
    async def test_a_refusal_reaches_it(self) -> None:
        assert not await self._answered(approved=False)
