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
EMIT = "OTEL_INSTRUMENTATION_GENAI_EMIT_EVENT"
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


def traced(receiver, code):
    """Runs `code` in a program that has set its own providers."""
    providers = f"""
        from opentelemetry import logs, trace
        from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.logs import LoggerProvider
        from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        import covey
        from covey.testing import ScriptedModel, call

        trace.set_tracer_provider(spans := TracerProvider())
        spans.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter("{receiver.url}/v1/traces")))
        logs.set_logger_provider(events := LoggerProvider())
        exporter = OTLPLogExporter("{receiver.url}/v1/logs")
        events.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    """
    assert python(textwrap.dedent(providers) + textwrap.dedent(code)).stderr == ""


def said(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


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
    assert chat.attributes.pop("gen_ai.response.model") == chat.attributes["gen_ai.request.model"]
    assert chat.attributes == {
        "covey.run.id": "r",
        "covey.step.key": "clerk/turn-1",
        "covey.status": "completed",
        "covey.cost_usd": 0.00011,
        "gen_ai.conversation.id": "s",
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "lab",
        "gen_ai.request.model": "m",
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
    assert receiver.events == []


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


@pytest.mark.parametrize(
    ("mode", "emit", "on_spans", "on_events"),
    [
        ("NO_CONTENT", "", False, []),
        ("everything", "true", False, [False]),
        ("SPAN_ONLY", "", True, []),
        ("EVENT_ONLY", "", False, [True]),
        (" span_and_event", "", True, [True]),
        ("SPAN_AND_EVENT", "false", True, []),
    ],
)
def test_content_goes_where_the_variables_say(
    project, emulator, receiver, monkeypatch, mode, emit, on_spans, on_events
):
    monkeypatch.setenv(CONTENT, mode)
    monkeypatch.setenv(EMIT, emit)
    emulator.script(Say("PRIVATE answer"))

    done = covey_command(project, "run", "clerk", "PRIVATE task")

    assert (done.returncode, "warning" in done.stderr) == (0, False)
    assert ["PRIVATE" in str(span) for span in receiver.spans] == [on_spans] * 2
    assert ["PRIVATE" in str(event) for event in receiver.events] == on_events


def test_each_model_call_has_an_event_with_structured_content(
    project, emulator, receiver, monkeypatch
):
    monkeypatch.setenv(CONTENT, "EVENT_ONLY")
    emulator.script(REFUND, Fail(400, "PRIVATE reason"))

    covey_json(project, "run", "clerk", f"Use {KEY}", "--yes", code=1)

    (chat, _, failed, _), (first, second) = receiver.spans, receiver.events
    assert first.name == "gen_ai.client.inference.operation.details"
    assert (first.span, second.span) == (chat.id, failed.id)
    assert first.attributes.items() >= chat.attributes.items()
    assert first.attributes["gen_ai.input.messages"] == [said("user", "Use [redacted]")]
    assert "PRIVATE instructions" in first.attributes["gen_ai.system_instructions"][0]["content"]
    (reply,) = first.attributes["gen_ai.output.messages"]
    assert reply["parts"][0]["arguments"] == {"memo": "PRIVATE memo"}
    assert second.attributes["error.type"] == failed.attributes["error.type"]
    assert "PRIVATE" not in str(receiver.spans)
    assert KEY.encode() not in receiver.raw


@pytest.mark.parametrize("exporter", ["", "none"])
def test_events_need_an_endpoint_for_logs(project, receiver, monkeypatch, exporter):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{receiver.url}/v1/traces")
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", exporter)
    monkeypatch.setenv(CONTENT, "SPAN_AND_EVENT")

    done = covey_command(project, "run", "quick")

    warning = "warning: no events are sent. Set OTEL_EXPORTER_OTLP_LOGS_ENDPOINT.\n"
    assert done.stderr == ("" if exporter else warning)
    assert "PRIVATE" in str(receiver.spans)


def test_a_span_has_the_model_that_answered_and_its_reasoning_tokens(receiver):
    code = """
        usage = covey.Usage(10, 50, reasoning_tokens=40)
        named = covey.Reply(covey.Message("assistant", "Hi."), usage=usage, model="m-2026-01")
        model = ScriptedModel([named, "Hi."], name="lab/m")
        runtime = covey.Runtime([covey.ModelAgent("a")], model=model, journal=":memory:")
        assert runtime.run_sync("a", "Go.").usage.reasoning_tokens == 40
        runtime.run_sync("a", "Go.")
    """

    traced(receiver, code)

    keys = ("request.model", "response.model", "usage.reasoning.output_tokens")
    chats = [span.attributes for span in receiver.spans if span.name == "chat m"]
    assert [[each.get(f"gen_ai.{key}") for key in keys] for each in chats] == [
        ["m", "m-2026-01", 40],
        ["m", None, None],
    ]


def test_a_request_is_captured_as_the_hooks_changed_it(receiver, monkeypatch):
    monkeypatch.setenv(CONTENT, "SPAN_AND_EVENT")
    code = """
        from dataclasses import replace

        @covey.tool(read_only=True)
        def look() -> str:
            return "PRIVATE record"

        @covey.before(action="model")
        def mask(call):
            old = call.request.messages
            new = tuple(replace(each, text=each.text.replace("PRIVATE", "X")) for each in old)
            return call.replace(request=replace(call.request, messages=new))

        flow = covey.Sequential("flow", agents=[covey.ModelAgent("a", tools=[look])])
        model = ScriptedModel([call("look"), "Done."])
        runtime = covey.Runtime([flow], model=model, journal=":memory:")
        runtime.use(mask)
        runtime.run_sync("flow", "PRIVATE task").check()
    """

    traced(receiver, code)

    first, second = (event.attributes["gen_ai.input.messages"] for event in receiver.events)
    assert first == [said("user", "X task")]
    assert [message["parts"][0]["response"] for message in second] == ["X record"]
    assert "PRIVATE" not in str([span for span in receiver.spans if span.name.startswith("chat")])


def test_what_hooks_refuse_or_withhold_is_never_captured(receiver, monkeypatch):
    monkeypatch.setenv(CONTENT, "SPAN_AND_EVENT")
    code = """
        from dataclasses import replace

        @covey.tool(read_only=True)
        def look() -> str:
            return "A record."

        def refuse(call):
            raise covey.Rejected("no")

        def trim(call):
            messages = [m for m in call.request.messages if m.role != "tool"]
            return call.replace(request=replace(call.request, messages=tuple(messages)))

        def run(prompt, *hooks):
            model = ScriptedModel([["PRIVATE aside", call("look")], "PRIVATE answer"])
            flow = covey.Sequential("flow", agents=[covey.ModelAgent("a", tools=[look])])
            runtime = covey.Runtime([flow], model=model, journal=":memory:")
            for hook in hooks:
                runtime.use(hook)
            return runtime.run_sync("flow", prompt).status

        for action in ("agent", "model"):
            assert run("PRIVATE task", covey.before(refuse, action=action)) == "rejected"
        rewrite = covey.after(lambda call, result: "Safe.", action="agent", agent="flow")
        assert run("Go.", rewrite, covey.before(trim, action="model")) == "completed"
    """

    traced(receiver, code)

    assert b"PRIVATE" not in receiver.raw
    assert len(receiver.events) == 3
    assert "Safe." in receiver.spans[-1].attributes["gen_ai.output.messages"]
    assert "gen_ai.output.messages" not in receiver.spans[-2].attributes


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
