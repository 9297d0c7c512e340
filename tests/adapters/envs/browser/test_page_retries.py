"""A form that is sent again, after its reply was lost, starts nothing more."""

import pytest
from playwright.async_api import expect

import covey
from tests.server.browser import lose_next_reply, visiting

pytestmark = pytest.mark.framework


@pytest.fixture
def tries():
    return []


@pytest.fixture
async def served(serve, tries):
    return await serve(covey.agent(lambda task: tries.append(task.prompt) or 1 / 0, name="broken"))


async def press(page, name, then=None):
    await page.get_by_role("button", name=name).click()
    if then:
        await expect(page.get_by_role("alert").filter(has_text=then)).to_be_visible()


@pytest.mark.parametrize(("status", "said"), [(None, "did not answer"), (502, "answered 502")])
async def test_start(served, tries, status, said):
    async with visiting(served, "/start?agent=broken") as page:
        await lose_next_reply(page, "**/api/v1/runs", status)
        await page.get_by_label("Prompt").fill("Go")
        await press(page, "Start", said)
        await page.reload()
        await page.get_by_label("Prompt").fill("Go")
        await press(page, "Start")
        await page.wait_for_url("**/runs/*")
        assert tries == ["Go"]

        await page.go_back()
        await page.get_by_label("Prompt").fill("Go")
        await press(page, "Start")
        await expect(page.locator("h1 + [role=status]")).to_have_text("failed")
    assert tries == ["Go", "Go"]


async def test_a_message(served, tries):
    async with visiting(served, "/conversation?session=s&agent=broken") as page:
        box = page.get_by_label("Message")
        await lose_next_reply(page, "**/api/v1/runs")
        await box.fill("One")
        await press(page, "Send", "did not answer")
        await press(page, "Send")
        await expect(box).to_have_value("")

        await lose_next_reply(page, "**/api/v1/runs")
        await box.fill("Two")
        await press(page, "Send", "did not answer")
        await box.fill("Three")
        await press(page, "Send", "An earlier try did arrive")
        assert tries == ["One", "Two"]
        await press(page, "Send")
        await expect(page.locator("#turns .status")).to_have_text(["failed"] * 3)
    assert tries == ["One", "Two", "Three"]


async def test_fork(served, tries):
    await served.run("broken", id="r")
    async with visiting(served, "/runs/r?step=broken") as page:
        await lose_next_reply(page, "**/fork")
        await page.get_by_text("Fork from here").click()
        await press(page, "Fork", "did not answer")
        await press(page, "Fork")
        await expect(page.get_by_text("Forked from")).to_be_visible()
    runs = (await served.get("/runs"))["runs"]
    assert ([each["status"] for each in runs], len(tries)) == (["failed"] * 2, 2)


async def test_resume(served, tries):
    await served.run("broken", id="r")
    async with visiting(served, "/runs/r") as page:
        form = page.locator(".menu[data-key=resume] form")
        # The page is cut off while the run is tried again, and so never sees it running.
        await page.route("**/runs/r", lambda route: route.abort())
        await lose_next_reply(page, "**/resume")
        await page.get_by_text("Resume…").click()
        await press(page, "Resume the run", "did not answer")
        await page.unroute("**/runs/r")
        latest = (await served.get("/runs/r"))["last_event"]
        await expect(form).to_have_attribute("data-last-event", str(latest))

        await press(page, "Resume the run")
        await expect(form).to_be_hidden()
        await served.get("/runs/r", wait=100)
        assert len(tries) == 2

        await page.get_by_text("Resume…").click()
        await press(page, "Resume the run")
        await expect(form).to_be_hidden()
    await served.get("/runs/r", wait=100)
    assert len(tries) == 3
