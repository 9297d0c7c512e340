"""What models and code get from an MCP server's tools and resources."""

import base64
import json
from pathlib import Path

import pytest

import covey
from covey.testing import ScriptedModel, call

pytestmark = pytest.mark.slow

# Written without the SDK, whose import would take most of these tests' time.
SERVER = """
import json, sys

RESULTS = json.load(open("results.json"))
for request in map(json.loads, sys.stdin):
    if "id" in request:
        print(json.dumps(request), file=open("requests", "a"), flush=True)
        params = request.get("params", {})
        result = RESULTS.get(f"{request['method']} {params.get('cursor', '')}".strip())
        said = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | said), flush=True)
"""
PNG = b"\x89PNG\r\n\x1a\n"
IMAGE = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/jpeg"}
SCHEMA = {
    "type": "object",
    "properties": {"limit": {"type": "integer"}, "owner": {"type": ["string", "null"]}},
}
NOTES = {"uri": "doc://open/notes", "name": "notes"}
RESOURCES = {
    "resources/list": {"resources": [NOTES], "nextCursor": "2"},
    "resources/list 2": {"resources": [{"uri": "doc://pay/all", "name": "pay"}]},
    "resources/read": {"contents": [{"uri": NOTES["uri"], "text": "Buy milk."}]},
}


def text(words):
    return {"type": "text", "text": words}


def embedded(uri, **contents):
    return {"type": "resource", "resource": {"uri": uri} | contents}


@pytest.fixture
def serving(runtime):
    def make(results, tool="find", settings=None, **options):
        usual = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}, "resources": {}},
                "serverInfo": {"name": "docs", "version": "1"},
            },
            "tools/list": {"tools": [{"name": tool, "inputSchema": SCHEMA}]},
        }
        Path("results.json").write_text(json.dumps(usual | results))
        server = {"command": "python", "args": ["-c", SERVER]} | (settings or {})
        return runtime(mcp_servers={"docs": server}, **options)

    return make


async def seen_by_model(runtime, tool, **arguments):
    model = ScriptedModel([call(tool, **arguments), "Done."])
    await runtime.run(covey.ModelAgent("reader", model=model, tools=["docs.*"]), "Read.")
    return model.requests[-1]


def requests(method):
    sent = map(json.loads, Path("requests").read_text().splitlines())
    return [each["params"] for each in sent if each["method"] == method]


@pytest.mark.parametrize(
    ("content", "structured", "for_code", "for_model"),
    [
        ([text("Cut short.")], {"n": 3}, {"n": 3}, 'Cut short.\n{"n":3}'),
        ([text('{\n "n": 3\n}')], {"n": 3}, {"n": 3}, '{"n":3}'),
        ([text("3")], {"result": 3}, 3, "3"),
        ([text("a"), text("b")], {"result": ["a", "b"]}, ["a", "b"], '["a","b"]'),
        ([embedded("doc://a", text="A.")], None, "A.", "[resource doc://a]\nA."),
        ([embedded("doc://a", text="A.")], {"n": 3}, {"n": 3}, '[resource doc://a]\nA.\n{"n":3}'),
        (
            [embedded("doc://a", blob="QS4=")],
            None,
            "[resource not shown: doc://a, binary]",
            "[resource doc://a]\nA.",
        ),
        ([IMAGE | {"data": "abc"}], None, *["[image not shown: image/jpeg, 2 bytes]"] * 2),
    ],
)
async def test_code_gets_the_value_and_a_model_the_rest_too(
    serving, content, structured, for_code, for_model
):
    result = {"content": content} | ({"structuredContent": structured} if structured else {})
    runtime = serving({"tools/call": result})
    assert (await runtime.call_tool("docs.find")).result == for_code
    assert (await seen_by_model(runtime, "docs__find")).messages[-1].text == for_model


async def test_a_model_sees_images_and_code_may_ask_for_everything(serving):
    content = [text("Sales."), IMAGE, embedded("doc://b", blob=IMAGE["data"])]
    result = {"content": content, "structuredContent": {"n": 3}}
    runtime = serving({"tools/call": result}, settings={"raw_results": True})

    message = (await seen_by_model(runtime, "docs__find")).messages[-1]

    assert message.text == 'Sales.\n[resource doc://b]\n{"n":3}'
    assert [(each.data, each.media_type) for each in message.files] == [(PNG, "image/png")] * 2
    assert (await runtime.call_tool("docs.find")).result == result


async def test_an_error_keeps_its_text_and_its_data(serving):
    result = {"content": [text("Too many.")], "structuredContent": {"wait": 3}, "isError": True}
    outcome = await serving({"tools/call": result}).call_tool("docs.find")
    assert outcome.error.message == 'docs.find failed: Too many.\n{"wait":3}'


async def test_a_null_that_the_schema_refuses_is_left_out(serving):
    runtime = serving({"tools/call": {"content": []}})
    await runtime.call_tool("docs.find", {"limit": None, "owner": None})
    assert requests("tools/call")[0]["arguments"] == {"owner": None}


async def test_resources_are_listed_and_read(serving):
    runtime = serving(RESOURCES)

    listed = (await runtime.call_tool("docs.list_resources")).result
    read = (await runtime.call_tool("docs.read_resource", {"uri": NOTES["uri"]})).result
    request = await seen_by_model(runtime, "docs__read_resource", uri=NOTES["uri"])

    assert listed == {
        "resources": [NOTES, {"uri": "doc://pay/all", "name": "pay"}],
        "templates": [],
    }
    assert read == RESOURCES["resources/read"]["contents"]
    assert request.messages[-1].text == "Buy milk."


@pytest.mark.parametrize("results", [{}, {"resources/list": {"resources": []}}])
async def test_a_server_without_resources_has_only_its_own_tools(serving, results):
    request = await seen_by_model(serving(results), "docs__find")
    assert [each.name for each in request.tools] == ["docs__find"]


async def test_a_server_may_have_only_templates(serving):
    templates = [{"uriTemplate": "doc://{name}", "name": "doc"}]
    runtime = serving({"resources/templates/list": {"resourceTemplates": templates}})
    listed = (await runtime.call_tool("docs.list_resources")).result
    assert listed == {"resources": [], "templates": templates}


async def test_a_server_s_own_tool_keeps_its_name(serving):
    runtime = serving(RESOURCES | {"tools/call": {"content": [text("Own.")]}}, "read_resource")
    assert (await runtime.call_tool("docs.read_resource")).result == "Own."


async def test_rules_match_a_resource_s_uri_however_it_is_spelt(serving):
    runtime = serving(RESOURCES, policy={"deny": ["docs.read_resource(doc://pay/*)"]})
    for uri in ("doc://pay/all", "DOC://%70ay/all", "doc://open/%2e%2e/pay/all", " doc://pay/all"):
        assert (await runtime.call_tool("docs.read_resource", {"uri": uri})).status == "rejected"
    await runtime.call_tool("docs.read_resource", {"uri": NOTES["uri"]})
    assert [each["uri"] for each in requests("resources/read")] == [NOTES["uri"]]


async def test_a_resume_reads_no_resource_again(serving):
    @covey.agent
    async def reader(task, ctx):
        (notes,) = await ctx.call_tool("docs.read_resource", {"uri": NOTES["uri"]})
        await ctx.approve("Go on?")
        return notes["text"]

    runtime = serving(RESOURCES)
    waiting = await runtime.run(reader)
    assert (await runtime.approve(waiting.approvals[0].id)).result == "Buy milk."
    assert len(requests("resources/read")) == 1
