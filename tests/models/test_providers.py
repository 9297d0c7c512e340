"""Names, keys, addresses and prices."""

import subprocess
import sys
from decimal import Decimal

import pytest

from covey.execution.protocols import Model
from covey.models import BLOCK_VARIABLE, NO_MODEL, ProviderSettings
from covey.types.errors import ConfigError, ModelError
from covey.types.usage import Price
from tests.emulator import Say
from tests.models.support import BEDROCK, CLAUDE, GPT, OPEN, ROUTED


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("antropic/claude-sonnet-5-6", 'Did you mean "anthropic"'),
        ("claude-sonnet-5-6", 'Did you mean "anthropic/claude-sonnet-5-6"'),
        ("model.gguf", 'Did you mean "local/model.gguf"'),
        ("openai/", 'as in "openai/gpt-6.2-sol"'),
        ("qwen3", "The providers are anthropic, openai"),
    ],
)
async def test_a_bad_name_gets_a_suggestion(caller, name, remedy):
    with pytest.raises(ConfigError, match=remedy):
        caller.models.get(name)


@pytest.mark.parametrize(
    ("name", "env", "remedy"),
    [
        (CLAUDE, {"OPENAI_API_KEY": "not-this-one"}, "set ANTHROPIC_API_KEY"),
        (CLAUDE, {"ANTHROPIC_API_KEY": "two\nlines"}, "line break"),
        (CLAUDE, {"ANTHROPIC_BASE_URL": "proxy"}, "set ANTHROPIC_BASE_URL to an address"),
        ("anthropic/claude-sonnet-4-5-20250929", {}, "retired. Use anthropic/claude-sonnet-5-6"),
        ("openai/o3-mini", {}, "retired. Use openai/gpt-6-luna"),
        ("azure/mine", {"AZURE_OPENAI_API_KEY": "k"}, "set AZURE_OPENAI_ENDPOINT"),
        (BEDROCK, {}, "set AWS_REGION"),
        ("vertex/claude-opus-5-6", {}, "set ANTHROPIC_VERTEX_PROJECT_ID"),
        ("local/missing.gguf", {}, "there is no file"),
        ("local/ggml-org/some-GGUF:Q8_0", {"PATH": "/nowhere"}, "install llama.cpp"),
    ],
)
async def test_a_model_that_cannot_be_called_exists_and_says_why(caller, name, env, remedy):
    models = caller.build(env=env)
    assert isinstance(models.get(name), Model)
    assert models.get(name) is models.get(name)
    with pytest.raises(ConfigError, match=remedy):
        models.require(name)


async def test_a_missing_extra_is_named(caller, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(ConfigError, match="its bedrock extra"):
        caller.models.require(BEDROCK)


async def test_a_named_key_must_be_set_before_any_call(caller, emulator):
    caller.build({"lab": {"base_url": f"{emulator.url}/v1", "api_key_env": "LAB_KEY"}})
    with pytest.raises(ConfigError, match="set LAB_KEY"):
        await caller.ask(OPEN)


async def test_a_test_can_block_every_provider(caller, monkeypatch):
    monkeypatch.setenv(BLOCK_VARIABLE, "1")
    with pytest.raises(ConfigError, match="blocked in this test"):
        await caller.ask(OPEN)


@pytest.mark.parametrize(
    ("providers", "problem"),
    [
        ({"lab": {}}, "providers.lab: base_url is required"),
        ({"a/b": {}}, 'no "/"'),
        ({"lab": {"base_url": "example.test:80"}}, "should be an address"),
        ({"lab": {"baseurl": "x"}}, 'Did you mean "base_url"'),
        ({"openai": {"api_key_env": "sk-MARKER"}}, "not hold a key$"),
        ({"openai": {"models": {"m": {"input_usd": 1}}}}, "both input_usd and output_usd"),
        ({"bedrock": {"api": "chat"}}, "speaks only anthropic"),
    ],
)
async def test_mistakes_in_settings(caller, providers, problem):
    with pytest.raises(ConfigError, match=problem):
        caller.build(providers)


def test_settings_do_not_print_secrets():
    settings = ProviderSettings(base_url="http://a:MARKER@example.test", headers={"a": "MARKER"})
    assert "MARKER" not in repr(settings)


@pytest.mark.parametrize(
    ("keys", "sent"),
    [
        ({}, "from-env"),
        ({"openai": "by-name"}, "by-name"),
        ({"OPENAI_API_KEY": "by-var"}, "by-var"),
    ],
)
async def test_keys_in_code_beat_the_environment(caller, emulator, keys, sent):
    caller.build(
        {}, {"OPENAI_BASE_URL": f"{emulator.url}/v1", "OPENAI_API_KEY": "from-env\n"}, keys
    )
    assert (await caller.sent(GPT)).headers["authorization"] == f"Bearer {sent}"


async def test_an_entry_changes_only_what_it_sets(caller, emulator):
    env = {"OPENAI_BASE_URL": f"{emulator.url}/v1", "OPENAI_API_KEY": "from-env"}
    caller.build({"openai": {"api": "chat"}}, env)
    seen = await caller.sent(GPT)
    assert (seen.api, seen.headers["authorization"]) == ("chat", "Bearer from-env")


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize("key", [None, "the-labs-own"])
async def test_one_providers_credentials_never_reach_another(
    caller, emulator, monkeypatch, api, key
):
    env = {
        "OPENAI_API_KEY": "MARKER-1",
        "OPENAI_ADMIN_KEY": "MARKER-2",
        "OPENAI_ORG_ID": "MARKER-3",
        "OPENAI_PROJECT_ID": "MARKER-4",
        "OPENAI_CUSTOM_HEADERS": "X-Gate: MARKER-5\nAuthorization: MARKER-6",
        "ANTHROPIC_API_KEY": "MARKER-7",
        "ANTHROPIC_AUTH_TOKEN": "MARKER-8",
        "ANTHROPIC_CUSTOM_HEADERS": "X-Gate: MARKER-9",
        "OPENAI_BASE_URL": f"{emulator.url}/v1",
        "ANTHROPIC_BASE_URL": emulator.url,
    }
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    caller.build({"lab": {"api": api, "base_url": f"{emulator.url}/v1"}}, env, {"lab": key or ""})

    headers = (await caller.sent(OPEN)).headers
    assert "MARKER" not in str(headers)
    assert headers.get("authorization") == (key and f"Bearer {key}")
    assert (await caller.sent(GPT)).headers["openai-organization"] == "MARKER-3"
    assert (await caller.sent(CLAUDE)).headers["x-gate"] == "MARKER-9"


async def test_a_wrong_key_names_its_variable(caller, emulator):
    emulator.key = "the-right-one"
    with pytest.raises(ModelError, match=r"provided: \[redacted\].*Check ANTHROPIC_API_KEY"):
        await caller.ask(CLAUDE)


async def test_the_clouds_paths_and_credentials(caller):
    azure, vertex = await caller.sent("azure/mine"), await caller.sent("vertex/claude-opus-5-6")
    assert (azure.path, azure.headers["api-key"]) == ("/openai/v1/responses", "key-for-azure")
    assert vertex.path == (
        "/v1/projects/demo/locations/global/publishers/anthropic/models/"
        "claude-opus-5-6:streamRawPredict"
    )
    assert vertex.headers["authorization"] == "Bearer key-for-vertex"
    assert (await caller.sent(BEDROCK)).headers["authorization"] == "Bearer key-for-bedrock"


async def test_bedrock_signs_with_the_given_aws_keys(caller, emulator, monkeypatch):
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK", raising=False)
    env = {
        "AWS_ACCESS_KEY_ID": "AKIAFAKE",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_REGION": "eu-west-1",
    }
    caller.build(env=env | {"ANTHROPIC_BEDROCK_BASE_URL": emulator.url})
    signature = (await caller.sent(BEDROCK)).headers["authorization"]
    assert signature.startswith("AWS4-HMAC-SHA256 Credential=AKIAFAKE/")
    assert "/eu-west-1/bedrock/" in signature


async def test_ollamas_own_variable_is_honoured(caller, emulator):
    caller.build(env={"OLLAMA_HOST": emulator.url.removeprefix("http://")})
    assert (await caller.sent("ollama/qwen3:8b")).path == "/v1/chat/completions"


async def test_every_key_is_a_secret_from_the_start(caller):
    names = ["GEMINI_API_KEY", "OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "OTHER_KEY"]
    env = {name: f"value-of-{name}" for name in names}
    caller.build({"openai": {"api_key_env": "OTHER_KEY"}}, env, {"openai": "given-in-code"})
    assert set(caller.secrets.redact(" ".join([*env.values(), "given-in-code"])).split()) == {
        "[redacted]"
    }


async def test_the_default_is_of_the_first_provider_with_a_key(caller):
    assert caller.build(env={"ANTHROPIC_API_KEY": " "}).default() is None
    assert caller.build(env={"GEMINI_API_KEY": "k", "OPENAI_API_KEY": "k"}).default() == GPT
    for word in NO_MODEL.replace(",", " ").replace(".\n", " ").split():
        if word.endswith("_API_KEY"):
            models = caller.build(env={word: "k"})
            models.require(models.default())
            assert models.get(models.default()).price.output > 0


async def test_describe(caller):
    models = caller.build({"lab": {"base_url": "http://example.test/v1"}}, {"OPENAI_API_KEY": "k"})
    states = {state.name: (state.ready, state.detail) for state in models.describe()}
    assert states["openai"] == (True, "key is set")
    assert states["anthropic"] == (False, "set ANTHROPIC_API_KEY in the environment or in .env")
    assert states["lab"] == (True, "no key; at http://example.test/v1 (not contacted)")


def price(*rates, tiers=()):
    return Price(*map(Decimal, rates), tiers=tiers)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (CLAUDE, price("2", "10", "0.2", "2.5")),
        ("vertex/claude-opus-5-6", price("4", "20", "0.2", "5")),
        ("bedrock/us.anthropic.claude-sonnet-5-6", price("2.2", "11", "0.22", "2.75")),
        (
            "anthropic/claude-haiku-5-5",
            price(
                "0.1",
                "0.5",
                "0.01",
                "0.125",
                tiers=((100_000, price("0.5", "2.5", "0.05", "0.625")),),
            ),
        ),
        (f"{ROUTED}:floor", price("2", "10", "0.2", "2.5")),
        (f"{ROUTED}:nitro", None),
        ("openai/not-a-model", None),
        ("lab/claude-sonnet-5-6", None),
        ("ollama/qwen3:8b", price("0", "0")),
        ("local/a.gguf", price("0", "0")),
    ],
)
async def test_prices(caller, name, expected):
    assert caller.models.get(name).price == expected


async def test_a_configured_price_wins(caller):
    rates = {"input_usd": 1, "output_usd": 5, "cached_usd": 0.1}
    models = caller.build({"openrouter": {"models": {"a/b:nitro": rates}}})
    assert models.get("openrouter/a/b:nitro").price == price("1", "5", "0.1")


async def test_only_openrouter_reports_a_cost(caller, emulator):
    emulator.respond = lambda seen: Say("Hi.", usage=(100, 23))
    assert (await caller.ask(ROUTED)).usage.cost_usd == Decimal("0.000123")
    assert (await caller.ask(CLAUDE)).usage.cost_usd is None


def test_nothing_heavy_is_imported_until_it_is_needed():
    code = """
import sys, pathlib
from covey.types.secrets import Secrets
from covey.models import Models, ProviderSettings
lab = ProviderSettings(base_url="http://example.test")
models = Models({"lab": lab}, {}, {"openai": "k"}, Secrets(), pathlib.Path())
models.require("openai/gpt-6.2-sol"), models.get("lab/gpt-6.2-sol").context
models.get("lab/m").price, models.describe()
print({"anthropic", "openai", "genai_prices", "httpx2", "aiohttp", "botocore"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
