"""Follows the tutorial and each guide as a reader would: saves its files, and types its commands.

A file is a code block under a line with only its name. In a `console` block, `...` matches any
text, and `ID` matches an approval's id and stands for that id in later commands. The one change to
a page is that its server listens on a free port.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.emulator import Emulator, Say
from tests.support import ROOT, write_files

BLOCK = re.compile(r"^(?:`(\S+)`\n\n```\w+|```console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
DEFAULT_PORT = ":7420"
WAITING = 3
END_OF_OUTPUT = "\x1e"


class Reader:
    """Types into one shell, so that variables and background jobs last from command to command."""

    def __init__(self, folder, shell):
        self.folder, self.shell = folder, shell
        self.port, self.approval = 0, "ID"
        self.failures = []
        """Each command that did not exit with 0, and its exit code."""

    def follow(self, page):
        for name, content in BLOCK.findall((ROOT / "docs" / page).read_text(encoding="utf-8")):
            if name:
                write_files(self.folder, {name: self._on_our_port(content)})
                continue
            for line, shown in COMMAND.findall(content):
                printed = self._serve() if line == "covey serve &" else self._run(line)
                self._compare(line, shown, printed)

    def type(self, line):
        print(line, file=self.shell.stdin, flush=True)

    def _run(self, line):
        filled = self._on_our_port(re.sub(r"\bID\b", self.approval, line))
        self.type(f'{{ {filled}\n}} </dev/null; echo "{END_OF_OUTPUT}$?"')
        output = ""
        while END_OF_OUTPUT not in output:
            output += self._read_line()
        printed, code = output.split(END_OF_OUTPUT)
        if int(code):
            self.failures.append((" ".join(line.split()[:3]), int(code)))
        return printed

    def _serve(self):
        self.type(f"covey serve --port {self.port} &")  # A restart keeps the port.
        first = self._read_line()
        listening = re.match(r"http://127\.0\.0\.1:(\d+)/", first)
        assert listening, first
        self.port = listening[1]
        return first + self._read_line()

    def _on_our_port(self, text):
        return text.replace(DEFAULT_PORT, f":{self.port}")

    def _read_line(self):
        line = self.shell.stdout.readline()
        assert line, "the shell has exited"
        return line

    def _compare(self, line, shown, printed):
        pattern = ".*".join(map(re.escape, self._on_our_port(shown).split("...")))
        match = re.fullmatch(re.sub(r"\bID\b", "([0-9a-f]{12})", pattern), printed, re.DOTALL)
        assert match, f"$ {line}\n{printed}"
        if match.groups():
            self.approval = match[1]


@pytest.fixture
def emulator():
    with Emulator() as emulator:
        yield emulator


@pytest.fixture
def reader(tmp_path, emulator):
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "ANTHROPIC_API_KEY": "test",
        "ANTHROPIC_BASE_URL": emulator.url,
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        ["bash"], cwd=tmp_path, env=env, encoding="utf-8", start_new_session=True, **pipes
    ) as shell:
        yield Reader(tmp_path, shell)
        with suppress(ProcessLookupError):  # A failed test may have left its server running.
            os.killpg(shell.pid, signal.SIGKILL)


def call(tool, **arguments):
    return Say(calls=[(tool, arguments)])


def text_of(request):
    return "\n".join(message.text for message in request.messages)


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says(reader, emulator):
    emulator.script(
        call("delegate", agent="lookup", prompt="7"),
        call("refund", order="7", cents=1200),
        "Refunded.",
    )

    reader.follow("tutorial.md")

    assert len(emulator.requests) == 3
    assert [code for _, code in reader.failures] == [WAITING, 137]


@pytest.mark.slow
def test_the_chat_guide_goes_as_it_says(reader, emulator):
    def cite(request):
        passage = re.search(r"doc-\w+-\d+", request.messages[-1].text)[0]
        emulator.script(
            call("handoff", agent="bookings", reason="A cancellation."),
            call("my_bookings"),
            call("cancel_booking", booking="B-7"),
            "B-7 is cancelled, and the $30 is on its way back.",
            "Yes, B-7 is cancelled and refunded.",
            call("handoff", agent="bookings", reason="A cancellation."),
            call("my_bookings"),
            "You have no bookings.",
        )
        return f'No, we are open "every day except Monday" [{passage}].'

    emulator.script(call("search_knowledge", query="open on Monday"))
    emulator.respond = cite

    reader.follow("guides/chat-product.md")

    anas_last, *_, bens_last = emulator.requests[6:]
    assert "B-7 is cancelled and refunded." in text_of(anas_last)
    assert bens_last.messages[-1].text == "{}"
    assert "Monday" not in text_of(bens_last)
    assert reader.failures == []


@pytest.mark.slow
def test_the_long_process_guide_goes_as_it_says(reader):
    reader.follow("guides/long-process.md")

    assert [code for _, code in reader.failures] == [WAITING] * 3


FIXES = {
    "Fix discounted in prices.py.": ("cents * percent", "cents * (100 - percent)"),
    "Fix formatted in prices.py.": ("{cents % 100}", "{cents % 100:02}"),
}


def coding_team(request):
    turn = sum(message.role == "assistant" for message in request.messages)
    if "delegate" in request.tools:
        delegations = [("delegate", {"agent": "fixer", "prompt": prompt}) for prompt in FIXES]
        return [Say(calls=delegations), "Fixed discounted and formatted."][turn]
    old, new = FIXES[request.messages[0].text]
    return [
        call("edit", path="prices.py", old=old, new=new),
        call("shell", command="python -m unittest"),
        "Fixed.",
    ][turn]


@pytest.mark.sandbox
def test_the_coding_guide_goes_as_it_says(reader, emulator):
    emulator.respond = coding_team

    reader.follow("guides/coding-team.md")

    assert reader.failures == [("python -m unittest", 1)]


class Notifications(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.add((message["type"], message["run"]))
        self.send_response_only(204)
        self.end_headers()


@pytest.fixture
def notifications(reader):
    with HTTPServer(("127.0.0.1", 0), Notifications) as server:
        server.received = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        reader.type(f"export OPS_HOOK=http://127.0.0.1:{server.server_port}")
        yield server.received
        server.shutdown()


@pytest.mark.slow
def test_the_production_guide_goes_as_it_says(reader, emulator, notifications):
    emulator.script("Taxi, $40.")

    reader.follow("guides/production.md")

    assert notifications == {("approval", "claim-1"), ("failed", "claim-2")}
    assert len(emulator.requests) == 1
    assert reader.failures == [("covey -C next", 1)]
