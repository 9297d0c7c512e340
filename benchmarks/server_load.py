"""Loads `covey serve`: waves of concurrent runs with watchers, then one long run among very many.

    uv run python benchmarks/server_load.py [--runs 500] [--watchers 50] [--history 100000]
        [--approvals 11000]

Linux only, since it reads the server's memory from /proc. It fails if a watcher loses an event,
or if the heap has not shrunk back afterwards.
"""

import argparse
import asyncio
import contextlib
import json
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp

AGENTS = """
import asyncio, gc, sys
import covey

@covey.agent
async def worker(task, ctx):
    await ctx.blackboard.shared("gate").wait(task.prompt)  # Until all of the wave are under way.
    for step in range(10):
        await ctx.step(f"step-{step}", asyncio.sleep, 0.05, read_only=True)
        for _ in range(10):
            yield "word "

@covey.agent
async def asker(task, ctx):
    await ctx.step("look", asyncio.sleep, 0, read_only=True)
    return (await ctx.approve("Go on?")).approved

@covey.agent
async def heap(task):
    gc.collect()
    return sys.getallocatedblocks()

@covey.agent
async def long(task, ctx):
    for step in range(10_000):
        await ctx.step(f"step-{step}", asyncio.sleep, 0, read_only=True)
"""
WAVES, CLIENTS = 5, 20
MAX_GROWTH = 1.05
IDLE_CONNECTION_SECONDS = 7
API = "/api/v1"


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[tuple[int, str, str]]:
    command = [sys.executable, "-m", "covey", "-C", str(folder), "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            url, _, token = server.stdout.readline().strip().partition("/?token=")
            yield server.pid, url, token
        finally:
            server.terminate()


def megabytes(pid: int) -> float:
    found = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


async def call(http: aiohttp.ClientSession, method: str, path: str, body: object = None) -> bytes:
    async with http.request(method, path, json=body, raise_for_status=True) as response:
        return await response.read()


async def watch(http: aiohttp.ClientSession, run: str, connected: asyncio.Semaphore) -> int:
    ids = []
    async with http.get(f"{API}/runs/{run}/events", raise_for_status=True) as stream:
        connected.release()
        ids += [int(line[4:]) async for line in stream.content if line.startswith(b"id: ")]
    last = json.loads(await call(http, "GET", f"{API}/runs/{run}"))["last_event"]
    assert ids == [*range(1, last + 1)], f"the watcher of {run} lost an event"
    return len(ids)


async def wave(http: aiohttp.ClientSession, pid: int, name: str, runs: int, watchers: int) -> None:
    began, ids = time.perf_counter(), [f"{name}-{number}" for number in range(runs)]
    starts = ({"agent": "worker", "prompt": name, "id": id} for id in ids)
    await asyncio.gather(*(call(http, "POST", f"{API}/runs", body) for body in starts))
    connected = asyncio.Semaphore(0)
    watching = asyncio.gather(*(watch(http, id, connected) for id in ids[:watchers]))
    for _ in range(watchers):
        await connected.acquire()
    listed = f"{API}/runs?status=running&limit=1000"
    assert len(json.loads(await call(http, "GET", listed))["runs"]) == min(runs, 1000)
    peak = megabytes(pid)
    await call(http, "PUT", f"{API}/blackboards/gate/entry?key={name}", {"value": True})
    events = sum(await watching)
    while json.loads(await call(http, "GET", listed))["runs"]:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    seconds = time.perf_counter() - began
    unfinished = f"{API}/runs?status=failed&status=interrupted"
    assert not json.loads(await call(http, "GET", unfinished))["runs"]
    print(
        f"{name}: {runs} runs in {seconds:.1f} s, {events} events watched and none lost, "
        f"{peak:.0f} MB under way, {megabytes(pid):.0f} MB after"
    )


async def approvals(http: aiohttp.ClientSession, pid: int, runs: int) -> None:
    """Resident memory, without a forced collection, as runs wait for a person and then end."""

    async def client(count: int) -> None:
        for _ in range(count):
            waiting = json.loads(
                await call(http, "POST", f"{API}/runs?wait=60", {"agent": "asker"})
            )
            approve = f"{API}/approvals/{waiting['approvals'][0]['id']}/approve?wait=60"
            assert json.loads(await call(http, "POST", approve, {}))["status"] == "completed"

    sizes = [megabytes(pid)]
    for _ in range(runs // 1000):
        await asyncio.gather(*(client(1000 // CLIENTS) for _ in range(CLIENTS)))
        sizes.append(megabytes(pid))
    print(f"MB at each 1,000 runs with an approval: {' '.join(f'{each:.0f}' for each in sizes)}")
    assert sizes[-1] < sizes[len(sizes) // 2] * MAX_GROWTH, "the server's memory does not level off"


async def live_blocks(http: aiohttp.ClientSession) -> int:
    """Resident memory alone cannot show a leak: Python keeps the pages that it has once used."""
    await asyncio.sleep(IDLE_CONNECTION_SECONDS)
    ran = await call(http, "POST", f"{API}/runs?wait=60", {"agent": "heap"})
    return int(json.loads(ran)["result"])


def add_history(journal: Path, count: int) -> None:
    """Copies of one run's row in the index, which is all that a list reads."""
    columns = "agent, labels, status, created, updated, seq, head"
    with contextlib.closing(sqlite3.connect(journal)) as db, db:
        db.execute(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)"
            f" INSERT INTO runs (id, title, {columns})"
            f" SELECT 'old-' || i, 'Order ' || i || ' came broken', {columns}"
            " FROM n, runs WHERE number = 1",
            (count,),
        )


async def timed(http: aiohttp.ClientSession, path: str) -> None:
    times = []
    for _ in range(4):
        began = time.perf_counter()
        await call(http, "GET", path)
        times.append(1000 * (time.perf_counter() - began))
    print(f"{path}: {times[0]:.0f} ms at first, then {min(times[1:]):.0f} ms")


async def measure(
    folder: Path, options: argparse.Namespace, pid: int, url: str, token: str
) -> None:
    headers, connector = {"Authorization": f"Bearer {token}"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, headers=headers, connector=connector) as http:
        await wave(http, pid, "warm-up", 1, 1)
        await approvals(http, pid, options.approvals)
        before = await live_blocks(http)
        for number in range(1, WAVES + 1):
            await wave(http, pid, f"wave-{number}", options.runs, options.watchers)
        after = await live_blocks(http)
        print(f"live blocks: {before:,} before, {after:,} after")
        assert after < before * MAX_GROWTH, "the server has kept memory"
        await call(http, "POST", f"{API}/runs?wait=600", {"agent": "long", "id": "long"})
        add_history(folder / ".covey/journal.db", options.history)
        for path in ("/", "/?search=broken+77777", "/?status=failed", "/runs/long"):
            await timed(http, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (
        ("runs", 500),
        ("watchers", 50),
        ("history", 100_000),
        ("approvals", 11_000),
    ):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name) / "agents").mkdir()
        (folder / "load.py").write_text(AGENTS)
        with serving(folder.parent) as server:
            asyncio.run(measure(folder.parent, options, *server))


if __name__ == "__main__":
    main()
