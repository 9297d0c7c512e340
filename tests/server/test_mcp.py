import asyncio
import contextlib
import json
import signal
import subprocess

import pytest
from fastapi import FastAPI
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

import covey
from covey.cli.output import whoami
from covey.server.mcp import tools as mcp_tools
from covey.tools.mcp import sdk
from covey.types.schema import mismatch, schema_problem
from tests.server.shop import SHOP
from tests.server.support import API, SETTINGS, TOKENS, client_for, serving
from tests.support import COVEY, write_files

GET_RUN, ANSWER = "covey_get_run", "covey_answer"
NOISY = """
    import atexit, os, subprocess, sys
    import covey

    print("noise on import")
    atexit.register(os.write, 1, b"noise at exit\\n")

    @covey.agent
    def noisy(task):
        print("noise in a run", file=sys.__stdout__, flush=True)
        child = "import sys; print('noise from a child', sys.stdin.read())"
        subprocess.run([sys.executable, "-c", child], check=True)
        return "quiet"
"""


@covey.agent
async def forever(task, ctx):
    await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def connected(url, mode="auto"):
    async with (
        client_for(url, TOKENS["run"]) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


async def under_way(client, tool):
    """The call, and the id of its run, which progress gives."""
    heard = asyncio.Queue()

    async def hear(progress, total, message):
        heard.put_nowait(message)

    call = asyncio.create_task(client.call_tool(tool, progress_callback=hear))
    run, _, line = (await heard.get()).removeprefix("run ").partition(": ")
    assert line == f"agent {tool}"
    return call, run


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_mounted_workflow_waits_for_a_person_and_is_fetched_later(tmp_path, mode):
    def mounted(server):
        app = FastAPI(lifespan=server.lifespan)
        app.mount("/covey", server)
        return app

    runtime = covey.Runtime.load(write_files(tmp_path, SHOP), **SETTINGS)
    async with (
        serving(runtime, mounted) as served,
        connected(f"{served.url}/covey", mode) as client,
    ):
        served.client.base_url = f"{served.url}/covey"
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert [*tools] == ["order", "quote", "ship", "slow", ANSWER, GET_RUN]
        assert tools["order"].description == "Takes an order."
        assert mismatch({"input": {"items": 2}}, tools["order"].input_schema) is None
        assert "minimum" in mismatch({"input": {"items": 0}}, tools["order"].input_schema)

        waiting = await client.call_tool("order", {"input": {"items": 2}})

        run, (asked,) = (waiting.structured_content[key] for key in ("run", "approvals"))
        assert (waiting.is_error, waiting.structured_content["status"]) == (False, "waiting")
        assert all(x in waiting.content[0].text for x in (run, asked["id"], "covey approve"))
        assert (await client.call_tool(GET_RUN, {"run": run, "approved": True})).is_error
        still = await client.call_tool(GET_RUN, {"run": run, "wait": 0.01})
        assert still.structured_content == waiting.structured_content

        later = asyncio.create_task(client.call_tool(GET_RUN, {"run": run, "wait": 100}))
        await served.post(f"/approvals/{asked['id']}/approve")

        result = {"price": {"cents": 200}, "send": "shipped"}
        assert json.loads((await later).content[0].text) == result
        assert (await later).structured_content["result"] == result
        assert (await served.get(f"/runs/{run}"))["by"] == "run-bot"


async def test_an_image_in_a_result_is_image_content(serve):
    image = covey.File("chart.png", b"\x89PNG\r\n\x1a\n")

    @covey.tool(read_only=True)
    def chart():
        return ["Sales.", image]

    @covey.agent
    async def analyst(task, ctx):
        return await ctx.call_tool(chart, {})

    async with connected((await serve(analyst)).url) as client:
        text, shown = (await client.call_tool("analyst")).content
    assert (text.text, shown.data, shown.mime_type) == ("Sales.", image.base64, "image/png")


async def test_what_goes_wrong_is_an_error_with_its_reason(serve):
    @covey.agent
    def broken(task):
        raise ValueError("out of stock")

    served = await serve(broken)
    run = await served.run("clerk")
    await served.post(f"/approvals/{run['approvals'][0]['id']}/reject", {"note": "no"}, wait=100)

    async with connected(served.url) as client:
        for tool, arguments, reason in [
            ("broken", {}, "failed: ValueError: out of stock"),
            (GET_RUN, {"run": run["run"]}, "rejected by owner: no"),
            (GET_RUN, {"run": "nope"}, 'unknown run "nope"'),
            ("echo", {"promt": "Hi."}, 'Did you mean "prompt"?'),
        ]:
            result = await client.call_tool(tool, arguments)
            assert result.is_error
            assert reason in result.content[0].text
        with pytest.raises(MCPError, match='Did you mean "echo"'):
            await client.call_tool("ecko")


async def test_calls_share_a_session_and_find_new_agents(serve):
    served = await serve()
    async with connected(served.url) as client:
        await client.call_tool("echo", {"prompt": "Hi.", "session": "s"})
        served.runtime.add("shop.recall", lambda task: task.history[0].text)
        (tool,) = (t for t in (await client.list_tools()).tools if t.title == "shop.recall")

        assert (await client.call_tool(tool.name, {"session": "s"})).content[0].text == "Hi."


async def test_cancelling_a_call_cancels_its_run(serve):
    served = await serve(forever)
    async with connected(served.url) as client:
        call, run = await under_way(client, "forever")

        call.cancel()

        ended = await served.get(f"/runs/{run}", wait=100)
        assert ended["error"]["message"] == "the run was cancelled by run-bot"


async def test_an_older_client_that_leaves_has_not_cancelled(serve):
    served = await serve(forever, server={"max_streams": 1})
    async with connected(served.url, "legacy") as client:
        call, run = await under_way(client, "forever")
        call.cancel()

    while (await served.client.get(f"{API}/runs/{run}?wait=0.1")).status_code == 429:
        await asyncio.sleep(0.05)

    assert (await served.get(f"/runs/{run}"))["status"] == "running"


async def test_a_server_that_stops_names_the_run_and_leaves_it_resumable(runtime):
    servers = []
    wrap = lambda server: servers.append(server) or server  # noqa: E731
    async with (
        serving(runtime(forever, **SETTINGS), wrap) as served,
        connected(served.url) as client,
    ):
        call, run = await under_way(client, "forever")

        servers[0].end_streams()

        assert f"Run {run} has not finished" in (await call).content[0].text
    assert [each.status for each in await runtime().runs()] == ["interrupted"]


async def test_with_an_old_sdk_only_mcp_is_refused(serve, monkeypatch):
    monkeypatch.setattr(sdk, "_version", lambda: "1.30.0")
    served = await serve()

    response = await served.client.post("/mcp", json={})

    assert response.status_code == 501
    assert "2.4 or later of the mcp package, and 1.30.0" in response.json()["error"]["message"]
    assert (await served.run("echo", "Hi."))["result"] == "Hi."


def test_every_agent_has_a_valid_name_of_its_own():
    agents = ["a_b", "a:b", "a.b", "é", "x" * 70, "x" * 71, GET_RUN, ANSWER]

    names = [*map(mcp_tools.tool_name, agents)]

    assert len({*names, GET_RUN, ANSWER}) == len(agents) + 2
    assert all(len(n) <= 64 and n.isascii() and f"_{n}".isidentifier() for n in names)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"default": {"$ref": "#"}}},
        {
            "type": "object",
            "properties": {"a": {"type": "object"}, "default": {"$ref": "#/properties/a"}},
        },
        {
            "$ref": "#/definitions/a",
            "definitions": {"a": {"type": "object", "additionalProperties": {"$ref": "#"}}},
        },
        {
            "$id": "urn:a",
            "$ref": "#/$defs/a",
            "$defs": {"a": {"type": "object", "additionalProperties": {"$ref": "#"}}},
        },
    ],
)
def test_references_in_an_input_schema_still_resolve(schema):
    agent = {"name": "a", "description": "", "input_schema": schema}

    arguments = mcp_tools.tool_of(agent)["inputSchema"]

    assert "$id" in schema or schema_problem(arguments) is None
    assert mismatch({"input": {"default": {"default": {}}}}, arguments) is None
    assert "input.default" in mismatch({"input": {"default": 1}}, arguments)
    assert "required" in mismatch({}, arguments)


@pytest.mark.slow
async def test_the_command_serves_the_official_client(tmp_path):
    write_files(tmp_path, SHOP)
    words = [*COVEY[1:], "mcp", "--working-dir", str(tmp_path)]
    with (tmp_path / "stderr").open("w") as errors:
        command = stdio_client(StdioServerParameters(command=COVEY[0], args=words), errors)
        async with Client(command) as client, covey.Runtime.load(tmp_path) as person:
            waiting = await client.call_tool("order", {"input": {"items": 1}})
            run = waiting.structured_content["run"]
            await person.approve(waiting.structured_content["approvals"][0]["id"])
            fetched = await client.call_tool(GET_RUN, {"run": run})
            assert fetched.structured_content["result"]["send"] == "shipped"

            call, run = await under_way(client, "slow")
            call.cancel()
            cancelled = await client.call_tool(GET_RUN, {"run": run, "wait": 100})
            assert cancelled.content[0].text.endswith(f"cancelled by {whoami()}")

            write_files(tmp_path, {"workflows/new.yaml": "orchestration: {new: {agents: [ship]}}"})
            while "new" not in [tool.name for tool in (await client.list_tools()).tools]:
                await asyncio.sleep(0.1)
            assert (await client.call_tool("new")).content[0].text == "shipped"
    assert (tmp_path / "stderr").read_text() == ""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["end of input", "signal"])
async def test_the_command_keeps_stdout_clean_and_its_runs_resumable(tmp_path, ending):
    write_files(tmp_path, SHOP | {"agents/noisy.py": NOISY})
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def ask(id, method, **params):
        request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        print(json.dumps(request), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    with subprocess.Popen([*COVEY, "-C", tmp_path, "mcp"], text=True, **pipes) as process:
        try:
            client = {"name": "test", "version": "1"}
            ask(1, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
            assert ask(2, "tools/call", name="noisy")["result"]["content"][0]["text"] == "quiet"
            begun = ask(3, "tools/call", name="slow", _meta={"progressToken": "p"})
            run = begun["params"]["message"].split()[1].rstrip(":")

            process.send_signal(signal.SIGTERM) if ending == "signal" else process.stdin.close()

            assert process.wait() == 0
            assert all(json.loads(line)["id"] == 3 for line in process.stdout)
            assert [line.split()[0] for line in process.stderr] == ["noise"] * 4
        finally:
            process.kill()
    (tmp_path / "go").touch()
    async with covey.Runtime.load(write_files(tmp_path, {"agents/noisy.py": ""})) as runtime:
        assert (await runtime.resume(run)).result == "done"


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_a_long_number_keeps_its_digits_and_a_repeated_key_is_refused(
    serve, tmp_path, transport
):
    def request(id, input):
        params = f'{{"name": "show", "arguments": {{"input": {input}}}}}'
        return f'{{"jsonrpc": "2.0", "id": {id}, "method": "tools/call", "params": {params}}}'

    calls = [request(1, '{"usd": 99999999999999.99}'), request(2, '{"usd": 1, "usd": 2}')]
    if transport == "http":
        served = await serve(covey.agent(lambda task: task.input, name="show"))
        headers = {"content-type": "application/json", "accept": "*/*"}
        replies = [await served.client.post("/mcp", content=c, headers=headers) for c in calls]
        lines = [reply.text.partition("data: ")[2] for reply in replies]
    else:
        source = "import covey\nshow = covey.agent(lambda task: task.input, name='show')"
        folder = write_files(tmp_path, {"agents/show.py": source})
        client = {"name": "test", "version": "1"}
        params = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        hello = json.dumps({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*COVEY, "mcp"], cwd=folder, **pipes) as server:
            lines = []
            for line in (hello, *calls):
                print(line, file=server.stdin, flush=True)
                lines.append(server.stdout.readline())

    exact, refused = (json.loads(line)["result"] for line in lines[-2:])
    assert exact["structuredContent"]["result"] == {"usd": "99999999999999.99"}
    assert refused["isError"]
    assert "appears twice" in refused["content"][0]["text"]
