"""Searching the runs, and counting them."""

from dataclasses import replace

import pytest

import covey
from covey.journal import listing
from covey.journal.listing import Selection
from covey.runtime.runtime import config_of
from tests.support.servers import sql

pytestmark = pytest.mark.both_stores

FILLER = "word " * 60
echo = covey.agent(lambda task: "done", name="echo")


async def found(made, words):
    return [each.run for each in await config_of(made).store.runs(Selection(search=words))]


@pytest.mark.parametrize("key", [None, "a passphrase of some length"])
async def test_a_search_reads_labels_and_the_whole_task_until_a_purge(runtime, journal, key):
    made = runtime(echo, journal_key=key, secrets=["hunter2-hunter2"])
    await made.run("echo", id="label", labels={"team": "red"})
    await made.run("echo", f"{FILLER}Zebra hunter2-hunter2", id="long", labels={"red": "team"})
    await made.run("echo", "Hi", id="input", input={"order": "A-1042"})
    await made.run("echo", "Hi", id="file", files=[covey.File("receipt.txt", b"Paid.")])

    wanted = {"team=red": "label", "word zebra": "long", "hi a-1042": "input", "receipt": "file"}
    assert [await found(made, words) for words in wanted] == [[each] for each in wanted.values()]
    assert await found(made, "hunter2") == []

    await made.purge("long", "input", "file")
    assert sql(journal, "SELECT count(*) FROM search_texts") == [(0,)]


async def test_a_search_finds_only_what_the_hooks_let_through(runtime):
    @covey.before(agent="echo")
    def mask(call):
        return call.replace(
            task=replace(call.task, prompt=call.task.prompt.replace("4111", "CARD"))
        )

    made = runtime(echo, middleware=[mask])
    await made.run("echo", f"{FILLER}4111", id="r")

    assert (await found(made, "4111"), await found(made, "card")) == ([], ["r"])


@pytest.mark.parametrize("search", [None, "echo"])
async def test_a_page_has_a_total_and_is_never_past_the_end(runtime, search, monkeypatch):
    made = runtime(echo)
    for number in range(5):
        await made.run("echo", id=f"r{number}")

    async def page(offset):
        shown = await config_of(made).store.run_page(Selection(search=search), offset, 2)
        return [each.run for each in shown.runs], shown.offset, shown.counted, shown.is_partial

    assert await page(2) == (["r2", "r1"], 2, 5, False)
    assert await page(40) == (["r0"], 4, 5, False)
    monkeypatch.setattr(listing, "MAX_COUNTED", 3)
    assert await page(0) == (["r4", "r3"], 0, *((3, True) if search else (5, False)))
