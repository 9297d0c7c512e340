import json

import pytest

from tests.emulator import Fail, Say
from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.slow

CODE = """
    from decimal import Decimal
    from typing import Annotated
    from pydantic import AfterValidator, BaseModel
    import covey

    @covey.tool(approval=True)
    def pay(amount: Decimal) -> str:
        return f"paid {amount}"

    class Report(BaseModel):
        severity: Annotated[int, AfterValidator(lambda n: n * 2)]

    payer = covey.ModelAgent("payer", tools=[pay])
    triage = covey.ModelAgent("triage", output=Report)
    schema = {"type": "object", "properties": {"currency": {"type": "string", "default": "USD"}}}
    flow = covey.Sequential("flow", agents=["echo"], input_schema=schema)
"""


@pytest.fixture
def project(project):
    cases = json.dumps({"id": "a", "prompt": "Go", "input": {}})
    return write_files(project, {"agents/exact.py": CODE, "cases.jsonl": cases})


def test_a_person_sees_and_corrects_every_digit(project, emulator):
    emulator.script(Say(calls=[("pay", '{"amount": 99999999999999.99}')]), "Done.")
    (asked,) = covey_json(project, "run", "payer", "Pay", code=3)["approvals"]
    twice = '{"amount": 1, "amount": 2}'

    assert "99999999999999.99" in covey_command(project, "approvals").stdout
    assert (
        "duplicate" in covey_command(project, "approve", asked["id"], "--arguments", twice).stderr
    )
    covey_command(project, "approve", asked["id"], "--arguments", '{"amount": 88888888888888.88}')
    assert emulator.requests[-1].messages[-1].text.splitlines()[-1] == "paid 88888888888888.88"


def test_evaluations_and_batches_see_validated_results_and_default_inputs(project, emulator):
    emulator.script(*['{"severity": "3"}'] * 2)
    expectations = {
        "triage": "severity == 6",
        "flow": "result.input.currency == 'USD' and input.currency == 'USD'",
    }
    for agent, expect in expectations.items():
        report = covey_json(project, "eval", agent, "--cases", "cases.jsonl", "--expect", expect)
        assert report["result"]["variants"][0]["passed"] == 1
    row = covey_command(project, "batch", "triage", "cases.jsonl").stdout
    assert json.loads(row)["result"] == {"severity": 6}


def test_a_cancelled_evaluation_keeps_its_error_and_its_cost(project, emulator):
    emulator.script('{"severity": 3}', Fail(400))
    arguments = ("eval", "triage", "--cases", "cases.jsonl", "--judge", "lead")
    failed = covey_json(project, *arguments, code=1)
    covey_command(project, "cancel", failed["run"])
    shown = covey_json(project, "show", failed["run"])

    assert failed["usage"]["cost_usd"] > 0
    assert shown["status"] == "cancelled"
    assert (shown["error"], shown["usage"]) == (failed["error"], failed["usage"])
