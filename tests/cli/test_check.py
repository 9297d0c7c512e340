import json

import pytest

from tests.support import ROOT, covey_command, covey_json, write_files

pytestmark = pytest.mark.slow


def test_mistakes_exit_2_and_cost_nothing(project, emulator):
    assert covey_json(project, "check") == {"problems": [], "error": None}
    write_files(project, {"agents/a.md": "---\nname: a\ntools: raed\n---\nRead."})
    message = 'unknown tool "raed". Did you mean "read"?'
    assert covey_json(project, "check")["problems"][0]["severity"] == "warning"
    assert covey_json(project, "check", "--strict", code=2) == {
        "problems": [{"file": "agents/a.md", "line": 3, "severity": "error", "message": message}],
        "error": {"kind": "config", "message": f"agents/a.md:3: {message}"},
    }
    assert not emulator.requests
    assert not (project / ".covey").exists()


def test_an_example_passes_without_a_key_and_can_be_drawn():
    done = covey_command(loan := ROOT / "examples/loan", "check", "--strict")
    assert (done.returncode, done.stderr) == (0, "no errors, 1 warning\n")
    assert done.stdout.startswith("warning: no model is set.")
    drawn = covey_json(loan, "graph", "loan")
    assert (drawn["name"], drawn["mermaid"].splitlines()[0]) == ("loan", "flowchart TD")
    assert 'mean "loan"' in covey_json(loan, "graph", "lone", code=2)["error"]["message"]


def test_schema_needs_no_project(tmp_path):
    write_files(tmp_path, {"covey.yaml": "["})
    assert "tools" in json.loads(covey_command(tmp_path, "schema", "agent").stdout)["properties"]
