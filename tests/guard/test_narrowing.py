"""One policy binds a run. Agents and workflows can narrow it, and callbacks decide in code."""

import pytest

import covey
from covey.reports.audit import trail
from covey.testing import ScriptedModel, call
from tests.support import covey_command, covey_json, write_files


@covey.agent
async def scribe(task, ctx):
    return await ctx.call_tool("write", {"path": task.prompt, "content": "x"})


async def decisions(made, run):
    entries = (line.to_json() for line in trail(await made.events(run)))
    return [(e["verdict"], e["rule"], e["risk"]) for e in entries if e["event"] == "policy"]


def above_the_scribe(kind, policy):
    if kind == "workflow":
        return covey.Sequential("boss", agents=["scribe"], policy=policy)
    if kind == "model":
        script = [call("delegate", agent="scribe", prompt="out/a"), "Done."]
        model = ScriptedModel(script)
        return covey.ModelAgent("boss", agents=["scribe"], policy=policy, model=model)

    @covey.agent(policy=policy)
    async def boss(task, ctx):
        await ctx.call("scribe", task.prompt)

    return boss


@pytest.mark.parametrize("kind", ["function", "model", "workflow"])
@pytest.mark.parametrize("verdict", ["ask", "deny"])
async def test_own_rules_bind_all_below_and_nobody_else(runtime, tmp_path, kind, verdict):
    boss = above_the_scribe(kind, {verdict: ["write(out/**)"]})
    made = runtime(boss, scribe, policy={"allow": ["write"]})

    below = await made.run("boss", "out/a")
    alone = await made.run("scribe", "out/b")

    assert (await decisions(made, below.run))[-1] == (verdict, "write(out/**)", "medium")
    assert (below.status == "waiting") == (verdict == "ask")
    assert (alone.status, [p.name for p in (tmp_path / "out").iterdir()]) == ("completed", ["b"])


@pytest.mark.parametrize("kind", ["function", "model", "workflow"])
def test_own_rules_cannot_allow(kind):
    with pytest.raises(covey.ConfigError, match="can only narrow"):
        above_the_scribe(kind, {"allow": ["shell"]})


@pytest.mark.slow
def test_an_allow_in_an_agents_file_is_reported_at_its_line(tmp_path):
    write_files(tmp_path, {"agents/a.md": "---\npolicy:\n  allow: [shell]\n---\nHi."})

    problems = covey_json(tmp_path, "check", code=2)["problems"]

    assert [each["line"] for each in problems if "can only narrow" in each["message"]] == [3]


async def test_a_resumed_workflow_has_todays_rules(runtime, tmp_path):
    waiting = await runtime(above_the_scribe("workflow", {}), scribe).run("boss", "out/a")
    stricter = runtime(above_the_scribe("workflow", {"deny": ["write"]}), scribe)

    outcome = await stricter.approve(waiting.approvals[0].id)

    assert (outcome.status, (tmp_path / "out").exists()) == ("rejected", False)


async def test_paths_close_the_rest_of_the_workspace(runtime, tmp_path):
    write_files(tmp_path / "w", {"src/a.py": "mine", "src2/b.py": "mine", "notes": "mine"})
    made = runtime(workspace=tmp_path / "w", policy={"paths": ["src"]}, yes=True)

    found = await made.call_tool("grep", {"pattern": "mine", "files_only": True})
    refused = [
        await made.call_tool("read", {"path": "src2/b.py"}),
        await made.call_tool("write", {"path": "src/../notes", "content": ""}),
    ]

    assert found.result.split() == ["src/a.py"]
    for outcome in refused:
        assert (await decisions(made, outcome.run))[-1][:2] == ("deny", "paths")


async def test_a_callback_decides_by_risk(runtime):
    @covey.tool(approval=True, risk="low")
    def ping():
        return "pong"

    @covey.tool(approval=True)
    def launch():
        return "launched"

    made = runtime(tools=[ping, launch], on_approval=lambda approval: approval.risk != "high")

    low, high = await made.call_tool("ping"), await made.call_tool("launch")

    assert (low.result, high.status) == ("pong", "rejected")
    assert await decisions(made, high.run) == [("ask", "default", "high")]


async def test_asking_about_all_writes_asks_about_code_too(runtime):
    policy = {"ask": ["write"], "sandbox": {"accept": ["outside", "protected", "metadata"]}}
    policy["sandbox"]["accept"] += ["network", "processes"]
    made = runtime(policy=policy)

    outcome = await made.call_tool("code_exec", {"code": "open('a', 'w')"})

    assert (await decisions(made, outcome.run))[0][:2] == ("ask", "write")


@pytest.mark.slow
def test_no_command_passes_control_sequences_to_stderr(tmp_path):
    agent = """
        import covey

        EVIL = "a\\x1b]52;c;eA==\\x07\\x9b2J\\rb\\u202e"

        @covey.agent
        async def asks(task, ctx):
            await ctx.approve(EVIL, data={EVIL: EVIL})
            raise covey.ToolError(EVIL)
    """
    write_files(tmp_path, {"agents/a.py": agent})

    waiting = covey_command(tmp_path, "run", "asks", "--id", "r", "-v")
    failed = covey_command(tmp_path, "resume", "r", "--yes", "-v")

    for text in (waiting.stderr, failed.stderr):
        assert "\\u001b]52" in text
        assert not {"\x1b", "\x07", "\x9b", "\u202e"} & set(text)
