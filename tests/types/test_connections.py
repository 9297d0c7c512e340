"""Which failures of real HTTP clients leave a payment in doubt."""

import asyncio
import socket
import struct
import threading
import urllib.request

import aiohttp
import httpx2
import pytest
import requests

import covey

WAIT = 0.2


@pytest.fixture
def server():
    """Starts a server that reads a request and then fails in the given way. Returns its URL."""
    listener, over = socket.socket(), threading.Event()
    listener.bind(("127.0.0.1", 0))

    def serve(fault):
        with listener.accept()[0] as connection:
            connection.recv(65536)
            if fault == "resets":
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            elif fault == "stops halfway":
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nhalf")
            elif fault == "is silent":
                over.wait()

    def start(fault):
        if fault != "refuses":
            listener.listen()
            threading.Thread(target=serve, args=(fault,), daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}/"

    with listener:
        yield start
        over.set()


def with_urllib(url, timeout):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, b"", timeout) as response:
        response.read()


def with_requests(url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        session.post(url, timeout=timeout)


async def with_httpx(url, timeout):
    async with httpx2.AsyncClient(trust_env=False, verify=False) as client:
        await client.post(url, timeout=timeout)


async def with_aiohttp(url, timeout):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session:
        await (await session.post(url)).read()


async def status_after(runtime, pay, *args):
    async def payer(task, ctx):
        await ctx.step("pay", pay, *args)

    return (await runtime(payer, journal=":memory:").run("payer")).status


@pytest.mark.parametrize("post", [with_urllib, with_requests, with_httpx, with_aiohttp])
@pytest.mark.parametrize("fault", ["resets", "closes", "stops halfway", "is silent", "refuses"])
async def test_a_request_that_may_have_arrived_is_in_doubt(runtime, server, post, fault):
    status = await status_after(runtime, post, server(fault), WAIT if fault == "is silent" else 60)

    assert status == ("failed" if fault == "refuses" else "waiting")


def after(first, then, *, hidden=False):
    def pay():
        try:
            raise first
        except Exception as error:
            raise then from (None if hidden else error)

    return pay


@pytest.mark.parametrize(
    ("pay", "status"),
    [
        (after(TimeoutError(), covey.ToolError("could not pay")), "waiting"),
        (after(BrokenPipeError(), RuntimeError("no"), hidden=True), "waiting"),
        (after(TimeoutError(), ConnectionRefusedError()), "waiting"),
        (after(KeyError(), ExceptionGroup("two", [KeyError(), ConnectionError()])), "waiting"),
        (after(socket.gaierror(), requests.ConnectionError()), "failed"),
        (after(ValueError(), covey.ToolError("declined")), "failed"),
        (after(TimeoutError(), covey.NothingDone("the lock was not free")), "failed"),
    ],
)
async def test_the_whole_chain_of_an_exception_counts(runtime, pay, status):
    assert await status_after(runtime, pay) == status


async def test_an_error_that_holds_a_secret_is_in_doubt_too(runtime):
    async def payer(task, ctx):
        await ctx.step("pay", after(TimeoutError(), OSError("POST /?key=sk-12345678")))

    (asked,) = (await runtime(payer, secrets=["sk-12345678"]).run("payer")).approvals

    assert "(OSError: POST /?key=[redacted])" in asked.question


async def test_a_timeout_that_the_caller_is_handling_is_not_the_steps_own(runtime):
    async def decline():
        raise ValueError("declined")

    async def payer(task, ctx):
        try:
            await asyncio.wait_for(asyncio.Event().wait(), 0)
        except TimeoutError:
            await ctx.step("pay", decline)

    assert (await runtime(payer).run("payer")).error.message == "ValueError: declined"
