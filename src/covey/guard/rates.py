"""Rate limits on agents and tools. The journal keeps the count, for every process that uses it."""

import math
from collections.abc import Awaitable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Protocol

from covey.execution.calls import Call, Proceed
from covey.execution.context import frame_of
from covey.guard.decisions import Refusal, note, refuse
from covey.guard.settings import RateLimit
from covey.types.values import digest


class RateCounter(Protocol):
    async def take(self, limits: Mapping[str, tuple[int, float]]) -> dict[str, float]:
        """Count a call against all of these (calls, seconds) limits, or against none.

        Returns, for each limit that has been reached, the time when it allows a call again.
        """


class Rates:
    def __init__(self, limits: Sequence[RateLimit], counter: RateCounter) -> None:
        self._limits = limits
        self._counter = counter

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        # A trial's call of an agent is no user's, but its call of a tool reaches a real service.
        if not self._limits or (
            call.action == "agent" and frame_of(call.ctx).run.state.terms.trial
        ):
            return proceed(call)
        return self._rate_limited(call, proceed)

    async def _rate_limited(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        # A step with children passed this check earlier, and is only being resumed.
        if not frame.state.children and (limits := self._limits_for(call)):
            rates = {key: (limit.calls, limit.seconds) for key, limit in limits.items()}
            while full := await frame.run.journal_call(self._counter.take(rates)):
                now = frame.run.clock.now()
                key = max(full, key=lambda key: (limits[key].then == "refuse", full[key]))
                rule = f"{limits[key].calls} calls in {limits[key].seconds:g} s"
                if limits[key].then == "refuse":
                    message = f"{call.name} is over its rate limit of {rule}"
                    message += f". Try again in {math.ceil(max(full[key] - now, 1))} s."
                    refuse(frame, Refusal(message, f"rate limit: {rule}"))
                note(frame, "allow", f"rate limit: {rule}", waited=True)
                await frame.run.clock.sleep(full[key] - now)
        return await proceed(call)

    def _limits_for(self, call: Call) -> dict[str, RateLimit]:
        found = {}
        for limit in self._limits:
            fits = (
                call.action == ("agent" if limit.tool is None else "tool")
                and fnmatchcase(call.agent, limit.agent or "*")
                and fnmatchcase(call.name.casefold(), (limit.tool or "*").casefold())
            )
            if fits:
                found[digest([limit.model_dump(), limit.agent and call.agent])] = limit
        return found
