import re

import pytest

from tests.emulator import Say
from tests.support import covey_json

pytestmark = pytest.mark.slow

PROMPT = r"\[y\]es, \[n\]o or \[l\]ater"
CTRL_C, CTRL_D, ESCAPE = "\x03", "\x04", "\x1b"
IDLE = r"\n>\Z"
"""The chat's empty prompt, at the end of the display."""


def test_the_tree_shows_a_delegate_and_takes_its_approval(project, emulator, terminal):
    todos = {"todos": [{"content": "Refund Ann", "status": "in_progress"}]}
    calls = [("todowrite", todos), ("delegate", {"agent": "clerk", "prompt": "Do it."})]
    emulator.script(
        Say(calls=calls, thinking="Clerk knows.", usage=(900, 100)),
        Say(calls=[("refund", {"cents": 500})], usage=(900, 100)),
        Say("Paid.", usage=(900, 100)),
        Say("Done \x1b]0;title\x07.", usage=(900, 100)),
    )
    screen = terminal("run", "lead", "Refund Ann.", "-v")
    screen.expect(r'clerk asks: .*\n  \{\n    "cents": 500')
    screen.expect(PROMPT)
    screen.type("perhaps\n")
    screen.expect(PROMPT)
    screen.type("y go ahead\n")
    assert screen.exit_code() == 0
    screen.expect(
        r"✓ lead  \S+, 4,000 tokens, \$0.0040?\n  \[>\] Refund Ann\n"
        r"  ✓ clerk  \S+, 2,000 tokens, \$0.0020?\n    ✓ refund 500  \S+\n"
    )
    assert "[lead][lab/m] thinking: Clerk knows.\n" in screen.text
    assert '[clerk][lab/m] action="refund" input_tokens=900 output_tokens=100' in screen.text
    assert b"\x1b]0;" not in screen.raw
    assert (project / "refunds.txt").read_text() == "500\n"


def test_text_streams_within_a_small_window_until_ctrl_c(emulator, terminal):
    emulator.script(Say("streaming words " * 500, delay=1))
    screen = terminal("run", "clerk", "Talk.", "--id", "r1", rows=6, columns=30)
    screen.expect(r"● clerk.*\n  …\n.*streaming.*\n.*streaming")
    drawn = screen.text
    screen.type(CTRL_C)
    assert screen.exit_code() == 130
    assert "Go on with: covey resume r1\n" in screen.text
    assert max(len(line) for line in re.split(r"\n|(?=● clerk)", drawn)) <= 30


def test_a_question_outlives_ctrl_c_and_closes_when_answered_elsewhere(project, terminal):
    screen = terminal("run", "gate", "--id", "r1")
    id = screen.expect(r"(\w+)  gate asks: Send it\?")[1]
    screen.expect(PROMPT)
    screen.type(CTRL_C)
    assert screen.exit_code() == 130

    screen = terminal("resume", "r1")
    screen.expect(f"{id}  gate asks")
    screen.expect(PROMPT)
    outcome = covey_json(project, "approve", id, "--by", "bo", "--data", '"by post"')
    assert (outcome["status"], outcome["result"]) == ("completed", "by post")
    assert screen.exit_code() == 0
    screen.expect(f"{id} was approved by bo\n")
    screen.expect("\nby post\n")


def test_later_leaves_a_run_waiting_and_no_rejects_it(terminal):
    screen = terminal("run", "gate", "--id", "r1")
    screen.expect(PROMPT)
    screen.type("l\n")
    screen.expect(r"covey approve \w+\n")
    assert screen.exit_code() == 3

    screen = terminal("resume", "r1")
    screen.expect(PROMPT)
    screen.type("no, too early\n")
    screen.expect("rejected: .*too early")
    assert screen.exit_code() == 4


def test_chat_remembers_and_survives_ctrl_c_in_a_turn(emulator, terminal):
    emulator.script("Hello Ann.", Say("slowly " * 500, delay=1), "You are Ann.")
    screen = terminal("chat", "clerk", "--session", "s1")
    screen.see(IDLE)
    screen.type("I am Ann.\n")
    screen.see(f"> I am Ann.\nHello Ann.{IDLE}")
    screen.type("Ramble.\n")
    screen.see("slowly")
    screen.type(CTRL_C)
    screen.see(f"Interrupted.*{IDLE}")
    screen.type("Who am I?\n")
    screen.see(f"You are Ann.{IDLE}")
    screen.type(CTRL_D)
    screen.expect("Go on with: covey chat clerk --session s1\n")
    assert screen.exit_code() == 0
    said = [message.text for message in emulator.requests[-1].messages]
    assert said[:2] == ["I am Ann.", "Hello Ann."]
