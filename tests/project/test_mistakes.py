"""Each mistake in a project's files is refused with its file, its line and a remedy."""

import pytest

import covey
from tests.support import write_files

FINE = "import covey\n@covey.agent\ndef fine(task): return 'fine'\n"


def cases(*rows):
    return pytest.mark.parametrize(("text", "line", "remedy"), rows)


@cases(
    ("modle: a/b", 1, 'Did you mean "model"?'),
    ("model:lab/x", 1, "`key: value`"),
    ("model: 4", 1, "should be provider/model"),
    ("# ours\nmodel: gpt", 2, "should be provider/model"),
    ("model: a/b\nmodel: c/d", 2, "Remove one."),
    ('model: "a/b\nlimits: {}', 1, "Close the quote."),
    ("model: a/b\n---\nlimits: {}", 2, "Remove the --- line"),
    ("model: !!python/object:os.x a", 1, "Remove the tag"),
    ("limits:\n  iteration: 4", 2, 'Did you mean "iterations"?'),
    ("```yaml\nmodel: a/b\n```", 1, "Remove the ``` lines"),
    ("model:\xa0a/b\nlimits: {}", 2, "no-break spaces"),
    ("limits:\n\titerations: 4", 2, "spaces, not tabs"),
    ("limits:\n  timeout: 30s", 2, "without quotes or a unit"),
    ("limits:\n  timeout: .inf", 2, "finite"),
    ("budget:\n  usd: $2", 2, "without a currency"),
    ("budget:\n  tokens: 500,000", 2, "whole number"),
    ("policy:\n  deny: write", 2, "should be a list"),
    ("policy:\n  deny: [write\n  ask: []", 2, "Close the bracket."),
    ('policy:\n  deny:\n    - read\n    - "write(x"', 4, "such as write(out/**)"),
    ("providers:\n  lab:\n    api: openai", 3, "'chat', 'responses' or 'anthropic'"),
    ("mcp_servers:\n  a: {}", 2, "give either command"),
    ('journal: "C:\\data"', 1, "single quotes"),
    ("journal: ~no-such-user/j.db", 1, "Write it out in full."),
)
async def test_in_covey_yaml(refusal, text, line, remedy):
    message = await refusal({"covey.yaml": text})
    assert message.startswith(f"covey.yaml:{line}: ")
    assert remedy in message


@cases(
    ("", 1, "it is empty"),
    ('{/* one\ntwo */ "a": {"command" "x"}}', 2, "Check the commas"),
    ("{\n# ours\n}", 2, "Remove the comment."),
    ('{"mcpServers": {},\n"servers": {}}', 2, "Keep one list."),
    ('{"a": {"command": "x",\n"tools": ["one"]}}', 2, 'unknown key "tools"'),
    ("{'mcpServers': {}}", 1, "double quotes"),
    ('{"a": {\n"command": "C:\\python"}}', 2, "each backslash twice"),
    ('{"mcpServers":\n {"a":\n {"comand": "x"}}}', 3, 'Did you mean "command"?'),
    ('{\n"mcp_servers": {"a": {"command": "x"}}}', 2, 'Did you mean "mcpServers"?'),
    ('{"a": {"command": "x"},\n"a": {"command": "y"}}', 2, 'duplicate key "a". Remove one.'),
    ('{"a": {"command": "x",\n"timeout": 1e999}}', 2, "Write null."),
)
async def test_in_mcp_json(refusal, text, line, remedy):
    message = await refusal({".mcp.json": text})
    assert message.startswith(f".mcp.json:{line}: ")
    assert remedy in message


@pytest.mark.parametrize(
    "line", ["KEY hush-1", "KEY: hush-1", 'KEY="hush-1', "KEY=\u201chush-1\u201d", "sk-hush-1"]
)
async def test_in_dotenv_without_quoting_the_secret(refusal, line):
    message = await refusal({".env": f"A=1\n\n{line}\nB=2\n"})
    assert message.startswith(".env:3: should be NAME=value")
    assert "hush" not in message


@cases(
    ("", 1, "instructions"),
    ("---\ntools: read\nBody", 1, "Close it with ---"),
    ("---\ntool: read\n---\n", 2, 'Did you mean "tools"?'),
    ("---\ntools:read\n---\n", 2, "`key: value`"),
    ("---\ntools: {read: true}\n---\n", 2, "should be a list"),
    ("---\ndescription: Use when: asked\nlimits: {depth: 1\n---\n", 3, "Close the bracket."),
    ("---\ndescription: Use when:\nasked\nmaxTurns: many\n---\n", 4, "whole number"),
    ("---\nname: a\nbehavior: precis\n---\n", 3, 'Did you mean "precise"?'),
    ("---\nname: a\nmodel: qwen3\n---\n", 3, "provider/model"),
    ("---\noutput: {type: text}\n---\n", 2, "not a valid JSON Schema"),
    ("---\noutput: absent:Ticket\n---\n", 2, "correct the name"),
    ("---\noutput: {const: !!binary gA==}\n---\n", 2, "Remove the tag"),
)
async def test_in_an_agent_file(refusal, text, line, remedy):
    message = await refusal({"agents/a.md": text})
    assert message.startswith(f"agents/a.md:{line}: ")
    assert remedy in message.partition("\n")[0]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("tools: read\n---\nBody", 1),
        ("# Title\n---\ntools: read\n---\nBody", 3),
        ("<!-- ours --> Hi\n---\ntools: read\n---\nBody", 3),
        ("--\ntools: read\n--\nBody", 2),
        ("\u2014\ntools: read\n\u2014\nBody", 2),
        ('+++\ntools = ["read"]\n+++\nBody', 2),
        ("```yaml\n---\ntools: read\n---\n```\nBody", 3),
        ("---\nname: a\n---\ntools: read\n---\nBody", 4),
        ("---\ndescription: |\n  Reads.\n  tools: read\n---\nBody", 4),
    ],
)
async def test_a_misplaced_tools_line_never_means_all_tools(refusal, text, line):
    message = await refusal({"agents/a.md": text})
    assert message.startswith(f'agents/a.md:{line}: "tools" would be read as prose')


@cases(
    ("a:\n  agents: [fine]", 1, "orchestration"),
    ("orchestration:\n  a:\n    pattern: sequental", 3, 'Did you mean "sequential"?'),
    ("orchestration:\n  a:\n    agent: [fine]", 3, 'Did you mean "agents"?'),
    ("orchestration:\n  a:\n    agents: fine", 3, "should be a list"),
    ("orchestration:\n  a:\n    agents:\n    - fine\n    - fien", 5, 'Did you mean "fine"?'),
    ("orchestration:\n  a:\n    agents:\n    - agent: fine\n      promt: x", 5, '"prompt"?'),
)
async def test_in_a_workflow(refusal, text, line, remedy):
    message = await refusal({"workflows/a.yaml": text, "agents/fine.py": FINE})
    assert message.startswith(f"workflows/a.yaml:{line}: ")
    assert remedy in message


@cases(
    ("def a(task:\n", 1, "SyntaxError"),
    ("def a(task): ...\nimport absent", 2, "Install it"),
    ("def a(task): ...\nraise SystemExit(1)", 2, "SystemExit"),
    ("import covey\n@covey.tool(aproval=True)\ndef a(): ...", 2, "approval"),
)
async def test_in_a_python_file(refusal, text, line, remedy):
    message = await refusal({"agents/code.py": text})
    assert message.startswith(f"agents/code.py:{line}: ")
    assert remedy in message


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("agents/a.md", b"\0\1\2\xff", "binary"),
        ("agents/a.md.txt", "Be brief.", "Rename it to a.md."),
        ("agents/a.markdown", "Be brief.", "Rename it to a.md."),
        ("workflows/a.yaml.txt", "orchestration: {}", "Rename it to a.yaml."),
        ("agents/team/b.py", FINE.replace("fine", "a"), "Move it up to agents/"),
    ],
)
async def test_a_broken_file_is_reported_by_name_and_spares_the_rest(
    load, caplog, name, content, remedy
):
    runtime = load({name: content, "agents/fine.py": FINE})
    (warning,) = caplog.messages
    assert warning.startswith(f"{name}:")
    assert remedy in warning
    assert (await runtime.run("fine")).result == "fine"
    with pytest.raises(covey.ConfigError) as caught:
        await runtime.run("a")
    assert str(caught.value) == warning


@pytest.mark.parametrize(
    "text",
    [
        "import covey, absent\n@covey.before\ndef guard(call): ...",
        "import covey, absent\n@covey.tool\ndef read(path: str): ...",
        "import covey, absent\n@covey.tool(name='write')\ndef narrow(path: str): ...",
    ],
)
async def test_nothing_runs_without_a_broken_hook_or_a_replaced_builtin_tool(refusal, text):
    message = await refusal({"tools/guard.py": text, "agents/fine.py": FINE}, "fine")
    assert message.startswith("tools/guard.py:1: ModuleNotFoundError")


async def test_neither_runs_of_a_file_and_a_function_with_one_name(refusal):
    message = await refusal({"agents/a.py": FINE, "agents/b.md": "---\nname: fine\n---\n"}, "fine")
    assert message.startswith('agents/b.md:2: the agent "fine" is also defined in agents/a.py')


async def test_settings_that_cannot_be_read_are_not_taken_for_none(refusal, tmp_path):
    (write_files(tmp_path / "project-0", {"x": ""}) / "covey.yaml").symlink_to("gone.yaml")
    assert (await refusal({})).startswith("covey.yaml: cannot read this file")


def aliases(first):
    levels = (f"l{n + 1}: &l{n + 1} [{f'*l{n},' * 10}]\n" for n in range(5))
    return f"l0: &l0 {first}\n{''.join(levels)}"


@pytest.mark.parametrize(
    ("name", "make", "limit"),
    [
        ("covey.yaml", lambda: "#" * (4 * 2**20 + 1), "limit of 4 MB"),
        ("agents/a.md", lambda: "x" * (4 * 2**20 + 1), "limit of 4 MB"),
        ("covey.yaml", lambda: "a: " + "[" * 101 + "]" * 101, "limit of 100"),
        ("covey.yaml", lambda: "a: " + "[" * 200_000, "limit of 100"),
        ("covey.yaml", lambda: "a: &a [*a]", "limit of 100"),
        (".mcp.json", lambda: "[" * 102 + "]" * 102, "limit of 100"),
        (".mcp.json", lambda: "[" * 200_000, "limit of 100"),
        (".mcp.json", lambda: "/" * (4 * 2**20 + 1), "limit of 4 MB"),
        (".env", lambda: "#" * (4 * 2**20 + 1), "limit of 4 MB"),
        ("AGENTS.md", lambda: "x" * (4 * 2**20 + 1), "limit of 4 MB"),
        ("agent-config.json", lambda: "[" * 102 + "]" * 102, "limit of 100"),
        ("agents/a.md", lambda: f"---\nname: a: b\nx: {'[' * 200}\n---\n", "limit of 100"),
        ("agents/a.md", lambda: f"---\n{aliases([1] * 10)}---\n", "limit of a million"),
        ("workflows/a.yaml", lambda: aliases([1] * 10), "limit of a million"),
        ("workflows/a.yaml", lambda: aliases("x" * 10_000), "limit of a million"),
        ("covey.yaml", lambda: f"a: [{'1,' * 1_900_000}]", "limit of a million"),
    ],
)
async def test_a_file_past_a_limit_is_refused_with_the_limit(refusal, name, make, limit):
    message = await refusal({name: make()})
    assert message.startswith(f"{name}: ")
    assert limit in message
