"""Turns the token counts of frameworks and services, per call or in total, into `Job.used`."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypeAlias

from covey.adapters.job import Job

Counts: TypeAlias = tuple[int, ...]
"""Tokens: input, output, read from the cache, and written to it."""


def counts_in(usage: Mapping[str, Any]) -> Counts:
    """The counts in a usage mapping with the keys of OpenAI's APIs."""
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return (
        usage.get("prompt_tokens") or usage.get("input_tokens") or 0,
        usage.get("completion_tokens") or usage.get("output_tokens") or 0,
        details.get("cached_tokens") or 0,
        0,
    )


def report_usage(job: Job, usage: Mapping[str, Any], model: str | None) -> None:
    """Report one model call, from a usage mapping with the keys of OpenAI's APIs."""
    input_tokens, output_tokens, cached_tokens, _ = counts_in(usage)
    job.used(input_tokens, output_tokens, model=model, cached_tokens=cached_tokens)


class UsageCounter:
    """Reconciles reported calls with the total, which also has calls such as a nested agent's."""

    def __init__(self, job: Job, earlier: Counts = (0, 0, 0, 0)) -> None:
        self._job = job
        self._reported = earlier
        self._model: str | None = None

    def add(self, counts: Counts, model: str | None, cost_usd: Decimal | None = None) -> None:
        self._reported = tuple(a + b for a, b in zip(self._reported, counts, strict=True))
        self._model = model
        self._job.used(
            counts[0],
            counts[1],
            cached_tokens=counts[2],
            cache_write_tokens=counts[3],
            model=model,
            cost_usd=cost_usd,
        )

    def settle(self, total: Counts, model: str | None = None) -> None:
        """Report the rest of `total` under the last model seen, or else under `model`."""
        rest = tuple(max(a - b, 0) for a, b in zip(total, self._reported, strict=True))
        self.add(rest, self._model or model)
