"""The protocol's JSON. The official client is in tests/adapters/envs/a2a."""

import asyncio
import json
import re
import uuid

import pytest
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
    assert await listed(status="TASK_STATE_CANCELED") == ([ids[0]], "", 1)
    assert await listed(contextId=ids[1]) == ([ids[1]], "", 1)
    assert await listed(status="TASK_STATE_AUTH_REQUIRED") == ([], "", 0)
    assert await listed(statusTimestampAfter="2999-01-01T00:00:00Z") == ([], "", 0)


@pytest.mark.both_stores
async def test_tasks_are_listed_by_last_update_and_a_page_token_survives_one(serve):
    served = await serve()
    a, b, c, d = [(await send(served, "clerk", "Go."))["id"] for _ in range(4)]

    async def listed(**params):
        page = await rpc(served, "clerk", "ListTasks", pageSize=2, **params)
        assert page["totalSize"] == 4
        return [task["id"] for task in page["tasks"]], page["nextPageToken"]

    await send(served, "clerk", "yes", taskId=a)
    first, token = await listed()
    await send(served, "clerk", "yes", taskId=d)

    assert first == [a, d]
    assert await listed(pageToken=token) == ([c, b], "")
    assert (await listed())[0] == [d, a]


@pytest.mark.both_stores
@pytest.mark.slow
async def test_the_oldest_of_many_tasks_comes_first_once_it_is_updated(serve):
    served = await serve()
    oldest = await served.runtime.run("clerk")
    later = [(await served.runtime.run("clerk")).run for _ in range(130)]
    await served.runtime.cancel(oldest.run)

    first = await rpc(served, "clerk", "ListTasks", pageSize=100)
    rest = await rpc(served, "clerk", "ListTasks", pageToken=first["nextPageToken"])

    assert [task["id"] for task in first["tasks"] + rest["tasks"]] == [oldest.run, *later[::-1]]
    assert (first["totalSize"], rest["nextPageToken"]) == (131, "")


async def test_a_task_has_camel_case_keys_and_a_time_in_utc(serve):
    served = await serve(covey.agent(lambda: {"own_key": 1}, name="show"))

    task = await send(served, "show", "Go.")

    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", task["status"]["timestamp"])
    assert task["metadata"]["usage"]["inputTokens"] == 0
    assert re.findall(r'"(\w+_\w+)":', json.dumps(task)) == ["own_key"]


async def test_an_endpoint_may_end_in_a_slash(serve):
    served = await serve()

    task = await send(served, "echo/", "Hi.")

    assert await rpc(served, "echo", "GetTask", id=task["id"]) == task
    assert (await served.client.get(f"/a2a/echo/{CARD}")).json()["name"] == "echo"


@pytest.mark.parametrize("path", [CARD, f"/a2a/echo{CARD}"])
async def test_a_card_is_cached_until_it_changes(runtime, path):
    async with serving(runtime(echo)) as served:
        first = await served.client.get(path)
        known = {"If-None-Match": f'"other", W/{first.headers["etag"]}'}
        same = await served.client.get(path, headers=known)
        stranger = await served.client.get(path, headers=known | {"Authorization": ""})
        await served.runtime.run(covey.agent(lambda: 1, name="echo", description="New."))
        changed = await served.client.get(path, headers=known)

    assert first.headers["cache-control"] == same.headers["cache-control"] == "private, max-age=60"
    assert (same.status_code, same.content, stranger.status_code) == (304, b"", 401)
    assert changed.json()["description"] == "New."
    assert same.headers["etag"] == first.headers["etag"] != changed.headers["etag"]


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
        ({"json": request("Send")}, -32601),
        ({"json": request("message/send"), "headers": {"A2A-Version": "1.0"}}, -32601),
        ({"json": request("ListTasks", pageToken="x")}, -32602),
        ({"json": request("ListTasks", status="TASK_STATE_DONE")}, -32602),
        ({"json": sending()}, -32602),
        ({"json": sending({"raw": "?"})}, -32602),
        ({"json": sending({"data": 1}, {"data": 2})}, -32602),
        ({"json": request("GetTask", id="x")}, -32001),
        ({"json": request("GetTaskPushNotificationConfig")}, -32003),
        ({"json": sending({"url": f"{served.url}/healthz"})}, -32005),
        ({"json": sending("Hi."), "headers": {"A2A-Version": "0.3"}}, -32009),
        ({"json": sending("Hi."), "headers": {"A2A-Version": "1.1"}}, -32009),
        ({"json": sending("Hi."), "params": {"A2A-Version": "0.3"}}, -32009),
        ({"json": request("message/send")}, -32009),
        ({"json": sending("Hi."), "headers": {"Content-Type": "text/plain"}}, -32005),
    ]:
        response = await served.client.post("/a2a/echo", **options)
        assert response.json()["error"]["code"] == code, options

    assert await served.runtime.runs() == []


async def test_a_patch_version_and_a_charset_are_accepted(serve):
    served = await serve()
    headers = {"A2A-Version": "1.0.1", "Content-Type": "Application/JSON; charset=utf-8"}

    response = await served.client.post("/a2a/echo", json=request("ListTasks"), headers=headers)

    assert response.json()["result"]["tasks"] == []


async def test_an_a2a_error_has_its_reason_in_an_error_info(serve):
    served = await serve()
    done = (await send(served, "echo", "Hi."))["id"]
    info = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "domain": "a2a-protocol.org"}

    for body, reason in [
        (request("GetTask", id="x"), "TASK_NOT_FOUND"),
        (request("CancelTask", id=done), "TASK_NOT_CANCELABLE"),
        (request("GetTaskPushNotificationConfig"), "PUSH_NOTIFICATION_NOT_SUPPORTED"),
        (request("SubscribeToTask", id=done), "UNSUPPORTED_OPERATION"),
        (request("SendMessage", message=message({"url": "x"})), "CONTENT_TYPE_NOT_SUPPORTED"),
        (request("tasks/get", id=done), "VERSION_NOT_SUPPORTED"),
    ]:
        error = (await served.client.post("/a2a/echo", json=body)).json()["error"]
        assert error["data"] == [info | {"reason": reason}]


async def test_a_long_number_keeps_its_digits_and_a_repeated_key_is_refused(serve):
    served = await serve(covey.agent(lambda task: task.input, name="show"))

    async def reply_to(data):
        body = json.dumps(request("SendMessage", message=message({"data": "DATA"})))
        return (await served.client.post("/a2a/show", content=body.replace('"DATA"', data))).json()

    task = (await reply_to('{"usd": 99999999999999.99, "n": 2.0}'))["result"]["task"]
    assert result(task) == {"usd": "99999999999999.99", "n": 2}
    assert "appears twice" in (await reply_to('{"usd": 1, "usd": 2}'))["error"]["message"]
