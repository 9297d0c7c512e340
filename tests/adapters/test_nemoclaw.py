"""No gateway can run here, so both programs are stand-ins that take what the real ones do."""

import os
import sys
from pathlib import Path

import pytest

from covey.adapters import NemoClawAgent
from covey.testing.conformance import Basics, Streams
from tests.adapters.endpoint import RELAY, Served
from tests.adapters.support import snippet

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="OpenShell needs a POSIX system")

OPENSHELL = """\
import argparse, os, sys
parser = argparse.ArgumentParser(allow_abbrev=False)
verbs = parser.add_subparsers().add_parser("sandbox").add_subparsers(dest="verb")
get, run = verbs.add_parser("get"), verbs.add_parser("exec")
for verb in (get, run):
    verb.add_argument("--gateway", choices=["lab"])
get.add_argument("name")
run.add_argument("--name")
run.add_argument("--timeout", type=int)
run.add_argument("--no-tty", action="store_true")
run.add_argument("command", nargs="+")
given = parser.parse_args()
if given.name != "my-assistant":
    sys.exit("Error: sandbox not found")
if given.verb == "exec":
    assert not any("\\n" in word for word in given.command)
    # A login shell would read this machine's profile.
    os.execvp(given.command[0], [{"-lc": "-c"}.get(word, word) for word in given.command])
"""
OPENCLAW = """\
[ "$1 $2 $4 $#" = "agent --agent --session-id 6" ] || exit 2
echo "$3 $5" >> sessions
printf %s "${6#--message=}" | $BEHIND
"""


@pytest.fixture(autouse=True)
def _programs(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    scripts = {"openshell.py": OPENSHELL, "relay.py": RELAY, "openclaw": OPENCLAW}
    for name in ("openshell", "relay"):
        scripts[name] = f'exec "{sys.executable}" -S "{folder / name}.py" "$@"'
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("BEHIND", "cat")


class TestNemoClaw(Served, Basics, Streams):
    def settings(self):
        return {"env": {**os.environ, "BEHIND": f"relay {self.url}"}}

    def make(self, brain):
        return NemoClawAgent(sandbox="my-assistant")


async def test_the_task_arrives_as_it_is_in_a_session_of_its_own(runtime):
    made, prompt = runtime(), "-x $(echo a) `echo b` \"c\"\n'd' *"
    made.add("claw", NemoClawAgent(sandbox="my-assistant", agent="coder", gateway="lab"))

    results = [(await made.run("claw", prompt)).result for _ in range(2)]

    first, second = (line.split() for line in Path("sessions").read_text().splitlines())
    assert results == [prompt, prompt]
    assert (first[0], first[1] == second[1]) == ("coder", False)


async def test_another_program_and_a_missing_sandbox(runtime):
    made = runtime()
    made.add("loud", NemoClawAgent(sandbox="my-assistant", args=["tr", "a-z", "A-Z"]))
    made.add("lost", NemoClawAgent(sandbox="other"))

    problems = await made.health()

    assert (await made.run("loud", "hello")).result == "HELLO"
    assert problems["loud"] is None
    assert problems["lost"].endswith("sandbox not found")


def test_the_manuals_snippet(capsys):
    exec(snippet("NemoClaw"), {})

    assert capsys.readouterr().out == "What is in the workspace?\n"
