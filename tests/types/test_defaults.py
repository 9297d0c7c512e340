import pytest

import covey
from covey.types.defaults import with_defaults

USD = {"type": "object", "properties": {"currency": {"type": "string", "default": "USD"}}}
FILLED = {"currency": "USD"}


def holding(schema):
    return {"$defs": {"price": USD}, "properties": {"a": schema}}


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        (USD, {}, FILLED),
        (USD, None, FILLED),
        (USD, {"currency": None}, {"currency": None}),
        (USD, "text", "text"),
        ({"default": 5}, None, 5),
        (holding(USD), {"a": {}}, {"a": FILLED}),
        (holding(USD), {}, {}),
        (holding(USD), None, None),
        (holding(USD | {"default": {}}), {}, {"a": FILLED}),
        (holding({"items": {"$ref": "#/$defs/price"}}), {"a": [{}, {}]}, {"a": [FILLED] * 2}),
        (holding({"prefixItems": [True, USD]}), {"a": [{}, {}]}, {"a": [{}, FILLED]}),
        (holding({"additionalProperties": USD}), {"a": {"b": {}}}, {"a": {"b": FILLED}}),
        (holding({"allOf": [USD]}), {"a": {}}, {"a": FILLED}),
        (
            holding({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/price"}]}),
            {"a": {}},
            {"a": FILLED},
        ),
        (holding({"oneOf": [USD | {"required": ["b"]}, {}]}), {"a": {}}, {"a": {}}),
        (holding({"if": {"required": ["b"]}, "else": USD}), {"a": {}}, {"a": FILLED}),
        (holding({"$ref": "#", "default": {}}), {}, {"a": {}}),
    ],
)
def test_defaults_are_filled_in_at_every_level(schema, given, expected):
    assert with_defaults(given, schema) == expected


@covey.agent
def echo(task):
    return task.input


async def test_a_workflow_gets_its_defaults_by_every_route(runtime):
    flow = covey.Sequential("flow", agents=[echo], input_schema=USD | {"required": ["currency"]})

    async def caller(task, ctx):
        return (await ctx.call("flow", input={})).result

    rt = runtime(flow)
    batch = await rt.batch("flow", [{}, {"currency": "EUR"}])
    rows = [outcome.result async for _, outcome in rt.results(batch.run)]

    assert (await rt.run("flow")).result == (await rt.run(caller)).result == FILLED
    assert sorted(rows, key=str) == [{"currency": "EUR"}, FILLED]
    assert (await rt.run("flow", reject_if="input.currency == 'USD'")).status == "rejected"


async def test_a_workflow_that_began_without_defaults_keeps_its_input(runtime):
    @covey.agent
    async def gate(task, ctx):
        await ctx.approve("Go on?")
        return task.input

    waiting = await runtime(covey.Sequential("flow", agents=[gate])).run("flow", input={})
    later = runtime(covey.Sequential("flow", agents=[gate], input_schema=USD))
    assert (await later.approve(waiting.approvals[0].id)).result == {}
