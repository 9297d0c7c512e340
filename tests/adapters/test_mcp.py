import json
import socket
import threading

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolResult, TextContent

import covey
from covey.adapters import McpAgent
from covey.testing.conformance import Basics, Structured
from tests.adapters.support import snippet
from tests.adapters.toy import Toy, Toys
from tests.support import ROOT

STDIO = {"t": {"command": "python", "args": [str(ROOT / "tests/tools/mcp_server.py")]}}


@pytest.fixture(scope="module")
def remote():
    server = MCPServer("remote", log_level="CRITICAL")

    @server.tool()
    def ask(question: str, limit: int = 10) -> str:
        try:
            return server.answer(question, limit)
        except RuntimeError as error:
            raise ToolError(str(error)) from None

    @server.tool()
    def add(a: int, b: int) -> dict[str, int]:
        return {"sum": a + b}

    web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.servers = {"r": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"}}
        (thread := threading.Thread(target=web.run, args=([listener],), daemon=True)).start()
        yield server
        web.should_exit = True
        thread.join()


class TestARemoteTool(Basics):
    @pytest.fixture(autouse=True)
    def _remote(self, remote):
        self.servers = remote.servers
        remote.answer = lambda question, _: self.brain.answer(question)

    def settings(self):
        return {"mcp_servers": self.servers}

    def make(self, brain):
        return {"mcp": "r.ask"}


class TestAHandler(Basics, Structured):
    def make(self, brain):
        def handle(arguments):
            try:
                text, failed = brain.answer(json.dumps(arguments, ensure_ascii=False)), False
            except RuntimeError as error:
                text, failed = str(error), True
            return {"content": [{"type": "text", "text": text}], "isError": failed}

        return McpAgent(handler=handle)

    def make_structured(self, brain):
        async def handle(arguments):
            text = brain.answer("")
            content = [TextContent(type="text", text=text)]
            return CallToolResult(content=content, structured_content=json.loads(text))

        return McpAgent(handler=handle)


@pytest.fixture
def team(runtime, remote):
    remote.heard = []
    remote.answer = lambda question, limit: remote.heard.append(question) or f"{question}/{limit}"
    return lambda *agents, **settings: runtime(*agents, mcp_servers=remote.servers, **settings)


@pytest.mark.parametrize(
    ("tool", "prompt", "input", "result"),
    [
        ("add", "", {"a": 1, "b": 2}, {"sum": 3}),
        ("add", '{"a": 1, "b": 2}', None, {"sum": 3}),
        ("ask", "owls", None, "owls/10"),
        ("ask", "", "owls", "owls/10"),
        ("ask", "owls", {"limit": 3}, "owls/3"),
        ("ask", "", {"question": "owls"}, "owls/10"),
    ],
)
async def test_by_name_the_task_becomes_arguments(team, tool, prompt, input, result):
    # With one slot, a call that held it around the tool's would never end.
    made = team(limits={"concurrency": 1})

    assert (await made.run(f"mcp:r.{tool}", prompt, input=input)).result == result


async def test_a_template_gives_the_arguments(team):
    made = team()
    made.add("next", McpAgent(tool="r.add", arguments={"a": "{input}", "b": 1}))

    assert (await made.run("next", input=41)).result == {"sum": 42}


async def test_the_policy_holds(team, remote):
    denied = await team(policy={"deny": ["r.ask"]}).run("mcp:r.ask", "owls")
    waiting = await team(policy={"ask": ["r.*"]}).run("mcp:r.ask", "owls")
    assert (denied.status, remote.heard) == ("rejected", [])
    (asked,) = waiting.approvals

    outcome = await team(policy={"ask": ["r.*"]}).approve(asked.id)

    assert (asked.tool, asked.data) == ("r.ask", {"question": "owls"})
    assert (outcome.result, remote.heard) == ("owls/10", ["owls"])


@pytest.mark.slow
async def test_a_lost_call_is_asked_about_once_unless_the_agent_says_otherwise(runtime, tmp_path):
    made = runtime(mcp_servers=STDIO, folder=tmp_path)
    made.add("bold", {"mcp": "t.die", "on_interrupt": "retry"})

    careful = await made.resume((await made.run("mcp:t.die")).run)
    bold = await made.resume((await made.run("bold")).run)

    assert [(each.kind, each.tool) for each in careful.approvals] == [("unknown_outcome", "t.die")]
    # The bold one is repeated once in its run, and once more in its resume.
    assert (bold.status, (tmp_path / "deaths").read_text().count("died")) == ("failed", 5)


async def test_only_a_servers_tool_can_be_named(team):
    made = team()

    problems = await made.health("mcp:r.add", "mcp:r.asc", "mcp:q.ask")

    assert problems["mcp:r.add"] is None
    assert 'Did you mean "r.ask"?' in problems["mcp:r.asc"]
    assert 'unknown MCP server "q"' in problems["mcp:q.ask"]
    assert "server.tool" in (await made.run("mcp:read", "notes.txt")).error.message
    with pytest.raises(covey.ConfigError, match=r'unknown tool "q\.ask"'):
        await made.run("mcp:q.ask")


async def test_another_adapter_called_mcp_keeps_its_protection(runtime):
    def lose(text):
        raise covey.CoveyError("lost", kind="unknown_outcome")

    made = runtime(adapters={"mcp": Toys()})
    made.add("toy", Toy(lose))

    assert (await made.resume((await made.run("toy")).run)).status == "waiting"


async def test_a_handlers_answer_must_be_mcps(runtime):
    made = runtime()
    made.add("it", McpAgent(handler=lambda arguments: "plain"))

    assert "gave no MCP result" in (await made.run("it")).error.message


def test_the_manuals_snippet():
    exec(snippet("MCP"), names := {})

    assert "look_up" in names


@pytest.mark.parametrize(
    ("task", "named"),
    [
        ({"prompt": "Look it up.", "input": {"question": "owls"}}, "the prompt"),
        ({"input": {"question": "owls", "limt": 3}}, 'the input key "limt"'),
        ({"prompt": "owls", "files": [covey.File("a.pdf", b"%PDF-1.4")]}, "the file a.pdf"),
    ],
)
async def test_what_no_argument_takes_fails_the_call(team, remote, task, named):
    error = (await team().run("mcp:r.ask", **task)).error

    assert (error.kind, remote.heard) == ("input", [])
    assert f"cannot take {named}. Its tool's arguments are: question, limit." in error.message


async def test_a_text_file_alone_fills_the_text_argument(team):
    outcome = await team().run("mcp:r.ask", files=[covey.File("a.txt", b"owls")])

    assert outcome.result == '<file name="a.txt">\nowls\n</file>/10'
