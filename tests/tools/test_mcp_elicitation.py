import asyncio
import json
from pathlib import Path

import pytest

import covey
from covey.testing import ScriptedModel, call
from covey.types.events import WaitStarted

SERVER = str(Path(__file__).with_name("mcp_asking_server.py"))
TWO_SEATS = {"action": "accept", "content": {"seats": 2, "room": "garden"}}


@covey.agent
async def caller(task, ctx):
    return json.loads(await ctx.call_tool(f"inn.{task.prompt}"))


class Inn:
    def __init__(self, folder):
        self.folder = folder

    def runtime(self, *args, agent=caller, timeout=None, **options):
        """Each has its own server process, so a new one is like a restart."""
        inn = {"command": "python", "args": [SERVER, *args], "cwd": str(self.folder)}
        options = {"journal": self.folder / "journal.db", "yes": True} | options
        return covey.Runtime([agent], mcp_servers={"inn": inn | {"timeout": timeout}}, **options)

    @property
    def states_sent(self):
        return (self.folder / "calls").read_text().split()


@pytest.fixture
def inn(tmp_path):
    return Inn(tmp_path)


async def next_question(runtime, run, after=0):
    async for event in runtime.follow(run, after=after):
        if isinstance(event, WaitStarted):
            return event
    pytest.fail("the run asked nothing")


async def test_each_round_is_sent_once_across_restarts(inn):
    async with inn.runtime() as rt:
        (question,) = (await rt.run("caller", "twice", id="r")).questions
        assert question.question.startswith('MCP server "inn" asks: Seats?')
        assert "room (string, default garden)" in question.question
        assert await rt.approvals() == []
    async with inn.runtime() as rt:
        assert (await rt.resume("r")).status == "waiting"
        assert "seats" in (await rt.answer("r", "many")).questions[0].problem
        assert (await rt.answer("r", input={"seats": 9})).questions[0].problem is None
    async with inn.runtime() as rt:
        assert (await rt.answer("r", '{"seats": 2}')).result == TWO_SEATS
    assert inn.states_sent == ["None", "1", "2"]


async def test_the_next_message_answers_a_models_call_which_is_approved_once(inn):
    model = ScriptedModel([call("inn__book"), "Not booked."])
    agent = covey.ModelAgent("clerk", tools=["inn.book"], model=model)
    async with inn.runtime(agent=agent, yes=False, policy={"ask": ["inn.book"]}) as rt:
        (approval,) = (await rt.run("clerk", "Book.", session="s")).approvals
        assert (await rt.approve(approval.id)).questions
        assert (await rt.run("clerk", "Decline", session="s")).result == "Not booked."
    assert json.loads(model.requests[-1].messages[-1].text) == {"action": "decline"}


async def test_an_address_is_shown(inn):
    async with inn.runtime() as rt:
        (question,) = (await rt.run("caller", "pay", id="r")).questions
        assert question.question.endswith("https://pay.example/7")
        assert (await rt.answer("r", "accept")).result == {"action": "accept"}


async def test_a_round_that_is_cut_off_is_in_doubt(inn):
    (inn.folder / "die").touch()
    async with inn.runtime() as rt:
        await rt.run("caller", "book", id="r")
        (doubt,) = (await rt.answer("r", input={"seats": 2})).approvals
        assert (doubt.kind, inn.states_sent) == ("unknown_outcome", ["None", "1"])
        assert (await rt.approve(doubt.id)).result == TWO_SEATS
    assert inn.states_sent == ["None", "1", "1"]


async def test_a_failed_call_starts_over_on_a_resume(inn):
    (inn.folder / "forget").touch()
    async with inn.runtime() as rt:
        await rt.run("caller", "book", id="r")
        assert "has expired" in (await rt.answer("r", input={"seats": 9})).error.message
        (inn.folder / "forget").unlink()
        assert (await rt.resume("r")).questions
        assert (await rt.answer("r", input={"seats": 2})).result == TWO_SEATS
    assert inn.states_sent == ["None", "1", "None", "1"]


async def test_other_requests_for_input_fail_the_call(inn):
    async with inn.runtime() as rt:
        assert "needs roots/list" in (await rt.run("caller", "roots")).error.message


async def test_an_older_server_is_answered_in_mid_call_if_its_call_is_known(inn):
    async with inn.runtime("old") as rt:
        await rt.start("caller", "book", id="r")
        await next_question(rt, "r")
        assert (await rt.run("caller", "book")).result == {"action": "cancel"}
        assert (await rt.answer("r", input={"seats": 2})).result == TWO_SEATS
    assert len(inn.states_sent) == 2


@pytest.mark.slow
async def test_an_older_servers_question_is_cancelled_after_the_timeout(inn):
    async with inn.runtime("old", timeout=2) as rt:
        assert (await rt.run("caller", "book")).result == {"action": "cancel"}


async def test_an_older_servers_call_is_in_doubt_after_a_stop(inn, monkeypatch):
    monkeypatch.setattr("covey.execution.execution.EFFECT_GRACE", 0)
    async with inn.runtime("old") as rt:
        await rt.start("caller", "book", id="r")
        first = await next_question(rt, "r")
    async with inn.runtime("old") as rt:
        (doubt,) = (await rt.resume("r")).approvals
        assert (doubt.kind, len(inn.states_sent)) == ("unknown_outcome", 1)
        again = asyncio.create_task(rt.approve(doubt.id))
        await next_question(rt, "r", first.seq)
        await rt.answer("r", input={"seats": 2})
        assert (await again).result == TWO_SEATS
