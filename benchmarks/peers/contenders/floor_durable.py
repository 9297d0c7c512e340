"""`floor`, and about the least that a journal adds: a commit on a thread before each model call.

It records as many events as covey does, and signs them. It cannot resume, and checks nothing.
"""

import asyncio
import hmac
import json
import sqlite3
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import aiohttp
from common import (
    ARGS,
    BY_NAME,
    COSTS,
    INSTRUCTIONS,
    MODEL,
    PRICED,
    SCHEMAS,
    Budget,
    Run,
    joined,
    main,
)

SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE events (run, seq, data, signature, PRIMARY KEY (run, seq)) WITHOUT ROWID;
"""
Commit = tuple[list[tuple[str, int, str]], "asyncio.Future[None]"]


def write(queue: SimpleQueue[Commit | None], loop: asyncio.AbstractEventLoop) -> None:
    """Writes that queue up share a transaction. None ends the queue."""
    keyed = hmac.new(bytes(32), digestmod="sha256")

    def signature(data: str) -> bytes:
        (signing := keyed.copy()).update(data.encode())
        return signing.digest()

    with closing(sqlite3.connect(Path(ARGS.state_dir, "journal.db"))) as db:
        db.executescript(SETUP)
        while first := queue.get():
            commits = [first, *filter(None, (queue.get() for _ in range(queue.qsize())))]
            rows = [(*row, signature(row[-1])) for rows, _ in commits for row in rows]
            with db:
                db.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", rows)
            loop.call_soon_threadsafe(report, commits)


def report(commits: list[Commit]) -> None:
    for _, committed in commits:
        committed.set_result(None)


class Journal:
    def __init__(self, run: str, queue: SimpleQueue[Commit | None]) -> None:
        self._run, self._queue, self._seq = run, queue, 0
        self._rows: list[tuple[str, int, str]] = []

    def add(self, **event: Any) -> None:
        self._seq += 1
        self._rows.append((self._run, self._seq, json.dumps(event)))

    async def commit(self) -> None:
        rows, self._rows = self._rows, []
        self._queue.put((rows, committed := asyncio.get_running_loop().create_future()))
        await committed


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    queue = SimpleQueue[Commit | None]()
    writer = threading.Thread(target=write, args=(queue, asyncio.get_running_loop()), daemon=True)
    writer.start()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

        async def ask(messages: list[Any], budget: Budget, journal: Journal) -> Any:
            journal.add(started=MODEL)
            await journal.commit()
            body = {"model": MODEL, "messages": messages, "tools": SCHEMAS, "stream": True}
            async with http.post(f"{ARGS.base_url}/chat/completions", json=body) as reply:
                reply.raise_for_status()
                chunks = [json.loads(x[6:]) async for x in reply.content if x[:7] == b"data: {"]
            journal.add(spent=(usage := chunks.pop()["usage"]))
            message = chunks[0]["choices"][0]["delta"]
            if PRICED:
                budget.charge(usage)
                message = joined([chunk["choices"][0]["delta"] for chunk in chunks])
            journal.add(completed=message)
            return message

        async def run(job: str, prompt: str) -> str:
            messages = [
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": prompt},
            ]
            budget, journal = Budget(), Journal(job, queue)
            while (message := await ask(messages, budget, journal)).get("tool_calls"):
                messages.append(message)
                for call in message["tool_calls"]:
                    journal.add(started=(function := call["function"]))
                    journal.add(verdict="allow")
                    result = await BY_NAME[function["name"]](**json.loads(function["arguments"]))
                    journal.add(completed=result)
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            await journal.commit()
            COSTS.append(budget.spent)
            return str(message["content"])

        yield run
    queue.put(None)
    writer.join()


main(contender)
