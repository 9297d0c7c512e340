"""A model that gives scripted replies."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from covey.execution.protocols import Listener
from covey.execution.threads import resolved
from covey.execution.tool import wire_name
from covey.types.messages import Message, Reply, Request, ToolUse
from covey.types.usage import Price, Usage
from covey.types.values import as_text, clip, plain

Script = Iterable[Any] | ToolUse | Reply | BaseException | Callable[[Request], Any]


def call(tool: str, /, **arguments: object) -> ToolUse:
    """A reply, or a part of one, that calls a tool."""
    return ToolUse("", wire_name(tool), plain(arguments))


class ScriptedModel:
    """A fake model for tests. Pass it wherever a model's name goes.

    `script` is a list of replies, a function that makes one from each request, or either of those
    by agent name. A reply is one of:

    - text, or a dict or a Pydantic object, which is sent as JSON
    - `call(...)`, or a list of calls and text
    - an exception to raise, such as `covey.ModelError`
    - a `covey.Reply`, for full control
    - a function of the request, sync or async, that returns one of these

    A request that has no reply, or fails an assertion in one, fails its step and `assert_done`.
    """

    cache_minimum = None

    def __init__(
        self,
        script: Script | Mapping[str, Script] = (),
        *,
        name: str = "scripted/model",
        context: int | None = None,
        max_output: int | None = None,
        input_usd: float | None = None,
        output_usd: float | None = None,
    ) -> None:
        self.name = name
        self.context = context
        self.max_output = max_output
        self.price = None
        if input_usd is not None or output_usd is not None:
            self.price = Price(Decimal(str(input_usd or 0)), Decimal(str(output_usd or 0)))
        self.requests: list[Request] = []
        self._unexpected: list[str] = []
        scripts = script.items() if isinstance(script, Mapping) else [(None, script)]
        self._scripts = {agent: _queued(each) for agent, each in scripts}

    def assert_done(self) -> None:
        """Fail if a request came that had no reply, or if a reply was never asked for."""
        __tracebackhide__ = True
        unused = [
            f"a reply was never asked for{f' by {agent}' if agent else ''}: {clip(repr(each), 200)}"
            for agent, script in self._scripts.items()
            if isinstance(script, deque)
            for each in script
        ]
        if self._unexpected or unused:
            raise AssertionError("\n".join(self._unexpected + unused))

    async def reply(self, request: Request, listener: Listener) -> Reply:
        self.requests.append(request)
        try:
            item = self._next(request)
            while callable(item) and not isinstance(item, type):
                item = await resolved(item(request))
        except AssertionError as error:  # A parent may catch this failure, so remember it.
            self._unexpected.append(str(error) or f'a request of "{request.agent}" was refused')
            raise
        if isinstance(item, BaseException | type):
            raise item
        reply = item if isinstance(item, Reply) else _reply(item, request, self.max_output)
        listener.on_progress()
        if reply.message.thinking:
            listener.thinking(reply.message.thinking)
        if reply.message.text:
            listener.text(reply.message.text)
        return reply

    def _next(self, request: Request) -> Any:
        script = self._scripts.get(request.agent, self._scripts.get(None))
        if script:
            return script.popleft() if isinstance(script, deque) else script
        last = clip(request.messages[-1].text, 200)
        raise AssertionError(f'no reply is scripted for this request of "{request.agent}": {last}')


def _queued(script: Any) -> deque[Any] | Callable[[Request], Any]:
    if callable(script):
        function: Callable[[Request], Any] = script
        return function
    # Strings, mappings and Pydantic objects are iterable, but each is a single reply.
    single = isinstance(script, str | Mapping | BaseModel) or not isinstance(script, Iterable)
    return deque([script] if single else script)


def _reply(item: Any, request: Request, max_output: int | None) -> Reply:
    has_calls = isinstance(item, list | tuple) and any(isinstance(p, ToolUse) for p in item)
    parts = item if has_calls else [item]
    text = "".join(as_text(plain(part)) for part in parts if not isinstance(part, ToolUse))
    calls = tuple(
        replace(part, id=part.id or f"call_{len(request.messages)}_{number}")
        for number, part in enumerate(parts, 1)
        if isinstance(part, ToolUse)
    )
    message = Message("assistant", text, calls=calls)
    size = replace(request, measured_tokens=0).tokens
    if (cap := request.max_output or max_output) and message.tokens > cap:
        return Reply(Message("assistant", text[:cap]), "length", Usage(size, cap))
    return Reply(message, "end", Usage(size, message.tokens))
