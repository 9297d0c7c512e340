"""The protocol's JSON. The official client is in tests/adapters/envs/a2a."""

import asyncio
import json
import uuid

from fastapi import FastAPI

import covey
from tests.server.support import bearer, echo, serving

CARD = "/.well-known/agent-card.json"


@covey.agent
async def twice(task, ctx):
    await ctx.approve("First?")
    return (await ctx.approve("Second?")).data


@covey.agent
async def forever(task, ctx):
    await asyncio.Event().wait()


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def message(*parts, **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts, **fields}


async def rpc(served, agent, method, **params):
    """The result, or the error's code."""
    reply = (await served.client.post(f"/a2a/{agent}", json=request(method, **params))).json()
    return reply["result"] if "result" in reply else reply["error"]["code"]


async def send(served, agent, *parts, wait=True, **fields):
    options = {
        "message": message(*parts, **fields),
        "configuration": {"returnImmediately": not wait},
    }
    result = await rpc(served, agent, "SendMessage", **options)
    return result if isinstance(result, int) else result["task"]


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def asked(task):
    return task["status"]["message"]["parts"][1]["data"]["approvals"]


def result(task):
    ((part,),) = (each["parts"] for each in task["artifacts"])
    return part.get("text", part.get("data"))


async def test_cards_name_their_endpoints_under_a_mount_and_follow_the_project(runtime):
    def mounted(server):
        app = FastAPI(lifespan=server.lifespan)
        app.mount("/covey", server)
        return app

    async with serving(runtime(echo), mounted) as served:
        card = (await served.client.get(f"/covey/a2a/echo{CARD}")).json()
        assert (card["name"], card["description"]) == ("echo", "Says it back.")
        assert card["supportedInterfaces"][0]["url"] == f"{served.url}/covey/a2a/echo"
        assert (await served.client.get(f"/covey{CARD}")).json() == card
        assert (await served.client.get(f"/covey/a2a/twice{CARD}")).status_code == 404

        served.runtime.add("twice", twice)

        root = (await served.client.get(f"/covey{CARD}")).json()
        assert [each["id"] for each in root["skills"]] == ["covey:supervisor", "echo", "twice"]
        url = root["supportedInterfaces"][0]["url"]
        assert (await served.client.post(url, json=request("ListTasks"))).json()["result"]


async def test_parts_are_the_task_and_a_context_is_a_conversation(serve):
    @covey.agent
    def show(task):
        files = {each.name: each.data.decode("latin-1") for each in task.files}
        return [task.prompt, task.input, files, len(task.history)]

    served = await serve(show)
    files = [{"raw": "aGk=", "filename": "a.txt"}, {"raw": "-_8", "mediaType": "application/zip"}]

    first = await send(served, "show", "One.", "Two.", {"data": {"n": 1}}, *files)
    second = await send(served, "show", "Three.", contextId=first["contextId"])

    assert result(first) == ["One.\n\nTwo.", {"n": 1}, {"a.txt": "hi", "part-5.zip": "ûÿ"}, 0]
    assert result(second) == ["Three.", None, {}, 2]


async def test_a_file_part_may_name_its_charset(serve):
    served = await serve(covey.agent(lambda task: task.files[0].text(), name="show"))
    part = {"raw": "yOLg7Q", "mediaType": "text/csv; charset=windows-1251"}

    assert result(await send(served, "show", part)) == "Иван"


async def test_a_message_starts_one_run_however_often_it_is_sent(serve):
    served = await serve()

    sent = await asyncio.gather(*(send(served, "echo", "Hi.", messageId="m") for _ in range(3)))

    assert [result(task) for task in sent] == ["Hi."] * 3
    assert await send(served, "echo", "Other.", messageId="m") == -32602
    assert [each.run for each in await served.runtime.runs()] == [sent[0]["id"]]


async def test_only_a_plain_answer_counts_and_only_for_its_own_question(serve):
    served = await serve(twice)
    task, other = await send(served, "twice", "Go."), await send(served, "twice", "Go.")
    ids = {"taskId": task["id"]}

    for parts in (["Yes, but not today."], ["yes", "no"], [{"data": {"approved": True}}]):
        again = await send(served, "twice", *parts, **ids)
        assert asked(again) == asked(task)
        assert "answered nothing" in again["status"]["message"]["parts"][0]["text"]
    for id, approved in [(asked(other)[0]["id"], True), (asked(task)[0]["id"], "no"), ("x", True)]:
        part = {"data": {"approval": id, "approved": approved}}
        assert await send(served, "twice", part, **ids) == -32602
    for _ in range(2):
        (second,) = asked(await send(served, "twice", "Yes.", messageId="same", **ids))
        assert second["question"] == "Second?"
    verdict = {"data": {"approval": second["id"], "approved": True, "data": {"n": 2}}}
    for _ in range(2):
        assert result(await send(served, "twice", verdict, **ids)) == {"n": 2}
    assert await send(served, "twice", "Yes.", **ids) == -32004
    assert state(await send(served, "twice", "no", taskId=other["id"])) == "REJECTED"


async def test_a_bare_yes_answers_neither_of_two_questions(serve):
    @covey.agent
    async def both(task, ctx):
        await asyncio.gather(ctx.approve("A?"), ctx.approve("B?"))

    served = await serve(both)
    task = await send(served, "both", "Go.")

    assert len(asked(await send(served, "both", "yes", taskId=task["id"]))) == 2
    verdicts = [{"data": {"approval": each["id"], "approved": True}} for each in asked(task)]
    assert state(await send(served, "both", *verdicts, taskId=task["id"])) == "COMPLETED"


async def test_answering_needs_the_role_approve(serve):
    served = await serve()
    task = await send(served, "clerk", "Go.")

    for part in ("yes", {"data": {"approval": asked(task)[0]["id"], "approved": True}}):
        body = request("SendMessage", message=message(part, taskId=task["id"]))
        response = await served.client.post("/a2a/clerk", json=body, headers=bearer("run"))
        assert response.status_code == 403

    assert await rpc(served, "clerk", "GetTask", id=task["id"]) == task


async def test_a_subscriber_sees_an_answer_given_elsewhere(serve):
    served = await serve()
    task, seen = await send(served, "clerk", "Go."), []

    body = request("SubscribeToTask", id=task["id"])
    async with served.client.stream("POST", "/a2a/clerk", json=body) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                ((kind, item),) = json.loads(line[6:])["result"].items()
                seen.append(item["artifact"]["parts"] if "artifact" in item else state(item))
                if kind == "task":
                    await served.post(f"/approvals/{asked(task)[0]['id']}/approve")

    assert [seen[0], *seen[-2:]] == ["INPUT_REQUIRED", [{"text": "refunded 5"}], "COMPLETED"]
    assert {*seen[1:-2]} == {"WORKING"}
    assert await rpc(served, "clerk", "SubscribeToTask", id=task["id"]) == -32004


async def test_tasks_are_listed_and_cancelled(serve):
    served = await serve(forever)
    done = await send(served, "echo", "Hi.")
    ids = [(await send(served, "forever", "Go.", wait=False))["id"] for _ in range(3)]

    async def listed(**params):
        page = await rpc(served, "forever", "ListTasks", **params)
        return [task["id"] for task in page["tasks"]], page["nextPageToken"], page["totalSize"]

    for _ in range(2):
        assert state(await rpc(served, "forever", "CancelTask", id=ids[0])) == "CANCELED"
    assert await rpc(served, "echo", "CancelTask", id=done["id"]) == -32002
    assert await rpc(served, "echo", "CancelTask", id=ids[1]) == -32001
    assert await send(served, "forever", "More.", taskId=ids[1]) == -32004
    assert await listed(pageSize=2) == ([ids[2], ids[1]], ids[1], 3)
    assert await listed(pageSize=2, pageToken=ids[1]) == ([ids[0]], "", 3)
    assert await listed(status="TASK_STATE_CANCELED") == ([ids[0]], "", 1)
    assert await listed(contextId=ids[1]) == ([ids[1]], "", 1)
    assert await listed(status="TASK_STATE_AUTH_REQUIRED") == ([], "", 0)
    assert await listed(statusTimestampAfter="2999-01-01T00:00:00Z") == ([], "", 0)


async def test_a_failure_has_its_reason(serve):
    served = await serve()
    served.runtime.add("broken", lambda: 1 / 0)

    task = await send(served, "broken", "Go.")

    assert (state(task), task["artifacts"]) == ("FAILED", [])
    assert "ZeroDivisionError" in task["status"]["message"]["parts"][0]["text"]


async def test_mistakes_have_the_protocols_codes_and_start_nothing(serve):
    served = await serve()
    sending = lambda *parts: request("SendMessage", message=message(*parts))  # noqa: E731

    for options, code in [
        ({"content": b"{"}, -32700),
        ({"json": [request("GetTask")]}, -32600),
        ({"json": request("message/send")}, -32601),
        ({"json": sending()}, -32602),
        ({"json": sending({"raw": "?"})}, -32602),
        ({"json": sending({"data": 1}, {"data": 2})}, -32602),
        ({"json": request("GetTask", id="x")}, -32001),
        ({"json": request("GetTaskPushNotificationConfig")}, -32003),
        ({"json": sending({"url": f"{served.url}/healthz"})}, -32005),
        ({"json": sending("Hi."), "headers": {"A2A-Version": "0.3"}}, -32009),
    ]:
        response = await served.client.post("/a2a/echo", **options)
        assert response.json()["error"]["code"] == code, options

    assert await served.runtime.runs() == []


async def test_a_long_number_keeps_its_digits_and_a_repeated_key_is_refused(serve):
    served = await serve(covey.agent(lambda task: task.input, name="show"))

    async def reply_to(data):
        body = json.dumps(request("SendMessage", message=message({"data": "DATA"})))
        return (await served.client.post("/a2a/show", content=body.replace('"DATA"', data))).json()

    task = (await reply_to('{"usd": 99999999999999.99, "n": 2.0}'))["result"]["task"]
    assert result(task) == {"usd": "99999999999999.99", "n": 2}
    assert "appears twice" in (await reply_to('{"usd": 1, "usd": 2}'))["error"]["message"]
