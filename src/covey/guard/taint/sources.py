"""Middleware that records which results are untrusted."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from covey.execution.calls import AgentCall, Call, ModelCall, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.protocols import traits_of
from covey.guard.bounds import Bounds
from covey.guard.rules import Rule
from covey.guard.subjects import match_rules
from covey.guard.taint.values import fields_of
from covey.types.addresses import is_web_address
from covey.types.errors import CoveyError
from covey.types.events import Tainted
from covey.types.messages import PROVIDER_SEARCH, Reply
from covey.types.taint import PRIVATE
from covey.types.values import Json, texts_in


class Sources:
    def __init__(self, bounds: Callable[[Call], Bounds]) -> None:
        self._bounds = bounds

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        match call:
            case ModelCall() if any(tool.is_search for tool in call.request.provider_tools):
                return self._model(call, proceed)
            case AgentCall():
                return self._agent(call, proceed)
            case ToolCall() if self._may_be_source(call):
                return self._tool(call, proceed)
        return proceed(call)

    def _may_be_source(self, call: ToolCall) -> bool:
        tool = call.tool
        reads_files = tool.sandboxed or tool.subject == "path"
        return bool(tool.untrusted or reads_files or self._bounds(call).source_rules)

    async def _model(self, call: ModelCall, proceed: Proceed) -> Any:
        reply = await proceed(call)
        native = reply.message.native if isinstance(reply, Reply) else None
        has_searched = isinstance(native, dict) and "provider_tools" in native
        rules = [e for e in self._bounds(call).source_rules if e.covers(PROVIDER_SEARCH)]
        if isinstance(reply, Reply) and _is_untrusted(rules, default=True):
            pages = dict.fromkeys(each.url for each in reply.message.citations)
            for page in pages or [""] * has_searched:
                frame_of(call.ctx).read_source(PROVIDER_SEARCH, page)
        return reply

    def _agent(self, call: AgentCall, proceed: Proceed) -> Awaitable[Any]:
        frame = frame_of(call.ctx)
        if call.task.files and not frame.state.taint.is_private:
            frame.emit(Tainted(taint=PRIVATE))
        about = (rule for rule in self._bounds(call).source_rules if rule.covers("delegate"))
        rules = [rule for rule in about if rule.matches_name(call.name)]
        if not _is_untrusted(rules, default=traits_of(call.target).is_remote):
            return proceed(call)

        async def tainted() -> Any:
            try:
                return await proceed(call)
            finally:
                if not frame.run.ending:
                    frame.read_source(call.name)

        return tainted()

    async def _tool(self, call: ToolCall, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        try:
            result = await proceed(call)
        except Exception as error:  # The error may quote an untrusted server.
            if not (frame.refusal or getattr(error, "kind", "") == "arguments"):
                await self._taint(call, None)
            raise
        await self._taint(call, result)
        return result

    async def _taint(self, call: ToolCall, result: Json) -> None:
        frame, tool, bounds = frame_of(call.ctx), call.tool, self._bounds(call)
        call = call.replace(arguments=frame.state.exact_input)  # As hooks and people left them.
        rules = [rule for rule in bounds.source_rules if rule.covers(call.name)]
        if tool.subject == "path":
            if tool.read_only:
                await bounds.files.taint_read(call, result, bounds)
            return
        if tool.subject == "agent":  # The agent's own step has been tainted.
            return
        with suppress(CoveyError):  # Then every rule on the tool applies.
            rules = [*match_rules(call, rules, bounds.workspace).rules]
        if tool.sandboxed and _is_untrusted(rules, default=True):
            await bounds.files.taint_command_output(call, bounds)
        has_network = tool.sandboxed and bounds.sandbox.settings.network
        if not _is_untrusted(rules, default=bool(tool.untrusted) or has_network):
            return
        declared = () if rules or isinstance(tool.untrusted, bool) else tuple(tool.untrusted)
        # A result that lacks the fields counts whole, so that a misspelt name trusts nothing.
        fields = declared if [*fields_of(result, declared)] else ()
        untrusted = [*fields_of(result, fields)] if fields else result
        if result is None or not declared or any(texts_in(untrusted, keys=True)):
            frame.read_source(call.name, _subject(call), fields)


def _is_untrusted(rules: Sequence[Rule], *, default: bool) -> bool:
    return rules[0].restricts if rules else default


def _subject(call: ToolCall) -> str:
    if call.tool.subject in ("url", "uri"):
        return str(call.arguments.get(call.tool.subject, ""))
    addresses = () if call.name == "web_search" else texts_in(call.arguments)
    return next(filter(is_web_address, addresses), "")
