import asyncio
import json
import time

import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi import APIRouter

import covey
from covey.runtime.runtime import manager_of
from covey.server import Server, api, user_tokens
from covey.server.access import Caller
from covey.server.problems import Refused
from covey.server.service import Service
from covey.testing import ScriptedModel
from covey.types.errors import NotFound
from tests.server.support import API, SETTINGS, TOKENS, Served, all_routes

SECRET = "0123456789abcdef" * 4
SITE = "https://shop.example.com"
OPEN = {
    *(("GET", f"{API}/{each}") for each in ("me", "agents", "conversation", "runs")),
    *(("GET", f"{API}/runs/x{each}") for each in ("", "/events", "/feedback")),
    ("POST", f"{API}/runs/x/feedback"),
    *(("POST", f"{API}/runs{each}") for each in ("", "/x/answer", "/x/steer", "/x/cancel")),
    *(("POST", each) for each in ("/v1/chat/completions", "/ag-ui/x", "/ai-sdk/x")),
    ("GET", "/v1/models"),
}


@covey.agent
async def asker(task, ctx):
    return await ctx.ask(f"Which {task.prompt}?", options=["red"])


@covey.agent
async def diary(task, ctx):
    earlier = await ctx.memory.get("note")
    await ctx.memory.put("note", task.prompt)
    return earlier


@covey.agent
async def backstage(task, ctx):
    return await ctx.ask("INTERNAL?")


@covey.agent
async def desk(task, ctx):
    await ctx.approve("INTERNAL question", data={"margin": "INTERNAL"})
    await ctx.call("INTERNAL_notes", "INTERNAL task")
    if task.prompt == "fail":
        raise covey.CoveyError("INTERNAL error", kind="INTERNAL", partial="INTERNAL work")
    return (await ctx.call("INTERNAL_voice", "INTERNAL task", for_user=True)).result


def saying(name, text):
    model = ScriptedModel(lambda request: text, name=f"scripted/{name}")
    return covey.ModelAgent(name, instructions="INTERNAL instructions", model=model)


class Issuer:
    """Signs tokens with the secret, or with the newest of the keys that it publishes."""

    def __init__(self):
        self.keys, self.fetches, self.is_down, self.url = {}, 0, False, None

    def add_key(self):
        self.keys[f"k{len(self.keys)}"] = ec.generate_private_key(ec.SECP256R1())

    async def publish(self, request):
        self.fetches += 1
        public = jwt.algorithms.ECAlgorithm.to_jwk
        keys = [public(k.public_key(), as_dict=True) | {"kid": id} for id, k in self.keys.items()]
        shared = jwt.algorithms.HMACAlgorithm.to_jwk(SECRET, as_dict=True) | {"kid": "shared"}
        keys += [shared, {"kty": "RSA", "alg": "none"}, 7]  # None of these may be used.
        return web.json_response({"keys": keys}, status=500 if self.is_down else 200)

    def token(self, user, kid=None, **claims):
        claims = {"sub": user, "aud": "shop", "iss": "login", "exp": time.time() + 600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        if not self.url:
            return jwt.encode(claims, SECRET, "HS256")
        newest, key = [*self.keys.items()][-1]
        return jwt.encode(claims, key, "ES256", {"kid": kid or newest})

    def header(self, user, **claims):
        return header(self.token(user, **claims))


def header(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
async def issuer(request):
    made = Issuer()
    if getattr(request, "param", "secret") == "secret":
        yield made
        return
    made.add_key()
    (app := web.Application()).router.add_get("/keys", made.publish)
    async with LocalServer(app) as server:
        made.url = str(server.make_url("/keys"))
        yield made


both_kinds = pytest.mark.parametrize("issuer", ["secret", "jwks"], indirect=True)


@pytest.fixture
def shop(serve, issuer):
    async def start(**changes) -> Served:
        key = {"jwks_url": issuer.url} if issuer.url else {"secret_env": "JWT"}
        settings = {"audience": "shop", "issuer": "login", "agents": ["asker", "d*", "echo"]}
        return await serve(
            *(asker, diary, backstage, desk),
            *(saying("INTERNAL_notes", "INTERNAL text"), saying("INTERNAL_voice", "Hello")),
            server={"jwt": key | settings | changes, "origins": [SITE]},
            env=SETTINGS["env"] | {"JWT": SECRET},
        )

    return start


async def say(served, who, agent, prompt="", status=None, **body):
    body = {"agent": agent, "prompt": prompt, **body}
    return await served.post("/runs", body, headers=who, wait=100, status=status)


@pytest.mark.slow
@both_kinds
async def test_no_route_shows_or_changes_another_users_run(shop, issuer):
    served, ann, bob = await shop(), issuer.header("ann-PRIVATE"), issuer.header("bob")
    run = (await say(served, ann, "asker", "PRIVATE", session="s", id="1"))["run"]
    gated = (await say(served, ann, "desk", "PRIVATE"))["run"]
    before = [await served.get(f"/runs/{each}") for each in (run, gated)]
    own = (await say(served, bob, "asker", "hat", session="s", id="1", status=201))["run"]

    async def ask(method, path, id, **query):
        body = {"text": "x"} if path.endswith(("answer", "steer")) else {"agent": "echo"}
        url, query = path.replace("/x", f"/{id}"), {"session": "s", "source": id, **query}
        body = {"source": id} if "/trace" in path else body
        body = {"good": False} if path.endswith("feedback") else body
        response = await served.client.request(method, url, json=body, params=query, headers=bob)
        for hidden in ("PRIVATE", run, gated):
            assert hidden not in response.text, (method, path)
        return response.status_code, response.text

    traces = {("GET", "/trace"), ("GET", f"{API}/trace"), ("POST", f"{API}/trace/undo")}
    assert traces < {*all_routes()}
    assert "PRIVATE" in str(await served.get("/trace", source=run))
    for method, path in all_routes():
        if path == "/healthz" or path.startswith("/hooks/"):  # They take no token.
            continue
        for id in (run, gated, before[1]["approvals"][0]["id"]):
            status, text = await ask(method, path, id)
            assert (status == 403) == ((method, path) not in OPEN), (method, path)
            if "/x" in path:
                assert status >= 400
                assert (status, text) == await ask(method, path, "missing")
        await ask(method, path, run, user="ann-PRIVATE")
        if (method, path) not in OPEN:
            assert (await ask(method, path, own))[0] == 403
    pages = [await ask("GET", f"{API}/runs", "", before=id) for id in (run, "missing")]
    assert pages[0] == pages[1]
    assert [await served.get(f"/runs/{each}") for each in (run, gated)] == before


async def test_a_user_starts_answers_steers_and_cancels(shop, issuer):
    served, ann = await shop(), issuer.header("ann")
    asked = await say(served, ann, "asker", "hat", session="s", id="1", status=201)
    assert asked["waits"][0]["question"] == "Which hat?"
    assert await say(served, ann, "asker", "hat", session="s", id="1", status=200) == asked
    assert (await say(served, ann, "asker", "red", session="s"))["result"] == "red"
    (turn,) = (await served.get("/conversation", headers=ann, session="s"))["turns"]
    assert (turn["prompt"], turn["result"]) == ("hat", "red")
    full = await served.get(f"/runs/{asked['run']}")
    assert (full["user"], full["by"]) == ("ann", "user:ann")

    path = f"/runs/{(await say(served, ann, 'asker'))['run']}"
    done = await served.post(f"{path}/answer", {"text": "blue"}, headers=ann, wait=100, status=202)
    assert done["result"] == "blue"
    path = f"/runs/{(await say(served, ann, 'desk'))['run']}"
    await served.post(f"{path}/steer", {"text": "Hurry"}, headers=ann, status=202)
    assert (await served.post(f"{path}/cancel", headers=ann))["status"] == "cancelled"


async def test_a_user_gives_and_reads_only_their_own_feedback(shop, issuer):
    served, ann = await shop(), issuer.header("ann")
    path = f"/runs/{(await say(served, ann, 'desk'))['run']}/feedback"
    (approval,) = (await served.get("/approvals"))["approvals"]
    await served.post(f"/approvals/{approval['id']}/reject", {"note": "INTERNAL note"}, wait=100)
    assert await served.get(path, headers=ann) == {"feedback": [], "verdict": None}

    given = await served.post(path, {"good": True, "note": "Thanks"}, headers=ann)
    await served.post(path, {"good": False, "note": "INTERNAL opinion"})
    assert {*given} == {"verdict", "note", "expected", "at"}
    assert await served.get(path, headers=ann) == {"feedback": [given], "verdict": "good"}
    everyones = (await served.get(path))["feedback"]
    assert [each["by"] for each in everyones] == ["owner", "user:ann", "owner"]
    await served.get("/runs", headers=ann, feedback="bad", status=403)

    await served.run("backstage", user="ann", id="hidden")
    await served.post("/runs/hidden/feedback", {"good": True}, headers=ann, status=404)
    await served.get("/runs/hidden/feedback", headers=ann, status=404)


@pytest.mark.parametrize("is_an_opinion", [True, False])
async def test_a_users_later_feedback_does_not_override_the_staffs(shop, issuer, is_an_opinion):
    served, ann = await shop(), issuer.header("ann")
    run = (await say(served, ann, "desk"))["run"]
    (approval,) = (await served.get("/approvals"))["approvals"]
    verb, path = "approve" if is_an_opinion else "reject", f"/runs/{run}/feedback"
    await served.post(f"/approvals/{approval['id']}/{verb}", wait=100)
    if is_an_opinion:
        await served.post(path, {"good": False, "expected": "Ours"})
    for good in (False, True):
        await served.post(path, {"good": good, "expected": "Mine"}, headers=ann)
        assert (await served.get(path))["verdict"] == "bad"
        expected = "Ours" if is_an_opinion else None if good else "Mine"
        assert (await served.runtime.case(run)).get("expected") == expected


async def test_memory_is_each_users_own(shop, issuer):
    served = await shop()
    turns = [("ann", "a"), ("bob", "b"), ("ann", "c")]
    seen = [await say(served, issuer.header(user), "diary", text) for user, text in turns]
    assert [each["result"] for each in seen] == [None, None, "a"]


async def test_a_user_chooses_no_terms_and_only_listed_agents(shop, issuer):
    served, ann = await shop(), issuer.header("ann")
    choices = {"user": "bob", "model": "a/b", "budget": {"usd": 9}, "limits": {}}
    for key, value in (choices | {"labels": {"plan": "gold"}, "correlation_id": "c"}).items():
        await say(served, ann, "echo", status=403, **{key: value})
    refusals = [await say(served, ann, name, status=404) for name in ("clerk", "dairy", "nobody")]
    assert refusals[0] == refusals[1] == refusals[2]
    listed = await served.get("/agents", headers=ann)
    assert {each["name"] for each in listed} == {"asker", "diary", "desk", "echo"}
    await say(await shop(agents=[]), ann, "echo", status=404)


def test_a_glob_admits_no_built_in_agent_and_no_other_prefix():
    names = ["clerk", "shop:clerk", "covey:supervisor", "covey:coder"]
    for globs, expected in {("*",): [0], ("*:*",): [1], ("covey:coder",): [3]}.items():
        caller = Caller("user:ann", frozenset(), "ann", globs)
        assert [n for n, name in enumerate(names) if caller.may_use(name)] == expected


@pytest.mark.slow
async def test_a_users_runs_of_unlisted_agents_are_hidden(shop, issuer):
    served, ann = await shop(), issuer.header("ann")
    own = [(await say(served, ann, "echo"))["run"] for _ in range(2)]
    for id in ("a", None, None):
        await served.run("backstage", user="ann", session="s", id=id)
        await served.run("backstage", user="ann")
    await served.get("/runs/a", headers=ann, status=404)
    await say(served, ann, "echo", "yes", session="s", status=409)
    assert (await served.get("/conversation", headers=ann, session="s"))["turns"] == []
    first = await served.get("/runs", headers=ann, limit=1)
    second = await served.get("/runs", headers=ann, limit=1, before=first["next"])
    assert [each["run"] for each in second["runs"] + first["runs"]] == own
    assert second["next"] is None


@pytest.mark.parametrize(
    ("prompt", "verdict", "status"),
    [("", "approve", "completed"), ("fail", "approve", "failed"), ("", "reject", "rejected")],
)
async def test_a_user_sees_nothing_internal(shop, issuer, prompt, verdict, status):
    served, ann = await shop(), issuer.header("ann")
    waiting = await say(served, ann, "desk", prompt, session="s")
    assert waiting["waits"] == [{"kind": "approval", "until": None}]
    run, events = waiting["run"], []
    (approval,) = (await served.get("/approvals"))["approvals"]
    async for event in (stream := served.events(run, ann, follow=True)):
        events.append(event)
        if event["type"] == "RunStarted":
            await served.post(f"/approvals/{approval['id']}/{verdict}", {"note": "INTERNAL note"})
        if event["type"] == "RunEnded" and event["outcome"]["status"] != "waiting":
            break
    await stream.aclose()

    paths = (f"/runs/{run}", "/runs", "/conversation", "/agents")
    views = [await served.get(path, headers=ann, session="s") for path in paths]
    assert views[0]["status"] == status
    assert "INTERNAL" not in json.dumps([waiting, events, views])
    text = "".join(each.get("text", "") for each in events)
    assert (text or None) == views[0]["result"] == ("Hello" if status == "completed" else None)
    assert "ApprovalAsked" in [each["type"] for each in events]


@pytest.mark.slow
async def test_a_stream_ends_when_its_token_expires(shop, issuer):
    served = await shop()
    run = (await say(served, issuer.header("ann"), "asker"))["run"]
    brief = issuer.header("ann", exp=time.time() + 2)
    async with asyncio.timeout(10):
        events = [each["type"] async for each in served.events(run, brief, follow=True)]
    assert events == ["RunStarted", "WaitStarted", "RunEnded"]
    await served.get(f"/runs/{run}", headers=brief, status=401)


async def test_the_service_refuses_whichever_route_calls_it(shop):
    served = await shop()
    service = Service(served.runtime, await manager_of(served.runtime), None)
    ann = Caller("user:ann", frozenset({"run"}), "ann", ("asker",))
    await served.run("asker", id="r", user="bob")
    for call in (
        service.send(ann, "asker", "", {"workspace": "."}),
        service.resume(ann, "r", {}, None, None),
        service.fork(ann, "r", "asker", None, {}),
        service.signal(ann, "r", "go", None, None),
        service.undo(ann, "r"),
        service.answer(ann, "id", covey.Answer(True)),
    ):
        with pytest.raises(Refused):
            await call
    for call in (
        service.send(ann, "echo", "", {}),
        service.answer_question(ann, "r", "red", {}),
        service.steer(ann, "r", "red", None),
        service.cancel(ann, "r"),
        service.give_feedback(ann, "r", True, "", None),
    ):
        with pytest.raises(NotFound):
            await call


async def test_a_new_route_is_closed_although_its_path_fits_an_open_one(shop, issuer, monkeypatch):
    (router := APIRouter()).get(f"{API}/runs/export")(lambda: "everything")
    router.include_router(api.router)
    monkeypatch.setattr(api, "router", router)
    served = await shop()
    assert await served.get("/runs/export") == "everything"
    await served.get("/runs/export", headers=issuer.header("ann"), status=403)


@both_kinds
async def test_bad_tokens_are_refused(shop, issuer):
    served, claims = await shop(), {"sub": "ann", "aud": "shop", "iss": "login", "exp": 2**32}
    wrong = [{"exp": None}, {"exp": 1}, {"aud": None}, {"aud": "x"}, {"iss": "x"}, {"nbf": 2**32}]
    for token in (
        *(issuer.token("ann", **each) for each in wrong),
        *(issuer.token(user) for user in (None, "", "a\0")),
        jwt.encode(claims, None, "none", {"kid": "k0"}),
        jwt.encode(claims, SECRET[::-1], "HS256", {"kid": "k0"}),
        jwt.encode(claims, SECRET, "HS256" if issuer.url else "HS512", {"kid": "shared"}),
        jwt.encode(claims, ec.generate_private_key(ec.SECP256R1()), "ES256", {"kid": "k0"}),
        "a.b.c",
    ):
        await served.get("/me", headers=header(token), status=401)
    await served.get("/me", token=issuer.token("ann"), status=401)
    by_number = await shop(claim="uid")
    assert (await by_number.get("/me", headers=issuer.header("ann", uid=7)))["user"] == "7"


async def test_the_subject_may_be_a_whole_number(shop, issuer):
    served = await shop()
    assert (await served.get("/me", headers=issuer.header(42)))["user"] == "42"
    for subject in (True, 4.2, ["ann"]):
        await served.get("/me", headers=issuer.header(subject), status=401)


async def test_only_a_genuine_token_is_told_which_claim_is_wrong(shop, issuer):
    served = await shop()
    forged = jwt.encode({"sub": "ann", "aud": "x", "exp": 2**32}, SECRET[::-1], "HS256")
    for token, reason in (
        (issuer.token("ann", aud="x"), "server.jwt.audience"),
        (issuer.token("ann", iss="x"), "server.jwt.issuer"),
        (issuer.token("ann", exp=None), 'has no "exp"'),
        (forged, "this token is not valid"),
    ):
        refused = await served.get("/me", headers=header(token), status=401)
        assert refused["error"]["message"].endswith(reason)


@pytest.mark.parametrize("issuer", ["jwks"], indirect=True)
async def test_keys_are_cached_rotated_and_outlast_an_outage(shop, issuer, monkeypatch):
    served = await shop()
    unknown = [issuer.header("ann", kid=f"other-{n}") for n in range(20)]
    await asyncio.gather(*(served.get("/me", headers=each, status=401) for each in unknown))
    await served.get("/me", headers=issuer.header("ann"))
    assert issuer.fetches == 1

    monkeypatch.setattr(user_tokens, "PAUSE_SECONDS", 0)
    issuer.add_key()
    await served.get("/me", headers=issuer.header("ann"))
    issuer.is_down = True
    monkeypatch.setattr(user_tokens, "FRESH_SECONDS", 0)
    await served.get("/me", headers=issuer.header("ann"))
    assert issuer.fetches == 3
    monkeypatch.setattr(user_tokens, "USABLE_SECONDS", 0)
    await served.get("/me", headers=issuer.header("ann"), status=503)
    await served.get("/me")


async def test_a_listed_site_may_call_with_a_bearer_token_only(shop, issuer):
    served, site = await shop(), {"Origin": SITE}
    client, me = served.client, f"{API}/me"
    del client.headers["Authorization"]
    asks = {"Access-Control-Request-Method": "GET", "Access-Control-Request-Headers": "x-a, x-b"}
    page = await client.get("/", params={"token": TOKENS["owner"]}, headers={"Accept": "text/html"})
    key = {"Covey-Session-Key": page.text.partition('data-new-key="')[2].partition('"')[0]}
    await served.get("/me", headers=key)

    preflight = await client.options(me, headers=site | asks)
    assert preflight.headers["access-control-allow-headers"] == "x-a, x-b"
    for status, response in (
        (204, preflight),
        (200, await client.get(me, headers=site | issuer.header("ann"))),
        (401, await client.get(me, headers=site | key | header("wrong"))),
        (403, await client.get(me, headers=site | key)),
        (403, await client.get(me, headers=site | header("x"), params={"token": TOKENS["owner"]})),
    ):
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == SITE
        assert "access-control-allow-credentials" not in response.headers
    other = {"Origin": f"{SITE}.example.org"} | issuer.header("ann")
    for response in (
        await client.options(me, headers=other | asks),
        await client.get(me, headers=other),
    ):
        assert response.status_code == 403
        assert "server.origins" in response.text
        assert "access-control-allow-origin" not in response.headers


async def test_mistakes_in_the_settings(runtime):
    with pytest.raises(covey.ConfigError, match="either secret_env or jwks_url"):
        runtime(server={"jwt": {"audience": "a"}})
    for origin in ("*", f"{SITE}/", f"{SITE}\n"):
        with pytest.raises(covey.ConfigError, match="no slash at the end"):
            runtime(server={"origins": [origin]})
    made = runtime(server={"jwt": {"audience": "a", "secret_env": "JWT"}}, env={"JWT": "short"})
    with pytest.raises(covey.ConfigError, match="JWT should be set"):
        Server(made, token=TOKENS["owner"])


def chat_body(route, agent, text):
    message = {"id": text, "role": "user"}
    if route == "ai-sdk":
        return {"id": "s", "messages": [message | {"parts": [{"type": "text", "text": text}]}]}
    messages = [message | {"content": text}]
    if route == "ag-ui":
        return {"threadId": "s", "runId": "r", "messages": messages}
    return {"model": agent, "messages": messages, "stream": True, "metadata": {"session": "s"}}


@pytest.mark.parametrize("route", ["ai-sdk", "ag-ui", "openai"])
async def test_a_chat_shows_a_user_only_what_is_meant_for_that_user(serve, issuer, route):
    @covey.tool(read_only=True)
    def margin(note: str) -> str:
        return "INTERNAL result"

    model = ScriptedModel([covey.testing.call("margin", note="INTERNAL argument"), "Hello"])
    seller = covey.ModelAgent("seller", model=model, tools=[margin])
    settings = {"secret_env": "JWT", "audience": "shop", "agents": ["asker", "desk", "seller"]}
    env = SETTINGS["env"] | {"JWT": SECRET}
    served = await serve(asker, backstage, desk, seller, server={"jwt": settings}, env=env)

    async def chat(user, agent, text, status=200):
        path = "/v1/chat/completions" if route == "openai" else f"/{route}/{agent}"
        body = chat_body(route, agent, text)
        response = await served.client.post(path, json=body, headers=issuer.header(user))
        assert (response.status_code, "INTERNAL" in response.text) == (status, False)
        return response.text

    assert "Hello" in await chat("u1", "seller", "Hi.")
    await chat("u1", "backstage", "Hi again.", status=404)
    pending = await chat("u2", "desk", "Hi.")
    (approval,) = await served.runtime.approvals()
    assert ("is pending" in pending, approval.id in pending) == (True, False)
    assert "Which hat?" in await chat("u3", "asker", "hat")
    assert "Which coat?" in await chat("u4", "asker", "coat")  # Not an answer to u3's question.
