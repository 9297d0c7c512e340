"""A process can set its tracer provider only once, so everything here runs in a child."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.emulator import Emulator, Fail, Say
from tests.support import COVEY, covey_command, covey_json, until, write_files

pytestmark = pytest.mark.slow

KEY = "sk-marker-0123456789"
TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
REFUND = Say(calls=[("refund", {"memo": "PRIVATE memo"}, "call_7")], usage=(100, 10))

CODE = '''
    import asyncio, pathlib
    import covey

    @covey.tool(approval=True)
    def refund(memo: str) -> str:
        """Refund an order."""
        return "PRIVATE receipt"

    @covey.agent
    def quick():
        return {"score": 700, "name": "PRIVATE"}

    @covey.agent
    def broken():
        raise ValueError("PRIVATE")

    @covey.agent
    async def patient():
        while not pathlib.Path("go").exists():
            await asyncio.sleep(0.01)
'''
WORKFLOWS = """
    orchestration:
      slow: {pattern: sequential, agents: [quick, patient]}
      routed:
        pattern: conditional
        initial: quick
        routing_rules: [{condition: "quick.name != ''", agents: [broken]}]
        fallback: {agent_error: skip_agent}
"""


@pytest.fixture
def emulator():
    with Emulator() as emulator:
        yield emulator


@pytest.fixture
def project(tmp_path, emulator, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("LAB_KEY", KEY)
    files = {
        "covey.yaml": f"""
            model: lab/m
            providers:
              lab:
                base_url: {emulator.url}/v1
                api_key_env: LAB_KEY
                models: {{m: {{input_usd: 1, output_usd: 1}}}}
        """,
        "agents/code.py": CODE,
        "agents/clerk.md": "---\ntools: refund\n---\nPRIVATE instructions.",
        "workflows/all.yaml": WORKFLOWS,
    }
    return write_files(tmp_path / "project", files)


def python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, input="")


def test_a_run_approved_from_a_second_process_is_one_trace(project, emulator, receiver):
    emulator.script(REFUND, Say("PRIVATE answer"))

    def under(trace, span):
        return os.environ | {"TRACEPARENT": f"00-{trace}-{span}-01"}

    arguments = ("run", "clerk", "PRIVATE task", "--id", "r", "--session", "s")
    waiting = covey_json(project, *arguments, code=3, env=under(TRACE, CALLER))
    covey_json(project, "approve", waiting["approvals"][0]["id"], env=under("1" * 32, "2" * 16))

    agent = "invoke_agent clerk"
    assert receiver.outline() == [
        ("chat m", "completed", agent),
        ("execute_tool refund", "waiting", agent),
        (agent, "waiting", None),
        ("execute_tool refund", "completed", agent),
        ("chat m", "completed", agent),
        (agent, "completed", agent),
    ]
    chat, asked, first, tool, _, second = receiver.spans
    assert {(span.trace, span.service) for span in receiver.spans} == {(TRACE, "covey")}
    assert (first.parent, second.parent, second.links) == (CALLER, first.id, ["2" * 16])
    assert chat.attributes == {
        "covey.run.id": "r",
        "covey.step.key": "clerk/turn-1",
        "covey.status": "completed",
        "covey.cost_usd": 0.00011,
        "gen_ai.conversation.id": "s",
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "lab",
        "gen_ai.request.model": "m",
        "gen_ai.response.model": "m",
        "gen_ai.response.finish_reasons": ["tool_call"],
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.cache_write.input_tokens": 0,
    }
    assert tool.attributes["gen_ai.tool.call.id"] == "call_7"
    assert asked.events == [
        ("policy", {"covey.verdict": "ask", "covey.rule": "default", "covey.risk": "high"}),
        ("approval_asked", {"covey.approval.id": waiting["approvals"][0]["id"]}),
    ]
    assert b"PRIVATE" not in receiver.raw


async def test_a_run_that_is_killed_and_resumed_is_one_trace(project, receiver):
    with subprocess.Popen([*COVEY, "run", "slow", "Go.", "--id", "r"], cwd=project) as process:
        try:
            await until(lambda: receiver.spans or process.poll() is not None)
        finally:
            process.kill()
    (project / "go").touch()

    covey_json(project, "resume", "r")

    assert receiver.outline() == [
        ("invoke_agent quick", "completed", None),
        ("invoke_agent patient", "completed", "invoke_workflow slow"),
        ("invoke_workflow slow", "completed", None),
    ]
    before, _, resumed = receiver.spans
    assert len({span.trace for span in receiver.spans}) == 1
    assert resumed.parent == before.parent != ""


def test_decisions_and_failures_under_a_correlation_id(project, receiver, monkeypatch):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    settings = f"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={receiver.url}/v1/traces\nOTEL_SERVICE_NAME=x"
    (project / ".env").write_text(settings)
    id = "0af76519-16cd-43dd-8448-eb211c80319c"

    covey_json(project, "run", "routed", "--correlation-id", id, "--reject-if", "score > 1", code=4)

    assert {(span.trace, span.service) for span in receiver.spans} == {(TRACE, "x")}
    root, broken = receiver.named("invoke_workflow routed"), receiver.named("invoke_agent broken")
    assert (broken.error, broken.attributes["error.type"]) == ("error", "error")
    assert (root.error, root.attributes["covey.status"]) == (None, "rejected")
    route = {"covey.about": "route 1 (broken)", "covey.rule": "quick.name != ''"}
    verdict = {"covey.about": "reject_if", "covey.rule": "score > 1"}
    assert root.events == [
        ("decision", route | {"covey.outcome": "true"}),
        ("detour", {"covey.step": "routed/broken", "covey.action": "skipped"}),
        ("decision", verdict | {"covey.outcome": "true"}),
    ]
    assert b"PRIVATE" not in receiver.raw


def test_content_on_request_and_never_a_key(project, emulator, receiver, monkeypatch):
    monkeypatch.setenv(CONTENT, "true")
    emulator.script(REFUND, Fail(400, f"{KEY} is no good"))

    covey_json(project, "run", "clerk", f"Use {KEY}", "--yes", code=1)

    chat, tool, failed, agent = receiver.spans
    asked = [{"role": "user", "parts": [{"type": "text", "content": "Use [redacted]"}]}]
    assert json.loads(agent.attributes["gen_ai.input.messages"]) == asked
    assert json.loads(chat.attributes["gen_ai.input.messages"]) == asked
    wish = {"type": "tool_call", "id": "call_7", "name": "refund"}
    assert json.loads(chat.attributes["gen_ai.output.messages"]) == [
        {
            "role": "assistant",
            "parts": [wish | {"arguments": {"memo": "PRIVATE memo"}}],
            "finish_reason": "tool_call",
        }
    ]
    assert tool.attributes["gen_ai.tool.call.arguments"] == '{"memo":"PRIVATE memo"}'
    assert tool.attributes["gen_ai.tool.call.result"] == "PRIVATE receipt"
    assert "[redacted] is no good" in failed.error
    assert KEY.encode() not in receiver.raw


def test_a_key_in_an_attached_file_is_redacted(project, emulator, receiver, monkeypatch):
    monkeypatch.setenv(CONTENT, "true")
    emulator.script(Say("Read."))
    (project / "notes.txt").write_text(f"The key is {KEY}")

    covey_json(project, "run", "clerk", "Read.", "--file", "notes.txt")

    assert "The key is [redacted]" in receiver.named("chat m").attributes["gen_ai.input.messages"]


@pytest.mark.parametrize("status", [None, 401])
def test_a_collector_in_trouble_costs_one_warning(project, receiver, monkeypatch, status):
    receiver.status = status
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url.replace("//", f"//u:{KEY}@"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1000")  # Longer than the suite would wait.

    done = covey_command(project, "run", "quick")

    assert (done.returncode, json.loads(done.stdout)["score"]) == (0, 700)
    assert done.stderr == (
        "warning: some traces were not delivered. "
        "Check the collector and the OTEL_EXPORTER_OTLP_* variables.\n"
    )


def test_a_missing_exporter_is_named_with_its_remedy(project):
    code = """
        import sys
        from covey.cli import main
        sys.modules["opentelemetry.exporter"] = None
        main()
    """

    done = python(code, "-C", project, "run", "quick")

    assert (done.returncode, done.stderr) == (
        0,
        "warning: no traces are sent: the exporter is missing. "
        "Install covey with its otel extra.\n",
    )


@pytest.mark.parametrize("words", [("run", "quick"), ("run", "--help")])
def test_nothing_is_imported_unless_it_is_needed(project, monkeypatch, words):
    if "--help" not in words:
        monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    code = """
        import sys
        from covey.cli.app import execute
        print(execute(), "opentelemetry" in sys.modules, file=sys.stderr)
    """

    assert python(code, "-C", project, *words).stderr == "0 False\n"


def test_a_program_s_current_span_comes_before_a_correlation_id(receiver):
    code = """
        import sys
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        import covey

        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(sys.argv[1])))
        trace.set_tracer_provider(provider)
        runtime = covey.Runtime([covey.agent(lambda: 1, name="a")], journal=":memory:")
        with trace.get_tracer("app").start_as_current_span("request"):
            runtime.run_sync("a", correlation_id="case-7")
        for id in ("case-7", "case-7", None):
            runtime.run_sync("a", correlation_id=id)
    """

    assert python(code, f"{receiver.url}/v1/traces").stderr == ""

    inside, request, first, second, alone = receiver.spans
    assert (inside.trace, inside.parent) == (request.trace, request.id)
    assert inside.attributes["covey.correlation.id"] == "case-7"
    assert first.trace == second.trace
    assert len({request.trace, first.trace, alone.trace}) == 3
    assert alone.parent == ""
