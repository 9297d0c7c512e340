"""The command line and the server, with a worker that is a process of its own."""

import json
import signal
import subprocess

import pytest

from tests.cluster.project import workers, write_project
from tests.support import ROOT, covey_command, covey_json, write_files
from tests.support.servers import program

pytestmark = pytest.mark.temporal

AGENTS = """
    import os, covey

    @covey.agent
    def pid():
        return os.getpid()

    @covey.agent
    async def double(task, ctx):
        if task.input["n"] == 3:
            await ctx.approve("Even three?")
        return task.input["n"] * 2
"""


@pytest.fixture
def project(tmp_path, settings):
    return write_project(tmp_path / "project", settings, {"agents/a.py": AGENTS})


def test_a_worker_keeps_to_claude_codes_settings(project):
    hook = {"matcher": "LS", "hooks": [{"type": "command", "command": "exit 2"}]}
    settings = {"permissions": {"deny": ["Glob"]}, "hooks": {"PreToolUse": [hook]}}
    write_files(project, {".claude/settings.json": json.dumps(settings)})

    with workers(project, 1):
        for tool, why in [("glob", "denied by the rule"), ("list", "blocked by the PreToolUse")]:
            ended = covey_json(project, "run", "covey:tool", tool, code=4)
            assert why in ended["error"]["message"]


def test_a_detached_run_waits_for_a_worker_which_stops_cleanly(project):
    run = covey_command(project, "run", "pid", "--detach").stdout.strip()
    assert [each["status"] for each in covey_json(project, "runs")] == ["running"]
    assert "has no worker" in covey_command(project, "doctor").stdout

    with workers(project, 1) as (worker,):
        assert covey_json(project, "resume", run)["result"] == worker.pid
        assert "1 workers seen lately" in covey_command(project, "doctor").stdout
        worker.send_signal(signal.SIGTERM)
        assert worker.wait() == 0
        assert worker.stderr.read().startswith("Stopping")


def test_a_detached_batch_needs_its_file_on_no_other_machine(project, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(5)))
    detached = covey_json(project, "batch", "double", rows, "--id", "b", "--detach")
    rows.unlink()

    with workers(project, 1):
        (question,) = covey_json(project, "resume", "b", code=3)["approvals"]
        assert covey_json(project, "approve", question["id"])["result"] == 6
        done = covey_command(project, "resume", "b")

    assert (detached["status"], done.returncode) == ("running", 0)
    assert [json.loads(line)["result"] for line in done.stdout.splitlines()] == [0, 2, 4, 6, 8]


def test_show_and_audit_name_the_runs_of_a_fan_outs_parts(project):
    fan = "orchestration: {fan: {pattern: fan_out, agents: [pid]}}"
    write_files(project, {"workflows/fan.yaml": fan})
    with workers(project, 1):
        covey_json(project, "run", "fan", "--id", "r")

    (part,) = [each["run"] for each in covey_json(project, "runs") if each["run"] != "r"]
    assert all(part in covey_command(project, each, "r").stdout for each in ("show", "audit"))


def test_an_evaluations_cases_run_on_the_workers(project):
    with workers(project, 1) as (worker,):
        (project / "cases.jsonl").write_text(json.dumps({"prompt": "", "expected": worker.pid}))
        report = covey_json(project, "eval", "pid", "--cases", project / "cases.jsonl")["result"]

    assert report["variants"][0]["passed"] == 1


async def test_a_server_submits_its_runs(project):
    import httpx2

    import covey
    from covey.server import Server

    async with covey.Runtime.load(project) as runtime:
        server = Server(runtime, token=(token := "t" * 32), hosts=["covey"])
        transport, headers = httpx2.ASGITransport(server), {"Authorization": f"Bearer {token}"}
        client = httpx2.AsyncClient(transport=transport, base_url="http://covey", headers=headers)
        with workers(project, 1) as (worker,):
            async with server.lifespan(), client:
                answer = await client.post("/api/v1/runs?wait=60", json={"agent": "pid"})

    assert (answer.json()["status"], answer.json()["result"]) == ("completed", worker.pid)


def test_the_compose_file_is_valid_and_its_services_find_each_other(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "secret")
    command = [program("docker-compose")[-1], "-f", ROOT / "deploy/compose.yaml", "config"]

    shown = subprocess.run([*command, "--format", "json"], capture_output=True, check=True).stdout

    services = json.loads(shown)["services"]
    for name in ("worker", "server"):
        assert (ROOT / services[name]["build"]["dockerfile"]).is_file()
        assert services[name]["depends_on"].keys() == {"postgres", "temporal"}
