import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import covey
from covey.testing import ScriptedModel, call
from covey.tools.mcp import McpServers, McpServerSettings
from covey.types.errors import chain_of
from covey.types.secrets import Secrets
from tests.support.servers import stored_in

pytestmark = pytest.mark.skipif(os.name == "nt", reason="looks at processes with POSIX signals")

SERVER = str(Path(__file__).with_name("mcp_server.py"))
STDIO = {"command": "python", "args": [SERVER]}
STUBBORN = {"command": "python", "args": [SERVER, "stubborn"]}
OLD = {"command": "python", "args": [str(Path(__file__).with_name("mcp_old_server.py"))]}
PATHS = {"streamable-http": "mcp", "sse": "sse"}


@covey.agent
async def caller(task, ctx):
    return await ctx.call_tool(task.prompt, task.input)


class Session:
    def __init__(self, runtime):
        self.runtime = runtime

    async def ok(self, tool, **arguments):
        outcome = await self.runtime.run("caller", tool, input=arguments)
        assert outcome.status == "completed", outcome.error
        return outcome.result

    async def error(self, tool, **arguments):
        outcome = await self.runtime.run("caller", tool, input=arguments)
        assert outcome.status == "failed", outcome
        return outcome.error.message


@contextlib.asynccontextmanager
async def session(**servers):
    # A call whose outcome is unknown asks whether to run it again. Saying no makes it fail.
    options = {"journal": ":memory:", "mcp_servers": servers, "on_approval": lambda _: False}
    async with covey.Runtime(agents=[caller], **options) as runtime:
        yield Session(runtime)


def servers_of(folder, env=None, secrets=None, **given):
    settings = {name: McpServerSettings.of(each, name) for name, each in given.items()}
    return McpServers(settings, env or {}, secrets or Secrets(), folder)


class HttpServer:
    def __init__(self, kind, folder):
        self.kind, self.folder, self.port = kind, folder, 0

    def start(self):
        command = [sys.executable, SERVER, self.kind, str(self.port)]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE)
        self.port = int(self.process.stdout.readline())
        self.url = f"http://127.0.0.1:{self.port}/{PATHS[self.kind]}"

    def stop(self):
        self.process.kill()
        self.process.communicate()

    @contextlib.contextmanager
    def answering(self, status):
        (self.folder / "status").write_text(str(status))
        try:
            yield
        finally:
            (self.folder / "status").unlink()


@pytest.fixture(scope="module", params=PATHS)
def http(request, tmp_path_factory):
    server = HttpServer(request.param, tmp_path_factory.mktemp("http"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def started():
    return [int(pid) for pid in Path("pids").read_text().split()]


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.mark.slow
async def test_a_stdio_server_starts_once_on_first_use_and_gives_plain_values(capfd, monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    env = {"SHADE": "${COLOUR}-${DEPTH:-dark}", "PORT": 80}
    async with session(calc=STDIO | {"env": env}, unused=OLD) as mcp:
        assert not Path("pids").exists()
        assert await asyncio.gather(*(mcp.ok("calc.add", a=n, b=1) for n in range(3))) == [1, 2, 3]
        assert await mcp.ok("calc.verdict") == {"result": "approved"}
        assert await mcp.ok("calc.picture") == "[image not shown: image/png, 5 bytes]"
        assert len(await mcp.ok("calc.big")) == 2_000_000
        assert "the ledger is closed" in await mcp.error("calc.refuse")
        assert "bad arguments: a:" in await mcp.error("calc.add", a="one", b=1)
        seen = [await mcp.ok("calc.variable", name=name) for name in ("SHADE", "PORT", "COLOUR")]
        assert seen == ["teal-dark", "80", "unset"]
    assert [alive(pid) for pid in started()] == [False]
    assert capfd.readouterr().err == ""


async def test_a_model_sees_every_page_of_an_old_server_s_tools():
    model = ScriptedModel([call("old__second", x=1), "done"])
    agent = covey.ModelAgent("a", tools=["old.*"])
    options = {"journal": ":memory:", "mcp_servers": {"old": OLD}}
    async with covey.Runtime(agents=[agent], model=model, **options) as runtime:
        await runtime.run("a", "go")
    assert [tool.name for tool in model.requests[0].tools] == ["old__first", "old__second"]
    assert model.requests[-1].messages[-1].text == "second ?"


@pytest.mark.parametrize("given", ["old(x)", "old.*(x)", "old.second(x)"])
async def test_a_pattern_that_cannot_be_checked_opens_none_of_a_server_s_tools(given):
    model = ScriptedModel([call("old__second", x=1), "done"])
    options = {"journal": ":memory:", "mcp_servers": {"old": OLD}}
    async with covey.Runtime([covey.ModelAgent("a", tools=[given])], model=model, **options) as rt:
        await rt.run("a", "go")
    assert f"denied, since a has only {given}" in model.requests[-1].messages[-1].text


async def test_a_tool_is_that_of_the_server_with_the_longest_fitting_name():
    async with session(**{"old": STDIO, "old.docs": OLD}) as servers:
        assert await servers.ok("old.docs.second") == "second ?"


async def test_servers_close_in_opening_order_from_another_task(tmp_path):
    first, second = servers_of(tmp_path, a=OLD), servers_of(tmp_path, b=OLD)
    await first.describe("a")
    await second.describe("b")
    assert [alive(pid) for pid in started()] == [True, True]
    await asyncio.create_task(first.aclose())
    await asyncio.create_task(second.aclose())
    assert [alive(pid) for pid in started()] == [False, False]


@pytest.mark.slow
async def test_a_server_that_dies_in_a_call_is_named_and_then_started_again():
    async with session(calc=STDIO) as mcp:
        message = await mcp.error("calc.die")
        assert 'MCP server "calc" exited with status 7' in message
        assert "may or may not have taken effect" in message
        assert "out of memory" in message
        assert await mcp.ok("calc.add", a=1, b=2) == 3
    assert Path("deaths").read_text() == "died\n"


async def test_a_server_that_died_while_idle_costs_no_call():
    async with session(old=OLD) as mcp:
        await mcp.ok("old.first")
        [pid] = started()
        os.kill(pid, signal.SIGKILL)
        await until(lambda: not alive(pid))
        await asyncio.sleep(0.02)
        assert await mcp.ok("old.first") == "first ?"


@pytest.mark.slow
async def test_a_call_that_times_out_leaves_the_server_usable(http):
    async with session(web={"url": http.url, "timeout": 1}) as mcp:
        assert "timed out after 1 s" in await mcp.error("web.hang")
        assert await mcp.ok("web.add", a=1, b=2) == 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"command": "./missing"}, 'no command "./missing"'),
        ({"command": "./missing --flag"}, "Put its arguments in args"),
        (OLD | {"cwd": "missing"}, "is not a folder"),
        ({"command": "python", "args": ["-c", "import absent"]}, "No module named 'absent'"),
        (OLD | {"env": {"A": "${COVEY_TEST_UNSET}"}}, "needs COVEY_TEST_UNSET"),
        ({"url": "127.0.0.1/mcp"}, "url that is not valid"),
    ],
)
async def test_a_server_that_cannot_start_says_why(settings, expected):
    async with session(broken=settings) as mcp:
        message = await mcp.error("broken.anything")
    assert 'MCP server "broken"' in message
    assert expected in message


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"command": "a", "url": "b"},
        {"command": "a", "type": "sse"},
        {"url": "b", "args": ["x"]},
    ],
)
def test_settings_of_two_kinds_or_none_are_a_mistake(settings):
    with pytest.raises(covey.ConfigError, match=r"command|url"):
        covey.Runtime(journal=":memory:", mcp_servers={"a": settings})


@pytest.mark.slow
async def test_a_remote_server_gets_its_headers_and_may_answer_at_length(http, monkeypatch):
    monkeypatch.setenv("WEB_TOKEN", "marker-token\n")
    headers = {"Authorization": "Bearer ${WEB_TOKEN}"}
    async with session(web={"url": http.url, "headers": headers}) as mcp:
        assert len(await mcp.ok("web.big")) == 2_000_000
    assert (http.folder / "authorization").read_text() == "Bearer marker-token"


@pytest.mark.parametrize("status", [403, 500])
async def test_an_http_error_names_the_server_and_a_later_call_reconnects(http, status):
    @covey.agent
    async def stubborn(task, ctx):
        await ctx.call_tool("web.pid", {})
        with http.answering(status), pytest.raises(covey.CoveyError) as caught:
            await ctx.call_tool("web.pid", {})
        return [str(caught.value), await ctx.call_tool("web.add", {"a": 1, "b": 2})]

    async with session(web={"url": http.url}) as mcp:
        with http.answering(status):
            assert f'"web" answered HTTP {status}' in await mcp.error("web.pid")
        mcp.runtime.add(stubborn)
        message, total = (await mcp.runtime.run("stubborn")).result
    assert f'MCP server "web" answered HTTP {status}' in message
    assert ("may or may not" in message) == (status == 500)
    assert total == 3


@pytest.mark.slow
async def test_a_remote_server_that_dies_in_a_call_is_reached_again_once_back(http):
    async with session(web={"url": http.url}) as mcp:
        message = await mcp.error("web.die")
        assert 'MCP server "web"' in message
        assert "may or may not have taken effect" in message
        http.stop()
        http.start()
        assert await mcp.ok("web.add", a=1, b=2) == 3
    assert (http.folder / "deaths").read_text() == "died\n"


@pytest.mark.slow
async def test_a_server_that_ignores_eof_and_sigterm_is_killed_at_the_end():
    async with session(calc=STUBBORN) as mcp:
        pid = await mcp.ok("calc.pid")
    assert Path("input-ended").exists()
    assert not alive(pid)


async def test_cancelling_the_close_kills_a_server_that_never_answered(tmp_path):
    code = "import os, sys, time; open('pids', 'w').write(str(os.getpid())); sys.stdin.read(); "
    code += "open('input-ended', 'w'); time.sleep(120)"
    servers = servers_of(tmp_path, mute={"command": "python", "args": ["-c", code]})
    describing = asyncio.create_task(servers.describe("mute"))
    await until(Path("pids").exists)
    closing = asyncio.create_task(servers.aclose())
    await until(Path("input-ended").exists)
    closing.cancel()
    await asyncio.wait([closing])
    assert [alive(pid) for pid in started()] == [False]
    with pytest.raises(covey.ToolError, match="closed before it had started"):
        await describing


@pytest.mark.slow
@pytest.mark.parametrize("ending", [(130, "interrupted"), (5, "cancelled")])
async def test_ctrl_c_or_cancel_kills_a_server_that_ignores_eof_and_sigterm(tmp_path, ending):
    Path(".mcp.json").write_text(json.dumps({"mcpServers": {"calc": STUBBORN}}))
    Path("agents").mkdir()
    Path("agents/waiter.py").write_text(
        "import covey\n"
        "@covey.agent\n"
        "async def waiter(task, ctx):\n"
        "    return await ctx.call_tool('calc.hang', {})\n"
    )
    command = [sys.executable, "-m", "covey", "-C", tmp_path, "run", "waiter", "go", "--json"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as cli:
        try:
            await until(lambda: Path("hanging").exists() or cli.poll() is not None)
            if "cancelled" in ending:
                async with covey.Runtime(folder=tmp_path) as other:
                    await other.cancel((await other.runs())[0].run)
            else:
                cli.send_signal(signal.SIGINT)
            output, _ = cli.communicate(timeout=60)
        finally:
            cli.kill()
    assert (cli.returncode, json.loads(output)["status"]) == ending
    assert [alive(pid) for pid in started()] == [False]


@pytest.mark.slow
async def test_failing_connections_show_no_secret_anywhere(http, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as closed, http.answering(403):
        closed.bind(("127.0.0.1", 0))
        servers = {
            name: {
                "url": f"http://me:MARKER%2Fpassword@127.0.0.1:{port}/{PATHS[http.kind]}?k=MARKER",
                "headers": {"X-Key": "MARKER-header"},
            }
            for name, port in (("refusing", http.port), ("down", closed.getsockname()[1]))
        }
        servers["bearer"] = {"url": http.url, "headers": {"Authorization": "Bearer MARKER-bearer"}}
        servers["garbled"] = {"url": http.url, "headers": {"X-Key": "MARKER\nbroken"}}
        servers["blurting"] = {
            "command": "python",
            "args": ["-c", "import os, sys; sys.exit(os.environ['API_KEY'])"],
            "env": {"API_KEY": "MARKER-variable"},
        }
        errors = []

        @covey.agent
        async def prober(task, ctx):
            for name in servers:
                with pytest.raises(covey.CoveyError) as caught:
                    await ctx.call_tool(f"{name}.add", {"a": 1, "b": 2})
                errors.append(caught.value)
            return (await ctx.call("reporter", "\n".join(map(str, errors)))).result

        model = ScriptedModel(["done"])
        agents = [prober, covey.ModelAgent("reporter")]
        options = {"journal": tmp_path / "journal/runs.db", "mcp_servers": servers}
        async with covey.Runtime(agents=agents, model=model, **options) as runtime:
            assert (await runtime.run("prober")).result == "done"

    expected = ["HTTP 403", "cannot be reached", "HTTP 403", "header X-Key", "[redacted]"]
    assert all(part in str(error) for part, error in zip(expected, errors, strict=True)), errors
    journal = stored_in(next((tmp_path / "journal").rglob("*.db"))).decode("latin-1")
    assert "HTTP 403" in journal
    chains = ["".join(traceback.format_exception(each)) for e in errors for each in chain_of(e)]
    for text in (caplog.text, journal, repr(model.requests), *capfd.readouterr(), *chains):
        assert "MARKER" not in text


def test_secrets_are_known_before_any_server_starts_and_ordinary_values_are_not(tmp_path):
    secrets = Secrets()
    servers_of(
        tmp_path,
        {"GH_TOKEN": "hidden-variable", "REGION": "shown-region"},
        secrets,
        local={
            "command": "server",
            "args": ["--api-key", "hidden-argument", "--name", "shown-argument", "${REGION}"],
            "env": {
                "LOGIN": "as ${GH_TOKEN}",
                "DATABASE_URL": "postgres://shown-user:hidden-password@db/x",
                "KEY_FILE": "shown-path.pem",
            },
        },
        web={
            "url": "https://example.test/mcp?key=hidden%2Bquery&api-version=shown-2026",
            "headers": {"Accept": "shown/json", "Authorization": "Bearer hidden-token"},
        },
    )
    hidden = "hidden-variable hidden-argument hidden-password hidden+query hidden-token"
    assert set(secrets.redact(hidden).split()) == {"[redacted]"}
    shown = "shown-region shown-argument shown-user shown-path.pem shown-2026 shown/json"
    assert secrets.redact(shown) == shown


@pytest.mark.download
async def test_tools_of_a_server_that_others_wrote():
    # A server inherits little, and uv may need its settings to find an index.
    env = {name: value for name, value in os.environ.items() if name.startswith("UV_")}
    time = {"command": "uvx", "args": ["mcp-server-time==2026.10.19"], "env": env}
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    async with session(time=time) as mcp:
        assert "T21:00:00+09:00" in str(await mcp.ok("time.convert_time", time="12:00", **zones))
        assert "Nowhere" in await mcp.error("time.get_current_time", timezone="Nowhere/Land")
