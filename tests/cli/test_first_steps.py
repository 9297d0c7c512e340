"""The mistakes of someone's first minutes, and what they are told."""

import pytest

from tests.support import covey_command, covey_json, write_files


def test_the_wrong_folder(project):
    error = covey_json(project / "agents", "run", "clerk", code=2)["error"]

    assert f"covey looked in {project / 'agents'}. Go to the folder" in error["message"]


@pytest.mark.slow
def test_a_runs_id_in_the_place_of_an_approvals(project):
    (asked,) = covey_json(project, "run", "gate", "--id", "r1", code=3)["approvals"]

    error = covey_json(project, "approve", "r1", code=2)["error"]

    assert error["message"].endswith(f"Use: covey -C {project} approve {asked['id']}")


@pytest.mark.slow
def test_an_exception_is_traced_to_its_line(tmp_path):
    code = """
        import covey

        @covey.agent
        def price(task):
            return task.input["cents"]
    """
    write_files(
        tmp_path, {"agents/a.py": code, "workflows/w.yaml": "orchestration: {w: {agents: [price]}}"}
    )

    failed = covey_command(tmp_path, "run", "w", "--id", "r1")

    assert f"covey -C {tmp_path} show r1" in failed.stderr
    assert 'a.py", line 5, in price' in covey_command(tmp_path, "show", "r1").stdout
