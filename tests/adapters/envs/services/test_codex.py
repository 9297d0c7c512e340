import asyncio

import pytest

import covey
from covey.adapters import CodexAgent
from covey.testing.conformance import Basics, FailsWithoutEffects, ReportsUsage, Streams, Structured
from covey.types.messages import File
from tests.adapters.envs.services.program import CITY, Program, told
from tests.adapters.support import MODEL, asks_before_repeating, snippet
from tests.emulator import Fail, Say

pytestmark = [
    pytest.mark.framework,
    # The SDK leaves its ends of the program's pipes for the garbage collector to close.
    pytest.mark.filterwarnings(r"ignore:unclosed file <_io.TextIOWrapper name=\d:ResourceWarning"),
]


class TestCodex(Program, Basics, Streams, ReportsUsage, Structured, FailsWithoutEffects):
    def make(self, brain):
        return CodexAgent(model=MODEL)

    def make_structured(self, brain):
        return covey.adapt(self.make(brain), output=CITY)

    def say(self, seen, text):
        assert (seen.schema is not None) == text.startswith("{")
        assert "spawn_agent" not in seen.tools
        return Say(text)


def shell(command, **more):
    return Say(calls=[("exec_command", {"cmd": command, "login": False, **more})])


def coder(**settings):
    """This model's commands are plain function calls."""
    return covey.adapt(CodexAgent(model="gpt-4o", **settings), name="it")


@pytest.mark.parametrize("settings", [{}, {"sandbox": "workspace-write"}])
async def test_it_writes_only_if_it_may(runtime, emulator, tmp_path, settings):
    (tmp_path / "notes.txt").write_text("juniper")
    escalated = {"sandbox_permissions": "require_escalated", "justification": "Please."}
    emulator.script(shell("cat notes.txt; env; touch new"), shell("touch more", **escalated), "Ok.")

    outcome = await runtime(coder(**settings)).run("it", "Go.")

    assert outcome.result == "Ok.", outcome.error
    assert "juniper" in told(emulator)[0]
    assert "OPENAI_API_KEY" not in told(emulator)[0]
    assert (tmp_path / "new").exists() == bool(settings)
    assert not (tmp_path / "more").exists()
    assert emulator.requests[0].headers["authorization"] == "Bearer openai-test-key"


async def test_cancelling_ends_its_commands(runtime, emulator, programs):
    emulator.script(shell("sleep 50", yield_time_ms=30_000))
    runs = runtime(coder())
    running = await runs.start("it", "Go.")
    async with asyncio.timeout(60):
        while "sleep" not in programs():
            await asyncio.sleep(0.05)

    await runs.cancel(running.id)

    assert (await running).status == "cancelled"
    async with asyncio.timeout(4):
        while programs():
            await asyncio.sleep(0.05)


async def test_a_pdf_is_refused(runtime):
    outcome = await runtime(coder()).run("it", "Go.", files=[File("a.pdf", b"%PDF-1.4")])

    assert "cannot read a.pdf" in outcome.error.message


async def test_the_manuals_snippet(runtime, emulator):
    emulator.script("Fixed.")
    exec(snippet("Codex"), names := {"runtime": runtime()})

    assert (await names["runtime"].run("coder", "Go.")).result == "Fixed."
    assert emulator.requests[0].body["reasoning"]["effort"] == "high"


async def test_a_failure_after_a_write_is_not_repeated_unasked(runtime, emulator, tmp_path):
    it = coder(sandbox="workspace-write")
    emulator.script(shell("touch new.txt"))
    emulator.respond = lambda seen: Fail(400)

    assert await asks_before_repeating(runtime(it))
    assert (tmp_path / "new.txt").exists()
