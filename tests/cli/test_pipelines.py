import json
import os
import signal
import subprocess
import sys

import pytest

from tests.emulator import Fail
from tests.support import covey_command, covey_json, write_files


def test_help_imports_next_to_nothing():
    command = [sys.executable, "-X", "importtime", "-m", "covey", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage: covey" in done.stdout
    assert not imported & {
        "asyncio",
        "pydantic",
        "rich",
        "sqlite3",
        "covey.types",
        "covey.execution",
    }


@pytest.mark.slow
def test_stdout_holds_only_the_result_of_prompt_pipe_input_and_files(project):
    write_files(
        project,
        {"in.yaml": "day: 2024-02-01\nwho: Zoë\npostcode: 01234".encode("utf-16"), "a.txt": "A"},
    )
    words = ["run", "echo", "Review:", "--input", "in.yaml", "--file", "a.txt", "--stdin"]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = covey_command(project, *words, stdin="a diff\n", env=env)
    input = {"day": "2024-02-01", "who": "Zoë", "postcode": "01234"}
    assert json.loads(done.stdout) == {
        "prompt": "Review:\n\na diff",
        "input": input,
        "files": ["a.txt"],
    }
    assert (done.returncode, done.stderr) == (0, "noise\nmore noise\n")


@pytest.mark.slow
def test_piped_text_alone_goes_to_the_general_agent(project, emulator):
    emulator.script("Four.")
    done = covey_command(project, stdin="Two and two?")
    assert (done.returncode, done.stdout, done.stderr) == (0, "Four.\n", "")
    assert emulator.requests[0].messages[0].text == "Two and two?"


@pytest.mark.slow
def test_neither_a_silent_stdin_nor_a_closed_stdout_stops_a_run(start):
    process = start("-a", "echo", "-p", "Hello.")
    process.stdout.close()
    assert process.wait() == 0
    note = "note: nothing has come on stdin, so it is not read. Use --stdin to wait for it.\n"
    assert process.stderr.read() == f"{note}noise\nmore noise\n"


@pytest.mark.slow
def test_an_endless_stdin_is_refused_at_the_limit(project):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        command = [sys.executable, "-m", "covey", "run", "echo"]
        done = subprocess.run(command, cwd=project, stdin=endless.stdout, capture_output=True)
    assert done.returncode == 2
    assert done.stderr.startswith(b"error: stdin: over the limit of 10 MB.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "kind", "message"),
    [
        ("run clrek", "config", 'Did you mean "clerk"?'),
        ("run echo --input bad.json", "config", "bad.json:2: not valid JSON"),
        ("run echo --file huge.bin", "config", "limit of 64 MB"),
        ("run broken Go", "config", 'agents/broken.md:2: unknown key "tool"'),
        ("show absent", "config", "List them with: covey runs"),
    ],
)
def test_a_mistake_exits_2_and_is_json_too(project, words, kind, message):
    write_files(project, {"bad.json": '{\n"a": yes}', "agents/broken.md": "---\ntool: a\n---\n"})
    with (project / "huge.bin").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    outcome = covey_json(project, *words.split(), code=2)
    assert (outcome["run"], outcome["status"], outcome["error"]["kind"]) == (None, None, kind)
    assert message in outcome["error"]["message"]


@pytest.mark.slow
def test_a_piped_chat_stops_at_the_first_turn_that_fails(project, emulator):
    emulator.script("One.", Fail(400, "No good."))
    done = covey_command(project, "chat", "clerk", stdin="a\n\nb\nc\n")
    assert (done.returncode, done.stdout, len(emulator.requests)) == (1, "One.\n", 2)
    assert "No good" in done.stderr


def until_ready(process):
    assert "ready\n" in iter(process.stderr.readline, "")


@pytest.mark.slow
def test_sigterm_leaves_a_run_that_its_id_resumes(project, start):
    process = start("run", "patient", "Wait.", "--id", "r1", "--json")
    until_ready(process)
    process.terminate()
    assert process.wait() == 143
    assert json.load(process.stdout)["status"] == "interrupted"
    assert process.stderr.read() == "Interrupted. Go on with: covey resume r1\n"
    (project / "go").touch()
    assert covey_json(project, "run", "patient", "--id", "r1")["result"] == "went"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_project_loads_starts_nothing(project, start, number):
    slow = "import time\nprint('ready', flush=True)\nwhile True: time.sleep(0.01)"
    write_files(project, {"tools/slow.py": slow})
    process = start("run", "echo", "Go.", "--json")
    until_ready(process)
    process.send_signal(number)
    assert process.wait() == 128 + number
    outcome = json.load(process.stdout)
    assert (outcome["run"], outcome["status"]) == (None, "interrupted")
    assert process.stderr.read().strip() == ""


@pytest.mark.slow
def test_a_live_run_refuses_a_second_owner_and_can_be_cancelled(project, start):
    process = start("run", "patient", "Wait.", "--id", "r1")
    until_ready(process)
    assert covey_json(project, "resume", "r1", code=2)["error"]["kind"] == "busy"
    assert covey_json(project, "cancel", "r1")["status"] == "cancelled"
    assert process.wait() == 5
    assert process.stdout.read() == ""
