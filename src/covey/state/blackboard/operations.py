"""Carries out the requests of `api.py`, with one method for each."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import Field

from covey.execution.context import frame_of
from covey.execution.threads import resolved
from covey.guard.bounds import bounds_of
from covey.journal import board_audit
from covey.journal.boards import OF_A_RUN, BoardRows, Change, Entry
from covey.journal.connection import Db
from covey.journal.copies import Copies
from covey.state.blackboard.api import BAD_THROTTLE, Controls
from covey.state.blackboard.commit import Commit, CommitRequest, Key, Version, WriteBlocked
from covey.state.blackboard.settings import (
    OWN,
    Access,
    BoardSettings,
    Resolution,
    Throttle,
    board_name,
)
from covey.state.operation import Operation, given
from covey.state.session import StateSession
from covey.types.errors import ConfigError, Conflict, StepError
from covey.types.events import Event, Noted
from covey.types.limits import Lifetime, Seconds
from covey.types.schema import Options
from covey.types.values import Json, plain

T = TypeVar("T")

CHANGED = "blackboard"
"""The name of the note that records a step's changes to its run's board, for a fork to replay."""
# Polling intervals for changes by other processes. A change by this process is seen at once.
FIRST_POLL, LAST_POLL = 0.01, 0.2


class BoardRequest(Options):
    """The arguments of all operations but those that take a whole proposal."""

    key: Key = ""
    prefix: Annotated[str, Field(strict=True)] = ""
    value: Json = None
    default: Json = None
    name: str = ""
    ttl: Lifetime | None = None
    if_version: Version | None = None
    after: Version = 0
    timeout: Seconds | None = None
    paused: bool | None = None
    throttle: Throttle | None = None

    @property
    def versions(self) -> dict[str, int]:
        return {} if self.if_version is None else {self.key: self.if_version}


def changes_in(events: Iterable[Event]) -> list[Change]:
    """What these events did to their run's own board."""
    notes = (event for event in events if isinstance(event, Noted) and event.name == CHANGED)
    return [Change.from_json(note.data) for note in notes]


class Blackboards:
    """The blackboards of one runtime, on one event loop."""

    def __init__(self, settings: Mapping[str, BoardSettings]) -> None:
        self.settings = settings
        self._waiters: dict[str, set[asyncio.Event]] = {}

    async def perform(self, operation: Operation, session: StateSession) -> Json:
        arguments = dict(operation.arguments)
        board = await self._open(arguments.pop("board", None), session, operation.by)
        if not board.name.startswith(OF_A_RUN):
            name = await session.stored_as(board.name, Copies.board, writes=not operation.read_only)
            board = replace(board, name=name)
        match verb := operation.name.removeprefix("blackboard_"):
            case "propose" | "validate" | "commit":
                return await getattr(board, verb)(CommitRequest.of(arguments, operation.name))
            case "update":
                assert operation.change is not None
                request = BoardRequest.of(arguments, operation.name)
                return await board.update(request, operation.change)
            case _:
                return await getattr(board, verb)(BoardRequest.of(arguments, operation.name))

    async def _open(self, name: str | None, session: StateSession, by: str | None) -> "Board":
        ctx = session.ctx
        if ctx and name in (None, OWN):
            name = OF_A_RUN + frame_of(ctx).run.root_run
        elif ctx is None and str(name).startswith(OF_A_RUN):
            await session.store.require(str(name).removeprefix(OF_A_RUN))
        elif name in (None, OWN):
            raise ConfigError(f"outside a run, its blackboard is called {OF_A_RUN}ID")
        else:
            try:
                board_name(str(name))
            except ValueError as error:
                raise ConfigError(f"{name!r}: {error}") from None
        name = str(name)
        settings = self.settings.get(OWN if name.startswith(OF_A_RUN) else name) or BoardSettings()
        access = Access(by)
        if ctx:
            chain, delegated = await bounds_of(ctx).guardian.delegation(ctx.agent), None
            if chain:
                delegated = () if chain.expired else chain.namespaces
            access = settings.access_of(ctx.agent, delegated)
        return Board(name, settings, access, session, self._waiters)


@dataclass(frozen=True, slots=True)
class Board:
    """One board, as one operation may use it."""

    name: str
    settings: BoardSettings
    access: Access
    session: StateSession
    waiters: dict[str, set[asyncio.Event]]
    """By board name: one event for each operation that waits for the board to change."""

    async def read(self, request: BoardRequest) -> Entry | None:
        self.access.require("read", request.key)
        return await self._read(lambda rows: rows.get(request.key))

    async def list(self, request: BoardRequest) -> list[Entry]:
        def entries(rows: BoardRows) -> list[Entry]:
            keys = filter(self.access.may_read, rows.keys(request.prefix))
            return [*filter(None, map(rows.get, keys))]

        return await self._read(entries)

    async def wait(self, request: BoardRequest) -> Entry:
        async def newer() -> Entry | None:
            entry = await self.read(request)
            return entry if entry and entry.version > request.after else None

        seconds = request.timeout or self.session.call_timeout
        if entry := await self._poll(newer, seconds):
            return entry
        message = f'nobody wrote "{request.key}" to the blackboard within {seconds:g} s'
        raise StepError(message, kind="call_timeout")

    async def write(self, request: BoardRequest) -> int:
        keys = {"values": {request.key: request.value}, "versions": request.versions}
        proposal = CommitRequest.of(keys | {"ttl": request.ttl}, "blackboard_write")
        return (await self._apply(self._new_commit(proposal, "first_commit"))).written[0].version

    async def delete(self, request: BoardRequest) -> bool:
        proposal = CommitRequest(delete=[request.key], versions=request.versions)
        return bool((await self._apply(self._new_commit(proposal, "first_commit"))).removed)

    async def clear(self, request: BoardRequest) -> int:
        self.access.require("write", request.prefix)
        commit = replace(self._new_commit(CommitRequest()), clear=request.prefix)
        return len((await self._apply(commit)).removed)

    async def update(self, request: BoardRequest, change: Callable[[Json], Any]) -> Json:
        self.access.require("write", request.key)
        window = 0.001
        while True:
            old = await self.read(request)
            new = await resolved(change(old.value if old else plain(request.default)))
            try:
                values = {request.key: plain(new)}
            except TypeError as error:
                raise ConfigError(f"blackboard_update: the value must be JSON: {error}") from None
            keys = {"values": values, "versions": {request.key: old.version if old else 0}}
            proposal = CommitRequest.of(keys | {"ttl": request.ttl}, "blackboard_update")
            commit = replace(self._new_commit(proposal, "first_commit"), keeps_expiry=True)
            with contextlib.suppress(Conflict):
                return (await self._apply(commit)).written[0].value
            await asyncio.sleep(random.uniform(0, window := min(2 * window, LAST_POLL)))

    async def propose(self, request: CommitRequest) -> Json:
        self._new_commit(request)  # Only for its check of the agent's access.

        def versions(rows: BoardRows) -> dict[str, int]:
            return {key: old.version if (old := rows.get(key)) else 0 for key in request.changed}

        return request.model_dump() | {"versions": await self._read(versions) | request.versions}

    async def validate(self, request: CommitRequest) -> bool:
        with contextlib.suppress(Conflict):
            await self._read(self._new_commit(request).check_versions)
            return True
        return False

    async def commit(self, request: CommitRequest) -> dict[str, int]:
        change = await self._apply(self._new_commit(request))
        return {each.key: each.version for each in change.written}

    async def control(self, request: BoardRequest) -> None:
        self.access.require("write", "")
        if request.paused is None and request.throttle is None:
            raise ConfigError(BAD_THROTTLE)

        def work(db: Db) -> None:
            BoardRows(db, self.name).control(request.given())
            self._audit(db, request.given())

        await self.session.change(work)
        self._wake_waiters()

    async def controls(self, request: BoardRequest) -> Controls:
        head = await self._read(BoardRows.head)
        throttle = self.settings.throttle if head.throttle is None else head.throttle
        return Controls(head.paused, throttle)

    def _new_commit(self, request: CommitRequest, resolution: Resolution | None = None) -> Commit:
        """Build a commit. Raises `Refusal` if the agent lacks access to its keys."""
        self.access.require("write", *request.changed)
        self.access.require("read", *request.versions)
        by, settings = self.access.agent, self.settings
        priority = settings.priority_of(by) if request.priority is None else request.priority
        return Commit(request, by, priority, resolution or settings.conflicts, settings.throttle)

    async def _apply(self, commit: Commit) -> Change:
        seconds, taint = self.session.call_timeout, self.session.taint
        deadline = time.monotonic() + seconds

        def work(db: Db) -> Change:
            change = commit.apply(BoardRows(db, self.name), taint)
            written = {each.key: each.version for each in change.written}
            self._audit(db, given(written=written or None, deleted=change.removed or None))
            return change

        async def attempt() -> Json:
            while True:
                try:
                    return await self.session.change(work)
                except WriteBlocked as delay:
                    if delay.seconds is None or (left := deadline - time.monotonic()) <= 0:
                        return None
                    await asyncio.sleep(min(delay.seconds, left, 1))  # The throttle may be lifted.

        if (made := await self._poll(attempt, seconds)) is None:
            raise StepError(
                f"the blackboard was paused or throttled for all of {seconds:g} s (limits."
                f"call_timeout), so nothing was changed. See: covey blackboard status {self.name}",
                kind="paused",
            )
        if self.session.ctx and self.name.startswith(OF_A_RUN):
            frame_of(self.session.ctx).note(CHANGED, made)
        self._wake_waiters()
        return Change.from_json(made)

    def _audit(self, db: Db, change: Json) -> None:
        if change and self.session.ctx is None and (by := self.access.agent):
            board_audit.add(db, self.name, by, change)

    async def _poll(self, attempt: Callable[[], Awaitable[T | None]], seconds: float) -> T | None:
        """The first result that is not None, trying again whenever the board may have changed."""
        waiter, pause, deadline = asyncio.Event(), FIRST_POLL, time.monotonic() + seconds
        self.waiters.setdefault(self.name, set()).add(waiter)
        try:
            result = await attempt()
            while result is None and (left := deadline - time.monotonic()) > 0:
                with self.session.idling():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(waiter.wait(), min(pause, left))
                    waiter.clear()
                    result = await attempt()
                pause = min(2 * pause, LAST_POLL)
            return result
        finally:
            self.waiters[self.name].remove(waiter)
            if not self.waiters[self.name]:
                del self.waiters[self.name]

    def _wake_waiters(self) -> None:
        for waiter in self.waiters.get(self.name, ()):
            waiter.set()

    async def _read(self, work: Callable[[BoardRows], T]) -> T:
        return await self.session.read_values(partial(BoardRows, name=self.name), work)
