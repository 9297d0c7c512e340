"""Output schemas: enforced by the provider where it can, and never at the cost of tools."""

from typing import Literal

import pytest
from pydantic import BaseModel, Field

from covey.types.errors import ModelError
from covey.types.schema import mismatch
from tests.emulator import Fail, Raw
from tests.models.support import CLAUDE, GPT, OPEN, READ, ROUTED


class Line(BaseModel):
    title: str = Field(max_length=20)
    cents: int = Field(ge=0)


class Order(BaseModel):
    kind: Literal["order"]
    first: Line = Field(description="The dearest.")
    lines: list[Line] = Field(min_length=2)
    note: str | None


class Tree(BaseModel):
    children: list["Tree"]


class Forest(BaseModel):
    trees: list[Tree]


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


TEXT = {"type": "string"}
ORDER = Order.model_json_schema()
LINE = {"title": "a", "cents": 1}
# A schema, a value that it allows, and what Claude and GPT are given.
CASES = {
    "nested": (
        ORDER,
        {"kind": "order", "first": LINE, "lines": [LINE] * 2, "note": None},
        "strict",
        "strict",
    ),
    "bare enum": (record(a={"enum": ["x", None]}), {"a": None}, "strict", "strict"),
    "one of": (record(a={"oneOf": [TEXT, record(b=TEXT)]}), {"a": {"b": ""}}, "strict", "strict"),
    "optional": (record(a=TEXT) | {"required": []}, {}, "strict", "loose"),
    "recursive": (Forest.model_json_schema(), {"trees": [{"children": []}]}, None, "strict"),
    "free-form": (record(a={"type": "object"}), {"a": {"any": 1}}, None, "loose"),
    "mapping": (record(a=TEXT) | {"additionalProperties": TEXT}, {"a": "", "b": ""}, None, "loose"),
    "anything": (record(a={}), {"a": [1]}, None, "loose"),
    "undescribed": (record(a=TEXT) | {"required": ["b"]}, {"b": 1}, None, "loose"),
    "many optional": (
        record(**{f"f{i}": TEXT for i in range(25)}) | {"required": []},
        {},
        None,
        "loose",
    ),
    "many unions": (
        record(**{f"f{i}": {"type": ["string", "null"]} for i in range(17)}),
        {f"f{i}": None for i in range(17)},
        None,
        "strict",
    ),
    "a list": ({"type": "array", "items": TEXT}, ["a"], None, None),
}


@pytest.mark.parametrize(("schema", "value", "claude", "gpt"), CASES.values(), ids=CASES)
async def test_a_schema_is_enforced_only_if_nothing_is_lost(caller, schema, value, claude, gpt):
    assert mismatch(value, schema) is None
    for model, expected in ((CLAUDE, claude), (ROUTED, claude), (GPT, gpt)):
        seen = await caller.sent(model, tools=(READ,), output_schema=schema)
        assert "tool_choice" not in seen.body
        if expected == "strict":
            assert seen.schema["additionalProperties"] is False
            assert mismatch(value, seen.schema) is None
        else:
            assert seen.schema == (schema if expected else None)
    assert seen.body.get("text", {}).get("format", {}).get("strict") == (gpt and gpt == "strict")


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
async def test_a_grammar_never_stands_between_a_model_and_its_tools(caller, emulator, api):
    caller.build({"lab": {"api": api, "base_url": f"{emulator.url}/v1"}})
    assert (await caller.sent(OPEN, output_schema=ORDER)).schema == ORDER
    assert (await caller.sent(OPEN, output_schema=ORDER, tools=(READ,))).schema is None
    assert (
        await caller.sent(OPEN, output_schema=ORDER, tools=(READ,), answer_now=True)
    ).schema == ORDER


async def test_a_server_that_refuses_schemas_is_asked_without_from_then_on(caller, emulator):
    emulator.script("{}", "{}")
    for _ in range(2):
        assert (await caller.ask("lab/deepseek-v4", output_schema=ORDER)).message.text == "{}"
    assert len(emulator.refusals) == 1


async def test_a_complaint_that_outlasts_the_schema_is_an_error(caller, emulator):
    emulator.respond = lambda seen: Fail(400, "Bad grammar.")
    with pytest.raises(ModelError, match="Bad grammar"):
        await caller.ask(OPEN, output_schema=ORDER)
    assert len(emulator.requests) == 2


@pytest.mark.parametrize(
    ("api", "path"), [("responses", "/v1/responses"), ("anthropic", "/v1/chat/completions")]
)
async def test_llama_cpp_is_asked_in_its_own_way_once_it_names_itself(caller, emulator, api, path):
    caller.build({"lab": {"api": api, "base_url": f"{emulator.url}/v1"}})
    emulator.script(Raw([], headers={"server": "llama.cpp"}))
    seen = await caller.sent(OPEN, output_schema=ORDER, thinking="off")
    assert "response_format" not in emulator.requests[0].body
    assert (seen.path, seen.body["response_format"]["json_schema"]["schema"]) == (path, ORDER)
    assert seen.body["chat_template_kwargs"] == {"enable_thinking": False}
