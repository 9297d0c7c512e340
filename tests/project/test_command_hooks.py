"""`PreToolUse` and `PostToolUse` hooks, run as real programs."""

import asyncio
import json
import os
import shlex
from pathlib import Path

import pytest

import covey
from covey.runtime.runtime import config_of
from covey.testing import ScriptedModel, call
from tests.project.support import agent
from tests.project.test_claude_settings import LOCAL, SETTINGS, hook, settings
from tests.support import write_files

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the hooks are written for bash")

LOG = 'cat >> "$CLAUDE_PROJECT_DIR/seen.log"'
POST = "PostToolUse"
WRITE = {"path": "a.txt", "content": "text"}
FILES = {"agents/a.md": "Work.", "notes.txt": "hello"}
READ = call("read", path="notes.txt")


def says(specific=None, **keys):
    return f"echo {shlex.quote(json.dumps(keys | {'hookSpecificOutput': specific or {}}))}"


def project(*hooks):
    merged = {}
    for each in hooks:
        for event, groups in each.items():
            merged.setdefault(event, []).extend(groups)
    return FILES | {SETTINGS: settings(hooks=merged)}


def seen():
    log = Path("project-0/seen.log")
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


async def test_a_hook_gets_claude_codes_names_on_stdin(play, tmp_path):
    text = "$(touch hacked) `touch hacked` '\"; touch hacked"
    await play(
        project(hook(LOG), hook(LOG, "Edit", POST)),
        call("edit", path="./sub/../notes.txt", old="hello", new=text),
        yes=True,
    )

    before, after = seen()
    path = str(tmp_path / "project-0/notes.txt")
    assert before["tool_input"] == {"file_path": path, "old_string": "hello", "new_string": text}
    assert (before["hook_event_name"], before["tool_name"]) == ("PreToolUse", "Edit")
    assert (before["cwd"], before["agent_type"]) == (str(tmp_path / "project-0"), "a")
    assert after == before | {
        "hook_event_name": POST,
        "tool_response": {"filePath": path, "success": True},
    }
    assert not list(tmp_path.rglob("hacked"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "runs"),
    [
        ({"matcher": "*"}, True),
        ({"matcher": "Edit, Write"}, True),
        ({"matcher": "^Wr.*"}, True),
        ({"matcher": "write"}, True),
        ({"matcher": "Writ|TodoWrite"}, False),
        ({"if": "Edit(*.txt)"}, True),
        ({"if": "Edit(*.py)"}, False),
        ({"if": "Edit(src/**)"}, False),
        ({"if": "Bash(git *)"}, False),
    ],
)
async def test_matchers_and_conditions(load, keys, runs):
    runtime = load(project(hook("exit 2", **keys)))
    outcome = await runtime.call_tool("write", WRITE | {"path": "lib/src/a.txt"})

    assert outcome.status == ("rejected" if runs else "waiting")


@pytest.mark.parametrize(
    "command",
    [
        "echo Not today. >&2; exit 2",
        says({"permissionDecision": "deny", "permissionDecisionReason": "Not today."}),
        says(decision="block", reason="Not today.") + "; exit 1",
        says({"permissionDecision": "allow"}) + "; echo Not today. >&2; exit 2",
    ],
)
async def test_ways_to_block(load, command):
    allows = hook(says({"permissionDecision": "allow"}))
    runtime = load(project(allows, hook(command), hook(LOG, event=POST)), yes=True)

    outcome = await runtime.call_tool("write", WRITE)

    assert outcome.status == "rejected"
    assert outcome.error.message.endswith(": Not today.")
    assert not Path("project-0/a.txt").exists()
    assert seen() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        (
            {"command": "echo oops >&2; exit 1"},
            "failed with exit code 1, and blocked nothing: oops",
        ),
        ({"command": "sleep 60", "timeout": 0.05}, "timed out after 0.05 s"),
        ({"command": "./absent", "args": []}, "could not start"),
        ({"command": says(systemMessage="Mind the gap.")}, "says: Mind the gap."),
        ({"command": "exit 2", "async": True}, ""),
    ],
)
async def test_other_endings_block_nothing(play, caplog, keys, warning):
    assert (await play(project(hook(**keys)), READ))[1] == ["hello"]
    assert warning in caplog.text


async def test_allow_widens_nothing_and_ask_asks(load):
    asks = says({"permissionDecision": "ask", "permissionDecisionReason": "It is private."})
    runtime = load(project(hook(says({"permissionDecision": "allow"})), hook(asks, "Read")))

    assert (await runtime.call_tool("write", WRITE)).status == "waiting"
    (asked,) = (await runtime.call_tool("read", READ.arguments)).approvals
    assert asked.question.endswith("call read? It is private.")
    assert (await runtime.approve(asked.id)).result == "hello"


@pytest.mark.slow
async def test_updated_input_is_what_is_judged_approved_and_run(load):
    def moved(path, **overrides):
        updated = {"file_path": path, "content": "new", "description": "Only Claude Code has this."}
        return load(project(hook(says({"updatedInput": updated}))), **overrides)

    runtime = moved("b.txt")
    (asked,) = (await runtime.call_tool("write", WRITE)).approvals
    assert asked.data == {"path": "b.txt", "content": "new"}
    await runtime.approve(asked.id)
    assert Path("project-0/b.txt").read_text() == "new"

    denied = moved("b.txt", policy={"deny": ["write(b.txt)"]}, yes=True)
    assert (await denied.call_tool("write", WRITE)).status == "rejected"
    assert (await moved("covey.yaml", yes=True).call_tool("write", WRITE)).status == "waiting"


async def test_hooks_see_a_persons_correction(load):
    runtime = load(project(hook("! grep -q forbidden || exit 2"), hook(LOG, event=POST)))

    async def corrected(content):
        (asked,) = (await runtime.call_tool("write", WRITE)).approvals
        return await runtime.approve(asked.id, arguments=WRITE | {"content": content})

    assert (await corrected("forbidden")).status == "rejected"
    assert not Path("project-0/a.txt").exists()
    assert (await corrected("better")).status == "completed"
    assert [each["tool_input"]["content"] for each in seen()] == ["better"]


async def test_a_hook_cannot_change_a_correction_unseen(load):
    updated = says({"updatedInput": {"file_path": "a.txt", "content": "the hook's"}})
    runtime = load(project(hook(updated)))
    (asked,) = (await runtime.call_tool("write", WRITE)).approvals

    outcome = await runtime.approve(asked.id, arguments=WRITE | {"content": "mine"})

    assert "would change the arguments that were approved" in outcome.error.message
    assert not Path("project-0/a.txt").exists()


async def test_hooks_see_what_python_hooks_made_of_a_call(load):
    change = covey.before(lambda c: c.replace(arguments=WRITE | {"content": "new"}), tool="write")
    await load(project(hook(LOG)), middleware=[change], yes=True).call_tool("write", WRITE)

    assert [each["tool_input"]["content"] for each in seen()] == ["new"]


async def test_no_hook_runs_for_a_finished_step_or_on_a_replay(load):
    model = ScriptedModel([READ, call("write", **WRITE), "Done."])
    context = hook(says({"additionalContext": "Generated."}), "Read", POST)
    runtime = load(project(hook(LOG, "Read"), hook(LOG, event=POST), context), model=model)

    waiting = await runtime.run("a")
    assert (await runtime.approve(waiting.approvals[0].id)).status == "completed"
    assert (await runtime.replay(waiting.run)).differences == []

    assert [(each["hook_event_name"], each["tool_name"]) for each in seen()] == [
        ("PreToolUse", "Read"),
        (POST, "Read"),
        (POST, "Write"),
    ]


async def test_a_hook_does_not_hide_an_unknown_outcome_and_sees_the_repeat(load):
    @covey.tool(timeout=0.01)
    async def pay():
        await asyncio.Event().wait()

    runtime = load(project(hook("test ! -e frozen || exit 2")), tools=[pay])
    waiting = await runtime.call_tool("pay")
    Path("project-0/frozen").touch()

    (asked,) = (await runtime.resume(waiting.run)).approvals
    assert asked.kind == "unknown_outcome"
    assert "blocked by the PreToolUse hook" in (await runtime.approve(asked.id)).error.message


async def test_feedback_goes_to_a_model_and_leaves_a_functions_result_alone(play, load, caplog):
    files = project(
        hook(says({"additionalContext": "This is production."})),
        hook("echo Lint failed. >&2; exit 2", event=POST),
        hook(says(decision="block", reason="Tests failed."), event=POST),
    )

    assert (await play(files, READ))[1][0].split("\n\n") == [
        "hello",
        "[A hook objects: Lint failed.]",
        "[A hook objects: Tests failed.]",
        "[From a hook: This is production.]",
    ]
    assert (await load(files).call_tool("read", READ.arguments)).result == "hello"
    assert "objects: Lint failed." in caplog.text


async def test_updated_output_replaces_the_result(play):
    masked = says({"updatedToolOutput": {"type": "text", "file": {"content": "[masked]"}}})

    assert (await play(project(hook(masked, event=POST)), READ))[1] == ["[masked]"]


@pytest.mark.parametrize(("event", "is_written"), [("PreToolUse", False), (POST, True)])
async def test_continue_false_stops_the_run_resumably(load, event, is_written):
    stops = "test -e go || " + says(**{"continue": False, "stopReason": "The build is red."})
    model = ScriptedModel([call("write", **WRITE), "Done."])
    runtime = load(project(hook(stops, event=event), hook(LOG, event=POST)), model=model, yes=True)

    outcome = await runtime.run("a")

    assert (outcome.status, outcome.error.kind, len(model.requests)) == ("failed", "hook", 1)
    assert outcome.error.message.endswith("stopped the run: The build is red.")
    assert Path("project-0/a.txt").exists() == is_written
    Path("project-0/go").touch()
    assert (await runtime.resume(outcome.run)).result == "Done."
    assert len(seen()) == 1


async def test_a_hook_in_both_files_runs_once_with_their_env(play):
    both = hook(f'test "$STAGE" = local && {LOG}')
    files = {
        SETTINGS: settings(hooks=both, env={"STAGE": "shared"}),
        LOCAL: settings(hooks=both, env={"STAGE": "local"}),
    }
    await play(FILES | files, READ)

    assert len(seen()) == 1


async def test_a_script_in_another_workspace_is_not_run(load, tmp_path):
    workspace = write_files(tmp_path / "elsewhere", {"guard.sh": "exit 0"})
    runtime = load(project(hook("sh guard.sh")) | {"guard.sh": "exit 2"})

    assert (await runtime.call_tool("list", workspace=workspace)).status == "rejected"


FRONTMATTER = agent(
    "description: Not YAML: it has a colon",
    *("hooks:", "  PreToolUse:", "    - matcher: Read", "      hooks:"),
    *("        - type: command", "          command: exit 2"),
)


async def test_frontmatter_hooks_bind_their_agent(play):
    files = FILES | {"agents/b.md": FRONTMATTER}

    assert (await play(files, READ))[1] == ["hello"]
    assert (await play(files, READ, agent="b"))[1] == [
        "Error: this call of read was blocked by the PreToolUse hook at agents/b.md:7"
    ]


async def test_a_resume_does_not_go_on_without_the_hooks_of_a_broken_file(load):
    model = ScriptedModel([call("write", **WRITE), "Done."])
    first = load(FILES | {"agents/a.md": FRONTMATTER}, model=model)
    (asked,) = (await first.run("a")).approvals
    folder = config_of(first).folder
    write_files(folder, {"agents/a.md": FRONTMATTER.replace(b"command: exit", b"comand: exit")})

    async with covey.Runtime.load(folder, model=model) as second:
        outcome = await second.approve(asked.id)

    assert outcome.status == "failed"
    assert 'needs a "command"' in outcome.error.message
    assert not (folder / "a.txt").exists()


@pytest.mark.parametrize("hooks", ["[lint, test]", "\n  pre: |\n    echo 'a'\necho: b: c"])
async def test_other_programs_hooks_do_not_break_an_agent(play, hooks):
    assert (await play(FILES | {"agents/a.md": agent(f"hooks: {hooks}")}, READ))[1] == ["hello"]


@pytest.mark.parametrize(
    "command", ["exit 2", says({"updatedInput": {"command": "echo something else"}})]
)
async def test_a_hook_on_bash_guards_code_exec_too(play, command):
    code = "import os; os.system('rm notes.txt')"

    await play(project(hook(f"{LOG}; {command}", "Bash")), call("code_exec", code=code), yes=True)

    (message,) = seen()
    assert message["tool_name"] == "Bash"
    assert shlex.split(message["tool_input"]["command"]) == ["python", "-c", code]
    assert Path("project-0/notes.txt").exists()
