"""Runs hold true values, and no client sees a secret among them."""

import asyncio
import base64
import itertools
import json
import random
import re

import pytest

import covey
from covey.bus import Result
from covey.testing import ScriptedModel, call
from covey.types.secrets import Secrets
from tests.server.support import API
from tests.server.test_a2a import request
from tests.server.test_mcp import GET_RUN, connected
from tests.server.test_pages import crawl, look

# HTML, JSON and Markdown each spell it differently.
SECRET = 'marker-<a>&"b"-*c*-é-0123'
KEYS = {"openai": SECRET}


def agents_with_the_secret(got):
    """`got` receives what the tool `pay` is given."""

    @covey.tool(approval=True, description=SECRET)
    def pay(account: str, cents: int) -> str:
        got.append(account)
        return account

    @covey.agent(description=SECRET)
    async def holder(task, ctx):
        await ctx.blackboard.write(SECRET, {SECRET: SECRET})
        await ctx.blackboard.shared("desk").write(f"k-{SECRET}", [SECRET])
        await ctx.memory.put("k", SECRET)
        ctx.publish(Result(result=SECRET))
        await ctx.call("talker", SECRET)
        return await ctx.call_tool(pay, {"account": SECRET, "cents": 5})

    @covey.agent
    async def talker(task):
        for character in f"It is {SECRET}.":
            yield character

    @covey.agent
    async def editor(task, ctx):
        await ctx.call_tool("edit", {"path": "a.txt", "old": SECRET, "new": f"{SECRET}!"})

    @covey.agent
    def broken(task):
        raise ValueError(SECRET)

    model = ScriptedModel([call("todowrite", todos=[{"content": SECRET}]), SECRET])
    writer = covey.ModelAgent("writer", instructions=SECRET, tools=["todowrite"], model=model)
    schema = {"properties": {"a": {"description": SECRET, "default": SECRET}}}
    flow = covey.Sequential("flow", agents=["talker"], input_schema=schema)
    return holder, talker, editor, broken, writer, flow


@pytest.mark.slow
async def test_no_route_page_stream_or_protocol_shows_a_secret(serve):
    got, seen = [], []
    served = await serve(*agents_with_the_secret(got), api_keys=KEYS)

    async def note(method, path, body=None, **params):
        seen.append((await served.client.request(method, path, json=body, params=params)).text)
        return seen[-1]

    names = {"user": SECRET, "session": SECRET, "labels": {SECRET: SECRET}}
    files = [{"name": "a.txt", "base64": base64.b64encode(SECRET.encode()).decode()}]
    runs = ("holder", "editor", "broken", "writer", "flow")
    for agent in runs:
        body = {"agent": agent, "id": agent, "prompt": SECRET, "input": {"a": SECRET}}
        more = {"broken": names, "holder": {"files": files}}.get(agent, {})
        await note("POST", f"{API}/runs", body | more, wait=100)
    asked = (await served.get("/approvals", run="holder"))["approvals"][0]
    answer = {"note": SECRET, "arguments": asked["data"] | {"cents": 3}}
    await note("POST", f"{API}/approvals/{asked['id']}/approve", answer, wait=100)
    assert "already approved" in await note("POST", f"{API}/approvals/{asked['id']}/reject")
    assert got == [SECRET]

    for path in ("agents", "tools", "health", "project", "approvals", "runs", "blackboards/desk"):
        await note("GET", f"{API}/{path}")
    await note("GET", f"{API}/conversation", session=SECRET, user=SECRET)
    await note("POST", f"{API}/runs", {"agent": SECRET})
    for run in runs:
        for part in ("", "/steps", "/graph", "/todos", "/messages", "/audit", "/events"):
            await note("GET", f"{API}/runs/{run}{part}")
        for step in (await served.get(f"/runs/{run}/steps"))["steps"]:
            await note("GET", f"{API}/runs/{run}/step", key=step["key"])
        await note("GET", f"{API}/blackboards/run:{run}")
        await note("GET", f"/a2a/{run}/.well-known/agent-card.json")
        await note("POST", f"/a2a/{run}", request("GetTask", id=run))
    for agent in ("holder", "talker", "broken"):
        message = {"messageId": agent, "role": "ROLE_USER", "parts": [{"text": SECRET}]}
        await note("POST", f"/a2a/{agent}", request("SendStreamingMessage", message=message))
    async with connected(served.url) as client:
        seen.append((await client.list_tools()).model_dump_json())
        for name, arguments in [("holder", {}), ("talker", {}), (GET_RUN, {"run": SECRET})]:
            seen.append((await client.call_tool(name, arguments)).model_dump_json())

    watching = {"Accept": "text/html", "Covey-Watched": asked["id"]}
    seen.append((await served.client.get("/approvals", headers=watching)).text)
    assert "Approved with a correction" in seen[-1]
    await served.runtime.purge("broken")  # Links that hold its masked names lead nowhere.
    pages = await crawl(served, "")
    seen += [f"{address} {page.text} {page.elements}" for address, page in pages.items()]
    seen.append((await look(served, "/start", code=404, agent=SECRET)).text)

    assert "[redacted]" in "".join(seen)
    for text in seen:
        at = text.find("marker-")
        assert at < 0, text[:80] + " ... " + text[max(at - 100, 0) : at + 60]
        assert files[0]["base64"] not in text, text[:80]


async def test_a_search_tells_nothing_about_a_secret(serve):
    served = await serve(api_keys=KEYS)
    await served.run("echo", SECRET, user=SECRET, session=SECRET, labels={"a": SECRET})
    await served.call("PUT", "/blackboards/b/entry", {"value": 1}, key=f"k-{SECRET}")

    assert (await served.get("/runs", search=SECRET[:6]))["runs"] == []
    assert (await served.get("/blackboards/b", prefix=f"k-{SECRET[:3]}"))["total"] == 0
    assert "k-[redacted]" in json.dumps(await served.get("/blackboards/b", prefix="k-"))


async def test_a_secret_that_is_streamed_in_pieces_is_masked(serve):
    watched = asyncio.Event()

    @covey.agent
    async def talker(task):
        await watched.wait()
        for character in f"mm {SECRET} or":
            yield character
        for piece in (
            f" {SECRET[:15]}",
            f"{SECRET[15:]}, {SECRET} ",
            SECRET[:2],
            SECRET[2:],
            " mark",
        ):
            yield piece

    served = await serve(talker, api_keys=KEYS)
    await served.post("/runs", {"agent": "talker", "id": "r"})

    streamed = ""
    async for event in served.events("r"):
        watched.set()
        streamed += event["text"] if event["type"] == "TextDelta" else ""

    assert streamed == f"mm {SECRET[:11]}[redacted] or [redacted], [redacted] ma[redacted] mark"


def test_however_a_stream_is_cut_the_second_half_of_a_secret_never_shows():
    secrets, chance = Secrets(), random.Random(0)
    secrets.add("abcdWXYZ")
    for _ in range(500):
        text = "".join(chance.choices(["abcdWXYZ", "abc", "a", " ", "ok"], k=8))
        cuts = sorted(chance.choices(range(len(text)), k=chance.randrange(20)))
        shown = before = ""
        for start, end in itertools.pairwise([0, *cuts, len(text)]):
            piece, before = secrets.redact_piece(before, text[start:end])
            shown += piece

        pattern = text.replace("abcdWXYZ", r"(abc|ab|a|)\[redacted]")
        assert re.fullmatch(pattern, shown), (text, cuts, shown)
