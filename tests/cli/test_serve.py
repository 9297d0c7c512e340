import asyncio
import re
import signal
import socket
import subprocess

import pytest

from tests.server.support import client_for, serve_command
from tests.support import COVEY, covey_command, until, write_files

pytestmark = pytest.mark.slow

AGENT = """
    import asyncio, pathlib, covey

    def mark(name):
        with open(name, "a") as file:
            file.write(".")

    @covey.agent
    async def slow(task, ctx):
        await ctx.step("mark", mark, task.prompt)
        while not pathlib.Path("go").exists():
            await asyncio.sleep(0.02)
        return "done"
"""


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
async def test_a_restart_recovers_the_servers_runs_and_no_others(tmp_path, stop):
    write_files(tmp_path, {"agents/a.py": AGENT})
    with subprocess.Popen(
        [*COVEY, "run", "slow", "cli", "--id", "cli"], stdin=subprocess.DEVNULL
    ) as cli:
        async with serve_command(tmp_path) as first:
            await first.post("/runs", {"agent": "slow", "prompt": "web", "id": "web"})
            await until(lambda: (tmp_path / "cli").exists())
            cli.terminate()
            async for event in first.events("web"):
                if event["type"] == "StepCompleted":
                    first.process.send_signal(stop)  # With this stream still open.
                    if stop == signal.SIGKILL:
                        break
            assert await asyncio.to_thread(first.process.wait) == (
                0 if stop == signal.SIGTERM else -9
            )
    (tmp_path / "go").touch()

    async with serve_command(tmp_path) as second:
        events = [each async for each in second.events("web", follow=True)]

        assert (events[-1]["outcome"]["result"], (tmp_path / "web").read_text()) == ("done", ".")
        assert (await second.get("/runs/cli"))["status"] == "interrupted"
        assert second.token == first.token


async def test_an_edit_reaches_the_running_server_and_the_token_can_be_replaced(tmp_path):
    write_files(tmp_path, {".covey/token": "an-old-token-of-some-length"})

    async with serve_command(tmp_path, "--new-token") as served:
        write_files(tmp_path, {"agents/a.md": "---\ntools: 5\n---"})
        while not (problems := (await served.get("/project"))["problems"]):
            await asyncio.sleep(0.1)

    assert (problems[0]["file"], problems[0]["line"]) == ("agents/a.md", 2)
    assert "old" not in served.token


@pytest.mark.parametrize("place", ["environment", ".env"])
async def test_a_token_that_the_user_supplied_works_and_is_not_printed(
    project, start, monkeypatch, place
):
    token = "a-token-that-the-user-chose"
    if place == ".env":
        write_files(project, {".env": f"COVEY_TOKEN={token}"})
    else:
        monkeypatch.setenv("COVEY_TOKEN", token)

    server = start("serve", "--port", "0", "--new-token")
    address = (await asyncio.to_thread(server.stdout.readline)).strip()
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", address)
    async with client_for(address.removesuffix("/"), token) as client:
        assert (await client.get("/api/v1/runs")).status_code == 200
    server.terminate()
    out, err = await asyncio.to_thread(server.communicate)

    assert token not in out + err
    assert "--new-token has no effect" in err


def test_a_port_that_is_taken_is_a_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = covey_command(tmp_path, "serve", "--port", taken.getsockname()[1])

    assert (done.returncode, "Address already in use. Choose" in done.stderr) == (2, True)


async def test_a_server_warns_that_it_cannot_notify(tmp_path, capfd):
    write_files(tmp_path, {"covey.yaml": 'notify: [{on: [failed], url: "${OPS_HOOK}"}]'})
    async with serve_command(tmp_path):
        assert "warning: notify needs OPS_HOOK, which is not set" in capfd.readouterr().err
