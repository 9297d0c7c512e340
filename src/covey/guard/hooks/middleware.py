"""The middleware that runs command hooks."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.execution.calls import Call, Middleware, Proceed, ToolCall
from covey.execution.middleware.approval import Permit
from covey.guard.project_guards import ProjectGuards


@dataclass(frozen=True, slots=True)
class CommandHooks:
    """Comes after the policy, so a hook sees no call that is denied or malformed."""

    guards: Callable[[], ProjectGuards]
    project: Path
    env: Mapping[str, str]
    servers: Collection[str]
    permit: Permit

    def around(self, approval: Middleware) -> Middleware:
        """Hooks can ask for an approval, and have to see what a person corrects in it."""

        def apply(call: Call, proceed: Proceed) -> Awaitable[Any]:
            guards = self.guards()
            guarded = guards.hooks_for(call.agent) or call.agent in guards.unreadable
            if guarded and isinstance(call, ToolCall) and call.action == "tool":
                from covey.guard.hooks.runner import HookRunner

                return HookRunner(self).call(call, approval, proceed)
            return approval(call, proceed)

        return apply
