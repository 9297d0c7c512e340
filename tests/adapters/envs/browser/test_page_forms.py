"""A form says what is wrong beside the field, and keeps what was typed."""

import pytest
from playwright.async_api import expect

import covey
from tests.server.browser import say, visiting

pytestmark = pytest.mark.framework


async def test_nothing_starts_by_mistake(serve):
    served = await serve()
    async with visiting(served, "/conversation?session=s&agent=echo") as page:
        await say(page, "   ")
        await expect(page.get_by_text("Spaces are not enough")).to_be_visible()

        await page.goto(f"{served.url}/start?agent=echo")
        start, budget = page.get_by_role("button", name="Start"), page.get_by_label("in dollars")
        await page.get_by_text("Budget, model and user").click()
        await budget.fill("-1")
        await page.get_by_text("Budget, model and user").click()
        await start.click()
        await expect(page.get_by_text("greater than or equal to 0")).to_be_visible()
        await expect(budget).to_be_focused()

        await budget.clear()
        await start.click()
        await expect(page.get_by_text("Type a prompt")).to_be_visible()
        assert await served.runtime.runs() == []

        await page.get_by_label("This agent needs no task").check()
        await start.click()
        await expect(page.locator("h1 + [role=status]")).to_have_text("completed")


async def test_the_switch_to_json_keeps_what_was_typed(serve):
    fields = {"order": {"type": "integer"}, "city": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": ["order", "city"]}
    served = await serve(covey.Sequential("claim", agents=["echo"], input_schema=schema))
    async with visiting(served, "/start?agent=claim") as page:
        await page.get_by_label("Order").fill("9007199254740993")
        await page.get_by_label("Prompt").fill("Quickly.")
        await page.get_by_text("Type the input as JSON instead").click()
        box = page.get_by_label("Input")
        await expect(box).to_have_value('{\n  "order": 9007199254740993\n}')
        await box.fill('{"order": 7, "city": ""}')
        await box.press("Control+Enter")
        await page.wait_for_url("**/runs/*")
        run = await served.get(f"/runs/{page.url.rpartition('/')[2]}")
    assert (run["prompt"], run["input"]) == ("Quickly.", {"order": 7, "city": ""})
