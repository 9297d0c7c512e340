"""Feedback in the API and on the page. Users' tokens are in test_user_tokens.py."""

import pytest

from tests.server.support import API, bearer
from tests.server.test_pages import HOSTILE, look

FORM = f"{API}/runs/r/feedback"


async def ids(served, **query):
    return [each["run"] for each in (await served.get("/runs", **query))["runs"]]


async def test_feedback_is_the_callers_and_replaces_their_earlier_one(serve):
    served = await serve()
    await served.run("echo", "Hi", id="r")
    assert await served.get("/runs/r/feedback") == {"feedback": [], "verdict": None}

    await served.post("/runs/r/feedback", {"good": True}, headers=bearer("run"))
    await served.post("/runs/r/feedback", {"good": True}, headers=bearer("approve"))
    body = {"good": False, "note": "Too short", "expected": {"id": 2**63 - 1}}
    given = await served.post("/runs/r/feedback", body, headers=bearer("run"), status=200)

    listed = await served.get("/runs/r/feedback", headers=bearer("view"))
    assert [each["by"] for each in listed["feedback"]] == ["approve-bot", "run-bot"]
    assert (listed["verdict"], listed["feedback"][-1]) == ("bad", given)
    case = await served.runtime.case("r")
    assert (case["note"], case["expected"]) == (body["note"], body["expected"])


async def test_bad_feedback_is_refused(serve):
    served = await serve(limits={"input_bytes": 2000})
    await served.run("echo", id="r")
    await served.post("/runs/r/feedback", {"good": True, "note": "x" * 3000}, status=413)
    for body in ({}, {"good": "no"}, {"good": 1}, {"good": True, "by": "ann"}):
        await served.post("/runs/r/feedback", body, status=400)
    await served.post("/runs/nope/feedback", {"good": True}, status=404)
    await served.get("/runs/nope/feedback", status=404)
    await served.get("/runs", feedback="fine", status=400)
    assert await served.runtime.feedback_on("r") == []


@pytest.mark.slow
async def test_the_list_of_runs_is_filtered_by_verdict_and_paged(serve):
    served = await serve()
    for id, good in {"a": False, "b": True, "c": None, "d": False}.items():
        await served.run("echo", id=id)
        if good is not None:
            await served.post(f"/runs/{id}/feedback", {"good": good})
    (approval,) = (await served.run("clerk", id="e"))["approvals"]
    await served.post(f"/approvals/{approval['id']}/reject", wait=100)

    for verdict, expected in {"bad": "eda", "good": "b", "any": "edba"}.items():
        assert await ids(served, feedback=verdict) == [*expected]
        assert (await look(served, "/", feedback=verdict)).values("data-key", "tr") == [*expected]
    first = await served.get("/runs", feedback="bad", agent="echo", limit=1)
    assert await ids(served, feedback="bad", before=first["next"]) == ["a"]


@pytest.mark.slow
async def test_the_page_shows_opinions_and_an_approvers_correction(serve):
    secret = "marker-0123456789abcdef"
    served = await serve(secrets=[secret])
    (approval,) = (await served.run("clerk", id="r"))["approvals"]
    assert "Feedback" not in (await look(served, "/runs/r", "view")).text
    answer = {"arguments": {"cents": 3}, "note": "Only 3"}
    await served.post(
        f"/approvals/{approval['id']}/approve", answer, headers=bearer("approve"), wait=100
    )
    said = HOSTILE + secret
    given = await served.post("/runs/r/feedback", {"good": True, "note": said, "expected": said})

    assert "marker-" not in str([given, await served.get("/runs/r/feedback")])
    for role, has_form in {"view": False, "run": True, "approve": True}.items():
        page = await look(served, "/runs/r", role)
        assert (FORM in page.values("data-api")) == has_form
        assert "bad approve-bot as the approver of clerk/refund" in page.text
        assert "Corrected: refund. Only 3" in page.text
        assert page.text.count(f"{HOSTILE}[redacted]") == 2
        assert "xss" not in [tag for tag, _ in page.elements]


async def test_batches_evaluations_and_trials_take_no_feedback(serve):
    served = await serve()
    case = {"prompt": "Go", "approvals": [False], "status": "rejected"}
    await served.runtime.evaluate("clerk", [case], id="e")
    await served.runtime.batch("echo", ["Hi"], id="b")
    (trial,) = await ids(served, parent="e")

    for run in ("e", "b", trial):
        assert "Feedback" not in (await look(served, f"/runs/{run}")).text
        refusal = await served.post(f"/runs/{run}/feedback", {"good": True}, status=400)
        assert "takes no feedback" in refusal["error"]["message"]
    assert await ids(served, feedback="any") == []  # A script's rejection is nobody's opinion.
    (row,) = await ids(served, parent="b")
    await served.post(f"/runs/{row}/feedback", {"good": True})
    assert await ids(served, feedback="any") == [row]
