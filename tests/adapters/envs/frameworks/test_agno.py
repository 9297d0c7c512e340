import pytest
from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.run import RunContext
from agno.team import Team
from agno.tools import tool
from agno.workflow import Step, StepOutput, Workflow
from agno.workflow.types import HumanReview

from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    Pauses,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.envs.frameworks.common import MODEL, CallsPush, Report, Usual, team
from tests.adapters.support import Emulated
from tests.emulator import Say

pytestmark = pytest.mark.framework


def agent(**options):
    return Agent(model=OpenAIChat(id=MODEL), **options)


def pusher(effect, **options):
    @tool(**options or {"requires_confirmation": True})
    def push(branch: str) -> str:
        """Pushes."""
        effect(branch)
        return "Pushed."

    return push


class TestAnAgent(
    CallsPush,
    Usual,
    Basics,
    Streams,
    ReportsUsage,
    Structured,
    Pauses,
    Effects,
    FailsWithoutEffects,
):
    manual = "Agno", "analyst"

    def make(self, brain):
        return agent(cache_session=True, add_history_to_context=True)

    def make_structured(self, brain):
        return agent(output_schema=Report)

    def make_pausing(self, brain, effect):
        return agent(tools=[pusher(lambda _: effect())])

    def make_with_tool(self, brain, effect):
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return agent(tools=[push])


class TestATeam(
    CallsPush, Emulated, Basics, Streams, ReportsUsage, Pauses, Effects, FailsWithoutEffects
):
    def make(self, brain, **options):
        return Team(members=[agent(name="member")], model=OpenAIChat(id=MODEL), **options)

    def make_pausing(self, brain, effect):
        return self.make(brain, tools=[pusher(lambda _: effect())])

    def make_with_tool(self, brain, effect):
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return self.make(brain, tools=[push])


class TestAWorkflow(Emulated, Basics, Streams, ReportsUsage):
    def make(self, brain):
        return Workflow(steps=[Step(name="only", agent=agent(), max_retries=0)])


async def test_an_approval_can_correct_the_arguments(runtime, emulator):
    pushed = []
    covey = team(runtime, agent(tools=[pusher(pushed.append)]))
    emulator.script(Say(calls=[("push", {"branch": "main"})], usage=(10, 1)))
    emulator.script(Say("Done.", usage=(10, 1)))

    (asked,) = (await covey.run("it", "Go.")).approvals
    outcome = await covey.approve(asked.id, arguments={"branch": "draft"})

    assert (outcome.result, pushed, outcome.usage.input_tokens) == ("Done.", ["draft"], 20)


async def test_a_members_confirmation_is_an_approval_and_its_usage_counts(runtime, emulator):
    pushed = []

    def covey():
        member = agent(id="member", name="member", tools=[pusher(pushed.append)])
        return team(runtime, Team(members=[member], model=OpenAIChat(id=MODEL)))

    delegate = ("delegate_task_to_member", {"member_id": "member", "task": "Push."})
    replies = [Say(calls=[delegate]), Say(calls=[("push", {"branch": "main"})])]
    for reply in [*replies, Say("Pushed."), Say("Done.")]:
        reply.usage = (10, 1)
        emulator.script(reply)

    (asked,) = (await covey().run("it", "Go.")).approvals
    outcome = await covey().approve(asked.id, arguments={"branch": "draft"})

    assert (outcome.result, outcome.error, pushed) == ("Done.", None, ["draft"])
    assert outcome.usage.input_tokens == 40


async def test_tools_have_the_user_the_deps_and_a_state_of_their_own(runtime, emulator):
    found = []

    def note(run_context: RunContext) -> str:
        """Notes."""
        run_context.session_state["notes"].append(run_context.user_id)
        found.append((list(run_context.session_state["notes"]), run_context.dependencies["db"]))
        return "Noted."

    covey = team(runtime, agent(tools=[note], session_state={"notes": []}))
    for user in ("ann", "bo"):
        emulator.script(Say(calls=[("note", {})]), "Done.")
        await covey.run("it", "Go.", user=user, deps={"db": 7})

    assert found == [(["ann"], 7), (["bo"], 7)]


async def test_another_kind_of_pause_is_no_result(runtime, emulator):
    emulator.script(Say(calls=[("push", {"branch": "main"})]))

    outcome = await team(runtime, agent(tools=[pusher(print, external_execution=True)])).run("it")

    assert "only requires_confirmation" in outcome.error.message


async def test_an_answer_that_misses_the_schema_is_no_result(runtime, emulator):
    emulator.script("Not JSON.")

    assert (await team(runtime, agent(output_schema=Report)).run("it")).error.kind == "output"


def city(step_input):
    return StepOutput(content={"city": step_input.additional_data["city"]})


def broken(step_input):
    raise RuntimeError("out of order")


@pytest.mark.parametrize(
    ("first", "problem"),
    [
        ({"executor": broken}, "out of order"),
        ({"executor": broken, "skip_on_failure": True}, None),
        ({"executor": city, "human_review": HumanReview(requires_confirmation=True)}, "a person"),
    ],
)
async def test_a_workflow_fails_unless_every_step_it_needs_ran(runtime, first, problem):
    steps = [Step(name="first", max_retries=0, **first), Step(name="last", executor=city)]

    outcome = await team(runtime, Workflow(steps=steps)).run("it", input={"city": "Oslo"})

    if problem:
        assert problem in outcome.error.message
    else:
        assert (outcome.result, outcome.error) == ({"city": "Oslo"}, None)
