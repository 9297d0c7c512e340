"""What a command says about a workflow's run that did not go straight through."""

import pytest

from tests.support import covey_command, write_files

AGENTS = """
import covey

@covey.agent
def check() -> dict:
    return {"passed": True}

@covey.agent
def broken() -> None:
    raise OSError("closed")
"""
FORK = "fork r1 --from STEP"


@pytest.fixture
def project(tmp_path):
    write_files(tmp_path, {"agents/steps.py": AGENTS})
    return tmp_path


def write_workflow(project, keys):
    write_files(project, {"workflows/flow.yaml": f"orchestration: {{flow: {{{keys}}}}}"})


@pytest.mark.slow
def test_a_mistake_in_a_condition_points_to_a_fork_which_uses_the_correction(project):
    write_workflow(project, "agents: [check], reject_if: not check.pased")
    failed = covey_command(project, "run", "flow", "--id", "r1")
    write_workflow(project, "agents: [check], reject_if: not check.passed")

    assert FORK in failed.stderr
    assert covey_command(project, "resume", "r1").returncode == 1
    assert covey_command(project, "fork", "r1", "--from", "check").returncode == 0


def test_a_mistake_in_the_runs_own_condition_needs_no_fork(project):
    failed = covey_command(project, "run", "check", "--id", "r1", "--reject-if", "result.pased")

    assert (failed.returncode, FORK in failed.stderr) == (1, False)


def test_a_failed_part_does_not_read_as_a_failed_run(project):
    write_workflow(project, "pattern: fan_out, agents: [check, broken], continue_on_error: true")

    done = covey_command(project, "run", "flow")

    assert done.returncode == 0
    assert "flow/broken: failed, and was left out: OSError: closed" in done.stderr
