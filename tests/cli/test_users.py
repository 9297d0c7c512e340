import re

import pytest

from tests.emulator import Say
from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.slow

WAITS = """
    import covey

    @covey.agent
    async def shop(task, ctx):
        return f"Refunded {await ctx.ask('Which order?', options=['7', '8'])}"

    @covey.agent
    async def nap(task, ctx):
        await ctx.sleep("2d")
"""


@pytest.fixture(autouse=True)
def agents(project):
    write_files(project, {"agents/waits.py": WAITS})


def test_answer_goes_on_with_the_run_once(project):
    asked = covey_command(project, "run", "shop", "--id", "r", "--yes")
    assert (asked.returncode, asked.stdout) == (3, "")
    assert re.fullmatch(r"Which order\?\n- 7\n- 8\n  covey .*answer r TEXT\n", asked.stderr)
    assert "\n  ? ask  Which order?, waiting" in covey_command(project, "show", "r").stdout

    assert covey_json(project, "answer", "r", "7")["result"] == "Refunded 7"
    assert "✓ ask  Which order? → 7" in covey_command(project, "show", "r").stdout
    again = covey_command(project, "answer", "r", "8")
    assert (again.returncode, "no open question" in again.stderr) == (2, True)


def test_show_marks_a_timer_as_the_live_tree_does(project):
    covey_json(project, "run", "nap", "--id", "r", code=3)
    lines = covey_command(project, "show", "r").stdout.splitlines()
    assert [each.split()[:2] for each in lines[1:3]] == [["◷", "nap"], ["◷", "sleep"]]


def test_steer_reaches_the_model_once(project, emulator):
    emulator.script(Say(calls=[("refund", {"cents": 5})]), "Paid.")
    (asked,) = covey_json(project, "run", "clerk", "Pay.", "--id", "r", code=3)["approvals"]
    for _ in range(2):
        assert covey_json(project, "steer", "r", "Be brief.", "--id", "m") == {"run": "r"}
    covey_json(project, "approve", asked["id"])

    assert sum(each.text.count("Be brief.") for each in emulator.requests[-1].messages) == 1
    late = covey_command(project, "steer", "r", "More.")
    assert (late.returncode, "has ended" in late.stderr) == (2, True)


def test_spend_outlasts_a_purge_and_forget_takes_the_name_from_it(project, emulator):
    assert "Nothing was spent" in covey_command(project, "spend").stderr
    emulator.script(*[Say("Hi.", usage=(9000, 1000))] * 2)
    for user in ("ann", "bo"):
        covey_json(project, "run", "clerk", "Hi.", "--user", user, "--id", user)
    covey_json(project, "run", "shop", "--user", "ann", "--id", "open", code=3)

    assert " forget ann" in covey_command(project, "purge", "--user", "ann").stderr
    _, row = covey_command(project, "spend", "--user", "ann").stdout.splitlines()
    assert row.split()[1:4] == ["ann", "clerk", "10,000"]
    assert covey_json(project, "spend", "--agent", "lead") == []

    assert covey_json(project, "forget", "ann") == {"user": "ann", "purged": ["open"]}
    assert [each["run"] for each in covey_json(project, "runs")] == ["bo"]
    spent = {each["user"]: each["cost_usd"] for each in covey_json(project, "spend")}
    assert spent == {"bo": 0.01, None: 0.01}


def test_lists_name_the_user_only_if_a_run_has_one(project):
    covey_json(project, "run", "gate", "--id", "nobodys", code=3)
    assert "USER" not in covey_command(project, "runs").stdout
    assert "user" not in covey_command(project, "approvals").stdout

    covey_json(project, "run", "gate", "--id", "anns", "--user", "ann\nlee", code=3)
    header, anns, nobodys = covey_command(project, "runs").stdout.splitlines()
    column = slice(header.index("USER"), header.index("LABELS"))
    assert (anns[column].strip(), nobodys[column].strip()) == ("ann lee", "")
    assert covey_command(project, "approvals").stdout.endswith(", user ann lee\n")
    assert [each["user"] for each in covey_json(project, "approvals")] == [None, "ann\nlee"]
