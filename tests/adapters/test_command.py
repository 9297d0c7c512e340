import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

import covey
from covey.adapters import CommandAgent, NemoClawAgent
from covey.testing.conformance import Basics, Effects, Streams, Structured
from tests.adapters.endpoint import RELAY, Served
from tests.adapters.support import snippet
from tests.support import COVEY

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups and sh")


class TestACommand(Served, Basics, Streams, Structured, Effects):
    def make(self, brain):
        return {"command": ["python", "-S", "-c", RELAY, self.url]}

    def make_structured(self, brain):
        return CommandAgent(args=["python", "-c", RELAY, self.url], send="json", receive="json")

    def make_with_tool(self, brain, effect):
        reply = brain.reply
        brain.reply = lambda heard: (effect(), reply(heard))[1]
        return self.make(brain)


@pytest.fixture
def program(runtime, tmp_path):
    def make(code, *args, **keys):
        made = runtime(folder=tmp_path, env={**os.environ, "MY_TOKEN": "tok-0123456789"})
        words = ["python", "-S", "-c", f"import json, os, sys, time\n{code}", *args]
        made.add("it", CommandAgent(args=words, **keys))
        return made

    return make


@pytest.mark.parametrize(
    ("prompt", "word"), [("--delete all", " --delete all"), ("a; $(b) ${MY_TOKEN}\n'c",) * 2]
)
async def test_an_argument_is_one_word_and_no_option(program, prompt, word):
    code = "print(json.dumps([*sys.argv[1:], sys.stdin.read()]))"

    outcome = await program(code, "*", send="argument", receive="json").run("it", prompt)

    assert outcome.result == ["*", word, ""]


async def test_output_that_is_not_utf8_is_no_result(program):
    outcome = await program(r"os.write(1, b'ok\ncaf\xe9')").run("it", "Go.")

    assert outcome.error.kind == "result"
    assert "line 2 of its output is not valid UTF-8" in outcome.error.message


async def test_json_holds_the_task(program):
    made = program("print(input())", send="json", receive="json")

    outcome = await made.run("it", "Go.", input=[1])

    empty = {"context": {}, "history": [], "files": []}
    assert outcome.result == {"prompt": "Go.", "input": [1], **empty}


async def test_text_holds_the_conversation(program):
    made = program("print(repr(sys.stdin.read()[:20]))")
    await made.run("it", "First.", session="s")

    outcome = await made.run("it", "Second.", session="s")

    assert outcome.result == repr("<user>\nFirst.\n</user")


async def test_it_has_its_folder_and_variables_but_not_the_journals_key(runtime, tmp_path):
    (tmp_path / "sub").mkdir()
    made = runtime(folder=tmp_path, env={**os.environ, "A": "a", "COVEY_JOURNAL_KEY": "k" * 32})
    code = "import os; print(os.getcwd()[-3:], *map(os.getenv, ['B', 'COVEY_JOURNAL_KEY']))"
    made.add("it", CommandAgent(args=["python", "-c", code], env={"B": "${A}${C:-c}"}, cwd="sub"))

    assert (await made.run("it")).result == "sub ac None"


async def test_a_failure_shows_the_end_of_stderr_without_secrets(program):
    code = "print('half'); print('x' * 200_000, sys.argv[1], file=sys.stderr); sys.exit(3)"

    outcome = await program(code, "${MY_TOKEN}").run("it", "y" * 1_000_000)

    assert outcome.error.message.startswith('"it" exited with status 3.\nThe end of its stderr:')
    assert outcome.error.message.endswith("xxx [redacted]")
    assert len(outcome.error.message) < 2100


async def test_output_is_capped_and_checked(program):
    flood = await program("while True: print('x' * 999)", max_bytes=5000).run("it")
    prose = await program("print('Done!')", receive="json").run("it")

    assert "over 5,000 bytes" in flood.approvals[0].question
    assert (flood.approvals[0].kind, prose.error.kind) == ("unknown_outcome", "result")


def is_running(pid):
    """A zombie is not: in a container, nobody may ever collect it."""
    if sys.platform == "linux":
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.slow
@posix
@pytest.mark.parametrize("ending", ["cancelled", "waiting", "completed"])
async def test_no_process_outlives_the_call(runtime, ending):
    script = "trap '' TERM; sleep 60 & echo $$ $!" + "; wait" * (ending != "completed")
    made, printed = runtime(), asyncio.Queue()
    made.add(
        "it", CommandAgent(args=["sh", "-c", script], timeout=2 if ending == "waiting" else 60)
    )
    made.subscribe(lambda e: isinstance(e, covey.events.TextDelta) and printed.put_nowait(e.text))
    running = await made.start("it")
    pids = (await printed.get()).split()

    if ending == "cancelled":
        assert all(map(is_running, pids))
        await made.cancel(running.id)

    assert (await running).status == ending
    assert [is_running(pid) for pid in pids] == [False, False]


async def test_a_missing_program_is_named(runtime):
    made = runtime(env={"PATH": "."})
    made.add("it", {"command": ["wc -w"]})
    made.add("claw", NemoClawAgent(sandbox="box"))

    problems = await made.health()

    assert problems["it"] == (await made.run("it")).error.message
    assert 'no program "wc -w"' in problems["it"]
    assert "Install NVIDIA's NemoClaw" in problems["claw"]


def test_the_manuals_snippet():
    exec(snippet("Command"), names := {})

    assert isinstance(names["count"], CommandAgent)


@pytest.mark.slow
@posix
def test_a_program_does_not_outlive_a_crash(tmp_path):
    os.mkfifo(tmp_path / "alive")
    # It kills covey once its input has come and it is watched, and then works on for ever.
    script = "exec 3>alive; cat; sleep 1; kill -9 $PPID; sleep 1000"
    (tmp_path / "covey.yaml").write_text(f"agents: {{it: {{command: [sh, -c, '{script}']}}}}")

    with subprocess.Popen([*COVEY, "run", "it", "Go."], cwd=tmp_path) as process:
        assert (tmp_path / "alive").read_bytes() == b""  # Returns when nobody holds it open.

    assert process.returncode == -9
