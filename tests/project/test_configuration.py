"""Settings in the JSON files of other programs, and `.env`."""

import json
import random
from contextlib import suppress
from decimal import Decimal

import pytest

from covey.project.configuration import configuration, read_dotenv
from covey.project.source import parse_commented_json, parse_json, parse_yaml, read_text
from covey.testing import ScriptedModel, call
from covey.types.errors import ConfigError
from tests.emulator import Emulator
from tests.project.support import THEIR_SERVERS, agent, saved_somehow
from tests.support import write_files

TIME = {"time": {"command": "x"}}


@pytest.fixture
def read(tmp_path):
    def keywords(files):
        texts = {k: v if isinstance(v, str | bytes) else json.dumps(v) for k, v in files.items()}
        return configuration(write_files(tmp_path, texts), {})

    return keywords


@pytest.mark.parametrize(
    "value",
    [
        TIME,
        {"mcpServers": TIME, "$schema": "x"},
        {"servers": TIME, "inputs": [{"id": "key"}]},
        {"mcp": {"servers": TIME}},
        TIME | {"_comment": "ours", "inputs": []},
        TIME | {"off": {"disabled": True}, "idle": {"url": "x", "enabled": False}},
        {
            "time": {
                "command": "x",
                "tools": ["*"],
                "autoApprove": [],
                "disabled": False,
                "env": None,
            }
        },
    ],
    ids=json.dumps,
)
def test_forms_of_mcp_json(read, value):
    servers = read({".mcp.json": value})["mcp_servers"]
    assert {name: each.given() for name, each in servers.items()} == TIME


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"type": "local", "command": "x"}, {"type": "stdio", "command": "x"}),
        (
            {"command": "x", "alwaysLoad": True, "startup_timeout_sec": 5, "tool_timeout_sec": 9},
            {"command": "x", "timeout": 9},
        ),
        ({"url": "x", "oauth": False, "headersHelper": "b"}, {"url": "x"}),
        ({"command": "x", "timeout": 30000}, {"command": "x", "timeout": 30}),
        ({"command": "x", "timeout": 3600}, {"command": "x", "timeout": 3600}),
        ({"command": "x", "tool_timeout_sec": 7200}, {"command": "x", "timeout": 7200}),
        ({"command": "x", "timeout": None, "tool_timeout_sec": 9}, {"command": "x", "timeout": 9}),
        ({"transport": "streamableHttp", "serverUrl": "x"}, {"type": "http", "url": "x"}),
        (
            {
                "command": "${workspaceFolder}/x",
                "args": ["${env:a}", "${input:api-key}", "${B:-c}"],
            },
            {"command": "./x", "args": ["${a}", "${API_KEY}", "${B:-c}"]},
        ),
    ],
)
def test_forms_of_a_server(read, written, meant):
    assert read({".mcp.json": {"a": written}})["mcp_servers"]["a"].given() == meant


def test_other_tools_oauth_settings_are_read(read):
    oauth = {"clientId": "a", "callbackPort": 8080, "scopes": "read write", "enabled": True}
    oauth |= {"grant": None}
    server = read({".mcp.json": {"a": {"url": "x", "oauth": oauth}}})["mcp_servers"]["a"]
    assert server.oauth.given() == {
        "client_id": "a",
        "redirect_uri": "http://localhost:8080/callback",
        "scopes": ["read", "write"],
    }


@pytest.mark.parametrize(
    ("written", "warning"),
    [
        ('"headersHelper": "b"', '"headersHelper" has no effect in covey. Put a token in headers.'),
        ('"oauth": {"tokenUrl": "b"}', '"tokenUrl" has no effect in covey.'),
        ('"oauth": {"clientSecret": "b"}', '"oauth" has no effect: oauth: give the client_id'),
    ],
)
async def test_a_way_to_sign_in_that_covey_lacks_is_a_warning(check, written, warning):
    text = '{"mcpServers": {"a": {"url": "${COVEY_TEST_UNSET}",\n' + written + "}}}"
    found = await check({".mcp.json": text})
    assert any(each.startswith(f".mcp.json:2: warning: {warning}") for each in found), found


async def test_oauth_is_not_blamed_for_a_comment_or_for_another_key(check):
    server = '{"url": "x", "timeout": 0, "oauth": {"clientId": "a", "_comment": "b"}}'
    found = await check({".mcp.json": '{"a": ' + server + "}"})
    assert [each for each in found if ".mcp.json" in each] == [
        ".mcp.json:1: error: a.timeout: should be greater than 0"
    ]


async def test_an_unset_variable_is_an_error_only_when_its_server_is_used(load, monkeypatch):
    monkeypatch.delenv("TRACKER_TOKEN", raising=False)
    outcome = await load(THEIR_SERVERS).call_tool("tracker.get_issue")
    assert '"tracker" needs TRACKER_TOKEN, which is not set' in outcome.error.message


def providers(url):
    model = {"id": "m", "contextLength": 9000, "maxOutputTokens": 500, "description": "Ours."}
    model["pricing"] = {"input": 0.003, "output": 0.015}
    lab = {"type": "openai-compatible", "baseURL": url, "apiKeyEnv": "LAB_KEY", "models": [model]}
    presets = {"calm": {"temperature": 0.3, "top_p": 0.4, "description": "Calm."}}
    return {"$schema": "x", "_comment2": "x", "providers": {"lab": lab}, "behaviorPresets": presets}


async def test_a_project_of_the_two_json_files_runs(load):
    execution = {"defaultModel": "lab/m", "defaultBehavior": "calm"}
    with Emulator() as emulator:
        emulator.respond = lambda _: "Done."
        files = {
            "providers-config.json": json.dumps(providers(f"{emulator.url}/v1")),
            "agent-config.json": json.dumps(
                {
                    "execution": execution,
                    "agents": {"directory": "./agents", "additionalDirectories": [".\\team"]},
                    "builtinTools": {"enabled": True, "tools": ["read", "Write"]},
                }
            ),
            ".env": "LAB_KEY=from-the-file",
            "team/a.md": agent("tools: [read, edit, shell, web_fetch]"),
        }
        outcome = await load(files).run("a", "Go.")

    (request,), usage = emulator.requests, outcome.usage
    assert (request.model, request.max_output, request.tools) == ("m", 500, ["read", "edit"])
    assert (request.body["temperature"], request.body["top_p"]) == (0.3, 0.4)
    assert request.headers["authorization"] == "Bearer from-the-file"
    assert usage.cost_usd == Decimal(3 * usage.input_tokens + 15 * usage.output_tokens) / 10**6


@pytest.mark.parametrize(
    "value",
    [
        {"model": "ollama/m", "maxIterations": 7, "maxDepth": 0, "mcpServers": TIME},
        {"defaultModel": "ollama/m", "safety": {"maxIterations": 7, "maxDepth": 0}}
        | {"mcp": {"servers": TIME}},
        {"execution": {"defaultModel": "ollama/m", "maxDepth": 0}, "mcpServers": TIME}
        | {"safetyLimits": {"maxIterations": 7}},
    ],
)
def test_each_place_of_a_key(read, value):
    found = read({"agent-config.json": value})
    assert (found["model"], list(found["mcp_servers"])) == (["ollama/m"], ["time"])
    assert found["limits"].given() == {"iterations": 7, "depth": 0}


def test_covey_yaml_wins_entry_by_entry(read):
    execution = {"defaultModel": "ollama/theirs", "maxIterations": 7, "timeout": 1500}
    found = read(
        {
            "covey.yaml": "model: ollama/ours\nlimits: {iterations: 9}\n"
            "mcp_servers: {a: {command: yaml}}",
            ".mcp.json": {name: {"command": "mcp"} for name in "ab"},
            "agent-config.json": {
                "execution": execution,
                "mcpServers": {name: {"command": "config"} for name in "abc"},
            },
        }
    )
    assert (found["model"], found["limits"].given()) == (
        ["ollama/ours"],
        {"iterations": 9, "timeout": 1.5},
    )
    assert [found["mcp_servers"][name].command for name in "abc"] == ["yaml", "mcp", "config"]


async def test_built_in_providers_keep_their_ways_and_their_retirements(read, refusal):
    usual = {"type": "openai-compatible", "baseURL": "https://api.openai.com/v1/"}
    usual |= {"apiKeyEnv": "OPENAI_API_KEY", "models": [{"id": "gpt-4-turbo"}, {"id": "*"}]}
    text = json.dumps({"providers": {"openai": usual}, "defaultModel": "openai/gpt-4-turbo"})

    openai = read({"providers-config.json": text})["providers"]["openai"]

    assert openai.model_dump(exclude_defaults=True) == {}
    assert "Use openai/gpt-6.2-sol" in await refusal(
        {"providers-config.json": text, "agents/a.md": "."}
    )


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ('{"safety": {\n"maxIterations": "5"}}', ":2: safety.maxIterations: should be a whole"),
        ('{"providers": {"a": {\n"baseURL": "x"}}}', ":2: providers.a.baseURL: should be an add"),
        ('{"providers": {"a": {\n"apiKeyEnv": "sk-1"}}}', ":2: providers.a.apiKeyEnv: should name"),
        ('{"providers": {"a": {}}}', ": providers.a: base_url is required"),
        ('{"model": "gone/m"}', ': model "gone/m": unknown provider'),
        ('{\n"agents": {"directory": "../x"}}', ":2: agents.directory: should be a folder inside"),
        ('{"mcpServers": {\n"a": {}}}', ":2: mcpServers.a: give either command"),
        ("[]", ":1: should be a mapping"),
    ],
)
async def test_mistakes(refusal, check, text, start):
    assert (await refusal({"agent-config.json": text})).startswith(f"agent-config.json{start}")
    (line,) = await check({"agent-config.json": text})
    assert line.replace(" error:", "").startswith(f"agent-config.json{start}")


async def test_check_names_the_keys_without_effect(check):
    text = '{"storage": {},\n"safety": {"maxIteration": 3},\n"apiKeys": {"K": "hush"}}'
    assert await check({"agent-config.json": text}) == [
        f'agent-config.json:{line}: warning: "{key}" has no effect in covey.'
        for line, key in enumerate(["storage", "safety.maxIteration", "apiKeys"], 1)
    ]


@pytest.mark.parametrize("policy", [None, {"allow": ["write"]}])
async def test_no_agent_rewrites_a_file_in_an_added_folder(load, policy):
    files = {"agent-config.json": '{"agents": {"directories": ["team"]}}', "team/a.md": "Work."}
    model = ScriptedModel([call("write", path="team/a.md", content=""), "Done."])
    await load(files, model=model, yes=True, policy=policy).run("a")
    assert "is denied" in model.requests[1].messages[-1].text


TEXTS = [*"\"\\/*,]}#:' é\n", "//", "/*", "*/", "http://x", "word"]


def random_text(chance, pieces=TEXTS):
    return "".join(chance.choices(pieces, k=chance.randint(0, 5)))


def random_value(chance, depth=3):
    kind, size = chance.choice("tnld" if depth else "tn"), range(chance.randint(0, 3))
    if kind == "l":
        return [random_value(chance, depth - 1) for _ in size]
    if kind == "d":
        return {random_text(chance): random_value(chance, depth - 1) for _ in size}
    return random_text(chance) if kind == "t" else chance.choice([None, True, 0, -7, 1.5])


def commented(value, chance):
    def gap():
        remark = random_text(chance, [*"\"\\,]}'", "//", "word"])
        return chance.choice(["", " ", "\n", f"//{remark}\n", f"/* {remark}\n */"])

    if isinstance(value, dict):
        items = [f"{json.dumps(k)}{gap()}:{commented(v, chance)}" for k, v in value.items()]
    elif isinstance(value, list):
        items = [commented(each, chance) for each in value]
    else:
        return f"{gap()}{json.dumps(value, ensure_ascii=False)}{gap()}"
    inside = f",{gap()}".join(items) + chance.choice(["", ","]) * bool(items) + gap()
    return f"{{{inside}}}" if isinstance(value, dict) else f"[{inside}]"


@pytest.mark.parametrize(
    ("parse", "write"),
    [
        (parse_commented_json, commented),
        (parse_json, lambda value, _: json.dumps(value, indent=1, ensure_ascii=False)),
        (parse_yaml, lambda value, _: json.dumps(value, indent=1, ensure_ascii=False)),
    ],
    ids=["commented", "json", "yaml"],
)
def test_random_values_come_back_whole_and_damage_is_a_config_error(tmp_path, parse, write):
    for seed in range(200):
        value = {"key": random_value(chance := random.Random(seed))}
        (path := tmp_path / "file").write_bytes(saved_somehow(text := write(value, chance), chance))
        assert parse(read_text(path, "file"), "file").value == value, seed
        cut = chance.randrange(len(text))
        with suppress(ConfigError):
            parse(text[:cut] + random_text(chance) + text[cut + 1 :], "file")


def test_random_dotenv_files_come_back_whole(tmp_path):
    for seed in range(200):
        chance = random.Random(seed)
        values = {f"NAME_{n}": random_text(chance, [*'"#= é:/', "word"]) for n in range(3)}
        forms = ["{}='{}'", "export {} = '{}' # ours", "\n# A remark\n{}='{}'  "]
        text = "\n".join(chance.choice(forms).format(*pair) for pair in values.items())
        write_files(tmp_path, {".env": saved_somehow(text, chance)})
        assert read_dotenv(tmp_path) == values, seed


@pytest.mark.slow
def test_random_values_in_any_key_are_read_or_refused(read):
    places = [
        *("model", "execution", "safety.maxDepth", "providers.a", "providers.a.models", "mcp"),
        *("mcpServers.a", "mcpServers.a.type", "agents.directories", "tools.builtin", "servers"),
        *("behaviorPresets.a", "providersConfig", "mcp.servers", "builtinTools", "a.transport"),
    ]
    for seed in range(300):
        value = random_value(chance := random.Random(seed), 2)
        for key in reversed(chance.choice(places).split(".")):
            value = {key: value}
        files = {"agent-config.json": {}, ".mcp.json": {}}
        with suppress(ConfigError):
            read(files | {chance.choice(sorted(files)): value})


@pytest.mark.parametrize("value", [True, [{}]], ids=["boolean", "list"])
def test_a_wrapper_that_holds_no_mapping_is_refused(read, value):
    with pytest.raises(ConfigError, match=r"^\.mcp\.json:1: "):
        read({".mcp.json": {"mcp": value}})
