"""A tool, as middleware sees it. `covey.tools` makes tools from functions and MCP servers."""

import math
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args
from weakref import WeakValueDictionary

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
Subject: TypeAlias = Literal["path", "command", "url", "agent", "resource", "name"]

_existing: "WeakValueDictionary[int, Tool]" = WeakValueDictionary()


@dataclass(frozen=True, eq=False, kw_only=True)
class Tool:
    name: str
    invoke: Callable[[Arguments, "Context"], Awaitable[object]] = field(repr=False)
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    check: Callable[[Arguments], object] | None = field(default=None, repr=False)
    """Raises `ToolError` for bad arguments. It runs before anyone is asked to approve them."""
    serialize: Callable[[Mapping[str, object]], dict[str, object]] = field(default=dict, repr=False)
    """Prepares arguments that come from Python, so that Pydantic models among them arrive equal."""
    read_only: bool = False
    idempotent: bool = False
    approval: bool | Callable[[Arguments, "Context"], Awaitable[bool]] = False
    expires_in: float | None = None
    on_interrupt: OnInterrupt | None = None
    timeout: float | None = None
    risk: Risk | None = None
    resource: str | None = None
    """Each call needs a grant for this, written `name` or `name:scope`."""
    subject: Subject | None = None
    """The argument that a rule's pattern is matched against, as in `write(out/**)`."""
    sandboxed: bool = False
    """The tool runs a program in the sandbox, which enforces the timeout itself."""
    stateful: bool = False
    """The tool works on the journal's tables, so it is never in doubt. It enforces its own timeout.
    """
    composite: bool = False
    """The tool only makes other steps, like `delegate`: it has no effect, slot or call_timeout."""
    toolset: Json = None
    """For a tool called `family.member`: Anthropic's own declaration of that family."""
    action: Literal["tool", "step", "approval", "group"] = "tool"
    function_name: str = ""
    """For `ctx.step`: the function that it calls, by which a renamed step is recognised."""

    def __post_init__(self) -> None:
        for key, kind in (("on_interrupt", OnInterrupt), ("risk", Risk)):
            if (given := getattr(self, key)) not in (None, *get_args(kind)):
                problem = unknown(key, str(given), get_args(kind))
                raise ConfigError(f"{self.action} {self.name}: {problem}")
        for key in ("timeout", "expires_in"):
            seconds = getattr(self, key)
            if seconds is None or (key == "timeout" and seconds == math.inf):
                continue
            if not (isinstance(seconds, int | float) and 0 < seconds <= MAX_LIFETIME):
                raise ConfigError(
                    f"{self.action} {self.name}: {key} should be seconds, above 0 and at most "
                    f"{MAX_LIFETIME:,} (31 years)"
                )
        if self.action == "tool" and not self.stateful:
            _existing[id(self)] = self

    @property
    def has_effects(self) -> bool:
        return not (self.read_only or self.composite)

    @property
    def when_in_doubt(self) -> OnInterrupt:
        return self.on_interrupt or ("retry" if self.read_only or self.idempotent else "ask")

    @cached_property
    def spec(self) -> ToolSpec:
        usual = wire_name(self.name), self.description, self.parameters
        return MemberSpec(*usual, self.toolset) if self.toolset else ToolSpec(*usual)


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
