"""What bounds a run: limits, budgets and retries."""

import random
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field

from covey.types.durations import MAX_LIFETIME
from covey.types.schema import Options

Count = Annotated[int, Field(gt=0, strict=True)]
Seconds = Annotated[float, Field(gt=0, strict=True)]
Lifetime = Annotated[Seconds, Field(le=MAX_LIFETIME)]
Dollars = Annotated[Decimal, Field(ge=0)]

MB = 1024 * 1024


class Limits(Options):
    """Times are in seconds, and time spent waiting for a person counts toward no limit."""

    iterations: Count = 100
    """Model turns in one call of an agent."""
    depth: Annotated[int, Field(ge=0, strict=True)] = 10
    """Levels of agents below the root agent."""
    delegations: Count = 10_000
    """Delegations by models in one run."""
    call_timeout: Seconds = 300
    """The timeout for one tool call, or for a model's next piece of content."""
    timeout: Seconds | None = None
    """The timeout for a run or an agent's call, including all nested calls."""
    approval_timeout: Lifetime | None = None
    """How long a request for approval stays open."""
    concurrency: Count = 1000
    """Model and tool calls in flight in one runtime."""
    input_bytes: Count = 10 * MB
    """The size of a run's prompt and input together."""

    def overlaid(self, other: "Limits | None") -> Self:
        """These limits, overridden by the limits that `other` sets."""
        return self.model_copy(update=other.given()) if other and other.model_fields_set else self


class Budget(Options):
    """Caps on a call and all its nested calls, totalled across resumes."""

    usd: Dollars | None = None
    tokens: Annotated[int, Field(ge=0, strict=True)] | None = None

    def __bool__(self) -> bool:
        return self.usd is not None or self.tokens is not None


class Retry(Options):
    """How often a failed call is attempted, and how long to wait between attempts."""

    max_attempts: Count = 5
    backoff: Literal["exponential", "linear", "constant"] = "exponential"
    initial_delay: Annotated[float, Field(ge=0)] = 1
    max_delay: Annotated[float, Field(ge=0)] = 60

    def delay(self, attempt: int) -> float:
        """Seconds to wait after failed attempt number `attempt`, with up to 25% of jitter."""
        growth = {"exponential": 2 ** min(attempt - 1, 30), "linear": attempt, "constant": 1}
        base: float = self.initial_delay * growth[self.backoff]
        return min(base * random.uniform(1, 1.25), self.max_delay)


LimitsLike: TypeAlias = Limits | Mapping[str, Any]
BudgetLike: TypeAlias = Budget | Mapping[str, Any]
RetryLike: TypeAlias = Retry | Mapping[str, Any]
