import pytest

import covey
from tests.support import covey_json, write_files
from tests.workflows.desk import fail


@pytest.mark.parametrize("condition", ["bugs > 0", "result.bugs > limit", "scan.bugs > 0", "bad"])
@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize(("bugs", "status"), [(0, "completed"), (2, "rejected")])
async def test_reject_if_turns_a_finding_into_a_rejection(desk, condition, in_file, bugs, status):
    own = f", reject_if: {condition}" * in_file
    desk.flow(f"agents: [scan], conditions: {{bad: scan.bugs > 1}}{own}", scan={"bugs": bugs})

    outcome = await desk.run(input={"limit": 1}, **{} if in_file else {"reject_if": condition})

    assert (outcome.status, outcome.result) == (status, {"bugs": bugs})


async def test_a_runs_condition_reads_the_result_of_a_stand_in(desk):
    desk.flow("agents: [scan, end], fallback: backup", "end", scan=fail, backup={"bugs": 1})

    outcome = await desk.run(reject_if="scan.bugs > 0")

    assert (outcome.error.message, outcome.result) == ("reject_if: scan.bugs > 0 holds", "END")


async def test_a_misspelt_condition_fails_and_can_be_corrected_without_a_rerun(desk):
    desk.flow("agents: [scan]", scan={"bugs": 1})

    failed = await desk.run(reject_if="bgus > 0")
    corrected = await desk.resume(failed, reject_if="scan.bugs > 0")

    assert (failed.status, failed.error.kind) == ("failed", "condition")
    assert (corrected.status, desk.calls) == ("rejected", ["scan"])


@pytest.mark.slow
def test_the_flag_judges_any_agent_and_exits_4(tmp_path):
    source = "import covey\n@covey.agent\ndef scan(): return {'bugs': 1}"
    write_files(tmp_path, {"agents/scan.py": source})

    shown = covey_json(tmp_path, "run", "scan", "Go.", "--reject-if", "bugs > 0", code=4)

    assert (shown["status"], shown["result"]) == ("rejected", {"bugs": 1})


@pytest.mark.parametrize(
    ("condition", "problem"),
    [
        ("severity == 'high'", "Write result.severity or input.severity"),
        ("risk == 'high'", "Write result.risk or steps.risk"),
        ("steps.risk == 'high'", "Name a field"),
    ],
)
async def test_a_gate_never_passes_by_reading_the_wrong_value(runtime, condition, problem):
    risk = covey.agent(lambda: {"risk": "high", "severity": "high"}, name="risk")
    rt = runtime(covey.Sequential("flow", agents=[risk]))

    outcome = await rt.run("flow", input={"severity": "low"}, reject_if=condition)

    assert outcome.status == "failed"
    assert problem in outcome.error.message
