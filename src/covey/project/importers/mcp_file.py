"""MCP servers as Claude Code, VS Code, Copilot, Cursor and Cline write them."""

import re
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from covey.project.source import Source
from covey.tools.mcp import McpServerSettings, OAuthSettings
from covey.types.errors import ConfigError, unknown
from covey.types.schema import explain
from covey.types.values import Json, map_text

MCP_FILE = ".mcp.json"

_WRAPPERS = ("mcpServers", "servers")
_KEYS = {
    **dict.fromkeys(("serverUrl", "httpUrl"), "url"),
    **dict.fromkeys(("transport", "transportType"), "type"),
    "tool_timeout_sec": "timeout",
}
_TYPES = {"local": "stdio", "streamableHttp": "http", "streamable_http": "http"}
# Only `policy.allow` can skip an approval. The other keys are labels, or tune a server's start.
_IGNORED = (
    *("autoApprove", "alwaysAllow", "trust", "name", "version", "gallery", "dev", "source"),
    *("alwaysLoad", "startup_timeout_sec", "startup_timeout_ms", "connect_timeout"),
)
_OAUTH_KEYS = {
    "clientId": "client_id",
    "clientSecret": "client_secret",
    "redirectUri": "redirect_uri",
    "scope": "scopes",
}
# Cline and Roo Code write seconds, up to an hour. Claude Code and Gemini CLI write milliseconds.
MAX_TIMEOUT_SECONDS = 3600
_UNRESTRICTED = {"tools": ["*"], "disabledTools": [], "disabled": False, "enabled": True}
_EDITORS_VARIABLE = re.compile(r"\$\{(?:(env|input):([\w.-]+)|(workspaceFolder|userHome))\}")


def is_comment(key: str) -> bool:
    return key.startswith(("_comment", "_note", "$schema", "$comment", "//"))


def servers_in(file: Source) -> Source:
    """The part of a file that lists the servers."""
    keys = list(file.value) if isinstance(file.value, dict) else []
    wrappers = [key for key in _WRAPPERS if key in keys]
    if len(wrappers) > 1:
        raise ConfigError(f'{file.at("servers")}: move these under "mcpServers". Keep one list.')
    if wrappers:
        return file.within(wrappers[0])
    if keys == ["mcp"]:
        inner = file.within("mcp")
        if not (isinstance(inner.value, dict) and {"command", "url"} & inner.value.keys()):
            return servers_in(inner)
    if wrong := next((key for key in keys if re.fullmatch(r"(?i)mcp.?servers?", key)), None):
        raise ConfigError(f"{file.at(wrong)}: {unknown('key', wrong, ['mcpServers'])}")
    return file


def with_usable_sign_ins(servers: Source) -> Source:
    """A way to sign in that covey lacks is a warning: one server must not stop the project."""
    if not isinstance(servers.value, dict):
        return servers
    kept, warnings = dict(servers.value), []
    for name, server in servers.value.items():
        if not isinstance(server, dict) or _is_off(server):
            continue
        kept[name] = {k: v for k, v in server.items() if k not in ("oauth", "headersHelper")}
        if server.get("headersHelper"):
            problem = '"headersHelper" has no effect in covey. Put a token in headers.'
            warnings.append(f"{servers.at(name, 'headersHelper')}: {problem}")
        if isinstance(oauth := server.get("oauth"), dict) and oauth.get("enabled") is not False:
            usable, ignored = _oauth(oauth)
            warnings += [
                f'{servers.at(name, "oauth", key)}: "{key}" has no effect in covey.'
                for key in ignored
            ]
            try:
                McpServerSettings.model_validate(_translated(kept[name] | {"oauth": usable}))
            except ValidationError as error:
                if any(each["loc"][:1] not in ((), ("oauth",)) for each in error.errors()):
                    continue  # Another key is wrong, and gets an error of its own.
                problem = f'"oauth" has no effect: {explain(error)}'
                warnings.append(f"{servers.at(name, 'oauth')}: {problem}")
            else:
                kept[name]["oauth"] = usable
    return replace(servers, value=kept, warnings=tuple(warnings))


def _oauth(written: dict[str, Json]) -> tuple[dict[str, Json], list[str]]:
    """The settings under covey's keys, and the keys that covey lacks."""
    given = {
        _OAUTH_KEYS.get(key, key): value
        for key, value in written.items()
        if not (value is None or is_comment(key) or key == "enabled")
    }
    if port := given.pop("callbackPort", None):
        given.setdefault("redirect_uri", f"http://localhost:{port}/callback")
    known = OAuthSettings.known_keys()
    return {k: v for k, v in given.items() if k in known}, [k for k in given if k not in known]


def _in_use(servers: Json) -> Json:
    if not isinstance(servers, dict):
        return {} if servers is None else servers
    return {
        name: _translated(server) if isinstance(server, dict) else server
        for name, server in servers.items()
        if not (is_comment(name) or (name == "inputs" and isinstance(server, list)))
        if not (isinstance(server, dict) and _is_off(server))
    }


def _is_off(server: dict[str, Json]) -> bool:
    return server.get("disabled") is True or server.get("enabled") is False


def _translated(server: dict[str, Json]) -> Json:
    """Converts to covey's keys. A tool list is kept so that it is refused: covey cannot obey it."""
    kept = {
        key if server.get(_KEYS.get(key, key)) is not None else _KEYS.get(key, key): value
        for key, value in server.items()
        if not (value is None or is_comment(key) or key in _IGNORED)
        if _UNRESTRICTED.get(key) != value
    }
    if isinstance(timeout := server.get("timeout"), int | float) and timeout > MAX_TIMEOUT_SECONDS:
        kept["timeout"] = timeout / 1000
    if isinstance(kind := kept.get("type"), str):
        kept["type"] = _TYPES.get(kind, kind)
    return map_text(kept, lambda text: _EDITORS_VARIABLE.sub(_variable, text))


def _variable(found: re.Match[str]) -> str:
    """An editor's prompts become environment variables: `${input:api-key}` is API_KEY."""
    kind, name, place = found.groups()
    if place:
        return "." if place == "workspaceFolder" else "${HOME}"
    return "${" + (name if kind == "env" else re.sub(r"\W", "_", name).upper()) + "}"


Servers = Annotated[dict[str, McpServerSettings], BeforeValidator(_in_use)]


def mcp_servers(value: Any) -> dict[str, McpServerSettings]:
    return {} if value == {} else TypeAdapter(Servers).validate_python(value)
