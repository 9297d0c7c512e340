"""Runs that wait for timers and signals, and undone runs, on the page and over A2A and MCP."""

import asyncio
import json

import pytest

import covey
from covey.server.a2a import tasks
from covey.testing import SkippingClock
from tests.server.test_a2a import message, request, rpc, send, state
from tests.server.test_mcp import GET_RUN, connected
from tests.server.test_pages import HOSTILE, crawl, look
from tests.server.waiting import AGENTS


@pytest.fixture
def clock():
    return SkippingClock()


@pytest.fixture
async def served(serve, clock):
    return await serve(*AGENTS, clock=clock)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("2d", "for a timer, due in 2 d"),
        ("signal", "for the signal signed, expires in 3 d"),
    ],
)
async def test_each_page_says_what_a_run_waits_for(served, prompt, words):
    run = await served.run("patient", prompt, id="r", session="chat")

    pages = [
        await look(served, "/"),
        await look(served, "/conversation", session="chat"),
        await look(served, "/runs/r", step=run["waits"][0]["step"]),
    ]

    assert [page.text.count(words.removeprefix("for ")) for page in pages] == [1, 1, 3]
    for page in pages:
        assert "Approval" not in page.values("aria-label")
        assert not any(each in page.text for each in ("Resume", "nswer", "an approval"))
    assert "undoes each effect that has an undo" in pages[-1].text


async def test_an_earlier_turn_says_what_it_waits_for(served):
    await served.run("patient", "ask", session="chat")
    await served.run("patient", "2d", session="chat")

    text = (await look(served, "/conversation", session="chat")).text

    assert text.index("Waiting for an approval") < text.index("Waiting for a timer")


async def test_a_batch_does_not_claim_a_wait_that_its_row_is_past(served):
    rows = [covey.Task("signal")]
    await served.runtime.batch("patient", rows, id="b")
    before = (await look(served, "/runs/b")).text
    (row,) = [each.run for each in await served.runtime.runs() if each.parent]

    await served.runtime.signal(row, "signed", 1)

    assert "Waiting for the signal" in before
    assert "Resume" in before
    for path in ("/", "/runs/b"):
        assert "the signal" not in (await look(served, path)).text


async def test_an_undone_run_and_its_undo_link_to_each_other(served):
    await served.runtime.run("checkout", HOSTILE, id="r")

    run, undo = await look(served, "/runs/r"), await look(served, "/runs/r:undo")

    assert "Undone by r:undo completed" in run.text.replace("byr", "by r")
    assert not any(each in run.text for each in ("Resume", "Cancel"))
    assert ("/runs/r:undo" in run.values("href"), "/runs/r" in undo.values("href")) == (True, True)
    assert "none stands checkout/charge give_back undone" in undo.text
    for page in (await crawl(served, "")).values():
        assert "xss" not in [tag for tag, _ in page.elements]


async def test_a_wait_is_marked_on_the_graph(served):
    await served.run("order", id="r")

    nodes = (await served.get("/runs/r/graph"))["nodes"]

    assert [(each["label"], each["status"]) for each in nodes[1:5]] == [
        ("echo", "completed"),
        ("wait for signed, up to 3d", "waiting"),
        ("sleep 2d", "idle"),
        ("last: echo", "idle"),
    ]


@pytest.mark.parametrize("prompt", ["2d", "signal"])
async def test_a_task_that_asks_nothing_is_working(served, prompt):
    task = await send(served, "patient", prompt)

    text, data = task["status"]["message"]["parts"]
    assert (state(task), len(data["data"]["waits"])) == ("WORKING", 1)
    assert text["text"].startswith("Waiting for ")
    assert await send(served, "patient", "yes", taskId=task["id"]) == -32004
    assert state(await rpc(served, "patient", "CancelTask", id=task["id"])) == "CANCELED"


async def test_a_blocking_call_outlasts_a_wait_that_is_due_soon(served, clock):
    call = asyncio.create_task(send(served, "patient", "2m"))
    while [each.status for each in await served.runtime.runs()] != ["waiting"]:
        await asyncio.sleep(0.01)

    await clock.advance(served.runtime, "3m")

    assert state(await call) == "COMPLETED"


async def test_a_stream_stays_open_while_its_task_waits_for_a_signal(served):
    body, states = request("SendStreamingMessage", message=message("signal")), set()

    async with served.client.stream("POST", "/a2a/patient", json=body) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                (update,) = json.loads(line[6:])["result"].values()
                states |= {state(update)} if "status" in update else set()
                if "Waiting for the signal" in line:
                    run = update.get("taskId") or update["id"]
                    await served.post(f"/runs/{run}/signals/signed", {"data": 1})

    assert states == {"WORKING", "COMPLETED"}


async def test_tasks_are_listed_by_the_state_that_they_show(served, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_COUNTED", 2)
    prompts = ("2d", "signal", "ask", "both", "ask")
    a, b, c, d, e = [(await send(served, "patient", each))["id"] for each in prompts]

    async def listed(status):
        ids, params = [], {"status": f"TASK_STATE_{status}", "pageSize": 1}
        while params.get("pageToken") != "":
            page = await rpc(served, "patient", "ListTasks", **params)
            ids += [task["id"] for task in page["tasks"]]
            params["pageToken"] = page["nextPageToken"]
        return ids

    assert (await listed("WORKING"), await listed("INPUT_REQUIRED")) == ([b, a], [e, d, c])


async def test_mcp_sends_for_a_person_only_if_one_is_needed(served):
    async with connected(served.url) as client:
        timer, both = [await client.call_tool("patient", {"prompt": p}) for p in ("2d", "both")]
        failed = await client.call_tool("checkout", {"prompt": "note"})
        undo = failed.structured_content["undo"]
        undone = await client.call_tool(GET_RUN, {"run": undo, "wait": 100})

    texts = [each.content[0].text for each in (timer, both)]
    assert all("waits for a timer until" in text for text in texts)
    assert ["covey approve" in text or "person" in text for text in texts] == [False, True]
    assert (timer.is_error, undo in failed.content[0].text) == (False, True)
    assert '"undone"' in undone.content[0].text
