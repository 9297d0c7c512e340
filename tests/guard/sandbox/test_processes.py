"""What a command returns, what caps it, and that none of it is left afterwards."""

import asyncio
import fcntl
import os
import signal
import subprocess

import pytest

import covey
from covey.guard.sandbox.settings import GAPS
from covey.testing import ScriptedModel
from tests.support import COVEY, until, write_files

# Holds a lock on a file for as long as it lives, in a session of its own, deaf to SIGTERM.
LINGERER = """
import fcntl, os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    held = open("held", "w")
    fcntl.flock(held, fcntl.LOCK_EX)
    open("started", "w").close()
    time.sleep(600)
while not os.path.exists("started"):
    time.sleep(0.01)
"""


def is_alive(project):
    assert (project / "started").exists()
    with (project / "held").open() as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.slow
async def test_a_command_returns_its_streams_and_its_code(shell, any_backend):
    result = await shell(r"cat; echo é; printf '\xff' >&2; yes | head -1; exit 3", any_backend)

    assert result.pop("duration") > 0
    assert "not UTF-8" in result.pop("notes")[0]
    assert result == {
        "success": False,
        "exit_code": 3,
        "timed_out": False,
        "stdout": "é\ny\n",
        "stderr": "\ufffd",
    }


async def test_a_signal_shows_as_the_shell_would_show_it(shell, any_backend):
    assert (await shell("kill -TERM $$", any_backend))["exit_code"] == 143


async def test_code_runs_in_the_workspace_and_can_import_from_it(shell, any_backend, project):
    write_files(project, {"helper.py": "WORD = 'hello'"})
    code = "import helper\nopen('out.txt', 'w').write(helper.WORD)\nprint('done')\n1 / 0"

    result = await shell(code, any_backend, tool="code_exec", yes=False)

    assert (result["stdout"], result["exit_code"]) == ("done\n", 1)
    assert "1 / 0" in result["stderr"]
    assert (project / "out.txt").read_text() == "hello"


async def test_code_has_ten_seconds_unless_it_asks_for_more(runtime):
    model = ScriptedModel(["Done."])

    await runtime(model=model).run(covey.ModelAgent("coder", tools=["code_exec"]))

    assert model.requests[0].tools[0].parameters["properties"]["timeout"]["default"] == 10


@pytest.mark.slow
async def test_a_grandchild_that_holds_stdout_dies_at_the_timeout(shell, any_backend, project):
    write_files(project, {"linger": LINGERER})

    result = await shell("python linger; echo before; sleep 600", any_backend, timeout=3)

    assert (result["timed_out"], result["success"], result["stdout"]) == (True, False, "before\n")
    assert not is_alive(project)


async def test_a_process_left_in_the_background_dies_with_its_command(shell, any_backend, project):
    result = await shell(LINGERER, any_backend, tool="code_exec", timeout=100)

    assert result["success"]
    assert not is_alive(project)


async def test_the_call_timeout_ends_a_command_without_leaving_it_in_doubt(shell, any_backend):
    result = await shell("sleep 600", any_backend, timeout=500, limits={"call_timeout": 0.3})

    assert result["notes"] == ["Killed after 0.3 s."]


async def test_cancelling_the_run_ends_every_process(runtime, any_backend, project):
    made = runtime(folder=project, policy={"sandbox": any_backend})
    arguments = {"code": f"{LINGERER}time.sleep(600)", "timeout": 200}
    running = asyncio.ensure_future(made.call_tool("code_exec", arguments, id="r"))
    await until((project / "started").exists)
    assert is_alive(project)

    await made.cancel("r")

    assert (await running).error.message == "the run was cancelled"
    assert not is_alive(project)
    assert {*os.listdir(project)} - {".covey"} == {"held", "started"}


@pytest.mark.slow
async def test_killing_covey_ends_the_command_and_tidies_up_after_it(any_backend, project):
    code = f"open('json.py', 'w').close()\n{LINGERER}time.sleep(600)"
    agent = f"""
import covey

@covey.agent
async def runner(task, ctx):
    await ctx.call_tool("code_exec", {{"code": {code!r}, "timeout": 200}})
"""
    write_files(
        project, {"agents/a.py": agent, "covey.yaml": f"policy: {{sandbox: {any_backend}}}"}
    )
    with subprocess.Popen(
        [*COVEY, "-C", project, "run", "runner"], stdin=subprocess.DEVNULL
    ) as process:
        await until((project / "started").exists)
        process.send_signal(signal.SIGKILL)

    left = [".covey", "agents", "covey.yaml", "held", "json.py.quarantined", "started"]
    await until(lambda: not is_alive(project) and sorted(os.listdir(project)) == left)


async def test_long_output_keeps_its_start_and_its_end(shell, any_backend):
    result = await shell("seq 1000000", any_backend | {"output_bytes": 30})

    cut = "\n[cut: 6,888,866 bytes (policy.sandbox.output_bytes)]\n"
    assert result["stdout"] == f"1\n2\n3\n4\n5\n6\n7\n8{cut}999999\n1000000\n"


async def test_one_process_cannot_take_more_memory_than_the_cap(shell, any_backend):
    code = "a = bytearray(20 << 20); print('fits'); b = bytearray(200 << 20)"

    result = await shell(code, any_backend | {"memory_mb": 100}, tool="code_exec")

    assert (result["stdout"], result["stderr"].split()[-1]) == ("fits\n", "MemoryError")


async def test_nor_can_several_together(shell, any_backend):
    one = "python -c 'import time; a = b\"x\" * (60 << 20); time.sleep(600)'"

    result = await shell(f"{one} & {one} & wait", any_backend | {"memory_mb": 100})

    assert result["notes"] == ["Killed for using over 100 MB (policy.sandbox.memory_mb)."]


async def test_processes_are_capped(shell, any_backend):
    command = "for n in $(seq 12); do sleep 600 & done; wait"

    result = await shell(command, any_backend | {"processes": 5})

    assert result["notes"] == ["Killed at over 5 processes (policy.sandbox.processes)."]


async def test_only_listed_variables_get_in(shell, any_backend, monkeypatch):
    for name in ("DATABASE_URL", "CI", "LC_TIME"):
        monkeypatch.setenv(name, "C")

    result = await shell("echo $DATABASE_URL/$CI/$LC_TIME", any_backend | {"env": ["CI"]})

    assert result["stdout"] == "/C/C\n"


async def test_the_scratch_folder_lasts_for_one_call(shell, any_backend):
    result = await shell('echo a > "$TMPDIR/a" && echo "$TMPDIR"', any_backend)

    assert result["success"]
    assert not os.path.exists(result["stdout"].strip())  # noqa: PTH110


@pytest.mark.parametrize("command", ["", "r\0m x", "a" * 30_001])
async def test_a_command_that_cannot_be_run_is_refused_before_anyone_is_asked(runtime, command):
    outcome = await runtime().call_tool("shell", {"command": command})

    assert (outcome.status, outcome.error.kind) == ("failed", "arguments")


@pytest.mark.slow
async def test_without_a_sandbox_only_a_person_or_the_policy_can_accept_that(runtime, project):
    def made(**sandbox):
        policy = {"allow": ["code_exec"], "sandbox": {"backend": "none", **sandbox}}
        return runtime(folder=project, yes=True, policy=policy)

    code = {"code": "open('ran', 'a').write('x')"}
    waiting = await made(accept=["network"]).call_tool("code_exec", code)

    (asked,) = waiting.approvals
    assert (asked.needs_person, asked.risk) == (True, "high")
    said = [gap for gap, sentence in GAPS.items() if sentence in asked.question]
    assert said == ["outside", "protected", "processes"]
    assert not (project / "ran").exists()
    assert (await made(accept=["network"]).approve(asked.id)).result["success"]
    assert (await made(accept=[*GAPS]).call_tool("code_exec", code)).result["success"]
    assert (project / "ran").read_text() == "xx"


async def test_an_answer_does_not_cover_a_protection_that_was_lost_since(runtime, project):
    def made(**sandbox):
        return runtime(folder=project, yes=True, policy={"sandbox": {"backend": "none", **sandbox}})

    waiting = await made(accept=["network"]).call_tool("shell", {"command": "touch ran"})

    again = await made().approve(waiting.approvals[0].id)

    assert GAPS["network"] in again.approvals[0].question
    assert not (project / "ran").exists()
