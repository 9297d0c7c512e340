"""`@covey.tool`: a function as a tool, with its schema read from its hints and docstring."""

import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, partial
from types import SimpleNamespace
from typing import (
    Annotated,
    Any,
    TypedDict,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from covey.execution.context import Context
from covey.execution.threads import invoke, resolved
from covey.execution.tool import Arguments, OnInterrupt, Tool
from covey.types.errors import ConfigError, ToolError, unknown
from covey.types.outcome import Risk
from covey.types.typed import exact_form, holds_instances, require_finite, validated
from covey.types.values import Json

Function = Callable[..., Any]


class ToolOptions(TypedDict, total=False):
    name: str
    """Replaces the function's name."""
    description: str
    """Replaces the description from the function's docstring."""
    approval: bool | Callable[..., bool | Awaitable[bool]]
    """Whether a call waits for a person: True, or a predicate over the tool's parameters."""
    expires_in: float
    """Seconds for which the request for approval stays open."""
    read_only: bool
    """The tool has no effects, so calls may overlap and are repeated after a crash."""
    idempotent: bool
    """The tool has effects, but a call is safe to repeat."""
    on_interrupt: OnInterrupt
    """What follows a call whose outcome is unknown: `ask`, `retry` or `report`."""
    timeout: float
    """Seconds for one call. Replaces `limits.call_timeout`."""
    risk: Risk
    """The risk level that the policy uses."""
    resource: str
    """The guarded resource for which each call needs a grant."""
    undo: Function
    """A function that undoes a call if the run is undone. It gets the call's result."""
    changes_files: bool
    """Record what a call changes in `ctx.workspace`, for `covey diff` and `covey undo`."""
    untrusted: bool | Sequence[str]
    """Marks the result, or only the named fields, as written by outsiders."""
    targets: Sequence[str]
    """The arguments that say whom or what a call acts on."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FunctionTool(Tool):
    """A tool that can still be called as a plain function, by unit tests and by other tools."""

    function: Function = field(repr=False)
    options: dict[str, Any] = field(repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @cached_property
    def result_schema(self) -> Json:
        hint = signature_of(self.function, f'tool "{self.name}"').return_annotation
        try:
            return TypeAdapter(hint).json_schema(mode="serialization")
        except PydanticUserError:
            return None

    @cached_property
    def no_effect_before_waits(self) -> bool:
        return self._waits_first(at_any_await=False)

    @cached_property
    def no_effect_before_any_await(self) -> bool:
        return self._waits_first(at_any_await=True)

    def _waits_first(self, *, at_any_await: bool) -> bool:
        from covey.tools.waits_first import waits_first

        parameters = signature_of(self.function, f'tool "{self.name}"').parameters.values()
        names = [each.name for each in parameters if is_context(each)]
        return waits_first(_without_partials(self.function), names, at_any_await=at_any_await)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool":
        """On a method, bind it."""
        if instance is None:
            return self
        return function_tool(self.function.__get__(instance), **self.options)


@overload
def tool(function: Function, /, **options: Unpack[ToolOptions]) -> FunctionTool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Function], FunctionTool]: ...
def tool(
    function: Function | None = None, /, **options: Unpack[ToolOptions]
) -> FunctionTool | Callable[[Function], FunctionTool]:
    """Make a function, sync or async, a tool. A parameter called `ctx` is hidden from models.

    A tool is assumed to have effects unless it is `read_only`.
    """
    if unexpected := options.keys() - ToolOptions.__optional_keys__:
        known = ", ".join(sorted(ToolOptions.__optional_keys__))
        raise ConfigError(f"@covey.tool takes no {min(unexpected)}=. It takes: {known}.")
    if function is None:
        return partial(function_tool, **options)
    return function_tool(function, **options)


def function_tool(function: Function, **options: Any) -> FunctionTool:
    """As `tool`, and with every option that `Tool` has."""
    if not callable(function):
        raise ConfigError(f"a tool should be a function, not {function!r}")
    inner = _without_partials(function)
    name = options.get("name") or getattr(inner, "__name__", type(inner).__name__)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise ConfigError(f'tool "{name}" should return its result, and not yield it')
    signature = _Signature(function, name)

    is_async = inspect.iscoroutinefunction(function)

    def run(arguments: Arguments, ctx: Context) -> Awaitable[object]:
        call = partial(function, **signature.bind(arguments, ctx))
        return call() if is_async else invoke(call, name=ctx.key, gives_result=True)

    fields: dict[str, Any] = {"description": signature.description} | options | {"name": name}
    if callable(predicate := options.get("approval")):
        fields["approval"] = signature.predicate(predicate)
    elif not isinstance(predicate, bool | None):
        raise ConfigError(f'tool "{name}": approval should be True, False or a function')
    return FunctionTool(
        function=function,
        options=options,
        invoke=run,
        check=signature.validate,
        serialize=signature.serialize,
        parameters=signature.schema,
        **fields,
    )


def with_choices(tool: Tool, argument: str, choices: Collection[str], advice: str = "") -> Tool:
    """A copy of a function's tool that refuses any other value for `argument`."""

    def check(arguments: Arguments) -> None:
        assert tool.check is not None
        tool.check(arguments)
        if argument in arguments and arguments[argument] not in choices:
            problem = unknown(argument, arguments[argument], choices)
            raise ToolError(f"{problem} {advice}" if advice else problem, kind="arguments")

    return replace(tool, check=check)


def is_context(parameter: inspect.Parameter) -> bool:
    hint = parameter.annotation
    named = parameter.name == "ctx" and hint in (parameter.empty, Any)
    return named or any((get_origin(each) or each) is Context for each in (hint, *get_args(hint)))


def signature_of(function: Function, what: str) -> inspect.Signature:
    """The signature with its hints evaluated, as far as they can be."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise ConfigError(f"{what}: cannot read its parameters. Wrap it in a function.") from None
    inner = inspect.unwrap(_without_partials(function))
    module = inspect.getmodule(inner)
    scope = getattr(inner, "__globals__", vars(module) if module else {})

    def evaluated(name: str, hint: object, *, needed: bool) -> object:
        if hint is None or hint is inspect.Parameter.empty:
            return hint
        if _names_context(hint):
            return Context
        # One hint at a time, so that an error can name it, and one that is not needed can fail.
        holder = SimpleNamespace(__annotations__={name: hint})
        try:
            return get_type_hints(holder, scope, {}, include_extras=True)[name]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            if not needed:
                return inspect.Parameter.empty
            problem = f"cannot read the type hint of {name}: {error}"
            raise ConfigError(f"{what}: {problem}. Define it at the top of the module.") from None

    return signature.replace(
        parameters=[
            each.replace(annotation=evaluated(each.name, each.annotation, needed=True))
            for each in signature.parameters.values()
        ],
        return_annotation=evaluated("the result", signature.return_annotation, needed=False),
    )


def _names_context(hint: object) -> bool:
    """`Context` is often imported for type checkers only, so it is recognized by name."""
    pattern = r"(covey\.)?Context(\[.+\])?( \| None)?"
    return isinstance(hint, str) and bool(re.fullmatch(pattern, hint))


def _without_partials(function: Function) -> Function:
    while isinstance(function, partial):
        function = function.func
    return function


def _description(doc: docstring_parser.Docstring) -> str:
    """The prose and the examples. Parameters are described in the schema."""
    examples = [
        "\n".join(filter(None, ["Example:", each.snippet, each.description]))
        for each in doc.examples
    ]
    return "\n\n".join([(doc.description or "").strip(), *examples]).strip()


class _Signature:
    def __init__(self, function: Function, name: str) -> None:
        self._what = f'tool "{name}"'
        parameters = list(signature_of(function, self._what).parameters.values())
        # A method, until `__get__` binds it.
        self._unbound = bool(parameters) and parameters[0].name == "self"
        # A partial's keywords look like defaults, but a model must not see or change them.
        fixed = function.keywords if isinstance(function, partial) else {}
        parameters = [each for each in parameters[self._unbound :] if each.name not in fixed]
        self._context = [each.name for each in parameters if is_context(each)]
        visible = [each for each in parameters if not is_context(each)]
        self._names = [each.name for each in visible]
        self._defaults = {
            each.name: each.default
            for each in visible
            if each.default is not each.empty and not isinstance(each.default, FieldInfo)
        }
        doc = docstring_parser.parse(inspect.getdoc(_without_partials(function)) or "")
        self.description = _description(doc)
        described = {each.arg_name: each.description for each in doc.params}
        try:
            # Fields go by number, since Pydantic reserves names such as `schema` and `json`.
            fields: dict[str, Any] = {
                f"p{number}": self._field(each, described.get(each.name))
                for number, each in enumerate(visible)
            }
            self._model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            self.schema: Json = self._model.model_json_schema(schema_generator=_SchemaGenerator)
        except PydanticUserError as error:
            raise ConfigError(
                f"{self._what}: a parameter's type has no JSON Schema "
                f"({error.message.splitlines()[0].partition('. ')[0]}). "
                "Use JSON types or Pydantic models, and reach other objects through ctx.deps."
            ) from None
        self.schema.pop("title")
        self._adapter = TypeAdapter(self._model)
        self._adapters: dict[str, TypeAdapter[Any]] = {}

    def _field(self, parameter: inspect.Parameter, description: str | None) -> Any:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"{self._what}: models pass arguments by name, so {parameter} fails")
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        extras = [Field(description=description)] if description else []
        if get_origin(hint) is Annotated:
            hint, *own = get_args(hint)
            extras += [Field(description=each) if isinstance(each, str) else each for each in own]
        if isinstance(default, FieldInfo):
            extras, default = [*extras, default], ...
        hint = Annotated[hint, *extras, Field(alias=parameter.name)]
        return hint if default is ... else (hint, default)

    def validate(self, arguments: Arguments) -> dict[str, Any]:
        """The value of each parameter."""
        if self._unbound:
            raise ConfigError(f"{self._what} is a method, and needs an instance of its class")
        try:
            valid = validated(self._adapter, arguments)
            values = {name: getattr(valid, f"p{number}") for number, name in enumerate(self._names)}
            for name, value in values.items():
                if name in arguments and type(value) not in (str, int):
                    require_finite({name: value})
        except ValueError as error:
            takes = ", ".join(self._names) or "no arguments"
            raise ToolError(
                f"bad arguments: {error}. The tool takes: {takes}.", kind="arguments"
            ) from None
        return values

    def serialize(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """`arguments`, with each model or dataclass as JSON that validates to an equal value."""
        serialized = dict(arguments)
        for number, name in enumerate(self._names):
            if holds_instances(value := arguments.get(name)):
                if name not in self._adapters:
                    hint = self._model.model_fields[f"p{number}"].rebuild_annotation()
                    self._adapters[name] = TypeAdapter(hint)
                try:
                    serialized[name] = exact_form(value, partial(validated, self._adapters[name]))
                except ValueError as error:
                    raise ConfigError(
                        f"{self._what}: the argument {name} cannot be passed exactly ({error}). "
                        "Pass a dict for its type to validate, and secrets through ctx.deps."
                    ) from None
        return serialized

    def bind(self, arguments: Arguments, ctx: Context) -> dict[str, Any]:
        values = self.validate(arguments)
        # Pydantic copies defaults, but a function may compare a default by identity.
        values |= {name: value for name, value in self._defaults.items() if name not in arguments}
        return values | dict.fromkeys(self._context, ctx)

    def predicate(self, predicate: Function) -> Callable[[Arguments, Context], Awaitable[bool]]:
        """Match a predicate's parameters to the tool's. A lone unknown name gets them all."""
        wanted = list(inspect.signature(predicate).parameters.values())
        takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted)
        wanted = [each for each in wanted if each.kind is not each.VAR_KEYWORD]
        names = [each.name for each in wanted]
        unmatched = [each for each in wanted if each.name not in self._names]
        context = [
            each.name for each in unmatched if is_context(each) or _names_context(each.annotation)
        ]
        others = [e.name for e in unmatched if e.name not in context and e.default is e.empty]
        # A misspelt name would get the whole dict, and a comparison with that lets calls through.
        misspelt = others and get_close_matches(others[0], self._names, cutoff=0.8)
        if misspelt or (others and len(names) - len(context) > 1):
            raise ConfigError(
                f'{self._what}: the approval predicate takes "{others[0]}", which the tool does '
                f"not. Name its parameters after the tool's: {', '.join(self._names)}."
            )

        async def asks(arguments: Arguments, ctx: Context) -> bool:
            values = {k: v for k, v in self.bind(arguments, ctx).items() if k in self._names}
            offered = values | dict.fromkeys(context, ctx) | dict.fromkeys(others, values)
            given = {name: offered[name] for name in names if name in offered}
            return bool(await resolved(predicate(**(values | given if takes_all else given))))

        return asks


class _SchemaGenerator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        """A title that repeats its field's name costs tokens and says nothing."""
        return False
