import csv
import json
import signal
import time

import pytest

from tests.emulator import Say
from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.slow

CODE = """
    import asyncio, pathlib
    import covey

    @covey.agent
    async def work(task, ctx):
        row = task.input
        with open("started.txt", "a") as file:
            print(row["id"], file=file)
        if row["do"] == "fail" and not pathlib.Path("mended").exists():
            raise OSError("down")
        if row["do"] == "pay":
            await ctx.step("pay", print)
            raise OSError("no receipt")
        if row["do"] == "sleep":
            await ctx.sleep("2d")
        if row["do"] == "ask":
            await ctx.approve(f"Go on with {row['id']}?")
        while row["do"] == "hang" and not pathlib.Path("mended").exists():
            await asyncio.sleep(0.01)
        if row["do"] in ("think", "ask"):
            return (await ctx.call("thinker", row["id"])).result
        return row

    same = covey.agent(lambda task: task.input, name="same")
"""


@pytest.fixture
def project(project, emulator):
    """A call of its model costs a tenth of a cent."""
    emulator.respond = lambda seen: Say("thought", usage=(0, min(1000, seen.max_output or 1000)))
    files = {
        "agents/rows.py": CODE,
        "agents/thinker.md": "---\ntools: []\nmax_output: 1000\n---\nThink.",
    }
    return write_files(project, files)


def sheet(project, **rows):
    lines = ["id,do", *(f"{id},{do}" for id, do in rows.items())]
    write_files(project, {"rows.csv": "\n".join(lines)})


def started(project):
    path = project / "started.txt"
    return path.read_text().split() if path.exists() else []


def out(project):
    return [json.loads(line) for line in (project / "out.jsonl").read_text().splitlines()]


BATCH = ("batch", "work", "rows.csv", "--key", "id", "--out", "out.jsonl", "--id", "b")


def test_a_spreadsheets_rows_go_in_as_text_and_come_out_inert(project):
    saved = 'Applications, March;;\r\n;;\r\n Name ;Postcode;Note\r\nSøren;0150;"one; two"\r\n\r\n'
    write_files(project, {"in.csv": (saved + "Inès;00100;=1+1\r\n").encode("utf-8-sig")})

    piped = covey_command(project, "batch", "same", "in.csv")
    covey_command(project, "batch", "same", "in.csv", "--key", "name", "--out", "out.csv")

    first, second = map(json.loads, piped.stdout.splitlines())
    assert (piped.returncode, first["key"], first["status"]) == (0, "1", "completed")
    assert first["result"] == {"Name": "Søren", "Postcode": "0150", "Note": "one; two"}
    assert second["result"]["Note"] == "=1+1"
    with (project / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        table = [(row["key"], row["result.Note"]) for row in csv.DictReader(file)]
    assert table == [("Søren", "one; two"), ("Inès", "'=1+1")]


def test_resuming_reruns_only_what_failed(project):
    sheet(project, a="ok", b="fail", c="ok", d="fail")

    failed = covey_json(project, *BATCH, code=1)
    assert failed["error"]["message"].startswith("2 of 4 rows did not complete, such as row ")
    assert [(row["key"], row["status"]) for row in out(project)] == [
        *[("a", "completed"), ("b", "failed"), ("c", "completed"), ("d", "failed")]
    ]

    sheet(project, new="ok", a="ok", b="fail", c="ok", d="edited")
    (project / "mended").touch()
    resumed = covey_json(project, "resume", "b")

    assert (resumed["result"]["rows"], resumed["result"]["completed"]) == (5, 5)
    assert sorted(started(project)[4:]) == ["b", "d", "new"]
    assert [row["result"]["do"] for row in out(project)] == ["ok", "ok", "fail", "ok", "edited"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_batch_that_was_stopped_goes_on_where_it_was(project, start, stop):
    sheet(project, a="ok", b="ok", c="hang", d="ok")
    process = start(*BATCH, "--concurrency", "1")
    while "c" not in started(project):
        time.sleep(0.01)
    process.send_signal(stop)
    assert process.wait() in (130, -signal.SIGKILL)

    (project / "mended").touch()
    covey_json(project, *BATCH)

    assert started(project) == ["a", "b", "c", "c", "d"]


def test_a_budget_caps_the_whole_batch_across_resumes(project, emulator):
    sheet(project, **{f"r{n}": "think" for n in range(10)})

    stopped = covey_json(project, *BATCH, "--budget-usd", "0.00302", code=1)
    assert (stopped["error"]["kind"], len(emulator.requests)) == ("budget", 3)
    assert stopped["usage"]["cost_usd"] == 0.003
    assert covey_json(project, "resume", "b", code=1)["usage"]["cost_usd"] == 0.003

    done = covey_json(project, "resume", "b", "--budget-usd", "1")
    assert (done["usage"]["cost_usd"], len(emulator.requests)) == (0.01, 10)


def test_a_waiting_row_holds_up_no_other_and_keeps_to_the_batchs_budget(project, emulator):
    sheet(project, a="ask", b="ask", c="ok")
    waiting = covey_json(project, *BATCH, "--concurrency", "1", "--budget-usd", "0.00102", code=3)
    assert [row["status"] for row in out(project)] == ["waiting", "waiting", "completed"]

    first, second = (approval["id"] for approval in waiting["approvals"])
    covey_json(project, "approve", first)

    assert covey_json(project, "approve", second, code=1)["error"]["kind"] == "budget"
    assert covey_json(project, "resume", "b", "--budget-usd", "1")["result"]["completed"] == 3
    assert len(emulator.requests) == 2


@pytest.mark.parametrize("other", ["ok", "ask"])
def test_the_report_points_to_approvals_only_if_a_row_asks(project, other):
    sheet(project, a="sleep", b=other)

    said = covey_command(project, *BATCH).stderr

    assert "waits for a timer until" in said
    assert ("See what they ask" in said) == (other == "ask")
    assert "resume b" in said


def test_cancel_and_purge_reach_a_batchs_rows(project):
    sheet(project, a="ask", b="ok")
    covey_json(project, *BATCH, code=3)

    covey_json(project, "cancel", "b")
    rows = covey_json(project, "runs", "--label", "batch=b")

    assert {row["labels"]["key"]: row["status"] for row in rows} == {
        "a": "cancelled",
        "b": "completed",
    }
    assert "Replay one of those" in covey_json(project, "replay", "b", code=2)["error"]["message"]
    assert len(covey_json(project, "purge", "b")["purged"]) == 3


def test_an_input_schema_types_cells_and_a_bad_row_fails_alone(project):
    workflow = """
        orchestration:
          typed:
            agents: [same]
            input_schema: {type: object, properties: {n: {type: integer, minimum: 0}}}
    """
    write_files(project, {"workflows/w.yaml": workflow, "n.csv": "n\n7\nmany\n-1\n900\n"})

    done = covey_command(project, "batch", "typed", "n.csv", "--reject-if", "n > 100")

    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert [row["status"] for row in rows] == ["completed", "failed", "failed", "rejected"]
    assert (rows[0]["result"], rows[3]["result"]) == ({"n": 7}, {"n": 900})
    assert rows[1]["error"]["message"].startswith("n.csv:3: ")


@pytest.mark.parametrize(
    ("rows", "flags", "problem"),
    [
        ("id,do\na,ok\na,ok", ["--key", "id"], 'rows.csv:3: the key "a" is also on line 2'),
        ("id,do\na,ok", ["--key", "idd"], 'unknown column "idd". Did you mean "id"?'),
        ('id,do\na,ok\nb,"open', [], "rows.csv:3: "),
        ("id,do\na,ok", ["--out", "rows.csv"], "would overwrite the file of rows"),
    ],
)
def test_a_mistake_in_the_file_stops_the_batch_before_any_row_runs(project, rows, flags, problem):
    write_files(project, {"rows.csv": rows})

    refused = covey_json(project, "batch", "work", "rows.csv", *flags, code=2)

    assert problem in refused["error"]["message"]
    assert not (project / ".covey").exists()


def test_an_id_is_not_reused_for_other_rows(project):
    sheet(project, a="monday")
    covey_json(project, *BATCH)

    sheet(project, a="tuesday")
    changed = covey_json(project, *BATCH, code=2)
    sheet(project, a="monday", b="tuesday")
    added = covey_json(project, *BATCH, code=2)

    assert "has run row a with other values" in changed["error"]["message"]
    assert "has ended, and row b was not in it" in added["error"]["message"]


def test_an_edit_leaves_no_older_version_of_a_row_to_take_effect(project):
    sheet(project, gone="ask", edited="fail", stuck="fail")
    covey_json(project, *BATCH, code=1)

    sheet(project, edited="ok", stuck="fail")
    covey_json(project, "resume", "b", code=1)
    sheet(project, edited="fail", stuck="fail")
    reverted = covey_json(project, "resume", "b", code=2)

    assert covey_json(project, "approvals") == []
    assert "has run row edited with other values" in reverted["error"]["message"]
    assert covey_json(project, "purge", "--label", "batch=b")["purged"] == []


def test_a_rows_own_budget_is_the_projects_of_today(project):
    sheet(project, a="think")
    settings = (project / "covey.yaml").read_text()
    (project / "covey.yaml").write_text(f"budget: {{tokens: 1}}\n{settings}")
    covey_json(project, *BATCH, code=1)

    (project / "covey.yaml").write_text(f"budget: {{tokens: 5000}}\n{settings}")

    assert covey_json(project, "resume", "b")["result"]["completed"] == 1


def test_a_terminal_shows_how_many_rows_are_done(project, terminal):
    sheet(project, a="ok", b="fail", c="hang")
    screen = terminal(*BATCH)

    screen.expect("2/3")
    screen.expect("1 failed")
    (project / "mended").touch()

    assert screen.exit_code() == 1


@pytest.mark.parametrize(
    ("key", "edited"),
    [((), "id,do,note\n007,ok,\n8,fail,"), (("--key", "id"), "id,do\n7,ok\n8,fail")],
    ids=["a new column", "a key without its zeros"],
)
def test_a_row_that_has_run_cannot_come_back_as_a_new_one(project, key, edited):
    sheet(project, **{"007": "ok", "8": "fail"})
    covey_json(project, "batch", "work", "rows.csv", *key, "--id", "b", code=1)

    write_files(project, {"rows.csv": edited})
    refused = covey_json(project, "resume", "b", code=2)

    assert "Restore the rows that have run and resume" in refused["error"]["message"]
    assert sorted(started(project)) == ["007", "8"]


def test_without_a_key_a_failed_row_can_still_be_mended(project):
    sheet(project, a="ok", b="fail")
    covey_json(project, "batch", "work", "rows.csv", "--id", "b", code=1)

    sheet(project, a="ok", b="ok")

    assert covey_json(project, "resume", "b")["result"]["completed"] == 2


@pytest.mark.parametrize("key", [(), ("--key", "id")])
def test_a_row_that_failed_after_an_effect_does_not_start_afresh(project, key):
    sheet(project, a="pay")
    covey_json(project, "batch", "work", "rows.csv", *key, "--id", "b", code=1)

    write_files(project, {"rows.csv": "id,do,note\na,pay,mended"})

    assert "Restore the row" in covey_json(project, "resume", "b", code=2)["error"]["message"]
