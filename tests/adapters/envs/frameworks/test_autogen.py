import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import MaxMessageTermination, TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_core import SingleThreadedAgentRuntime
from autogen_ext.models.openai import OpenAIChatCompletionClient

from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.envs.frameworks.common import MODEL, CallsPush, Report, Usual, said, team
from tests.adapters.support import Emulated
from tests.emulator import Say

pytestmark = [
    pytest.mark.framework,
    pytest.mark.filterwarnings("ignore:Resolved model mismatch"),
    pytest.mark.filterwarnings("ignore:(?s)Pydantic serializer warnings.*parsed"),
]


def client(**options):
    return OpenAIChatCompletionClient(model=MODEL, **options)


def assistant(name="coder", **options):
    return AssistantAgent(name, client(), **options)


class TestAnAgent(
    CallsPush, Usual, Basics, Streams, ReportsUsage, Structured, Effects, FailsWithoutEffects
):
    manual = "AutoGen", "coder"

    def make(self, brain):
        streaming = client(stream_options={"include_usage": True})
        return AssistantAgent("coder", streaming, model_client_stream=True)

    def make_structured(self, brain):
        return assistant(output_content_type=Report)

    def make_with_tool(self, brain, effect):
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return assistant(tools=[push], reflect_on_tool_use=True)


class TestATeam(Emulated, Basics, ReportsUsage, FailsWithoutEffects):
    def make(self, brain):
        return RoundRobinGroupChat([assistant()], termination_condition=MaxMessageTermination(2))


async def test_a_selector_is_counted_and_terminate_is_not_the_answer(runtime, emulator):
    members = [assistant("coder"), assistant("critic")]
    ending = TextMentionTermination("TERMINATE")
    chat = SelectorGroupChat(
        members, client(), termination_condition=ending, allow_repeated_speaker=True
    )
    emulator.script(*(Say(text, usage=(10, 1)) for text in ("coder", "42", "critic", "TERMINATE")))

    outcome = await team(runtime, chat).run("it", "Go.")

    assert (outcome.result, outcome.usage.input_tokens) == ("42", 40)
    assert await members[0].model_context.get_messages() == []


async def test_an_agent_used_as_a_tool_forgets_too(runtime, emulator):
    covey = team(runtime, assistant(tools=[AgentTool(assistant("inner"))]))
    for word in ("aspen", "birch"):
        emulator.script(Say(calls=[("inner", {"task": word})]), "Done.")
        (await covey.run("it", "Go.")).check()

    assert "birch" in said(emulator.requests[-1])
    assert "aspen" not in said(emulator.requests[-1])


async def test_a_handoff_is_no_result(runtime, emulator):
    emulator.script(Say(calls=[("transfer_to_user", {})]))

    outcome = await team(runtime, assistant(handoffs=["user"])).run("it", "Go.")

    assert 'handing off to "user"' in outcome.error.message


async def test_a_team_with_its_own_runtime_is_refused(runtime):
    chat = RoundRobinGroupChat([assistant()], runtime=SingleThreadedAgentRuntime())

    assert "Leave out runtime=" in (await team(runtime, chat).run("it", "Go.")).error.message
