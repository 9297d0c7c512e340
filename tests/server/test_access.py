import asyncio
import re

import pytest
from fastapi import FastAPI

import covey
from covey.journal.boards import SESSIONS
from covey.server import Server, middleware, sessions
from tests.server.support import (
    API,
    ROLES,
    SETTINGS,
    TOKENS,
    all_routes,
    bearer,
    echo,
    http_client,
    serving,
)

HTML = {"Accept": "text/html"}


@pytest.fixture
async def stranger():
    async with http_client() as client:
        yield client


def roles_for(method, path):
    if path.startswith("/mcp") or (path.startswith("/a2a") and method == "POST"):
        return ["run"]
    if method in ("GET", "HEAD") or path.startswith(("/static", f"{API}/session")):
        return ROLES
    if path.endswith("/feedback"):
        return ["run", "approve"]
    return ["approve" if "/approvals/" in path else "run"]


@pytest.mark.slow
async def test_every_route_needs_a_token_and_its_role(serve, stranger):
    served = await serve()
    routes = set(all_routes())
    assert {("POST", f"{API}/runs/x/cancel"), ("GET", f"{API}/openapi.json")} < routes

    async def status(method, path, headers):
        async with stranger.stream(method, served.url + path, headers=headers) as response:
            return response.status_code

    routes.remove(("POST", "/hooks/x"))  # It needs a signature: see test_hooks.py.
    for method, path in sorted(routes):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}):
            assert await status(method, path, headers) == (200 if path == "/healthz" else 401), path
        for role in ROLES:
            refused = await status(method, path, bearer(role)) == 403
            assert refused == (role not in roles_for(method, path)), (method, path, role)


async def sign_in(browser, served, role):
    """The header with the session's key. The client keeps the cookie."""
    page = await browser.get(served.url, params={"token": TOKENS[role]}, headers=HTML)
    assert "HttpOnly" in page.headers["set-cookie"]
    assert TOKENS[role] not in page.headers["set-cookie"] + page.text
    return {"Covey-Session-Key": re.search(r'data-new-key="(\w+)"', page.text)[1]}


async def test_the_link_gives_a_session_that_other_sites_cannot_use(serve, stranger):
    served = await serve()
    start = {"url": f"{served.url}{API}/runs", "json": {"agent": "echo"}}
    assert (await stranger.post(**start, params={"token": served.token})).status_code == 401

    key = await sign_in(stranger, served, "run")

    assert (await stranger.get(f"{served.url}{API}/me", headers=key)).json()["name"] == "run-bot"
    for origin, status in {served.url: 201, "http://127.0.0.1:1": 403, "null": 403}.items():
        response = await stranger.post(**start, headers=key | {"Origin": origin})
        assert response.status_code == status, origin
        assert "access-control-allow-origin" not in response.headers
        assert "default-src 'none'" in response.headers["content-security-policy"]


@pytest.mark.slow
@pytest.mark.both_stores
async def test_a_session_ends_with_its_token_with_time_or_with_the_next(
    serve, stranger, monkeypatch
):
    served = await serve()

    async def status(key, cookies):
        cookie = "; ".join(f"{name}={value}" for name, value in cookies.items())
        headers = key | {"Cookie": cookie, "Host": served.url[7:]}
        return (await stranger.get(f"{server.url}{API}/me", headers=headers)).status_code

    server = served
    first = await sign_in(stranger, served, "run"), dict(stranger.cookies)
    assert await sign_in(stranger, served, "run") == first[0]
    second = await sign_in(stranger, served, "view"), dict(stranger.cookies)
    assert [await status(*first), await status(first[0], second[1])] == [401, 401]

    server = await serve()  # Another server of the same journal.
    assert await status(*second) == 200
    server = await serve(env=SETTINGS["env"] | {"T_view": "a-new-token-0123456789"})
    assert await status(*second) == 401

    server = served
    monkeypatch.setattr(sessions, "SESSION_SECONDS", -1)
    assert await status(await sign_in(stranger, served, "run"), dict(stranger.cookies)) == 401


async def test_sessions_are_on_no_blackboard_that_a_token_can_reach(serve, stranger):
    served = await serve()
    await sign_in(stranger, served, "view")

    assert await served.runtime.blackboards() == {}
    await served.get(f"/blackboards/{SESSIONS}", status=400)
    await served.call("PUT", f"/blackboards/{SESSIONS}/entry", {"value": 1}, 400, key="k")


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("a.corp.test", 200),
        ("rebound.test", 403),
        ("localhost.rebound.test", 403),
        ("rebound.test@127.0.0.1", 403),
    ],
)
async def test_only_its_own_names_are_answered(serve, host, status):
    served = await serve(server={"hosts": ["*.corp.test"]})

    await served.get("/me", headers={"Host": host}, status=status)


async def test_a_large_body_is_refused_whether_or_not_it_says_so(serve):
    served = await serve(limits={"input_bytes": 1000})

    async def chunks():
        for _ in range(3):
            yield b" " * 500

    await served.post("/runs", {"agent": "echo", "prompt": "x" * 1000}, status=413)
    assert (await served.client.post(f"{API}/runs", content=chunks())).status_code == 413


@pytest.mark.slow
async def test_a_client_that_stops_reading_is_dropped_and_the_run_goes_on(serve, monkeypatch):
    @covey.agent
    async def talker(task, ctx):
        for n in range(40):
            await ctx.step(f"s{n}", lambda n=n: str(n) * 500_000, read_only=True)
        await ctx.approve("More?")

    monkeypatch.setattr(middleware, "STALL_SECONDS", 0.2)
    served = await serve(talker, server={"max_streams": 1})
    run = (await served.post("/runs", {"agent": "talker"}))["run"]
    _, writer = await asyncio.open_connection(*served.url[7:].split(":"))
    path = f"{API}/runs/{run}/events?follow=1&token={served.token}"
    writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    await writer.drain()

    while not await served.runtime.approvals():
        await asyncio.sleep(0.05)
    # The one stream that is allowed becomes free, though its client has not gone.
    while (await served.client.get(f"{API}/runs/{run}?wait=9")).status_code == 429:
        await asyncio.sleep(0.05)

    assert (await served.get(f"/runs/{run}"))["status"] == "waiting"
    writer.transport.abort()


async def test_it_can_be_mounted(runtime, stranger):
    def mounted(server):
        app = FastAPI(lifespan=server.lifespan)
        app.mount("/covey", server)
        return app

    async with serving(runtime(echo), mounted) as served:
        served.client.base_url = f"{served.url}/covey"

        assert (await served.run("echo", "Hi."))["result"] == "Hi."
        assert (await stranger.get(f"{served.url}/covey/healthz")).status_code == 200
        assert (await stranger.get(f"{served.url}/covey{API}/runs")).status_code == 401
        linked = await stranger.get(f"{served.url}/covey/?token={served.token}", headers=HTML)
        assert "Path=/covey" in linked.headers["set-cookie"]


@pytest.mark.parametrize(
    ("token", "env", "message"),
    [
        ("short", {}, "at least 16"),
        (TOKENS["view"], {}, 'also the token of "owner"'),
        (None, {"T_run": ""}, "T_run is not set"),
    ],
)
def test_a_weak_or_missing_token_keeps_it_from_starting(runtime, token, env, message):
    with pytest.raises(covey.ConfigError, match=message):
        Server(runtime(**SETTINGS | {"env": SETTINGS["env"] | env}), token=token)
