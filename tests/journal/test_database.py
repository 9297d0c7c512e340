"""How the journal's threads report to the event loop."""

import asyncio
import threading

from covey.journal.database import REPORTS_PER_LOOP_ITERATION
from covey.runtime.runtime import config_of


async def test_writes_of_one_commit_are_reported_in_order_over_several_loop_iterations(runtime):
    database, all_queued = config_of(runtime()).store.database, threading.Event()
    count, seen = 3 * REPORTS_PER_LOOP_ITERATION, []
    # The writes that queue up behind this one share a commit.
    blocker = database.submit(lambda db: all_queued.wait(), "write")
    writes = [database.submit(lambda db: None, "write") for _ in range(count)]
    for write in writes:
        write.add_done_callback(lambda done: seen.append((writes.index(done), writes[-1].done())))
    all_queued.set()

    await asyncio.gather(blocker, *writes)

    assert [position for position, _ in seen] == [*range(count)]
    assert seen[0] == (0, False)  # The last write had not been reported yet.
