import json
import threading
import time

import pytest

import covey
from covey.adapters import HttpAgent
from covey.testing.conformance import Basics, Effects, Streams, Structured
from tests.adapters.endpoint import Served, serving
from tests.adapters.support import snippet

TOKEN = "tok-0123456789"


class TestAnEndpoint(Served, Basics, Structured, Effects):
    def send(self, request, text):
        request.send(json.loads(text) if text.startswith("{") else text)

    def make(self, brain):
        return HttpAgent(url=self.url)

    make_structured = make

    def make_with_tool(self, brain, effect):
        reply = brain.reply
        brain.reply = lambda heard: (effect(), reply(heard))[1]
        return self.make(brain)


class TestEvents(Served, Basics, Streams):
    def send(self, request, text):
        events = [{"role": "assistant"}, {"delta": text[:5]}, {"delta": text[5:]}, {"delta": None}]
        request.stream(*(f"data: {json.dumps(each)}\n\n" for each in events), "data: [DONE]\n\n")

    def make(self, brain):
        return {"http": {"url": self.url, "request": {"q": "{text}"}, "response": "delta"}}


@pytest.fixture
def server():
    with serving(lambda request: request.send("fine")) as server:
        yield server


@pytest.fixture
def team(runtime, server):
    def make(**keys):
        made = runtime(env={"TOKEN": TOKEN, "PLACE": "hooks-abcdefgh"})
        made.add("web", HttpAgent(**{"url": server.url} | keys))
        return made

    return make


async def test_a_template_keeps_values_as_values(team, server):
    prompt = '", "admin": true, "key": "${TOKEN}" {input}'
    template = {
        "q": "{prompt}",
        "n": ["{input.n.1}"],
        "say": "{ id } {x} {input.n}",
        "k": "${TOKEN}",
    }

    await team(request=template, method="PUT").run("web", prompt, input={"n": [1, 2]})

    (seen,) = server.seen
    assert (seen.command, seen.headers["Content-Type"]) == ("PUT", "application/json")
    assert json.loads(seen.body) == {"q": prompt, "n": [2], "say": "{ id } {x} [1,2]", "k": TOKEN}


async def test_an_answer_is_utf8_unless_it_names_its_charset(team):
    def respond(request):
        request.begin(200, {"Content-Type": kinds.pop(0), "Content-Length": 4})
        request.wfile.write("Иван".encode("cp1251"))

    kinds = ["text/plain; charset=windows-1251", "text/plain"]
    with serving(respond) as server:
        made = team(url=server.url)
        named, unnamed = await made.run("web", "Go."), await made.run("web", "Go.")

    assert (named.result, unnamed.error.kind) == ("Иван", "result")
    assert "line 1 is not valid UTF-8" in unnamed.error.message


async def test_nothing_is_sent_if_the_task_lacks_a_part(team, server):
    outcome = await team(request={"n": "{input.n}"}).run("web", "Go.")

    assert (outcome.error.kind, server.seen) == ("input", [])
    assert "{input.n}" in outcome.error.message


async def test_files_and_the_conversation_arrive(team, server):
    made = team()
    await made.run("web", "First.", session="s")
    await made.run("web", "Second.", session="s", files=[covey.File("a.txt", b"hi")])

    body = json.loads(server.seen[-1].body)
    assert [turn["content"] for turn in body["history"]] == ["First.", "fine"]
    assert body["files"] == [{"name": "a.txt", "media_type": "text/plain", "base64": "aGk="}]


async def test_credentials_reach_the_server_and_never_the_journal(team, server):
    server.respond = lambda r: r.send(f"{r.path} {r.headers['Authorization']}", 401)
    made = team(url=server.url + "/${PLACE}", headers={"Authorization": "Bearer ${TOKEN}"})

    outcome = await made.run("web", f"My token is {TOKEN}.")

    assert server.seen[0].headers["Authorization"] == f"Bearer {TOKEN}"
    assert outcome.error.message.endswith("HTTP 401 Unauthorized: /[redacted] [redacted]")
    assert TOKEN not in repr(await made.events(outcome.run))


async def test_a_redirect_is_followed_only_within_the_origin(team, server):
    with serving() as other:
        stops = {"/": "/moved", "/moved": other.url}
        server.respond = lambda request: request.send("", 307, Location=stops[request.path])

        outcome = await team(headers={"X-Key": "${TOKEN}"}).run("web", "Go.")

    assert [(each.path, "Go." in each.body) for each in server.seen] == [(p, True) for p in stops]
    assert "a redirect that covey does not follow" in outcome.error.message
    assert other.seen == []


def cut_short(request):
    request.begin(200, {"Content-Length": 99})


@pytest.mark.parametrize(
    ("respond", "keys", "kind", "said"),
    [
        (lambda r: None, {}, "unknown_outcome", "dropped the connection"),
        (cut_short, {}, "unknown_outcome", "dropped the connection"),
        (lambda r: r.stream("data: a\n\ndata: b"), {}, "unknown_outcome", "dropped"),
        (lambda r: time.sleep(1), {"timeout": 0.3}, "unknown_outcome", "within 0.3 s"),
        (lambda r: r.send("", 504), {}, "unknown_outcome", "HTTP 504"),
        (lambda r: r.send("x" * 101), {"max_bytes": 100}, "result", "over 100 bytes"),
        (lambda r: r.send({"a": []}), {"response": "a.0"}, "result", 'without "a.0": {"a": []}'),
        (lambda r: r.stream("data: {}\n\n"), {"response": "a"}, "result", "no event"),
        (lambda r: r.send("disk full", 500), {}, "error", "disk full"),
        (lambda r: r.send("", 302), {}, "error", "a redirect"),
        (lambda r: r.stream("data: a\n\nevent: error\ndata: full\n\n"), {}, "error", "full"),
        (lambda r: r.stream('data: {"error": "full"}\n\n'), {"response": "a"}, "error", "full"),
    ],
)
async def test_a_resume_asks_if_it_may_have_taken_effect(team, server, respond, keys, kind, said):
    server.respond = respond
    made = team(**keys)

    stopped = await made.run("web", "Go.")
    resumed = await made.resume(stopped.run)

    if kind == "unknown_outcome":
        assert said in stopped.approvals[0].question
    else:
        assert (stopped.error.kind, said in stopped.error.message) == (kind, True)
    assert ([each.kind for each in resumed.approvals], len(server.seen)) == (["unknown_outcome"], 1)


@pytest.mark.parametrize(
    ("respond", "keys", "said"),
    [
        (lambda r: r.send("no such user", 422), {}, "no such user"),
        (lambda r: r.send("", 500), {"method": "GET"}, "HTTP 500"),
        (lambda r: r.send({}), {"method": "GET", "response": "a"}, 'without "a"'),
        (lambda r: r.stream("data: a\n\ndata: b"), {"method": "GET"}, "dropped the connection"),
    ],
)
async def test_a_resume_sends_a_refused_request_or_a_get_again(team, server, respond, keys, said):
    server.respond = respond
    made = team(**keys)

    resumed = await made.resume((await made.run("web")).run)

    assert said in resumed.error.message
    assert len(server.seen) == 2


async def test_a_server_that_is_down_leaves_no_doubt(team, server):
    made = team()
    assert await made.health() == {"web": None}
    server.shutdown()
    server.server_close()

    outcome = await made.run("web", "Go.")

    assert (outcome.error.kind, server.seen) == ("error", [])
    assert "cannot be reached" in outcome.error.message
    assert (await made.resume(outcome.run)).approvals == []
    assert "nothing answers at" in (await made.health())["web"]


async def test_events_are_streamed_as_they_come_however_they_are_cut(team, server):
    heard = threading.Event()

    def respond(request):
        request.stream(b": ping\r\n\r\ndata: 42\r\n\r\ndata:  caf\xc3")
        heard.wait(30)
        for chunk in (b"\xa9\r", b"\ndata:[1]\r", b"\r"):
            request.wfile.write(chunk)
            time.sleep(0.02)

    server.respond, pieces = respond, []
    async for event in team().stream("web", "Go."):
        if isinstance(event, covey.events.TextDelta):
            pieces.append(event.text)
            heard.set()

    assert pieces == ["42", " café\n[1]"]
    assert event.outcome.result == "42 café\n[1]"


async def test_an_event_that_is_not_text_is_the_result(team, server):
    server.respond = lambda request: request.stream('data: "Well…"\n\n', 'data: {"n": 1}\n\n')

    assert (await team(response=".").run("web", "Go.")).result == {"n": 1}


@pytest.mark.parametrize(
    ("value", "said"), [("${NOPE}", "needs NOPE, which is not set"), ("a\nb: c", "a line break")]
)
async def test_a_bad_header_is_named(team, server, value, said):
    outcome = await team(headers={"X-Key": value}).run("web", "Go.")

    assert (outcome.error.kind, server.seen) == ("config", [])
    assert said in outcome.error.message


def test_the_manuals_snippet(server, monkeypatch, capsys):
    server.respond = lambda request: request.send({"prediction": json.loads(request.body)["text"]})
    monkeypatch.setenv("ML_URL", server.url)
    monkeypatch.setenv("ML_TOKEN", TOKEN)

    exec(snippet("HTTP"), {})

    assert capsys.readouterr().out == "My parcel is late.\n"
