"""Handoffs, questions, steering, caps and erasure on a cluster."""

import asyncio

import pytest

import covey
from tests.runtime.test_caps import PER_USER, cent_a_call, completed
from tests.runtime.test_handoffs import Team
from tests.runtime.test_questions import SESSION, Worker, clerk
from tests.server.support import SETTINGS, serving
from tests.server.test_chat_threads import chat, text, user

pytestmark = pytest.mark.temporal


async def test_a_specialist_keeps_the_conversation(cluster):
    team = Team()
    client = await cluster(*team.agents)
    await client.run("triage", "triage>billing", **SESSION)
    await client.run("triage", "And then?", **SESSION)
    assert [each.agent for each in team.requests] == ["triage", "billing", "billing"]


async def test_the_next_message_answers_a_question(cluster):
    client = await cluster(clerk())
    asked = await client.run("clerk", "Refund it.", **SESSION)
    done = await client.run("clerk", "7", **SESSION)
    assert (done.run, done.result) == (asked.run, "Heard: Refund it. | 7")


async def test_a_part_of_a_turn_asks_the_user(cluster):
    @covey.agent
    async def part(task, ctx):
        return await ctx.ask("Which?")

    spread = covey.FanOut("w", items="input", agent="part")
    client = await cluster(part, spread)
    asked = await client.run("w", input=["a"], **SESSION)
    assert [each.question for each in asked.questions] == ["Which?"]
    done = await client.run("w", "Seven", **SESSION)
    assert (done.run, done.status) == (asked.run, "completed")
    assert "Seven" in str(done.result)


async def test_steering_reaches_a_model_on_a_worker(cluster):
    worker = Worker()
    worker.go_on.clear()
    client = await cluster(worker.agent())
    running = asyncio.create_task(client.run("a", "Hi.", id="r"))
    await worker.thinking.wait()
    await client.steer("r", "In French.")
    worker.go_on.set()
    assert (await running).result == "Hi. | Hi. | In French."


async def test_a_cap_holds_across_workers(cluster):
    client = await cluster(cent_a_call(), budgets=PER_USER)
    assert await completed(client, 10, user="u1") == 3


async def test_a_user_who_is_being_asked_is_erased(cluster):
    client = await cluster(clerk())
    asked = await client.run("clerk", "Refund it.", **SESSION)
    assert await client.forget("u1") == [asked.run]
    assert (await client.run("clerk", "7", **SESSION)).result == "Heard: 7"


async def test_a_front_end_asks_and_answers(cluster):
    await cluster(clerk())
    async with serving(cluster.client(clerk(), **SETTINGS)) as served:
        assert "Which order?" in text(await chat(served, user("Refund it."), agent="clerk"))
        answered = await chat(served, user("7", "m2"), agent="clerk")
    assert text(answered) == "Heard: Refund it. | 7"
