"""covey's own agents, with the versions of `openai` and `mcp` that these frameworks allow."""

from importlib.metadata import version

import pytest

import covey
from tests.emulator import Fail, Say
from tests.support import write_files
from tests.teams.support import FORMATS, settings

pytestmark = pytest.mark.framework

READER = "---\ndescription: Reads.\ntools: [read]\n---\nAnswer from the files."


@pytest.fixture
def project(tmp_path, emulator, monkeypatch):
    assert (version("openai")[:2], version("mcp")[:2]) == ("2.", "1.")
    monkeypatch.setenv("LAB_KEY", "test-key")

    def project(model, files=None, **options):
        usual = {"covey.yaml": settings(model, emulator.url, None), "agents/reader.md": READER}
        return covey.Runtime.load(write_files(tmp_path, usual | (files or {})), **options)

    return project


@pytest.mark.parametrize("api", FORMATS)
async def test_a_markdown_agent_uses_a_tool(api, project, emulator, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "not-for-this-provider")
    emulator.key = "test-key"
    emulator.script(Say(calls=[("read", {"path": "note.txt"})]), "It says heron.")

    async with project(FORMATS[api], {"note.txt": "heron"}) as runtime:
        outcome = await runtime.run("reader", "What does note.txt say?")

    assert (outcome.result, emulator.refusals) == ("It says heron.", [])
    last = emulator.requests[-1]
    assert (last.api, "heron" in last.messages[-1].text) == (api, True)
    assert api != "chat" or "openai-organization" not in last.headers


@pytest.mark.parametrize("api", FORMATS)
async def test_a_failed_request_is_retried(api, project, emulator):
    emulator.script(Fail(503), Say("Half of", cut=True), "Whole.")

    async with project(FORMATS[api], retry={"initial_delay": 0}) as runtime:
        assert (await runtime.run("reader", "Go.")).result == "Whole."


async def test_an_mcp_server_says_what_it_needs_once_it_is_used(project, emulator):
    emulator.script("No server was needed.")
    files = {
        "agents/clock.md": '---\ndescription: Tells the time.\ntools: ["time.*"]\n---\nTell it.',
        ".mcp.json": '{"mcpServers": {"time": {"command": "python", "args": ["time.py"]}}}',
    }

    async with project(FORMATS["chat"], files) as runtime:
        without, using = await runtime.run("reader", "Go."), await runtime.run("clock", "Go.")

    assert without.result == "No server was needed."
    assert 'MCP server "time" needs version 2.4 or later of the mcp package' in using.error.message
    assert version("mcp") in using.error.message
