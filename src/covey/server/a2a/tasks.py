"""A2A's methods, for one agent and one caller. A task is a run."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace

from covey.journal.listing import RunInfo, Selection
from covey.runtime.run_options import RunOptions
from covey.server.a2a import shapes, views
from covey.server.a2a.shapes import RpcError
from covey.server.access import Caller
from covey.server.run_status import ENDED, SETTLED, RunStatus, get_run_status, progress
from covey.server.service import Service
from covey.types.conversation import ANSWER
from covey.types.errors import ConfigError, NotFound, Taken
from covey.types.outcome import Answer, Outcome
from covey.types.values import Json, digest

Stream = AsyncGenerator[Json | None, None]
"""None is a keep-alive."""

MAX_COUNTED = 1000
# A blocking call waits for a suspended run only if the run is due this soon.
DUE_SOON_SECONDS = 300
# The blackboard that records which approval each plain "yes" or "no" answered.
BARE_ANSWERS = "a2a-answers"
BARE_ANSWER_SECONDS = 30 * 24 * 3600
_WORDS = {"yes": True, "no": False}


class Tasks:
    def __init__(
        self,
        service: Service,
        caller: Caller,
        agent: str,
        is_disconnected: Callable[[], Awaitable[bool]],
    ) -> None:
        self._service, self._caller, self._agent = service, caller, agent
        self._is_disconnected = is_disconnected

    async def send(self, params: shapes.SendParams) -> Json:
        if blocking := not params.configuration.return_immediately:
            self._service.require_stream_capacity()
        run_status, preface = await self._handle_message(params)
        if blocking:
            async with contextlib.aclosing(self._follow(run_status, self._ends_call)) as updates:
                async for item in updates:
                    if isinstance(item, RunStatus):
                        run_status = item
                    elif item is None and await self._is_disconnected():
                        break
        return {"task": views.task(run_status, preface)}

    async def send_streaming(self, params: shapes.SendParams) -> Stream:
        self._service.require_stream_capacity()
        run_status, preface = await self._handle_message(params)
        return self._stream(run_status, _needs_caller, preface)

    async def subscribe(self, params: shapes.TaskParams) -> Stream:
        """The stream stays open while the run waits, since any client may answer the approval."""
        self._service.require_stream_capacity()
        run_status = await self._find(params.id)
        _require_unfinished(run_status)
        return self._stream(run_status, lambda each: each.state in ENDED)

    async def get(self, params: shapes.TaskParams) -> Json:
        return views.task(await self._find(params.id))

    async def cancel(self, params: shapes.TaskParams) -> Json:
        if (await self._find(params.id)).outcome.status not in ENDED:
            await self._service.cancel(self._caller, params.id)
        run_status = await self._find(params.id)
        if (status := run_status.outcome.status) != "cancelled":
            raise RpcError(shapes.NOT_CANCELABLE, f"task {params.id} has already ended: {status}")
        return views.task(run_status)

    async def list_tasks(self, params: shapes.ListParams) -> Json:
        statuses = [status for status, state in views.STATES.items() if state == params.status]
        if "running" in statuses:
            statuses.append("waiting")
        since, size = params.status_timestamp_after, params.page_size
        selection = Selection(
            # No run is ever in the other states.
            ids=None if statuses or params.status == "TASK_STATE_UNSPECIFIED" else [],
            statuses=statuses,
            agent=self._agent,
            session=params.context_id or None,
            updated_after=since.timestamp() if since else None,
            limit=MAX_COUNTED,
            by_update=True,
        )
        found = counted = await self._runs_in(params.status, selection)
        if cursor := params.cursor:
            later = replace(selection, cursor=cursor, limit=size + 1)
            found = await self._runs_in(params.status, later)
        tasks = [views.task(await self._find(each.run)) for each in found[:size]]
        for task in () if params.include_artifacts else tasks:
            del task["artifacts"]
        last = found[size - 1] if found[size:] else None
        return {
            "tasks": tasks,
            "nextPageToken": shapes.page_token(last.updated_at, last.run) if last else "",
            "pageSize": size,
            "totalSize": len(counted),
        }

    async def _runs_in(self, state: str, selection: Selection) -> list[RunInfo]:
        """The journal cannot select waiting runs by what they wait for, so that is done here."""
        store, found = self._service.store, list[RunInfo]()
        if "waiting" not in selection.statuses:
            return await store.runs(selection)
        limit, selection = selection.limit or MAX_COUNTED, replace(selection, limit=MAX_COUNTED)
        while len(found) < limit and (runs := await store.runs(selection)):
            waits = await store.open_waits([each.run for each in runs])
            found += (e for e in runs if views.state_of(e.status, waits[e.run]) == state)
            selection = replace(selection, cursor=(runs[-1].updated_at, runs[-1].run))
        return found[:limit]

    def _ends_call(self, run_status: RunStatus) -> bool:
        """A blocking caller has no task id yet, and would time out long before a wait of days."""
        if run_status.state != "waiting" or _needs_caller(run_status):
            return _needs_caller(run_status)
        soon = self._service.store.clock.now() + DUE_SOON_SECONDS
        return not any(each.until and each.until <= soon for each in run_status.outcome.waits)

    async def _follow(
        self, since: RunStatus, is_last: Callable[[RunStatus], bool]
    ) -> AsyncGenerator[str | RunStatus | None, None]:
        if is_last(since):
            return
        async with contextlib.aclosing(progress(self._service, since, ENDED)) as updates:
            async for item in updates:
                yield item
                if isinstance(item, RunStatus) and is_last(item):
                    return

    async def _stream(
        self, since: RunStatus, is_last: Callable[[RunStatus], bool], preface: str = ""
    ) -> Stream:
        yield {"task": views.task(since, preface)}
        count = 0
        async with contextlib.aclosing(self._follow(since, is_last)) as updates:
            async for item in updates:
                if isinstance(item, RunStatus):
                    for update in views.updates(item):
                        yield update
                else:
                    count += 1
                    yield None if item is None else views.working(since, item, count)

    async def _find(self, id: str) -> RunStatus:
        with contextlib.suppress(NotFound):
            if (run_status := await get_run_status(self._service, id)).started.agent == self._agent:
                return run_status
        raise RpcError(shapes.NO_SUCH_TASK, f'"{self._agent}" has no task "{id}"')

    async def _handle_message(self, params: shapes.SendParams) -> tuple[RunStatus, str]:
        """Start or answer a task. Returns its status, and text to show before any questions."""
        message = params.message
        if params.configuration.task_push_notification_config:
            raise RpcError(shapes.NO_PUSH, "nothing is pushed. Use SubscribeToTask or GetTask.")
        if any(part.url is not None for part in message.parts):
            problem = "a url part is not fetched. Send the file's bytes as a raw part."
            raise RpcError(shapes.UNSUPPORTED_CONTENT, problem)
        if not message.task_id:
            return await get_run_status(self._service, await self._send(message)), ""
        run_status = await self._find(message.task_id)
        if message.context_id not in ("", context := views.context_of(run_status)):
            raise ConfigError(f'task {message.task_id} is in the context "{context}"')
        if await self._answer_question(message, run_status.outcome):
            return await self._find(message.task_id), ""
        if verdicts := await self._verdicts(message, run_status):
            await self._answer(message.task_id, verdicts)
            return await self._find(message.task_id), ""
        _require_unfinished(run_status)
        if run_status.outcome.status != "waiting" or not run_status.outcome.approvals:
            problem = f"task {message.task_id} asks nothing. Send a message with no taskId."
            raise RpcError(shapes.UNSUPPORTED, problem)
        return run_status, "That message answered nothing.\n"

    async def _send(self, message: shapes.Message) -> str:
        """Begin a task, or answer the open question of the message's context."""
        run = self._stored_id(message)
        options: RunOptions = {**self._options(message), "session": message.context_id or run}
        try:
            return (await self._service.send(self._caller, self._agent, message.text, options)).run
        except Taken:
            problem = f'the messageId "{message.message_id}" began task {run} with other content'
            raise Taken(f"{problem}. Give each message its own.") from None

    async def _answer_question(self, message: shapes.Message, outcome: Outcome) -> bool:
        """Whether the message is the answer to a question of the task, now or on an earlier try."""
        service, run = self._service, outcome.run
        if not await service.store.has_signal(run, ANSWER, self._stored_id(message)):
            if outcome.status != "waiting" or not outcome.questions or _verdict_parts(message):
                return False
            if await service.runtime.blackboard(BARE_ANSWERS).get(
                self._bare_answer_key(message, run)
            ):
                return False  # The message is a yes or a no that answered an approval.
        try:
            await service.answer_question(self._caller, run, message.text, self._options(message))
        except Taken:  # Another message was quicker. This message must not answer an approval.
            problem = f"the question of task {run} has just been answered. Read it with GetTask."
            raise RpcError(shapes.UNSUPPORTED, problem) from None
        return True

    def _stored_id(self, message: shapes.Message) -> str:
        return f"a2a-{digest([self._caller.name, self._agent, message.message_id], 10)}"

    def _bare_answer_key(self, message: shapes.Message, run: str) -> str:
        return digest([self._caller.name, run, message.message_id], 16)

    def _options(self, message: shapes.Message) -> RunOptions:
        if len(data := message.data) > 1:
            raise ConfigError("a task has one input, so send at most one data part")
        input = data[0] if data else None
        return {"id": self._stored_id(message), "input": input, "files": message.files}

    async def _verdicts(
        self, message: shapes.Message, run_status: RunStatus
    ) -> list[shapes.Verdict]:
        if explicit := _verdict_parts(message):
            return [*map(shapes.Verdict.model_validate, explicit)]
        approved = _WORDS.get(message.text.strip().rstrip(".!").casefold())
        if approved is None or len(message.parts) > 1:
            return []
        self._caller.require("approve")
        # A yes that is sent again, after a lost reply, must not approve the next question.
        board, outcome = self._service.runtime.blackboard(BARE_ANSWERS), run_status.outcome
        key = self._bare_answer_key(message, outcome.run)
        if (id := await board.get(key)) is None:
            if outcome.status != "waiting" or len(outcome.approvals) != 1:
                return []
            await board.write(key, id := outcome.approvals[0].id, ttl=BARE_ANSWER_SECONDS)
        return [shapes.Verdict(approval=id, approved=approved)]

    async def _answer(self, run: str, verdicts: list[shapes.Verdict]) -> None:
        self._caller.require("approve")
        for each in verdicts:
            if (await self._service.store.approval(each.approval)).run != run:
                raise ConfigError(f"approval {each.approval} is not one of task {run}")
            if each.arguments is not None and not each.approved:
                raise ConfigError("arguments correct a call that is approved. Leave them out.")
        for each in verdicts:
            answer = Answer(each.approved, note=each.note, data=each.data, arguments=each.arguments)
            await self._service.answer(self._caller, each.approval, answer)


def _verdict_parts(message: shapes.Message) -> list[Json]:
    return [each for each in message.data if isinstance(each, dict) and "approval" in each]


def _needs_caller(run_status: RunStatus) -> bool:
    """Whether the run has ended, is stuck or asks. Timers and signals wake it without a message."""
    if run_status.state == "waiting":
        return bool(run_status.outcome.approvals or run_status.outcome.questions)
    return run_status.state in SETTLED


def _require_unfinished(run_status: RunStatus) -> None:
    outcome = run_status.outcome
    if outcome.status in ENDED:
        problem = f"task {outcome.run} has ended: {outcome.status}. Read it with GetTask."
        raise RpcError(shapes.UNSUPPORTED, problem)
