import pytest

import covey
from tests.workflows.desk import detours, fail, in_turn

VALIDATED = "agents: [credit, risk], handoff_validation: true"
RULES = """agents: [credit, income, risk], handoff_rules: {credit_to_income:
{proceed_if: credit.score > 650, skip_if: credit.score > 750, fallback_if: credit.score < 600}}"""
LOW, HIGH = {"confidence": 0.5}, {"confidence": 0.7}
WHY = "its confidence of 0.5 is below 0.7"


async def test_low_confidence_is_retried_with_the_reason(desk):
    desk.flow(VALIDATED, "risk", credit=in_turn(LOW, HIGH))

    outcome = await desk.run(prompt="Go.")

    again = desk.tasks["credit"][1]
    assert again.prompt == f"Go.\n\nYour last result, credit, was not accepted: {WHY}. Try again."
    assert (again.context, desk.context("risk")) == ({"credit": LOW}, {"credit": HIGH})
    assert detours(outcome) == [("flow/credit", "retried", WHY, None)]
    assert "flow/credit.round-2" in [each.step for each in await desk.runtime.events(outcome.run)]


@pytest.mark.parametrize(
    ("keys", "answer"),
    [
        (VALIDATED, {"score": 1}),
        (VALIDATED, "FAILED"),
        (f"{VALIDATED}, confidence_threshold: 0.5", LOW),
        ("agents: [credit, risk]", LOW | {"status": "FAILED"}),
    ],
)
async def test_what_passes_at_once(desk, keys, answer):
    desk.flow(keys, "risk", credit=answer)

    assert ((await desk.run()).detours, desk.calls) == ([], ["credit", "risk"])


@pytest.mark.parametrize("confidence", [85, "high", True])
async def test_a_confidence_that_is_no_fraction_does_not_pass(desk, confidence):
    desk.flow(VALIDATED, "risk", credit={"confidence": confidence})

    assert "should be a number from 0 to 1" in (await desk.run()).error.message


async def test_a_failed_status_falls_back_without_a_retry(desk):
    desk.flow(f"{VALIDATED}, fallback: backup", "risk backup", credit=LOW | {"status": "FAILED"})

    outcome = await desk.run()

    assert (desk.calls, desk.context("risk")) == (
        ["credit", "backup", "risk"],
        {"credit": "BACKUP"},
    )
    assert detours(outcome) == [
        ("flow/credit", "fell_back", '"credit": its status is FAILED', "backup")
    ]


async def test_when_the_rounds_run_out_each_resume_buys_one_more(desk):
    keys = f"{VALIDATED}, retry_policy: {{max_attempts: 2}}"
    desk.flow(keys, "risk", credit=in_turn(LOW, LOW, LOW, HIGH))

    first = await desk.run()
    assert (first.error, len(desk.calls)) == (
        covey.Failure("low_confidence", f'"credit": {WHY}'),
        2,
    )
    assert ((await desk.resume(first)).status, len(desk.calls)) == ("failed", 3)
    assert (await desk.resume(first)).result == "RISK"


@pytest.mark.parametrize(
    ("score", "calls", "reasons"),
    [
        (700, "income risk", []),
        (751, "risk", ["credit_to_income: credit.score > 750 holds"]),
        (599, "backup risk", ["credit_to_income: credit.score < 600 holds"]),
        (650, "backup risk", ["credit_to_income: credit.score > 650 does not hold"]),
    ],
)
async def test_a_handoff_rule_runs_skips_or_replaces_the_receiver(desk, score, calls, reasons):
    desk.flow(f"{RULES}, fallback: backup", "income risk backup", credit={"score": score})

    outcome = await desk.run()

    assert desk.calls == ["credit", *calls.split()]
    assert [each.reason for each in outcome.detours] == reasons


async def test_without_a_fallback_a_rule_fails_the_run(desk):
    desk.flow(RULES, "income risk", credit={"score": 1})

    outcome = await desk.run()

    assert outcome.error == covey.Failure("handoff", "credit_to_income: credit.score < 600 holds")


async def test_a_person_can_overrule_a_rule(desk):
    desk.flow(f"{RULES}, fallback: manual_review", "income risk", credit={"score": 1})

    await desk.approve(await desk.run())

    assert desk.calls == ["credit", "income", "risk"]


@pytest.mark.parametrize(("attempts", "status"), [(2, "failed"), (3, "completed")])
async def test_the_retry_policy_repeats_a_step_that_raised(desk, attempts, status):
    policy = f"retry_policy: {{max_attempts: {attempts}, initial_delay: 0}}"
    desk.flow(f"agents: [a], {policy}", a=in_turn(fail, fail, "up"))

    assert ((await desk.run()).status, len(desk.calls)) == (status, attempts)


async def test_one_retry_policy_does_not_multiply_with_nesting(runtime):
    tries = []
    broken = covey.agent(lambda: tries.append(1) or 1 / 0, name="broken")
    policy = {"max_attempts": 3, "initial_delay": 0}
    inner = covey.Sequential("inner", agents=[broken], retry_policy=policy)

    await runtime(covey.Sequential("outer", agents=["inner"], retry_policy=policy), inner).run(
        "outer"
    )

    assert len(tries) == 3
