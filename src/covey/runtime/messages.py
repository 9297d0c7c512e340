"""A user's messages to a run that is under way: answers to its questions, and steering."""

import asyncio
from dataclasses import dataclass
from functools import partial

from covey.journal import signals
from covey.journal.listing import Selection
from covey.runtime.commands import ActOnAnswer, Follow, Start, require_deps
from covey.runtime.inbox import signal_data, signal_id
from covey.runtime.manager import RunManager
from covey.runtime.runner import Runner
from covey.types.conversation import STEER
from covey.types.errors import ConfigError, Taken
from covey.types.outcome import Answer
from covey.types.values import encode

POLL_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Answered:
    """A message that has answered a question, and so starts no run."""

    run: str
    after: int
    """The run's events with a `seq` above this respond to the message."""
    command: ActOnAnswer
    """For the run that asked, which on a cluster may be a part of `run`."""


async def answer_in_session(manager: RunManager, message: Start) -> Answered | None:
    """None if the message begins a turn, since no run of its conversation asks anything."""
    started, store = message.started, manager.services.store
    if started.session is None or not started.task:
        return None
    find = partial(signals.run_to_answer, session=started.session, user=started.user, id=message.id)
    while run := await store.read(find):
        if answered := await answer(manager, run, message):  # Another message may be quicker.
            return answered
    return None


async def answer(
    manager: RunManager, run: str, message: Start, question: str | None = None
) -> Answered | None:
    """Give a message to the run's oldest open question. The same message again changes nothing."""
    store, given = manager.services.store, message.started
    started, last = await store.ends(run) or (None, None)
    if started and not manager.services.cluster:
        require_deps(started, message.deps)
    reply = Answer(True, by=given.by, note=message.id, data=given.task)
    if (wait := await store.post_answer(run, reply, question)) is None:
        return None
    row = await store.asked(wait)
    if row.answer and encode(row.answer.data) != encode(reply.data):
        raise Taken(f'the id "{message.id}" was already used for another answer to run {run}')
    after = row.seq if row.run == run else last.seq if last else 0
    command = ActOnAnswer(id=row.run, terms=message.terms, deps=message.deps, wait=wait)
    return Answered(run, after, command)


async def runner_after(manager: RunManager, answered: Answered) -> Runner:
    """The runner that goes on with the run."""
    while (runner := manager.runner_for(answered.command)).is_ending:
        await asyncio.wait([runner.task])
    if answered.command.id == answered.run:
        return runner
    await runner.outcome()
    return manager.runner_for(Follow(id=answered.run))


async def steer(manager: RunManager, run: str, text: str, id: str | None, by: str | None) -> None:
    """Returns once the run's next model call is sure to have the message."""
    store = manager.services.store
    if not isinstance(text, str) or not text.strip():
        raise ConfigError("a steering message should be text, and not empty")
    message = Answer(True, by=by, note=signal_id(id), data=signal_data(manager.services, text))
    started, _ = await store.ends(run) or (None, None)
    if started and (started.terms.is_batch_or_evaluation or started.origin):
        raise ConfigError(f"run {run} is a batch or a part of another run, and cannot be steered")
    try:
        await store.post_signal(run, STEER, message)
    except Taken:
        raise Taken(f"run {run} has ended. Send the message as a new turn.") from None
    while await store.read(partial(signals.is_unread, run=run, id=message.note)):
        if [info.status for info in await store.runs(Selection([run]))] != ["running"]:
            return  # Its next execution reads the inbox first.
        if runner := manager.live.get(run):
            await runner.check_inbox()
        await asyncio.sleep(POLL_SECONDS)
