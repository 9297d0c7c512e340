"""A run whose code changed while it waited."""

import asyncio

import pytest

from tests.server.support import API, Deployment, bearer
from tests.server.test_pages import look

RESUME = "/runs/r/resume"


@pytest.fixture
def code():
    return Deployment()


@pytest.fixture
async def served(serve, code):
    return await serve(*code.agents)


@pytest.mark.parametrize("body", [{"keep": ["pay"]}, {"keep_all": True}])
async def test_a_changed_step_is_shown_and_kept(served, code, body):
    stopped = await code.stop_at_change(served, amount=9)

    done = await served.post(RESUME, body, wait=100)

    (change,) = stopped["changes"]
    assert (stopped["error"]["kind"], change["step"]) == ("changed", "billing/pay")
    assert '-  "prompt": "5"\n+  "prompt": "9"' in change["diff"]
    assert (done["status"], done["changes"], code.paid) == ("completed", [], [5])


@pytest.mark.slow
@pytest.mark.parametrize("names_the_event", [True, False])
async def test_a_redo_asks_again_and_a_repeated_request_redoes_nothing(
    served, code, names_the_event
):
    stopped = await code.stop_at_change(served, amount=9)
    body = {"redo": ["billing/pay"]}
    if names_the_event:
        body["last_event"] = stopped["last_event"]

    posts = (served.client.post(f"{API}{RESUME}?wait=100", json=body) for _ in range(4))
    assert [each.status_code for each in await asyncio.gather(*posts)].count(202) == 1
    (asked,) = (await served.get("/runs/r", wait=100))["approvals"]
    assert (asked["question"], code.paid) == ("Pay?", [5])
    code.fails = True
    failed = await served.post(f"/approvals/{asked['id']}/approve", wait=100)

    again = await served.post(RESUME, body, status=200 if names_the_event else 409, wait=100)
    assert (failed["status"], code.paid) == ("failed", [5, 9])
    assert (await served.get("/runs/r"))["last_event"] == failed["last_event"], again
    once_more = body | {"last_event": failed["last_event"]}
    assert (await served.post(RESUME, once_more, status=202, wait=100))["status"] == "waiting"


async def test_a_choice_made_on_an_old_view_is_refused(served, code):
    seen = {"last_event": (await code.stop_at_change(served, amount=9))["last_event"]}
    code.fails = True
    await served.post(RESUME, seen | {"keep": ["billing/pay"]}, wait=100)

    await served.post(RESUME, seen | {"redo": ["billing/pay"]}, status=409)
    await served.post(RESUME, {"redo": ["billing/pay"], "last_event": 10**6}, status=409)
    await served.post(RESUME, {"redo": ["billing/nothing"]}, status=404)
    assert code.paid == [5]


@pytest.mark.parametrize(
    ("change", "body", "status", "offered"),
    [
        ({"amount": 9}, {"keep": ["pay"]}, 202, ["Keep"]),
        ({"amount": 9}, {"redo": ["pay"]}, 403, ["Keep"]),
        ({"amount": 9}, {"keep_all": True}, 403, ["Keep"]),
        ({"question": "Pay more?"}, {"keep": ["gate"]}, 403, []),
    ],
)
async def test_the_run_role_repeats_no_effect_and_reuses_no_yes(
    served, code, change, body, status, offered
):
    await code.stop_at_change(served, **change)

    page = await look(served, "/runs/r", "run")

    paths = page.values("data-path")
    assert [each for each in paths if "keep" in each or "redo" in each] == ['["keep"]'] * len(
        offered
    )
    await served.post(RESUME, body, status=403, headers=bearer("approve"))
    await served.post(RESUME, body, status=status, headers=bearer("run"), wait=100)
    assert code.paid == [5]
