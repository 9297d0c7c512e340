import signal

import pytest

from tests.cli.test_terminal import CTRL_C, CTRL_D, ESCAPE, IDLE
from tests.emulator import Say
from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.slow

UP, CTRL_A, CTRL_R = "\x1b[A", "\x01", "\x12"
CODE = """
    import asyncio, pathlib, time
    import covey

    def unbook(result):
        pathlib.Path("booked").unlink()

    @covey.tool(undo=unbook)
    def book() -> str:
        '''Book a room.'''
        print("booking now")
        pathlib.Path("booked").touch()
        return "booked"

    @covey.agent
    async def stuck(task):
        await asyncio.sleep(0.2)
        print("blocking", flush=True)
        while True:
            time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def agents(project):
    write_files(project, {"agents/rooms.py": CODE, "agents/desk.md": "---\ntools: book\n---\nHi."})


def test_lines_are_edited_and_come_back_in_the_next_chat(project, emulator, terminal):
    emulator.script("One.", "Two.", "Three.", "Four.")
    write_files(project, {".env": "OPENAI_API_KEY=sk-a-known-secret"})
    screen = terminal("chat", "desk")
    screen.see(IDLE)
    screen.type("never mind")
    screen.see("never mind")
    screen.type(f"{CTRL_C}world{CTRL_A}hello \x05\x1b\rsecond\\\r\x1b[200~third\rfourth\x1b[201~\r")
    screen.see(f"> hello world\n  second\n  third\n  fourth\nOne.{IDLE}")
    screen.type("Use sk-a-known-secret\r")
    screen.see(f"Two.{IDLE}")
    screen.type(CTRL_C)
    assert (screen.exit_code(), screen.echoes) == (130, True)
    assert "secret" not in (project / ".covey/chat-history").read_text()

    screen = terminal("chat", "desk")
    screen.see(IDLE)
    screen.type(UP)
    screen.see("  fourth")
    screen.type("\r")
    screen.see(f"Three.{IDLE}")
    screen.type(f"{CTRL_R}seco")
    screen.see("hello world(?s:.*)hello world")
    screen.signal(signal.SIGTERM)
    assert (screen.exit_code(), screen.echoes) == (143, True)
    first, _, again = (each.messages[-1].text for each in emulator.requests)
    assert first == again == "hello world\nsecond\nthird\nfourth"


def test_escape_stops_the_turn_and_undoes_nothing(project, emulator, terminal):
    emulator.script(Say(calls=[("book", {})]), Say("slowly " * 500, delay=1), "Still booked.")
    screen = terminal("chat", "desk")
    screen.see(IDLE)
    screen.type("Book it.\r")
    screen.see("> Book it.\nbooking now\n● desk(?s:.*)slowly")
    screen.type("/cost\r\x1bz\x1b[99;9~\x15And")  # Two unknown keys, which begin with Escape.
    screen.see(r"> /cost  \(next\)\n> And")
    screen.type(ESCAPE)
    screen.see(r"booking now\nInterrupted.*\n> /cost\n(?s:.*)\n> And\Z")
    screen.type(" now?\r")
    screen.see(f"Still booked.{IDLE}")
    screen.type(CTRL_D)
    assert (screen.exit_code(), screen.echoes) == (0, True)

    assert (project / "booked").exists()
    said = [each.text for each in emulator.requests[-1].messages]
    assert (said[0], said[2], said[-1]) == ("Book it.", "booked", "And now?")
    assert [each["status"] for each in covey_json(project, "runs")] == ["completed", "interrupted"]


def test_ctrl_c_gets_through_to_a_stuck_turn(terminal):
    screen = terminal("chat", "stuck")
    screen.see(IDLE)
    screen.type("Go.\r")
    screen.see("blocking")
    screen.type_until_exit(CTRL_C)
    assert (screen.exit_code(), screen.echoes) == (130, True)


def test_a_dumb_terminal_reads_plain_lines(emulator, terminal):
    emulator.script("Hello.")
    screen = terminal("chat", "desk", env={"TERM": "dumb"})
    screen.expect("> ")
    screen.type("Hi.\n")
    screen.expect("Hello.\n> ")
    screen.type(CTRL_D)
    assert screen.exit_code() == 0
    assert b"\x1b" not in screen.raw


def test_a_piped_chat_has_no_editor_and_rekey_erases_the_history(project):
    spy = (
        "import sys, covey\n@covey.agent\ndef spy(task):\n  return 'prompt_toolkit' in sys.modules"
    )
    write_files(project, {"agents/spy.py": spy})
    assert covey_command(project, "chat", "spy", stdin="Hi.\n").stdout == "false\n"
    assert not (history := project / ".covey/chat-history").exists()

    write_files(project, {".covey/chat-history": "+Hi.", ".env": f"COVEY_JOURNAL_KEY={'k' * 32}"})
    assert (covey_command(project, "rekey").returncode, history.exists()) == (0, False)
