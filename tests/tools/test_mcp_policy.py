"""How the policy and hooks treat the tools of an MCP server."""

import json

import pytest

import covey
from covey.testing import ScriptedModel, call
from covey.tools.mcp import McpServers
from covey.types.secrets import Secrets
from tests.support import write_files
from tests.support.checks import check_project

# Written without the SDK, whose import would take most of these tests' time.
SERVER = """
    import json, sys

    HINTS = {
        "drop": {"destructiveHint": True},
        "look": {"destructiveHint": True, "readOnlyHint": True},
        "insert": {"readOnlyHint": False},
    }
    TOOLS = [{"name": n, "inputSchema": {"type": "object"}, "annotations": HINTS[n]} for n in HINTS]
    RESULTS = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "db", "version": "1"},
        },
        "tools/list": {"tools": TOOLS},
        "tools/call": {"content": [{"type": "text", "text": "done"}]},
    }
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = RESULTS.get(request["method"])
            said = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | said), flush=True)
"""
SERVERS = {"my.db": {"command": "python", "args": ["server.py"]}}


@pytest.fixture(autouse=True)
def _server(tmp_path):
    write_files(tmp_path, {"server.py": SERVER, ".mcp.json": json.dumps(SERVERS)})


async def statuses(runtime):
    return [(await runtime.call_tool(f"my.db.{n}")).status for n in ("drop", "look", "insert")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, ["waiting", "completed", "completed"]),
        ({"allow": ["my.db.drop"]}, ["completed"] * 3),
        (
            {"allow": ["mcp__my_db"], "ask": ["mcp__my_db__look"]},
            ["completed", "waiting", "completed"],
        ),
        ({"deny": ["mcp__my_db"]}, ["rejected"] * 3),
        ({"deny": ["mcp__*__insert"]}, ["waiting", "completed", "rejected"]),
    ],
)
async def test_a_destructive_tool_asks_unless_a_rule_decides(runtime, policy, expected):
    assert await statuses(runtime(mcp_servers=SERVERS, policy=policy)) == expected


def test_a_listing_from_before_the_hint_was_recorded(tmp_path):
    old = {
        "name": "a",
        "description": "",
        "parameters": {},
        "read_only": False,
        "idempotent": False,
    }

    assert McpServers({}, {}, Secrets(), tmp_path).tool("db", old).approval is False


async def test_claude_codes_settings_name_them_its_way(tmp_path):
    hook = {
        "matcher": "mcp__my_db__l.*",
        "hooks": [{"command": "! grep mcp__my_db__look || exit 2"}],
    }
    settings = {"permissions": {"deny": ["mcp__my_db__drop", "mcp__my_db__gone"]}}
    settings["hooks"] = {"PreToolUse": [hook]}
    write_files(tmp_path, {".claude/settings.json": json.dumps(settings)})

    async with covey.Runtime.load(tmp_path) as made:
        assert await statuses(made) == ["rejected", "rejected", "completed"]


async def test_a_misspelt_tool_stops_the_run_once_the_list_is_known(tmp_path):
    write_files(tmp_path, {"covey.yaml": "policy: {deny: [my.db.insret]}", "agents/a.md": "Work."})
    message = 'policy.deny: "my.db.insret" matches no tool. Did you mean "my.db.insert"?'
    model = ScriptedModel([call("my.db.insert")])

    async with covey.Runtime.load(tmp_path, model=model) as made:
        outcome = await made.run("a")
        again = await made.resume(outcome.run)

    assert (outcome.error.message, again.error.message, model.requests) == (message, message, [])
    assert f"covey.yaml:1: {message}" in map(str, await check_project(tmp_path))
