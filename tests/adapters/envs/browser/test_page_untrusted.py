"""What the page does with untrusted text, and the way from a run to the undo of its source."""

import asyncio
import re

import pytest
from playwright.async_api import expect

import covey
from covey import events
from covey.execution.context import frame_of
from covey.testing import ScriptedModel, call
from tests.server.browser import browsing, visiting
from tests.support.mailroom import EVIL, FETCH, PAGE, STEAL, Mailroom

pytestmark = pytest.mark.framework


async def test_no_image_or_link_in_untrusted_text_loads_anything(serve, site):
    mail, streamed = Mailroom(), asyncio.Event()
    said = (
        f"![Logo]({site.url}/image) [Sign in]({site.url}/link) <{site.url}/auto> "
        f"<img src={site.url}/tag> <link rel=preconnect href={site.url}>"
    )
    script = [call("ask_user", question=said), call("send", to=EVIL, body=said), said]
    reader = covey.ModelAgent("reader", model=ScriptedModel(script), tools=[mail.send, "ask_user"])

    @covey.agent
    async def desk(task, ctx):
        await ctx.call_tool(mail.fetch, {"url": f"{site.url}/source"})
        frame_of(ctx).announce(events.TextDelta(text=said))
        await streamed.wait()
        return (await ctx.call("reader", for_user=True)).result

    async def is_only_text(where, shown=said):
        for page in pages:
            await expect(page.locator(where).first).to_contain_text(shown)
            outside = page.locator(f"[href^='{site.url}'], [src^='{site.url}'], main img")
            assert await outside.count() == 0

    served = await serve(desk, reader)
    await served.post("/runs", {"agent": "desk", "id": "r", "session": "s"})
    async with browsing() as (first, errors):
        await first.goto(f"{served.url}/?token={served.token}")
        pages = [first, await first.context.new_page()]
        for page, path in zip(pages, ("/runs/r", "/conversation?session=s"), strict=True):
            await page.goto(served.url + path)
        await is_only_text("#streamed")

        streamed.set()
        await is_only_text("[aria-label=Question]")
        waiting = await served.post("/runs/r/answer", {"text": "Go on."}, wait=100)
        await is_only_text(".approval")
        lines = (await first.locator(".approval .question + .plainly").inner_text()).splitlines()
        assert lines == waiting["approvals"][0]["question"].splitlines()[1:]

        await served.post(f"/approvals/{waiting['approvals'][0]['id']}/reject", wait=100)
        await is_only_text(".prose", f"Logo ({site.url}/image) Sign in ({site.url}/link)")
        await first.get_by_text(f"{site.url}/link", exact=True).click()
        # A load that only the security policy has stopped would be an error.
        assert (site.connections, [e for e in errors if "Failed to load" not in e]) == (0, [])

        await first.goto(f"{site.url}/about")  # The browser can reach the server, which counts.
        assert "/about" in site.asked


async def test_a_steps_source_leads_to_its_trace_which_a_button_undoes(serve):
    mail = Mailroom()
    served = await serve(mail.agent("reader", FETCH, STEAL), policy={"allow": ["send"]})
    await served.run("reader", id="r")
    async with visiting(served, "/runs/r?step=turn-2") as page:
        await page.locator("#step").get_by_role("link", name=f"fetch({PAGE})").click()
        await expect(page.get_by_label("Source")).to_have_value(PAGE)
        await page.get_by_label("Source").fill("news.example")
        await page.get_by_label("Source").press("Enter")
        await expect(page).to_have_url(re.compile("source=news.example$"))
        await expect(page.get_by_label("Plan")).to_contain_text("planned")
        await page.wait_for_load_state()

        await page.get_by_role("button", name="Undo").press("Enter")
        await expect(page.get_by_label("Plan")).to_contain_text("undone")
    assert mail.recalled == [EVIL]
