import pytest

from tests.cli.test_terminal import CTRL_D, ESCAPE, IDLE, PROMPT
from tests.emulator import Say
from tests.support import covey_json, write_files

pytestmark = pytest.mark.slow

ASKING = PROMPT + r".*:\Z"


def write(path, content="x\n"):
    return "write", {"path": path, "content": content}


@pytest.fixture(autouse=True)
def agents(project):
    coder = "---\ntools: write, edit, refund\npolicy: {deny: ['write(src/locked)']}\n---\nCode."
    write_files(project, {"agents/coder.md": coder, "src/a.txt": "one\ntwo\n"})


def test_an_edit_is_a_coloured_diff_and_its_folder_is_allowed_for_the_session(
    project, emulator, terminal
):
    edit = "edit", {"path": "src/a.txt", "old": "two", "new": "2\x1b]0;title\x07"}
    emulator.script(
        Say(calls=[edit]),
        Say(calls=[write("src/b/c.txt"), write("src/locked")]),
        "Done.",
        Say(calls=[write("src/d.txt"), write("top.txt")]),
        "Refused.",
    )
    screen = terminal("chat", "coder", rows=60)
    screen.see(IDLE)
    screen.type("Work.\r")
    screen.see(ASKING)
    assert '"src/a.txt"\n  }' in screen.display
    assert (
        "@@\n   one\n  -two\n  +2\\u001b]0;title\\u0007\nAlways allow write(src/**)"
        in screen.display
    )
    assert [screen.colour_of(each) for each in ("-two", "+2\\")] == ["red", "green"]
    screen.type("s o far so good\r")
    screen.see(f"so good\n{ASKING}")
    screen.type("s\r")
    screen.see(f": s\nDone.{IDLE}")
    screen.type("More.\r")
    screen.see(rf"Always allow write\(\*\).*\n{ASKING}")
    screen.type("n\r")
    screen.see(f"Refused.{IDLE}")
    screen.type(CTRL_D)

    assert screen.exit_code() == 0
    assert b"\x1b]0;" not in screen.raw
    assert screen.display.count("coder asks") == 2
    written = {str(each.relative_to(project)) for each in project.rglob("*.txt")}
    assert written == {"src/a.txt", "src/b/c.txt", "src/d.txt"}
    assert not (project / "src/locked").exists()
    assert not (project / ".covey/always-allow").exists()
    assert "so good" not in (project / ".covey/chat-history").read_text()


def test_a_projects_rule_answers_at_a_terminal_only(project, emulator, terminal):
    refunds = Say(calls=[("refund", {"cents": 1}), ("refund", {"cents": 2})])
    emulator.script(refunds, "Paid.", refunds, "Paid again.", refunds)
    screen = terminal("chat", "coder")
    screen.see(IDLE)
    screen.type("Pay.\r")
    screen.see(f"Always allow refund with any arguments.*\n{ASKING}")
    screen.type("p\r")
    screen.see(f"Saved in .covey/always-allow.*\nPaid.{IDLE}")

    assert terminal("run", "coder", "Pay.", "--id", "r").exit_code() == 0
    assert sorted((project / "refunds.txt").read_text().split()) == ["1", "1", "2", "2"]
    assert "always allowed: refund" in str(covey_json(project, "audit", "r"))
    assert len(covey_json(project, "run", "coder", "Pay.", code=3)["approvals"]) == 2


def test_escape_rejects_the_open_calls_and_stops_the_turn(project, emulator, terminal):
    # The model may be called once more before the turn has stopped.
    emulator.script(Say(calls=[write("a.txt"), write("b.txt")]), *[Say("Well. " * 99, delay=1)] * 2)
    screen = terminal("chat", "coder")
    screen.see(IDLE)
    screen.type("Work.\r")
    screen.see(ASKING)
    screen.type(ESCAPE)
    screen.see(f"Interrupted.*{IDLE}")
    screen.type("Not so.\r")
    screen.see("> Not so.(?s:.*)Well")

    assert covey_json(project, "approvals") == []
    assert not [*project.glob("*.txt")]
    results = [each.text for each in emulator.requests[-1].messages if each.role == "tool"]
    assert ["the user stopped the turn" in each for each in results] == [True, True]


def test_an_unknown_outcome_can_be_given_the_result_that_it_had(project, terminal):
    payer = """
        import covey

        def pay():
            raise ConnectionResetError("the reply was lost")

        @covey.agent
        async def payer(ctx):
            return f"Receipt {await ctx.step('pay', pay)}."
    """
    write_files(project, {"agents/payer.py": payer})
    screen = terminal("run", "payer", "Pay.")
    screen.see(r"\[r\]esult JSON, it did happen; \[n\]o, nobody knows; or \[l\]ater:\Z")
    screen.type("r 8812\r")

    screen.see("Receipt 8812.")
    assert screen.exit_code() == 0
