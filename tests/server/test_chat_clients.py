"""Chats through `@ag-ui/client` and `ai`. Run these with .ci/front-ends."""

import asyncio
import base64
import json
import os
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.server.chat import Desk
from tests.support import png
from tests.support.handbook import PARENTS, handbook_in, librarian

pytestmark = pytest.mark.node

PICTURE = base64.b64encode(png(2, 2)).decode()


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
async def connect(serve, desk, tmp_path):
    if "COVEY_TEST_CLIENTS" not in os.environ:
        pytest.skip("the clients are not installed")
    served = await serve(*desk.agents, librarian(), **handbook_in(tmp_path / "project"))
    processes = []

    async def start(protocol, agent="desk"):
        script = Path(__file__).with_name("chat_clients.mjs")
        words = (script, protocol, f"{served.url}/{protocol}/{agent}", served.token)
        process = await asyncio.create_subprocess_exec("node", *words, stdin=PIPE, stdout=PIPE)
        processes.append(process)

        async def act(**action):
            process.stdin.write(json.dumps(action).encode() + b"\n")
            return json.loads(await process.stdout.readline())

        return act

    yield start
    for process in processes:
        process.stdin.close()
        await process.communicate()


def resolved(reply, payload):
    (interrupt,) = reply["interrupts"]
    return [{"interruptId": interrupt["id"], "status": "resolved", "payload": payload}]


def contents(reply, count):
    return [each.get("content") for each in reply["messages"][-count:]]


async def test_ag_ui_holds_a_conversation(connect):
    act = await connect("ag-ui")
    reply = await act(say="look")
    assert contents(reply, 4) == ["Let me see.", None, "order 7 is late", "Done: order 7 is late"]
    (call,) = reply["messages"][-3]["toolCalls"]
    assert call["function"] == {"name": "look", "arguments": '{"order":7}'}
    assert reply["events"][0]["metadata"]["run"].startswith("chat-")

    reply = await act(say="ask")
    assert reply["interrupts"][0]["metadata"] == {"options": ["7", "8"]}
    assert contents(await act(resume=resolved(reply, "8")), 1) == ["Done: 8"]

    reply = await act(say="refund")
    assert reply["interrupts"][0]["toolCallId"] == reply["messages"][-1]["toolCalls"][0]["id"]
    reply = await act(resume=resolved(reply, {"approved": True}))
    assert contents(reply, 2) == ["refunded 5", "Done: refunded 5"]
    assert reply["interrupts"] == []


@pytest.mark.parametrize("opening", ["ask", "refund"])
async def test_ag_ui_leaves_an_interrupt_for_a_new_message(connect, opening):
    act = await connect("ag-ui")
    (interrupt,) = (await act(say=opening))["interrupts"]
    cancelled = [{"interruptId": interrupt["id"], "status": "cancelled"}]
    (text,) = contents(await act(say="Never mind.", resume=cancelled), 1)
    assert text.endswith("| Never mind.")
    assert "refunded" not in text


async def test_ag_ui_takes_files_and_reports_errors(connect, desk):
    source = {"type": "data", "value": PICTURE, "mimeType": "image/png"}
    act = await connect("ag-ui")
    await act(say=[{"type": "text", "text": "See?"}, {"type": "image", "source": source}])
    assert [file.media_type for file in desk.requests[0].messages[0].files] == ["image/png"]

    last = (await (await connect("ag-ui", "broken"))(say="Hi."))["events"][-1]
    assert last["type"] == "RUN_ERROR"
    assert "the archive is down" in last["message"]


async def test_ag_ui_puts_citations_on_the_answers_message(connect):
    act = await connect("ag-ui", "librarian")
    for _ in range(2):  # The client sends the message back, with its metadata.
        answer = (await act(say="parents"))["messages"][-1]
        (cited,) = answer["metadata"]["citations"]
        assert (answer["content"], cited["text"]) == (f"See [{cited['id']}].", PARENTS["text"])


def shown(message):
    parts = [part for part in message["parts"] if part["type"] != "step-start"]
    return [part.get("text") or (part["type"], part.get("state")) for part in parts]


async def test_the_ai_sdk_holds_a_conversation(connect, desk):
    act = await connect("ai-sdk")
    reply = await act(say="look")
    assert shown(reply) == [
        "Let me see.",
        ("tool-look", "output-available"),
        "Done: order 7 is late",
    ]
    again = await act(regenerate=True)
    assert (shown(again), again["metadata"]) == (shown(reply)[1:], reply["metadata"])
    assert len(desk.requests) == 2

    reply = await act(say="ask")
    assert shown(reply) == ["Which order?\n- 7\n- 8", ("data-question", None)]
    assert shown(await act(say="8")) == ["Done: 8"]


@pytest.mark.parametrize(
    ("agent", "say", "approved", "parts"),
    [
        ("desk", "refund", True, [("tool-refund", "output-available"), "Done: refunded 5"]),
        ("desk", "refund", False, [("tool-refund", "output-denied")]),
        ("gate", "Go.", True, [("tool-approval", "output-available"), "Went on."]),
        ("desk", "pass on", True, [("tool-delegate", "output-available")]),
    ],
)
async def test_the_ai_sdk_decides_an_approval(connect, agent, say, approved, parts):
    act = await connect("ai-sdk", agent)
    asking = (await act(say=say))["parts"][-1]
    assert asking["state"] == "approval-requested"
    reply = await act(decide={"id": asking["approval"]["id"], "approved": approved})
    assert shown(reply)[: len(parts)] == parts
    assert (reply["metadata"]["status"], reply["sendsAgain"]) == ("completed", False)


async def test_the_ai_sdk_gets_citations_as_sources(connect):
    act = await connect("ai-sdk", "librarian")
    for _ in range(2):  # The client sends the part back.
        *_, text, source = (await act(say="parents"))["parts"]
        assert (source["type"], text["text"]) == ("source-document", f"See [{source['sourceId']}].")
        assert source["providerMetadata"]["covey"]["text"] == PARENTS["text"]


async def test_the_ai_sdk_takes_files_and_reports_errors(connect, desk):
    file = {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{PICTURE}"}
    await (await connect("ai-sdk"))(say="See?", files=[file])
    assert [file.media_type for file in desk.requests[0].messages[0].files] == ["image/png"]
    assert "the archive is down" in (await (await connect("ai-sdk", "broken"))(say="Hi."))["error"]
