"""A server in this process, which jobs call without a socket. CPU includes the client's."""

import contextlib
from collections.abc import AsyncIterator

import httpx2

import covey
from covey.server import Server

TOKEN = "a-token-for-the-benchmark"


@contextlib.asynccontextmanager
async def client_of(runtime: covey.Runtime) -> AsyncIterator[httpx2.AsyncClient]:
    server = Server(runtime, token=TOKEN)
    transport, headers = httpx2.ASGITransport(server), {"Authorization": f"Bearer {TOKEN}"}
    async with (
        server.lifespan(),
        httpx2.AsyncClient(
            transport=transport, base_url="http://localhost", headers=headers, trust_env=False
        ) as client,
    ):
        yield client
