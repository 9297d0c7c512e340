"""The commands for runs that wait, on the order example."""

import json
import re

import pytest

import covey
from covey.project.examples import copy_example
from covey.runtime.runtime import config_of
from tests.support import covey_command, covey_json, write_files
from tests.support.order import LAMP, PAID, PIANO, SECRET, SIGNATURE, UNDONE, ThreeDaysAgo, ledger

SIGN = ("signal", "order-7", "signed", "--data", json.dumps(SIGNATURE))
UNTIL = r"until \d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC"
UNWATCHED = "Nothing is watching this journal"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    monkeypatch.delenv("COOLING_OFF", raising=False)
    copy_example("order", tmp_path)
    return tmp_path


@pytest.fixture
async def paid(project):
    async with covey.Runtime.load(project) as runtime:
        await runtime.run("order", input=PIANO, id="order-7")
    return project


def edit(project, old, new):
    path = project / "agents/order.py"
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def rows(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()[1:]]


def test_a_run_says_what_it_waits_for_and_that_nothing_is_watching(project):
    start = ("run", "order", "--id", "order-7", "--input", "-", "--yes")
    done = covey_command(project, *start, stdin=json.dumps(PIANO))

    assert done.returncode == 3
    assert re.search(f'waits for the signal "signed" {UNTIL}', done.stderr)
    assert "signal order-7 signed --data JSON" in done.stderr
    assert UNWATCHED in done.stderr


@pytest.mark.slow
async def test_there_is_no_such_note_while_something_watches(paid):
    async with covey.Runtime.load(paid) as runtime:
        async with config_of(runtime).store.watchers.registered():
            watched = covey_command(paid, *SIGN)
        unwatched = covey_command(paid, "resume", "order-7")

    assert (watched.returncode, UNWATCHED in watched.stderr) == (3, False)
    assert (unwatched.returncode, UNWATCHED in unwatched.stderr) == (3, True)


@pytest.mark.slow
def test_runs_and_show_follow_a_run_from_its_signal_to_its_timer(paid):
    for command in (["runs"], ["show", "order-7"]):
        assert re.search(f'the signal "signed" {UNTIL}', covey_command(paid, *command).stdout)

    (timer,) = covey_json(paid, *SIGN, code=3)["waits"]

    assert (timer.keys(), timer["kind"]) == ({"id", "kind", "step", "name", "until"}, "timer")
    assert covey_json(paid, "runs")[0]["waits"] == [timer]
    assert re.search(f"a timer {UNTIL}", covey_command(paid, "show", "order-7").stdout)
    assert covey_json(paid, "approvals") == []


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["order-7", "signed", "--data", "{}"], "'by' is a required property"),
        (["order-7", "signed", "--data", "{"], "--data"),
        (["order-7", "not a name"], "cannot be a signal's name"),
        (["order-8", "signed"], 'unknown run "order-8"'),
    ],
)
def test_a_signal_that_is_refused(paid, words, problem):
    done = covey_command(paid, "signal", *words)

    assert (done.returncode, problem in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_a_misspelt_signal_gets_a_warning(paid):
    misspelt = covey_command(paid, "signal", "order-7", "singed")
    right = covey_command(paid, *SIGN)

    assert 'waits for the signal "signed", not for "singed"' in misspelt.stderr
    assert (misspelt.returncode, right.returncode, "warning" in right.stderr) == (3, 3, False)


@pytest.mark.slow
def test_a_recorded_signal_waits_for_a_tick_and_its_id_counts_once(paid, monkeypatch):
    monkeypatch.setenv("COOLING_OFF", "0.01s")
    recorded = covey_command(paid, *SIGN, "--id", "d1", "--no-resume")
    assert (recorded.returncode, "Recorded." in recorded.stderr, ledger()) == (0, True, PAID)

    ticked = covey_command(paid, "tick")

    assert (ticked.returncode, ticked.stdout, ledger()) == (1, "order-7 failed\n", UNDONE)
    assert covey_json(paid, *SIGN, "--id", "d1", code=1)["undo"] == "order-7:undo"
    assert "takes no signal" in covey_command(paid, *SIGN, "--id", "d2").stderr


async def test_tick_wakes_only_what_is_due_and_is_otherwise_silent(paid):
    async with covey.Runtime.load(paid, clock=ThreeDaysAgo()) as runtime:
        await runtime.run("order", input=LAMP, id="due")
        await runtime.signal("due", "signed", SIGNATURE)

    (woken,) = covey_json(paid, "tick")
    again = covey_command(paid, "tick")

    assert (woken["run"], woken["status"], ledger()[-1]) == ("due", "completed", "shipped lamp")
    assert (again.returncode, again.stdout, again.stderr) == (0, "", "")


async def test_tick_fires_a_missed_schedule_and_triggers_lists_it(project):
    with (project / "covey.yaml").open("a") as file:
        file.write('  nightly: {cron: "0 2 * * *", timezone: Europe/Berlin, run: close}\n')
    write_files(project, {"agents/close.py": "import covey\n@covey.agent\ndef close(): ..."})
    async with covey.Runtime.load(project, clock=ThreeDaysAgo()) as runtime:
        await runtime.tick()

    (fired,) = covey_json(project, "tick")

    paid, signed, nightly = rows(covey_command(project, "triggers").stdout)
    assert paid == ["paid", "POST /hooks/paid (standard)", "run order"]
    assert signed == ["signed", "POST /hooks/signed (standard)", "signal signed"]
    assert nightly[:3] == ["nightly", "0 2 * * * Europe/Berlin", "run close"]
    listed = covey_json(project, "triggers")[-1]
    assert listed["last_run"] == fired["run"] == nightly[4]
    assert listed["last_skipped"] < listed["last"] < listed["next"]


@pytest.mark.slow
def test_a_dry_run_shows_the_plan_that_undo_carries_out_once(paid):
    def table(status):
        return [
            ["order/mail", "no undo", "order-7"],
            ["order/reserve", "release", status, "order-7"],
            ["order/book", "refund", status, "order-7"],
        ]

    assert rows(covey_command(paid, "undo", "order-7", "--dry-run").stdout) == table("planned")
    assert ([each["status"] for each in covey_json(paid, "runs")], ledger()) == (["waiting"], PAID)

    for _ in range(2):
        done = covey_command(paid, "undo", "order-7")
        assert (done.returncode, rows(done.stdout), ledger()) == (0, table("undone"), UNDONE)


def test_cancelling_undoes_the_run(paid):
    done = covey_command(paid, "cancel", "order-7")

    assert (done.returncode, ledger()) == (0, UNDONE)
    assert "1 with no undo, 2 undone" in done.stderr
    shown = covey_command(paid, "show", "order-7").stdout
    assert "Undone by run order-7:undo, which is completed" in shown


def test_an_undo_that_fails_waits_for_a_person(paid):
    edit(paid, 'record(f"refunded {payment}")', 'raise OSError("the bank is closed")')
    (asked,) = covey_json(paid, "undo", "order-7", code=3)["approvals"]
    assert ("the bank is closed" in asked["question"], ledger()) == (True, UNDONE[:-1])

    effects = covey_json(paid, "reject", asked["id"])["result"]

    assert [each["status"] for each in effects] == ["no_undo", "undone", "skipped"]


@pytest.mark.parametrize(
    ("old", "new", "code", "said"),
    [
        ('timeout="14d"', 'timeout="30d"', 0, "1 ok"),
        ("reserve, item,", "reserve, item.upper(),", 1, "PIANO"),
        ('task.input["item"]', 'task.input["product"]', 1, "1 broken"),
    ],
)
def test_check_tells_whether_a_waiting_run_survives_an_edit(paid, old, new, code, said):
    edit(paid, old, new)

    done = covey_command(paid, "check", "--runs")

    assert (done.returncode, said in done.stdout + done.stderr) == (code, True), done
    assert ledger() == PAID
