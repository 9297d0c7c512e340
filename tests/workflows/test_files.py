"""The file format, in the shapes that existing files have."""

import textwrap

import pytest

import covey
from tests.workflows.desk import fail, in_turn

WORKFLOWS = """
orchestration:
  fast_track:
    pattern: "parallel"
    branches:
      financial:
        agents: ["credit", "income"]
        timeout: 120
      compliance:
        agents: ["risk", "fraud"]
        timeout: 150
    aggregator: "decision_maker"
    merge_strategy: "all_complete"
  adaptive:
    pattern: "conditional"
    initial: "intake"
    routing_rules:
      - condition: "intake.routing_decision == 'FAST_TRACK'"
        agents: ["simplified_credit", "risk"]
      - condition: "intake.routing_decision == 'ENHANCED'"
        agents: ["credit", "income", "employment", "assets", "risk"]
      - condition: "intake.routing_decision == 'FRAUD_CHECK'"
        agents: ["fraud", "identity", "manual_review"]
    default_path: ["credit", "income", "risk"]
  hierarchical:
    pattern: "hierarchical"
    supervisor: "loan_supervisor"
    teams:
      credit_team:
        lead: "credit_lead"
        members: ["fico_agent", "alternative_credit", "credit_history"]
      income_team:
        lead: "income_lead"
        members: ["w2_agent", "gig_economy", "asset_income"]
    escalation_path: ["supervisor", "manual_review"]
  simple:
    pattern: "sequential"
    agents: ["credit", "risk"]
  complex:
    pattern: "conditional"
    initial: "intake"
    routing_rules:
      - condition: "high_value_loan"
        path: ["enhanced_credit", "asset_verification", "senior_risk"]
      - condition: "first_time_buyer"
        path: ["credit", "income", "first_time_programs", "risk"]
    default: ["credit", "income", "risk"]
  loan_processing:
    pattern: "sequential"
    agents: ["intake", "credit", "income", "risk"]
    context_passing: "accumulative"
    handoff_validation: true
    timeout_seconds: 300
    fallback: "manual_review"
"""
BLOCKS = """
context_passing:
  credit_agent:
    receives: ["application", "intake_assessment"]
  risk_agent:
    receives: ["application", "all_assessments"]
handoff_rules:
  credit_to_income:
    proceed_if: "credit.score > 650"
    skip_if: "credit.score > 750"
    fallback_if: "credit.score < 600"
retry_policy:
  max_attempts: 3
  backoff: "exponential"
  initial_delay: 1
  max_delay: 30
fallback:
  agent_timeout: "skip_agent"
  agent_error: "manual_review"
  orchestration_error: "escalate"
audit:
  log_level: "detailed"
  include:
    - agent_inputs
    - agent_outputs
    - tool_calls
    - decision_rationale
  exclude:
    - internal_prompts
"""
NAMES = """income risk fraud decision_maker simplified_credit employment assets identity
loan_supervisor credit_lead fico_agent alternative_credit credit_history income_lead w2_agent
gig_economy asset_income enhanced_credit asset_verification senior_risk first_time_programs"""
INTAKE = {"routing_decision": "FAST_TRACK", "first_time_buyer": True}


@pytest.mark.parametrize("blocks", ["", BLOCKS], ids=["alone", "under blocks"])
async def test_every_kind_of_workflow_runs(desk, blocks):
    desk.load(blocks + WORKFLOWS, NAMES, intake=INTAKE, credit={"score": 700})
    paths = {
        "fast_track": "credit income risk fraud decision_maker",
        "adaptive": "intake simplified_credit risk",
        "hierarchical": "loan_supervisor",
        "simple": "credit risk",
        "complex": "intake credit income first_time_programs risk",
        "loan_processing": "intake credit income risk",
    }

    for name, path in paths.items():
        desk.calls.clear()
        outcome = await desk.run(name, input={"high_value_loan": False})
        assert outcome.result == path.split()[-1].upper()
        assert sorted(desk.calls) == sorted(path.split())


@pytest.mark.parametrize("where", ["top", "inside", "top, for a nested workflow"])
async def test_blocks_work_inside_a_workflow_and_at_the_top(desk, where):
    steps = "agents: [intake, fraud, credit, income, risk]"
    if "nested" in where:
        steps = f"agents: [{{pattern: sequential, {steps}}}]"
    workflow = f"orchestration:\n  flow:\n    {steps}\n"
    text = workflow + textwrap.indent(BLOCKS, "    ") if where == "inside" else BLOCKS + workflow
    desk.load(text, NAMES, intake=INTAKE, credit=in_turn({"score": 800}, {"score": 500}))

    skipped, held = await desk.run(), await desk.run()

    assert [each.action for each in skipped.detours] == ["skipped"]
    assert (held.status, held.detours[0].action) == ("waiting", "manual_review")
    assert list(desk.context("credit")) == ["intake"]
    assert list(desk.context("risk")) == ["intake", "fraud", "credit"]


async def test_a_workflows_own_keys_come_before_the_files(desk):
    desk.load(
        """
        fallback: skip_agent
        conditions: {x: 'false', y: 'true'}
        orchestration:
          flow: {agents: [bad], fallback: backup, conditions: {x: 'true'}, reject_if: x and y}
        """,
        "backup",
        bad=fail,
    )

    outcome = await desk.run()

    assert (outcome.status, outcome.result) == ("rejected", "BACKUP")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("handoff_rules: {a_to_c: {skip_if: 'true'}}", "no workflow in this file has"),
        ("context_passing: {b: {receives: [aa]}}", 'unknown step "aa"'),
        ("falback: fail", 'Did you mean "fallback"'),
    ],
)
async def test_a_misspelt_block_is_an_error(desk, block, message):
    desk.load(f"{block}\norchestration:\n  flow: {{agents: [a, b]}}", "a b")

    with pytest.raises(covey.ConfigError, match=message):
        await desk.run()
