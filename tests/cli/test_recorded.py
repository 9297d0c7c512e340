"""`feedback`, `cases` and `replay`, called in this process."""

import json

import pytest

from tests.support import write_files

pytestmark = pytest.mark.slow

CODE = '''
    from pathlib import Path

    import covey

    @covey.tool(approval=lambda cents: cents > 100)
    def refund(cents: int) -> str:
        """Pay back."""
        with open("refunds.txt", "a") as file:
            print(cents, file=file)
        return f"refunded {cents}"

    @covey.agent
    async def clerk(task, ctx):
        cents = min(int(task.prompt), int(Path("cap").read_text()))
        return await ctx.call_tool(refund, {"cents": cents})
'''
GREETER = """
    import covey

    greeter = covey.agent(lambda task: f"Hello, {task.prompt}", name="greeter")
"""


@pytest.fixture(autouse=True)
def _runs(tmp_path, cli):
    """Oldest first: `small` and `large` of the clerk, and `hello` of the greeter."""
    write_files(tmp_path, {"agents/shop.py": CODE, "agents/greeter.py": GREETER, "cap": "999"})
    cli("run", "clerk", 10, "--id", "small", "--user", "ann", "--label", "shop=north")
    cli("run", "clerk", 90, "--id", "large", "--user", "bob")
    cli("run", "greeter", "Ann", "--id", "hello", "--user", "ann")


def ids(printed):
    return [each["run"] for each in json.loads(printed.out)]


def cases_in(printed):
    return [*map(json.loads, printed.out.splitlines())]


def test_feedback_is_recorded_and_shown(cli):
    flags = ["--bad", "--note", "Too much", "--expected", '{"cents": 50}']

    printed = cli("feedback", "large", *flags, "--json")

    given = json.loads(printed.out)
    assert given.pop("run") == "large"
    assert (given["verdict"], given["note"], given["expected"]) == (
        "bad",
        "Too much",
        {"cents": 50},
    )
    assert "covey cases --from-runs large" in printed.err
    assert json.loads(cli("show", "large", "--json").out)["feedback"] == [given]
    assert f"Feedback: bad, from {given['by']}: Too much" in cli("show", "large").out


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("small", "give either --good or --bad"),
        ("small --good --bad", "give either --good or --bad"),
        ("small --bad --expected {oops", "--expected"),
        ("nope --good", 'unknown run "nope"'),
    ],
)
def test_bad_feedback_is_refused(cli, words, problem):
    assert problem in cli("feedback", *words.split(), code=2).err
    assert ids(cli("runs", "--feedback", "any", "--json")) == []


def test_runs_are_listed_by_their_latest_feedback(cli):
    cli("feedback", "small", "--bad")
    cli("feedback", "small", "--good")
    cli("feedback", "large", "--bad")

    def listed(*words):
        return ids(cli("runs", "--json", "--feedback", *words))

    assert (listed("good"), listed("bad")) == (["small"], ["large"])
    assert listed("any") == ["large", "small"]
    assert listed("any", "--user", "ann") == ["small"]
    assert listed("any", "--limit", 1) == ["large"]


def test_an_approvers_correction_is_feedback_and_becomes_a_check(cli):
    waiting = json.loads(cli("run", "clerk", 400, "--id", "huge", "--json", code=3).out)
    cli("approve", waiting["approvals"][0]["id"], "--arguments", '{"cents": 40}')

    (case,) = cases_in(cli("cases", "--from-runs", "--feedback", "bad"))

    assert case["id"] == "huge"
    assert case["expected_calls"] == [{"tool": "refund", "arguments": {"cents": 40}}]


def test_a_case_has_the_task_the_tool_results_and_the_feedback(cli):
    cli("feedback", "small", "--bad", "--note", "Rude", "--expected", '"Sorry."')

    printed = cli("cases", "--from-runs", "small", "hello")

    assert cases_in(printed)[0] == {
        "id": "small",
        "run": "small",
        "prompt": "10",
        "user": "ann",
        "labels": {"shop": "north"},
        "tools": [{"tool": "refund", "arguments": {"cents": 10}, "result": "refunded 10"}],
        "note": "Rude",
        "expected": "Sorry.",
        "status": "completed",
    }
    assert "2 cases.\n1 check only the status." in printed.err


@pytest.mark.parametrize(
    ("filters", "chosen"),
    [
        ("", ["small", "large", "hello"]),
        ("--agent clerk", ["small", "large"]),
        ("--agent clerk --user ann", ["small"]),
        ("--label shop=north", ["small"]),
        ("--status failed", []),
        ("--older-than 1d", []),
        ("--newer-than 1d --limit 2", ["large", "hello"]),
        ("--limit 0", ["small", "large", "hello"]),
    ],
)
def test_cases_take_the_filters_of_runs_and_come_oldest_first(cli, filters, chosen):
    printed = cli("cases", "--from-runs", *filters.split())

    assert [each["id"] for each in cases_in(printed)] == chosen
    assert ("These are the newest 2." in printed.err) == ("--limit 2" in filters)


def test_cases_repeat_no_refund_and_their_trials_are_no_cases(cli, tmp_path):
    cli("feedback", "large", "--good")
    cases = cli("cases", "--from-runs", "--agent", "clerk").out
    write_files(tmp_path, {"cases.jsonl": cases})

    cli("eval", "clerk", "--cases", "cases.jsonl", "--id", "e", "--yes", "--fail-under", 1)

    assert (tmp_path / "refunds.txt").read_text() == "10\n90\n"
    assert cli("cases", "--from-runs", "--agent", "clerk").out == cases
    left_out = cli("cases", "--from-runs", "e")
    assert (left_out.out, "Run e is left out" in left_out.err) == ("", True)


def test_an_unknown_run_gives_no_cases_at_all(cli):
    printed = cli("cases", "--from-runs", "small", "nope", code=2)

    assert (printed.out, 'unknown run "nope"' in printed.err) == ("", True)


def test_feedback_and_cases_run_none_of_the_projects_code(cli, tmp_path):
    write_files(tmp_path, {"agents/broken.py": "raise SystemError"})

    cli("feedback", "hello", "--good")

    assert cases_in(cli("cases", "--from-runs", "hello"))[0]["expected"] == "Hello, Ann"


def test_several_runs_and_files_replay(cli, tmp_path):
    cli("export", "large", "large.jsonl")

    printed = cli("replay", "small", "large.jsonl", "hello")

    assert printed.out == "3 of 3 runs replay unchanged.\n"
    assert (tmp_path / "refunds.txt").read_text() == "10\n90\n"


def test_a_replay_of_filtered_runs_names_those_that_changed(cli, tmp_path):
    write_files(tmp_path, {"cap": "50"})

    text = cli("replay", "--agent", "clerk", code=1).out
    small, large = json.loads(cli("replay", "--agent", "clerk", "--json", code=1).out)

    assert text.startswith("Run large:\n")
    assert '+  "cents": 50' in text
    assert text.endswith("1 of 2 runs replay unchanged.\n")
    assert (small["run"], small["status"], small["differences"]) == ("small", "completed", [])
    assert (large["run"], large["status"], large["error"]["kind"]) == ("large", "failed", "changed")
    assert cli("replay", "--user", "ann").out == "2 of 2 runs replay unchanged.\n"


def test_json_is_a_list_unless_one_run_is_named(cli):
    assert json.loads(cli("replay", "hello", "--json").out)["run"] == "hello"
    assert ids(cli("replay", "--agent", "greeter", "--json")) == ["hello"]


def test_among_several_a_run_whose_agent_is_gone_counts_as_changed(cli, tmp_path):
    (tmp_path / "agents/greeter.py").unlink()

    text = cli("replay", "hello", "small", code=1).out

    assert text.startswith('Run hello:\nunknown agent "greeter"')
    assert text.endswith("1 of 2 runs replay unchanged.\n")
    assert 'unknown agent "greeter"' in cli("replay", "hello", code=2).err


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("", "give either runs and files, or filters"),
        ("small --agent clerk", "give either runs and files, or filters"),
        ("--agent nobody", "no run matches these filters"),
        ("small nope", 'unknown run "nope"'),
    ],
)
def test_a_replay_of_nothing_does_not_pass(cli, words, problem):
    assert problem in cli("replay", *words.split(), code=2).err
