"""Shared values, as formats 4 and 5 store them, must open and go on in every later release."""

import shutil

import pytest

from tests.journal import format_5


@pytest.fixture(params=["format-4-shared.db", "format-5.db"])
def journal(request, tmp_path):
    shutil.copy(format_5.HERE / f"{request.param}-key", tmp_path)
    return shutil.copy(format_5.HERE / request.param, tmp_path)


@pytest.fixture
async def opened(journal):
    async with format_5.make_runtime(journal=journal) as runtime:
        yield runtime
        for info in await runtime.runs():
            assert (await runtime.verify(info.run)).problem is None


async def test_a_conversation_goes_on_and_outlasts_its_first_turns(opened):
    said = 2 * format_5.TURNS
    assert (await opened.replay((await opened.history("s"))[-2].run)).differences == []
    (asked,) = await opened.approvals("last")

    assert (await opened.approve(asked.id)).result == f"{said + 3} messages"
    assert (await opened.run("clerk", "Thanks.", session="s")).result == f"{said + 5} messages"
    for turn in (await opened.history("s"))[:-1]:
        await opened.purge(turn.run)


async def test_a_workflow_goes_on_with_its_large_result(journal):
    async with format_5.make_runtime(journal=journal, yes=True) as runtime:
        outcome = await runtime.resume("flow")

    items = range(1, format_5.ITEMS + 1)
    assert outcome.result == {f"item-{n}": f"item {n} "[:7] for n in items}


async def test_a_batch_retries_its_failed_row_and_takes_its_answer(opened):
    (asked,) = await opened.approvals("batch")

    assert (await opened.approve(asked.id)).result is True
    outcome = await opened.batch("row", [1, 2], id="batch")
    assert (outcome.result["completed"], outcome.result["waiting"]) == (1, 1)
