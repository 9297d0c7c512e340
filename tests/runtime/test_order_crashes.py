"""SIGKILL at the order example's writes. COVEY_CRASH_POINTS=all tries each, and -s counts them."""

import asyncio
import os
import random
from collections import Counter

import pytest

from covey.project.examples import copy_example
from covey.runtime.runtime import config_of
from tests.runtime import crash_order
from tests.runtime.crash_team import lines
from tests.runtime.test_crashes import live, processes
from tests.runtime.test_notifier import receiver
from tests.support.order import UNDONE, ledger

__all__ = ["receiver"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SAMPLE = 16


@pytest.fixture
def survive(tmp_path, receiver, monkeypatch):
    """Dies at a point, finishes, and checks that nothing is lost or repeated. Returns counts."""
    copy_example("order", tmp_path / "order")
    (tmp_path / "receiver").write_text(f"http://{receiver.host}/")
    monkeypatch.delenv("COOLING_OFF", raising=False)
    processes.set_forkserver_preload(["covey.server.app", "covey.testing", "aiohttp", "httpx2"])

    async def survive(folder, point):
        receiver.requests.clear()
        died = await asyncio.to_thread(live, folder, *point, crash_order.live_until)
        monkeypatch.chdir(folder)
        await crash_order.tick(folder)
        await crash_order.finish(folder)
        await crash_order.tick(folder, skip="1h")  # The dead process may have claimed a message.

        async with crash_order.make_runtime(folder) as runtime:
            runs = {info.run: info.status for info in await runtime.runs()}
            assert runs == {"order-7": "failed", "order-7:undo": "completed"}, point
            assert "no pianos" in (await runtime.resume("order-7")).error.message, point
            effects = (await runtime.resume("order-7:undo")).result
            assert [(await runtime.verify(run)).problem for run in runs] == [None, None], point
            assert not await config_of(runtime).store.notifications.counts(), point
        assert ledger(folder) == UNDONE, point
        undone = [each["name"] for each in effects if each["status"] == "undone"]
        assert undone == ["reserve", "book"], point
        # A kill between sending and recording that repeats a message, with the same id.
        first, *repeats = receiver.messages
        assert (first["type"], first["run"]) == ("failed", "order-7"), point
        assert repeats in ([], [first] * died), point
        questions = lines(folder / "questions")
        assert len(questions) <= died, point
        return Counter(kills=died, questions=len(questions), repeated_messages=len(repeats))

    return survive


async def test_a_kill_at_any_journal_write_of_an_order_changes_nothing(tmp_path, survive):
    await survive(tmp_path / "whole", ("never", 0))
    commits = map(int, lines(tmp_path / "whole/commits"))
    points = [(moment, n) for n in commits for moment in ("before commit", "after commit")]
    if os.environ.get("COVEY_CRASH_POINTS") != "all":
        points = random.Random(1).sample(points, SAMPLE)

    counts = Counter()
    for number, point in enumerate(points):
        counts += await survive(tmp_path / str(number), point)

    print(f"{len(points)} points: {dict(counts)}")
    # Commits are grouped by timing, so a few of the last points may not come up in another life.
    assert counts["kills"] > len(points) * 0.8
