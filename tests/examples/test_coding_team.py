import json
import signal
import subprocess
import sys
import threading
from functools import partial

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.emulator import Say
from tests.examples.support import policy_with, results
from tests.snapshots.conftest import Tree
from tests.support import COVEY, covey_command, covey_json
from tests.teams.support import completed, delegate

PACKAGE = "durations/__init__.py"
FIXERS = ("parse-fixer", "spell-fixer")
PARSE_TEST = """\
    def test_junk_is_refused(self):
        for text in ("1h junk", ""):
            self.assertRaises(ValueError, parse, text)

"""
SPELL_TEST = """\
    def test_below_one_second(self):
        assert spell(0) == "0s"
        self.assertRaises(ValueError, spell, -1)

"""
PARSE_FIX = r"""    if not re.fullmatch(r"(\d+[dhms] *)+", text):
        raise ValueError(text)
"""
SPELL_FIX = """\
    if seconds < 0:
        raise ValueError(seconds)
    if seconds == 0:
        return "0s"
"""
FAILS, PASSES = ("Ran 7 tests", "FAILED (failures=2)"), ("Ran 7 tests", "OK")


def insert(path, text, before):
    return "edit", {"path": path, "old": before, "new": text + before}


def unittest(*modules):
    return "shell", {"command": " ".join(["python -m unittest", *modules])}


def todo(status):
    return "todowrite", {"todos": [{"content": "Fix two bugs", "status": status}]}


def summaries(seen):
    """How each test run ended, of those that the agent has been shown."""
    runs = (json.loads(said.text) for said in seen.messages if '"stderr"' in said.text)
    lines = (run["stderr"].splitlines() for run in runs)
    return [(each[-3].partition(" in ")[0], each[-1]) for each in lines]


class Team:
    """Answers for the emulator. `requests` has each agent's, in order."""

    def __init__(self, project):
        task = (project / "task.md").read_text()
        self.instructions = {
            file.stem: file.read_text().split("---\n")[2].strip()
            for file in project.glob("agents/*.md")
        }
        self.requests = {name: [] for name in self.instructions}
        new_tests = [
            insert("tests/test_parse.py", PARSE_TEST, "    def test_one_unit"),
            insert("tests/test_spell.py", SPELL_TEST, "    def test_the_largest"),
        ]
        self.scripts = {
            "driver": [
                Say(calls=[todo("in_progress"), *delegate(("test-writer", task)).calls]),
                Say(calls=[unittest()]),
                delegate(*((name, task) for name in FIXERS)),
                Say(calls=[unittest(), todo("completed")]),
                "Both bugs are fixed.",
            ],
            "test-writer": [Say(calls=new_tests), "Written."],
            "parse-fixer": [
                Say(calls=[insert(PACKAGE, PARSE_FIX, "    return sum(")]),
                Say(calls=[unittest("tests.test_parse"), unittest("tests.test_spell")]),
                "Fixed.",
            ],
            "spell-fixer": [
                Say(calls=[insert(PACKAGE, SPELL_FIX, "    parts = []")]),
                Say(calls=[unittest("tests.test_spell"), unittest("tests.test_parse")]),
                "Fixed.",
            ],
        }

    def once_both_have_edited(self, action):
        """Holds each fixer's second request until the other's has come, and then acts."""
        barrier, held = threading.Barrier(2, action, timeout=60), set()

        def respond(seen):
            (name,) = (name for name, text in self.instructions.items() if text in seen.system)
            turn = sum(said.role == "assistant" for said in seen.messages)
            self.requests[name].append(seen)
            if name in FIXERS and turn == 1 and name not in held:
                held.add(name)
                barrier.wait()
            answer = self.scripts[name][turn]
            return answer(seen) if callable(answer) else answer

        return respond

    def assert_fixed_apart_and_merged(self):
        assert summaries(self.requests["driver"][-1]) == [FAILS, PASSES]
        for name in FIXERS:  # Each has its own fix, and not the other's.
            own, other = summaries(self.requests[name][-1])
            assert (own[1], other[1]) == ("OK", "FAILED (failures=1)")


@pytest.mark.slow
async def test_the_real_tests_fail_and_then_pass(example, emulator, any_backend):
    project = example("coding-team")
    team, tree = Team(project), Tree(project)
    before, emulator.respond = tree.state(), team.once_both_have_edited(None)

    async with covey.Runtime.load(project, policy=policy_with(project, any_backend)) as runtime:
        outcome = await runtime.run("driver", "Fix them.")
        assert completed(outcome) == "Both bugs are fixed."
        team.assert_fixed_apart_and_merged()
        completed(await runtime.undo(outcome.run))

    assert tree.state() == before


@pytest.mark.slow
@pytest.mark.sandbox
def test_a_run_that_is_killed_between_the_fixes_and_the_merges_is_undone_to_the_byte(
    tmp_path, emulator
):
    project = tmp_path / "project"
    assert "task.md" in covey_json(project, "init", "coding-team")
    team, tree = Team(project), Tree(project)
    tree.commit()
    tree.write("notes.txt", "Not committed.\r\n")
    before, buggy = tree.state(), tree.read(PACKAGE)
    refs, index = tree.git("for-each-ref"), tree.git("ls-files", "--stage")

    emulator.respond = team.once_both_have_edited(lambda: (process.kill(), process.wait()))
    words = ("-C", project, "run", "driver", tree.read("task.md"), "--id", "fix")
    process = subprocess.Popen([*COVEY, *words], stdin=subprocess.DEVNULL)
    assert process.wait() == -signal.SIGKILL
    copies = [each.read_text() for each in project.glob(f".covey/worktrees/*/{PACKAGE}")]
    fixes = sorted((PARSE_FIX in each, SPELL_FIX in each) for each in copies)
    assert (fixes, tree.read(PACKAGE)) == ([(False, True), (True, False)], buggy)

    assert covey_json(project, "resume", "fix")["result"] == "Both bugs are fixed."
    team.assert_fixed_apart_and_merged()
    # Only the two requests that the kill cut off were sent again.
    assert len(emulator.requests) == sum(map(len, team.scripts.values())) + 2
    subprocess.run([sys.executable, "-B", "-m", "unittest"], cwd=project, check=True)
    fixed = tree.state()
    (tmp_path / "patch").write_text(patch := covey_command(project, "diff", "fix").stdout)
    tree.git("apply", "--reverse", "--check", tmp_path / "patch")
    assert patch.count("diff --git") == 3

    covey_json(project, "undo", "fix")
    assert tree.state() == before
    assert (tree.git("for-each-ref"), tree.git("ls-files", "--stage")) == (refs, index)
    assert len(tree.git("worktree", "list").splitlines()) == 1

    covey_json(project, "undo", "fix:undo")
    assert tree.state() == fixed


@pytest.mark.slow
async def test_after_a_conflict_the_driver_has_the_later_fixer_start_again(example, emulator):
    project = example("coding-team")
    team = Team(project)

    def again(seen):
        (error,) = (said.text for said in seen.messages if said.is_error)
        assert f"in conflict: {PACKAGE}" in error
        return delegate(*((name, error) for name in FIXERS if f"+# {name}" in error))

    def sign(name, seen):
        line = (
            f"# {name}, second try\n" if "in conflict" in seen.messages[0].text else f"# {name}\n"
        )
        return Say(calls=[insert(PACKAGE, line, "UNITS = ")])

    team.scripts = {name: [partial(sign, name), "Done."] for name in FIXERS}
    team.scripts["driver"] = [delegate(*((name, "Sign it.") for name in FIXERS)), again, "Done."]
    emulator.respond = team.once_both_have_edited(None)

    async with covey.Runtime.load(project) as runtime:
        completed(await runtime.run("driver", "Sign it."))

    assert [(project / PACKAGE).read_text().count(f"# {name}") for name in FIXERS] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "path"),
    [*((name, "tests/test_parse.py") for name in FIXERS), ("test-writer", PACKAGE)],
)
async def test_tests_and_code_are_changed_by_different_agents(example, agent, path):
    project = example("coding-team")
    before = (project / path).read_text()
    script = [call("edit", path=path, old=before, new=""), "I could not."]
    model = ScriptedModel(script, output_usd=1)

    async with covey.Runtime.load(project, model=model) as runtime:
        await runtime.run(agent, "Make the tests pass.")

    assert [each.is_error for each in results(model, agent)] == [True]
    assert (project / path).read_text() == before
