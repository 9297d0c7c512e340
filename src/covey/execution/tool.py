"""The targets of a `ToolCall`: tools, function steps, approvals, waits and groups."""

import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias, get_args
from weakref import WeakValueDictionary

from covey.execution.undo import UndoFunction, require_usable
from covey.types.durations import MAX_LIFETIME
from covey.types.errors import ConfigError, unknown
from covey.types.messages import MemberSpec, ToolSpec
from covey.types.outcome import Risk
from covey.types.values import Json, digest

if TYPE_CHECKING:
    from covey.execution.context import Context

Arguments: TypeAlias = dict[str, Json]
OnInterrupt: TypeAlias = Literal["ask", "retry", "report"]
OnChange: TypeAlias = Literal["stop", "keep"]
TargetAction: TypeAlias = Literal["tool", "step", "approval", "wait", "group"]
CallKind: TypeAlias = Literal["agent", "model", "state", TargetAction]
"""Selects the middleware that a call passes through."""
Subject: TypeAlias = Literal["path", "command", "url", "uri", "agent", "resource", "name"]

_existing: "WeakValueDictionary[int, Tool]" = WeakValueDictionary()


@dataclass(frozen=True, eq=False, kw_only=True)
class Target:
    """Code that a step runs with JSON arguments."""

    action: ClassVar[TargetAction]
    name: str
    invoke: Callable[[Arguments, "Context"], Awaitable[object]] = field(repr=False)
    read_only: bool = False
    composite: bool = False
    """The code only makes other steps, so it has no effect, slot or `call_timeout` of its own."""
    changes_files: bool = False
    """The code may change the workspace, so its changes are recorded and can be undone."""
    on_interrupt: OnInterrupt | None = None
    timeout: float | None = None
    expires_in: float | None = None
    """How many seconds a question about this call stays open."""
    undo: UndoFunction | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._require_choice("on_interrupt", OnInterrupt)
        if self.undo is not None:
            what = f'{self.action} "{self.name}"'
            if self.read_only:
                raise ConfigError(f"{what} is read_only, so it has nothing to undo")
            require_usable(self.undo, getattr(self, "parameters", {}).get("properties", ()), what)
        for key in ("timeout", "expires_in"):
            seconds = getattr(self, key)
            if seconds is None or (key == "timeout" and seconds == math.inf):
                continue
            if not (isinstance(seconds, int | float) and 0 < seconds <= MAX_LIFETIME):
                raise ConfigError(
                    f"{self.action} {self.name}: {key} should be seconds, above 0 and at most "
                    f"{MAX_LIFETIME:,} (31 years)"
                )

    def _require_choice(self, key: str, choices: object) -> None:
        if (given := getattr(self, key)) is not None and given not in get_args(choices):
            problem = unknown(key, str(given), get_args(choices))
            raise ConfigError(f"{self.action} {self.name}: {problem}")

    @property
    def kind(self) -> CallKind:
        return self.action

    @property
    def has_effects(self) -> bool:
        return not (self.read_only or self.composite)

    @property
    def when_in_doubt(self) -> OnInterrupt:
        return self.on_interrupt or ("retry" if self.read_only else "ask")

    @property
    def result_schema(self) -> Json:
        """The JSON Schema of the result, if the code declares one."""
        return None

    @property
    def no_effect_before_waits(self) -> bool:
        """Whether the code is known to have done nothing yet whenever it waits.

        That holds for covey's own code. A suspended step of other code has an unknown outcome.
        """
        return True

    @property
    def no_effect_before_any_await(self) -> bool:
        """Whether the code has done nothing yet at any `await`, as of a call that may wait."""
        return False


@dataclass(frozen=True, eq=False, kw_only=True)
class FunctionStep(Target):
    """A function that is recorded but is not subject to the policy, as in `ctx.step`."""

    action = "step"
    function_name: str = ""
    """A renamed step is recognised by its function."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ApprovalStep(Target):
    """The wait of `ctx.approve`."""

    action = "approval"
    read_only: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class WaitStep(Target):
    """The wait of `ctx.sleep`, `ctx.wait_for` or `ctx.ask`."""

    action = "wait"
    read_only: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Group(Target):
    """A workflow's branch, phase or round."""

    action = "group"
    composite: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Tool(Target):
    """What a model can call, and what the policy's rules name."""

    action = "tool"
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    check: Callable[[Arguments], object] | None = field(default=None, repr=False)
    """Raises `ToolError` for bad arguments. It runs before anyone is asked to approve them."""
    serialize: Callable[[Mapping[str, object]], dict[str, object]] = field(default=dict, repr=False)
    """Prepares arguments that come from Python, so that Pydantic models among them arrive equal."""
    invoke_for_model: Callable[[Arguments, "Context"], Awaitable[object]] | None = field(
        default=None, repr=False
    )
    """Takes the place of `invoke` in a model's call, if a model should get more than code does."""
    idempotent: bool = False
    approval: bool | Callable[[Arguments, "Context"], Awaitable[bool]] = False
    risk: Risk | None = None
    resource: str | None = None
    """Each call needs a grant for this, written `name` or `name:scope`."""
    subject: Subject | None = None
    """The argument that a rule's pattern is matched against, as in `write(out/**)`."""
    sandboxed: bool = False
    """The tool runs a program in the sandbox, which enforces the timeout itself."""
    stateful: bool = False
    """The tool works on a blackboard or memory, in a journal transaction, so is never in doubt."""
    untrusted: bool | Sequence[str] = False
    """The result, or these fields of it at any depth, may have been written by an attacker."""
    targets: Sequence[str] = ()
    """The arguments that say whom or what a call acts on."""
    toolset: Json = None
    """For a tool called `family.member`: Anthropic's own declaration of that family."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("risk", Risk)
        if not (isinstance(self.untrusted, bool) or (self.untrusted and _is_names(self.untrusted))):
            raise ConfigError(f"tool {self.name}: untrusted should be True, or a list of fields")
        if not _is_names(self.targets):
            raise ConfigError(f"tool {self.name}: targets should be a list of its arguments' names")
        for name in self.targets:
            if name not in (known := self.parameters.get("properties", {})):
                raise ConfigError(f"tool {self.name}: targets: {unknown('argument', name, known)}")
        if not self.stateful:
            _existing[id(self)] = self

    @property
    def kind(self) -> CallKind:
        return "state" if self.stateful else "tool"

    @property
    def when_in_doubt(self) -> OnInterrupt:
        return self.on_interrupt or ("retry" if self.read_only or self.idempotent else "ask")

    @cached_property
    def spec(self) -> ToolSpec:
        usual = wire_name(self.name), self.description, self.parameters
        return MemberSpec(*usual, self.toolset) if self.toolset else ToolSpec(*usual)


def _is_names(given: object) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)


def existing_tools() -> list[Tool]:
    """All the tools in this process, including those that no runtime has been given."""
    return [tool for reference in _existing.valuerefs() if (tool := reference())]


@lru_cache(4096)
def wire_name(name: str) -> str:
    """`server.tool` as `server__tool`. Any other change adds a hash, to keep names distinct."""
    simple = name.replace(".", "__", 1)
    if re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", simple):
        return simple
    return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', simple)[:55]}_{digest(name, 4)}"
