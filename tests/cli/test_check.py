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


def test_check_and_doctor_name_the_variables_that_the_settings_need(tmp_path):
    settings = """
        encrypt: true
        server:
          jwt: {secret_env: LOGIN_SECRET, audience: shop}
          tokens:
            app: {role: run, token_env: APP_TOKEN}
            staff: {role: approve, token_env: STAFF_TOKEN}
    """
    write_files(tmp_path, {"covey.yaml": settings, ".env": f"STAFF_TOKEN={'s' * 32}"})

    assert [each["message"] for each in covey_json(tmp_path, "check", "--strict")["problems"]] == [
        "encrypt needs COVEY_JOURNAL_KEY, which is not set",
        "server needs LOGIN_SECRET, which is not set",
        "server needs APP_TOKEN, which is not set",
    ]
    found = covey_json(tmp_path, "doctor", code=1)
    states = [each["state"] for each in found if each["subject"] in ("encrypt", "server")]
    assert states == ["problem", "absent", "absent"]


@pytest.mark.parametrize(
    ("per", "severity", "code"), [("", "error", 2), ("per: user,", "warning", 0)]
)
def test_a_cap_across_runs_needs_a_price(tmp_path, per, severity, code):
    settings = f"""
        model: lab/m
        providers: {{lab: {{base_url: "http://127.0.0.1:1/v1"}}}}
        budgets: [{{{per} window: 1d, usd: 1}}]
    """
    write_files(tmp_path, {"covey.yaml": settings, "agents/clerk.md": "---\ntools: []\n---\nHelp."})

    (problem,) = covey_json(tmp_path, "check", code=code)["problems"]
    assert problem["severity"] == severity
    assert "needs a price for lab/m" in problem["message"]
