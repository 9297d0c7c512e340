"""The page follows a run through its waits, and into its undo."""

import pytest
from playwright.async_api import expect

import covey
from tests.server.browser import visiting
from tests.server.waiting import AGENTS, give_back

pytestmark = pytest.mark.framework


async def test_the_page_follows_a_run_from_a_signal_to_a_timer(serve):
    served = await serve(*AGENTS)
    await served.run("order", id="r")
    async with visiting(served, "/runs/r") as page:
        waits = page.get_by_label("Waits")
        await expect(waits).to_contain_text("the signal signed, expires in 3 d")

        await served.runtime.signal("r", "signed", 1)

        await expect(waits).to_contain_text("a timer, due in 2 d")
        await expect(page.locator(".node.waiting text")).to_have_text("sleep 2d")
        await expect(page.locator(".approval")).to_have_count(0)
        await expect(page.get_by_text("Resume…")).to_have_count(0)


async def test_cancel_undoes_and_leads_to_the_list_of_effects(serve):
    @covey.agent
    async def trial(task, ctx):
        await ctx.step("charge", str, 7, undo=give_back)
        await ctx.sleep("2d")

    served = await serve(trial)
    await served.run("trial", id="r")
    async with visiting(served, "/runs/r") as page:
        await page.get_by_text("Cancel…").click()
        await expect(page.get_by_text("Cancelling undoes each effect")).to_be_visible()
        await page.get_by_role("button", name="Cancel the run").click()
        await expect(page.get_by_text("Undone by")).to_be_visible()

        await page.get_by_role("link", name="r:undo").click()

        await expect(page.locator(".effects td")).to_have_text(
            ["trial/charge", "give_back", "undone"]
        )
        await page.get_by_role("link", name="r", exact=True).click()
        await expect(page.get_by_role("heading", name="trial")).to_be_visible()
