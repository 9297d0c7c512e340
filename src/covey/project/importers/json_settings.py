"""`agent-config.json` and `providers-config.json`, from agent-orchestration-system.

That program accepts any key in either file, and has had several places for some keys.
"""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)
from pydantic.alias_generators import to_camel

from covey.agents.model import Behavior, Temperature, TopP
from covey.models.catalogue import successor
from covey.models.providers import BUILT_IN
from covey.models.settings import Api, ModelSettings, ProviderSettings
from covey.project.discovery import AGENT_FOLDERS
from covey.project.importers.mcp_file import Servers, is_comment
from covey.project.source import Source
from covey.types.errors import ConfigError
from covey.types.limits import Count, Dollars, Limits, Seconds
from covey.types.schema import Place, dotted

JSON_SETTINGS = ("providers-config.json", "agent-config.json")
"""The later file wins."""

_LABELS = ("description", "examples", "className", "dynamicModels", "capabilities")
# covey's equivalents of each tool of agent-orchestration-system.
_BUILT_IN_TOOLS = {
    "read": ["read"],
    "write": ["write", "edit"],
    "list": ["list", "glob"],
    "grep": ["grep"],
    "shell": ["shell", "code_exec"],
    "delegate": ["delegate"],
    "task": ["delegate"],
    "todowrite": ["todowrite"],
    "web_fetch": ["web_fetch"],
    "web_search": ["web_search"],
}


class _Part(BaseModel):
    """Keys that covey does not use are kept, for `covey check` to warn about."""

    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        defer_build=True,
        alias_generator=to_camel,
        validate_by_name=True,
    )

    def ignored_keys(self, place: Place = ()) -> Iterator[Place]:
        extra = self.model_extra or {}
        yield from ((*place, key) for key in extra if not (is_comment(key) or key in _LABELS))
        for name in self.model_fields_set - extra.keys():
            value, here = getattr(self, name), (*place, to_camel(name))
            below = dict(enumerate(value)) if isinstance(value, list) else value
            if isinstance(value, _Part):
                yield from value.ignored_keys(here)
            for key, each in below.items() if isinstance(below, dict) else ():
                yield from each.ignored_keys((*here, key)) if isinstance(each, _Part) else ()


class _Pricing(_Part):
    """Per thousand tokens."""

    input: Dollars
    output: Dollars


class _Model(_Part):
    id: str
    context_length: Count | None = None
    max_output_tokens: Count | None = None
    pricing: _Pricing | None = None

    def settings(self) -> ModelSettings:
        price = self.pricing
        return ModelSettings(
            context=self.context_length,
            max_output=self.max_output_tokens,
            input_usd=price.input * Decimal(1000) if price else None,
            output_usd=price.output * Decimal(1000) if price else None,
        )


class _Provider(_Part):
    type: Literal["native", "openai-compatible"] | None = None
    base_url: str | None = Field(None, validation_alias=AliasChoices("baseURL", "baseUrl"))
    api_key_env: str | None = None
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    models: list[_Model] = Field(default_factory=list)

    @field_validator("base_url", "api_key_env")
    @classmethod
    def _as_in_covey_yaml(cls, given: str | None, info: ValidationInfo) -> str | None:
        try:
            ProviderSettings.of({str(info.field_name): given}, "")
        except ConfigError as error:
            raise ValueError(str(error).partition(f"{info.field_name}: ")[2]) from None
        return given

    def settings(self, name: str) -> ProviderSettings:
        """Omits values that only repeat a built-in provider's, so that covey's defaults apply."""
        known = next((each for each in BUILT_IN if each.name == name), None)
        has_default_url = known and (self.base_url or known.url).rstrip("/") == known.url
        has_default_key = known and self.api_key_env in known.key_variables
        native: Api = known.api if known else "anthropic"
        listed = (each for each in self.models if each.id != "*" and not successor(name, each.id))
        api: Api = native if self.type == "native" else "chat"
        return ProviderSettings(
            api=api if self.type and not has_default_url else None,
            base_url=None if has_default_url else self.base_url,
            api_key_env=None if has_default_key else self.api_key_env,
            headers=self.headers,
            models={each.id: each.settings() for each in listed},
        )


class _Preset(_Part):
    temperature: Temperature | None = None
    top_p: TopP | None = None


class _Execution(_Part):
    """Times are in milliseconds."""

    model: str | None = None
    default_model: str | None = None
    default_behavior: str | None = None
    max_iterations: Count | None = None
    max_depth: Annotated[int, Field(ge=0, strict=True)] | None = None
    timeout: Seconds | None = None


class _Tools(_Part):
    enabled: bool = True
    tools: list[str] | None = Field(None, validation_alias=AliasChoices("tools", "builtin"))
    default_timeout_ms: Seconds | None = None


def _inside(path: str) -> str:
    normal = posixpath.normpath(path.replace("\\", "/"))
    if normal.partition("/")[0] in ("", ".", "..", "~") or ":" in normal:
        raise ValueError("should be a folder inside the project. Link any other into agents/.")
    return normal


_Folder = Annotated[str, AfterValidator(_inside)]


class _Agents(_Part):
    directory: _Folder | None = None
    directories: list[_Folder] = Field(default_factory=list)
    additional_directories: list[_Folder] = Field(default_factory=list)


class _Mcp(_Part):
    servers: Servers = Field(default_factory=dict)


class _Catalogue(_Part):
    providers: dict[str, _Provider] = Field(default_factory=dict)
    behavior_presets: dict[str, _Preset] = Field(default_factory=dict)


class JsonSettings(_Execution, _Catalogue):
    providers_config: _Catalogue | None = None
    execution: _Execution | None = None
    safety: _Execution | None = None
    safety_limits: _Execution | None = None
    mcp_servers: Servers = Field(default_factory=dict)
    mcp: _Mcp | None = None
    agents: _Agents | None = None
    tools: _Tools | None = None
    builtin_tools: _Tools | None = None

    def keywords(self) -> dict[str, Any]:
        """The values that the file sets, under the keys that `Settings` uses."""
        catalogues = [each for each in (self.providers_config, self) if each]
        presets = {name: each for c in catalogues for name, each in c.behavior_presets.items()}
        model = self.find("model") or self.find("default_model")
        timeout, call_timeout = self.find("timeout"), self.find("default_timeout_ms")
        limits = {
            "iterations": self.find("max_iterations"),
            "depth": self.find("max_depth"),
            "timeout": timeout and timeout / 1000,
            "call_timeout": call_timeout and call_timeout / 1000,
        }
        limits = {key: value for key, value in limits.items() if value is not None}
        sampling = {*Behavior.model_fields}
        keywords = {
            "model": model and [model],
            "providers": {n: p.settings(n) for c in catalogues for n, p in c.providers.items()},
            "behaviors": {
                name: Behavior(**each.model_dump(include=sampling, exclude_none=True))
                for name, each in presets.items()
            },
            "limits": limits and Limits(**limits),
            "mcp_servers": (self.mcp.servers if self.mcp else {}) | self.mcp_servers,
        }
        return {key: value for key, value in keywords.items() if value}

    def find(self, key: str) -> Any:
        """The value of a key, in whichever section it is."""
        sections = (self, self.execution, self.safety, self.safety_limits, self.tools)
        values = (vars(each).get(key) for each in sections if each)
        return next((value for value in values if value is not None), None)

    def ignored_key_warnings(self, source: Source) -> Iterator[str]:
        for place in sorted(self.ignored_keys(), key=dotted):
            yield f'{source.at(*place)}: "{dotted(place)}" has no effect in covey.'


def json_settings(value: Any) -> JsonSettings:
    """Building the validator takes a while, and most projects have neither file."""
    return JsonSettings.model_construct() if value == {} else JsonSettings.model_validate(value)


@dataclass(frozen=True, slots=True)
class AgentDefaults:
    """What these files say about Markdown agents."""

    folders: Sequence[str] = ()
    behavior: str | None = None
    disallowed_tools: Sequence[str] = ()

    @classmethod
    def of(cls, files: Iterable[JsonSettings]) -> Self:
        folders, behavior, disallowed = [], None, []
        for file in files:
            if agents := file.agents:
                folders += [agents.directory, *agents.directories, *agents.additional_directories]
            behavior = file.find("default_behavior") or behavior
            for tools in filter(None, (file.tools, file.builtin_tools)):
                disallowed += _disabled_tools(tools.tools if tools.enabled else [])
        more = [each for each in dict.fromkeys(folders) if each and not _is_default_folder(each)]
        # Naming the default behavior would send its sampling to models that otherwise get none.
        return cls(more, None if behavior == "balanced" else behavior, disallowed)


def _is_default_folder(folder: str) -> bool:
    return any(f"{folder}/".startswith(f"{default}/") for default in AGENT_FOLDERS)


def _disabled_tools(enabled: list[str] | None) -> list[str]:
    if enabled is None:
        return []
    kept = {tool for name in enabled for tool in _BUILT_IN_TOOLS.get(name.lower(), ())}
    every = dict.fromkeys(tool for tools in _BUILT_IN_TOOLS.values() for tool in tools)
    return [tool for tool in every if tool not in kept]
