import json
import logging
import socket

import pytest

import covey
from tests.emulator import Fail, Say
from tests.support import covey_command, write_files
from tests.support.servers import stored_in
from tests.teams.support import KEY, OPEN, agent, completed, results, settings


@pytest.fixture
def run_and_search(load, emulator, model, tmp_path, caplog):
    """Runs the clerk, and then looks for the key wherever the run left a trace."""

    async def run(files, **overrides):
        caplog.set_level(logging.DEBUG)
        async with load(model, files, **overrides) as runtime:
            stream = [event async for event in runtime.stream("clerk", "Go.")]
            stored = await runtime.events(stream[-1].run)
        journal = stored_in(tmp_path / ".covey/journal.db")
        assert b"clerk" in journal
        traces = {
            "logs": caplog.text,
            "events": repr([stream, stored]),
            "journal": journal.decode(errors="replace"),
            "prompts": json.dumps([seen.body for seen in emulator.requests]),
        }
        assert [place for place, text in traces.items() if KEY in text] == []
        return stream[-1].outcome

    return run


async def test_a_connection_that_fails_shows_no_key(run_and_search, monkeypatch, model):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/{KEY}"
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("OPENAI_BASE_URL", url)

        outcome = await run_and_search(agent("clerk") | {"covey.yaml": settings(model, url)})

    assert "127.0.0.1" in outcome.error.message


@pytest.mark.parametrize(
    "failure",
    [
        Fail(401, f"Incorrect key: {KEY}"),
        Fail(500, f"Could not look up {KEY}"),
        Fail(500, f"Lost track of {KEY}", midstream=True),
    ],
    ids=["fatal", "retried", "midstream"],
)
async def test_an_error_that_echoes_the_key_is_redacted(run_and_search, emulator, failure):
    emulator.respond = lambda _: failure

    outcome = await run_and_search(agent("clerk"))

    assert failure.message.replace(KEY, "[redacted]") in outcome.error.message


async def test_a_key_that_tools_return_or_raise_never_reaches_the_model(run_and_search, emulator):
    @covey.tool
    def show() -> dict:
        return {"environment": [f"KEY={KEY}"]}

    @covey.tool
    def crash() -> str:
        raise RuntimeError(f"could not sign in with {KEY}")

    emulator.script(Say(calls=[("show", {}), ("crash", {}), ("read", {"path": "a.txt"})]), "Done.")
    files = agent("clerk", tools=["show", "crash", "read"]) | {"a.txt": f"key: {KEY}"}

    completed(await run_and_search(files, tools=[show, crash]))

    assert ["[redacted]" in result.text for result in results(emulator.requests[1])] == [True] * 3


@pytest.mark.slow
def test_the_verbose_command_prints_no_key(emulator, tmp_path):
    emulator.respond = lambda _: Fail(500, f"Could not look up {KEY}")
    write_files(tmp_path, agent("clerk") | {"covey.yaml": settings(OPEN, emulator.url)})

    done = covey_command(tmp_path, "run", "clerk", "Go.", "-v")

    assert done.returncode == 1
    assert "Could not look up [redacted]" in done.stderr
    assert KEY not in done.stdout + done.stderr
