"""`policy`, as `covey.yaml` and agents' files write it."""

import posixpath
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, model_validator

from covey.execution.protocols import Restriction
from covey.guard.claude_rules import parse_rules
from covey.guard.rules import Rule, Verdict
from covey.guard.sandbox.settings import SandboxSettings
from covey.types.limits import Count, Seconds
from covey.types.schema import Options, invalid

_STRICTEST_FIRST: tuple[Verdict, ...] = ("deny", "ask", "allow")


def _well_formed(verdict: Verdict, text: str) -> str:
    return parse_rules(verdict, text)[0].text


def _inside(path: str) -> str:
    normal = posixpath.normpath(path)
    if normal.partition("/")[0] in ("", "..", "~") or any(sign in path for sign in "\\*:"):
        raise ValueError("should be a file or folder from the workspace down, such as src")
    return normal


Permissions = list[Annotated[str, AfterValidator(partial(_well_formed, "allow"))]]
Rules = list[Annotated[str, AfterValidator(partial(_well_formed, "deny"))]]


class RateLimit(Options):
    """At most `calls` in any `seconds`. With `agent`, each agent is counted separately."""

    agent: str | None = None
    """With `tool`, the agent that calls the tool. Without `tool`, the agent that is called."""
    tool: str | None = None
    """The tool's name, or a glob. All matching tools are counted together."""
    calls: Count
    """The most calls in one window."""
    seconds: Seconds = 60
    """The length of the window."""
    then: Literal["wait", "refuse"] = "wait"
    """What happens to a call over the limit."""

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if self.agent is None and self.tool is None:
            raise ValueError("should name an agent, a tool or both")
        return self


class PolicySettings(Options):
    """Rules such as `refund`, `github.*` or `write(out/**)`. Deny beats ask, which beats allow."""

    allow: Permissions = []  # noqa: RUF012
    ask: Rules = []  # noqa: RUF012
    deny: Rules = []  # noqa: RUF012
    untrusted: Rules = []  # noqa: RUF012
    """Calls whose results an outsider may have written, such as `read(inbox/**)`."""
    trusted: Permissions = []  # noqa: RUF012
    """Calls whose results count as trusted, whatever their tools say. `untrusted` comes first."""
    paths: list[Annotated[str, AfterValidator(_inside)]] = ["."]  # noqa: RUF012
    """The parts of the workspace that tools may access."""
    sandbox: SandboxSettings = Field(default_factory=SandboxSettings.model_construct)
    """What the commands and code that models run may access."""
    rate_limits: list[RateLimit] = []  # noqa: RUF012
    """Limits on how often tools and agents are called."""

    def rules(self, own: Iterable[Restriction] = (), project: Iterable[Rule] = ()) -> list[Rule]:
        """These rules, agents' `own` and those of the project's other files, strictest first."""
        parsed = [parse_rules(v, text) for v in _STRICTEST_FIRST for text in getattr(self, v)]
        parsed += [parse_rules(r.verdict, r.text, r.agent) for r in own if r.verdict != "only"]
        rules = chain(*parsed, project)
        return sorted(rules, key=lambda rule: _STRICTEST_FIRST.index(rule.verdict))

    def source_rules(self) -> list[Rule]:
        """`untrusted` rules, which match as `deny` rules do, and then `trusted` ones."""
        parsed = [parse_rules("deny", text) for text in self.untrusted]
        return [*chain(*parsed, *(parse_rules("allow", text) for text in self.trusted))]


class AgentPolicy(Options):
    """An agent's own rules, added to the run's. They also apply to the agents that it calls."""

    ask: Rules = []  # noqa: RUF012
    deny: Rules = []  # noqa: RUF012

    @model_validator(mode="wrap")
    @classmethod
    def _only_narrows(cls, given: Any, validate: Any) -> Any:
        if isinstance(given, dict) and "allow" in given:
            advice = "an agent's own rules can only narrow the policy. Move this to covey.yaml."
            raise invalid([(("allow",), advice)])
        return validate(given)

    def restrictions(self, agent: str) -> tuple[Restriction, ...]:
        return (
            *(Restriction(agent, "deny", text) for text in self.deny),
            *(Restriction(agent, "ask", text) for text in self.ask),
        )


AgentPolicyLike: TypeAlias = AgentPolicy | Mapping[str, Any]
