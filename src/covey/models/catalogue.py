"""The limits and features of each model family, inferred from the model's name."""

import re
from dataclasses import dataclass
from typing import Literal

from covey.models.settings import Tier
from covey.types.messages import Effort

# Budgets reserve a call's whole output cap, so the default is well below the models' limits.
DEFAULT_OUTPUT = 32_000
UP_TO_HIGH: tuple[Effort, ...] = ("low", "medium", "high")
EVERY_EFFORT: tuple[Effort, ...] = (*UP_TO_HIGH, "xhigh", "max")

_CLAUDE = re.compile(r"claude-(opus|sonnet|haiku|fable|mythos)-(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)")
_GPT = re.compile(r"(?:^|/)gpt-(\d)(?:\.(\d+))?(?!\d)")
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


@dataclass(frozen=True, slots=True)
class Profile:
    """The defaults describe an open model on a compatible server."""

    family: Literal["claude", "gpt", "gemini", "deepseek", "other"] = "other"
    context: int | None = None
    output_limit: int | None = None
    cache_minimum: int | None = None
    efforts: tuple[Effort, ...] = UP_TO_HIGH
    takes_budget: bool = True
    off: str | None = "none"
    """The API's value for no thinking: empty if that is the default, None if unsupported."""
    sampling: Literal["always", "unless_thinking", "never"] = "always"
    takes_toolsets: bool = False


def profile_of(name: str, *, from_openai: bool = False) -> Profile:
    """`from_openai` marks an OpenAI model with an arbitrary name, such as an Azure deployment."""
    name = name.lower()
    if found := _CLAUDE.search(name):
        return _claude(found[1], (int(found[2]), int(found[3] or 0)))
    if "claude" in name:
        return Profile("claude", cache_minimum=1024, takes_budget=False, off=None, sampling="never")
    if found := _GPT.search(name):
        return _gpt(name, (int(found[1]), int(found[2] or 0)))
    if from_openai:
        return Profile("gpt", cache_minimum=1024, takes_budget=False, sampling="unless_thinking")
    if "gemini" in name:
        return Profile("gemini", off="none" if "2.5-flash" in name else None)
    return Profile("deepseek" if "deepseek" in name else "other")


def _claude(size: str, version: tuple[int, int]) -> Profile:
    if version <= (4, 5):
        return Profile("claude", 200_000, 64_000, 4096, (), off="", sampling="unless_thinking")
    if version == (4, 6):
        minimum = 4096 if size == "opus" else 1024
        efforts: tuple[Effort, ...] = (*UP_TO_HIGH, "max")
        return Profile("claude", 1_000_000, 128_000, minimum, efforts, True, "", "unless_thinking")
    off: str | None = None
    if version < (5, 0):
        off = ""
    elif size == "haiku" or (size in ("opus", "sonnet") and version == (5, 0)):
        off = "disabled"
    elif (size, version) == ("sonnet", (5, 5)):
        off = "between_tools"
    minimum = {(4, 7): 2048, (4, 8): 1024, (5, 0): 1024 if size == "sonnet" else 512}.get(
        version, 512
    )
    return Profile(
        "claude", 1_000_000, 128_000, minimum, EVERY_EFFORT, False, off, "never", version >= (4, 8)
    )


def _gpt(name: str, version: tuple[int, int]) -> Profile:
    if version < (5, 0):
        context, output_limit = (1_000_000, 32_768) if version == (4, 1) else (128_000, 16_384)
        return Profile("gpt", context, output_limit, 1024, (), takes_budget=False, off="")
    if version < (6, 0):
        context, efforts = 400_000, EVERY_EFFORT[: 4 if version >= (5, 2) else 3]
        can_stop = version > (5, 0) and "-pro" not in name and "codex" not in name
    else:
        context, efforts = 1_050_000, EVERY_EFFORT
        can_stop = "terra" in name or "luna" in name
    off = "none" if can_stop else None
    return Profile("gpt", context, 128_000, 1024, efforts, False, off, "unless_thinking")


def sibling(provider: str, name: str, tier: str) -> str:
    """The model of this tier in the same family as `name`, or `name` if none is known."""
    if provider in ("bedrock", "vertex") and (found := _CLAUDE.search(name)) and "/" not in name:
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
