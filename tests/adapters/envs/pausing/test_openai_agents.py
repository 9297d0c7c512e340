import asyncio
import threading
from pathlib import Path

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    HostedMCPTool,
    OpenAIChatCompletionsModel,
    RunContextWrapper,
    function_tool,
    output_guardrail,
)
from openai import AsyncOpenAI

import covey
from covey.adapters.catalogue import adapter_for
from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    Pauses,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.envs.pausing.common import PICTURE, Place, Pushing, told
from tests.adapters.support import MODEL, Emulated, asks_before_repeating, snippet
from tests.emulator import Fail, Say
from tests.support import covey_json, write_files
from tests.support.servers import stored_in

pytestmark = pytest.mark.framework


def agent(name="helper", **options):
    return Agent(name=name, model=MODEL, **options)


def pusher(effect):
    @function_tool(needs_approval=True)
    def push(ctx: RunContextWrapper, branch: str) -> str:
        effect(branch)
        return f"pushed for {ctx.context and ctx.context['who']}"

    return agent("pusher", tools=[push])


def push(branch, **options):
    return Say(calls=[("push", {"branch": branch})], **options)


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
        return agent()

    def make_structured(self, brain):
        return agent(output_type=Place)

    def make_pausing(self, brain, effect):
        return pusher(lambda _: effect())

    def make_with_tool(self, brain, effect):
        @function_tool
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return agent(tools=[push])


class TestOverChatCompletions(Emulated, Streams, ReportsUsage):
    def make(self, brain):
        return Agent(name="helper", model=OpenAIChatCompletionsModel(MODEL, AsyncOpenAI()))


async def test_it_gets_the_conversation_and_images(serve, emulator):
    emulator.script("Hello, Ada.", "A dot.")
    runtime = serve(agent())

    await runtime.run("it", "I am Ada.", session="s")
    await runtime.run("it", "What is this?", session="s", files=[PICTURE])

    sent = emulator.requests[-1].messages
    assert [each.text for each in sent] == ["I am Ada.", "Hello, Ada.", "What is this?"]
    assert sent[-1].files == ["image/png"]


async def test_each_call_has_its_own_approval(serve, emulator):
    calls, pushed = [("push", {"branch": each}) for each in "ab"], []
    emulator.script(Say(calls=calls, usage=(100, 10)), Say("Done.", usage=(200, 20)))
    waiting = await serve(pusher(pushed.append)).run("it", "Go.")
    ids = {each.data["branch"]: each.id for each in waiting.approvals if each.tool == "push"}

    later = serve(pusher(pushed.append))
    await later.reject(ids["a"], note="frozen", resume=False)
    outcome = await later.approve(ids["b"])

    assert (outcome.result, pushed, outcome.usage.tokens) == ("Done.", ["b"], 330)
    assert "frozen" in told(emulator)


async def test_a_corrected_call_is_asked_for_again(serve, emulator):
    emulator.script(push("a"), push("fixed"), "Done.")
    pushed = []
    runtime = serve(pusher(pushed.append))

    (first,) = (await runtime.run("it", "Go.")).approvals
    (second,) = (await runtime.approve(first.id, arguments={"branch": "fixed"})).approvals
    assert 'again with these arguments: {"branch":"fixed"}' in told(emulator)
    await runtime.approve(second.id)

    assert pushed == ["fixed"]


async def test_an_agent_in_a_tool_pauses_and_counts_and_deps_are_not_stored(serve, emulator):
    used = {"usage": (100, 10)}
    emulator.script(Say(calls=[("git", {"input": "Push."})], **used), push("a", **used))
    emulator.script(Say("Pushed.", **used), Say("Done.", **used))

    def make():
        return serve(agent(tools=[pusher(lambda _: None).as_tool("git", "Uses git.")]))

    waiting = await make().run("it", "Go.", deps={"who": "first-user", "lock": threading.Lock()})
    stored = stored_in(Path("journal.db"))
    assert (b"context_meta" in stored, b"first-user" in stored) == (True, False)
    outcome = await make().approve(waiting.approvals[0].id, deps={"who": "second"})

    assert (outcome.result, outcome.usage.tokens) == ("Done.", 440)
    assert emulator.requests[2].messages[-1].text == "pushed for second"


async def test_a_tripped_guardrail_is_a_failure_that_still_counts(serve, emulator):
    emulator.script(Say("Rude.", usage=(100, 10)))
    guard = output_guardrail(lambda *_: GuardrailFunctionOutput(None, tripwire_triggered=True))

    outcome = await serve(agent(output_guardrails=[guard])).run("it", "Go.")

    assert (outcome.status, outcome.usage.tokens) == ("failed", 110)


async def test_cancelling_stops_its_tool(serve, emulator):
    emulator.script(Say(calls=[("wait", {})]))
    began, ended = asyncio.Event(), []

    @function_tool
    async def wait() -> str:
        try:
            began.set()
            return await asyncio.Future()
        finally:
            ended.append(True)

    runtime = serve(agent(tools=[wait]))
    running = await runtime.start("it", "Go.")
    await began.wait()
    await runtime.cancel(running.id)

    assert ((await running).status, ended) == ("cancelled", [True])


def test_a_projects_own_class_called_agent_is_not_taken_for_it():
    assert adapter_for(type("Agent", (), {"__module__": "agents.agent"})()) is None


def test_the_manual_as_a_file_in_a_projects_own_agents_folder(tmp_path, emulator):
    emulator.script(Say(calls=[("transfer_to_refunds", {})]))
    emulator.script(Say(calls=[("refund", {"order": "A1"})]), "Refunded.")
    write_files(tmp_path, {"agents/x.py": snippet("OpenAI Agents")})

    waiting = covey_json(tmp_path, "run", "support", "Refund A1.", code=3)
    done = covey_json(tmp_path, "approve", waiting["approvals"][0]["id"])

    assert done["result"] == "Refunded."
    assert "A1 is refunded" in told(emulator)


async def test_a_hosted_tool_may_have_been_called(serve, emulator):
    emulator.respond = lambda seen: Fail(400)
    crm = HostedMCPTool({"type": "mcp", "server_label": "crm", "server_url": emulator.url})

    assert await asks_before_repeating(serve(agent(tools=[crm])))


@pytest.mark.parametrize("trips", [True, False])
async def test_no_text_is_streamed_before_an_output_guardrail_has_passed_it(
    runtime, emulator, trips
):
    @output_guardrail
    def judge(ctx, agent, output):
        return GuardrailFunctionOutput(output_info=None, tripwire_triggered=trips)

    emulator.script("The card is 4111.")
    made = runtime(covey.adapt(agent(output_guardrails=[judge]), name="it"))

    events = [event async for event in made.stream("it", "Go.")]

    text = "".join(each.text for each in events if isinstance(each, covey.events.TextDelta))
    assert text == ("" if trips else "The card is 4111.")
