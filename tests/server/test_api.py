import asyncio
import base64

import pytest

import covey
from covey.bus import Result
from covey.testing import ScriptedModel, call
from tests.server.support import API, bearer, serving
from tests.support import write_files


async def test_a_run_is_started_answered_and_credited_to_the_tokens(serve):
    served = await serve()
    body = {"agent": "clerk", "prompt": "Order 7.", "labels": {"a": "b"}}

    waiting = await served.post("/runs", body, status=201, headers=bearer("run"), wait=100)
    (asked,) = (await served.get("/approvals"))["approvals"]
    answer = {"note": "less", "arguments": {"cents": 3}}
    path = f"/approvals/{asked['id']}"
    done = await served.post(f"{path}/approve", answer, headers=bearer("approve"), wait=100)

    assert (waiting["status"], waiting["approvals"], asked["data"]) == (
        "waiting",
        [asked],
        {"cents": 5},
    )
    assert (done["status"], done["result"], done["title"]) == (
        "completed",
        "refunded 3",
        "Order 7.",
    )
    trail = (await served.get(f"/runs/{done['run']}/audit"))["entries"]
    assert [(each["event"], each["by"]) for each in trail if "by" in each] == [
        ("run_started", "run-bot"),
        ("approval_answered", "approve-bot"),
    ]
    await served.post(f"{path}/approve", answer)
    await served.post(f"{path}/reject", status=409)


async def test_a_body_keeps_every_digit_and_has_no_duplicate_keys(serve):
    served = await serve(covey.agent(lambda task: task.input, name="mirror"))

    def start(input):
        body = f'{{"agent": "mirror", "input": {input}}}'
        headers = {"content-type": "application/json"}
        return served.client.post(f"{API}/runs?wait=100", content=body, headers=headers)

    refused = await start('{"cents": 1, "cents": 999}')
    assert (await start("99999999999999.99")).json()["result"] == "99999999999999.99"
    assert refused.status_code == 422
    assert "appears twice" in refused.text


async def test_starting_is_idempotent_and_retries_no_failure(serve):
    calls = []
    served = await serve(covey.agent(lambda task: calls.append(1) or 1 / 0, name="broken"))
    body = {"agent": "broken", "prompt": "A.", "id": "r"}

    answers = await asyncio.gather(
        *(served.client.post(f"{API}/runs?wait=99", json=body) for _ in range(8))
    )
    again = await served.post("/runs", body, status=200)

    assert sorted(each.status_code for each in answers) == [200] * 7 + [201]
    assert (again["status"], len(calls)) == ("failed", 1)
    await served.post("/runs", body | {"prompt": "B."}, status=409)
    assert (await served.post("/runs/r/resume", wait=100))["status"] == "failed"
    assert len(calls) == 2


async def test_a_resume_is_idempotent_by_the_last_event(serve):
    calls = []
    served = await serve(covey.agent(lambda task: calls.append(1) or 1 / 0, name="broken"))
    body = {"last_event": (await served.run("broken", id="r"))["last_event"]}

    await asyncio.gather(*(served.post("/runs/r/resume", body, wait=100) for _ in range(4)))
    await served.post("/runs/r/resume", body, status=200, wait=100)

    await served.post("/runs/r/resume", body, status=409, headers=bearer("run"))
    await served.post("/runs/r/resume", body | {"budget": {"usd": 9}}, status=409)
    assert len(calls) == 2


async def test_an_attachment_may_name_its_encoding(serve):
    served = await serve(covey.agent(lambda task: task.files[0].text(), name="show"))
    file = {"name": "a.txt", "base64": "yOLg7Q==", "encoding": "cp1251"}

    assert (await served.run("show", files=[file]))["result"] == "Иван"


async def test_files_input_a_conversation_and_deps_reach_the_agent(serve):
    @covey.agent
    def reader(task, ctx):
        return [task.input, [f.data.decode() for f in task.files], len(task.history), ctx.deps]

    served = await serve(reader, deps="shop")
    files = [{"name": "a.txt", "base64": base64.b64encode("é".encode()).decode()}]
    await served.run("echo", "One.", session="s", user="u")

    run = await served.run("reader", input={"n": 1}, files=files, session="s", user="u")

    assert (run["result"], run["files"]) == ([{"n": 1}, ["é"], 2, "shop"], ["a.txt"])
    turns = (await served.get("/conversation", session="s", user="u"))["turns"]
    assert [turn["agent"] for turn in turns] == ["echo", "reader"]


async def test_cancel_and_fork(serve):
    served = await serve(covey.Sequential("both", agents=["echo", "clerk"]))
    run = (await served.run("both", "Hi."))["run"]

    cancelled = await served.post(f"/runs/{run}/cancel", headers=bearer("run"))
    fork = await served.post(f"/runs/{run}/fork", {"step": "both/clerk"}, wait=100, status=201)

    assert cancelled["error"]["message"] == "the run was cancelled by run-bot"
    assert (fork["status"], fork["forked_from"], fork["by"]) == ("waiting", run, "owner")


@pytest.mark.parametrize("key", [None, "a passphrase of some length"])
async def test_runs_are_searched_filtered_and_paged(serve, key):
    served = await serve(journal_key=key)
    for n in range(5):
        await served.run(
            "echo", f"Über {n} 50%", id=f"r{n}", labels={"odd": str(n % 2)}, user="Ann"
        )
    await served.run("clerk", id="c")

    async def ids(**params):
        page = await served.get("/runs", **params)
        return " ".join(each["run"] for each in page["runs"]), page["next"]

    assert await ids(limit=2) == ("c r4", "r4")
    assert await ids(limit=4, before="r4") == ("r3 r2 r1 r0", None)
    await served.get("/runs", before="purged", status=404)
    assert await ids(search="ann über 3") == ("r3", None)
    assert await ids(label="odd=1", search="50%") == ("r3 r1", None)
    unfinished = await served.client.get(f"{API}/runs?status=waiting&status=failed")
    assert [each["run"] for each in unfinished.json()["runs"]] == ["c"]
    assert await ids(search="r_") == await ids(search="' OR 1") == ("", None)


async def test_steps_todos_messages_and_spend(serve):
    @covey.agent
    async def lead(task, ctx):
        ctx.publish(Result(result=1))
        return (await ctx.call("writer", "Write.", name="draft")).result

    todos = [{"content": "Draft", "status": "in_progress"}]
    edit = call("edit", path="a.txt", old="one\ntwo", new="one\n2")
    model = ScriptedModel([call("todowrite", todos=todos), edit], input_usd=1000, output_usd=1000)
    served = await serve(lead, covey.ModelAgent("writer", tools=["todowrite", "edit"], model=model))
    run = await served.run("lead")
    path = f"/runs/{run['run']}"

    page = await served.get(f"{path}/steps", offset=1, limit=2)
    step = await served.get(f"{path}/step", key="turn-2")

    assert page["total"] == 6
    assert [(s["key"], s["depth"], s["about"], s["status"]) for s in page["steps"]] == [
        ("lead/draft", 1, "Write.", "waiting"),
        ("lead/draft/turn-1", 2, "", "completed"),
    ]
    assert [each["role"] for each in step["request"]["messages"]] == ["user", "assistant", "tool"]
    assert run["approvals"][0]["diff"].endswith(" one\n-two\n+2")
    assert await served.get(f"{path}/todos") == [
        {"step": "lead/draft", "agent": "writer", "todos": todos}
    ]
    log = await served.get(f"{path}/messages")
    assert ([each["result"] for each in log["messages"]], log["total"]) == ([1], 1)
    (spend,) = await served.get("/spend", days=1)
    assert (spend["agent"], spend["model"], spend["runs"]) == ("writer", "scripted/model", 1)
    assert spend["cost_usd"] == run["usage"]["cost_usd"] > 0


@pytest.mark.slow
async def test_the_project_and_its_blackboards(serve):
    served = await serve(covey.Sequential("form", agents=["echo"], input_schema={"type": "object"}))

    agents = {each["name"]: each for each in await served.get("/agents")}
    await served.call("PUT", "/blackboards/b/entry", {"value": [1]}, key="a/b")
    await served.call("PATCH", "/blackboards/b/controls", {"paused": True})

    assert [*agents] == ["clerk", "echo", "form", "covey:supervisor", "covey:general"]
    assert agents["form"]["input_schema"] == {"type": "object"}
    assert "shell" in [each["name"] for each in await served.get("/tools")]
    assert "journal" in [each["subject"] for each in await served.get("/health")]
    assert await served.get("/blackboards") == {"b": 1}
    (entry,) = (await served.get("/blackboards/b"))["entries"]
    assert (entry["key"], entry["value"], entry["by"]) == ("a/b", [1], "owner")
    await served.call("DELETE", "/blackboards/b/entry", key="a/b", status=409)
    assert (await served.get("/evaluations"))["runs"] == []


async def test_overload_is_429_until_there_is_room(serve):
    release = asyncio.Event()

    @covey.agent
    async def slow(task):
        await release.wait()

    served = await serve(slow, server={"max_runs": 2})
    started = await asyncio.gather(
        *(served.client.post(f"{API}/runs", json={"agent": "slow"}) for _ in range(6))
    )

    assert sorted(each.status_code for each in started) == [201, 201, 429, 429, 429, 429]
    release.set()
    for each in started:
        if each.is_success:
            await served.get(f"/runs/{each.json()['run']}", wait=100)
    assert (await served.run("echo"))["status"] == "completed"


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("/runs", {"agent": "ecko"}, 404, 'Did you mean "echo"'),
        ("/runs", {"agent": "covey:tool", "prompt": "shell"}, 404, "unknown agent"),
        ("/runs", {"agent": "echo", "promt": ""}, 400, 'Did you mean "prompt"'),
        ("/runs", {"agent": "echo", "workspace": "/"}, 400, 'unknown key "workspace"'),
        ("/runs", {"agent": "echo", "model": "local/a/b"}, 400, "starts a program"),
        ("/runs", {"agent": "echo", "id": "a/b"}, 400, "cannot be a run's id"),
        ("/runs", {"agent": "echo", "budget": {"usd": -1}}, 400, "budget.usd"),
        ("/runs", {"agent": "echo", "files": [{"name": "a", "base64": "é"}]}, 400, "base64"),
        ("/runs", [], 400, "body"),
        ("/runs/none/resume", None, 404, "unknown run"),
        ("/approvals/none/approve", None, 404, "unknown approval"),
    ],
)
async def test_mistakes_have_one_form(serve, path, body, status, said):
    assert said in (await (await serve()).post(path, body, status=status))["error"]["message"]


async def test_the_openapi_document_describes_what_is_returned(serve):
    from jsonschema import validate

    served = await serve()
    document, run = await served.get("/openapi.json"), await served.run("clerk")

    answer = document["paths"][f"{API}/runs"]["post"]["responses"]["201"]
    validate(run, answer["content"]["application/json"]["schema"] | document)
    assert document["security"] == [{"token": []}]


async def test_a_request_that_is_refused_as_one_too_many_starts_nothing(serve):
    served = await serve(server={"max_streams": 1})

    async with served.client.stream("GET", f"{API}/changes") as changes:
        lines = changes.aiter_lines()
        await anext(lines)
        await served.post("/runs", {"agent": "echo"}, status=429, wait=3)

    assert (await served.get("/runs"))["runs"] == []


async def test_a_fork_is_idempotent_by_its_id_and_retries_no_failure(serve):
    calls = []
    served = await serve(covey.agent(lambda task: calls.append(1) or 1 / 0, name="broken"))
    await served.run("broken", id="r")
    await served.run("broken", id="other")
    body = {"step": "broken", "id": "again"}

    answers = await asyncio.gather(
        *(served.client.post(f"{API}/runs/r/fork?wait=99", json=body) for _ in range(4))
    )
    await served.post("/runs/r/fork", body, status=200, wait=100)

    assert (sorted(each.status_code for each in answers), len(calls)) == ([200] * 3 + [201], 3)
    await served.post("/runs/r/fork", body | {"id": "other"}, status=409)
    await served.post("/runs/other/fork", body, status=409)


@pytest.mark.slow
async def test_an_answered_run_says_why_it_cannot_go_on_until_it_can(tmp_path):
    code = "import covey\n@covey.agent\nasync def asker(task, ctx): await ctx.approve('May I?')"
    file = write_files(tmp_path, {"agents/a.py": code}) / "agents/a.py"
    async with serving(covey.Runtime.load(tmp_path)) as served:
        (asked,) = (await served.run("asker"))["approvals"]
        file.unlink()
        while "asker" in [each["name"] for each in await served.get("/agents")]:
            await asyncio.sleep(0.05)

        stuck = await served.post(f"/approvals/{asked['id']}/approve", wait=1000)
        assert 'cannot go on: unknown agent "asker"' in stuck["error"]["message"]

        file.write_text(code)
        while (await served.get(f"/runs/{asked['run']}"))["status"] != "completed":
            await asyncio.sleep(0.05)
