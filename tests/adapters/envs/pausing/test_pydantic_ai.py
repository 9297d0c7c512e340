import pytest
from pydantic_ai import Agent, ApprovalRequired, CallDeferred, NativeOutput, RunContext, Tool
from pydantic_ai.capabilities import NativeTool, ProcessEventStream
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import MCPServerTool

import covey
from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    Pauses,
    ReportsUsage,
    Streams,
    Structured,
)
from covey.workflows.patterns.sequential import Sequential
from tests.adapters.envs.pausing.common import PICTURE, Place, Pushing, run_snippet, told
from tests.adapters.support import MODEL, Emulated, asks_before_repeating
from tests.emulator import Fail, Say

pytestmark = pytest.mark.framework

GPT = f"openai:{MODEL}"


def pusher(effect):
    def push(branch: str) -> str:
        effect(branch)
        return f"pushed {branch}"

    return Agent(GPT, tools=[Tool(push, requires_approval=True)])


class TestAnAgent(
    Pushing,
    Emulated,
    Basics,
    Streams,
    ReportsUsage,
    Structured,
    Pauses,
    Effects,
    FailsWithoutEffects,
):
    def make(self, brain):
        return Agent(GPT)

    def make_structured(self, brain):
        return Agent(GPT, output_type=Place)

    def make_pausing(self, brain, effect):
        return pusher(lambda _: effect())

    def make_with_tool(self, brain, effect):
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return Agent(GPT, tools=[push])


async def test_it_gets_the_conversation_and_images_and_keeps_its_system_prompt(serve, emulator):
    emulator.script("Hello, Ada.", "A dot.")
    runtime = serve(agent := Agent(GPT, system_prompt="Be brief."))

    await runtime.run("it", "I am Ada.", session="s")
    await runtime.run("it", "What is this?", session="s", files=[PICTURE])

    seen = emulator.requests[-1]
    assert [each.text for each in seen.messages] == ["I am Ada.", "Hello, Ada.", "What is this?"]
    assert (seen.system, seen.messages[-1].files, agent.name) == ("Be brief.", ["image/png"], None)


async def test_calls_are_approved_corrected_and_refused_one_by_one(serve, emulator):
    calls, pushed = [("push", {"branch": each}) for each in "abc"], []
    emulator.script(Say(calls=calls, usage=(100, 10)), Say("Done.", usage=(200, 20)))
    waiting = await serve(pusher(pushed.append)).run("it", "Go.")
    ids = {each.data["branch"]: each.id for each in waiting.approvals if each.tool == "push"}

    later = serve(pusher(pushed.append))
    await later.approve(ids["a"], resume=False)
    await later.approve(ids["b"], arguments={"branch": "fixed"}, resume=False)
    outcome = await later.reject(ids["c"], note="frozen")

    assert (outcome.result, sorted(pushed)) == ("Done.", ["a", "fixed"])
    assert "frozen" in told(emulator)
    assert outcome.usage.tokens == 330


async def test_a_tool_may_ask_while_it_runs_and_has_the_deps_of_the_resume(serve, emulator):
    emulator.script(Say(calls=[("pay", {})]), "Done.")

    def pay(ctx: RunContext[str]) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired(metadata={"reason": "over the limit"})
        return f"paid by {ctx.deps}"

    runtime = serve(Agent(GPT, tools=[pay], deps_type=str))
    (asked,) = (await runtime.run("it", "Go.", deps="first")).approvals
    await runtime.approve(asked.id, deps="second")

    assert "over the limit" in asked.question
    assert told(emulator) == "paid by second"


@pytest.mark.parametrize(("verb", "result"), [("approve", '{"depth":3}'), ("reject", "rejected")])
async def test_an_external_tool_takes_the_answers_data(serve, emulator, verb, result):
    emulator.script(Say(calls=[("measure", {"well": 7})]), "Done.")

    def measure(well: int):
        raise CallDeferred

    runtime = serve(Agent(GPT, tools=[measure]))
    (asked,) = (await runtime.run("it", "Go.")).approvals
    outcome = await getattr(runtime, verb)(asked.id, data={"depth": 3})

    assert (asked.tool, asked.data, outcome.result) == ("measure", {"well": 7}, "Done.")
    assert result in told(emulator)


async def test_native_output_validators_and_event_handlers_still_apply(serve, emulator):
    emulator.script('{"city": "Oslo", "scores": []}', "quiet")
    events = []

    async def handler(ctx, stream):
        events.extend([each async for each in stream])

    checked = Agent(GPT, capabilities=[ProcessEventStream(handler)])
    checked.output_validator(lambda text: text.upper())

    native = await serve(Agent(GPT, output_type=NativeOutput(Place))).run("it", "Go.")
    assert native.result == {"city": "Oslo", "scores": []}
    assert (await serve(checked).run("it", "Go.")).result == "QUIET"
    assert events


async def test_a_model_that_cannot_stream_is_not_asked_to(serve):
    model = FunctionModel(lambda messages, info: ModelResponse([TextPart("Hello.")]))

    assert (await serve(Agent(model)).run("it", "Go.")).result == "Hello."


async def test_a_delegates_tokens_count_even_if_the_run_fails(serve, emulator):
    emulator.script(Say(calls=[("ask", {})], usage=(100, 10)), Say("Hi.", usage=(7, 3)), Fail(400))

    async def ask(ctx: RunContext) -> str:
        return (await Agent(GPT).run("Go.", usage=ctx.usage)).output

    outcome = await serve(Agent(GPT, tools=[ask])).run("it", "Go.")

    assert (outcome.status, outcome.usage.tokens) == ("failed", 120)


async def test_the_manual(serve, emulator):
    emulator.script(Say(calls=[("refund", {"order": "A1"})]), "Refunded.")
    runtime = serve(run_snippet("Pydantic AI")["support"])

    (asked,) = (await runtime.run("it", "Refund A1.")).approvals

    assert (await runtime.approve(asked.id)).result == "Refunded."
    assert told(emulator) == "A1 is refunded"


def send_mail(text: str) -> str:
    raise OSError("the second recipient is unknown")


async def test_an_output_function_is_a_tool(serve, emulator):
    emulator.respond = lambda seen: Say(calls=[("final_result", {"text": "Hello."})])

    assert await asks_before_repeating(serve(Agent(GPT, output_type=send_mail)))


async def test_a_native_tool_may_have_been_called(serve, emulator):
    emulator.respond = lambda seen: Fail(400)
    agent = Agent(GPT, capabilities=[NativeTool(MCPServerTool(id="crm", url=emulator.url))])

    assert await asks_before_repeating(serve(agent))
    assert emulator.requests


async def test_a_timeout_before_any_tool_call_is_simply_retried(runtime):
    outages = [TimeoutError()]

    def think(messages, info):
        if outages:
            raise outages.pop()
        return ModelResponse([TextPart("Done.")])

    it = covey.adapt(Agent(FunctionModel(think), tools=[send_mail]), name="it")
    flow = Sequential("flow", agents=[it], retry_policy={"max_attempts": 2, "initial_delay": 0})

    assert (await runtime(flow).run("flow", "Go.")).result == "Done."
