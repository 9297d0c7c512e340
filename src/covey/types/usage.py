"""Tokens and what they cost, in exact decimals."""

from dataclasses import dataclass, replace
from decimal import Decimal

from covey.types.values import Json

MILLION = 1_000_000


@dataclass(frozen=True, slots=True)
class Usage:
    """`input_tokens` includes those read from and written to the provider's cache.

    `cost_usd` is None if any call had no known price. `saved_usd` is what caching saved, less what
    writing to the cache cost extra, so it can be negative.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: Decimal | None = None
    saved_usd: Decimal = Decimal(0)
    reasoning_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        if self is NOTHING:
            return other
        mine, theirs = self.cost_usd, other.cost_usd
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            None if mine is None or theirs is None else mine + theirs,
            self.saved_usd + other.saved_usd,
            self.reasoning_tokens + other.reasoning_tokens,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return self + Usage(
            -other.input_tokens,
            -other.output_tokens,
            -other.cached_tokens,
            -other.cache_write_tokens,
            other.cost_usd and -other.cost_usd,
            -other.saved_usd,
            -other.reasoning_tokens,
        )

    def to_json(self) -> Json:
        known = self.cost_usd is not None
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cached_tokens": self.cached_tokens,
            "cache_write_tokens": self.cache_write_tokens,
            "cost_usd": None if self.cost_usd is None else float(self.cost_usd),
            "saved_usd": float(self.saved_usd) if known else None,
        }


NOTHING = Usage(cost_usd=Decimal(0))


@dataclass(frozen=True, slots=True)
class Price:
    """Dollars per million tokens.

    `tiers` are (threshold, price) pairs in rising order: a prompt of more tokens than a threshold
    pays that price for the whole call.
    """

    input: Decimal
    output: Decimal
    cache_read: Decimal | None = None
    cache_write: Decimal | None = None
    tiers: tuple[tuple[int, "Price"], ...] = ()

    def at(self, input_tokens: int) -> "Price":
        return next((p for start, p in reversed(self.tiers) if input_tokens > start), self)

    def charge(self, usage: Usage) -> Usage:
        """`usage` with its cost and saving. A cost that the provider reported is kept."""
        price = self.at(usage.input_tokens)
        saved = Decimal(0)
        if price.cache_read is not None:
            saved += usage.cached_tokens * (price.input - price.cache_read)
        if price.cache_write is not None:
            saved += usage.cache_write_tokens * (price.input - price.cache_write)
        listed = usage.input_tokens * price.input + usage.output_tokens * price.output - saved
        cost = listed / MILLION if usage.cost_usd is None else usage.cost_usd
        return replace(usage, cost_usd=cost, saved_usd=saved / MILLION)

    def worst(self, input_tokens: int, output_tokens: int) -> Decimal:
        """The most that a call can cost: none of it read from the cache, all of it written."""
        price = self.at(input_tokens)
        per_input = max(price.input, price.cache_write or price.input)
        return (input_tokens * per_input + output_tokens * price.output) / MILLION


def dollars(amount: Decimal) -> str:
    """Cents for ordinary sums, and enough digits to tell small ones apart."""
    if not amount or abs(amount) >= 1:
        return f"${amount:,.2f}"
    return f"${amount:.{max(4, 1 - amount.adjusted())}f}"
