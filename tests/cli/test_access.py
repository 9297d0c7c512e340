import pytest

from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.slow

FILES = {
    "covey.yaml": "guardian: {resources: {DB: {scopes: [read]}}}",
    "agents/clerk.py": """
        import covey

        @covey.tool(resource="DB:read")
        def query():
            return "rows"

        @covey.agent
        async def clerk(task, ctx):
            why = "I need table sales_2030 in order to answer the question about last quarter"
            await ctx.request_access("DB", why, "read")
            await ctx.approve("Go on?")
            return await ctx.call_tool(query)
    """,
}


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path, FILES)


def waiting_run(folder):
    outcome = covey_json(folder, "run", "clerk", "Go.", code=3)
    return outcome["run"], outcome["approvals"][0]["id"]


def test_a_grant_is_listed_used_and_audited(folder):
    (run, approval), (other, _) = waiting_run(folder), waiting_run(folder)

    assert [grant["run"] for grant in covey_json(folder, "grants")] == [run, other]
    (grant,) = covey_json(folder, "grants", run)
    assert list(grant) == ["id", "run", "agent", "resource", "scope", "expires_at", "status"]
    header, row = covey_command(folder, "grants", run).stdout.splitlines()
    assert header.split()[:5] == ["ID", "RUN", "AGENT", "RESOURCE", "SCOPE"]
    assert row.split() == [grant["id"], run, "clerk", "DB", "read", grant["expires_at"], "active"]

    assert covey_json(folder, "approve", approval)["result"] == "rows"
    assert covey_command(folder, "audit", run, "--json").stdout.count(grant["id"]) >= 3


def test_a_revoked_grant_stops_the_run_that_held_it(folder):
    run, approval = waiting_run(folder)
    (grant,) = covey_json(folder, "grants")
    revoked = grant | {"status": "revoked"}

    done = covey_command(folder, "revoke", grant["id"])

    assert (done.returncode, done.stderr) == (0, f"Revoked DB from clerk in run {run}.\n")
    assert covey_json(folder, "revoke", grant["id"]) == revoked
    assert covey_command(folder, "grants").stderr == "No grant is active.\n"
    assert covey_json(folder, "grants", "--all") == [revoked]
    assert "access to DB was revoked" in covey_command(folder, "approve", approval).stderr


def test_unknown_names_are_mistakes(folder):
    assert covey_json(folder, "grants") == []
    assert 'unknown run "x"' in covey_json(folder, "grants", "x", code=2)["error"]["message"]
    assert 'unknown grant "x"' in covey_json(folder, "revoke", "x", code=2)["error"]["message"]
    assert not (folder / ".covey").exists()
