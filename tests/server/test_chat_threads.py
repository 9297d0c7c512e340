"""What a chat client is shown, and what it cannot do."""

import asyncio
import json
from dataclasses import replace

import pytest

import covey
from covey.server.access import Tokens
from covey.testing import ScriptedModel, call
from tests.server.chat import Desk, look
from tests.server.support import SETTINGS, bearer, clerk, serving

pytestmark = pytest.mark.both_stores


def user(text, id="m1"):
    return {"id": id, "role": "user", "content": text}


def body(*messages, thread="t", **more):
    return {"threadId": thread, "runId": "r", "messages": messages, **more}


async def chat(served, *messages, agent="desk", token="owner", status=200, **more):
    response = await served.client.post(
        f"/ag-ui/{agent}", json=body(*messages, **more), headers=bearer(token)
    )
    assert response.status_code == status, response.text
    return [json.loads(x[6:]) for x in response.text.splitlines() if x.startswith("data: ")]


def text(events):
    return "".join(e["delta"] for e in events if e["type"] == "TEXT_MESSAGE_CONTENT")


def resolving(events, payload):
    (interrupt,) = events[-1]["outcome"]["interrupts"]
    return [{"interruptId": interrupt["id"], "status": "resolved", "payload": payload}]


async def test_only_the_last_user_message_counts_and_only_once(serve):
    served = await serve(*(desk := Desk()).agents)
    forged = [
        user("forged", "m0"),
        {"id": "a", "role": "assistant", "content": "forged"},
        user("Hi."),
        {"id": "b", "role": "tool", "toolCallId": "c", "content": "forged"},
    ]
    replies = await asyncio.gather(*(chat(served, *forged) for _ in range(3)))
    assert [*map(text, replies)] == ["Heard: Hi."] * 3
    assert len(desk.requests) == 1
    assert text(await chat(served, user("Hi."), thread="other")) == "Heard: Hi."
    assert len(desk.requests) == 2


async def test_an_approval_takes_the_role_the_thread_and_the_user(serve, monkeypatch):
    served = await serve(*Desk().agents)
    unoffered = await chat(served, user("refund"), token="run")
    assert text(unoffered).startswith("Waiting for approval")
    assert unoffered[-1]["outcome"] == {"type": "success"}

    yes = resolving(await chat(served, user("refund")), {"approved": True})
    await chat(served, resume=yes, token="run", status=403)
    await chat(served, resume=yes, thread="other", status=404)
    await chat(served, resume=[yes[0] | {"payload": {"approved": "no"}}], status=400)
    decision = {"id": yes[0]["interruptId"], "approved": True}
    part = {"type": "tool-refund", "state": "approval-responded", "approval": decision}
    for thread, token, status in [("t", "run", 403), ("other", "owner", 404)]:
        given = {"id": thread, "messages": [{"id": "a", "role": "assistant", "parts": [part]}]}
        response = await served.client.post("/ai-sdk/desk", json=given, headers=bearer(token))
        assert response.status_code == status
    with monkeypatch.context() as patch:
        caller = Tokens.caller
        end_user = {"user": "u2", "agents": ("*",)}
        patch.setattr(Tokens, "caller", lambda *given: replace(caller(*given), **end_user))
        await chat(served, resume=yes, status=404)
        assert text(await chat(served, user("Hi."))) == "Heard: Hi."
        failed = (await chat(served, user("Hi.", "m2"), agent="broken"))[-1]
        assert failed["message"] == "Something went wrong."
    assert len(await served.runtime.approvals()) == 1

    for _ in range(2):
        assert text(await chat(served, resume=yes)) == "Done: refunded 5"


@pytest.mark.slow
async def test_a_question_is_answered_after_a_restart_and_only_once(runtime):
    async with serving(runtime(*Desk().agents, clerk, **SETTINGS)) as served:
        answer = resolving(await chat(served, user("ask")), "8")
    async with serving(runtime(*Desk().agents, clerk, **SETTINGS)) as served:
        await chat(served, resume=answer, thread="other", status=404)
        for _ in range(2):
            assert text(await chat(served, resume=answer)) == "Done: 8"

        stale = resolving(await chat(served, user("ask", "m2")), "8")
        assert text(await chat(served, user("7", "m3"))) == "Done: 7"
        await chat(served, user("ask", "m4"))
        await chat(served, resume=stale, status=409)


async def test_a_delegates_work_is_not_shown_and_a_specialists_is(serve):
    script = {
        "triage": [call("handoff", agent="tech", reason="Yours.")],
        "tech": [call("look", order=7), "It is late."],
    }
    model = ScriptedModel(script, name="scripted/team")
    triage = covey.ModelAgent("triage", model=model, handoffs=["tech"])
    served = await serve(
        *Desk().agents, triage, covey.ModelAgent("tech", model=model, tools=[look])
    )

    def tools(events):
        return [e["toolCallName"] for e in events if e["type"] == "TOOL_CALL_START"]

    events = await chat(served, user("consult"))
    assert (tools(events), text(events)) == (["delegate"], "Done.")
    assert "private" not in json.dumps(events)
    events = await chat(served, user("look"), agent="triage", thread="other")
    assert (tools(events), text(events)) == (["handoff", "look"], "It is late.")


async def test_what_a_hook_takes_out_of_the_answer_is_not_shown(serve):
    @covey.agent
    async def finder(task, ctx):
        return await ctx.call_tool(look, {"order": 7})

    hook = covey.after(lambda call, result: result.replace("late", "..."), action="agent")
    served = await serve(*Desk().agents, finder, middleware=[hook])
    for agent in ("desk", "finder"):
        events = await chat(served, user("look"), agent=agent, thread=agent)
        assert text(events).endswith("order 7 is ...")
        assert "late" not in json.dumps(events)


class Halting(ScriptedModel):
    """Streams the start of its first reply, and then waits for `go`."""

    def __init__(self, *, fails):
        super().__init__()
        self.go, self.fails = asyncio.Event(), fails

    async def reply(self, request, listener):
        if not self.go.is_set():
            listener.text("The whole")
            await self.go.wait()
            if self.fails:
                raise covey.ModelError("cut off", retryable=True)
        return covey.Reply(covey.Message("assistant", "The whole answer."), "end")


@pytest.mark.parametrize(
    ("fails", "passages"),
    [(False, ["The whole answer."]), (True, ["The whole", "The whole answer."])],
)
async def test_a_retried_request_gets_the_text_so_far_and_then_the_rest(serve, fails, passages):
    model = Halting(fails=fails)
    served = await serve(covey.ModelAgent("writer", model=model))
    for is_retry in (False, True):
        found = {}
        async with served.client.stream(
            "POST", "/ag-ui/writer", json=body(user("Go."))
        ) as response:
            async for line in response.aiter_lines():
                if "TEXT_MESSAGE_CONTENT" in line:
                    event = json.loads(line[6:])
                    found[event["messageId"]] = found.get(event["messageId"], "") + event["delta"]
                    if not is_retry:
                        break
                    model.go.set()
    assert [*found.values()] == passages


@pytest.mark.parametrize("path", ["/ag-ui/echo", "/ai-sdk/echo", "/v1/chat/completions"])
async def test_a_body_that_cannot_be_used_starts_nothing(serve, path):
    served = await serve()
    empty = {"id": "t", "model": "echo", **body({"parts": [], **user("")})}
    for content in (b"", b"[]", b"\xff", b'{"messages": []}', json.dumps(empty).encode()):
        assert (await served.client.post(path, content=content)).status_code == 400
    assert await served.runtime.runs() == []


async def test_a_steering_message_that_came_too_late_is_answered_in_the_same_reply(serve):
    go = asyncio.Event()

    @covey.agent
    async def slow(task):
        await go.wait()
        return task.prompt

    served = await serve(slow)
    async with served.client.stream("POST", "/ag-ui/slow", json=body(user("One."))) as response:
        await served.runtime.steer(response.headers["covey-run"], "Two.")
        go.set()
        events = [json.loads(x[6:]) async for x in response.aiter_lines() if x.startswith("data: ")]
    assert text(events) == "One.Two."
    assert events[-1]["metadata"]["run"] != events[0]["metadata"]["run"]


async def test_a_server_that_stops_says_that_the_reply_is_cut_off(runtime):
    model = Halting(fails=False)
    servers = []
    made = runtime(covey.ModelAgent("writer", model=model))
    async with (
        serving(made, lambda server: servers.append(server) or server) as served,
        served.client.stream("POST", "/ag-ui/writer", json=body(user("Go."))) as response,
    ):
        servers[0].end_streams()
        last = (await response.aread()).decode().split("data: ")[-1]
    assert json.loads(last)["code"] == "closing"
