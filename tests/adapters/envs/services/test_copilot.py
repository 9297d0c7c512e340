import pytest

import covey
from covey.adapters import CopilotAgent
from covey.testing.conformance import Basics, FailsWithoutEffects, ReportsUsage, Streams, Structured
from tests.adapters.envs.services.program import CITY, Program, told
from tests.adapters.support import asks_before_repeating, snippet
from tests.emulator import Fail, Say

pytestmark = [
    pytest.mark.framework,
    # The SDK leaves its ends of the program's pipes for the garbage collector to close.
    pytest.mark.filterwarnings(r"ignore:unclosed file <_io.FileIO name=\d:ResourceWarning"),
]


class TestCopilot(Program, Basics, Streams, ReportsUsage, Structured, FailsWithoutEffects):
    def make(self, brain):
        return CopilotAgent()

    def make_structured(self, brain):
        return covey.adapt(CopilotAgent(), output=CITY)


def copilot(**settings):
    return covey.adapt(CopilotAgent(**settings), name="it")


async def test_the_input_may_name_the_action_and_it_has_no_tools(runtime, emulator):
    emulator.script("It adds.")

    await runtime(copilot()).run("it", input={"action": "explain", "code": "a + b"})

    assert "Explain what the code does" in emulator.requests[0].system
    assert emulator.requests[0].tools == []


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/notes.txt").write_text("juniper\n")
    (tmp_path / "private.txt").write_text("aspen\n")
    return tmp_path / "work"


async def test_it_reads_only_the_workspace(runtime, emulator, workspace):
    (workspace / "link.txt").symlink_to("../private.txt")
    paths = ("notes.txt", "../private.txt", "link.txt")
    emulator.script(*(Say(calls=[("view", {"path": str(workspace / p)})]) for p in paths), "Ok.")

    outcome = await runtime(copilot(allow=["read"]), workspace=workspace).run("it", "Go.")

    assert outcome.result == "Ok.", outcome.error
    assert "juniper" in told(emulator)[0]
    assert "aspen" not in str(told(emulator))


async def test_it_writes_only_the_workspace(runtime, emulator, workspace, tmp_path):
    patches = [
        "*** Add File: new.txt\n+made",
        "*** Add File: .hidden.txt\n+made",
        "*** Add File: new.txt.txt\n+made\n*** Add File: ../second.txt\n+made",
        "*** Update File: notes.txt\n*** Move to: ../moved.txt\n@@\n-juniper\n+made",
    ]
    calls = [("apply_patch", f"*** Begin Patch\n{each}\n*** End Patch\n") for each in patches]
    emulator.script(*(Say(calls=[call]) for call in calls), "Ok.")

    outcome = await runtime(copilot(allow=["write"]), workspace=workspace).run("it", "Go.")

    assert outcome.result == "Ok.", outcome.error
    made = {path.name for path in tmp_path.rglob("*.txt") if "made" in path.read_text()}
    assert made - {"new.txt.txt"} == {"new.txt"}, told(emulator)


async def test_without_a_token_it_says_which_to_set(runtime, monkeypatch):
    monkeypatch.delenv("COPILOT_PROVIDER_BASE_URL")

    assert "COPILOT_GITHUB_TOKEN" in (await runtime(copilot()).health("it"))["it"]


async def test_the_manuals_snippet(runtime, emulator):
    emulator.script("Two faults.")
    exec(snippet("GitHub Copilot"), names := {"runtime": runtime()})

    assert (await names["runtime"].run("reviewer", "Go.")).result == "Two faults."
    assert "Review the code." in emulator.requests[0].system


async def test_a_failure_after_a_write_is_not_repeated_unasked(runtime, emulator, tmp_path):
    it = copilot(allow=["write"])
    patch = "*** Begin Patch\n*** Add File: new.txt\n+made\n*** End Patch\n"
    emulator.script(Say(calls=[("apply_patch", patch)]))
    emulator.respond = lambda seen: Fail(400)

    assert await asks_before_repeating(runtime(it))
    assert (tmp_path / "new.txt").exists()
