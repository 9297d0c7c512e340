import json

import pytest

from tests.support import ROOT, covey_command, covey_json, write_files

pytestmark = pytest.mark.slow


def test_mistakes_exit_2_and_cost_nothing(project, emulator):
    assert covey_json(project, "check") == {"problems": [], "exposures": [], "error": None}
    write_files(project, {"agents/a.md": "---\nname: a\ntools: raed\n---\nRead."})
    message = 'unknown tool "raed". Did you mean "read"?'
    assert covey_json(project, "check")["problems"][0]["severity"] == "warning"
    assert covey_json(project, "check", "--strict", code=2) == {
        "problems": [{"file": "agents/a.md", "line": 3, "severity": "error", "message": message}],
        "exposures": [],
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


def test_what_an_exposed_agent_may_do_is_information_only(project):
    reader = "---\ntools: web_fetch, refund, send, post\n---\nRead."
    tools = """
        import covey

        @covey.tool(targets=["to"])
        def send(to: str) -> None: ...

        @covey.tool
        def post() -> None: ...
    """
    settings = (project / "covey.yaml").read_text() + "policy: {allow: [post]}"
    agents = {"agents/a.md": reader, "agents/b.md": reader}
    write_files(project, agents | {"tools/mail.py": tools, "covey.yaml": settings})

    done = covey_command(project, "check", "--strict")
    assert (done.returncode, done.stderr) == (0, "no errors, no warnings\n")
    assert done.stdout.splitlines() == [
        "a, b may act on untrusted text from web_fetch",
        "  refund: asks",
        "  send: asks, unless its targets are trusted (to)",
        "  post: never asks (allow: post)",
    ]
    first, _ = covey_json(project, "check")["exposures"]
    assert (first["agent"], first["sources"]) == ("a", ["web_fetch"])
    assert first["effects"][1] == {
        "name": "send",
        "targets": ["to"],
        "allowed_by": [],
        "asks": True,
    }


def test_schema_needs_no_project(tmp_path):
    write_files(tmp_path, {"covey.yaml": "["})
    assert "tools" in json.loads(covey_command(tmp_path, "schema", "agent").stdout)["properties"]
