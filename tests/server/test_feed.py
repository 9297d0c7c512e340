import asyncio

import covey
from tests.server.support import API, clerk
from tests.support import collect, until


def speaker(second):
    async def speak(task):
        yield "one "
        await second.wait()
        yield "two"

    return covey.agent(speak)


async def test_a_stream_has_text_in_its_place_and_continues_from_an_id(serve):
    second = asyncio.Event()
    served = await serve(speaker(second))
    deltas = collect(served.runtime, covey.events.TextDelta)
    await served.post("/runs", {"agent": "speak", "id": "r"})
    await until(lambda: deltas)

    seen = []
    async for event in served.events("r"):
        seen.append((event["id"], event["type"], event.get("text")))
        if event["type"] in ("TextSoFar", "TextDelta"):
            second.set()

    assert seen[2][1:] in (("TextSoFar", "one "), ("TextDelta", "one "))
    assert seen[:2] + seen[3:] == [
        (1, "RunStarted", None),
        (2, "StepStarted", None),
        (None, "TextDelta", "two"),
        (3, "StepCompleted", None),
        (4, "RunEnded", None),
    ]
    rest = [each async for each in served.events("r", {"Last-Event-ID": "3"}, after=1)]
    assert [each["outcome"]["result"] for each in rest] == ["one two"]
    assert (await served.client.get(f"{API}/runs/r/events?after=4")).status_code == 204


async def test_it_follows_another_runtime_through_a_wait(serve, runtime):
    served, other = await serve(), runtime(clerk)
    waiting = await other.run("clerk")

    ids, endings = [], []
    async for event in served.events(waiting.run, follow=True):
        ids.append(event["id"])
        if event["type"] == "RunEnded":
            endings.append(event["outcome"]["status"])
            await other.approve(waiting.approvals[0].id)

    assert endings == ["waiting", "completed"]
    assert ids == [each.seq for each in await other.events(waiting.run)]


async def test_a_long_run_loses_no_event(serve):
    @covey.agent
    async def busy(task, ctx):
        for n in range(700):
            await ctx.step(f"s{n}", asyncio.sleep, 0, read_only=True)

    served = await serve(busy)
    await served.post("/runs", {"agent": "busy", "id": "r"})

    assert [each["id"] async for each in served.events("r")] == [*range(1, 1405)]


async def test_changes_by_another_runtime_are_announced(serve, runtime):
    served = await serve()
    await served.run("echo")

    async with served.client.stream("GET", f"{API}/changes") as response:
        async for line in response.aiter_lines():
            if line.startswith("data") and len((await served.get("/runs"))["runs"]) == 2:
                break
            if line.startswith("data"):
                await runtime(clerk).run("clerk", id="other")

    assert (await served.get("/approvals"))["total"] == 1
