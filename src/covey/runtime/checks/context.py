"""`CheckContext`: an agent that is being checked, and where its mistakes are reported."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from covey.execution.protocols import Agent
from covey.project.problems import Diagnostic, Severity

if TYPE_CHECKING:
    from covey.project.source import Source

AGENT_KEYS = (
    *("agents", "agent", "path", "steps", "initial", "default", "default_path", "branches"),
    *("handoffs", "undo"),
    *("aggregator", "supervisor", "lead", "members", "variants", "fallback", "escalation_path"),
    *("planner", "critic", "reviewer", "workers", "routes", "pool"),
)
TOOL_KEYS = ("tools", "disallowedTools", "disallowed_tools")


@dataclass(frozen=True, slots=True)
class CheckContext:
    agent: Agent
    source: "Source | None"
    capped: bool = False
    """Whether a budget in dollars applies to the agent."""
    inside: tuple[Agent, ...] = ()
    """The workflows, pools and strategies through which the agent is reached."""
    below_a_model: bool = False

    def mistake(
        self, word: str, message: str, under: Collection[str] = (), severity: Severity = "error"
    ) -> Diagnostic:
        if self.source is None:
            return Diagnostic(None, None, severity, f'agent "{self.agent.name}": {message}')
        file, _, line = self.source.mention(word, under).rpartition(":")
        return Diagnostic(file, int(line), severity, message)

    def unknown(self, what: str, name: str, message: str) -> Diagnostic:
        return self.mistake(name, message, AGENT_KEYS if what == "agent" else TOOL_KEYS)
