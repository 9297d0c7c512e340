"""The run that a trigger starts, and the state of each trigger for `covey triggers`."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from covey.journal.listing import Selection
from covey.journal.store import Store
from covey.project.settings import Settings
from covey.project.triggers import Trigger
from covey.runtime.commands import Start
from covey.runtime.run_options import RunOptions, start_command
from covey.runtime.services import RuntimeServices
from covey.types.conversation import TRIGGER
from covey.types.errors import ConfigError
from covey.types.events import Tainted
from covey.types.outcome import iso
from covey.types.taint import WEBHOOK, Source, Taint
from covey.types.values import Json, as_text
from covey.workflows.expression import ConditionError, render

LABEL, DELIVERY = "trigger", "delivery"


def due_times(trigger: Trigger, after: float) -> Iterator[float]:
    """A time that daylight saving skips is due just after the gap, and a repeated time once."""
    from cronsim import CronSim

    start = datetime.fromtimestamp(after, ZoneInfo(trigger.timezone or "UTC"))
    moments = (each.timestamp() for each in CronSim(trigger.cron or "", start))
    return (moment for moment in moments if moment > after)


def rendered(template: Json, names: dict[str, Json], trigger: str) -> Json:
    try:
        return render(template, names.__getitem__)
    except ConditionError as error:
        raise ConfigError(f"triggers.{trigger}: {error}") from None


def trigger_command(
    services: RuntimeServices, name: str, id: str, names: dict[str, Json], deps: Any
) -> Start:
    """`names` has a webhook's `body`, or the time at which a schedule was `due`."""
    trigger = services.config.settings.triggers[name]
    options: RunOptions = {
        "id": as_text(rendered(trigger.id, names, name)) if trigger.id else id,
        "input": names.get("body")
        if trigger.input is None
        else rendered(trigger.input, names, name),
        "labels": {LABEL: name} | ({DELIVERY: id} if trigger.id else {}),
        "by": TRIGGER + name,
        "deps": deps,
    }
    agent, prompt = (
        services.registry.entry(trigger.run or ""),
        rendered(trigger.prompt, names, name),
    )
    command = start_command(services, agent, as_text(prompt), options)
    if not trigger.webhook:
        return command
    taint = Taint((Source(WEBHOOK, name, f"{command.id}/"),))
    body = Tainted(at=command.started.at, taint=taint, subject=name, of_task=True)
    return replace(command, inherited=[body])


async def list_triggers(settings: Settings, store: Store) -> list[Json]:
    rows, listed = await store.schedules.rows(), []
    for name, trigger in settings.triggers.items():
        row, next_due = rows.get(name), None
        if trigger.cron:
            last, run = (row.last_due, row.last_run) if row else (None, None)
            next_due = next(due_times(trigger, store.clock.now()), None)
        else:
            latest = (
                await store.runs(Selection(labels={LABEL: name}, limit=1)) if trigger.run else []
            )
            last, run = (latest[0].started_at, latest[0].run) if latest else (None, None)
        listed.append(
            {
                "name": name,
                "cron": trigger.cron,
                "timezone": trigger.cron and (trigger.timezone or "UTC"),
                "webhook": trigger.webhook and trigger.webhook.scheme,
                "run": trigger.run,
                "signal": trigger.signal and trigger.signal.name,
                "last": iso(last),
                "last_run": run,
                "last_skipped": iso(row.skipped_due if row else None),
                "next": iso(next_due),
            }
        )
    return listed
