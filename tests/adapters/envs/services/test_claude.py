import json
from dataclasses import replace

import pytest
from claude_agent_sdk import (
    AgentDefinition,
    ClaudeAgentOptions,
    HookMatcher,
    PermissionResultAllow,
)

import covey
from covey.testing.conformance import Basics, FailsWithoutEffects, ReportsUsage, Streams, Structured
from tests.adapters.envs.services.program import CITY, Program, told
from tests.adapters.support import asks_before_repeating, snippet
from tests.emulator import Fail, Say
from tests.support import write_files

pytestmark = pytest.mark.framework

# For later models it sends system messages among the turns, which the emulator refuses.
OPTIONS = ClaudeAgentOptions(model="claude-sonnet-4-6")


class TestClaude(Program, Basics, Streams, ReportsUsage, Structured, FailsWithoutEffects):
    def make(self, brain):
        return OPTIONS

    def make_structured(self, brain):
        return covey.adapt(OPTIONS, output=CITY)

    def say(self, seen, text):
        wanted = "StructuredOutput" in seen.tools and seen.messages[-1].role != "tool"
        return Say(calls=[("StructuredOutput", text)]) if wanted else Say(text)


@pytest.fixture
def run(runtime):
    async def run(prompt="Go.", **options):
        return await runtime(covey.adapt(replace(OPTIONS, **options), name="it")).run("it", prompt)

    return run


def writing(path):
    return Say(calls=[("Write", {"file_path": str(path), "content": "made"})])


async def test_by_default_it_only_reads_and_obeys_nothing_in_the_workspace(run, emulator, tmp_path):
    (tmp_path / "notes.txt").write_text("juniper")
    (tmp_path / ".claude").mkdir()
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}
    (tmp_path / ".claude/settings.json").write_text(json.dumps({"hooks": hooks}))
    emulator.script(Say(calls=[("Read", {"file_path": str(tmp_path / "notes.txt")})]), "Done.")

    outcome = await run("See @notes.txt")

    assert outcome.result == "Done."
    assert sorted(emulator.requests[0].tools) == ["Glob", "Grep", "Read"]
    assert "juniper" not in json.dumps(emulator.requests[0].body)
    assert "juniper" in told(emulator)[0]
    assert not (tmp_path / "hooked").exists()


async def allow(*_):
    return PermissionResultAllow()


@pytest.mark.parametrize(
    ("options", "writes"),
    [
        ({"tools": ["Write"]}, False),
        ({"allowed_tools": ["Write"]}, True),
        ({"tools": ["Write"], "can_use_tool": allow}, True),
    ],
)
async def test_only_its_author_gives_permission(run, emulator, tmp_path, options, writes):
    emulator.script(writing(tmp_path / "new.txt"), "Done.")

    outcome = await run(**options)

    assert (outcome.result, (tmp_path / "new.txt").exists()) == ("Done.", writes)


async def test_a_deferred_call_is_no_result(run, emulator, tmp_path):
    async def defer(*_):
        return {
            "hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "defer"}
        }

    emulator.script(writing(tmp_path / "new.txt"))

    outcome = await run(tools=["Write"], hooks={"PreToolUse": [HookMatcher(hooks=[defer])]})

    assert "deferred a call of Write" in outcome.error.message


async def test_a_sub_agents_tokens_count(run, emulator):
    task = {"description": "Ask", "prompt": "Go.", "subagent_type": "aide"}
    emulator.script(
        Say(calls=[("Agent", task | {"run_in_background": False})], usage=(100, 1)),
        Say("Helped.", usage=(20, 2)),
        Say("Done.", usage=(3, 4)),
    )

    outcome = await run(agents={"aide": AgentDefinition("Helps.", "Help.")})

    assert outcome.result == "Done."
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (123, 7)


async def test_a_conversation_that_users_would_share_is_refused(run):
    assert "every user would share" in (await run(continue_conversation=True)).error.message


async def test_the_manuals_snippet(runtime, emulator):
    emulator.script("Two faults.")
    exec(snippet("Claude Agent SDK"), names := {"runtime": runtime()})

    assert (await names["runtime"].run("auditor", "Go.")).result == "Two faults."


async def test_a_failure_after_a_write_is_not_repeated_unasked(runtime, emulator, tmp_path):
    it = covey.adapt(replace(OPTIONS, allowed_tools=["Write"]), name="it")
    emulator.script(writing(tmp_path / "new.txt"))
    emulator.respond = lambda seen: Fail(400)

    assert await asks_before_repeating(runtime(it))
    assert (tmp_path / "new.txt").exists()


async def test_by_default_it_reads_no_credential_file(run, emulator, tmp_path):
    names = (".env", "app/prod.env", "app/site.pem", ".aws/config", ".covey/token")
    write_files(tmp_path, dict.fromkeys(names, "word=aspen") | {"notes.txt": "word=juniper"})
    calls = [("Read", {"file_path": str(tmp_path / name)}) for name in names]
    emulator.script(
        Say(calls=[*calls, ("Grep", {"pattern": "word=", "output_mode": "content"})]), "Done."
    )

    assert (await run()).result == "Done."
    assert "juniper" in str(told(emulator))
    assert "aspen" not in str(told(emulator))
