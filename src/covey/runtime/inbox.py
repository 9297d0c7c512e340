"""Posts answers, signals and cancellations to a run's inbox, and resumes the run to act on them."""

import asyncio
import logging
from dataclasses import replace
from secrets import token_hex

from covey.agents.model import ModelAgent
from covey.execution.tool import Arguments, Tool
from covey.execution.undo import UNDO_SUFFIX
from covey.execution.wait_steps import REFUSED, require_signal_name
from covey.execution.waits import check_answer
from covey.journal.errors import Busy
from covey.journal.listing import Selection
from covey.journal.signals import ended_error
from covey.journal.store import Store
from covey.runtime.commands import ActOnAnswer, Cancel, Follow, require_deps
from covey.runtime.manager import RunManager
from covey.runtime.run_options import ResumeOptions, resume_command
from covey.runtime.services import RuntimeServices
from covey.runtime.undo.plan import UNDO_AGENT
from covey.types import events as ev
from covey.types.errors import ConfigError, Taken, ToolError
from covey.types.outcome import UNFINISHED, Answer, Approval, Outcome
from covey.types.schema import mismatch
from covey.types.values import Json, encode, plain, plain_input

logger = logging.getLogger("covey")

MAX_SIGNAL_ID = 200


async def give_answer(
    manager: RunManager, id: str, answer: Answer, options: ResumeOptions, *, resume: bool
) -> Outcome:
    store = manager.services.store
    asked = await store.verified_approval(id, known=manager.services.execution_cache)
    wanted = resume_command(manager.services, asked.run, options)
    # No `by`: the answer says who gave it, and a workflow's audit block can withhold that.
    command = ActOnAnswer(id=asked.run, terms=wanted.terms, deps=wanted.deps, wait=id)
    try:
        if answer.arguments is not None:
            corrected = _checked_correction(manager.services, asked, answer.arguments)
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

    return await _act_on(manager, command, root, resume=resume)


def _checked_correction(
    services: RuntimeServices, asked: Approval, arguments: Arguments
) -> Arguments:
    """Validate and serialize corrected arguments, while the approver can still fix them."""
    if asked.tool is None:
        raise ConfigError(f"approval {asked.id} is not about a tool, so it has no arguments")
    agent = services.registry.find(asked.agent)
    own = agent.toolset.wanted if isinstance(agent, ModelAgent) else []
    tools = services.registry.tools | {tool.name: tool for tool in own if isinstance(tool, Tool)}
    # The tool of a gate belongs to another framework, even if a covey tool has the same name.
    if asked.kind != "gate" and (tool := tools.get(asked.tool)) and tool.check:
        try:
            tool.check(arguments := tool.serialize(arguments))
        except ToolError as error:
            raise ConfigError(f"{tool.name}: {error} The approval still waits.") from None
    return arguments


async def send_signal(
    manager: RunManager,
    run: str,
    name: str,
    data: object,
    id: str | None,
    by: str | None,
    options: ResumeOptions,
    *,
    resume: bool,
) -> Outcome:
    services, store = manager.services, manager.services.store
    require_signal_name(name)
    signal = Answer(True, by, signal_id(id), signal_data(services, data))
    run = await _root_of(manager, run) or run
    wanted = resume_command(services, run, options)
    if not await store.has_signal(run, name, signal.note):
        started, last = await store.ends(run) or (None, None)
        if started and started.terms.is_batch_or_evaluation:
            raise ConfigError(f"run {run} only starts other runs. Send the signal to one of those.")
        if isinstance(last, ev.RunEnded) and last.outcome.is_final:
            raise ended_error(run, last.outcome.status)
        schema = await store.signal_schema(run, name)
        if schema is not None and (problem := mismatch(signal.data, schema)):
            raise ConfigError(f'the signal "{name}" does not match its schema: {problem}')
    wait = await store.post_signal(run, name, signal)
    row = await store.asked(wait) if wait else None
    waiter = row.run if row else run
    command = ActOnAnswer(id=waiter, terms=wanted.terms, deps=wanted.deps, wait=wait)
    outcome = await _act_on(manager, command, None if waiter == run else run, resume=resume)
    if row and any(each.kind == "signal" and each.name == name for each in outcome.waits):
        for event in await store.events(waiter, row.seq):  # A validator may have refused it.
            if isinstance(event, ev.Noted) and event.name == f"{REFUSED}-{signal.note}":
                raise ConfigError(event.data)
    return outcome


def signal_id(given: str | None) -> str:
    if not (given is None or (isinstance(given, str) and 0 < len(given) <= MAX_SIGNAL_ID)):
        raise ConfigError(f"a signal's id should be text of 1 to {MAX_SIGNAL_ID} characters")
    return given or token_hex(8)


def signal_data(services: RuntimeServices, given: object) -> Json:
    try:
        data = plain_input(given)
    except TypeError as error:
        raise ConfigError(f"a signal's data must be JSON: {error}") from None
    if len(encode(data)) > (limit := services.config.settings.limits.input_bytes):
        raise ConfigError(f"the data is over the limit of {limit:,} bytes (limits.input_bytes)")
    return data


async def _act_on(
    manager: RunManager, command: ActOnAnswer, root: str | None, *, resume: bool
) -> Outcome:
    """Go on with a run that has an inbox item. Returns its outcome, or that of its `root` run."""
    store = manager.services.store
    resume = resume and await _can_resume(manager, command)
    while resume:
        runner = manager.runner_for(command)
        await runner.check_inbox()
        outcome = await runner.outcome()
        # Another caller's runner may have been ending when this answer came. If so, try again.
        if runner.command is command or runner.interrupted or not await _is_open(store, command):
            if root and outcome.status != "running":
                return await manager.runner_for(Follow(id=root)).outcome()
            return outcome
    (info,) = await store.runs(Selection(ids=[root or command.id]))
    approvals, waits = await store.approvals(info.run), await store.open_waits([info.run])
    return Outcome(info.run, info.status, None, None, info.usage, approvals, waits=waits[info.run])


async def _is_open(store: Store, command: ActOnAnswer) -> bool:
    return command.wait is not None and await store.is_open(command.wait)


async def _can_resume(manager: RunManager, command: ActOnAnswer) -> bool:
    """False if the run needs `deps` that this process lacks. The answer then stays in the inbox."""
    if command.deps is not None or manager.services.cluster or command.id in manager.live:
        return True
    ends = await manager.services.store.ends(command.id)
    if ends is None or not await _is_open(manager.services.store, command):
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


def cancellation_by(by: str | None) -> str:
    return "the run was cancelled" + (f" by {by}" if by else "")


async def cancel_run(manager: RunManager, run: str, reason: str) -> Outcome:
    """Cancel a run, and the unfinished runs that it started."""
    store = manager.services.store
    if run.endswith(UNDO_SUFFIX) and await store.runs(Selection([run], agent=UNDO_AGENT)):
        raise ConfigError(
            f"run {run} undoes another run, and cannot be cancelled: the rest could never be "
            "undone. To leave an effect as it is, reject the question about it."
        )
    await store.post_cancel(run, reason)
    while True:
        try:
            runner = manager.runner_for(Cancel(id=run))
            await runner.check_inbox()
            outcome = await asyncio.shield(runner.task)
        except Busy:
            raise Busy(
                f"the cancellation of {run} is recorded, but its process has not acted on it. "
                "It takes effect when that process goes on, or at the next resume."
            ) from None
        # The run may have stopped for another reason just as the cancellation arrived.
        if outcome.is_final or (outcome.error and outcome.error.kind == "journal"):
            break
    for child in await store.runs(Selection(statuses=UNFINISHED, parent=run)):
        await cancel_run(manager, child.run, reason)
    return outcome
