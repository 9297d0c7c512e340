"""Searching, filtering and paging, while the lists change."""

import pytest
from playwright.async_api import expect

import covey
from tests.server.browser import visiting

pytestmark = pytest.mark.framework


async def test_a_search_finds_labels_long_prompts_and_inputs_and_back_restores_filters(serve):
    served = await serve()
    await served.run("echo", "Labelled", labels={"team": "red"})
    await served.run("echo", "Long " + "word " * 60 + "zebra")
    await served.run("echo", "Structured", input={"order": "A-1042"})
    await served.run("clerk", "Waiting")
    async with visiting(served, "/") as page:
        rows, search = page.locator("tbody tr"), page.get_by_label("Search")
        for words, found in (("team=red", "Labelled"), ("ZEBRA", "Long"), ("a-1042", "Structured")):
            await search.fill(words)
            await search.press("Enter")
            await expect(rows).to_contain_text([found])
            await expect(rows).to_have_count(1)

        await page.goto(served.url)
        for status, count in (("waiting", 1), ("completed", 3)):
            await page.get_by_label("Status").select_option(status)
            await page.get_by_role("button", name="Filter").click()
            await expect(rows).to_have_count(count)
        await page.go_back()
        await expect(rows).to_have_count(1)
        await page.wait_for_load_state()
        await expect(page.get_by_label("Status")).to_have_value("waiting")


async def test_the_list_has_a_total_and_a_previous_page_and_outlasts_a_purge(serve, monkeypatch):
    monkeypatch.setattr("covey.server.pages.runs.RUNS", 2)
    served = await serve()
    for number in range(5):
        await served.run("echo", id=f"r{number}")
    async with visiting(served, "/") as page:
        rows, pager = page.locator("tbody tr"), page.get_by_label("Pages")
        await pager.locator("[rel=next]").click()
        await expect(rows).to_contain_text(["r2", "r1"])
        await served.runtime.purge("r3", "r2", "r1")
        await expect(rows).to_contain_text(["r4", "r0"])
        await expect(pager).to_have_text("1 to 2 of 2")

        await served.run("echo", id="r5")
        await expect(pager).to_contain_text("3 to 3 of 3")
        await pager.get_by_role("link", name="Previous").click()
        await expect(rows).to_contain_text(["r5", "r4"])


async def test_the_inbox_shows_the_rest_after_its_last_page_is_answered(serve, monkeypatch):
    monkeypatch.setattr("covey.server.pages.runs.MAX_OPEN", 2)
    served = await serve()
    for _ in range(3):
        await served.run("clerk")
    async with visiting(served, "/approvals?offset=2") as page:
        await page.get_by_role("button", name="Approve").press("Enter")
        await expect(page.get_by_text("Approved by owner")).to_be_visible()
        await expect(page.get_by_role("button", name="Approve")).to_have_count(2)


async def test_a_blackboard_stays_in_view_and_lists_who_changed_it(serve):
    served = await serve()
    await served.call("PUT", "/blackboards/prices/entry", {"value": 1}, key="gold")
    async with visiting(served, "/project/blackboards") as page:
        await served.call("PUT", "/blackboards/alerts/entry", {"value": 1}, key="fire")
        await expect(page.get_by_role("link", name="alerts")).to_be_visible()
        await page.get_by_role("button", name="Pause the board").press("Enter")
        await expect(page.get_by_role("button", name="Resume the board")).to_be_visible()
        assert (await served.get("/blackboards/prices/controls"))["paused"]

        await page.get_by_role("link", name="Who changed this board").click()
        changes = ["owner paused the board", "owner wrote gold, version 1"]
        await expect(page.locator(".rows > *")).to_contain_text(changes)


async def test_a_failed_evaluation_says_why(serve):
    served = await serve()

    def scorer(transcript):
        raise OSError("the judge is down")

    with pytest.raises(covey.StepError):
        await served.runtime.evaluate("echo", [{"id": "a", "prompt": "A"}], scorers=[scorer])
    async with visiting(served, "/project/evaluations") as page:
        await expect(page.get_by_role("article")).to_contain_text("the judge is down")
