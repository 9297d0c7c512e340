"""`@covey.agent`: a function as an agent."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Generic, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, get_args, overload

from pydantic import BaseModel

from covey.agents.output import Output, OutputLike
from covey.execution.context import Context, frame_of
from covey.execution.protocols import OnFailure, Traits
from covey.execution.threads import invoke
from covey.guard.settings import AgentPolicy, AgentPolicyLike
from covey.tools.function import is_context, signature_of
from covey.types.errors import ConfigError, CoveyError
from covey.types.events import TextDelta
from covey.types.limits import Budget, BudgetLike, Limits, LimitsLike
from covey.types.outcome import ResultT_co
from covey.types.task import Task
from covey.types.values import Json, JsonValue

Function = Callable[..., Any]
OutputT = TypeVar("OutputT")
ReturnT = TypeVar("ReturnT", bound="BaseModel | JsonValue")
"""The return annotations that a result keeps. Any other result arrives as its JSON form."""
Returning: TypeAlias = Callable[..., Awaitable[OutputT] | OutputT]
"""The overloads share this form, since mypy cannot match overloads whose parameters differ."""


class CommonOptions(TypedDict, total=False):
    name: str
    description: str
    limits: LimitsLike
    budget: BudgetLike
    policy: AgentPolicyLike
    on_failure: OnFailure


class AgentOptions(CommonOptions, total=False):
    output: OutputLike


class FunctionAgent(Generic[ResultT_co]):
    """An agent made from a function. It can still be called as that function."""

    def __init__(self, function: Function, **options: Unpack[AgentOptions]) -> None:
        self.name: str = options.get("name") or getattr(function, "__name__", "")
        what = f'agent "{self.name}"'
        if not self.name or self.name == "<lambda>":
            raise ConfigError(f"{function!r} needs a name: covey.agent(function, name=...)")
        if extra := options.keys() - AgentOptions.__optional_keys__:
            known = ", ".join(sorted(AgentOptions.__optional_keys__))
            raise ConfigError(f"{what}: @covey.agent takes no {min(extra)}=. It takes: {known}.")
        summary = (inspect.getdoc(function) or "").partition("\n\n")[0]
        self.description: str = options.get("description") or " ".join(summary.split())
        self.function = function

        signature = signature_of(function, what)
        parameters = signature.parameters.values()
        self._context = [each.name for each in parameters if is_context(each)]
        others = [each for each in parameters if not is_context(each)]
        by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        needs_more = any(each.default is each.empty for each in others[1:])
        if needs_more or any(each.kind not in by_name for each in parameters):
            raise ConfigError(f"{what}: its parameters should be (task) or (task, ctx)")
        self._task = [each.name for each in others[:1]]

        output, returns = options.get("output"), signature.return_annotation
        if output is None and isinstance(returns, type) and issubclass(returns, BaseModel):
            output = returns
        self._output = None if output is None else Output(output, what)
        policy = AgentPolicy.of(options.get("policy"), f"{what}: policy")
        if (on_failure := options.get("on_failure")) not in (None, *get_args(OnFailure)):
            raise ConfigError(f'{what}: on_failure should be "undo", not {on_failure!r}')
        self.traits: Traits[ResultT_co] = Traits(
            kind="function",
            on_failure=on_failure,
            limits=Limits.of(options.get("limits"), f"{what}: limits"),
            budget=Budget.of(options.get("budget"), f"{what}: budget"),
            restrictions=policy.restrictions(self.name),
            typed=self._output.typed if self._output else None,
            output_schema=self._output.schema if self._output else None,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    async def run(self, task: Task, ctx: Context) -> Any:
        arguments = dict.fromkeys(self._task, task) | dict.fromkeys(self._context, ctx)
        result = await invoke(partial(self.function, **arguments), name=ctx.key)
        if inspect.isgenerator(result):
            result = _in_threads(result, ctx.key)
        if inspect.isasyncgen(result):
            result = await _streamed(result, ctx)
        if self._output is None:
            return result
        try:
            return self._output.checked(result)
        except ValueError as error:
            message = f'the result of "{self.name}" does not match its output: {error}'
            raise CoveyError(message, kind="output") from None

    def __repr__(self) -> str:
        return f"<agent {self.name}>"


class Decorator(Protocol):
    @overload
    def __call__(self, function: Returning[ReturnT], /) -> FunctionAgent[ReturnT]: ...
    @overload
    def __call__(self, function: Returning[OutputT], /) -> FunctionAgent: ...


@overload
def agent(
    function: Returning[ReturnT], /, **options: Unpack[CommonOptions]
) -> FunctionAgent[ReturnT]: ...
@overload
def agent(function: Returning[OutputT], /, **options: Unpack[AgentOptions]) -> FunctionAgent: ...
@overload
def agent(**options: Unpack[CommonOptions]) -> Decorator: ...
@overload
def agent(
    *, output: type[OutputT], **options: Unpack[CommonOptions]
) -> Callable[[Function], FunctionAgent[OutputT]]: ...
@overload
def agent(**options: Unpack[AgentOptions]) -> Callable[[Function], FunctionAgent]: ...
def agent(
    function: Function | None = None, /, **options: Unpack[AgentOptions]
) -> FunctionAgent | Callable[[Function], FunctionAgent]:
    """Make a function of `task`, and optionally `ctx`, an agent.

    A resume runs the function again from the start, so put its effects in `ctx.step`. A generator
    streams the text that it yields; its result is the last other value, or else all the text.
    """
    if function is None:
        return partial(FunctionAgent, **options)
    return FunctionAgent(function, **options)


async def _streamed(chunks: AsyncIterator[object], ctx: Context) -> Json:
    frame = frame_of(ctx)
    texts: list[str] = []
    result = None
    try:
        async for chunk in chunks:
            if isinstance(chunk, str):
                texts.append(chunk)
                frame.announce(TextDelta(text=chunk))
            else:
                result = chunk
    except BaseException:
        frame.partial = "".join(texts) or None
        raise
    return "".join(texts) if result is None else result


async def _in_threads(chunks: Iterator[object], name: str) -> AsyncIterator[object]:
    end = object()
    while (chunk := await invoke(partial(next, chunks, end), name=name)) is not end:
        yield chunk
