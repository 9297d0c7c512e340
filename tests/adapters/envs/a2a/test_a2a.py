import asyncio
import json
import socket
import threading

import pytest
import uvicorn
from a2a import types
from a2a.helpers import (
    get_data_parts,
    get_message_text,
    new_data_part,
    new_task_from_user_message,
    new_text_message,
)
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import Part
from starlette.applications import Starlette

import covey
from covey.adapters import A2AAgent
from covey.testing.conformance import Basics, Effects, Pauses, Streams, Structured
from tests.adapters.endpoint import serving
from tests.adapters.support import snippet

pytestmark = pytest.mark.framework

TOKEN = "tok-0123456789"
KINDS = ("streaming", "polled", "rest")


class Remote(AgentExecutor):
    """Serves one agent under each of KINDS. Tests set `work(message, updater)`."""

    def __init__(self, url):
        self.url, self.app = url, Starlette()
        for kind in KINDS:
            face = types.AgentInterface(
                url=f"{url}/{kind}",
                protocol_binding="HTTP+JSON" if kind == "rest" else "JSONRPC",
                protocol_version="1.0",
            )
            card = types.AgentCard(
                name=kind,
                supported_interfaces=[face],
                capabilities=types.AgentCapabilities(streaming=kind != "polled"),
                default_input_modes=["text/plain", *["application/json"] * (kind == "rest")],
            )
            handler = DefaultRequestHandler(self, InMemoryTaskStore(), card)
            home = f"/{kind}/.well-known/agent-card.json"
            self.app.routes.extend(create_agent_card_routes(card, card_url=home))
            if kind == "rest":
                self.app.routes.extend(create_rest_routes(handler, path_prefix="/rest"))
            else:
                self.app.routes.extend(create_jsonrpc_routes(handler, f"/{kind}"))

    def reset(self):
        self.seen, self.cancelled, self.direct = [], threading.Event(), None

    async def execute(self, context, queue):
        self.seen.append(context)
        if self.direct:
            return await queue.enqueue_event(new_text_message(self.direct))
        if not context.current_task:
            await queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(queue, context.task_id, context.context_id)
        await updater.start_work(words(updater, "Thinking."))
        return await self.work(context.message, updater)

    async def cancel(self, context, queue):
        self.cancelled.set()
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


def words(updater, text, *more):
    return updater.new_agent_message([Part(text=text), *more])


@pytest.fixture(scope="module")
def served():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = Remote(f"http://127.0.0.1:{listener.getsockname()[1]}")
        web = uvicorn.Server(uvicorn.Config(remote.app, log_config=None, ws="none"))
        (thread := threading.Thread(target=web.run, args=([listener],), daemon=True)).start()
        yield remote
        web.should_exit = True
        thread.join()


@pytest.fixture
def remote(served):
    served.reset()
    return served


class TestStreaming(Basics, Streams, Structured, Pauses, Effects):
    kind = "streaming"

    @pytest.fixture(autouse=True)
    def _remote(self, remote):
        self.remote = remote

    def make(self, brain, work=None):
        async def answer(message, updater):
            heard = f"{get_message_text(message)} {get_data_parts(message.parts)}"
            heard += "".join(part.raw.decode() for part in message.parts)
            text = await asyncio.to_thread(brain.answer, heard)
            if text.startswith("{"):
                await updater.add_artifact([new_data_part(json.loads(text))])
            else:
                await updater.add_artifact([Part(text=text[:5])], "a")
                await updater.add_artifact([Part(text=text[5:])], "a", append=True)
            await updater.complete(words(updater, "All done."))

        self.remote.work = work or answer
        return {"a2a": f"{self.remote.url}/{self.kind}"}

    make_structured = make

    def make_pausing(self, brain, effect):
        async def ask(message, updater):
            if (text := get_message_text(message)) == "Go.":
                return await updater.requires_input(words(updater, "Push it?"))
            if text == "Yes.":
                effect()
            return await updater.complete(words(updater, "Done."))

        return self.make(brain, ask)

    def make_with_tool(self, brain, effect):
        reply = brain.reply
        brain.reply = lambda heard: (effect(), reply(heard))[1]
        return self.make(brain)


class TestPolled(TestStreaming):
    kind = "polled"


class TestRest(TestStreaming):
    kind = "rest"


@pytest.fixture
def team(runtime, remote):
    def make(kind="streaming", **keys):
        made = runtime(env={"TOKEN": TOKEN})
        made.add("far", A2AAgent(**{"url": f"{remote.url}/{kind}"} | keys))
        return made

    return make


async def test_data_and_files_go_both_ways(team, remote):
    async def echo(message, updater):
        await updater.add_artifact(
            [*message.parts, Part(url="https://example.com/b", filename="b")]
        )
        await updater.complete()

    remote.work = echo
    task = {"input": {"n": 2, "x": 0.5}, "files": [covey.File("a.txt", b"hi")]}

    outcome = await team("rest").run("far", "Go.", **task)
    as_text = await team("streaming").run("far", "Go.", input={"n": 2})

    assert json.dumps(outcome.result[:2]) in (
        '["Go.", {"n": 2, "x": 0.5}]',
        '["Go.", {"x": 0.5, "n": 2}]',
    )
    assert outcome.result[2:] == [
        {"name": "a.txt", "media_type": "text/plain", "base64": "aGk="},
        {"name": "b", "media_type": "", "url": "https://example.com/b"},
    ]
    assert as_text.result[0] == '<input>\n{"n":2}\n</input>\n\nGo.'


@pytest.mark.parametrize("kind", KINDS)
async def test_answers_continue_the_same_task(team, remote, kind):
    async def book(message, updater):
        said = get_message_text(message) or json.dumps(get_data_parts(message.parts))
        await updater.add_artifact([Part(text=said)])
        if len(remote.seen) < 3:
            return await updater.requires_input(words(updater, "Which?", new_data_part([1, 2])))
        return await updater.complete()

    remote.work = book

    (first,) = (await team(kind).run("far", "Book.")).approvals
    (second,) = (await team(kind).approve(first.id, note="Friday")).approvals
    outcome = await team(kind).approve(second.id, data="aisle")

    assert (first.question, first.data) == ("Which?", [1, 2])
    assert outcome.result == 'Book.\n\nFriday\n\n["aisle"]'
    assert len({(each.task_id, each.context_id) for each in remote.seen}) == 1


async def test_an_answer_does_not_go_to_a_later_question(team, remote):
    async def ask(message, updater):
        await updater.requires_input(words(updater, f"Question {len(remote.seen)}?"))

    remote.work, made = ask, team()
    (first,) = (await made.run("far", "Book.")).approvals
    await made.approve(first.id)

    (again,) = (await made.fork(first.run, "call-2")).approvals
    forked = await made.approve(again.id)

    assert ([each.question for each in forked.approvals], len(remote.seen)) == (["Question 2?"], 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("by_timeout", [False, True])
async def test_the_remote_task_is_cancelled(team, remote, kind, by_timeout):
    async def dawdle(message, updater):
        await updater.add_artifact([Part(text="So far…")])
        await asyncio.sleep(60)

    remote.work, begun = dawdle, asyncio.Event()
    made = team(kind, timeout=1 if by_timeout else None)
    made.subscribe(lambda event: isinstance(event, covey.events.TextDelta) and begun.set())
    running = await made.start("far", "Go.")

    if not by_timeout:
        await begun.wait()
        await made.cancel(running.id)

    outcome = await running
    stop = outcome.approvals[0] if by_timeout else outcome.error
    assert stop.kind == ("unknown_outcome" if by_timeout else "cancelled")
    assert await asyncio.to_thread(remote.cancelled.wait, 10)


@pytest.mark.parametrize(
    ("end", "said"),
    [
        ("failed", "failed"),
        ("reject", "refused the task"),
        ("cancel", "was cancelled"),
        ("requires_auth", "needs credentials. Put them in its headers"),
    ],
)
async def test_other_endings_are_failures(team, remote, end, said):
    remote.work = lambda message, updater: getattr(updater, end)(words(updater, "Not today."))

    outcome = await team().run("far", "Go.")

    assert (outcome.status, outcome.error.message) == ("failed", f'"far" {said}: Not today.')


async def test_headers_arrive_and_are_secret(team, remote):
    remote.direct, card = f"You are {TOKEN}.", f"{remote.url}/polled/.well-known/agent-card.json"

    made, shown = team(url=card, headers={"X-Key": "${TOKEN}"}), []
    made.subscribe(lambda e: isinstance(e, covey.events.StepCompleted) and shown.append(e.value))

    await made.run("far", "Go.")

    assert remote.seen[0].call_context.state["headers"]["x-key"] == TOKEN
    assert set(shown) == {"You are [redacted]."}


def card_for(url):
    face = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    return {"supportedInterfaces": [face], "capabilities": {"streaming": True}}


async def test_headers_do_not_follow_a_card_elsewhere(team, remote):
    remote.direct = "Hello."
    with serving(lambda request: request.send(card_for(f"{remote.url}/streaming"))) as cards:
        refused = await team(url=cards.url, headers={"X-Key": "${TOKEN}"}).run("far", "Go.")
        assert remote.seen == []

        assert (await team(url=cards.url).run("far", "Go.")).result == "Hello."
    assert "names another address" in refused.error.message


@pytest.mark.parametrize("named", [False, True])
async def test_a_lost_stream_is_in_doubt_unless_the_task_can_be_fetched(team, named):
    def respond(request):
        if request.command == "GET":
            return request.send(card_for(server.url))
        call = json.loads(request.body)
        head, task = {"jsonrpc": "2.0", "id": call["id"]}, {"id": "t", "contextId": "c"}
        if call["method"] == "GetTask":
            status = {"state": "TASK_STATE_COMPLETED", "message": {"parts": [{"text": "Done."}]}}
            return request.send(head | {"result": task | {"status": status}})
        request.begin(200, {"Content-Type": "text/event-stream", "Content-Length": 9999})
        event = f"data: {json.dumps(head | {'result': {'task': task}})}\n\n"
        return request.wfile.write(event.encode() * named)

    with serving(respond) as server:
        outcome = await team(url=server.url).run("far", "Go.")

    assert (outcome.result if named else outcome.approvals[0].kind) == (
        "Done." if named else "unknown_outcome"
    )


@pytest.mark.parametrize(("status", "asks"), [(403, False), (500, True)])
async def test_only_a_refused_request_is_sent_again_unasked(team, status, asks):
    def respond(request):
        request.send(card_for(server.url)) if request.command == "GET" else request.send("", status)

    with serving(respond) as server:
        made = team(url=server.url)
        resumed = await made.resume((await made.run("far", "Go.")).run)

    posts = sum(each.command == "POST" for each in server.seen)
    assert (bool(resumed.approvals), posts) == (asks, 1 if asks else 2)


async def test_health_reads_the_card(team, remote):
    assert await team().health() == {"far": None}
    assert "(HTTP 404)" in (await team("nowhere").health())["far"]
    assert remote.seen == []


def test_the_manuals_snippet(remote, monkeypatch, capsys):
    remote.direct = "At 9:35."
    monkeypatch.setenv("TRAVEL_URL", f"{remote.url}/streaming")
    monkeypatch.setenv("TRAVEL_TOKEN", TOKEN)

    exec(snippet("A2A"), {})

    assert capsys.readouterr().out == "At 9:35.\n"
