import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from covey.cli.app import execute
from covey.system.signals import STOP_SIGNALS
from tests.cli.screen import Screen
from tests.emulator import Emulator
from tests.support import COVEY, write_files

CODE = '''
    import asyncio, pathlib, subprocess, sys
    import covey

    @covey.agent
    def echo(task):
        """Says what it was given."""
        print("noise")
        subprocess.run(["echo", "more noise"])
        return {"prompt": task.prompt, "input": task.input, "files": [f.name for f in task.files]}

    @covey.agent
    async def patient(task):
        print("ready", file=sys.stderr, flush=True)
        while not pathlib.Path("go").exists():
            await asyncio.sleep(0.01)
        return "went"

    @covey.agent
    async def gate(task, ctx):
        return (await ctx.approve("Send it?", data={"to": "ann"})).data

    @covey.tool(approval=True)
    def refund(cents: int) -> str:
        """Refund an order."""
        with open("refunds.txt", "a") as file:
            print(cents, file=file)
        return f"refunded {cents}"
'''


@pytest.fixture
def emulator():
    with Emulator() as emulator:
        yield emulator


@pytest.fixture
def project(tmp_path, emulator):
    """Its model costs a dollar for a million tokens, either way."""
    files = {
        "covey.yaml": f"""
            model: lab/m
            providers:
              lab:
                base_url: {emulator.url}/v1
                models: {{m: {{input_usd: 1, output_usd: 1}}}}
        """,
        "agents/code.py": CODE,
        "agents/lead.md": "---\ntools: todowrite\nagents: clerk\n---\nYou lead.",
        "agents/clerk.md": "---\ndescription: Refunds.\ntools: refund\n---\nYou refund.",
    }
    return write_files(tmp_path / "project", files)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Calls the command in this process, checks its exit code, and gives `out` and `err`."""
    logger = logging.getLogger("covey")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def run(*words, code=0):
        monkeypatch.setattr(sys, "argv", ["covey", *map(str, words)])
        returned, printed = execute(), capsys.readouterr()
        assert returned == code, printed.out + printed.err
        assert "Traceback" not in printed.err
        return printed

    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def start(project):
    """Starts a command whose three streams are pipes."""
    started = []

    def make(*arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([*COVEY, *arguments], cwd=project, text=True, **pipes))
        return started[-1]

    yield make
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def terminal(project):
    opened = []

    def make(*arguments, **options):
        opened.append(Screen([*COVEY, *arguments], project, **options))
        return opened[-1]

    yield make
    for screen in opened:
        screen.close()
