"""Each provider's models by tier, and the models that are retired."""

import re

from covey.models.profiles import CLAUDE, profile_of
from covey.models.settings import Tier

_TIERS = {
    "anthropic": {
        "strong": "claude-opus-5-6",
        "standard": "claude-sonnet-5-6",
        "fast": "claude-haiku-5-5",
    },
    "openai": {"strong": "gpt-6.3-astra", "standard": "gpt-6.2-sol", "fast": "gpt-6-luna"},
    "openrouter": {
        "strong": "anthropic/claude-opus-5.5",
        "standard": "anthropic/claude-sonnet-5.5",
        "fast": "anthropic/claude-haiku-5.5",
    },
    "gemini": {
        "strong": "gemini-3.1-pro-preview",
        "standard": "gemini-3.8-flash",
        "fast": "gemini-3.5-flash-lite",
    },
}
_RETIRED = {
    "anthropic": r"claude-(2|3|instant)[\w.-]*|claude-(sonnet|opus)-4(-0)?|claude-sonnet-4-5",
    "openai": r"gpt-4-turbo|gpt-5(-mini)?|o1(-mini|-preview)?|o3(-mini)?|o4-mini",
}
# The first tier that matches wins.
_WORDS_OF_TIERS: dict[Tier, str] = {
    "fast": r"haiku|mini|nano|luna|lite|fast",
    "strong": r"opus|opusplan|fable|mythos|astra|pro",
    "standard": r"sonnet|claude|gpt|o\d|codex|gemini|grok",
}


def sibling(provider: str, name: str, tier: str) -> str:
    """The model of this tier in the same family as `name`, or `name` if none is known."""
    if provider in ("bedrock", "vertex") and (found := CLAUDE.search(name)) and "/" not in name:
        return name[: found.start()] + _TIERS["anthropic"][tier]  # The prefix names a region.
    other = _TIERS.get(provider, {}).get(tier, name)
    return other if profile_of(other).family == profile_of(name).family else name


def tier_of(name: str) -> Tier | None:
    """The tier of another program's model name: `haiku`, `gpt-4o`, `Claude Opus 4.5 (copilot)`."""
    words = re.findall(r"[a-z]+\d*", name.lower())
    fitting = (
        tier
        for tier, pattern in _WORDS_OF_TIERS.items()
        if any(re.fullmatch(rf"({pattern})\d*", word) for word in words)
    )
    return next(fitting, "standard" if " " in name.strip() else None)


def successor(provider: str, name: str) -> str | None:
    """The replacement for a retired model, else None. Clouds retire on their own schedules."""
    undated = re.sub(r"-\d{4}-?\d\d-?\d\d$", "", name)
    if provider not in _RETIRED or not re.fullmatch(_RETIRED[provider], undated):
        return None
    return _TIERS[provider][tier_of(undated) or "standard"]
