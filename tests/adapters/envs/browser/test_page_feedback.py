"""Feedback on a run, and the way from an evaluation to one of its cases."""

import pytest
from playwright.async_api import expect

import covey
from tests.server.browser import visiting

pytestmark = pytest.mark.framework


@covey.agent
def count(task):
    return {"words": len(task.prompt.split())}


async def test_the_buttons_send_the_verdict_the_note_and_the_expected_result(serve):
    served = await serve(count)
    await served.run("count", "a b", id="r")
    async with visiting(served, "/runs/r") as page:
        card = page.get_by_role("region", name="Feedback")
        await card.get_by_role("button", name="Good").click()
        await expect(card.locator("article")).to_contain_text("good")

        await card.get_by_label("What was right or wrong").fill("Miscounted")
        await card.get_by_label("What was right or wrong").press("Enter")  # This chooses nothing.
        await card.get_by_text("Give the expected result").click()
        await card.get_by_label("Expected result").fill("{words")
        await card.get_by_role("button", name="Bad").press("Enter")
        await expect(card.get_by_role("alert")).to_contain_text("is not valid JSON")
        assert [str(e) for e in await served.runtime.feedback_on("r")] == ["good, from owner"]

        await card.get_by_label("Expected result").fill('{"words": 3}')
        await card.get_by_role("button", name="Bad").press("Enter")
        await expect(card.locator("article")).to_contain_text("Miscounted")
    (given,) = await served.runtime.feedback_on("r")
    assert (given.verdict, given.note, given.expected) == ("bad", "Miscounted", {"words": 3})


async def test_a_case_has_its_variants_side_by_side_and_fits_a_phone(serve):
    served = await serve(covey.agent(lambda task: task.prompt + " now", name="urgent"))
    case = {"id": "greeting", "prompt": "Come", "expected": "Come"}
    await served.runtime.evaluate(["echo", "urgent"], [case], id="e")
    async with visiting(served, "/runs/e") as page:
        await page.get_by_role("link", name="greeting").click()
        await expect(page.get_by_label("urgent").locator("ins")).to_have_text("now")
        await page.wait_for_load_state()
        first, second = [await page.get_by_label(e).bounding_box() for e in ("echo", "urgent")]
        assert (first["y"], first["x"] < second["x"]) == (second["y"], True)

        await page.set_viewport_size({"width": 375, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") == 375
