"""Schedules, webhooks and notifications."""

import hashlib
import hmac
import json
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import RawTestServer

import covey
from benchmarks.growth.agents import echo, run_many
from benchmarks.growth.measuring import Figures, job
from benchmarks.growth.serving import client_of
from covey.testing import SkippingClock

SECRET = "a-secret-for-the-benchmark"


@job(50, "due times of a schedule")
async def schedules(folder: Path, count: int) -> Figures:
    figures, clock = Figures(), SkippingClock()
    clock.skip(3600 - clock.now() % 3600 + 1800)  # Half past, well clear of a due time.
    triggers = {"hourly": {"cron": "0 * * * *", "run": "echo", "prompt": "${due}"}}
    async with covey.Runtime([echo], folder=folder, clock=clock, triggers=triggers) as runtime:
        await runtime.tick()
        with figures.cpu("firing each"):
            await clock.advance(runtime, f"{count}h")
        assert len(await runtime.runs(status="completed", limit=2 * count)) == count
    figures.journal(folder)
    return figures


@job(50, "webhooks")
async def webhooks(folder: Path, count: int) -> Figures:
    figures = Figures()
    triggers = {"paid": {"webhook": {"scheme": "github", "secret_env": "SECRET"}, "run": "echo"}}
    runtime = covey.Runtime([echo], folder=folder, triggers=triggers, env={"SECRET": SECRET})
    async with client_of(runtime) as client:
        with figures.cpu("each delivery and its run"):
            for number in range(count):
                body = json.dumps({"order": number}).encode()
                signature = hmac.new(SECRET.encode(), body, hashlib.sha256).hexdigest()
                headers = {"X-Hub-Signature-256": f"sha256={signature}"}
                reply = await client.post("/hooks/paid", content=body, headers=headers)
                assert reply.status_code == 202, reply.text
                async for _ in runtime.follow(reply.json()["run"]):
                    pass
        assert len(await runtime.runs(status="completed", limit=2 * count)) == count
    return figures


@job(50, "notifications")
async def notifications(folder: Path, count: int) -> Figures:
    async def receive(request: web.BaseRequest) -> web.Response:
        notified.add((await request.json())["run"])
        return web.Response()

    figures, notified = Figures(), set()
    async with RawTestServer(receive) as target:
        notify = [{"on": ["completed"], "url": str(target.make_url("/"))}]
        with figures.cpu("the runs, and sending one for each"):
            async with covey.Runtime([echo], folder=folder, notify=notify, env={}) as runtime:
                await run_many(runtime, "echo", count)
                await runtime.tick()
    assert len(notified) == count
    return figures
