"""An approver approves what they saw."""

import asyncio

import pytest
from playwright.async_api import expect

import covey
from tests.server.browser import visiting
from tests.server.support import bearer

pytestmark = pytest.mark.framework


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def served(serve, paid):
    @covey.tool(approval=True)
    def refund(dollars: int, to: str = "ann") -> str:
        paid.append(dollars)
        return "refunded"

    @covey.agent
    async def desk(task, ctx):
        """Refunds each amount in the prompt, all at once or, after "then", in turn."""
        for stage in task.prompt.split("then"):
            calls = (ctx.call_tool(refund, {"dollars": int(n)}) for n in stage.split())
            await asyncio.gather(*calls)

    @covey.tool(timeout=0.05)
    async def slow_wire(dollars: int) -> str:
        paid.append(dollars)
        if len(paid) == 1:
            await asyncio.Event().wait()
        return "wired again"

    @covey.agent
    async def bank(task, ctx):
        return await ctx.call_tool(slow_wire, {"dollars": 7})

    @covey.agent
    async def asker(task, ctx):
        return (await ctx.approve("Which?")).data

    @covey.agent
    async def writer(task, ctx):
        return await ctx.call_tool("write", {"path": "a.txt", "content": "A"})

    policy = {"ask": ["write"], "deny": ["write(prod.json)"]}
    return await serve(desk, bank, asker, writer, policy=policy)


def card_of(page, text):
    return page.locator(".approval").filter(has=page.locator(".asked", has_text=text))


def button(within, name):
    return within.get_by_role("button", name=name)


async def answer(served, dollars, verb="approve", body=None):
    """As a colleague."""
    waiting = (await served.get("/approvals"))["approvals"]
    (id,) = (each["id"] for each in waiting if each["data"] == {"dollars": dollars})
    await served.post(f"/approvals/{id}/{verb}", body, headers=bearer("approve"), wait=100)


async def click_in_place(page):
    await page.mouse.down()
    await page.mouse.up()


@pytest.mark.parametrize("path", ["/approvals", "/runs/r", "/conversation?session=s"])
async def test_an_answered_card_stays_in_place_and_says_who_decided(served, paid, path):
    await served.run("desk", "5 99000", id="r", session="s")
    async with visiting(served, path) as page:
        small, large = card_of(page, "5"), card_of(page, "99000")
        await button(small, "Approve").hover()
        place = await large.bounding_box()

        await answer(served, 5, body={"note": "fine"})

        await expect(small).to_contain_text("Approved by approve-bot: fine")
        await expect(small.get_by_role("button")).to_have_count(0)
        assert await large.bounding_box() == place
        await click_in_place(page)
        await button(large, "Reject").click()
        await expect(large).to_contain_text("Rejected by owner")
        await expect(page.locator(".approval")).to_have_count(2)
    assert paid == [5]


async def test_new_cards_come_last_and_cards_that_end_unanswered_stay(served):
    await served.run("desk", "1 then 2")
    await served.run("desk", "3", id="cancelled")
    await served.run("desk", "4", id="erased")
    async with visiting(served, "/approvals") as page:
        await answer(served, 1)
        await served.post("/runs/cancelled/cancel")
        await served.runtime.purge("erased", unfinished=True)
        await served.run("desk", "5", limits={"approval_timeout": 3})

        said = ["Approved by", "Withdrawn", "has been erased", "dollars 2", "Not answered in time"]
        await expect(page.locator(".approval")).to_contain_text(said)
        await page.reload()
        await expect(page.locator(".approval")).to_contain_text(["dollars 2"])


async def test_an_answer_that_comes_second_says_whose_stands(served, paid):
    await served.run("desk", "5")
    async with visiting(served, "/approvals") as page:

        async def overtaken(route):
            await answer(served, 5, "reject")
            await route.continue_()

        await page.route("**/approve", overtaken)
        await button(page, "Approve").click()

        await expect(page.locator(".approval footer")).to_have_text("Rejected by approve-bot")
        await expect(page.get_by_role("alert")).to_contain_text("The first answer stands")
    assert paid == []


async def test_a_button_that_is_pushed_under_the_pointer_does_not_take_the_click(served, paid):
    await served.run("desk", "99000")
    await served.run("desk", "5")
    async with visiting(served, "/approvals") as page:
        large, small = (button(card_of(page, each), "Approve") for each in ("99000", "5"))
        await small.hover()
        distance = (await small.bounding_box())["y"] - (await large.bounding_box())["y"]
        # A banner comes, which happens to be as high as a card.
        rule = f"#notices:has(*) {{ height: {distance}px }}"
        await page.evaluate("rule => document.styleSheets[0].insertRule(rule)", rule)

        async def with_banner(route):
            html = await (await route.fetch()).text()
            await route.fulfill(body=html.replace('/changes">', '/changes"><p>A mistake.</p>'))

        await page.route("**/approvals", with_banner)
        await served.run("echo")
        await expect(page.get_by_text("A mistake.")).to_be_visible()
        await expect(large).to_be_enabled()
        await click_in_place(page)

        await expect(card_of(page, "99000")).to_contain_text("had just moved under the pointer")
        await small.click()
        await expect(card_of(page, "5")).to_contain_text("Approved by owner")
        assert [each["data"] for each in (await served.get("/approvals"))["approvals"]] == [
            {"dollars": 99000}
        ]


async def test_a_button_that_has_only_just_appeared_takes_no_click(served, paid):
    async with visiting(served, "/approvals") as page:
        await page.evaluate(
            """new MutationObserver((_, observer) => {
                const button = document.querySelector(".approval .primary");
                if (!button) return;
                observer.disconnect();
                button.dispatchEvent(
                    new MouseEvent("click", {bubbles: true, cancelable: true, detail: 1}));
            }).observe(document.body, {childList: true, subtree: true})"""
        )
        await served.run("desk", "5")

        await expect(page.get_by_role("alert")).to_contain_text("Nothing was sent")
        assert (await served.get("/approvals"))["total"] == 1
        await button(page, "Approve").click()
        await expect(page.get_by_text("Approved by owner")).to_be_visible()


async def test_a_board_that_a_colleague_pauses_is_not_resumed_by_a_click_to_pause(served):
    await served.call("PUT", "/blackboards/b/entry", {"value": 1}, key="k")
    async with visiting(served, "/project/blackboards") as page:
        await button(page, "Pause the board").hover()
        await served.call("PATCH", "/blackboards/b/controls", {"paused": True})
        await expect(button(page, "Resume the board")).to_be_enabled()

        await click_in_place(page)

        await expect(page.get_by_role("alert")).to_contain_text("Nothing was sent")
        assert (await served.get("/blackboards/b/controls"))["paused"]


async def test_the_card_shows_exactly_what_will_run(served, paid):
    await served.run("desk", "50000", id="r")
    async with visiting(served, "/approvals") as page:
        box, preview = page.get_by_label("Arguments"), page.locator("[data-preview]")
        asked, fold = page.locator(".asked dd > *"), page.get_by_text("Correct the arguments")
        await fold.click()

        for text, why in [("", "is empty"), (" ", "is empty"), ("null", "null"), ("5", "object")]:
            await box.fill(text)
            await button(page, "Approve").click()
            await expect(page.get_by_role("alert")).to_contain_text(why)
        await button(page, "Discard the correction").click()
        await expect(asked).to_have_css("text-decoration-line", "none")
        await box.fill('{"dollars": 1}')
        await page.reload()
        await expect(box).to_have_value('{\n  "dollars": 50000\n}')

        await fold.click()
        await box.fill('{"dollars": 1, "to": "a\u202eb", "dollars": 5000}')
        await fold.click()
        await served.run("desk", "7")
        await expect(card_of(page, "7")).to_be_visible()
        await expect(box.first).to_be_visible()
        await expect(preview.first).to_have_text('{ "dollars": 5000, "to": "a\\u202eb" }')
        await expect(asked.first).to_have_css("text-decoration-line", "line-through")
        await button(page, "Approve as corrected").click()

        verdict = page.locator(".approval footer")
        await expect(verdict).to_contain_text("Approved with a correction by owner dollars 5000")
    await served.get("/runs/r", wait=100)
    assert paid == [5000]


async def test_a_correction_that_the_policy_refuses_says_so(served):
    await served.run("writer")
    async with visiting(served, "/approvals") as page:
        await page.get_by_text("Correct the arguments").click()
        await page.get_by_label("Arguments").fill('{"path": "prod.json", "content": "A"}')
        await button(page, "Approve").click()

        card = page.locator(".approval")
        await expect(card).to_contain_text("Approved with a correction by owner")
        await expect(card).to_contain_text("The correction was refused: this call of write is")


async def test_data_for_a_question_cannot_be_folded_away(served):
    await served.run("asker", id="r")
    async with visiting(served, "/runs/r") as page:
        await page.get_by_text("Answer with data").click()
        await page.get_by_label("Data").fill('"blue"')
        await page.get_by_text("Answer with data").click()

        await expect(page.get_by_label("Data")).to_be_visible()
        await button(page, "Approve").click()
        await expect(page.locator(".prose")).to_have_text("blue")


@pytest.mark.parametrize(
    ("choice", "result", "ending", "payments"),
    [
        ("Run it again", "", ("completed", "wired again"), [7, 7]),
        ("It happened, with this result", '"receipt 1"', ("completed", "receipt 1"), [7]),
        ("Nobody knows", "", ("failed", None), [7]),
    ],
)
async def test_an_unknown_outcome_has_three_named_answers(
    served, paid, choice, result, ending, payments
):
    await served.run("bank", id="r")
    async with visiting(served, "/approvals") as page:
        card = page.locator(".approval")
        await expect(card.get_by_role("button")).to_have_count(3)
        for wrong in ("", "null") if result else ('"receipt 1"',):
            await card.get_by_label("Result").fill(wrong)
            await button(card, choice).click()
            await expect(card.get_by_role("alert")).to_contain_text("The result")

        await card.get_by_label("Result").fill(result)
        await button(card, choice).click()

        await expect(card).to_contain_text(f"Answered by owner: {choice.lower()}")
    run = await served.get("/runs/r", wait=100)
    assert ((run["status"], run["result"]), paid) == (ending, payments)
