"""Real servers on loopback: one in the test's own event loop, and one as the real command."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
from dataclasses import dataclass

import httpx2
import uvicorn
from fastapi.routing import iter_route_contexts

import covey
from covey.server import Server
from covey.server.app import _routes
from tests.support import COVEY, until

TOKENS = {name: f"{name}-token-0123456789" for name in ("owner", "view", "run", "approve")}
ROLES = ("view", "run", "approve")
SETTINGS = {
    "server": {"tokens": {f"{r}-bot": {"role": r, "token_env": f"T_{r}"} for r in ROLES}},
    "env": {f"T_{role}": TOKENS[role] for role in ROLES},
}
API = "/api/v1"


@covey.tool(approval=True)
def refund(cents: int) -> str:
    return f"refunded {cents}"


@covey.agent
async def clerk(task, ctx):
    """Refunds, once a person agrees."""
    return await ctx.call_tool(refund, {"cents": 5})


@covey.agent
def echo(task):
    """Says it back."""
    return task.prompt


class Deployment:
    """The agent `billing`, whose code a test changes by setting these fields."""

    def __init__(self):
        self.question, self.amount, self.fails, self.paid = "Pay?", 5, False, []

        @covey.agent
        def payer(task):
            self.paid.append(int(task.prompt))

        @covey.agent
        async def billing(task, ctx):
            await ctx.approve(self.question, name="gate")
            await ctx.call("payer", str(self.amount), name="pay")
            await ctx.approve("Close the case?", name="close")
            if self.fails:
                raise ValueError("the archive is down")

        self.agents = payer, billing

    async def stop_at_change(self, served, **changes):
        """The run `r`, which has paid 5 with a yes, and then met the changed code."""
        run = await served.run("billing", id="r")
        run = await served.post(f"/approvals/{run['approvals'][0]['id']}/approve", wait=100)
        vars(self).update(changes)
        return await served.post(f"/approvals/{run['approvals'][0]['id']}/approve", wait=100)


def bearer(name):
    return {"Authorization": f"Bearer {TOKENS[name]}"}


@dataclass
class Served:
    """`client` has the owner's token, and `url` as its base."""

    url: str
    client: httpx2.AsyncClient
    runtime: covey.Runtime | None = None
    process: subprocess.Popen | None = None
    token: str = TOKENS["owner"]

    async def call(self, method, path, body=None, status=None, headers=None, **params):
        response = await self.client.request(
            method, API + path, json=body, params=params, headers=headers
        )
        assert response.status_code == status if status else response.is_success, response.text
        return response.json()

    async def get(self, path, **options):
        return await self.call("GET", path, **options)

    async def post(self, path, body=None, **options):
        return await self.call("POST", path, body, **options)

    async def run(self, agent, prompt="", **body):
        """Start one, and wait until it ends or asks."""
        return await self.post("/runs", {"agent": agent, "prompt": prompt, **body}, wait=100)

    async def events(self, run, headers=None, **params):
        """Each event of a stream, with its `id`."""
        path = f"{API}/runs/{run}/events"
        async with self.client.stream("GET", path, headers=headers, params=params) as response:
            id = None
            async for line in response.aiter_lines():
                if line.startswith("id: "):
                    id = int(line[4:])
                elif line.startswith("data: "):
                    yield json.loads(line[6:]) | {"id": id}
                    id = None


def all_routes():
    """Every method and path, with the parameters filled in."""
    routes = iter_route_contexts(_routes().routes)
    found = {
        (m, re.sub(r"{[^}]*}", "x", each.path_format)) for each in routes for m in each.methods
    }
    return sorted({*found, ("GET", "/nowhere")})


def client_for(url, token):
    return http_client(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=120)


def http_client(**options):
    """For plain HTTP on this machine. Loading certificates would take longer than most tests."""
    return httpx2.AsyncClient(trust_env=False, verify=False, **options)


@contextlib.asynccontextmanager
async def serving(runtime, wrap=None, **options):
    """`wrap(server)` may return an app that it is mounted in."""
    server = Server(runtime, token=TOKENS["owner"], **options)
    config = uvicorn.Config(wrap(server) if wrap else server, log_config=None, ws="none")
    running = uvicorn.Server(config)
    running.capture_signals = contextlib.nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Saves 40 ms a request.
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(running.serve([listener]))
        await until(lambda: running.started or task.done())
        try:
            async with client_for(url, TOKENS["owner"]) as client:
                yield Served(url, client, runtime)
        finally:
            server.end_streams()
            running.should_exit = True
            await task


@contextlib.asynccontextmanager
async def serve_command(folder, *words, port=0):
    command = [*COVEY, "serve", "--working-dir", str(folder), "--port", str(port), *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url, _, token = (await asyncio.to_thread(process.stdout.readline)).partition("/?token=")
            assert token, "it did not start"
            async with client_for(url, token.strip()) as client:
                yield Served(url, client, process=process, token=token.strip())
        finally:
            process.kill()
