"""`covey serve`, called by the official client and by covey's own adapter."""

import contextlib
import uuid

import pytest
from a2a import types
from a2a.client import A2AClientError, ClientConfig, create_client
from a2a.helpers import get_data_parts, new_data_part
from a2a.utils.errors import InvalidParamsError, TaskNotCancelableError, TaskNotFoundError
from google.protobuf.json_format import ParseDict

import covey
from covey.adapters import A2AAgent
from covey.events import ApprovalAnswered
from tests.server.shop import SHOP
from tests.server.support import SETTINGS, TOKENS, bearer, client_for, serve_command, serving
from tests.support import write_files

pytestmark = pytest.mark.framework

RESULT = {"price": {"cents": 200}, "send": "shipped"}


@pytest.fixture
async def served(tmp_path):
    async with serving(covey.Runtime.load(write_files(tmp_path, SHOP), **SETTINGS)) as served:
        yield served


@contextlib.asynccontextmanager
async def connected(served, agent, token=None, **options):
    async with client_for(served.url, token or served.token) as http:
        config = ClientConfig(httpx_client=http, **options)
        yield await create_client(f"{served.url}/a2a/{agent}", config)


async def send(client, part, **fields):
    part = types.Part(text=part) if isinstance(part, str) else new_data_part(part)
    fields = {"message_id": str(uuid.uuid4()), "role": types.Role.ROLE_USER} | fields
    request = types.SendMessageRequest(message=types.Message(parts=[part], **fields))
    return [event async for event in client.send_message(request)]


def state(holder):
    return types.TaskState.Name(holder.status.state).removeprefix("TASK_STATE_")


def consent(task):
    ((asked,),) = (each["approvals"] for each in get_data_parts(task.status.message.parts))
    return {"approval": asked["id"], "approved": True}


async def test_a_workflow_waits_through_a_restart_and_another_goes_on(tmp_path):
    write_files(tmp_path, SHOP)
    async with (
        serve_command(tmp_path) as first,
        connected(first, "order", streaming=False) as order,
        connected(first, "slow", streaming=False, polling=True) as slow,
    ):
        (waiting,) = await send(order, {"items": 2}, message_id="m")
        (working,) = await send(slow, "Go.")
        assert (state(waiting.task), state(working.task)) == ("INPUT_REQUIRED", "WORKING")

    async with (
        serve_command(tmp_path) as second,
        connected(second, "order", streaming=False) as order,
        connected(second, "slow") as slow,
    ):
        assert await order.get_task(types.GetTaskRequest(id=waiting.task.id)) == waiting.task
        assert await send(order, {"items": 2}, message_id="m") == [waiting]
        (done,) = await send(order, consent(waiting.task), task_id=waiting.task.id)
        assert state(done.task) == "COMPLETED"
        assert get_data_parts(done.task.artifacts[0].parts) == [RESULT]

        events = slow.subscribe(types.SubscribeToTaskRequest(id=working.task.id))
        assert state((await anext(events)).task) == "WORKING"
        (tmp_path / "go").touch()
        *_, made, last = [event async for event in events]
        assert made.artifact_update.artifact.parts[0].text == "done"
        assert state(last.status_update) == "COMPLETED"


async def test_roles_hold_and_names_reach_the_audit_trail(served):
    async with connected(served, "order", TOKENS["view"]) as viewer:
        with pytest.raises(A2AClientError, match="403"):
            await send(viewer, {"items": 2})
    async with connected(served, "order", TOKENS["run"]) as runner:
        id = (await send(runner, {"items": 2}))[0].task.id
        task = await runner.get_task(types.GetTaskRequest(id=id))
        with pytest.raises(A2AClientError, match="403"):
            await send(runner, consent(task), task_id=id)
    async with connected(served, "order") as owner:
        await send(owner, "yes", task_id=id)

    run = await served.get(f"/runs/{id}")
    assert (run["by"], run["result"], repr(run["input"])) == ("run-bot", RESULT, "{'items': 2}")
    trail = (await served.get(f"/runs/{id}/audit"))["entries"]
    assert {each.get("by") for each in trail} == {None, "run-bot", "owner"}


async def test_tasks_are_listed_and_cancelled_and_errors_have_their_types(served):
    async with connected(served, "order", streaming=False) as client:
        with pytest.raises(InvalidParamsError, match="input_schema"):
            await send(client, {"items": 0})
        with pytest.raises(TaskNotFoundError):
            await client.get_task(types.GetTaskRequest(id="x"))
        ((kept,), (refused,)) = [await send(client, {"items": n}) for n in (1, 2)]
        await send(client, "No.", task_id=refused.task.id)

        await client.cancel_task(types.CancelTaskRequest(id=kept.task.id))

        with pytest.raises(TaskNotCancelableError):
            await client.cancel_task(types.CancelTaskRequest(id=refused.task.id))
        listed = await client.list_tasks(types.ListTasksRequest())
        assert [*map(state, listed.tasks)] == ["CANCELED", "REJECTED"]


async def test_cards_and_tasks_have_only_the_protocols_fields(served):
    """The client would pass over a misspelt one."""
    for path in ("", "/a2a/order"):
        found = await served.client.get(f"{path}/.well-known/agent-card.json")
        card = ParseDict(found.json(), types.AgentCard())
        (wanted,) = card.security_requirements[0].schemes
        assert card.security_schemes[wanted].http_auth_security_scheme.scheme == "Bearer"
    async with connected(served, "order") as client:
        for answer in ("yes", "no", "perhaps"):
            id = (await send(client, {"items": 1}))[0].task.id
            await send(client, answer, task_id=id)

    body = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {"includeArtifacts": True}}
    found = await served.client.post("/a2a/order", json=body)
    tasks = ParseDict(found.json()["result"], types.ListTasksResponse()).tasks
    assert [*map(state, tasks)] == ["INPUT_REQUIRED", "REJECTED", "COMPLETED"]


async def test_one_covey_calls_another_and_asks_its_own_people(served, runtime):
    remote = A2AAgent(url=f"{served.url}/a2a/order", headers=bearer("owner"))
    caller = runtime()
    caller.add("remote", remote)

    waiting = await caller.run("remote", input={"items": 2})
    (asked,) = waiting.approvals
    (there,) = await served.runtime.approvals()
    done = await caller.approve(asked.id, note="It is cheap.")

    assert (asked.question, asked.data) == (there.question, there.data)
    assert (done.status, done.result) == ("completed", RESULT)
    events = await served.runtime.events(there.run)
    answers = [each.answer for each in events if isinstance(each, ApprovalAnswered)]
    assert [(each.by, each.note) for each in answers] == [("owner", "It is cheap.")]


async def test_a_rejection_with_a_note_reaches_the_other_covey(served, runtime):
    caller = runtime()
    caller.add("remote", A2AAgent(url=f"{served.url}/a2a/order", headers=bearer("owner")))

    waiting = await caller.run("remote", input={"items": 2})
    refused = await caller.reject(waiting.approvals[0].id, note="Too dear.")

    assert refused.status == "failed"
    assert "Too dear." in refused.error.message


async def test_a_blanket_yes_does_not_answer_what_needs_a_person_there(served, runtime):
    @covey.agent
    async def careful(task, ctx):
        await ctx.approve("Pay again?", needs_person=True)

    served.runtime.add(careful)
    caller = runtime(yes=True)
    caller.add("remote", A2AAgent(url=f"{served.url}/a2a/careful", headers=bearer("owner")))

    waiting = await caller.run("remote", "Go.")

    assert [each.question for each in waiting.approvals] == ["Pay again?"]
