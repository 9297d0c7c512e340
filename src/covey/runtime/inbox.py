"""Posts answers and cancellations to a run's inbox, and resumes the run to act on them."""

import asyncio
import logging
from dataclasses import replace

from covey.execution.waits import check_answer
from covey.journal.errors import Busy
from covey.journal.listing import Selection
from covey.runtime.checks.preflight import check_correction
from covey.runtime.commands import ActOnAnswer, Cancel, Follow, require_deps
from covey.runtime.manager import RunManager
from covey.runtime.run_options import ResumeOptions, resume_command
from covey.types.errors import ConfigError, Taken
from covey.types.outcome import FINAL, UNFINISHED, Answer, Outcome
from covey.types.values import plain

logger = logging.getLogger("covey")


async def give_answer(
    manager: RunManager, id: str, answer: Answer, options: ResumeOptions, *, resume: bool
) -> Outcome:
    store = manager.services.store
    asked = await store.approval(id, verified=True)
    wanted = resume_command(manager.services, asked.run, options)
    # No `by`: the answer says who gave it, and a workflow's audit block can withhold that.
    command = ActOnAnswer(id=asked.run, terms=wanted.terms, deps=wanted.deps, approval=id)
    try:
        if answer.arguments is not None:
            corrected = check_correction(manager.services, asked, answer.arguments)
            answer = replace(answer, arguments=corrected)
        answer = Answer(**plain(answer))
    except TypeError as error:
        raise ConfigError(f"an answer's data and arguments must be JSON: {error}") from None
    check_answer(asked, answer)

    root = await _root_of(manager, asked.run)
    if root and (command.terms.budget or command.terms.reject_if):  # These apply to the root run.
        await manager.runner_for(resume_command(manager.services, root, options)).outcome()
        command = replace(command, terms=replace(command.terms, budget={}, reject_if=None))

    first = await store.post(id, answer)
    if first.expired:
        raise Taken(
            f"approval {id} has expired, which counts as a no. "
            f"Let the run go on with: covey resume {asked.run}"
        )
    if replace(first, by=None, note="") != replace(answer, by=None, note=""):
        raise Taken(f"approval {id} was already {first.verdict}. The first answer stands.")

    resume = resume and await _can_resume(manager, command)
    while resume:
        runner = manager.runner_for(command)
        runner.read_inbox(await store.pending_items())
        outcome = await runner.outcome()
        # Another caller's runner may have been ending when this answer came. If so, try again.
        if runner.command is command or runner.interrupted or not await store.is_open(id):
            if root and outcome.status != "running":
                return await manager.runner_for(Follow(id=root)).outcome()
            return outcome
    (info,) = await store.runs(Selection(ids=[root or asked.run]))
    return Outcome(info.run, info.status, None, None, info.usage, await store.approvals(info.run))


async def _can_resume(manager: RunManager, command: ActOnAnswer) -> bool:
    """False if the run needs `deps` that this process lacks. The answer then stays in the inbox."""
    if command.deps is not None or manager.services.cluster or command.id in manager.live:
        return True
    ends = await manager.services.store.ends(command.id)
    if ends is None or not await manager.services.store.is_open(command.approval):
        return True
    try:
        require_deps(ends[0], None)
    except ConfigError as error:
        logger.warning("the answer is recorded, but %s", error)
        return False
    return True


async def _root_of(manager: RunManager, run: str) -> str | None:
    """For a child run of a fan-out, the run that the user started."""
    ends = (
        await manager.services.store.ends(run, verified=True) if manager.services.cluster else None
    )
    return ends[0].origin.home if ends and ends[0].origin else None


async def cancel_run(manager: RunManager, run: str, reason: str) -> Outcome:
    """Cancel a run, and the unfinished runs that it started."""
    store = manager.services.store
    await store.post_cancel(run, reason)
    while True:
        try:
            runner = manager.runner_for(Cancel(id=run))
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
        await cancel_run(manager, child.run, reason)
    return outcome
