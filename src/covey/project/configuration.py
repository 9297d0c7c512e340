"""Reads `covey.yaml`, the JSON files beside it and `.env` into keywords for a runtime."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from covey.guard.sandbox.watch import is_placeholder
from covey.guard.settings import PolicySettings
from covey.models import Models
from covey.models.providers import resolve
from covey.project.importers.claude_settings import CLAUDE_SETTINGS, ClaudeSettings, claude_file
from covey.project.importers.json_settings import JSON_SETTINGS, AgentDefaults, json_settings
from covey.project.importers.mcp_file import MCP_FILE, mcp_servers, servers_in, with_usable_sign_ins
from covey.project.settings import Settings
from covey.project.source import Source, parse_commented_json, parse_yaml, read_text
from covey.types.errors import ConfigError
from covey.types.limits import Limits
from covey.types.secrets import Secrets, is_maskable_alone, is_plain_word
from covey.types.values import Json

_CREDENTIAL = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r":(//[^/:\s]*:([^/\s]+)@[^/:?\s]*)")


def configuration(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Runs none of the project's code. An override replaces its key as a whole."""
    return read_configuration(folder, overrides)[0]


def read_configuration(folder: Path, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], Source]:
    """Returns the runtime's keywords, and a source with the `agents` and `defaults` to load."""
    source = _settings_file(folder)
    servers, others = _mcp_file(folder), [_json_file(name, folder) for name in JSON_SETTINGS]
    files = _SettingsFiles(source, servers, others)
    keywords = _keywords(folder, files.settings, read_dotenv(folder), overrides)
    if folders := files.defaults.folders:
        # An agent that could rewrite its own file could give itself any tool.
        policy = PolicySettings.of(keywords.get("policy"), "policy")
        denied = [*policy.deny, *(f"write({each}/**)" for each in folders)]
        keywords["policy"] = policy.model_copy(update={"deny": denied})
    if not (keywords["env"].get("COVEY_MODEL") or {"model", "providers"} & overrides.keys()):
        _check_models(files, folder)
    return keywords, replace(source, value=files.for_loader())


def read_claude_settings(
    folder: Path, report: Callable[[str], object] | None = None
) -> ClaudeSettings:
    """With `report`, mistakes are reported and skipped, so the result must not be used to run."""
    settings = ClaudeSettings()
    for name in CLAUDE_SETTINGS:
        read = partial(_json_file, name, may_be_blank=True)
        settings.add(
            _read_valid_part(folder, name, read, claude_file, report) if report else read(folder)
        )
    return settings


def read_with_recovery(
    folder: Path, report: Callable[[str], object]
) -> tuple[dict[str, Any], Source]:
    """Reports each mistake and skips it, so the returned keywords must not be used to run.

    The source is `covey.yaml`, with its agents and the names of its models and servers as the
    value. Each agent, provider, server and behavior that has a mistake is left out.
    """
    source = _read_valid_part(folder, "covey.y*ml", _settings_file, _settings, report)
    servers = _read_valid_part(folder, MCP_FILE, _mcp_file, mcp_servers, report)
    others = [
        _read_valid_part(folder, name, partial(_json_file, name), json_settings, report)
        for name in JSON_SETTINGS
    ]
    dotenv = {}
    try:
        dotenv = read_dotenv(folder)
    except ConfigError as error:
        report(str(error))
    files = _SettingsFiles(source, servers, others)
    settings, lost = files.settings, {word for s in (source, servers, *others) for word in s.lost}
    for name, mistake in _provider_mistakes(files):
        if name not in lost:  # Otherwise the cause has been reported already.
            report(mistake)
        lost.add(name)
    providers = {name: each for name, each in settings.providers.items() if name not in lost}
    settings = settings.model_copy(update={"providers": providers})
    keywords = _keywords(folder, settings, dotenv, {})
    keywords["mcp_servers"] = {k: v for k, v in keywords["mcp_servers"].items() if k not in lost}
    value = files.for_loader()
    return keywords, replace(source, value=value, lost=frozenset(lost), warnings=files.warnings)


class _SettingsFiles:
    """The settings files, merged. `covey.yaml` wins, entry by entry."""

    def __init__(self, main: Source, servers: Source, others: list[Source]) -> None:
        self._main = main
        own = main.checked(_settings)
        read = [(each, each.checked(json_settings)) for each in others]
        ignored = (text for source, each in read for text in each.ignored_key_warnings(source))
        self.warnings = (*servers.warnings, *ignored)
        self.defaults = AgentDefaults.of(each for _, each in read)
        layers = [(source.name, each.keywords()) for source, each in read]
        layers.append((servers.name, {"mcp_servers": servers.checked(mcp_servers)}))
        self.elsewhere: dict[tuple[str, str], str] = {}
        """The file of each model, provider and server that is not from `covey.yaml`."""
        given = own.given()
        for file, keywords in reversed(layers):
            for key, below in keywords.items():
                self._merge_under(given, key, below, file)
        self.settings = own.model_copy(update=given)

    def _merge_under(self, given: dict[str, Any], key: str, below: Any, file: str) -> None:
        if isinstance(below, Limits):
            given[key] = below.overlaid(given.get(key))
        elif isinstance(below, dict):
            above = given.get(key, {})
            self.elsewhere |= {(key, name): file for name in below if name not in above}
            given[key] = below | above
        elif key not in given:
            self.elsewhere |= {(key, name): file for name in below}
            given[key] = below

    def at(self, key: str, name: str) -> str:
        place = self.settings.model.index(name) if key == "model" else name
        return self.elsewhere.get((key, name)) or self._main.at(key, place)

    def for_loader(self) -> dict[str, Json]:
        """What the loader and the checks need to know of the settings files."""
        keys = ("agents", "pools", "strategies", "model")
        own = {key: getattr(self.settings, key) for key in keys}
        return own | {"defaults": self.defaults, "elsewhere": self.elsewhere}


def _read_valid_part(
    folder: Path,
    pattern: str,
    read: Callable[[Path], Source],
    validate: Callable[[Json], object],
    report: Callable[[str], object],
) -> Source:
    try:
        source = read(folder)
    except ConfigError as error:
        report(str(error))
    else:
        if rest := source.without_mistakes(validate, report):
            return replace(rest, lost=rest.lost.union(_changed_keys(source.value, rest.value)))
    words: set[str] = set()
    for path in folder.glob(f"*{pattern}*"):
        with suppress(ConfigError):
            words.update(re.findall(r"([\w.-]+)[\"']?\s*:", read_text(path, path.name)))
    return Source(pattern, {}, lost=frozenset(words))


def _changed_keys(before: Json, after: Json) -> Iterator[str]:
    """The keys on the path to each value that error recovery changed."""
    if isinstance(before, dict) and before != after:
        for key, value in before.items():
            if (now := after.get(key) if isinstance(after, dict) else None) != value:
                yield from (key, *_changed_keys(value, now))


def _settings(value: Json) -> Settings:
    return Settings.model_validate(_without_blanks(value))


def _keywords(
    folder: Path, settings: Settings, dotenv: dict[str, str], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    env = dotenv | dict(os.environ if overrides.get("env") is None else overrides["env"])
    keywords = settings.given()
    keywords.pop("agents", None)
    if env.get("COVEY_MODEL"):
        keywords.pop("model", None)
    by_name = (value for name, value in dotenv.items() if _CREDENTIAL.search(name))
    logins = (found for value in dotenv.values() for found in _URL_PASSWORD.findall(value))
    in_urls = [password if is_maskable_alone(password) else login for login, password in logins]
    candidates = [*by_name, *in_urls, *map(unquote, in_urls)]
    credentials = [value for value in candidates if not is_plain_word(value)]
    secrets = [*credentials, *overrides.get("secrets", ())]
    given = {key: value for key, value in overrides.items() if value is not None}
    return keywords | given | {"folder": folder, "env": env, "secrets": secrets}


def read_dotenv(folder: Path) -> dict[str, str]:
    # A directory called `.env` is a virtual environment.
    if not os.path.lexists(path := folder / ".env") or path.is_dir():
        return {}
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    text = read_text(path, ".env")
    for binding in parse_stream(io.StringIO(text)):
        # A name by itself is how Docker passes a variable on.
        name = r"[A-Za-z_]\w*" if binding.value is None else r"[\w.-]+"
        curly = (binding.value or "").startswith(("\u201c", "\u2018"))
        if binding.error or curly or not (binding.key is None or re.fullmatch(name, binding.key)):
            written, line = binding.original
            line += written[: len(written) - len(written.lstrip())].count("\n")
            raise ConfigError(
                f".env:{line}: should be NAME=value, with any quotes straight and closed. "
                "Correct the line, or start it with #."
            )
    values = dotenv_values(stream=io.StringIO(text))
    return {name: value for name, value in values.items() if value is not None}


def _settings_file(folder: Path) -> Source:
    found = [name for name in ("covey.yaml", "covey.yml") if _exists(folder / name)]
    if len(found) > 1:
        raise ConfigError("there is both a covey.yaml and a covey.yml. Keep one.")
    if not found:
        for misnamed in ("covey.yaml.txt", ".covey.yaml"):
            if (folder / misnamed).exists():
                raise ConfigError(f"{misnamed}: this file is not read. Rename it to covey.yaml.")
        return Source("covey.yaml", None)
    return parse_yaml(read_text(folder / found[0], found[0]), found[0])


def _exists(path: Path) -> bool:
    """A dangling link counts, or the project would run without its policy and its budget."""
    return os.path.lexists(path) and not is_placeholder(path)


def _without_blanks(value: Any) -> Any:
    """A key whose entries are all commented out counts as absent."""
    if not isinstance(value, dict):
        return {} if value is None else value
    if isinstance(policy := value.get("policy"), dict):
        known = PolicySettings.model_fields
        policy = {k: v for k, v in policy.items() if v is not None or k not in known}
        value = value | {"policy": policy}
    return {k: v for k, v in value.items() if v is not None or k not in Settings.model_fields}


def _mcp_file(folder: Path) -> Source:
    return with_usable_sign_ins(servers_in(_json_file(MCP_FILE, folder)))


def _json_file(name: str, folder: Path, *, may_be_blank: bool = False) -> Source:
    text = read_text(path, name) if _exists(path := folder / name) else None
    if text is None or (may_be_blank and not text.strip()):
        return Source(name, {})
    return parse_commented_json(text, name)


def _provider_mistakes(files: _SettingsFiles) -> Iterator[tuple[str, str]]:
    """The name of each provider that has a mistake, and the message with its file and line."""
    for name, provider in files.settings.providers.items():
        try:
            resolve({name: provider}, {}, {})
        except ConfigError as error:
            yield name, f"{files.at('providers', name)}: {error}"


def _check_models(files: _SettingsFiles, folder: Path) -> None:
    if mistakes := [message for _, message in _provider_mistakes(files)]:
        raise ConfigError(mistakes[0])
    models = Models(files.settings.providers, {}, {}, Secrets(), folder)
    for name in files.settings.model:
        try:
            models.get(name)
        except ConfigError as error:
            raise ConfigError(f"{files.at('model', name)}: {error}") from None
