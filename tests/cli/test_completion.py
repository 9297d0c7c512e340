import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.screen import Screen
from tests.support import covey_json, warm, write_files


@pytest.fixture
def offers(monkeypatch):
    """What covey tells bash for a line that ends at the cursor."""

    def ask(line):
        with monkeypatch.context() as patch:
            patch.setenv("_COVEY_COMPLETE", "bash_complete")
            patch.setenv("COMP_WORDS", line)
            patch.setenv("COMP_CWORD", str(len(shlex.split(f"{line}x")) - 1))
            done = warm.run([], "")
        assert done.stderr == ""
        return [each.removeprefix("plain,") for each in done.stdout.split()]

    return ask


@pytest.mark.slow
def test_agents_are_offered_without_running_the_projects_code(project, offers):
    files = {
        "agents/more.py": "open('ran', 'w')\n@covey.agent(name='renamed')\ndef f(): ...",
        "agents/broken.py": "def (",
        "agents/$(reboot).md": "Hi.",
        "workflows/w.yaml": "orchestration: {returns: {agents: [echo]}}",
    }
    write_files(project, files)

    assert offers(f"covey -C {project} run ") == [
        *("clerk", "echo", "gate", "lead", "patient", "renamed", "returns")
    ]
    assert offers(f"covey -C {project} -a le") == ["lead"]
    assert offers(f"covey -C {project} show ") == []
    assert not [*Path().rglob("ran"), *Path().rglob(".covey")]


@pytest.mark.slow
def test_runs_approvals_examples_and_paths_are_offered(project, offers):
    (asked,) = covey_json(project, "run", "gate", "--id", "r1", code=3)["approvals"]

    assert offers(f"covey -C {project} resume ") == ["r1"]
    assert offers(f"covey -C {project} approve ") == [asked["id"]]
    assert offers("covey init lo") == ["loan"]
    assert offers("covey batch loan ") == offers("covey run loan --input ") == ["file,"]
    assert offers("covey -C ") == ["dir,"]


@pytest.mark.parametrize("line", ["covey -C nowhere run ", "covey show ", "covey runn x"])
def test_a_mistake_offers_nothing_and_prints_nothing(tmp_path, offers, line):
    write_files(tmp_path, {"covey.yaml": "limits: ["})

    assert offers(line) == []


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_tab_in_bash(project, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("HISTFILE", "")
    screen = Screen([shutil.which("bash"), "--norc"], project)
    try:
        screen.type('eval "$(_COVEY_COMPLETE=bash_source covey)"; echo "loaded $?"\n')
        screen.expect("loaded 0")
        screen.type("covey grap\tcle\t--js\t")
        screen.expect("covey graph clerk --json")
    finally:
        screen.close()
