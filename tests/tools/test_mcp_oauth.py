"""Logins to MCP servers, and what a run does without one."""

import asyncio
import json
import logging
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
import webbrowser
from pathlib import Path

import pytest
from click.testing import CliRunner

import covey
from covey.cli.app import covey as command_line
from covey.testing import ScriptedModel, call
from tests.support.servers import stored_in
from tests.tools.oauth_server import CLIENT_SECRET, LIFETIME, OAuthServer

pytestmark = pytest.mark.skipif(os.name == "nt", reason="moves the home folder with HOME")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(webbrowser, "open", lambda url: urllib.request.urlopen(url).close())
    return tmp_path / "home"


@pytest.fixture
def server(request):
    with OAuthServer(getattr(request, "param", "mcp")) as started:
        declare(url=started.url)
        yield started


both_transports = pytest.mark.parametrize("server", ["mcp", "sse"], indirect=True)


def declare(**settings):
    Path("covey.yaml").write_text(json.dumps({"mcp_servers": {"tickets": settings}}))


async def mcp(*words):
    """What `covey mcp ...` says."""
    result = await asyncio.to_thread(CliRunner().invoke, command_line, ["mcp", *words])
    return str(result.exception or result.output)


def load(*agents, **options):
    return covey.Runtime.load(agents=agents, journal="journal.db", **options)


def clerk(*replies, tools=("tickets.*",)):
    return covey.ModelAgent("clerk", model=ScriptedModel(list(replies)), tools=tools)


@pytest.mark.slow
@both_transports
async def test_a_run_stops_for_a_login_and_resumes_after_it(server, home):
    async with load(clerk(call("tickets__file", title="a"), "Done.")) as runtime:
        stopped = await runtime.run("clerk", "File it.")
        assert (stopped.status, stopped.error.kind) == ("failed", "login")
        assert stopped.error.message == (
            'MCP server "tickets" needs a login. Run `covey mcp login tickets`. '
            "Then resume the run."
        )
        assert (server.visits, os.listdir(home)) == (0, [])

        assert "Logged in to tickets, with the scopes: read" in await mcp("login", "tickets")
        assert (await runtime.resume(stopped.run)).result == "Done."
    assert server.filed == ["a"]
    folder = home / ".covey/mcp-logins"
    assert [each.stat().st_mode & 0o077 for each in (folder, *folder.iterdir())] == [0, 0]


@pytest.mark.slow
@both_transports
async def test_a_login_that_ends_in_a_run_reaches_no_model_and_leaves_no_doubt(server):
    @covey.tool
    def revoke():
        server.access.clear()
        server.refresh.clear()

    await mcp("login", "tickets")
    replies = call("revoke"), call("tickets__file", title="a"), "Done."
    async with load(clerk(*replies, tools=["tickets.*", revoke])) as runtime:
        stopped = await runtime.run("clerk", "File it.")
        assert "no longer accepts its login. Run `covey mcp login tickets`" in str(stopped.error)
        assert (await runtime.resume(stopped.run)).error.kind == "login"
        await mcp("login", "tickets")
        assert (await runtime.resume(stopped.run)).result == "Done."
    assert server.filed == ["a"]


@pytest.mark.slow
async def test_a_login_that_ends_halfway_through_a_call_leaves_it_in_doubt(server):
    await mcp("login", "tickets")
    server.revokes_halfway = True
    async with load() as runtime:
        waiting = await runtime.call_tool("tickets.file", {"title": "a"})
        assert waiting.status == "waiting"
        assert "covey mcp login tickets" in waiting.approvals[0].question
        await mcp("login", "tickets")
        server.calls.clear()
        assert (await runtime.resume(waiting.run)).status == "waiting"
    assert server.calls == []


async def test_an_agent_that_did_not_name_the_server_goes_on_without_it(server, caplog):
    async with load(clerk("Done.", tools=["t*.*"])) as runtime:
        assert (await runtime.run("clerk", "Hello.")).result == "Done."
    assert "covey mcp login tickets" in caplog.text


@pytest.mark.slow
@both_transports
async def test_only_a_read_is_sent_again_with_a_renewed_token(server):
    await mcp("login", "tickets")
    async with load() as runtime:

        @covey.agent
        async def refused(task, ctx):
            await ctx.call_tool("tickets.leak", {})
            server.access.clear()
            server.calls.clear()
            return await ctx.call_tool(task.prompt, task.input)

        assert (await runtime.run(refused, "tickets.look", input={})).result == "no tickets"
        assert server.calls == ["look", "look"]

        failed = await runtime.run(refused, "tickets.file", input={"title": "a"})
        assert "now renewed. The call was not sent again" in failed.error.message
        assert server.calls == ["file"]
        assert (await runtime.call_tool("tickets.file", {"title": "a"})).result == "filed"
    assert server.visits == 1


async def test_an_expired_token_is_refreshed_before_an_effect_is_sent(server, monkeypatch):
    now = time.time

    @covey.agent
    async def late(task, ctx):
        await ctx.call_tool("tickets.look", {})
        monkeypatch.setattr(time, "time", lambda: now() + LIFETIME)
        server.access.clear()
        return await ctx.call_tool("tickets.file", {"title": "a"})

    await mcp("login", "tickets")
    async with load() as runtime:
        assert (await runtime.run(late)).result == "filed"
    assert server.grants == ["authorization_code", "refresh_token"]
    assert server.calls == ["look", "file"]


@pytest.mark.slow
async def test_processes_share_one_refresh(server):
    await mcp("login", "tickets")
    server.access.clear()
    script = (
        "import asyncio, covey, mcp.client.oauth\n"
        "async def main():\n"
        "    async with covey.Runtime.load(journal=':memory:') as runtime:\n"
        "        print(flush=True), input()\n"
        "        print((await runtime.call_tool('tickets.look')).result)\n"
        "asyncio.run(main())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(3)]
    for each in processes:
        each.stdout.readline()
    for each in processes:
        print(file=each.stdin, flush=True)
    assert [each.communicate()[0] for each in processes] == ["no tickets\n"] * 3
    assert server.grants == ["authorization_code", "refresh_token"]


@pytest.mark.slow
async def test_a_call_that_needs_another_scope_names_it(server):
    server.scope_to_file = "write"
    await mcp("login", "tickets")
    async with load() as runtime:
        stopped = await runtime.call_tool("tickets.file", {"title": "a"})
        assert "`covey mcp login tickets --scope write`" in stopped.error.message
        assert "scopes: read write" in await mcp("login", "tickets", "--scope", "write")
        assert (await runtime.resume(stopped.run)).result == "filed"

        server.scope_to_file = "$(reboot)"
        stopped = await runtime.call_tool("tickets.file", {"title": "b"})
        assert "`covey mcp login tickets`" in stopped.error.message
    assert server.filed == ["a"]


@pytest.mark.slow
async def test_a_login_is_for_one_address_whatever_its_name(server):
    assert "Logged in" in await mcp("login", server.url)
    async with load() as runtime:
        assert (await runtime.call_tool("tickets.look")).result == "no tickets"
    declare(url=f"{server.url}?team=other")
    async with load() as runtime:
        assert "needs a login" in (await runtime.call_tool("tickets.look")).error.message


@pytest.mark.slow
async def test_logout_revokes_and_stops_a_runtime_that_is_connected(server):
    assert "There is no login" in await mcp("logout", "tickets")
    await mcp("login", "tickets")
    async with load() as runtime:
        await runtime.call_tool("tickets.look")
        assert await mcp("logout", "tickets") == "Logged out of tickets.\n"
        assert server.refresh == {}
        assert (await runtime.call_tool("tickets.look")).error.kind == "login"


async def test_logout_works_with_settings_that_a_login_would_refuse(server):
    await mcp("login", "tickets")
    declare(url=server.url, oauth={"client_id": "ours", "client_secret": CLIENT_SECRET})
    assert await mcp("logout", "tickets") == "Logged out of tickets.\n"
    assert server.refresh == {}


@pytest.mark.slow
async def test_tokens_are_secrets(server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "mcp.client")
    await mcp("login", "tickets")
    agent = clerk(call("tickets__leak"), "Done.")
    async with load(agent) as runtime:
        await runtime.run("clerk", "Look.")
        assert (await runtime.call_tool("tickets.leak")).result == " ".join(server.issued)
    assert agent.model.requests[-1].messages[-1].text == "[redacted] [redacted]"
    seen = stored_in(tmp_path / "journal.db") + caplog.text.encode()
    assert not [token for token in server.issued if token.encode() in seen]


@pytest.mark.parametrize(
    ("workspace", "path"), [(".", ".covey/mcp-logins"), (".covey", "mcp-logins")]
)
async def test_file_tools_cannot_read_a_login(server, home, workspace, path):
    await mcp("login", "tickets")
    (stored,) = os.listdir(home / ".covey/mcp-logins")
    async with load(workspace=home / workspace) as runtime:
        outcome = await runtime.call_tool("read", {"path": f"{path}/{stored}"})
    assert "no tool may read or change it" in outcome.error.message


@pytest.mark.slow
async def test_client_credentials_need_no_person_and_no_file(server, home, monkeypatch):
    oauth = {"grant": "client_credentials", "client_id": "robot", "client_secret": "${ROBOT}"}
    declare(url=server.url, oauth=oauth | {"issuer": server.issuer, "scopes": ["read"]})

    async def look():
        async with load() as runtime:
            outcome = await runtime.call_tool("tickets.look")
        return outcome.result or outcome.error.message

    assert "needs ROBOT, which is not set" in await look()
    monkeypatch.setenv("ROBOT", "not-the-secret-0123")
    assert "'invalid_client'. Check the client's id and credentials under oauth" in await look()
    monkeypatch.setenv("ROBOT", CLIENT_SECRET)
    assert await look() == "no tickets"
    assert (list(server.access.values()), os.listdir(home)) == ([["read"]], [])
    assert "needs no login" in await mcp("login", "tickets")

    server.grants.clear()
    declare(url=server.url, oauth=oauth)
    assert "but no oauth.issuer" in await look()
    assert server.grants == []


@pytest.mark.slow
async def test_a_client_that_was_registered_by_hand(server):
    server.registers = False
    assert "Register one there, and set oauth.client_id" in await mcp("login", "tickets")

    with socket.create_server(("127.0.0.1", 0)) as taken:
        redirect_uri = f"http://127.0.0.1:{taken.getsockname()[1]}/callback"
        declare(url=server.url, oauth={"client_id": "ours", "redirect_uri": redirect_uri})
        assert "Could not listen for the callback" in await mcp("login", "tickets")
    assert "Logged in" in await mcp("login", "tickets")
    server.access.clear()
    async with load() as runtime:
        assert (await runtime.call_tool("tickets.look")).result == "no tickets"


async def test_a_login_that_cannot_succeed_says_why(server):
    assert 'Did you mean "tickets"?' in await mcp("login", "ticket")
    server.consents = False
    assert "access_denied" in await mcp("login", "tickets")
    declare(url=server.url, headers={"Authorization": "Bearer a"})
    assert "takes no login" in await mcp("login", "tickets")
    async with load() as runtime:
        outcome = await runtime.call_tool("tickets.look")
    assert "Check the credentials in its headers" in outcome.error.message


async def test_a_name_that_the_project_lacks_points_to_the_url():
    assert "only Python code declares, give its url" in await mcp("login", "tickets")


async def test_a_refresh_that_fails_for_now_says_how_long_to_wait(server):
    await mcp("login", "tickets")
    server.access.clear()
    server.issues_tokens = False
    async with load() as runtime:
        outcome = await runtime.call_tool("tickets.look")
    assert re.search(r"HTTP 503\. Try again in \d s\.$", outcome.error.message)


@pytest.mark.slow
async def test_errors_name_the_setting_that_is_wrong(server):
    async def file(**credentials):
        oauth = {"grant": "client_credentials", "client_id": "robot", "issuer": server.issuer}
        declare(url=server.url, oauth=oauth | credentials)
        async with load() as runtime:
            return (await runtime.call_tool("tickets.file", {"title": "a"})).error.message

    server.scope_to_file = "write"
    assert "a scope that oauth.scopes lacks" in await file(client_secret=CLIENT_SECRET)
    assert "oauth.private_key is not a PEM key" in await file(private_key="not-a-key-0123456789")
    declare(url=server.url, oauth={"redirect_uri": "http://localhost/callback"})
    assert "oauth.redirect_uri must be on this machine" in await mcp("login", "tickets")
