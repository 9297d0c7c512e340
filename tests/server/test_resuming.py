"""A run that cannot go on in this server: its agent was deleted, or it needs `deps`."""

import asyncio
import json

import pytest

import covey
from tests.server.support import SETTINGS, serving
from tests.server.test_a2a import request, rpc, send, state
from tests.server.test_mcp import GET_RUN, connected
from tests.server.test_pages import look
from tests.support import write_files

ASKER = "import covey\n@covey.agent\nasync def asker(task, ctx): await ctx.approve('May I?')"
START = {"agent": "asker", "id": "r"}


@pytest.fixture
async def served(tmp_path):
    write_files(tmp_path, {"agents/a.py": ASKER})
    async with serving(covey.Runtime.load(tmp_path, **SETTINGS)) as served:
        yield served


async def delete_the_agent(served, folder):
    (folder / "agents/a.py").unlink()
    while "asker" in [each["name"] for each in await served.get("/agents")]:
        await asyncio.sleep(0.05)


@pytest.mark.slow
async def test_its_start_can_still_be_repeated(served, tmp_path):
    first = await served.post("/runs", START, status=201, wait=100)
    await delete_the_agent(served, tmp_path)

    assert await served.post("/runs", START, status=200) == first
    await served.post("/runs", START | {"id": "new"}, status=404)


@pytest.mark.slow
async def test_mcp_stops_waiting_and_says_why(served, tmp_path):
    (asked,) = (await served.post("/runs", START, wait=100))["approvals"]
    await delete_the_agent(served, tmp_path)

    async with connected(served.url) as client:
        waits = asyncio.create_task(client.call_tool(GET_RUN, {"run": "r", "wait": 3000}))
        await served.post(f"/approvals/{asked['id']}/approve")

        for told in (await waits, await client.call_tool(GET_RUN, {"run": "r", "wait": 3000})):
            assert told.is_error
            assert 'cannot go on: unknown agent "asker"' in told.content[0].text


@pytest.mark.slow
async def test_an_a2a_subscriber_hears_why_and_then_the_rest(served, tmp_path):
    run = (await send(served, "asker", "Go."))["id"]
    (asked,) = (await served.get("/approvals"))["approvals"]

    subscribe = request("SubscribeToTask", id=run)
    async with served.client.stream("POST", "/a2a/asker", json=subscribe) as response:
        lines = (line async for line in response.aiter_lines() if line.startswith("data: "))
        await anext(lines)
        await delete_the_agent(served, tmp_path)
        await served.post(f"/approvals/{asked['id']}/approve")

        stuck = json.loads((await anext(lines))[6:])["result"]["statusUpdate"]
        assert state(stuck) == "WORKING"
        assert "cannot go on" in stuck["status"]["message"]["parts"][0]["text"]

        write_files(tmp_path, {"agents/a.py": ASKER})
        assert "COMPLETED" in [line async for line in lines][-1]
    assert state(await rpc(served, "asker", "GetTask", id=run)) == "COMPLETED"


@pytest.mark.parametrize("answered_here", [True, False])
async def test_a_run_with_deps_keeps_its_answer_for_a_server_that_has_them(
    serve, runtime, answered_here
):
    @covey.agent
    async def user(task, ctx):
        await ctx.approve("May I?")
        return ctx.deps

    (asked,) = (await runtime(user).run("user", id="r", deps="shop")).approvals
    served = await serve(user)
    assert (await served.get("/runs/r"))["error"] is None

    if answered_here:
        await served.post(f"/approvals/{asked.id}/approve", wait=1000)
    else:
        await runtime(user).approve(asked.id)

    stuck = await served.get("/runs/r", wait=1000)
    assert (stuck["status"], stuck["approvals"]) == ("waiting", [])
    assert "was started with deps" in stuck["error"]["message"]
    assert "was started with deps" in (await look(served, "/runs/r")).text
    assert "was started with deps" in str(await rpc(served, "user", "GetTask", id="r"))
    await served.post("/runs/r/resume", status=400)
    await served.post(f"/approvals/{asked.id}/reject", status=409)

    done = await (await serve(user, deps="shop")).post("/runs/r/resume", wait=1000)
    assert (done["result"], (await served.get("/runs/r"))["error"]) == ("shop", None)
