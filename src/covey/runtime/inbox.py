"""Posts answers and cancellations to a run's inbox, and resumes the run to act on them."""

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
    store = engine.config.store
    asked = await store.approval(id, verified=True)
    command = resume_command(engine, asked.run, options)
    # No `by`: the answer says who gave it, and a workflow's audit block can withhold that.
    command = replace(command, answered=id, lease_timeout=math.inf)
    try:
        if answer.arguments is not None:
            corrected = check_correction(engine.services, asked, answer.arguments)
            answer = replace(answer, arguments=corrected)
        answer = Answer(**plain(answer))
    except TypeError as error:
        raise ConfigError(f"an answer's data and arguments must be JSON: {error}") from None
    check_answer(asked, answer)

    root = await _root_of(engine, asked.run)
    if root and (command.terms.budget or command.terms.reject_if):  # These apply to the root run.
        await outcome_of(engine.runner_for(resume_command(engine, root, options)))
        command = replace(command, terms=replace(command.terms, budget={}, reject_if=None))

    first = await store.post(id, answer)
    if first.expired:
        raise Taken(
            f"approval {id} has expired, which counts as a no. "
            f"Let the run go on with: covey resume {asked.run}"
        )
    if replace(first, by=None, note="") != replace(answer, by=None, note=""):
        raise Taken(f"approval {id} was already {first.verdict}. The first answer stands.")

    resume = resume and await _can_go_on(engine, command)
    while resume:
        runner = engine.runner_for(command)
        runner.read_inbox(await store.pending_items())
        outcome = await outcome_of(runner)
        # Another caller's runner may have been ending when this answer came. If so, try again.
        if runner.command is command or runner.interrupted or not await store.is_open(id):
            if root and outcome.status != "running":
                return await outcome_of(engine.runner_for(RunCommand(root, only_follow=True)))
            return outcome
    (info,) = await store.runs(Selection(ids=[root or asked.run]))
    return Outcome(info.run, info.status, None, None, info.usage, await store.approvals(info.run))


async def _can_go_on(engine: Engine, command: RunCommand) -> bool:
    """False if the run needs `deps` that this process lacks. The answer then stays in the inbox."""
    if command.deps is not None or engine.cluster or command.id in engine.live:
        return True
    ends = await engine.config.store.ends(command.id)
    assert command.answered is not None
    if ends is None or not await engine.config.store.is_open(command.answered):
        return True
    try:
        require_deps(ends[0], None)
    except ConfigError as error:
        logger.warning("the answer is recorded, but %s", error)
        return False
    return True


async def _root_of(engine: Engine, run: str) -> str | None:
    """For a child run of a fan-out, the run that the user started."""
    ends = await engine.config.store.ends(run) if engine.cluster else None
    return ends[0].origin.home if ends and ends[0].origin else None


async def cancel_run(engine: Engine, run: str, reason: str) -> Outcome:
    """Cancel a run, and the unfinished runs that it started."""
    store = engine.config.store
    await store.post_cancel(run, reason)
    while True:
        try:
            runner = engine.runner_for(RunCommand(run, lease_timeout=CANCEL_TIMEOUT, here=True))
            runner.read_inbox(await store.pending_items())
            outcome = await asyncio.shield(runner.task)
        except Busy:
            raise Busy(
                f"the cancellation of {run} is recorded, but its process has not acted on it. "
                "It takes effect when that process goes on, or at the next resume."
            ) from None
        # The run may have stopped for another reason just as the cancellation arrived.
        if outcome.status in FINAL or (outcome.error and outcome.error.kind == "journal"):
            break
    for child in await store.runs(Selection(statuses=UNFINISHED, parent=run)):
        await cancel_run(engine, child.run, reason)
    return outcome
