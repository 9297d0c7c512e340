"""Posts answers and cancellations to a run's inbox, and sees that they are acted on."""

import asyncio
import logging
import math
from dataclasses import replace

from covey.execution.waits import check_answer
from covey.journal.listing import Selection
from covey.journal.store import Busy
from covey.runtime.checks.preflight import check_correction
from covey.runtime.commands import ResumeOptions, outcome_of, resume_command
from covey.runtime.engine import Engine
from covey.runtime.runner import RunCommand, require_deps
from covey.types.errors import ConfigError, Taken
from covey.types.outcome import FINAL, UNFINISHED, Answer, Outcome
from covey.types.values import plain

logger = logging.getLogger("covey")

# How long a cancellation waits for the run's owner to act on it.
CANCEL_TIMEOUT = 30


async def give_answer(
    engine: Engine, id: str, answer: Answer, options: ResumeOptions, *, resume: bool
) -> Outcome:
    store = engine.parts.store
    asked = await store.approval(id, verified=True)
    order = resume_command(engine, asked.run, options)
    # With no `by`: who answered is in the answer, which a workflow's audit block can withhold.
    order = replace(order, answered=id, patience=math.inf)
    try:
        if answer.arguments is not None:
            corrected = check_correction(engine.host, asked, answer.arguments)
            answer = replace(answer, arguments=corrected)
        answer = Answer(**plain(answer))
    except TypeError as error:
        raise ConfigError(f"an answer's data and arguments must be JSON: {error}") from None
    check_answer(asked, answer)

    home = await _home_of(engine, asked.run)
    if home and (order.terms.budget or order.terms.reject_if):  # Those are the whole run's.
        await outcome_of(engine.drive(resume_command(engine, home, options)))
        order = replace(order, terms=replace(order.terms, budget={}, reject_if=None))

    first = await store.post(id, answer)
    if first.expired:
        raise Taken(
            f"approval {id} has expired, which counts as a no. "
            f"Let the run go on with: covey resume {asked.run}"
        )
    if replace(first, by=None, note="") != replace(answer, by=None, note=""):
        raise Taken(f"approval {id} was already {first.verdict}. The first answer stands.")

    resume = resume and await _can_go_on(engine, order)
    while resume:
        driver = engine.drive(order)
        driver.read(await store.mail())
        outcome = await outcome_of(driver)
        # Another caller's driver may have been on its way out when this answer came.
        if driver.order is order or driver.interrupted or not await store.is_open(id):
            if home and outcome.status != "running":
                return await outcome_of(engine.drive(RunCommand(home, only_follow=True)))
            return outcome
    (info,) = await store.runs(Selection(ids=[home or asked.run]))
    return Outcome(info.run, info.status, None, None, info.usage, await store.approvals(info.run))


async def _can_go_on(engine: Engine, order: RunCommand) -> bool:
    """If not, the answer stays in the inbox for a process that has the run's `deps`."""
    if order.deps is not None or engine.cluster or order.id in engine.live:
        return True
    ends = await engine.parts.store.ends(order.id)
    assert order.answered is not None
    if ends is None or not await engine.parts.store.is_open(order.answered):
        return True
    try:
        require_deps(ends[0], None)
    except ConfigError as error:
        logger.warning("the answer is recorded, but %s", error)
        return False
    return True


async def _home_of(engine: Engine, run: str) -> str | None:
    """For a part of a fan-out, the run that people started."""
    ends = await engine.parts.store.ends(run) if engine.cluster else None
    return ends[0].origin.home if ends and ends[0].origin else None


async def cancel_run(engine: Engine, run: str, reason: str) -> Outcome:
    """Cancel a run, and the unfinished runs that it started."""
    store = engine.parts.store
    await store.post_cancel(run, reason)
    while True:
        try:
            driver = engine.drive(RunCommand(run, patience=CANCEL_TIMEOUT, here=True))
            driver.read(await store.mail())
            outcome = await asyncio.shield(driver.task)
        except Busy:
            raise Busy(
                f"the cancellation of {run} is recorded, but its process has not acted on it. "
                "It takes effect when that process goes on, or at the next resume."
            ) from None
        # It may have ended some other way just as the cancellation arrived.
        if outcome.status in FINAL or (outcome.error and outcome.error.kind == "journal"):
            break
    for child in await store.runs(Selection(statuses=UNFINISHED, parent=run)):
        await cancel_run(engine, child.run, reason)
    return outcome
