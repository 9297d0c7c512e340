"""Budgets during a run: what has been used, what is reserved, and whether a call fits."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Self

from covey.execution.step_state import StepState
from covey.types.caps import Cap
from covey.types.errors import Failure
from covey.types.limits import Budget
from covey.types.messages import BYTES_PER_TOKEN
from covey.types.outcome import iso
from covey.types.usage import Price, Usage, dollars
from covey.types.values import Json

# A call is not made if the budget leaves fewer output tokens than this.
MIN_OUTPUT = 16


@dataclass(slots=True, eq=False, weakref_slot=True)
class BudgetScope:
    """The budget of a run, an agent or a pool. Usage is read from `step`, so it spans resumes."""

    id: str
    """The same in every execution and process. It starts with the run's id and a slash."""
    budget: Budget
    step: StepState
    holder: str | None = None
    """The agent that has this budget; None for the budget of a run or a batch."""
    is_share: bool = False
    """This is one pool's share of a batch's budget. The other pools continue when it runs out."""
    file: str | None = None
    """The project's file that sets the holder's budget, if that is known."""
    cap: Cap | None = None
    """Set if this is one holder's account under a cap across runs."""
    frees: tuple[float, float] | None = None
    """For a cap: when its oldest charge and its newest leave the window."""
    calls: int = 0
    held_tokens: int = 0
    held_usd: Decimal = Decimal(0)
    waiters: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Queues the calls that wait for reservations to end. Only the first rechecks the balance."""
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    exhausted: bool = False

    @classmethod
    def from_json(cls, id: str, terms: Json) -> Self:
        """The inverse of `to_json`. The result has no usage yet."""
        budget = Budget.of(terms["budget"], "budget")
        return cls(id, budget, StepState(""), terms["holder"], terms["is_share"], terms.get("file"))

    def to_json(self) -> Json:
        budget = self.budget.model_dump(mode="json")
        terms = {"budget": budget, "holder": self.holder, "is_share": self.is_share}
        return terms | {"file": self.file} if self.file else terms

    @property
    def used(self) -> Usage:
        return self.step.usage + self.step.lost

    def hold(self, calls: int, tokens: int, usd: Decimal) -> None:
        """Add a reservation, or with -1 for `calls`, release one."""
        self.calls += calls
        self.held_tokens += calls * tokens
        self.held_usd += calls * usd

    def must_wait(self, input_tokens: int, output_tokens: int, price: Price | None) -> bool:
        """Whether a call does not fit beside those in flight."""
        available = self.output_left(input_tokens, price, output_tokens)
        return self.calls > 0 and available < output_tokens

    def output_left(self, input_tokens: int, price: Price | None, wanted: int) -> int:
        """How many of `wanted` output tokens a call can have; negative if its input is too much."""
        used, available = self.used, wanted
        if self.budget.tokens is not None:
            available = min(
                available, self.budget.tokens - used.tokens - self.held_tokens - input_tokens
            )
        if self.budget.usd is not None:
            if price is None or used.cost_usd is None:
                return -1
            left = self.budget.usd - used.cost_usd - self.held_usd - price.worst(input_tokens, 0)
            if left < 0:
                return -1
            if each := price.worst(input_tokens, 1) - price.worst(input_tokens, 0):
                available = min(available, int(left / each))
        return available

    def exhausted_error(self) -> Failure:
        self.exhausted = True
        used, amounts = self.used, []
        if self.budget.usd is not None:
            spent = "an unknown amount" if used.cost_usd is None else dollars(used.cost_usd)
            amounts.append(f"{spent} of {dollars(self.budget.usd)}")
        if self.budget.tokens is not None:
            amounts.append(f"{used.tokens:,} of {self.budget.tokens:,} tokens")
        if self.cap:
            return self._cap_error(" and ".join(amounts))
        lost = ", with what a crash left reserved" if self.step.lost.tokens else ""
        whose = f'the budget of "{self.holder}"' if self.holder else "the run's budget"
        whose = f'the share of the pool "{self.holder}"' if self.is_share else whose
        remedy = "Resume with a higher one."
        if self.holder:
            where = f"in {self.file}" if self.file else "where it is set"
            remedy = f"Raise it {where}, and resume. A higher budget for the run does not raise it."
        remedy = "Raise the share or the budget, and resume." if self.is_share else remedy
        used_up = f"{' and '.join(amounts)} used{lost}"
        return Failure("budget", f"{whose} cannot cover the next call ({used_up}). {remedy}")

    def _cap_error(self, amounts: str) -> Failure:
        assert self.cap is not None
        window = self.cap.window if isinstance(self.cap.window, str) else f"{self.cap.window:g} s"
        problem = (
            f"the cap on {self.holder} cannot cover the next call ({amounts} used in {window})"
        )
        if self.frees is None:
            return Failure("budget", f"{problem}. Raise it under `budgets`, and resume.")
        first, last = (f"{(iso(each) or '')[:19].replace('T', ' ')} UTC" for each in self.frees)
        some = "" if first == last else f" Some of it is free at {first}."
        return Failure("budget", f"{problem}. All of the cap is free again at {last}.{some}")


@dataclass(frozen=True, slots=True)
class Reservation:
    """What one model attempt needs from its budgets.

    While other calls are in flight, a call starts only if it fits at one token per byte, which no
    tokenizer exceeds, so concurrency cannot overshoot. A lone call may start on the estimate, with
    a lower output cap.
    """

    estimate: int
    wanted: int
    price: Price | None

    def waits_for(self, scopes: Sequence[BudgetScope]) -> BudgetScope | None:
        bound = self.estimate * BYTES_PER_TOKEN
        return next((a for a in scopes if a.must_wait(bound, self.wanted, self.price)), None)

    def cap(self, scopes: Sequence[BudgetScope]) -> tuple[int, BudgetScope]:
        """The largest output that every budget can cover, and the budget that sets this limit."""
        limits = ((a.output_left(self.estimate, self.price, self.wanted), a) for a in scopes)
        return min(limits, key=lambda pair: pair[0])

    def is_met(self, cap: int) -> bool:
        return cap >= min(self.wanted, MIN_OUTPUT)

    def at_most(self, cap: int) -> tuple[int, Decimal]:
        """The tokens and the dollars to reserve."""
        bound = self.estimate * BYTES_PER_TOKEN
        return bound + cap, self.price.worst(bound, cap) if self.price else Decimal(0)
