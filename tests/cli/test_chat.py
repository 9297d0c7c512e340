import pytest

from tests.cli.test_terminal import CTRL_C, CTRL_D, IDLE, PROMPT
from tests.emulator import Say
from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.slow

TALK = '''
    import asyncio, pathlib
    import covey

    @covey.tool(read_only=True)
    async def hold() -> str:
        """Takes until there is a file."""
        while not pathlib.Path("go").exists():
            await asyncio.sleep(0.01)
        return "held"

    @covey.agent
    async def deaf(task, ctx):
        if not task.history:
            await ctx.call_tool(hold, {})
        return f"Heard {task.prompt}"

    @covey.agent
    async def shop(task, ctx):
        if task.history:
            return f"Then {task.prompt}"
        return f"Refunded {await ctx.ask('Which order?', options=['7', '8'])}"
'''


@pytest.fixture(autouse=True)
def agents(project):
    desk = "---\ntools: hold, refund\nhandoffs: [clerk]\n---\nYou help."
    write_files(project, {"agents/talk.py": TALK, "agents/desk.md": desk})


def test_a_piped_line_answers_a_question_and_the_next_is_a_turn(project):
    done = covey_command(project, "chat", "shop", stdin="Refund it.\n7\nBye.\n")
    assert (done.returncode, done.stdout) == (0, "Which order?\n- 7\n- 8\nRefunded 7\nThen Bye.\n")
    assert "covey answer" not in done.stderr


def test_a_question_that_was_left_open_is_asked_again(project, terminal):
    assert covey_command(project, "chat", "shop", "--session", "s", stdin="Hi.\n").returncode == 3
    screen = terminal("chat", "shop", "--session", "s")
    screen.see(rf"Which order\?\n- 7\n- 8{IDLE}")
    screen.type("8\n")
    screen.see(f"Refunded 8{IDLE}")


def test_a_line_steers_and_a_draft_outlasts_an_approval(project, emulator, terminal):
    emulator.script(
        Say(calls=[("hold", {})]),
        Say(calls=[("refund", {"cents": 5})]),
        Say(calls=[("handoff", {"agent": "clerk", "reason": "Money."})]),
        "Paid.",
        "Welcome.",
    )
    screen = terminal("chat", "desk")
    screen.see(IDLE)
    screen.type("Work.\n")
    screen.see("● hold")
    screen.type("Be brixf.\x1b[D\x1b[D\x7fe\ryes, tha")
    screen.see(r"» steered by \w+: Be brief. *\n> yes, tha")
    (project / "go").touch()
    screen.see(PROMPT)
    screen.type("y\n")
    screen.see("Paid.\n> yes, tha")
    screen.type("nks\n")
    screen.see(f"Welcome.{IDLE}")
    screen.type(CTRL_D)
    assert screen.exit_code() == 0

    assert "Be brief." in emulator.requests[1].messages[-1].text
    assert "yes, thanks" in emulator.requests[-1].messages[-1].text
    _, first = covey_json(project, "runs")
    shown = covey_command(project, "show", first["run"]).stdout
    assert shown.index(": Be brief.\n") < shown.index("  → handed to clerk: Money.\n  ✓ clerk")


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_line_that_no_model_reads_is_the_next_turn(project, terminal, is_interrupted):
    screen = terminal("chat", "deaf")
    screen.see(IDLE)
    screen.type("one\n")
    screen.see("● hold")
    screen.type("two\n")
    screen.see("» steered")
    if is_interrupted:
        screen.type(CTRL_C)
        screen.see("Interrupted")
    else:
        (project / "go").touch()
        screen.see("Heard one\n")
    screen.see(f"Heard two{IDLE}")
    screen.type(CTRL_D)
    assert screen.exit_code() == 0
    assert len(covey_json(project, "runs")) == 2


def test_an_exit_during_a_turn_waits_for_the_answer(project, terminal):
    screen = terminal("chat", "deaf")
    screen.see(IDLE)
    screen.type("one\n")
    screen.see("● hold")
    screen.type("/exit\n")
    (project / "go").touch()
    screen.see("Heard one")
    assert screen.exit_code() == 0


def test_a_slash_command_becomes_its_prompt_and_a_broken_one_stops_a_script(project):
    write_files(project, {".claude/commands/fix.md": "Fix $0.", ".claude/commands/bad.md": ""})
    write_files(project, {"go": ""})
    done = covey_command(project, "chat", "deaf", stdin="/fix 12\n/etc/hosts\n/bad\nBye.\n")
    assert (done.returncode, done.stdout) == (2, "Heard Fix 12.\nHeard /etc/hosts\n")
    assert ".claude/commands/bad.md:1: this file is empty" in done.stderr
