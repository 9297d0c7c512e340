"""What the providers would charge for a request."""

from decimal import Decimal
from typing import NamedTuple

from tests.emulator.script import Seen


class Bill(NamedTuple):
    """In dollars."""

    input: Decimal
    output: Decimal
    input_without_cache: Decimal


# Dollars per million tokens: input, output, cache read, cache write. For prompts under 200,000.
RATES = {
    "claude-sonnet-5-6": ("2", "10", "0.2", "2.5"),
    "claude-haiku-4-5": ("1", "5", "0.1", "1.25"),
    "gpt-6.2-sol": ("2", "10", "0.1", "2.5"),
}


def bill(requests: list[Seen]) -> Bill:
    input = output = without_cache = Decimal(0)
    for seen in requests:
        fresh, said, read, write = (Decimal(rate) / 1_000_000 for rate in RATES[seen.model])
        others = seen.input_tokens - seen.cached_tokens - seen.cache_write_tokens
        input += others * fresh + seen.cached_tokens * read + seen.cache_write_tokens * write
        output += seen.output_tokens * said
        without_cache += seen.input_tokens * fresh
    return Bill(input, output, without_cache)
