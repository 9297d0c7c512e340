"""The MCP server, for any transport. Check the SDK's version before importing this module."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from pydantic import Field, ValidationError

from covey import __version__
from covey.runtime.run_options import RunOptions
from covey.server.access import Caller
from covey.server.mcp import tools as mcp_tools
from covey.server.run_status import ENDED, SETTLED, RunStatus, State, get_run_status, progress
from covey.server.service import Sent, Service
from covey.server.views import own_agents
from covey.types.conversation import ANSWER
from covey.types.errors import ConfigError, CoveyError, Taken, unknown
from covey.types.schema import Options, explain
from covey.types.values import InexactJson, Json, decode_exact

T = TypeVar("T", bound=Options)
Call = ServerRequestContext[Any]
_ENDED_OR_STUCK: tuple[State, ...] = (*ENDED, "stuck")
_PROBLEM = "covey/problem"


def exact_request(text: str) -> str:
    """Rewrite a request so that the SDK's parser rounds no number.

    If the JSON cannot be read exactly, the reason goes into `_meta`, and the tool call is refused.
    """
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        try:
            return json.dumps(decode_exact(text))
        except InexactJson as error:
            request = json.loads(text)
            params = request["params"]
            params["_meta"] = (params.get("_meta") or {}) | {_PROBLEM: str(error)}
            return json.dumps(request)
    return text  # The request is malformed, which the SDK reports.


class _Start(Options):
    prompt: str = ""
    input: Any = None
    session: str | None = None


class _GetRun(Options):
    run: str
    wait: float = Field(default=0, ge=0, le=mcp_tools.MAX_WAIT)


class _Answer(Options):
    run: str
    question: str
    text: str


class Tools:
    """Serves agents as tools. `client_cancelled` says whether the client itself cancelled a call.

    The SDK also cancels calls at shutdown, and the runs of those calls must stay resumable.
    """

    def __init__(
        self, service: Service, caller: Caller, client_cancelled: Callable[[Call], bool]
    ) -> None:
        self._service, self._caller, self._client_cancelled = service, caller, client_cancelled
        self._mask = service.services.secrets.mask

    def server(self) -> Server[Any]:
        return Server(
            "covey", version=__version__, on_list_tools=self._list, on_call_tool=self._call
        )

    async def _list(self, call: Call, params: object) -> types.ListToolsResult:
        tools = [*map(mcp_tools.tool_of, await own_agents(self._service))]
        tools += [mcp_tools.ANSWER_TOOL, mcp_tools.GET_RUN_TOOL]
        return types.ListToolsResult(tools=[*map(types.Tool.model_validate, self._mask(tools))])

    async def _call(self, call: Call, params: types.CallToolRequestParams) -> types.CallToolResult:
        names = (each["name"] for each in await own_agents(self._service))
        agents = {mcp_tools.tool_name(name): name for name in names}
        try:
            if problem := (params.meta or {}).get(_PROBLEM):
                raise ConfigError(f"the request cannot be used: {problem}")
            if params.name == mcp_tools.GET_RUN:
                run = await self._get_run(call, _validate(_GetRun, params.arguments))
            elif params.name == mcp_tools.ANSWER:
                run = await self._answer(call, _validate(_Answer, params.arguments))
            elif params.name in agents:
                run = await self._run(
                    call, agents[params.name], _validate(_Start, params.arguments)
                )
            else:
                problem = unknown(
                    "tool", params.name, [*agents, mcp_tools.ANSWER, mcp_tools.GET_RUN]
                )
                raise MCPError(types.INVALID_PARAMS, self._mask(problem))
            result = mcp_tools.result_of(await get_run_status(self._service, run))
        except CoveyError as error:
            result = mcp_tools.refusal(error.kind, str(error))
        return types.CallToolResult.model_validate(self._mask(result))

    async def _run(self, call: Call, agent: str, given: _Start) -> str:
        service = self._service
        service.require_stream_capacity()
        options: RunOptions = {"input": given.input, "session": given.session or None}
        with anyio.CancelScope(shield=True):  # Or a run could start without returning its id.
            sent = await service.send(self._caller, agent, given.prompt, options)
        return await self._follow(call, sent)

    async def _answer(self, call: Call, given: _Answer) -> str:
        """The message's id is the question's, so a repeated call cannot answer the next one."""
        service, run, id = self._service, given.run, f"answer-{given.question}"
        service.require_stream_capacity()
        outcome = (await get_run_status(service, run)).outcome
        oldest = next((each.id for each in outcome.waits if each.question), None)
        is_open = outcome.status == "waiting" and oldest == given.question
        if not (is_open or await service.store.has_signal(run, ANSWER, id)):
            problem = f'run {run} is not asking "{given.question}"'
            raise Taken(f"{problem}. Call {mcp_tools.GET_RUN} to see where it stands.")
        with anyio.CancelScope(shield=True):
            sent = await service.answer_question(
                self._caller, run, given.text, {"id": id}, given.question
            )
        return await self._follow(call, sent)

    async def _follow(self, call: Call, sent: Sent) -> str:
        service, run = self._service, sent.run
        try:
            await self._report_progress(call, run, SETTLED, sent.after)
        except asyncio.CancelledError:
            if self._client_cancelled(call):
                with anyio.CancelScope(shield=True), contextlib.suppress(CoveyError):
                    await service.cancel(self._caller, run)
            raise
        return run

    async def _get_run(self, call: Call, given: _GetRun) -> str:
        if given.wait:
            self._service.require_stream_capacity()
            with anyio.move_on_after(given.wait):
                await self._report_progress(call, given.run, _ENDED_OR_STUCK, None)
        return given.run

    async def _report_progress(
        self, call: Call, run: str, until: tuple[State, ...], after: int | None
    ) -> None:
        """This also ends at a question, which only the caller may be able to answer."""
        since, count = await get_run_status(self._service, run), 0
        if _asks(since):
            return
        async with contextlib.aclosing(progress(self._service, since, until, after)) as updates:
            async for item in updates:
                # Report on keep-alives too, since many clients time out a silent call.
                if item is None or isinstance(item, str):
                    count += 1
                    await call.session.report_progress(count, None, f"run {run}: {item or '...'}")
                elif _asks(item):
                    return


def _asks(run_status: RunStatus) -> bool:
    return run_status.state == "waiting" and bool(run_status.outcome.questions)


def _validate(shape: type[T], arguments: Json) -> T:
    try:
        return shape.model_validate(arguments or {})
    except ValidationError as error:
        raise ConfigError(explain(error)) from None
