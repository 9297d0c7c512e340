import asyncio
import json
import shutil

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import ROOT, covey_command, covey_json

pytestmark = pytest.mark.slow

# Score, debt-to-income in percent, years employed: each side of every boundary.
RULES = [
    (720, 30, 5, "approve"),
    (719, 30, 5, "approve_with_conditions"),
    (720, 30.01, 5, "approve_with_conditions"),
    (720, 30, 4.9, "approve_with_conditions"),
    (620, 40, 0, "approve_with_conditions"),
    (619, 10, 9, "refer"),
    (580, 10, 9, "refer"),
    (800, 40.01, 9, "refer"),
    (800, 50, 9, "refer"),
    (579, 10, 9, "deny"),
    (800, 50.01, 9, "deny"),
    (600, 51, 9, "deny"),
]
VARIANTS = ["loan", "loan-parallel", "loan-conditional", "loan-hierarchical"]


@pytest.fixture
def project(tmp_path):
    litter = shutil.ignore_patterns(".covey", "__pycache__")
    return shutil.copytree(ROOT / "examples/loan", tmp_path / "loan", ignore=litter)


def application(score, ratio, years):
    return {
        "id": "A-1",
        "credit_score": score,
        "annual_income": 120_000,
        "monthly_debt": round(ratio * 100),
        "employment_years": years,
        "loan_amount": 10_000,
    }


def test_the_readmes_first_command_reaches_a_decision_with_no_key(project):
    outcome = covey_json(project, "run", "loan", "--input", "applications/strong.json")

    assert (outcome["status"], outcome["result"]["decision"]) == ("completed", "approve")


async def test_the_written_rules_decide(project):
    samples = {"strong": "approve", "fair": "approve_with_conditions", "marginal": "refer"}
    cases = [(application(*figures), decision) for *figures, decision in RULES]
    for name, decision in (samples | {"weak": "deny"}).items():
        cases.append((json.loads((project / f"applications/{name}.json").read_text()), decision))

    async with covey.Runtime.load(project) as runtime:
        outcomes = await asyncio.gather(*(runtime.run("loan", input=case) for case, _ in cases))
        absurd = await runtime.run("loan", input=cases[0][0] | {"credit_score": 9000})
        with pytest.raises(covey.ConfigError, match="'credit_score' is a required property"):
            await runtime.run("loan", input={"id": "A-2"})

    assert [outcome.result["decision"] for outcome in outcomes] == [wanted for _, wanted in cases]
    assert "credit_score" in absurd.error.message


def test_an_evaluation_with_no_key_shows_what_the_short_cut_costs(project):
    result = covey_json(project, "eval", *VARIANTS, "--cases", "cases.jsonl")["result"]

    assert [each["passed"] for each in result["variants"]] == [12, 12, 9, 12]
    assert [each["case"] for each in result["differences"]] == ["A-1007", "A-1008", "A-1012"]


def test_a_batch_decides_each_row_of_the_spreadsheet(project):
    done = covey_command(project, "batch", "loan", "applications.csv", "--key", "id")

    rows = map(json.loads, done.stdout.splitlines())
    cases = map(json.loads, (project / "cases.jsonl").read_text().splitlines()[:6])
    assert {row["key"]: row["result"]["decision"] for row in rows} == {
        case["id"]: case["expected"]["decision"] for case in cases
    }


async def test_markdown_agents_do_the_same_job_with_the_same_calculators(project):
    given = application(680, 35, 3)

    def with_result(**fields):
        key = next(name for name, value in fields.items() if value is ...)
        return lambda request: fields | {key: float(request.messages[-1].text)}

    model = ScriptedModel(
        {
            "intake-officer": [given],
            "credit-analyst": [
                call("calculators.monthly_payment", amount=1e4, annual_rate_percent=9.9, months=60),
                with_result(score=680, band="fair", monthly_payment=...),
            ],
            "income-analyst": [
                call("calculators.debt_to_income", monthly_debt=3500, annual_income=120_000),
                with_result(debt_to_income=..., employment_years=3),
            ],
            "underwriter": [
                {"application": "A-1", "decision": "approve_with_conditions", "reasons": ["680"]}
            ],
        }
    )

    async with covey.Runtime.load(project, model=model) as runtime:
        outcome = await runtime.run("loan-by-model", input=given)

    assert outcome.result["decision"] == "approve_with_conditions"
    briefing = model.requests[-1].messages[0].text
    assert '"monthly_payment":211.98' in briefing
    assert '"debt_to_income":35.0' in briefing
    model.assert_done()
