"""The page in a real Chromium, against the real command."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.server.browser import browsing
from tests.server.support import serve_command
from tests.support import write_files

pytestmark = pytest.mark.framework

# Its model goes on only when the test makes a file, so nothing depends on speed.
AGENTS = """
    import asyncio
    from pathlib import Path

    import covey
    from covey.types.messages import Message, Reply, ToolUse
    from covey.types.usage import Usage
    from covey.testing import ScriptedModel


    class Halting(ScriptedModel):
        async def reply(self, request, listener):
            is_first = len(request.messages) == 1
            listener.thinking("Hm.")
            listener.text("Looking at <b>it</b>" if is_first else "Writing back")
            while not Path("ask" if is_first else "finish").exists():
                await asyncio.sleep(0.02)
            calls = (ToolUse("c", "refund", {"cents": 1200}),) * is_first
            text = "" if is_first else f"**Done:** {request.messages[-1].text}"
            return Reply(Message("assistant", text, calls=calls), "end", Usage(10, 5))


    @covey.tool(approval=True)
    def refund(cents: int) -> str:
        with open("refunds", "a") as file:
            file.write(f"{cents}\\n")
        return f"refunded {cents}"


    clerk = covey.ModelAgent("clerk", tools=[refund], model=Halting())


    @covey.agent
    def echo(task):
        return f"{task.prompt} after {len(task.history)}"


    @covey.agent
    async def gate(task, ctx):
        await ctx.approve(task.prompt)
"""
WORKFLOW = """
    orchestration:
      claim:
        agents: [clerk]
        input_schema:
          type: object
          required: [order]
          properties:
            order: {type: integer}
            urgent: {type: boolean}
            reason: {enum: [broken, late]}
            home: {type: object, properties: {city: {type: string}}}
            items: {type: array}
"""


# A headless tab is always visible.
SET_HIDDEN = """value => {
    Object.defineProperty(document, "hidden", {value, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


@pytest.fixture
def project(tmp_path):
    files = {"covey.yaml": "{}", "agents/shop.py": AGENTS, "workflows/claim.yaml": WORKFLOW}
    return write_files(tmp_path / "shop", files)


async def test_a_run_is_started_watched_approved_and_outlives_a_restart(project):
    async with browsing() as (page, errors):
        status, streamed = page.locator("h1 + [role=status]"), page.locator("#streamed")
        async with serve_command(project) as served:
            await page.goto(f"{served.url}/?token={served.token}")
            assert page.url == f"{served.url}/"
            await page.get_by_role("link", name="Start a run").click()
            await page.get_by_role("link", name="claim").click()
            await page.wait_for_url("**/start?agent=claim")
            await page.get_by_label("Order").fill("9007199254740993")
            await page.get_by_label("Urgent").select_option("false")
            await page.get_by_label("Reason").select_option("late")
            await page.get_by_label("City").fill("Oslo")
            await page.get_by_label("Items").fill("[1,")
            attached = {"name": "a.txt", "mimeType": "text/plain", "buffer": b"A receipt."}
            await page.get_by_label("Files").set_input_files(attached)
            await page.get_by_role("button", name="Start").click()
            await expect(page.get_by_role("alert")).to_contain_text("input.items is not valid JSON")
            await page.get_by_label("Items").fill("[1]")
            await page.get_by_role("button", name="Start").press("Enter")

            await expect(streamed).to_contain_text("Looking at <b>it</b>")
            await expect(streamed).to_contain_text("Hm.")
            run = await served.get(f"/runs/{page.url.rpartition('/')[2]}")
            typed = {"urgent": False, "reason": "late", "home": {"city": "Oslo"}, "items": [1]}
            assert (run["input"], run["files"]) == ({"order": 2**53 + 1, **typed}, ["a.txt"])

            (project / "ask").touch()
            await expect(status).to_have_text("waiting")
            await page.get_by_text("Correct the arguments").click()
            await page.get_by_label("Arguments").fill('{"cents": 900}')
            await page.get_by_role("button", name="Approve").click()
            await expect(streamed).to_contain_text("Writing back")
            assert errors == []

            served.process.terminate()
            assert await asyncio.to_thread(served.process.wait) == 0
            await expect(page.locator("#connection")).to_contain_text("cannot be reached")

        async with serve_command(project, port=served.url.rpartition(":")[2]):
            await expect(page.locator("#connection")).to_be_empty()
            await expect(status).to_have_text("running")
            await expect(streamed.get_by_text("Writing back", exact=True)).to_have_count(1)
            (project / "finish").touch()
            await expect(status).to_have_text("completed")
            told = '[A person corrected this call. Its arguments were: {"cents":900}.]'
            await expect(page.locator(".prose")).to_have_text(f"Done: {told} refunded 900")
            await expect(streamed).to_be_empty()

            await page.locator(".node[data-step]").click()
            await expect(page.locator("#step h2")).to_have_text("clerk")
            await page.get_by_text("Fork from here").click()
            await page.get_by_role("button", name="Fork").click()
            await expect(page.get_by_text("Forked from")).to_be_visible()
            await expect(status).to_have_text("waiting")
            await page.wait_for_load_state()
            await page.get_by_text("Cancel…").click()
            await page.get_by_role("button", name="Cancel the run").click()
            await expect(status).to_have_text("cancelled")
            assert [each for each in errors if "net::ERR_CONNECTION_" not in each] == []

    assert (project / "refunds").read_text() == "900\n"


async def test_what_is_being_typed_survives_updates_and_conversations_and_runs_go_on(project):
    async with browsing() as (page, errors), serve_command(project) as served:
        first, second = [await served.run("gate", question) for question in ("One?", "Two?")]
        await page.goto(f"{served.url}/approvals")
        await page.get_by_label("Token").fill(served.token)
        await page.get_by_label("Token").press("Enter")
        card = page.get_by_role("article").filter(has_text="Two?")
        await card.get_by_text("Answer with data").click()
        await card.get_by_label("Note").fill("too much")
        await card.get_by_label("Note").press("Enter")

        await served.post(f"/approvals/{first['approvals'][0]['id']}/approve", wait=100)
        await served.run("gate", "Three?")

        await expect(page.locator(".question")).to_have_text(["One?", "Two?", "Three?"])
        await expect(card.get_by_label("Note")).to_be_focused()
        await expect(card.get_by_label("Data")).to_be_visible()
        await card.get_by_role("button", name="Reject").click()
        await expect(page.locator("#waiting")).to_have_text("1")
        rejected = await served.get(f"/runs/{second['run']}", wait=100)
        assert "rejected by owner: too much" in rejected["error"]["message"]

        await page.goto(f"{served.url}/start?agent=echo")
        await page.get_by_role("link", name="Have a conversation").click()
        await page.wait_for_url("**/conversation?*")
        for said, answer in (("Hello", "Hello after 0"), ("Again", "Again after 2")):
            await page.get_by_label("Message").fill(said)
            await page.get_by_label("Message").press("Control+Enter")
            await expect(page.get_by_text(answer)).to_be_visible()

        await page.goto("about:blank")
        async with page.expect_response("**/changes") as listening:
            await page.goto(served.url)
        stream = (await listening.value).request
        async with page.expect_event("requestfailed", lambda closed: closed == stream):
            await page.evaluate(SET_HIDDEN, True)
        await served.run("clerk", id="poor", budget={"tokens": 1})
        await page.evaluate(SET_HIDDEN, False)
        await page.get_by_role("link", name="clerk poor").click()
        await page.wait_for_url("**/runs/poor")
        await page.get_by_text("Resume…").click()
        await page.get_by_label("Budget in tokens").fill("100000")
        await page.get_by_label("Model", exact=True).fill("local/x.gguf")
        await page.get_by_role("button", name="Resume the run").click()
        await expect(page.get_by_text("a local model starts a program")).to_be_visible()
        await page.get_by_label("Model", exact=True).clear()
        await page.get_by_label("Model", exact=True).press("Enter")
        await expect(page.locator("#streamed")).to_contain_text("Looking at")

        await page.get_by_role("button", name="Switch between light and dark").click()
        await page.reload()
        await expect(page.locator("html")).to_have_css("color-scheme", "dark")
        assert [each.partition("status of ")[2][:3] for each in errors] == ["401", "400"]
