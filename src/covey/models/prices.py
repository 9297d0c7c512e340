"""A model's price and window, as configured or as genai-prices lists them."""

import re
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from covey.models.providers import Provider
from covey.types.usage import Price

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

FREE = Price(Decimal(0), Decimal(0))
# Input, output, cache read and cache write, for models newer than genai-prices' data.
_UNLISTED = {
    r"claude-opus-5[-.]6(?!\d|-fast)": ("4", "20", "0.2", "5"),
    r"claude-sonnet-5[-.]6(?!\d)": ("2", "10", "0.2", "2.5"),
}
_REGIONAL_PREMIUM = Decimal("1.1")


def price_of(provider: Provider, name: str) -> Price | None:
    given = provider.models.get(name)
    if given and given.input_usd is not None and given.output_usd is not None:
        return Price(given.input_usd, given.output_usd, given.cached_usd)
    if provider.name in ("local", "ollama"):
        return FREE
    if not provider.price_list:
        return None
    if provider.name == "openrouter":
        if name.endswith(":nitro"):  # It may be billed at priority rates.
            return None
        if name.endswith(":free"):
            return FREE
        name = name.removesuffix(":floor")
    for pattern, rates in _UNLISTED.items():
        if re.search(pattern, name):
            regional = provider.name == "bedrock" and "global." not in name
            a, b, c, d = (Decimal(rate) * (_REGIONAL_PREMIUM if regional else 1) for rate in rates)
            return Price(a, b, c, d)
    return _listed(provider.price_list, name)


def window_of(provider: Provider, name: str) -> int | None:
    """A server of the user's own may be a provider that genai-prices knows by its address."""
    if provider.price_list:
        entry = _entry(name, provider_id=provider.price_list)
    elif provider.address.startswith("https:"):
        entry = _entry(name, provider_api_url=provider.address)
    else:
        return None
    return entry.model.context_window if entry else None


def _entry(name: str, **provider: Any) -> "PriceCalculation | None":
    from genai_prices import Usage, calc_price

    try:
        found: PriceCalculation = calc_price(Usage(), name, **provider)
    except LookupError:
        return None
    return found


def _listed(price_list: str, name: str) -> Price | None:
    if (entry := _entry(name, provider_id=price_list)) is None:
        return None
    listed = entry.model_price
    if listed.input_mtok is None or listed.output_mtok is None:
        return None
    rates = (listed.input_mtok, listed.output_mtok, listed.cache_read_mtok, listed.cache_write_mtok)
    starts = sorted({tier.start for rate in rates for tier in getattr(rate, "tiers", ())})

    def above(start: int, tiers: tuple[tuple[int, Price], ...] = ()) -> Price:
        a, b, c, d = (_rate_above(rate, start) for rate in rates)
        return Price(a, b, c, d, tiers)

    return above(-1, tuple((start, above(start)) for start in starts))


def _rate_above(rate: Any, start: int) -> Any:
    if rate is None or isinstance(rate, Decimal):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if tier.start <= start), rate.base)
