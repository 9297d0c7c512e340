import re
import sys

import pytest

import covey
from covey.project.importers.tool_names import MAPPING
from covey.testing import ScriptedModel, call
from tests.guard.sandbox.conftest import UNCONFINED
from tests.project.support import agent
from tests.support import ROOT, write_files
from tests.tools.web.sites import serving

SERVERS = {".mcp.json": '{"gh": {"command": "x"}, "my.docs/v2": {"command": "x"}}'}
OPEN = {"yes": True, "policy": {"sandbox": UNCONFINED}}


@pytest.mark.parametrize(
    ("written", "tools"),
    [
        ("Read, LS, MultiEdit, WebFetch, TodoWrite", "read list edit web_fetch todowrite"),
        ("Read Grep Bash(git diff:*)", "read grep shell"),
        ("[Agent(a, b), Read]", "delegate read"),
        ("Task, Bash, BashOutput, KillShell", "delegate shell"),
        ("['web/fetch', 'execute/runInTerminal', 'read/readFile']", "web_fetch shell read"),
        ("['edit/*', 'web', 'run_in_terminal']", "write edit web_fetch web_search shell"),
        ("['read/problems', 'runTests', 'NotebookEdit', 'vscode/runCommand', 'all']", ""),
        ("mcp__gh__list__all, mcp__gh, gh/get, gh__put", "gh.list__all gh.* gh.get gh.put"),
        ("mcp__my_docs_v2__find, my.docs/v2/*", "my.docs/v2.find my.docs/v2.*"),
        ("web/search, todo/create, vscode/terminal, edit/createDirectory", ""),
        ("Bash(a | b), Read(//etc/**), Write(), Grep(src", ""),
    ],
)
async def test_names(listed, written, tools):
    agents = await listed(SERVERS | {"agents/a.md": agent(f"tools: {written}")})
    assert agents["a"]["tools"] == tools.split()


async def test_edit_can_create_files_only_where_copilot_says_so(listed):
    names = ["agents/a.md", "agents/b.agent.md", ".github/agents/c.md"]
    agents = await listed(dict.fromkeys(names, agent("tools: [edit]")))
    assert [agents[name]["tools"] for name in "abc"] == [["edit"], *[["write", "edit"]] * 2]


async def test_the_projects_own_names_come_first(listed):
    def fetch():
        """Ours."""

    files = {
        "tools/own.py": "import covey\n@covey.tool\ndef search(): ...",
        ".mcp.json": '{"web": {"command": "x"}}',
        "agents/a.md": agent("tools: search, fetch, web, web/fetch"),
    }
    agents = await listed(files, tools=iter([fetch]))
    assert agents["a"]["tools"] == ["search", "fetch", "web", "web.fetch"]


async def test_a_tool_in_a_broken_file_is_not_taken_for_another(refusal):
    files = {
        "tools/own.py": "import absent\ndef search(): ...",
        "agents/a.md": agent("tools: search"),
    }
    assert (await refusal(files)).startswith("tools/own.py:1: ")


def test_the_mapping_is_published():
    page = (ROOT / "docs/existing-files.md").read_text(encoding="utf-8")
    rows = [line.split("|")[1:3] for line in page.splitlines() if line.startswith("|")]
    published = [[" ".join(re.findall("`(.*?)`", cell)) for cell in row] for row in rows]
    assert [pair for pair in MAPPING.items() if list(pair) not in published] == []


@pytest.mark.slow
async def test_an_unknown_tool_is_warned_of_once_and_the_agent_runs_and_resumes(
    load, caplog, tmp_path
):
    server = f'{{command: "{sys.executable}", args: ["{ROOT}/tests/tools/mcp_server.py"]}}'
    files = {
        "covey.yaml": f"mcp_servers: {{calc: {server}}}",
        "agents/a.md": agent("tools: Write, Raed, mcp__gone__x, mcp__calc__launch, mcp__calc__add"),
    }
    model = ScriptedModel([*[call("write", path="x", content="")] * 2, "Done."])
    runtime = load(files, model=model)
    waiting = [await runtime.run("a") for _ in range(2)]

    assert [tool.name for tool in model.requests[0].tools] == ["write", "calc__add"]
    *early, late = caplog.messages
    assert early == [
        'agents/a.md:2: unknown tool "Raed". Did you mean "read"?',
        'agents/a.md:2: unknown tool "gone.x". There is no MCP server called "gone".',
    ]
    assert late.startswith('agent "a": unknown tool "calc.launch".')
    (tmp_path / "project-0/agents/a.md").unlink()
    async with covey.Runtime.load(tmp_path / "project-0", model=model) as later:
        assert (await later.approve(waiting[0].approvals[0].id)).result == "Done."


@pytest.mark.slow
async def test_a_misspelt_tool_of_the_project_or_its_server_stops_the_agent(load):
    server = f'{{command: "{sys.executable}", args: ["{ROOT}/tests/tools/mcp_server.py"]}}'
    files = {
        "covey.yaml": f"mcp_servers: {{calc: {server}}}",
        "tools/shop.py": "import covey\n@covey.tool\ndef refund() -> None: ...",
        "agents/a.md": agent("tools: [refnd]"),
        "agents/b.md": agent("tools: [calc.verdit]"),
    }
    runtime = load(files, model=(model := ScriptedModel()))

    with pytest.raises(covey.ConfigError, match=r'a\.md:2: unknown tool "refnd". Did you mean'):
        await runtime.run("a")
    assert 'Did you mean "calc.verdict"?' in (await runtime.run("b")).error.message
    assert model.requests == []


async def test_unknown_tools_with_the_same_advice_share_a_warning(check):
    line = "tools: [runTests, a.b.c/x, raed, vscode/openPanel, a.b.c/y, Skill, read/problems]"
    lines = await check({"agents/a.agent.md": agent(line)})
    assert [each.removeprefix("agents/a.agent.md:2: warning: ") for each in lines[1:]] == [
        'unknown tools "runTests", "vscode/openPanel", "read/problems".',
        'unknown tools "a.b.c.x", "a.b.c.y". There is no MCP server called "a.b.c".',
        'unknown tool "raed". Did you mean "read"?',
        'unknown tool "skill". The project has no skills.',
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("written", "count"), [("my.old.docs/*", 2), ("my.old.docs/first", 1)])
async def test_a_servers_name_may_have_dots(play, check, written, count):
    server = f'{{command: "{sys.executable}", args: ["{ROOT}/tests/tools/mcp_old_server.py"]}}'
    files = {
        "covey.yaml": f"mcp_servers: {{my.old.docs: {server}}}",
        "agents/a.md": agent(f"tools: [{written}]"),
    }
    offered = (await play(files))[0].tools
    _, (result,) = await play(files, call(offered[0].name), yes=True)
    assert (len(offered), result.split()[0]) == (count, "first")
    assert [line for line in await check(files) if line.startswith("agents/")] == []


@pytest.mark.slow
async def test_a_scope_allows_its_commands_and_no_others(play):
    commands = ["echo a", "pwd", "ls", "echo a; ls", "echo $(ls)", "echo a > b", "env echo a"]
    files = {"agents/a.md": agent("tools: Bash(echo:*, pwd)")}

    _, results = await play(files, *(call("shell", command=each) for each in commands), **OPEN)

    refusal = "Error: this call is denied, since a has only shell(echo *), shell(pwd)"
    assert [each == refusal for each in results] == [False] * 2 + [True] * 5


async def test_a_scope_spares_no_question(load):
    model = ScriptedModel([call("write", path="out/a", content="")])
    runtime = load({"agents/a.md": agent("tools: Write(out/**)")}, model=model)
    assert (await runtime.run("a")).status == "waiting"


async def test_a_scope_is_about_one_tool_and_the_bare_name_lifts_it(play):
    files = {"agents/a.md": agent("tools: Write(/out/**), Edit, Read(x), Read"), "b": "old"}
    calls = [call("write", path=path, content="") for path in ("out/a", "out/../b")]
    calls += [call("edit", path="b", old="old", new="new"), call("read", path="b")]

    _, results = await play(files, *calls, yes=True)

    assert ["denied" in each for each in results] == [False, True, False, False]
    assert results[-1] == "new"


async def test_a_space_does_not_part_a_tool_from_its_pattern(play):
    files = {"agents/a.md": agent("tools: Read (a)"), "a": "One.", "b": "Two."}
    _, results = await play(files, *(call("read", path=name) for name in "ab"))
    assert results == ["One.", "Error: this call is denied, since a has only read(a)"]


@pytest.mark.slow
async def test_a_pattern_on_a_server_binds_its_tools(play):
    server = f'{{command: "{sys.executable}", args: ["{ROOT}/tests/tools/mcp_server.py"]}}'
    files = {
        "covey.yaml": f"mcp_servers: {{calc: {server}}}",
        "agents/a.md": agent("tools: calc(x)"),
    }
    _, (result,) = await play(files, call("calc__add", a=1, b=2))
    assert result == "Error: this call is denied, since a has only calc.*(x)"


async def test_a_search_follows_no_link_out_of_the_scope(play, tmp_path):
    folder = write_files(tmp_path / "project-0", {"src/a": "Word.", "other/b": "Word."})
    (folder / "src/file").symlink_to("../other/b")
    (folder / "src/folder").symlink_to("../other")
    calls = call("grep", pattern="Word", path="src"), call("glob", pattern="folder/*", path="src")

    _, (lines, paths) = await play({"agents/a.md": agent("tools: Grep(src), Glob(src)")}, *calls)

    assert lines == "src/a:1:Word.\n[left out paths that the policy restricts: 1]"
    assert paths.startswith("[no files match")


@pytest.mark.parametrize(
    ("written", "denied"),
    [
        ("Edit(out/**)", ["out/a.md"]),
        ("Write(*.md)", ["a.md", "out/a.md"]),
        ("Write(/*.md)", ["a.md"]),
        ("Write(**/*.{md,txt})", ["a.md", "out/a.md", "b.txt"]),
        ("[Write(/*.{md,txt})]", ["a.md", "b.txt"]),
    ],
)
async def test_a_disallowed_path_is_closed_as_its_author_meant(play, written, denied):
    paths = ["a.md", "out/a.md", "b.txt", "c"]
    calls = [call("write", path=path, content="") for path in paths]
    files = {"agents/a.md": agent(f"disallowedTools: {written}")}

    _, results = await play(files, *calls, yes=True)

    assert ["denied" in each for each in results] == [path in denied for path in paths]


async def test_a_redirect_does_not_leave_the_scope(play):
    with serving() as site, serving() as other:
        files = {"agents/a.md": agent(f"tools: WebFetch(domain:127.0.0.1:{site.port})")}
        urls = [site.put("Hi"), site.redirect("/away", other.put("There"))]
        calls = [call("web_fetch", url=url) for url in urls]

        _, (here, away) = await play(files, *calls, policy={"allow": [site.rule, other.rule]})

    assert (here, other.connections) == ("Hi", 0)
    assert "outside the rule" in away


@pytest.mark.parametrize(
    "line", ["tools: Agent(b), Write(out/**)", "disallowedTools: Write, Edit, Bash, Agent(c)"]
)
async def test_an_agents_tools_say_nothing_of_its_delegates(load, tmp_path, line):
    files = {"agents/a.md": agent(line), "agents/b.md": "Write.", "agents/c.md": "Idle."}
    script = {
        "a": [[call("delegate", agent=name, prompt="Go.") for name in "bc"], "Done."],
        "b": [call("write", path="x", content="Hi"), "Written."],
    }
    model = ScriptedModel(script)

    await load(files, model=model, yes=True).run("a")

    model.assert_done()
    assert (tmp_path / "project-0/x").read_text() == "Hi"
    assert [each.is_error for each in model.requests[-1].messages[-2:]] == [False, True]


async def test_disallowed_tools(play, caplog):
    line = "disallowedTools: Write Edit, memory_*, Bash(rm:*), Read(~/x), Wirte, mcp__gh"
    calls = call("shell", command="ls; rm x"), call("write", path="x", content="")

    request, (removed, written) = await play({"agents/a.md": agent(line)}, *calls, **OPEN)

    names = {tool.name for tool in request.tools}
    assert names.isdisjoint(["write", "edit", "read", "memory_put"])
    assert 'denied by the rule "shell(rm *)" of a' in removed
    assert 'unknown tool "write"' in written
    assert "so all of read is disallowed" in caplog.messages[0]
    assert caplog.messages[1:] == ['agents/a.md:2: unknown tool "Wirte". Did you mean "write"?']


@pytest.mark.parametrize(
    ("lines", "lacks"),
    [
        (["tools: All tools"], ""),
        (["tools: all tools except Bash"], "shell code_exec"),
        (["disallowedTools: Bash(*)"], "shell code_exec"),
        (["disallowedTools: Bash(rm:*)"], ""),
        (["disallowedTools: shell"], "shell"),
        (["tools: '*, code_exec'", "disallowedTools: Bash"], "shell"),
        (["tools: '*, code_exec'", "disallowedTools: Bash, code_exec"], "shell code_exec"),
        (["readOnly: yes"], "write edit shell"),
        (["tools: All tools except Task, NotebookEdit, Write"], "delegate write"),
        (["tools: [All tools except Edit]", "disallowedTools: Grep, ExitPlanMode"], "edit grep"),
        (["description: a: b", "readonly: true", "permissionMode: default"], "write edit shell"),
        (["readonly: false", "arguments: [file]"], ""),
    ],
)
async def test_other_ways_to_go_without_a_tool(listed, check, lines, lacks):
    files = {"agents/a.md": agent(*lines), "agents/b.md": "Work."}
    a, b = ({*each["tools"]} for each in (await listed(files)).values())
    assert a == b - {*lacks.split()}
    assert [line for line in await check(files) if line.startswith("agents/")] == []


@pytest.mark.parametrize(
    "written",
    [
        "everything except Bash",
        "Read but not Write, Edit",
        "[Read, no Write, Edit]",
        "All tools except Bash(rm:*, Write",
    ],
)
async def test_a_tool_after_a_negation_is_never_given(refusal, written):
    message = await refusal({"agents/a.md": agent(f"tools: {written}")})
    assert message.startswith("agents/a.md:2: tools: cannot say ")


async def test_the_projects_own_tool_is_disallowed_whatever_its_name(listed):
    files = {
        "tools/own.py": "import covey\n@covey.tool\ndef SendMessage(): ...",
        "agents/a.md": agent("tools: Read, SendMessage", "disallowedTools: SendMessage"),
    }
    assert (await listed(files))["a"]["tools"] == ["read"]


@pytest.mark.sandbox
@pytest.mark.parametrize("line", ["disallowedTools: write, edit, shell", "permissionMode: plan"])
async def test_an_agent_that_may_not_write_cannot_by_running_code(play, tmp_path, line):
    calls = [call("code_exec", code=f"open('{name}', 'w')") for name in ("old", "new")]
    _, results = await play({"agents/a.md": agent(line), "old": "Kept."}, *calls)
    assert all("Read-only" in each or "Permission" in each for each in results)
    assert (tmp_path / "project-0/old").read_text() == "Kept."


async def test_python_takes_the_same_patterns(tmp_path):
    write_files(tmp_path, {"a": "One.", "b": "Two."})
    model = ScriptedModel([[call("read", path=name) for name in "ab"], "Done."])
    reader = covey.ModelAgent("r", tools=["read(a)", "g*"], disallowed_tools=["glob"], model=model)
    async with covey.Runtime([reader], journal=":memory:") as runtime:
        await runtime.run("r")

    assert [tool.name for tool in model.requests[0].tools] == ["read", "grep"]
    assert [each.is_error for each in model.requests[1].messages[-2:]] == [False, True]
    with pytest.raises(covey.ConfigError, match="one command's words"):
        covey.ModelAgent("r", tools=["shell(a | b)"])


async def test_claude_codes_own_agents_are_a_warning_and_widen_nothing(check, load):
    files = {
        "agents/a.md": agent("tools: Read, Agent(Explore, Plan)"),
        "agents/b.md": agent("tools: Agent(general-purpose)\ndisallowedTools: Agent(Explore)"),
        "agents/Plan.md": "Plan.",
    }
    model = ScriptedModel(["Done.", "Done."])
    runtime = load(files, model=model)
    for name in "ab":
        await runtime.run(name)

    a, b = model.requests
    assert (a.tools[-1].description.endswith("Agents:\n- Plan"), b.tools) == (True, ())
    lines = [line for line in await check(files) if line.startswith("agents/")]
    assert [line.partition(" is built into Claude Code")[0] for line in lines] == [
        'agents/a.md:2: warning: "Explore"',
        'agents/b.md:2: warning: "general-purpose"',
    ]
