"""A real model on a real llama-server, over each of the three formats."""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

import covey
from covey.models import BLOCK_VARIABLE
from covey.types.errors import ModelError
from covey.types.messages import Message, ToolUse
from covey.types.schema import mismatch
from tests.models.support import READ
from tests.support import covey_command

pytestmark = pytest.mark.llama

APIS = ["chat", "responses", "anthropic"]
QUESTION = Message("user", "What is the capital of France?")
# No model would come up with these names unless the server held it to them.
SCHEMA = {
    "type": "object",
    "properties": {
        "zq_city": {"type": "string", "maxLength": 20},
        "zq_mood": {"enum": ["x7", "y9"]},
    },
    "required": ["zq_city", "zq_mood"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def gguf():
    path = Path(os.environ.get("COVEY_TEST_GGUF", ""))
    assert shutil.which("llama-server"), "llama-server is not on PATH"
    assert path.is_file(), "set COVEY_TEST_GGUF to a file that .ci/smol_gguf.py wrote"
    return path.absolute()


@pytest.fixture(scope="module")
def url(gguf, tmp_path_factory):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    log = tmp_path_factory.mktemp("llama") / "log"
    command = ["llama-server", "-m", gguf, "--port", str(port), "-c", "1024", "-t", "1", "--jinja"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not is_healthy(port):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_healthy(port):
    try:
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
            return b" 200 " in connection.recv(100)
    except OSError:
        return False


@pytest.fixture(params=APIS)
def lab(request, caller, url):
    caller.build({"lab": {"api": request.param, "base_url": url}})
    return caller


@pytest.mark.parametrize("provider", [*APIS, "local"])
async def test_markdown_agents_give_text_and_typed_output(
    gguf, url, tmp_path, monkeypatch, provider
):
    monkeypatch.delenv(BLOCK_VARIABLE, raising=False)
    monkeypatch.delenv("COVEY_MODEL", raising=False)
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    settings = {"model": "lab/smol", "providers": {"lab": {"api": provider, "base_url": url}}}
    if provider == "local":
        settings = {"model": f"local/{gguf}"}
    (tmp_path / "covey.yaml").write_text(json.dumps(settings))
    (tmp_path / "agents").mkdir()
    shared = "description: Knows capitals.\ntools: []\nbehavior: deterministic\nmax_output: 100"
    for name, more in (("plain", ""), ("typed", f"output: {json.dumps(SCHEMA)}\n")):
        text = f"---\n{shared}\n{more}---\nAnswer in one short sentence.\n"
        (tmp_path / "agents" / f"{name}.md").write_text(text)

    async with covey.Runtime.load(tmp_path, journal=":memory:") as runtime:
        plain = await runtime.run("plain", QUESTION.text)
        typed = await runtime.run("typed", QUESTION.text)

    assert (plain.error, typed.error) == (None, None)
    assert "Paris" in plain.result
    assert mismatch(typed.result, SCHEMA) is None
    assert typed.usage.output_tokens > 0
    assert typed.usage.cost_usd == (0 if provider == "local" else None)


@pytest.mark.timeout(600)
def test_the_supervisor_ends_with_an_honest_status(gguf, tmp_path, monkeypatch):
    """However poor the model's answers are, the status, the exit code and the report agree."""
    monkeypatch.delenv(BLOCK_VARIABLE, raising=False)
    monkeypatch.setenv("LLAMA_ARG_THREADS", "2")
    models = {str(gguf): {"max_output": 150}}
    settings = {"model": f"local/{gguf}", "providers": {"local": {"models": models}}}
    (tmp_path / "covey.yaml").write_text(json.dumps(settings | {"policy": {"deny": ["*"]}}))

    done = covey_command(tmp_path, "run", "supervisor", QUESTION.text, "--iterations", 4, "--json")

    outcome = json.loads(done.stdout)
    assert {"completed": 0, "failed": 1, "rejected": 4}[outcome["status"]] == done.returncode
    assert outcome["usage"]["output_tokens"] > 0
    if outcome["status"] == "failed":
        assert outcome["error"]["kind"] in ("plan", "output", "max_output", "iterations")
    else:
        report = outcome["result"]
        finished = {id for id, each in report["subtasks"].items() if each["status"] == "completed"}
        assert report["approved"] == (outcome["status"] == "completed")
        assert report["result"].keys() == finished
        assert finished or not report["approved"]


async def test_text_streams_and_is_counted(lab):
    reply = await lab.ask("lab/smol", QUESTION, temperature=0, max_output=30)
    assert "Paris" in reply.message.text == "".join(lab.listener.said)
    assert reply.usage.input_tokens > 10
    assert 0 < reply.usage.output_tokens <= 30


@pytest.mark.parametrize(
    "options", [{}, {"tools": (READ,), "answer_now": True}, {"thinking": "off"}]
)
async def test_the_server_enforces_a_schema(lab, options):
    reply = await lab.ask(
        "lab/smol", QUESTION, output_schema=SCHEMA, temperature=0, max_output=100, **options
    )
    assert mismatch(json.loads(reply.message.text), SCHEMA) is None


async def test_a_history_with_tools_is_accepted_and_the_cap_is_reported(lab):
    called = Message("assistant", "Looking.", calls=(ToolUse("a", "read", {"path": "a"}),))
    history = [QUESTION, called, Message("tool", "Paris", call_id="a")]
    history += [Message("assistant", "Paris."), Message("user", "Write a long story about it.")]
    reply = await lab.ask("lab/smol", *history, tools=(READ,), temperature=0, max_output=3)
    assert (reply.stop, reply.usage.output_tokens) == ("length", 3)


async def test_an_overflow_is_recognised(lab):
    with pytest.raises(ModelError) as caught:
        await lab.ask("lab/smol", Message("user", "a b c " * 1000))
    assert caught.value.kind == "context"


async def test_a_file_that_is_no_model_is_reported(caller, gguf, tmp_path):
    (tmp_path / "bad.gguf").write_text("Not a model.")
    with pytest.raises(ModelError, match=r"(?s)llama-server stopped.*model"):
        await caller.ask("local/bad.gguf")
