"""Questions, steering and stopping, in a conversation and on a run's page."""

import asyncio

import pytest
from playwright.async_api import expect

import covey
from covey import events
from covey.execution.context import frame_of
from covey.testing import ScriptedModel
from tests.server.asking import AGENTS
from tests.server.browser import lose_next_reply, say, visiting

pytestmark = pytest.mark.framework


async def test_questions_are_answered_by_a_button_a_message_and_the_runs_page(serve):
    served = await serve(*AGENTS)
    await served.run("triage", "Order?\nSize?\nColour?", id="r", session="s")
    async with visiting(served, "/conversation?session=s") as page:
        question = page.get_by_label("Question")
        await question.get_by_role("button", name="7").press("Enter")
        await expect(question).to_contain_text("Size?")
        await say(page, "<b>L</b>")
        await expect(question).to_contain_text("Colour?")
        await expect(page.locator(".said").last).to_have_text("<b>L</b>")

        await page.get_by_role("link", name="Steps").click()
        await page.get_by_label("Answer", exact=True).fill("red")
        await page.get_by_role("button", name="Send the answer").press("Enter")
        await expect(page.locator(".prose")).to_have_text("7 and <b>L</b> and red")


async def test_a_message_steers_once_and_stop_cancels(serve):
    gate = asyncio.Semaphore(0)

    @covey.agent
    async def aside(task, ctx):
        frame_of(ctx).announce(events.TextDelta(text="Private notes"))
        await gate.acquire()

    @covey.agent
    async def slow(task, ctx):
        frame_of(ctx).announce(events.TextDelta(text="So far"))
        await ctx.call("aside")
        return (await ctx.call("talker", task.prompt, history=task.history, for_user=True)).result

    model = ScriptedModel(lambda request: " | ".join(each.text for each in request.messages))
    served = await serve(slow, aside, covey.ModelAgent("talker", model=model))
    async with visiting(served, "/conversation?session=s&agent=slow&user=ann") as page:
        await say(page, "Hi.")
        await expect(page.locator("#streamed")).to_have_text("So far")
        await lose_next_reply(page, "**/steer", wait=0)
        await say(page, "In French.")
        await expect(page.get_by_text("The server did not answer")).to_be_visible()
        await expect(page.get_by_text("not read yet")).to_be_visible()
        await expect(page.locator("#streamed")).to_have_text("So far")

        gate.release()
        await expect(page.locator(".prose")).to_have_text("Hi. | In French.")
        await page.get_by_label("Message").press("Control+Enter")
        await expect(page.get_by_label("Message")).to_be_empty()
        assert len(await served.runtime.runs()) == 1

        await say(page, "More.")
        await page.get_by_role("button", name="Stop").press("Enter")
        await expect(page.locator(".status")).to_have_text(["completed", "cancelled"])
