"""The limits that the policy sets for one agent. Built-in tools enforce them as they run."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from covey.execution.context import Context
from covey.guard.decisions import Refusal
from covey.guard.grants.guardian import Guardian
from covey.guard.hosts import Site
from covey.guard.rules import Rule
from covey.guard.sandbox.settings import Gap
from covey.guard.workspace import Workspace
from covey.types.errors import ConfigError

if TYPE_CHECKING:
    from covey.guard.sandbox.sandbox import Sandbox
    from covey.guard.taint.files import FileTaints

CURRENT_BOUNDS: ContextVar["tuple[Context, Bounds] | None"] = ContextVar(
    "covey.bounds", default=None
)
"""The context of the current tool call, and the bounds that `bounds_of` returns for it."""


@dataclass(frozen=True, slots=True)
class Bounds:
    workspace: Workspace
    get_sandbox: Callable[[], "Sandbox"]
    guardian: Guardian
    files: "FileTaints"
    source_rules: Sequence[Rule]
    """The rules of `policy.untrusted`, and then those of `policy.trusted`."""
    waived: Sequence[Gap] = ()
    """The sandbox protections that a person is asked to waive for this call."""
    scope: Sequence[Rule] = ()
    """If not empty, the agent may use the tool only for what these rules match."""

    @property
    def sandbox(self) -> "Sandbox":
        return self.get_sandbox()

    def names(self, site: Site, tool: str = "web_fetch") -> bool:
        """Whether a rule names this host exactly, which allows it even at a private address."""
        return any(
            rule.verdict != "deny" and rule.pattern and site.is_named_by(rule.pattern)
            for rule in self.workspace.rules
            if rule.tool == tool and not (rule.agent or rule.where)  # Such rules only restrict.
        )

    def trusts(self, site: Site) -> bool:
        rules = (e for e in self.source_rules if e.covers("web_fetch") and e.matches_site(site))
        return next((not rule.restricts for rule in rules), False)

    def require_redirect(self, start: Site, target: Site) -> None:
        """Raise `Refusal` unless a fetch that was allowed for `start` may redirect to `target`."""
        if self.scope and not any(rule.matches_site(target) for rule in self.scope):
            rule = self.scope[0]
            raise Refusal(f"the page redirects to {target.host}, outside the {rule}.", rule.text)
        for rule in self.workspace.rules:
            applies = rule.restricts and rule.covers("web_fetch") and rule.matches_site(target)
            if applies and not (rule.verdict == "ask" and target == start):
                advice = " Fetch that address itself." if rule.verdict == "ask" else ""
                raise Refusal(
                    f"the page redirects to {target.host}, which the {rule} restricts.{advice}",
                    rule.text,
                )


def bounds_of(ctx: Context) -> Bounds:
    current, bounds = CURRENT_BOUNDS.get() or (None, None)
    if bounds is None or current is not ctx:  # A direct call would bypass the policy.
        raise ConfigError(
            "a built-in tool was called directly. Use ctx.call_tool(name, arguments)."
        )
    return bounds


def workspace_of(ctx: Context) -> Workspace:
    return bounds_of(ctx).workspace
