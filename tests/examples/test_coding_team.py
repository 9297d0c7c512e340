import json

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.examples.support import policy_with, results

pytestmark = pytest.mark.usefixtures("no_real_models")

TESTS = """\
import unittest

import durations


class ChangeTest(unittest.TestCase):
    def test_junk_is_refused(self):
        for text in ("1h junk", ""):
            self.assertRaises(ValueError, durations.parse, text)

    def test_spelling(self):
        self.assertEqual([durations.spell(5400), durations.spell(0)], ["1h 30m", "0s"])
        self.assertRaises(ValueError, durations.spell, -1)
"""
STRICT = r"""    if not re.fullmatch(r"(\d+[dhms] *)+", text):
        raise ValueError(text)
    return sum("""
SPELL = """\
def spell(seconds):
    if seconds < 0:
        raise ValueError(seconds)
    parts = []
    for unit, size in UNITS.items():
        count, seconds = divmod(seconds, size)
        parts += [f"{count}{unit}"] * bool(count)
    return " ".join(parts) or "0s"


def parse("""
PACKAGE = "durations/__init__.py"
RUN_TESTS = call("shell", command="python -m unittest")


def team(task):
    def todo(status):
        return call("todowrite", todos=[{"content": "Change durations", "status": status}])

    return {
        "driver": [
            [todo("in_progress"), RUN_TESTS],
            call("delegate", agent="test-writer", prompt=task),
            RUN_TESTS,
            call("delegate", agent="implementer", prompt=task),
            [RUN_TESTS, todo("completed")],
            "All five tests pass.",
        ],
        "test-writer": [call("write", path="tests/test_change.py", content=TESTS), "Written."],
        "implementer": [
            [
                call("edit", path=PACKAGE, old="    return sum(", new=STRICT),
                call("edit", path=PACKAGE, old="def parse(", new=SPELL),
            ],
            "Changed.",
        ],
    }


@pytest.mark.slow
async def test_the_real_tests_fail_and_then_pass(example, any_backend):
    project = example("coding-team")
    task = (project / "task.md").read_text()
    model, policy = ScriptedModel(team(task), output_usd=1), policy_with(project, any_backend)

    async with covey.Runtime.load(project, model=model, policy=policy) as runtime:
        outcome = await runtime.run("driver", task)

    assert outcome.status == "completed"
    _, before, _, red, _, green, todo = (each.text for each in results(model, "driver"))
    runs = [json.loads(run)["stderr"].splitlines() for run in (before, red, green)]
    assert [(lines[-3].partition(" in ")[0], lines[-1]) for lines in runs] == [
        ("Ran 3 tests", "OK"),
        ("Ran 5 tests", "FAILED (failures=1, errors=1)"),
        ("Ran 5 tests", "OK"),
    ]
    assert todo == "Saved. 1 of 1 done."
    model.assert_done()


@pytest.mark.parametrize(
    ("agent", "path"), [("implementer", "tests/test_parse.py"), ("test-writer", PACKAGE)]
)
async def test_neither_can_change_the_others_files(example, agent, path):
    project = example("coding-team")
    before = (project / path).read_text()
    model = ScriptedModel([call("write", path=path, content=""), "I could not."], output_usd=1)

    async with covey.Runtime.load(project, model=model) as runtime:
        await runtime.run(agent, "Make the tests pass.")

    assert [each.is_error for each in results(model, agent)] == [True]
    assert (project / path).read_text() == before
