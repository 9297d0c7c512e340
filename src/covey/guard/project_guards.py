"""The rules and hooks in a project's Claude Code files. No setting of a runtime replaces them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from covey.guard.rules import Rule

if TYPE_CHECKING:
    from covey.guard.hooks.hook import CommandHook


@dataclass(frozen=True, slots=True, eq=False)
class ProjectGuards:
    rules: tuple[Rule, ...] = ()
    hooks: tuple["CommandHook", ...] = ()
    """For every agent's calls."""
    agent_hooks: Mapping[str, tuple["CommandHook", ...]] = field(default_factory=dict)
    """From frontmatter, by the agent's name."""
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """The agents whose files have hooks and could not be loaded, each with the error."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Further environment variables for hooks."""
    scripts: tuple[Path, ...] = ()
    """The files that hooks run."""

    def hooks_for(self, agent: str) -> tuple["CommandHook", ...]:
        return (*self.hooks, *self.agent_hooks.get(agent, ()))

    def keeping(self, earlier: Self, agents: Collection[str]) -> Self:
        """After a reload, keep the earlier hooks of `agents`, whose last working version stays."""
        kept = {name: hooks for name, hooks in earlier.agent_hooks.items() if name in agents}
        return replace(
            self,
            agent_hooks={**self.agent_hooks, **kept},
            unreadable={name: why for name, why in self.unreadable.items() if name not in agents},
            scripts=tuple({*self.scripts, *(earlier.scripts if kept else ())}),
        )
