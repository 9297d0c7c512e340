"""Journals of format 4 must open, whole, and go on, in every later release."""

import shutil

import pytest

from tests.journal import format_4


@pytest.fixture
def clock():
    return format_4.StoppedClock()


@pytest.fixture
async def opened(tmp_path, clock):
    journal = shutil.copy(format_4.HERE / "format-4.db", tmp_path)
    shutil.copy(format_4.HERE / "format-4.db-key", tmp_path)
    async with format_4.make_runtime(journal=journal, clock=clock) as runtime:
        yield runtime
        for info in await runtime.runs():
            assert (await runtime.verify(info.run)).problem is None


async def test_a_sleeping_run_keeps_its_deadline(opened, clock):
    clock.moment += 2 * 86_400 - 60
    assert await opened.tick() == []
    clock.moment += 60
    assert [(each.run, each.result) for each in await opened.tick()] == [("sleeping", "woke")]


async def test_an_early_signal_arrives_and_its_id_is_still_known(opened):
    await opened.signal("early", "signed", {"by": "again"}, id="d1")
    await opened.signal("early", "signed", {"by": "u8"}, id="d2")

    assert (await opened.signal("early", "go")).result == [{"by": "u7"}, {"by": "u8"}]


async def test_a_waiting_undo_goes_on_where_it_stopped(opened):
    format_4.UNDONE.clear()
    assert (await opened.resume("failed")).undo == "failed:undo"
    (asked,) = (await opened.resume("failed:undo")).approvals
    assert format_4.UNDONE == []

    outcome = await opened.approve(asked.id)

    assert [each["status"] for each in outcome.result] == ["undone"] * 3
    assert format_4.UNDONE == ["receipt-2", "receipt-1"]
