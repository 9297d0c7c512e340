"""Erases all that the journal holds about one user."""

import asyncio
from contextlib import suppress

from covey.journal import charges, spend
from covey.journal.connection import Db
from covey.journal.errors import Busy
from covey.journal.inbox import FOR_ERASURE
from covey.journal.listing import Selection
from covey.journal.memories import MemoryRows
from covey.journal.store import Store
from covey.runtime.manager import RunManager
from covey.runtime.purging import erase
from covey.types.errors import ConfigError, NotFound
from covey.types.evaluation import USER_LABEL

POLL_SECONDS = 0.05
STOP_SECONDS = 30


async def forget(manager: RunManager, user: str) -> list[str]:
    """Returns the ids of the erased runs. Running ones are stopped first, and are not undone."""
    if not isinstance(user, str) or not user:
        raise ConfigError("say which user to forget")
    store, loop, erased = manager.services.store, asyncio.get_running_loop(), []
    deadline = loop.time() + STOP_SECONDS
    while runs := await _runs_of(store, user):
        erased += (gone := await erase(manager.services.config, runs))
        for run in (running := set(runs) - set(gone)):
            with suppress(NotFound):
                await store.post_cancel(run, FOR_ERASURE)
        if running and loop.time() > deadline:
            raise Busy(
                f"run {min(running)} has not stopped yet. Forget the user again once it has."
            )
        await asyncio.sleep(POLL_SECONDS if running else 0)

    def erase_the_rest(db: Db) -> None:
        MemoryRows(db, user).erase()
        spend.forget(db, user)
        charges.forget(db, user)

    await manager.services.execution_cache.aclose()
    await store.change(erase_the_rest)
    if not await store.read(lambda db: db.scrub()):
        raise Busy(
            "the user is erased, but the old bytes stay in the journal's log while another "
            "program reads the journal. Close that program, and forget the user again."
        )
    return erased


async def _runs_of(store: Store, user: str) -> list[str]:
    """With the trials of the user's cases, and their evaluations, whose reports quote results."""
    own = [info.run for info in await store.runs(Selection(user=user))]
    trials = await store.runs(Selection(labels={USER_LABEL: user}))
    evaluations = await store.runs(Selection([info.parent for info in trials if info.parent]))
    return [*own, *(info.run for info in (*evaluations, *trials))]
