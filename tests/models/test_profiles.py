"""Requests that providers refuse, and how a model's settings change what is sent."""

import pytest

from covey import ConfigError, ModelError
from covey.models import ProviderSettings
from covey.types.messages import File, Message, ToolSpec, ToolUse
from tests.emulator import Fail, Say
from tests.models.support import CLAUDE, EVERY, GPT, HELLO, OPEN, READ, results
from tests.support import png

ADDRESS = {"type": "object", "properties": {"city": {"type": "string"}}}
EITHER = ToolSpec(
    "find",
    "Find a customer.",
    {
        "$defs": {"Address": ADDRESS, "ById": {"properties": {"id": {"type": "integer"}}}},
        "properties": {"limit": {"type": "integer"}},
        "required": ["limit"],
        "oneOf": [
            {"allOf": [{"$ref": "#/$defs/ById"}], "required": ["id"]},
            {
                "properties": {"id": {"type": "string"}, "home": {"$ref": "#/$defs/Address"}},
                "required": ["id", "home"],
            },
        ],
    },
)


def lab(caller, emulator, **settings):
    caller.build({"lab": {"base_url": f"{emulator.url}/v1", **settings}})


@pytest.mark.parametrize(
    ("model", "version"),
    [
        ("bedrock/us.anthropic.claude-opus-4-5-20251101-v1:0", "bedrock-2023-05-31"),
        ("bedrock/global.anthropic.claude-sonnet-5-6", "bedrock-2023-05-31"),
        ("vertex/claude-opus-5-6", "vertex-2023-10-16"),
    ],
)
async def test_a_cloud_gets_its_own_version(caller, model, version):
    assert (await caller.sent(model)).body["anthropic_version"] == version


@pytest.mark.parametrize("model", EVERY)
async def test_every_provider_takes_a_tool_with_a_choice_of_schemas(caller, model):
    assert (await caller.sent(model, tools=(EITHER,))).tools == ["find"]


async def test_a_choice_of_schemas_keeps_every_argument(caller):
    schema = (await caller.sent(CLAUDE, tools=(EITHER,))).body["tools"][0]["input_schema"]
    assert schema["properties"] == {
        "limit": {"type": "integer"},
        "id": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
        "home": {"$ref": "#/$defs/Address"},
    }
    assert (schema["required"], schema["$defs"]["Address"]) == (["limit", "id"], ADDRESS)
    assert schema["description"] == "Give (id) or (id, home)."


async def test_minimax_gets_no_reference_that_can_be_avoided(caller):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    linked = ToolSpec("walk", "", {"$defs": {"Node": node}, "$ref": "#/$defs/Node"})
    seen = await caller.sent("minimax/MiniMax-M4", tools=(EITHER, linked))
    plain, recursive = (tool["input_schema"] for tool in seen.body["tools"])
    assert (plain["properties"]["home"], "$defs" in plain) == (ADDRESS, False)
    assert (recursive["properties"], recursive["$defs"]) == (node["properties"], {"Node": node})


async def test_references_that_multiply_do_not_blow_up_a_request(caller):
    def pair(n):
        return {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/{n + 1}"})}  # noqa: RUF024

    def choice(n):
        return {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2}

    tools = tuple(
        ToolSpec(each.__name__, "", {"$defs": {str(n): each(n) for n in range(60)}, **each(0)})
        for each in (pair, choice)
    )
    assert (await caller.sent("minimax/MiniMax-M4", tools=tools)).input_tokens < 50_000


@pytest.mark.parametrize(
    ("model", "options", "api", "effort"),
    [
        ("gpt-6.2-sol", {"tools": (READ,)}, "responses", None),
        ("gpt-6.2-sol", {"tools": (READ,), "thinking": "max"}, "responses", "max"),
        ("gpt-6.2-sol", {"thinking": "max"}, "chat", "xhigh"),
        ("gpt-6-luna", {"tools": (READ,)}, "chat", "none"),
        ("gpt-6-luna", {"tools": (READ,), "thinking": "high"}, "responses", "high"),
        ("gpt-5.5-pro", {"thinking": "low"}, "responses", "medium"),
        ("gpt-5.5-pro", {"thinking": "off"}, "responses", "medium"),
    ],
)
async def test_gpt_behind_a_chat_provider(caller, model, options, api, effort):
    seen = await caller.sent(f"lab/{model}", **options)
    sent = seen.body.get("reasoning_effort") or seen.body.get("reasoning", {}).get("effort")
    assert (seen.api, sent) == (api, effort)


async def test_a_gateway_without_responses_is_asked_in_chat(caller, emulator):
    emulator.script(Fail(404, "No such route."), "Hi.", "Hi.")
    for _ in range(2):
        await caller.ask("lab/gpt-6-luna", tools=(READ,), thinking="high")
    assert [seen.api for seen in emulator.requests] == ["responses", "chat", "chat"]


@pytest.mark.parametrize(
    "model", ["anthropic/claude-sonnet-5.5", "google/gemini-3.8-flash", "openai/gpt-oss-120b"]
)
async def test_off_is_the_lowest_effort_where_reasoning_is_mandatory(caller, model):
    seen = await caller.sent(f"openrouter/{model}", thinking="off")
    assert seen.body["reasoning"] == {"effort": "low"}


async def test_mandatory_reasoning_is_learnt_from_the_refusal(caller, emulator):
    emulator.script("Hi.", "Hi.")
    for _ in range(2):
        await caller.ask("openrouter/acme/brand-new", thinking="off")
    assert [seen.body["reasoning"] for seen in emulator.requests] == [{"effort": "low"}] * 2
    assert len(emulator.refusals) == 1


async def test_an_unverified_organisation_goes_without_the_summary(caller, emulator):
    emulator.is_verified = False
    emulator.script("Hi.", "Hi.")
    for _ in range(2):
        await caller.ask(GPT, thinking="high")
    assert [seen.body["reasoning"] for seen in emulator.requests] == [{"effort": "high"}] * 2
    assert len(emulator.refusals) == 1


async def test_a_field_is_left_out_for_good_only_if_that_helped(caller, emulator):
    refusal = Fail(400, "Unknown parameter: 'prompt_cache_key'.")
    emulator.script(refusal, refusal, refusal, "Hi.", "Hi.")
    with pytest.raises(ModelError, match="Unknown parameter"):
        await caller.ask(GPT)
    await caller.ask(GPT)
    await caller.ask(GPT)
    sent = ["prompt_cache_key" in seen.body for seen in emulator.requests]
    assert sent == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"temperature": 0.3}, "Unsupported parameter: 'temperature'."),
        ({"extra_body": {"stream_options": {}}}, "Unknown parameter: 'stream_options'."),
    ],
)
async def test_what_the_user_chose_is_never_dropped(caller, emulator, options, refusal):
    emulator.script(Fail(400, refusal))
    with pytest.raises(ModelError, match="parameter"):
        await caller.ask(OPEN, **options)


async def test_mistral_gets_no_user_message_straight_after_a_result(caller):
    calls = (ToolUse("toolu_from_another_model", "read"), ToolUse("D681PevKs", "read"))
    asked = [HELLO, Message("assistant", calls=calls), Message("tool", "a", call_id=calls[0].id)]
    plain = Message("tool", "b", call_id=calls[1].id)
    shown = Message("tool", "b", (File("a.png", png(2, 2)),), call_id=calls[1].id)
    for rest, roles in [
        ([plain], ""),
        ([plain, HELLO], "assistant user"),
        ([shown], "assistant user"),
        ([shown, HELLO], "assistant user user"),
    ]:
        seen = await caller.sent("lab/mistral-large-latest", *asked, *rest, tools=(READ,))
        assert [said.role for said in seen.messages[4:]] == roles.split()
        assert seen.messages[3].call_id == "D681PevKs"


async def test_a_models_settings_override_its_profile(caller, emulator):
    models = {
        "tuned": {"user_after_tool": False, "efforts": ["high", "medium"], "always_thinks": True},
        "prod": {"like": "gpt-6.2-sol", "sampling": "always"},
    }
    lab(caller, emulator, models=models)
    emulator.script(Say(calls=[("read", {})]))
    history = [HELLO, *results(await caller.ask("lab/tuned", tools=(READ,))), HELLO]
    seen = await caller.sent("lab/tuned", *history, thinking="off")
    assert (seen.messages[3].text, seen.body["reasoning_effort"]) == ("OK", "medium")

    seen = await caller.sent("lab/prod", tools=(READ,), temperature=0.3)
    assert (seen.api, seen.body["temperature"]) == ("responses", 0.3)
    assert caller.models.get("lab/prod").context == 1_050_000


async def test_extra_bodies_are_merged_and_null_removes(caller, emulator):
    own = {"seed": 2, "provider": {"sort": "price"}, "stream_options": None}
    shared = {"seed": 1, "provider": {"zdr": True}}
    lab(caller, emulator, extra_body=shared, models={"m": {"extra_body": own}})
    body = (await caller.sent("lab/m", extra_body={"top_k": 4})).body
    assert (body["seed"], body["top_k"], "stream_options" in body) == (2, 4, False)
    assert body["provider"] == {"zdr": True, "sort": "price"}
    assert (await caller.sent("lab/other")).body["provider"] == {"zdr": True}


@pytest.mark.parametrize("field", ["tools", "messages", "max_tokens", "model"])
def test_extra_body_cannot_get_round_budgets_or_the_policy(field):
    with pytest.raises(ConfigError, match=f'extra_body: cannot set "{field}"'):
        ProviderSettings.of({"extra_body": {field: 1}}, "lab")


@pytest.mark.parametrize(
    ("model", "window"),
    [
        ("gemini/gemini-2.5-flash", 1_048_576),
        ("gemini/gemini-3.1-pro-preview", 1_048_576),
        ("minimax/MiniMax-M4", 1_000_000),
        ("openai/gpt-5.4", 1_050_000),
        ("openai/gpt-5.4-mini", 400_000),
        ("openai/gpt-5.6-sol", 1_050_000),
        ("lab/gpt-5.5", 1_050_000),
        ("anthropic/claude-haiku-4-5-20251001", 200_000),
        (OPEN, None),
    ],
)
async def test_windows(caller, model, window):
    assert caller.models.get(model).context == window


async def test_a_provider_of_your_own_has_its_listed_windows(caller):
    models = caller.build({"fast": {"base_url": "https://api.groq.com/openai/v1"}})
    assert models.get("fast/openai/gpt-oss-120b").context == 131_072


def text_fields(*names):
    return {"properties": {name: {"type": "string"} for name in names}}


@pytest.mark.parametrize(
    ("schema", "names"),
    [
        (
            {
                "$defs": {str(n): text_fields(f"p{n}") for n in range(40)},
                "oneOf": [{"$ref": f"#/$defs/{n}"} for n in range(40)],
            },
            [f"p{n}" for n in range(40)],
        ),
        ({"$defs": {"Page<X>": text_fields("a")}, "$ref": "#/$defs/Page%3CX%3E"}, ["a"]),
        ({"anyOf": [text_fields("a"), {"properties": {"b": {"$ref": "#/anyOf/0"}}}]}, ["a", "b"]),
        ({"type": ["object", "null"], **text_fields("a")}, ["a"]),
        ({"required": True, "anyOf": [text_fields("a")]}, ["a"]),
        ({"properties": None}, []),
    ],
)
async def test_an_unusual_schema_keeps_its_arguments(caller, schema, names):
    seen = await caller.sent(CLAUDE, tools=(ToolSpec("find", "", schema),))
    sent = seen.body["tools"][0]["input_schema"]
    assert (sent["type"], list(sent["properties"])) == ("object", names)
    assert "#/anyOf" not in str(sent)


@pytest.mark.parametrize(
    ("model", "thinking", "fields"),
    [
        ("kimi-k3", "off", {"reasoning_effort": "low"}),
        ("kimi-k2.6", "off", {"thinking": {"type": "disabled"}}),
        ("grok-4.5", "off", {"reasoning_effort": "low"}),
        ("magistral-medium-2509", "off", {}),
        ("mistral-small-latest", "low", {"reasoning_effort": "high"}),
    ],
)
async def test_a_model_gets_only_the_efforts_that_it_takes(
    caller, emulator, model, thinking, fields
):
    lab(caller, emulator)
    body = (await caller.sent(f"lab/{model}", thinking=thinking)).body
    assert {key: body[key] for key in ("reasoning_effort", "thinking") if key in body} == fields
