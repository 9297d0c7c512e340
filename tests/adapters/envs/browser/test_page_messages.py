"""A conversation keeps its model, its files and its questions, and loses no text."""

import asyncio

import pytest
from playwright.async_api import expect

import covey
from covey.testing import ScriptedModel
from covey.types.messages import Message, Reply
from covey.types.usage import Usage
from tests.server.browser import say, visiting

pytestmark = pytest.mark.framework

RECEIPT = {"name": "receipt.txt", "mimeType": "text/plain", "buffer": b"Paid."}


class Streaming(ScriptedModel):
    """Streams each reply, and ends the reply when the test releases `gate`."""

    def __init__(self):
        super().__init__()
        self.gate, self.count = asyncio.Semaphore(0), 0

    async def reply(self, request, listener):
        self.count += 1
        listener.text(text := f"Reply {self.count}")
        await self.gate.acquire()
        return Reply(Message("assistant", text), "end", Usage(10, 5))


async def test_later_turns_keep_the_chosen_model(serve):
    cheap, dear = (ScriptedModel(lambda _, n=n: n, name=f"lab/{n}") for n in ("cheap", "dear"))
    served = await serve(covey.ModelAgent("talker"), model=dear)
    await served.runtime.run("talker", "Hi.", session="s", model=cheap)
    async with visiting(served, "/conversation?session=s") as page:
        replies = page.locator(".prose")
        await say(page, "Again.")
        await expect(replies).to_have_text(["cheap", "cheap"])
        await page.get_by_text("Model: lab/cheap").click()
        await page.get_by_label("Model").fill("default")
        await say(page, "Once more.")
        await expect(replies).to_have_text(["cheap", "cheap", "dear"])

        await page.goto(f"{served.url}/start?agent=talker")
        await page.get_by_label("Prompt").fill("Typed early.")
        await page.get_by_text("Budget, model and user").click()
        await page.get_by_label("Model", exact=True).fill("lab/cheap")
        await page.get_by_role("link", name="Have a conversation").click()
        await expect(page.get_by_label("Message")).to_have_value("Typed early.")
        await page.get_by_label("Message").press("Control+Enter")
        await expect(replies).to_have_text(["cheap"])


async def test_the_view_follows_the_latest_turn_unless_the_reader_has_scrolled_up(serve):
    served = await serve()
    for number in range(21):
        await served.run("echo", f"Old {number}", session="s")
    async with visiting(served, "/conversation?session=s") as page:
        replies, box = page.locator(".prose"), page.get_by_label("Message")
        for text in ("One\n" * 20, "Two\n" * 20):
            await say(page, text)
            await expect(replies.last).to_contain_text(text)
            await expect(box).to_be_in_viewport(ratio=1)

        await page.get_by_role("link", name="Earlier turns").scroll_into_view_if_needed()
        await served.run("echo", "From elsewhere", session="s")
        await expect(replies.last).to_have_text("From elsewhere")
        await expect(box).not_to_be_in_viewport()

        await page.get_by_role("link", name="Earlier turns").click()
        await expect(replies.first).to_have_text("Old 0")
        await say(page, "From the past")
        await expect(replies.last).to_have_text("From the past")
        await expect(replies.last).to_be_in_viewport()


async def test_what_is_typed_during_a_send_stays(serve):
    async with visiting(await serve(), "/conversation?session=s&agent=echo") as page:
        held = asyncio.Queue()
        await page.route("**/api/v1/runs", lambda route: held.put_nowait(route))
        await say(page, "First.")
        request = await held.get()
        await page.keyboard.type("And then")
        await request.continue_()
        await expect(page.locator(".prose")).to_have_text("First.")
        await expect(page.get_by_label("Message")).to_have_value("And then")


async def test_a_reply_stays_when_messages_and_files_are_sent_while_it_streams(serve):
    served = await serve(covey.ModelAgent("talker", model=(model := Streaming())))
    async with visiting(served, "/conversation?session=s&agent=talker") as page:
        streamed, turns = page.locator("#streamed"), page.get_by_role("article")
        await say(page, "Hi.")
        await expect(streamed).to_have_text("Reply 1")
        await say(page, "In French.")
        await expect(page.get_by_text("not read yet")).to_be_visible()
        model.gate.release()
        await expect(streamed).to_have_text("Reply 2")
        await expect(turns).to_contain_text(["Reply 1"])

        await page.get_by_label("Files").set_input_files(RECEIPT)
        await say(page, "See this.")
        await expect(turns.nth(1)).to_contain_text("receipt.txt")
        await expect(turns.first).to_contain_text("Reply 2")
        for _ in range(2):
            model.gate.release()
        await expect(page.locator(".prose")).to_have_text(["Reply 1", "Reply 2", "Reply 3"])


async def test_an_approval_and_an_expired_question_stay_when_a_later_turn_begins(serve):
    @covey.agent
    async def hasty(task, ctx):
        await ctx.ask("Which order?", timeout=0.01)

    served = await serve(hasty)
    await served.runtime.run("hasty", "Help.", session="s")
    await served.run("clerk", "Refund it.", session="s")
    async with visiting(served, "/conversation?session=s&agent=echo") as page:
        await say(page, "Any news?")
        await expect(page.locator(".prose")).to_have_text("Any news?")
        await page.reload()
        await expect(page.get_by_role("article").first).to_contain_text("Not answered in time")
        await page.get_by_role("button", name="Approve").press("Enter")
        await expect(page.locator(".prose")).to_have_text(["refunded 5", "Any news?"])
