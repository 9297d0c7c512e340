"""Starts the runs of `cron` triggers.

A run's id holds its due time, so a due time starts one run however many processes see it. The
journal's row for a schedule is written after the start, so a crash in between loses nothing.
"""

import logging
from collections import deque
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import Any
from zoneinfo import ZoneInfo

from covey.journal.listing import Selection
from covey.journal.schedules import ScheduleRow
from covey.project.triggers import Trigger
from covey.runtime.manager import RunManager
from covey.runtime.runner import Runner
from covey.runtime.triggers import due_times, trigger_command
from covey.types.errors import ConfigError
from covey.types.outcome import UNFINISHED

logger = logging.getLogger("covey")

# A due time counts as missed once it is this old. `covey tick` from cron comes every minute.
LATE_SECONDS = 120
# A new or changed schedule looks this far back, since `covey tick` starts just after a due time.
NEW_SECONDS = 60
MAX_AT_ONCE = 100
RETRY_SECONDS = 10


class Scheduler:
    def __init__(self, manager: RunManager, deps: Any) -> None:
        self._manager, self._deps, self._store = manager, deps, manager.services.store
        triggers = manager.services.config.settings.triggers
        self._triggers = {name: each for name, each in triggers.items() if each.cron}
        self._retry_at: dict[str, float] = {}

    async def fire_due(self) -> list[Runner]:
        """Returns the runners of the runs that it started, which go on in the background."""
        rows = await self._store.schedules.rows() if self._triggers else {}
        started: list[Runner] = []
        for name, trigger in self._triggers.items():
            now, rule = self._store.clock.now(), f"{trigger.cron} {trigger.timezone or 'UTC'}"
            if name not in rows or rows[name].rule != rule:
                await self._store.schedules.begin(name, rule, now - NEW_SECONDS)
                rows = await self._store.schedules.rows()
            try:
                if now >= self._retry_at.get(name, 0):
                    started += await self._fire(name, trigger, rows[name], now)
            except ConfigError as error:  # The due time stays, until the project is repaired.
                logger.warning("triggers.%s did not start its run: %s", name, error)
                self._retry_at[name] = now + RETRY_SECONDS
        return started

    async def _fire(
        self, name: str, trigger: Trigger, row: ScheduleRow, now: float
    ) -> list[Runner]:
        passed = takewhile(lambda due: due <= now, due_times(trigger, row.handled_until))
        if trigger.missed == "all":
            dues = list(islice(passed, MAX_AT_ONCE))
        else:
            dues = list(deque(passed, maxlen=2))
            row = replace(row, skipped_due=dues.pop(0)) if len(dues) > 1 else row
        started: list[Runner] = []
        for due in dues:
            id = f"{name}@{datetime.fromtimestamp(due, UTC):%Y-%m-%dT%H:%M:%SZ}"
            overlaps = trigger.overlap != "allow" and await self._is_unfinished(row.last_run)
            if overlaps and (trigger.overlap == "wait" or trigger.missed == "all"):
                break
            is_missed = trigger.missed == "skip" and now - due > LATE_SECONDS
            if (overlaps or is_missed) and not await self._store.ends(id):
                why = f"run {row.last_run} is unfinished" if overlaps else "it was missed"
                logger.warning("%s is skipped, since %s", id, why)
                row = replace(row, handled_until=due, skipped_due=due)
            else:
                local = datetime.fromtimestamp(due, ZoneInfo(trigger.timezone or "UTC"))
                names = {"due": local.isoformat()}
                command = trigger_command(self._manager.services, name, id, names, self._deps)
                started += filter(None, [await self._manager.start_if_new(command)])
                row = replace(row, handled_until=due, last_due=due, last_run=id)
            await self._store.schedules.advance(name, row)
        return started

    async def _is_unfinished(self, run: str | None) -> bool:
        return bool(run and await self._store.runs(Selection([run], statuses=UNFINISHED)))
