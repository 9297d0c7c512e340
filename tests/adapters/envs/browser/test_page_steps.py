"""From a run's page to its steps, its forks and its audit trail."""

import pytest
from playwright.async_api import expect

import covey
from tests.server.browser import visiting

pytestmark = pytest.mark.framework

LAPTOP = {"width": 1280, "height": 800}


@covey.agent
async def long(task, ctx):
    for number in range(430):
        await ctx.step(f"s{number}", lambda n=number: 1 / (n - 429), read_only=True)


async def test_a_failure_links_to_its_step_from_where_a_fork_is_made_and_listed(serve):
    served = await serve(long)
    await served.run("long", id="r")
    async with visiting(served, "/runs/r", viewport=LAPTOP) as page:
        await page.locator("[data-key=error]").get_by_role("link", name="long/s429").click()
        await expect(page.locator(".row[aria-current]")).to_be_in_viewport()
        await expect(page.locator("#step .notice")).to_be_in_viewport()

        await page.goto(f"{served.url}/runs/r?step=long/s0")
        await page.get_by_text("Fork from here").click()
        await expect(fork := page.get_by_role("button", name="Fork")).to_be_in_viewport(ratio=1)
        await fork.press("Enter")
        await expect(page.get_by_text("Forked from")).to_be_visible()
        forked = page.url.rpartition("/")[2]
        await page.get_by_role("link", name="r", exact=True).click()
        await expect(page.locator(".facts").get_by_role("link", name=forked)).to_be_visible()


async def test_a_correction_shows_in_the_steps_and_the_audit_trail(serve):
    served = await serve()
    (asked,) = (await served.run("clerk", id="r"))["approvals"]
    await served.post(f"/approvals/{asked['id']}/approve", {"arguments": {"cents": 3}}, wait=100)
    async with visiting(served, "/runs/r") as page:
        await expect(page.locator("a.row").last).to_contain_text("corrected")
        await page.get_by_role("link", name="Audit trail").click()
        answer = page.get_by_role("article").filter(has_text="Approval answered")
        await expect(answer).to_contain_text("by: owner")
        await expect(answer).to_contain_text('"cents": 3')


async def test_a_card_has_its_context_is_short_and_says_when_it_expired(serve):
    @covey.agent
    async def writer(task, ctx):
        await ctx.call_tool("write", {"content": "line\n" * 400, "path": "notes.txt"})

    served = await serve(writer, policy={"ask": ["write"]})
    await served.run("writer", "Save my notes", user="ann")
    async with visiting(served, "/approvals") as page:
        card = page.get_by_role("article").first
        assert (await card.bounding_box())["height"] < 900
        await expect(card.locator(".facts dd")).to_have_text(["just now", "ann", "Save my notes"])

        await served.run("clerk", id="late", limits={"approval_timeout": 2})
        await expect(page.get_by_role("article").nth(1)).to_contain_text("Not answered in time")
        await page.get_by_role("link", name="Run late").click()
        await expect(page.locator("#step")).to_contain_text("Not answered in time")
