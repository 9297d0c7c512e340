"""`covey check` finds every mistake at once, and invents none."""

import sys
import time

import pytest

from tests.support import ROOT

AGENTS = {
    "agents/code.py": "import covey\n"
    + "".join(f"@covey.agent\ndef {name}(task): return 1\n" for name in ("credit", "risk"))
}
LOCAL = {"covey.yaml": "model: ollama/m"}
CREDT = 'error: unknown agent "credt". Did you mean "credit"?'


def agent(*lines):
    return "\n".join(["---", *lines, "---", "Work."])


async def test_a_workflow_with_bad_keys_still_shows_its_other_mistakes(check):
    workflows = """
        retry_policy: {max_attempts: many}
        orchestration:
          a:
            pattern: conditonal
            timeout: 30s
            routing_rules:
              - condition: x = 1
                agnets:
                  - 7
                  - credt
                  - {agent: risk, promt: "${later.x}"}
                  - {agent: risk, name: later}
            result: rsik
          b:
            agents:
              - risk
              - risk
              - frod
    """
    found = await check(AGENTS | {"workflows/w.yaml": workflows})
    assert [line.removeprefix("workflows/w.yaml:") for line in found] == [
        "1: error: retry_policy.max_attempts: should be a whole number, without quotes, commas or "
        "a unit",
        '4: error: pattern: unknown pattern "conditonal". Did you mean "conditional"?',
        "5: error: timeout: should be a number such as 30 or 0.5, without quotes or a unit",
        '7: error: routing_rules.0.condition: "x = 1" is not a valid expression. Compare with ==, '
        "and combine with and, or, not.",
        '8: error: routing_rules.0: unknown key "agnets". Did you mean "agents"?',
        "9: error: routing_rules.0.agents.0: should be the name of an agent",
        f"10: {CREDT}",
        '11: error: routing_rules.0.agents.2: unknown key "promt". Did you mean "prompt"?',
        '11: error: in "later.x": step "later" has not run by then. Move it earlier, or write '
        "input.later for a field of the input.",
        '13: error: result: unknown step "rsik". Did you mean "risk"?',
        '14: error: two steps are called "risk", so one result would hide the other. Rename one '
        "of the steps, as in {agent: risk, name: risk_again}",
        '18: error: unknown agent "frod". Choose from: a, b, credit, risk.',
    ]


async def test_lines_are_right_below_a_misspelt_key(check):
    text = "orchestraton:\n  a:\n    agents: [credt]\n    timeot: 1"
    assert await check(AGENTS | {"workflows/w.yaml": text}) == [
        'workflows/w.yaml:1: error: unknown key "orchestraton". Did you mean "orchestration"?',
        f"workflows/w.yaml:3: {CREDT}",
        'workflows/w.yaml:4: error: unknown key "timeot". Did you mean "timeout"?',
    ]


async def test_what_names_a_dropped_step_is_not_blamed(check):
    workflows = """
        handoff_rules: {first_to_risk: {skip_if: first.ok}}
        orchestration:
          a:
            input_schema: {properties: {x: {}}}
            agents:
              - {agent: 7, name: first}
              - {agent: risk, receives: first, prompt: "${first.x}"}
            result: first
    """
    assert await check(AGENTS | {"workflows/w.yaml": workflows}) == [
        "workflows/w.yaml:6: error: agents.0.agent: should be the name of an agent"
    ]


async def test_an_agent_with_a_bad_key_shows_the_rest_and_never_runs(check, refusal):
    text = agent("tool: [raed]", "temperature: 9", "output: no.such:Class", "agents: [credt]")
    files = AGENTS | LOCAL | {"agents/a.md": text}
    found = await check(files)
    assert found[:3] == [
        'agents/a.md:2: error: unknown key "tool". Did you mean "tools"?',
        'agents/a.md:2: warning: unknown tool "raed". Did you mean "read"?',
        "agents/a.md:3: error: temperature: should be less than or equal to 2",
    ]
    assert found[3].startswith("agents/a.md:4: error: cannot import no.such")
    assert found[4:] == [f"agents/a.md:5: {CREDT}"]
    assert 'unknown key "tool"' in await refusal(files)


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ("model: [lab/m\nproviders: {lab: {}}\nmcp_servers: {gh: {}}\nbehaviors: {calm: {}}", 1),
        ("providers:\n  lab: {api: chat}\nmcp_servers: {gh: {}}\nbehaviors: {calm: 3}", 2),
    ],
)
async def test_broken_settings_hide_nothing_and_blame_nobody(check, settings, line):
    text = agent("model: lab/m", "behavior: calm", "tools: [gh.search, gh.*, raed]")
    found = await check({"covey.yaml": settings, ".env": "a b", "agents/a.md": text})
    assert found[0].startswith(".env:1: error: ")
    assert found[1] == 'agents/a.md:4: warning: unknown tool "raed". Did you mean "read"?'
    assert found[2].startswith(f"covey.yaml:{line}: error: ")
    assert all(each.startswith("covey.yaml:") for each in found[2:])


async def test_a_broken_file_is_reported_once_and_a_broken_hook_hides_nothing(check):
    files = {
        "agents/hook.py": "import covey\n@covey.before\ndef guard(call:",
        "agents/b.md": agent("tools: [read"),
        "agents/c.py": "import covey\n\nc = covey.ModelAgent(\n  'c', tools=['raed'])",
        "workflows/w.yaml": "orchestration:\n  a: {agents: [b, credt]}\n  d: {agents: [b]}",
    }
    found = await check(AGENTS | LOCAL | files)
    assert [line.split(": ")[0] for line in found] == [
        "agents/b.md:2",
        "agents/c.py:4",
        "agents/hook.py:3",
        "workflows/w.yaml:2",
    ]
    assert found[3] == f"workflows/w.yaml:2: {CREDT}"


NEW = "If it is new, list it under providers.anthropic.models."


@pytest.mark.parametrize(
    ("model", "start"),
    [
        ("antropic/x", 'error: model "antropic/x": unknown provider "antropic". Did you mean'),
        ("openai/o3-mini", "error: openai/o3-mini is retired. Use openai/gpt-6-luna instead."),
        (
            "anthropic/claude-sonet-5-6",
            'error: unknown model "anthropic/claude-sonet-5-6". '
            f'Did you mean "anthropic/claude-sonnet-5-6"? {NEW}',
        ),
        ("anthropic/claude-sonnet-99", 'warning: unknown model "anthropic/claude-sonnet-99".'),
        ("openai/gpt-6-luna", "warning: openai/gpt-6-luna cannot be called: set OPENAI_API_KEY"),
    ],
)
async def test_models(check, model, start):
    own = await check({"agents/a.md": agent("tools: []", f"model: {model}")})
    assert own[0].startswith(f"agents/a.md:3: {start}")
    usual = await check({"covey.yaml": f"\n# ours\nmodel: {model}", "agents/a.md": "Work."})
    assert usual == [line.replace("agents/a.md:3", "covey.yaml:2") for line in own]


async def test_a_listed_model_is_known_and_needs_a_price_only_under_a_budget(check):
    settings = "model: openai/gtp-6-luna\nproviders: {openai: {models: {gtp-6-luna: {}}}}"
    files = {"covey.yaml": settings, ".env": "OPENAI_API_KEY=k", "agents/a.md": "Work."}
    assert await check(files) == []
    (line,) = await check(files | {"covey.yaml": f"{settings}\nbudget: {{usd: 1}}"})
    assert line.startswith("covey.yaml:1: error: a budget in dollars needs a price")


@pytest.mark.slow
async def test_tools_of_servers(check):
    settings = f"""
        model: ollama/m
        mcp_servers:
          calc: {{command: "{sys.executable}", args: ["{ROOT}/tests/tools/mcp_server.py"]}}
          down: {{command: no-such-program}}
    """
    text = agent("tools:", "- calc", "- calc.add", "- calc.verdit", "- calc.zz*", "- down.any")
    found = await check({"covey.yaml": settings, "agents/a.md": text})
    assert found[:2] == [
        'agents/a.md:5: error: unknown tool "calc.verdit". Did you mean "calc.verdict"?',
        'agents/a.md:6: warning: "calc.zz*" matches no tool. See `covey tools`.',
    ]
    (warning,) = found[2:]
    assert warning.startswith("covey.yaml:4: warning: the tools of down were not checked: ")


@pytest.mark.slow
async def test_a_thousand_agents_in_a_chain_of_workflows(check):
    files = {f"agents/a{n}.md": agent("model: openai/gpt-6-luna") for n in range(1000)}
    chain = "".join(f"  w{n}: {{agents: [a{n}, w{n + 1}]}}\n" for n in range(999))
    last = "  w999: {agents: [{agent: a999, receives: a0}]}"
    started = time.process_time()
    (line,) = await check(files | {"workflows/w.yaml": f"orchestration:\n{chain}{last}"})
    assert "warning: openai/gpt-6-luna cannot be called" in line
    assert time.process_time() - started < 20
