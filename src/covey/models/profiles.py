"""What each model accepts, as one table. A model's entry in `covey.yaml` overrides its row."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from covey.types.messages import Effort

Family: TypeAlias = Literal["claude", "gpt", "gemini", "deepseek", "other"]
Sampling: TypeAlias = Literal["always", "unless_thinking", "never"]
ChatSupport: TypeAlias = Literal["full", "no_tools_while_thinking", "none"]

UP_TO_HIGH: tuple[Effort, ...] = ("low", "medium", "high")
UP_TO_XHIGH: tuple[Effort, ...] = (*UP_TO_HIGH, "xhigh")
EVERY_EFFORT: tuple[Effort, ...] = (*UP_TO_XHIGH, "max")
CLAUDE = re.compile(r"claude-(opus|sonnet|haiku|fable|mythos)-(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)")
_GPT = re.compile(r"(?:^|(?<=/))gpt-(\d)(?:\.(\d+))?(?!\d)")


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """The defaults describe an open model on a compatible server."""

    family: Family = "other"
    context: int | None = None
    """The window, for a model that genai-prices does not list."""
    output_limit: int | None = None
    cache_minimum: int | None = None
    efforts: tuple[Effort, ...] = UP_TO_HIGH
    takes_budget: bool = True
    off: str | None = "none"
    """The API's value for `thinking: off`. Empty means to send nothing, and None that the model
    always thinks. Claude's "between_tools" is the least thinking that one model accepts."""
    binds_thinking: bool = False
    """Signed thinking is refused once the tools or the messages before it have changed."""
    sampling: Sampling = "always"
    has_native_toolsets: bool = False
    chat: ChatSupport = "full"
    """What the model can do in the Chat format. Its other requests use the Responses format."""
    inline_refs: bool = False
    """Tools' schemas are sent without `$ref`."""
    user_after_tool: bool = True
    """A user message may directly follow a tool's result."""
    call_id_length: int | None = None
    """The model takes only call ids of exactly this many letters and digits."""


_ALWAYS_THINK_ON_OPENROUTER = (
    r"claude-sonnet-5\.5|claude-\w+-latest|gpt-5\.2-codex|gpt-6\.1-terra-pro|gpt-\w+-latest"
    r"|mistral-large-4|kimi-k2\.7-code|qwen3\.8-(max|2\.4t)|grok-(4\.20-multi|build|latest)"
    r"|glm-(5\.3|latest|flash-latest)|muse-|sonar-(deep|pro-search|reasoning)|step-[35]"
)

# Each pattern is searched in "API:provider/model", where Claude's and GPT's versions always have
# the form 5.0. Every matching row applies, top to bottom. A family's first rows describe its newest
# models, so that a model released later works too.
_TABLE: tuple[tuple[str, dict[str, Any]], ...] = (
    (r"gemini", {"family": "gemini", "off": None}),
    (r"gemini-(2\.5|[3-9])", {"context": 1_048_576}),
    (r"gemini.*(tts|image|live|audio)", {"context": None}),
    (r"gemini-2\.5-flash", {"off": "none"}),
    (r"deepseek", {"family": "deepseek"}),
    (r"^chat:/(deepseek|kimi-k2\.[56])", {"off": "disabled"}),
    (r"grok-(4\.[5-9]|[5-9]|build)|kimi-k(2\.[7-9]|[3-9])|glm-5[-.]3", {"off": None}),
    (r"grok-3-mini|kimi-k[3-9]|glm-5[-.]3", {"efforts": ("low", "high")}),
    (r"mistral-large-(4|latest)", {"off": None}),
    (r"minimax|glm-5[-.]3", {"inline_refs": True}),
    (r"minimax-m(2(?!-her)|3\.1-flash)|deepseek-r1|gpt-oss|magistral|-thinking", {"off": None}),
    (r"magistral-\w+-\d", {"efforts": ()}),
    (r"(mi|magi)stral-(small|medium)-(latest|26|3[-.]5)", {"efforts": ("high",), "off": "none"}),
    (
        r"(mi[snx]|magis|codes|devs|pix|vox|minis)tral",
        {"user_after_tool": False, "call_id_length": 9},
    ),
    (r"kimi-k(2\.[5-9]|[3-9])", {"sampling": "never"}),
    # Claude.
    (r"claude", {"family": "claude", "cache_minimum": 1024, "takes_budget": False}),
    (r"claude", {"off": None, "sampling": "never", "binds_thinking": True}),
    (r"claude-3|claude-[a-z]+-(4\.|5\.0)", {"binds_thinking": False}),
    (r"claude-[a-z]+-\d", {"context": 1_000_000, "output_limit": 128_000, "cache_minimum": 512}),
    (r"claude-[a-z]+-\d", {"efforts": EVERY_EFFORT, "has_native_toolsets": True}),
    (r"claude-haiku-\d|claude-(opus|sonnet)-5\.0", {"off": "disabled"}),
    (r"claude-sonnet-5\.5", {"off": "between_tools"}),
    (r"claude-sonnet-5\.0|claude-[a-z]+-4\.8", {"cache_minimum": 1024}),
    (r"claude-[a-z]+-4\.", {"off": ""}),
    (r"claude-[a-z]+-4\.[0-7]", {"has_native_toolsets": False, "cache_minimum": 2048}),
    (r"claude-[a-z]+-4\.[0-6]", {"takes_budget": True, "sampling": "unless_thinking"}),
    (r"claude-[a-z]+-4\.[0-6]", {"efforts": (*UP_TO_HIGH, "max"), "cache_minimum": 4096}),
    (r"claude-sonnet-4\.6", {"cache_minimum": 1024}),
    (r"claude-[a-z]+-4\.[0-5]", {"context": 200_000, "output_limit": 64_000, "efforts": ()}),
    # GPT. "gpt-?" is an OpenAI model of unknown version, such as an Azure deployment.
    (r"/gpt-[\d?]", {"family": "gpt", "cache_minimum": 1024, "takes_budget": False}),
    (r"/gpt-[5-9?]", {"sampling": "unless_thinking"}),
    (r"/gpt-[5-9]", {"context": 1_050_000, "output_limit": 128_000, "efforts": EVERY_EFFORT}),
    (r"/gpt-[6-9](?!.*(terra|luna))", {"off": None}),
    (r"/gpt-6\.0-sol", {"off": "none"}),
    (r"/gpt-5\.[0-5]|^chat:(?!openrouter/).*/gpt-[5-9]", {"efforts": UP_TO_XHIGH}),
    (r"/gpt-5\.[01]", {"efforts": UP_TO_HIGH}),
    (r"/gpt-5\.([0-3]|4-(mini|nano))", {"context": 400_000}),
    (r"/gpt-5\.0|/gpt-5\.\d+-(pro|chat)|/gpt-5\.[12]-codex", {"off": None}),
    (r"/gpt-5\.\d+-pro", {"efforts": ("medium", "high", "xhigh")}),
    (r"/gpt-5\.0-pro", {"efforts": ("high",)}),
    (r"/gpt-5\.\d+-chat", {"efforts": ("medium",), "context": 128_000, "output_limit": 16_384}),
    (r"/gpt-(5\.[4-9]|[6-9])", {"chat": "no_tools_while_thinking"}),
    (r"/gpt-5\.\d+-(pro|codex)", {"chat": "none"}),
    (r"/gpt-[34]", {"context": 128_000, "output_limit": 16_384}),
    (r"/gpt-[34]|/gpt-5\.0-chat", {"efforts": (), "off": "", "sampling": "always"}),
    (r"/gpt-4\.1", {"context": 1_000_000, "output_limit": 32_768}),
    # OpenRouter translates each request for the model behind it.
    (r":openrouter/", {"chat": "full"}),
    (rf":openrouter/.*({_ALWAYS_THINK_ON_OPENROUTER})", {"off": None}),
)


@lru_cache(1024)
def profile_of(name: str, provider: str = "", api: str = "", *, is_openai: bool = False) -> Profile:
    """`is_openai` says that the server has only OpenAI's models, whatever their names."""
    name = CLAUDE.sub(lambda v: f"claude-{v[1]}-{v[2]}.{v[3] or 0}", name.lower())
    name, is_gpt = _GPT.subn(lambda v: f"gpt-{v[1]}.{v[2] or 0}", name)
    if is_openai and not (is_gpt or "claude" in name):
        name = "gpt-?"
    # A user's own name for a provider says nothing about its models.
    key, profile = f"{api}:{provider if provider == 'openrouter' else ''}/{name}", Profile()
    for pattern, facts in _TABLE:
        if re.search(pattern, key):
            profile = replace(profile, **facts)
    return profile
