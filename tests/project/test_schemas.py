"""The schemas for editors take what covey takes."""

from functools import cache

import pytest
from jsonschema import Draft7Validator
from pydantic import ValidationError

from covey.project.markdown import frontmatter, read_agent
from covey.project.schemas import schema_of
from covey.project.source import parse_yaml
from covey.project.workflows import workflow_in, workflows_in
from tests.support import ROOT

KINDS = ("covey", "workflow", "agent")
STEPS = "agents: [intake, credit, income, risk]"


@cache
def validator(kind):
    Draft7Validator.check_schema(schema := schema_of(kind))
    return Draft7Validator(schema)


def fits(kind, text):
    return validator(kind).is_valid(parse_yaml(text, "file").value)


def test_the_examples_fit():
    examples = ROOT / "examples"
    for kind, pattern in (("covey", "*/covey.yaml"), ("workflow", "*/workflows/*.yaml")):
        for path in examples.glob(pattern):
            validator(kind).validate(parse_yaml(path.read_text(encoding="utf-8"), path.name).value)
    for path in examples.glob("*/agents/*.md"):
        validator("agent").validate(read_agent(path, path.name)[0].value)


BLOCKS = [
    "context_passing: accumulative, handoff_validation: true, fallback: manual_review",
    "context_passing: {credit_agent: {receives: [application, intake_assessment]}}",
    "handoff_rules: {credit_to_income: {proceed_if: a > 1, skip_if: a > 2, fallback_if: a < 0}}",
    "retry_policy: {max_attempts: 3, backoff: exponential, initial_delay: 1, max_delay: 30}",
    "fallback: {agent_timeout: skip_agent, agent_error: manual_review, "
    "orchestration_error: escalate}",
    "audit: {log_level: detailed, include: [agent_inputs, agent_outputs, tool_calls, "
    "decision_rationale], exclude: [internal_prompts]}",
]
SOUND = [
    *(f"{STEPS}, {block}" for block in BLOCKS),
    f"pattern: sequential, {STEPS}, timeout_seconds: 300, description: null",
    "steps: [{name: a}, {agent: b, tag: c, receives: a, input: {x: [1]}, timeout_seconds: 1}]",
    "agents: [{pattern: loop, name: n, prompt: p, path: [a], until: true, max_rounds: 2}]",
    "pattern: parallel, branches: {a: {agents: [b], timeout: 120}}, aggregator: c, "
    "merge_strategy: all_complete",
    "pattern: parallel, branches: {a: [b, {agent: c}], d: e}, fan_in: 'my.code:reduce'",
    "pattern: parallel, branches: {a: [{pattern: loop, agents: [b], prompt: p}]}",
    "pattern: conditional, initial: a, routing_rules: [{condition: x, agents: [b]}], "
    "default_path: [c]",
    "pattern: conditional, routing_rules: [{condition: x, path: [b]}], default: [c]",
    "pattern: hierarchical, supervisor: a, teams: {t: {lead: b, members: [c]}}, "
    "escalation_path: [supervisor, manual_review]",
    "pattern: phases, phases: [{name: p, agents: [a], requires_approval: true}]",
    "pattern: fan_out, items: rows, agent: a, merge_strategy: vote",
    "pattern: confidence_filter, agents: [a], threshold: 1",
    "pattern: split, variants: {a: 1, b: 0.5}",
    "pattern: split, variants: [a, {agent: b, weight: 2}, {pattern: loop, agents: [a], weight: 3}]",
]
WRONG = [
    "agnets: [a]",
    "agents: []",
    "agents: [3]",
    "agents: [{prompt: p}]",
    "agents: [{agent: a, weight: 1}]",
    "agents: [{pattern: loop, agents: [a], untill: x}]",
    "agents: [a], prompt: p",
    "agents: [a], timeout: 30s",
    "agents: [a], context_passing: selective",
    "pattern: paralel, branches: {a: b}",
    "pattern: parallel, agents: [a]",
    "pattern: parallel, branches: {a: b}, merge_strategy: all",
    "pattern: conditional, routing_rules: [{condition: x}]",
]


@pytest.mark.parametrize("keys", SOUND + WRONG)
def test_the_schema_and_covey_agree_on_a_workflow(keys):
    file = parse_yaml(text := f"orchestration: {{w: {{{keys}}}}}", "file")
    assert fits("workflow", text) == (keys in SOUND)
    try:
        workflow_in(file, "w", workflows_in(file)["w"].value)
    except ValidationError:
        assert keys in WRONG
    else:
        assert keys in SOUND


@pytest.mark.parametrize("block", BLOCKS)
def test_blocks_at_the_top_of_a_file(block):
    assert fits("workflow", f"{{{block}, orchestration: {{w: {{{STEPS}}}}}}}")
    assert not fits("workflow", f"{{{block}}}")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{tools: 'Read, Grep', agents: a, model: a/b, color: red, thinking: high}",
        "{tools: null, model: [a/b, c/d], thinking: {type: enabled, budget_tokens: 2000}}",
        "{output: 'a.b:C', thinking: false, budget: {usd: 2.00}}",
    ],
)
def test_short_forms_of_frontmatter(text):
    frontmatter(parse_yaml(text, "file").value)
    assert fits("agent", text)


def test_a_hooks_keys_are_spelt_as_in_files():
    hook = "{hooks: {PreToolUse: [{hooks: [{command: x, %s}]}]}}"
    keys = schema_of("agent")["definitions"]["Handler"]["properties"]

    assert keys.keys() == {"type", "command", "args", "if", "timeout", "async", "shell"}
    assert fits("agent", hook % "if: 'Bash(git *)', async: true")
    assert not fits("agent", hook % "if: [Bash]")
    assert not fits("agent", hook % "async: 3")


def test_settings_and_typical_mistakes():
    assert fits("covey", "{model: a/b, limits: null, policy: {deny: null}}")
    assert fits("covey", "mcp_servers: {a: {command: x, args: [--port, 80], env: {A: true}}}")
    for text in (
        "modle: a/b",
        "policy: {deny: write}",
        "mcp_servers: {a: {}}",
        "budget: {usd: $2}",
    ):
        assert not fits("covey", text)
    for text in ("tool: read", "temperature: 9", "thinking: lots", "output: Ticket"):
        assert not fits("agent", text)
