"""Agents that were written for Claude Code and Copilot."""

from pathlib import Path
from urllib.parse import quote

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.emulator import Emulator, Say
from tests.project.support import THEIR_SERVERS, THEIRS, agent
from tests.server.support import serving
from tests.support import covey_command, write_files

CARD = "/.well-known/agent-card.json"
LOCAL = {"covey.yaml": "model: ollama/m"}


async def test_the_samples_load(listed):
    agents = await listed(THEIRS | THEIR_SERVERS)
    tools = {name: each["tools"] for name, each in agents.items()}
    everything = tools.pop("generalist")
    disallowed = ("write", "edit", "shell", "code_exec")

    assert {"write", "shell", "tracker.*"} < {*everything}
    assert tools == {
        "releaser": ["read", "grep"],
        "tidier": ["read", "edit"],
        "thinker": [],
        "lead": ["delegate", "shell", "read", "tracker.get_issue"],
        "auditor": [each for each in everything if each not in disallowed],
        "C# Mentor": ["read", "list", "grep", "glob", "write", "edit"],
        "C++ Mentor": ["read", "list", "grep", "glob"],
        "no-frontmatter": everything,
        "café": ["read"],
    }
    assert agents["releaser"]["description"].endswith('"Checking: changelog, tags"</example>')
    assert agents["tidier"]["description"].endswith('imports\nuser: "tidy this"\n</example>')


@pytest.mark.slow
def test_the_list_says_what_an_agent_goes_without(tmp_path):
    done = covey_command(write_files(tmp_path, THEIRS | THEIR_SERVERS), "agents")
    warning = 'warning: agents/scoped-tools.md:4: unknown tool "NoSuchTool".\n'
    assert (done.returncode, done.stderr) == (0, warning)


async def test_the_body_reaches_the_model_unchanged(play):
    request, _ = await play(THEIRS, agent="thinker")
    assert request.instructions == (
        'Answer as {"verdict": "..."} and leave ${HOME} and {{name}} as they are.'
    )


@pytest.mark.parametrize(
    ("asked", "name"), [("C# Mentor",) * 2, ("csharp", "C# Mentor"), ("cpp", "C++ Mentor")]
)
async def test_an_agent_answers_to_its_name_and_its_files(play, asked, name):
    flow = {"workflows/w.yaml": f"orchestration: {{flow: {{agents: ['{asked}']}}}}"}
    for entry in (asked, "flow"):
        assert (await play(THEIRS | flow, agent=entry))[0].agent == name


async def test_an_accent_is_typed_as_one_character(play):
    assert (await play({"agents/cafe\u0301.md": "Hi."}, agent="caf\xe9"))[0].instructions == "Hi."


async def test_a_name_beats_another_files_stem(play):
    files = {"agents/a.md": agent("name: b", body="One."), "agents/b.md": agent("name: a")}
    assert (await play(files, agent="b"))[0].instructions == "One."


async def test_namesakes_are_both_reachable_and_their_name_is_ambiguous(play, refusal, check):
    files = {"agents/a.md": "One.", ".claude/agents/b.md": agent("name: a", body="Two.")}
    ambiguous = 'the agent "a" is ambiguous. Write "agents/a" or ".claude/agents/b", or rename one.'

    for name, body in (("agents/a", "One."), (".claude/agents/b", "Two."), ("b", "Two.")):
        assert (await play(files, agent=name))[0].instructions == body
    assert await refusal(files) == ambiguous
    assert await check(files | LOCAL) == [
        f".claude/agents/b.md:2: warning: {ambiguous}",
        f"agents/a.md:1: warning: {ambiguous}",
    ]


async def test_odd_names_are_served(load):
    files = THEIRS | dict.fromkeys(["agents/a.md", ".claude/agents/a.md"], "Work.")
    runtime = load(files, model=ScriptedModel(lambda request: request.agent))
    async with serving(runtime) as served:
        for name in ("C# Mentor", "C++ Mentor", ".claude/agents/a"):
            assert (await served.run(name))["result"] == name
            assert (await served.client.get(f"/a2a/{quote(name)}{CARD}")).json()["name"] == name
        assert (await served.run("csharp"))["result"] == "C# Mentor"


async def test_namesakes_that_differ_only_in_their_ending(listed):
    files = dict.fromkeys(["agents/a.md", "agents/a.agent.md"], "Work.")
    assert sorted(await listed(files)) == sorted(files)


async def test_one_folder_under_two_names_holds_each_agent_once(listed, tmp_path):
    (tmp_path / "project-0/.claude").mkdir(parents=True)
    (tmp_path / "project-0/.claude/agents").symlink_to("../agents")
    assert list(await listed({"agents/a.md": "Work."})) == ["a"]


async def test_documents_among_the_agents_are_passed_over(listed):
    documents = ["README", "readme.zh-cn", "README_FR", "AGENTS", "CLAUDE", "s/SKILL", "s/notes"]
    agents = ["changelog", "readme-writer"]
    assert list(await listed({f"agents/{each}.md": "Hi." for each in documents + agents})) == agents


async def test_other_programs_keys_cost_a_warning_at_most(check, play, caplog):
    text = agent(
        *("color: red", "argument-hint: [file] to read", "target: vscode", "expertise: all: of it"),
        *("handoffs:", "- {agent: b, model: x}", "hooks: {Stop: [{}]}"),
        *("permissionMode: bypassPermissions", "tools: Write"),
    )
    files = LOCAL | {"agents/a.md": text}

    assert [line.split(" in covey")[0] for line in await check(files)] == [
        'agents/a.md:5: warning: "expertise" has no effect',
        'agents/a.md:6: warning: "handoffs" has no effect',
        'agents/a.md:8: warning: "hooks.Stop" has no effect',
        "agents/a.md:9: warning: this mode has no effect",
    ]
    await play(files)
    assert len(caplog.messages) == 4


async def test_other_programs_settings(play):
    lines = ["effort: high", "response_format: json_schema", "json_schema: {type: string}"]
    model = ScriptedModel(['"Hi."'])
    files = {"agents/a.md": agent(*lines)}
    async with covey.Runtime.load(write_files(Path(), files), model=model) as runtime:
        assert (await runtime.run("a")).result == "Hi."
    assert (model.requests[0].thinking, model.requests[0].output_schema) == (
        "high",
        {"type": "string"},
    )
    text = agent("thinking: {enabled: true, budget_tokens: 2000}")
    assert (await play({"agents/a.md": text}))[0].thinking == 2000


@pytest.mark.parametrize(
    ("lines", "thinking"),
    [
        (["reasoning-effort: low"], "low"),
        (["effort: 20"], "low"),
        (["effort: 80"], "high"),
        (["effort: 4000"], 4000),
        (["reasoning-effort: low", "effort: high"], "high"),
        (["reasoningEffort: utmost"], None),
    ],
)
async def test_reasoning_effort(play, lines, thinking):
    assert (await play({"agents/a.md": agent(*lines)}))[0].thinking == thinking


@pytest.mark.parametrize("file", [".claude/agents/a.md", "agents/a.agent.md"])
async def test_in_their_files_a_near_key_is_refused_only_if_it_may_restrict(play, refusal, file):
    await play({file: agent("outputs: [a report]", "names: [b]")})
    for key in ("tool", "disalowedTools", "skill", "max_turns", "readonyl"):
        assert f'unknown key "{key}"' in await refusal({file: agent(f"{key}: x")})


@pytest.mark.parametrize(
    "text",
    [
        "<!-- Generated. -->\n<!--\nDo not edit.\n-->\n\n---\ntools: Read\n---\nWork.",
        "---\n\ntools: Read\n-----------\n\nWork.",
        "---\ntools: Read\n-----------\n\nWork.\n\n---\n\nThen rest.",
        "---\ndescription: Usage\n-----\n\nAsk: it.\n\ntools: Read\n---\nWork.",
    ],
)
async def test_frontmatter_below_a_comment_or_above_more_dashes(play, text):
    request, _ = await play({"agents/a.md": text})
    assert [tool.name for tool in request.tools] == ["read"]
    assert request.instructions.startswith("Work.")


@pytest.mark.parametrize(
    "text",
    [
        "<!--\ntools: Read\n-->\n---\nname: a\n---\nWork.",
        "---\nname: a\n-----\n\nWork.\n\ntools: Read",
    ],
)
async def test_neither_a_comment_nor_more_dashes_hide_a_restriction(refusal, text):
    assert (await refusal({"agents/a.md": text})).startswith("agents/a.md:")


async def test_max_turns(load):
    model = ScriptedModel(lambda request: call("list", path=str(len(request.messages))))
    outcome = await load({"agents/a.md": agent("maxTurns: 3")}, model=model).run("a")
    assert (outcome.error.kind, len(model.requests)) == ("iterations", 3)


@pytest.fixture
def emulator():
    with Emulator() as emulator:
        emulator.respond = lambda _: "Done."
        yield emulator


@pytest.fixture
def lab(emulator):
    tiers = "{strong: big, standard: middling, fast: small}"
    provider = f"{{base_url: '{emulator.url}/v1', tiers: {tiers}}}"
    return {"covey.yaml": f"model: lab/usual\nproviders: {{lab: {provider}}}"}


async def test_a_model_stands_for_its_tier_at_the_configured_provider(load, emulator, lab):
    meanings = {
        "big": ["opus", "Claude Opus 4.5 (copilot)", "claude-3-opus-20240229", "Gemini 2.5 Pro"],
        "middling": ["Sonnet", "sonnet[1m]", "GPT-5.1-Codex (Preview)", "gpt-4o", "o3", "Kimi K2"],
        "small": ["haiku", "GPT-5 mini", "o4-mini", "Grok Code Fast 1", "[haiku, opus]"],
        "usual": ["inherit", "Auto (copilot)"],
        "own-opus": ["lab/own-opus"],
    }
    wanted = {name: model for model, names in meanings.items() for name in names}
    files = {f"agents/{n}.md": agent(f"model: {name}", "tools:") for n, name in enumerate(wanted)}
    runtime = load(files | lab, journal=":memory:")

    for number in range(len(wanted)):
        await runtime.run(str(number))

    assert dict(zip(wanted, (each.model for each in emulator.requests), strict=True)) == wanted


async def test_inherit_is_the_callers_model(load, emulator, lab):
    files = {
        "covey.yaml": lab["covey.yaml"].partition("\n")[2],
        "agents/a.md": agent("model: lab/own", "tools: Agent(b)"),
        "agents/b.md": agent("model: inherit", "tools: Agent(c)"),
        "agents/c.md": agent("model: inherit", "tools:"),
    }
    emulator.script(*(Say(calls=[("delegate", {"agent": to, "prompt": "Go."})]) for to in "bc"))

    assert (await load(files).run("a")).status == "completed"
    assert [each.model for each in emulator.requests] == ["own"] * 5


@pytest.mark.parametrize(
    ("configured", "small"),
    [
        ("openrouter/anthropic/claude-sonnet-5.5", "openrouter/anthropic/claude-haiku-5.5"),
        ("openrouter/meta-llama/llama-4", "openrouter/meta-llama/llama-4"),
        ("bedrock/eu.anthropic.claude-sonnet-5-6", "bedrock/eu.anthropic.claude-haiku-5-5"),
        ("gemini/gemini-3.8-flash", "gemini/gemini-3.5-flash-lite"),
    ],
)
async def test_the_small_model_of_other_providers(refusal, configured, small):
    message = await refusal(
        {"covey.yaml": f"model: {configured}", "agents/a.md": agent("model: haiku")}
    )
    assert message.startswith(f"{small} cannot be called")


@pytest.mark.parametrize(
    ("model", "successor"),
    [
        ("anthropic/claude-3-5-haiku-latest", "anthropic/claude-haiku-5-5"),
        ("anthropic/claude-opus-4-20250514", "anthropic/claude-opus-5-6"),
        ("openai/o1-preview", "openai/gpt-6.2-sol"),
    ],
)
async def test_a_retired_model_names_its_successor(refusal, model, successor):
    message = await refusal({"agents/a.md": agent(f"model: {model}")})
    assert message == f"agents/a.md:2: {model} is retired. Use {successor} instead."


async def test_a_mode_of_copilots_is_no_misspelt_list_of_agents(play, refusal):
    request, _ = await play({".github/agents/a.agent.md": agent("agent: agent")})
    assert request.instructions == "Work."
    message = await refusal({".github/agents/a.agent.md": agent("agent: reviewer")})
    assert 'Did you mean "agents"?' in message
