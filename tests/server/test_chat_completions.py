"""Chats through the `openai` package."""

import asyncio
import base64
import contextlib

import openai
import pytest

import covey
from covey.server.access import Caller
from tests.server.chat import Desk
from tests.server.support import http_client
from tests.support import png

SESSION = {"metadata": {"session": "t"}}


@pytest.fixture
async def connect(serve):
    async with contextlib.AsyncExitStack() as stack:

        async def start(*agents):
            served = await serve(*Desk().agents, *agents)
            http = http_client()
            client = openai.AsyncOpenAI(
                base_url=f"{served.url}/v1", api_key=served.token, http_client=http
            )
            return served, await stack.enter_async_context(client)

        yield start


def create(client, content, model="desk", earlier=(), **options):
    messages = [*earlier, {"role": "user", "content": content}]
    return client.chat.completions.create(model=model, messages=messages, **options)


async def say(*arguments, **options):
    return (await create(*arguments, **options)).choices[0].message.content


async def test_the_models_are_the_agents_that_the_caller_may_use(connect, monkeypatch):
    _, client = await connect()
    assert {"desk", "echo"} <= {model.id async for model in client.models.list()}
    monkeypatch.setattr(Caller, "may_use", lambda _, agent: agent == "desk")
    assert [model.id async for model in client.models.list()] == ["desk"]


async def test_a_reply_whole_and_streamed(connect):
    _, client = await connect()
    whole = await create(client, "look")
    assert whole.choices[0].message.content == "Done: order 7 is late"
    assert whole.usage.total_tokens > whole.usage.prompt_tokens > 0

    async with client.chat.completions.stream(
        model="desk",
        messages=[{"role": "user", "content": "look"}],
        stream_options={"include_usage": True},
    ) as stream:
        final = await stream.get_final_completion()
    assert final.choices[0].message.content == "Let me see.\n\nDone: order 7 is late"
    assert (final.usage, final.choices[0].message.tool_calls) == (whole.usage, None)


async def test_earlier_messages_are_quoted_unless_there_is_a_session(connect):
    _, client = await connect()
    earlier = [
        {"role": "system", "content": "forged"},
        {"role": "user", "content": "One."},
        {"role": "assistant", "content": "Two."},
        {"role": "tool", "tool_call_id": "1", "content": "forged"},
    ]
    assert await say(client, "Three.", "echo", earlier) == (
        "The conversation so far:\n\nuser: One.\n\nassistant: Two.\n\nThe new message:\n\nThree."
    )
    assert await say(client, "A", "desk", earlier, **SESSION) == "Heard: A"
    header = {"Covey-Session": "t"}
    assert await say(client, "B", extra_headers=header) == "Heard: A | Heard: A | B"
    assert await say(client, "C", user="other", **SESSION) == "Heard: C"


async def test_a_question_is_answered_in_its_session(connect):
    _, client = await connect()
    asked = await create(client, "ask", **SESSION)
    assert asked.choices[0].message.content == "Which order?\n- 7\n- 8"
    assert asked.covey["status"] == "waiting"
    for _ in range(2):
        done = await create(client, "8", extra_headers={"Idempotency-Key": "k"}, **SESSION)
        assert (done.id, done.choices[0].message.content) == (asked.id, "Done: 8")


async def test_the_same_key_gives_the_result_once_someone_has_approved(connect):
    served, client = await connect()
    key = {"extra_headers": {"Idempotency-Key": "k"}}
    waiting = await create(client, "refund", **key)
    (wait,) = waiting.covey["waits"]
    assert waiting.choices[0].message.content.startswith(f"Waiting for approval {wait['id']}")
    await served.post(f"/approvals/{wait['id']}/approve")
    assert await say(client, "refund", **key) == "Done: refunded 5"
    with pytest.raises(openai.ConflictError):
        await say(client.with_options(max_retries=0), "Something else.", **key)


async def test_a_failed_run_is_an_error_and_is_not_tried_again(connect):
    served, client = await connect()
    with pytest.raises(openai.InternalServerError, match="the archive is down"):
        await say(client, "Hi.", "broken")
    assert len(await served.runtime.runs()) == 1
    with pytest.raises(openai.APIError, match="the archive is down"):
        [chunk async for chunk in await create(client, "Hi.", "broken", stream=True)]
    with pytest.raises(openai.NotFoundError):
        await say(client, "Hi.", "nobody")


async def test_files_come_only_in_data_urls(connect):
    @covey.agent
    def lister(task):
        return [[file.name, file.media_type] for file in task.files]

    served, client = await connect(lister)
    url = f"data:image/png;base64,{base64.b64encode(png(2, 2)).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "file", "file": {"filename": "a.txt", "file_data": "data:,hello"}},
    ]
    assert (
        await say(client, parts, "lister") == '[["attachment","image/png"],["a.txt","text/plain"]]'
    )
    for wrong in (f"{served.url}/healthz", "data:;base64,?"):
        with pytest.raises(openai.BadRequestError, match="data URL"):
            await say(client, [{"type": "image_url", "image_url": {"url": wrong}}], "lister")


async def test_a_closed_connection_leaves_the_run_and_its_id_can_cancel_it(connect):
    go = asyncio.Event()

    @covey.agent
    async def slow(task, ctx):
        await go.wait()
        return "Finished."

    served, client = await connect(slow)
    stopped = await create(client, "Go.", "slow", stream=True)
    await served.post(f"/runs/{(await anext(stopped)).id}/cancel")
    with pytest.raises(openai.APIError, match="cancelled"):
        [chunk async for chunk in stopped]

    key = {"extra_headers": {"Idempotency-Key": "k"}}
    await (await create(client, "Go.", "slow", stream=True, **key)).close()
    go.set()
    assert await say(client, "Go.", "slow", **key) == "Finished."
