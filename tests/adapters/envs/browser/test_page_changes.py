"""Keep, Keep all and Run again, for a run whose code has changed."""

import pytest
from playwright.async_api import expect

import covey
from tests.server.browser import lose_next_reply, visiting
from tests.server.support import Deployment, bearer

pytestmark = pytest.mark.framework


@pytest.fixture
def code():
    return Deployment()


@pytest.fixture
async def served(serve, code):
    served = await serve(*code.agents)
    await code.stop_at_change(served, amount=9)
    return served


@pytest.mark.parametrize("choice", ["Keep", "Keep all"])
async def test_the_diff_is_shown_and_the_step_is_kept(served, code, choice):
    async with visiting(served, "/runs/r") as page:
        await expect(page.locator(".removed")).to_contain_text('"prompt": "5"')
        await expect(page.locator(".added")).to_contain_text('"prompt": "9"')

        await page.get_by_role("button", name=choice, exact=True).click()

        await expect(page.locator("h1 + [role=status]")).to_have_text("completed")
        await expect(page.locator(".change")).to_have_count(0)
    assert code.paid == [5]


async def test_run_again_asks_again_and_redoes_once_however_often_it_is_pressed(served, code):
    code.fails = True
    async with visiting(served, "/runs/r") as page:
        again = page.get_by_role("button", name="Run again")
        await page.route("**/runs/r", lambda route: route.abort())
        await lose_next_reply(page, "**/resume")
        await again.click()
        await expect(page.get_by_text("The server did not answer")).to_be_visible()
        (asked,) = (await served.get("/runs/r"))["approvals"]
        assert code.paid == [5]
        failed = await served.post(f"/approvals/{asked['id']}/approve", wait=100)

        async with page.expect_response("**/resume") as repeated:
            await again.click()

        assert (await repeated.value).status == 200
    assert (await served.get("/runs/r"))["last_event"] == failed["last_event"]
    assert code.paid == [5, 9]


async def test_run_again_is_refused_if_a_colleague_has_just_kept_the_step(served, code):
    code.fails = True
    async with visiting(served, "/runs/r") as page:

        async def overtaken(route):
            await served.post("/runs/r/resume", {"keep": ["pay"]}, headers=bearer("run"), wait=100)
            await route.continue_()

        await page.route("**/resume", overtaken)
        await page.get_by_role("button", name="Run again").click()

        await expect(page.get_by_text("has gone on since you saw it")).to_be_visible()
    assert code.paid == [5]


@pytest.mark.parametrize("choice", ["Keep", "Run again"])
async def test_the_next_change_takes_a_click_in_the_same_place(serve, choice):
    memo, done = ["old"], []

    @covey.agent
    async def payer(task, ctx):
        await ctx.step("pay", done.append, memo[0])
        await ctx.step("log", done.append, memo[0])
        await ctx.approve("Close the case?")

    served = await serve(payer)
    (asked,) = (await served.run("payer", id="r"))["approvals"]
    memo[0] = "new"
    await served.post(f"/approvals/{asked['id']}/approve", wait=100)
    async with visiting(served, "/runs/r") as page:
        button = page.get_by_role("button", name=choice, exact=True)
        await expect(button).to_be_enabled()
        is_late = True

        async def maybe_late(route):
            await (route.abort() if is_late else route.fallback())

        # The next card comes in a later update than the one that follows the press.
        await page.route("**/runs/r", maybe_late)
        async with page.expect_response("**/resume"):
            await button.click()
        await expect(page.locator("form[aria-busy]")).to_have_count(0)
        is_late = False
        await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        await expect(page.locator(".change header")).to_contain_text("log")

        async with page.expect_response("**/resume", timeout=5000):
            await button.click()
