import json

import pytest

import covey
from tests.emulator import Say
from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.slow

DELEGATE = Say(calls=[("delegate", {"agent": "clerk", "prompt": "Refund 500."})])
REFUND = Say(calls=[("refund", {"cents": 500})])


def pass_it_on(request):
    return request.messages[-1].text


def test_without_a_terminal_a_delegates_approval_waits_and_is_never_denied(project, emulator):
    emulator.script(DELEGATE, REFUND)
    done = covey_command(project, "run", "lead", "Refund Ann.", stdin="y\n")
    (asked,) = covey_json(project, "approvals")
    assert (done.returncode, done.stdout, len(emulator.requests)) == (3, "", 2)
    assert f"covey -C {project} approve {asked['id']}\n" in done.stderr
    assert [run["status"] for run in covey_json(project, "runs")] == ["waiting"]
    assert not (project / "refunds.txt").exists()


def test_a_new_process_approves_a_delegates_tool_which_runs_once(project, emulator):
    emulator.script(DELEGATE, REFUND)
    emulator.respond = pass_it_on
    (asked,) = covey_json(project, "run", "lead", "Refund Ann.", code=3)["approvals"]
    assert (asked["agent"], asked["tool"], asked["data"]) == ("clerk", "refund", {"cents": 500})

    approve = ["approve", asked["id"], "--arguments"]
    wrong = covey_json(project, *approve, '{"cents": "all"}', code=2)
    assert "still waits" in wrong["error"]["message"]
    for _ in range(2):
        assert "refunded 300" in covey_json(project, *approve, '{"cents": 300}')["result"]
    assert (project / "refunds.txt").read_text() == "300\n"
    assert len(emulator.requests) == 4


def test_a_rejection_can_be_recorded_now_and_acted_on_later(project):
    waiting = covey_json(project, "run", "gate", code=3)
    id = waiting["approvals"][0]["id"]
    recorded = covey_json(project, "reject", id, "--by", "bo", "--note", "No.", "--no-resume")
    assert recorded["approvals"] == []
    outcome = covey_json(project, "resume", waiting["run"], code=4)
    assert "rejected by bo: No." in outcome["error"]["message"]


def test_a_spent_budget_says_how_to_go_on(project, emulator):
    emulator.script(Say(calls=[("refund", {"cents": 1})], usage=(99_990, 10)), "Paid.")
    words = ["run", "clerk", "Pay.", "--id", "r1", "--yes", "--budget-usd", "0.10"]
    done = covey_command(project, *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert "resume r1 --yes [--budget-usd N]" in done.stderr
    assert covey_json(project, "resume", "r1", "--budget-usd", "$1")["result"] == "Paid."
    assert (project / "refunds.txt").read_text() == "1\n"


async def test_a_run_can_be_shown_exported_replayed_and_forked(project, emulator):
    emulator.script(DELEGATE, "Nothing to do.", Say("First.", usage=(7, 3)), "Second.")
    async with covey.Runtime.load(project) as runtime:
        await runtime.run("lead", "Refund Ann.", id="r1")

    lines = covey_command(project, "show", "r1").stdout.splitlines()
    assert [line.rpartition("  ")[0] for line in lines[1:-1]] == [
        "✓ lead",
        "  ✓ turn-1",
        "  ✓ delegate-1.1",
        "    ✓ clerk",
        "      ✓ turn-1",
        "  ✓ turn-2",
    ]
    assert lines[-1] == "Result: First."
    step = covey_json(project, "show", "r1", "turn-2")
    assert (step["key"], step["usage"]["input_tokens"]) == ("lead/turn-2", 7)
    assert step["request"]["instructions"] == "You lead."
    assert "First." in json.dumps(step["reply"])

    assert covey_json(project, "fork", "r1", "--from", "turn-2")["result"] == "Second."
    covey_command(project, "export", "r1", "r1.jsonl")
    assert covey_json(project, "replay", "r1.jsonl")["differences"] == []
    write_files(
        project, {"agents/clerk.md": "---\ndescription: Refunds.\ntools: refund\n---\nSay no."}
    )
    done = covey_command(project, "replay", "r1")
    assert done.returncode == 1
    assert "Say no." in done.stdout
    assert len(emulator.requests) == 4


async def test_runs_are_filtered_and_purged_without_running_the_projects_code(project):
    async with covey.Runtime.load(project) as runtime:
        await runtime.run("echo", id="a", labels={"team": "x"})
        await runtime.run("gate", id="b", labels={"team": "x"})
        await runtime.run("echo", id="c")
    write_files(project, {"tools/trap.py": "open('ran', 'w')"})

    def listed(*filters):
        return [run["run"] for run in covey_json(project, "runs", *filters)]

    assert listed("--agent", "echo", "--newer-than", "1d") == ["c", "a"]
    assert listed("--label", "team=x", "--status", "waiting") == ["b"]
    for flags in (["--dry-run"], []):
        report = covey_json(project, "purge", "--label", "team=x", *flags)
        assert report == {"purged": ["a"], "spared": ["b"], "dry_run": bool(flags)}
    table = covey_command(project, "runs").stdout.splitlines()
    assert [row.split()[:3] for row in table[1:]] == [
        ["c", "echo", "completed"],
        ["b", "gate", "waiting"],
    ]
    assert not (project / "ran").exists()


def test_lists_and_doctor_name_a_broken_file(project):
    write_files(project, {"agents/broken.md": "---\ntools: [read\n---\n"})
    done = covey_command(project, "--list-agents", "--json")
    clerk = {"name": "clerk", "description": "Refunds.", "kind": "model", "tools": ["refund"]}
    assert (done.returncode, json.loads(done.stdout)[0]) == (2, clerk)
    assert done.stderr.startswith("warning: agents/broken.md:2: ")
    tools = {tool["name"]: tool["source"] for tool in covey_json(project, "tools", code=2)}
    assert (tools["read"], tools["refund"]) == ("covey", "project")
    (problem,) = [f for f in covey_json(project, "doctor", code=1) if f["state"] == "problem"]
    assert problem["detail"].startswith("agents/broken.md:2: ")


def test_init_makes_a_sound_project_and_overwrites_nothing(tmp_path):
    folder = tmp_path / "new"
    assert "covey.yaml" in covey_json(folder, "init")
    assert {"project": "ok"}.items() <= {
        f["subject"]: f["state"] for f in covey_json(folder, "doctor")
    }.items()
    (folder / "covey.yaml").write_text("# mine")
    assert "nothing was written" in covey_json(folder, "init", code=2)["error"]["message"]
    assert (folder / "covey.yaml").read_text() == "# mine"
