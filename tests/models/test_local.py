"""Starting and stopping llama-server, with a small program in its place."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from covey.types.errors import ModelError
from covey.types.messages import Message

MODEL = "local/tiny.gguf"
# Answers with its pid, arguments and environment. It fails its first three health checks.
SERVER = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

if "broken/model" in sys.argv:
    sys.exit("error: failed to load model with " + os.environ["LLAMA_API_KEY"])
loading = iter([503] * 3)

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(next(loading, 200))
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        known = self.headers["authorization"] == "Bearer " + os.environ["LLAMA_API_KEY"]
        self.send_response(200 if known else 401)
        self.end_headers()
        text = json.dumps({"pid": os.getpid(), "argv": sys.argv[1:], "env": list(os.environ)})
        self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

HTTPServer.request_queue_size = 64
HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


@pytest.fixture
def local(caller, tmp_path):
    program = tmp_path / "llama-server"
    program.write_text(f"#!{sys.executable}\n{SERVER}")
    program.chmod(0o755)
    (tmp_path / "tiny.gguf").touch()
    env = {"PATH": str(tmp_path), "OPENAI_API_KEY": "not-for-llama", "HF_TOKEN": "for-the-hub"}
    caller.build({"local": {"models": {"tiny.gguf": {"context": 2048}}}}, env)
    return caller


async def server_of(caller, model=MODEL):
    return json.loads((await caller.ask(model, Message("user", "Who are you?"))).message.text)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def until_gone(pid):
    async with asyncio.timeout(30):
        while is_running(pid):
            await asyncio.sleep(0.02)


async def test_concurrent_calls_share_one_server_which_stops_at_the_end(local, tmp_path):
    server, *others = await asyncio.gather(*(server_of(local) for _ in range(5)))
    assert others == [server] * 4
    assert server["argv"][:4] == ["--model", str(tmp_path / "tiny.gguf"), "--ctx-size", "2048"]
    assert {"HF_TOKEN", "OPENAI_API_KEY"} & set(server["env"]) == {"HF_TOKEN"}
    assert local.listener.beats > 3
    await local.models.aclose()
    assert not is_running(server["pid"])


async def test_a_hub_repository_is_passed_on(local):
    server = await server_of(local, "local/someone/model-GGUF:Q8_0")
    assert server["argv"][:2] == ["--hf-repo", "someone/model-GGUF:Q8_0"]


async def test_a_server_that_cannot_start_is_quoted(local):
    with pytest.raises(ModelError, match=r"failed to load model with \[redacted\]") as caught:
        await local.ask("local/broken/model")
    assert not caught.value.retryable


@pytest.mark.slow
async def test_a_server_that_died_is_started_again(local):
    first = await server_of(local)
    os.kill(first["pid"], 9)
    await until_gone(first["pid"])
    async with asyncio.timeout(30):
        while isinstance(
            second := (await asyncio.gather(server_of(local), return_exceptions=True))[0],
            ModelError,
        ):
            assert second.retryable
    assert second["pid"] != first["pid"]


@pytest.mark.slow
async def test_no_server_is_left_when_covey_is_killed(local, tmp_path):
    code = f"""
import asyncio, os, pathlib
from covey.types.messages import Message, Request
from covey.types.secrets import Secrets
from covey.models import Models
from tests.models.support import RecordingListener

async def main():
    folder = {str(tmp_path)!r}
    model = Models({{}}, {{"PATH": folder}}, {{}}, Secrets(), pathlib.Path(folder)).get({MODEL!r})
    request = Request(model.name, "", (Message("user", "Hi"),))
    reply = await model.reply(request, RecordingListener())
    print(reply.message.text, flush=True)
    os.kill(os.getpid(), 9)

asyncio.run(main())
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, env=env)
    assert killed.returncode == -9
    await until_gone(json.loads(killed.stdout)["pid"])
