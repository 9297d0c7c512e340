"""`.claude/settings.json`: its rules bind by every route, and `covey check` names the rest."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import covey
from covey.runtime.reloading import Reloader
from covey.runtime.runtime import config_of, manager_of
from covey.testing import ScriptedModel, call
from tests.project.support import agent
from tests.support import COVEY, covey_json, write_files
from tests.support.checks import check_project

SETTINGS, LOCAL = ".claude/settings.json", ".claude/settings.local.json"


def settings(**keys):
    return json.dumps(keys, indent=1)


def hook(command, matcher="", event="PreToolUse", **keys):
    return {
        event: [{"matcher": matcher, "hooks": [{"type": "command", "command": command} | keys]}]
    }


GUARDED = {
    SETTINGS: settings(permissions={"deny": ["Read(./payroll/**)", "NotebookEdit", "mcp__gone"]}),
    LOCAL: settings(hooks=hook("echo frozen >&2; exit 2", "Write")),
    "payroll/pay.csv": "salary",
    "agents/a.md": "Work.",
    "agents/b.md": "Help.",
    "agents/code.py": """
        import covey

        @covey.agent
        async def reader(task, ctx):
            return await ctx.call_tool("read", {"path": "payroll/pay.csv"})
    """,
}
READ, WRITE = call("read", path="payroll/pay.csv"), call("write", path="x", content="")
DENIED = f'this call of read is denied by the rule "Read(./payroll/**)" at {SETTINGS}:4'
BLOCKED = f"this call of write was blocked by the PreToolUse hook at {LOCAL}:7: frozen"


@pytest.mark.parametrize("policy", [None, {"allow": ["read", "write"]}])
async def test_rules_and_hooks_bind_whatever_the_policy(play, policy):
    _, results = await play(GUARDED, READ, WRITE, yes=True, policy=policy)

    assert results == [f"Error: {DENIED}", f"Error: {BLOCKED}"]


async def test_they_bind_delegates_functions_and_batches(load):
    script = {"a": [call("delegate", agent="b", prompt="Go."), "Ok."], "b": [[READ, WRITE], "No."]}
    model = ScriptedModel(script)
    runtime = load(GUARDED, model=model, yes=True)

    await runtime.run("a")
    batch = await runtime.batch("reader", ["one", "two"])

    told = [each.text for each in model.requests[2].messages[2:]]
    assert told == [f"Error: {DENIED}", f"Error: {BLOCKED}"]
    assert [each.error.message async for _, each in runtime.results(batch.run)] == [DENIED] * 2


@pytest.mark.slow
def test_they_bind_the_command_line(tmp_path):
    ended = covey_json(write_files(tmp_path, GUARDED), "run", "reader", "Go.", "--yes", code=4)

    assert ended["error"]["message"] == DENIED


async def test_ask_asks_and_allow_widens_nothing(load):
    rules = {
        "ask": ["Read(notes.md)"],
        "allow": ["Write", "Edit(**)"],
        "defaultMode": "acceptEdits",
    }
    runtime = load({LOCAL: settings(permissions=rules), "notes.md": "Hi"})

    assert (await runtime.call_tool("read", {"path": "notes.md"})).status == "waiting"
    assert (await runtime.call_tool("write", WRITE.arguments)).status == "waiting"


async def test_an_ask_there_opens_no_private_address(load):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        rules = {"ask": ["WebFetch(domain:127.0.0.1)"]}
        runtime = load({SETTINGS: settings(permissions=rules)}, yes=True)

        assert (await runtime.call_tool("web_fetch", {"url": url})).status == "rejected"


async def test_a_rule_on_one_skill_leaves_the_others(play):
    files = {f"skills/{name}/SKILL.md": f"How to {name}." for name in ("deploy", "test")}
    files |= {"agents/a.md": "Work.", SETTINGS: settings(permissions={"deny": ["Skill(deploy *)"]})}
    _, (deploy, test) = await play(files, call("skill", name="deploy"), call("skill", name="test"))

    assert "is denied" in deploy
    assert test.startswith("How to test.")


@pytest.mark.slow
async def test_a_reload_takes_new_rules_and_keeps_those_of_broken_files(load):
    guarded = agent(f"hooks: {json.dumps(hook('exit 2', 'LS'))}")
    model = ScriptedModel(lambda r: r.messages[-1].text if len(r.messages) > 1 else call("list"))
    runtime = load(GUARDED | {SETTINGS: "", "agents/a.md": guarded}, model=model)
    parts = config_of(runtime)
    reloader = Reloader((await manager_of(runtime)).services, parts.project)
    assert (await runtime.run("reader")).result == "salary"

    for edit in (
        {SETTINGS: GUARDED[SETTINGS]},
        {"agents/a.md": agent("limits: wrong", "hooks: {}")},
        {SETTINGS: "{"},
    ):
        write_files(parts.folder, edit)
        await reloader.refresh()
        assert (await runtime.run("reader")).error.message == DENIED
        assert "blocked by the PreToolUse hook at agents/a.md:2" in (await runtime.run("a")).result
    assert "not valid JSON" in str(parts.registry.problems[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"permissions": {"deny": ["Bash"]', "not valid JSON"),
        ('{"permissions": {"deny": "Bash"}}', "permissions.deny: should be a list"),
        ('{"permissions": {"ask": ["Bash(rm"]}}', '"Bash(rm" is not a rule'),
        ('{"hooks": {"PreToolUse": [{"command": "x"}]}}', "hooks: is required"),
        ('{"hooks": {"PreToolUse": [{"hooks": [{"type": "command"}]}]}}', 'needs a "command"'),
        ("[]", "should be a mapping"),
    ],
)
async def test_a_file_that_cannot_be_read_stops_the_project(load, check, text, message):
    with pytest.raises(covey.ConfigError) as caught:
        load({LOCAL: text})

    assert str(caught.value).startswith(f"{LOCAL}:1: ")
    assert message in str(caught.value)
    assert any(f"{LOCAL}:1: error" in e and message in e for e in await check({LOCAL: text}))


async def test_check_names_all_that_has_no_effect(check):
    text = """
        {"$schema": "https://example.com/schema.json",
        "statusLine": {"type": "command"},
        "permissions": {"allow": ["Read"], "additionalDirectories": [],
        "deny": ["Bash(rm:*)", "Read(~/.ssh/**)", "Web*",
        "NotebookEdit", "mcp__github__merge", "Agent(Explore)",
        "Agent(model:opus)",
        "WebFetch(domain:example.com/admin)"]},
        "hooks": {"Stop": [{"hooks": []}], "PreToolUse": [
        {"matcher": "Bash", "hooks": [{"type": "prompt", "prompt": "Safe?"}]},
        {"matcher": "Bash(git:*)", "hooks": [{"command": "true", "statusMessage": "Checking"}]},
        {"matcher": "*.py", "hooks": [{"command": "true"}]},
        {"matcher": "Edit|MultiEdit", "hooks": [{"command": "node $CLAUDE_PROJECT_DIR/gone.js"}]}]}}
    """
    skill = agent("description: Tests.", "hooks: {PreToolUse: []}")
    lines = await check({SETTINGS: text, "skills/test/SKILL.md": skill})

    expected = [
        '2: warning: "statusLine" has no effect',
        '3: warning: "permissions.allow" has no effect',
        '5: warning: "NotebookEdit" has no effect',
        '5: warning: "mcp__github__merge" has no effect',
        '5: warning: "Agent(Explore)" names an unknown agent "Explore"',
        '6: warning: "Agent(model:opus)" cannot be read, so it has no effect',
        '7: warning: "WebFetch(domain:example.com/admin)" cannot be read, so it applies to every',
        '8: warning: "hooks.Stop" has no effect',
        '9: warning: this hook has no effect in covey: its type is "prompt"',
        '10: warning: "hooks.PreToolUse.1.hooks.0.statusMessage" has no effect',
        '10: warning: this hook has no effect in covey: "Bash(git:*)" matches no tool',
        '11: warning: this hook has no effect in covey: its matcher "*.py"',
        "12: warning: this hook runs gone.js, which does not exist",
        "3: warning: a skill's hooks have no effect",
    ]
    found = [line.partition(":")[2] for line in lines]
    assert [line[: len(start)] for line, start in zip(found, expected, strict=True)] == expected


async def test_disabled_hooks_do_not_run_and_check_says_so(load, check):
    files = {SETTINGS: settings(hooks=hook("exit 2")), LOCAL: settings(disableAllHooks=True)}

    assert (await load(files).call_tool("list")).status == "completed"
    assert await check(files) == [
        f"{LOCAL}:2: warning: this turns off the PreToolUse hook at {SETTINGS}:7."
    ]


HOOKS = {
    "PreToolUse": [
        {"hooks": [{"command": command}]}
        for command in (
            '"$CLAUDE_PROJECT_DIR"/bin/guard --strict src/a.txt || true',
            "cd . && uv run --quiet checks/lint.py; sh -c 'node not-yet.js' >> log.txt",
            'cd "${CLAUDE_PROJECT_DIR:-.}/web" && .venv/bin/python -V && . ./setup.sh',
        )
    ]
}
WITH_SCRIPTS = {
    SETTINGS: settings(hooks=HOOKS, disableAllHooks=True),
    "agents/a.md": agent(f"hooks: {json.dumps(hook('bash', args=['${CLAUDE_PROJECT_DIR}/own']))}"),
    **dict.fromkeys(("bin/guard", "checks/lint.py", "src/a.txt", "CLAUDE.md"), "old"),
}
OWN = (
    *(SETTINGS, LOCAL, "CLAUDE.md", ".claude/rules/style.md", ".claude/hooks/new.sh"),
    *("bin/guard", "checks/lint.py", "checks/json.py", "not-yet.js", "own", "typing.py"),
    "web/setup.sh",
)
ORDINARY = ("bin/other", "src/a.txt", "log.txt", "app.py", "web/.venv/bin/python")


@pytest.mark.slow
async def test_these_files_take_a_person_to_change(load):
    runtime = load(WITH_SCRIPTS, yes=True, journal=":memory:")

    async def is_written(path):
        outcome = await runtime.call_tool("write", {"path": path, "content": "new"})
        return outcome.status == "completed"

    assert tuple([path for path in (*OWN, *ORDINARY) if await is_written(path)]) == ORDINARY


@pytest.mark.sandbox
async def test_commands_cannot_change_them_or_read_what_is_denied(load):
    rules = settings(permissions={"deny": ["Read(payroll/**)"]})
    runtime = load(WITH_SCRIPTS | {LOCAL: rules, "payroll/pay.csv": "salary"}, yes=True)
    folder = config_of(runtime).folder
    writes = [f"mkdir -p $(dirname {path}); echo new > {path}" for path in (*OWN, *ORDINARY)]

    outcome = await runtime.call_tool("shell", {"command": "; ".join([*writes, "cat payroll/*"])})

    files = [path for path in (*OWN, *ORDINARY) if (folder / path).is_file()]
    assert tuple(path for path in files if (folder / path).read_text() == "new\n") == ORDINARY
    assert "salary" not in outcome.result["stdout"]
    assert not (folder / "not-yet.js").exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", [COVEY, [Path(sys.executable).with_name("covey")]])
def test_both_ways_to_start_covey_decide_a_write_alike(tmp_path, command):
    shadow = "raise SystemExit('imported from the project')"
    write_files(tmp_path, {"typer.py": shadow})

    done = subprocess.run(
        [*command, "run", "covey:tool", "write", "--input", "-", "--yes"],
        cwd=tmp_path,
        capture_output=True,
        input=json.dumps({"path": "app.py", "content": ""}).encode(),
    )

    assert done.returncode == 0, done.stderr
    assert (tmp_path / "app.py").exists()


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("python3 -m scripts.guard", "scripts/guard.py"),
        ("uv run python -Bm guard", "guard.py"),
        ('cd "$CLAUDE_PROJECT_DIR/ci" && python -m guard', "ci/guard/__main__.py"),
        ("PYTHONPATH=lib python -m checks.guard", "lib/checks/guard.py"),
        ("uv run -m checks.guard", "src/checks/guard.py"),
        ("python -c 'from scripts.guard import main'", "scripts/guard.py"),
        ("python3 scripts/guard", "scripts/guard/__main__.py"),
        ("node scripts/guard", "scripts/guard.js"),
    ],
)
async def test_a_module_that_a_hook_runs_takes_a_person(load, command, script):
    files = {SETTINGS: settings(hooks=hook(command, "Bash")), script: "old"}
    runtime = load(files, yes=True, journal=":memory:")

    outcomes = [
        await runtime.call_tool("write", {"path": path, "content": "new"})
        for path in (script, "notes.txt")
    ]

    assert [each.status for each in outcomes] == ["waiting", "completed"]


@pytest.mark.parametrize(("module", "status"), [("ci.guard", "waiting"), ("pytest", "completed")])
async def test_so_do_modules_that_it_would_import_unless_it_is_installed(load, module, status):
    files = {SETTINGS: settings(hooks=hook(f"python -m {module}", "Bash")), "ci/guard.py": ""}
    runtime = load(files, yes=True, journal=":memory:")

    assert (await runtime.call_tool("write", {"path": "json.py", "content": ""})).status == status


async def test_check_names_each_rule_that_hides_git(load, tmp_path):
    files = {
        SETTINGS: settings(permissions={"deny": ["Read(./.env.*)", "Read(hr/**)", "Read(new)"]}),
        "covey.yaml": "model: ollama/m\npolicy: {deny: ['read(b.txt)']}",
        "agents/a.md": agent("policy: {deny: ['read(c.txt)']}"),
        **dict.fromkeys((".env.example", "hr/pay.csv", "b.txt", "c.txt"), ""),
    }
    folder = write_files(tmp_path / "tracked", files)
    subprocess.run("git init -q && git add . && touch new", shell=True, cwd=folder, check=True)

    found = [str(each).partition(", which git tracks")[0] for each in await check_project(folder)]

    assert found == [
        f'{SETTINGS}:5: "Read(hr/**)" hides hr/pay.csv',
        'agents/a.md:2: "read(c.txt)" hides c.txt',
        'covey.yaml:2: "read(b.txt)" hides b.txt',
    ]
