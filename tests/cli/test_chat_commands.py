import pytest

from tests.cli.test_editor import CODE
from tests.cli.test_terminal import CTRL_D, ESCAPE, IDLE
from tests.emulator import Say
from tests.support import covey_command, write_files

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def agents(project):
    files = {
        "agents/rooms.py": CODE,
        "agents/desk.md": "---\ntools: book, write\n---\nHi.",
        ".claude/commands/fix.md": "---\ndescription: Fix it\nargument-hint: [n]\n---\nFix $0.",
    }
    write_files(project, files)


def test_commands_stay_in_the_terminal_and_paths_go_to_the_model(emulator, terminal):
    emulator.script(*(Say(f"Reply {n}.", usage=(900, 100)) for n in range(4)))
    screen = terminal("chat", "desk", rows=80, columns=120)
    screen.see(IDLE)
    for line, shown in [
        ("/help", r"/undo +Undo(?s:.*)/fix \[n\] +Fix it(?s:.*)Escape stops(?s:.*)"),
        ("/hlep", 'error: unknown command "/hlep". Did you mean "/help"\\?.*'),
        ("/cost 2", "error: /cost takes no arguments."),
        ("/agents", r"clerk +model +Refunds.(?s:.*)This chat is with desk."),
        ("/etc/hosts is wrong", "Reply 0."),
        (" /users is a 404", "Reply 1."),
        ("/model", "lab/m, for desk"),
        ("/model nowhere/m", 'error: .*"nowhere"(?s:.*)'),
        ("/model lab/other", "lab/other, for every agent"),
        ("/fix 12", "Reply 2."),
        ("/model default", "default\nlab/m, for desk"),
        ("/tmp is full", "Reply 3."),
        ("/cost", r"Latest turn: 1,000 tokens, \$0.0010\n4 turns: 4,000 tokens, cost unknown"),
    ]:
        screen.type(f"{line}\r")
        screen.see(shown + IDLE)
    screen.type("/ex\t")
    screen.see(r"> /exit\Z")
    screen.type("\r")

    assert screen.exit_code() == 0
    assert [(each.model, each.messages[-1].text) for each in emulator.requests] == [
        ("m", "/etc/hosts is wrong"),
        ("m", "/users is a 404"),
        ("other", "Fix 12."),
        ("m", "/tmp is full"),
    ]


def test_an_unknown_command_stops_a_script(project, emulator):
    done = covey_command(project, "chat", "desk", stdin="/model\n/nope\nHi.\n")
    assert (done.returncode, done.stdout, emulator.requests) == (2, "lab/m, for desk\n", [])


def test_undo_shows_its_plan_asks_and_tells_the_model(project, emulator, terminal):
    emulator.script(Say(calls=[("book", {})]), "Booked.", "Welcome.", "I see.")
    screen = terminal("chat", "desk")
    screen.see(IDLE)
    screen.type("Book it.\r")
    screen.see(f"Booked.{IDLE}")
    screen.type("Thanks.\r")
    screen.see(f"Welcome.{IDLE}")
    for keys, shown in [(ESCAPE, "Nothing was undone."), ("y\r", "Its effects: 1 undone.*")]:
        assert (project / "booked").exists()
        screen.type("/undo\r")
        screen.see(r": Book it.\nSTEP.*\n.*book.* unbook +planned.*\nUndo this turn.*:\Z")
        screen.type(keys)
        screen.see(shown + IDLE)
    assert not (project / "booked").exists()
    screen.type("/undo\r")
    screen.see(f"has anything to undo.{IDLE}")
    screen.type("Well?\r")
    screen.see(f"I see.{IDLE}")
    screen.type(CTRL_D)

    assert screen.exit_code() == 0
    assert emulator.requests[-1].messages[-1].text.startswith('[The user undid the turn "Book it."')


@pytest.mark.parametrize(("flags", "code"), [([], 2), (["--yes"], 0)])
def test_a_piped_undo_needs_yes(project, emulator, flags, code):
    emulator.script(Say(calls=[("book", {})]), "Booked.")
    done = covey_command(project, "chat", "desk", *flags, stdin="Book it.\n/undo\n")
    assert (done.returncode, (project / "booked").exists()) == (code, bool(code))


def test_diff_and_undo_are_about_the_latest_turn_that_changed_files(project, emulator, terminal):
    change = Say(calls=[("write", {"path": "a.txt", "content": "new\n"})])
    emulator.script(change, "Changed.", "Welcome.")
    (project / "a.txt").write_text("old\n")
    screen = terminal("chat", "desk", "--yes")
    screen.see(IDLE)
    for line, shown in [
        ("/diff", "No turn of this conversation has changed a file."),
        ("Change it.", "Changed."),
        ("Thanks.", "Welcome."),
        ("/diff", r": Change it.\n(?s:.*)\n-old\n\+new"),
    ]:
        screen.type(f"{line}\r")
        screen.see(shown + IDLE)
    assert [screen.colour_of(each) for each in ("-old", "+new")] == ["red", "green"]
    screen.type("/undo\r")
    screen.see(r"Undo this turn.*:\Z")
    screen.type("y\r")
    screen.see(f"Its effects.*{IDLE}")
    assert (project / "a.txt").read_text() == "old\n"
