"""A run's events as OpenTelemetry spans, with the GenAI conventions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from covey.execution.requests import turn_name
from covey.execution.run_state import RunState
from covey.execution.screening import REFUSED_MESSAGE, shown_task
from covey.execution.step_state import StepState
from covey.reports import span_content
from covey.reports.entries import is_policy_verdict
from covey.reports.telemetry import logs_module
from covey.types import events as ev
from covey.types.errors import Failure
from covey.types.outcome import status_of
from covey.types.secrets import Secrets
from covey.types.usage import NOTHING, Usage
from covey.types.values import Json, as_text, digest

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span

CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
EVENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_EMIT_EVENT"
INFERENCE_EVENT = "gen_ai.client.inference.operation.details"
_OPERATIONS = {"agent": "invoke_agent", "model": "chat", "tool": "execute_tool"}
_CONTENT_IN_NOTES = ("values", "reason", "workspace", "worktree", "readable")
# The providers that the GenAI conventions name differently from covey.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
}


@dataclass(frozen=True, slots=True)
class Capture:
    """Where prompts and results go, and whether each model call emits an event."""

    on_spans: bool
    on_events: bool
    emits_events: bool

    @classmethod
    def of(cls, env: Mapping[str, str]) -> Self:
        mode, emit = (env.get(v, "").strip().lower() for v in (CONTENT_VARIABLE, EVENT_VARIABLE))
        on_events = mode in ("event_only", "span_and_event")
        emits_events = emit == "true" or (on_events and emit != "false")
        return cls(mode in ("true", "span_only", "span_and_event"), on_events, emits_events)


@dataclass(slots=True)
class _OpenSpan:
    """Content is kept until the span ends, since a hook may yet change or refuse the input."""

    span: "Span"
    action: ev.Action
    usage: Usage = NOTHING
    attributes: dict[str, Any] = field(default_factory=dict)
    input: Json = None
    output: dict[str, Json] = field(default_factory=dict)


class RunTracer:
    """Turns one run's events into spans, for as long as one owner holds the run."""

    def __init__(self, state: RunState, *, capture: Capture, secrets: Secrets) -> None:
        from opentelemetry import trace

        self._api = trace
        self._tracer = trace.get_tracer("covey")
        self._caller = trace.get_current_span().get_span_context()
        self._state = state
        self._capture = capture
        self._keeps_content = capture.on_spans or capture.on_events
        self._logger = None
        if capture.emits_events:
            self._logger = logs_module("opentelemetry", "logs").get_logger("covey")
        self._secrets = secrets
        self._open: dict[str, _OpenSpan] = {}
        self._root = ""
        self._first: Span | None = None

    def begin(self, kind: str) -> str | None:
        """Start a new run's first span, and return its `traceparent` for the journal."""
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        started, parent = self._state.started, None
        if started.correlation_id and not self._caller.is_valid:
            parent = _remote(_correlated(started.correlation_id))
        name = f"{_operation('agent', kind)} {started.agent}"
        self._first = self._tracer.start_span(name, parent, start_time=_nanoseconds(started.at))
        carrier: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(carrier, self._api.set_span_in_context(self._first))
        return carrier.get("traceparent")

    def hand_over(self) -> None:
        """End the first span. Another process executes the run, and adds its spans below it."""
        if self._first:
            self._first.end()

    def __call__(self, event: ev.Event) -> None:
        if isinstance(event, ev.StepStarted):
            self._start(event)
        elif isinstance(event, ev.RunEnded):
            self._end_all(event)
        elif step := self._open.get(event.step or self._root):
            self._update(step, event)

    def _start(self, event: ev.StepStarted) -> None:
        if event.step in self._open:  # An answer came while the run was being suspended.
            return
        if "/" not in event.step:
            self._root = event.step
        span, self._first = self._first or self._new_span(event), None
        self._open[event.step] = step = _OpenSpan(span, event.action)
        recorded = self._state.steps.get(event.step)
        self._set(step, self._attributes(event, recorded))
        if self._keeps_content:
            # A step that begins again does not repeat its input.
            again = recorded.input if recorded and event.input is None else event.input
            self._keep_input(step, event, again)

    def _keep_input(self, step: _OpenSpan, event: ev.Event, input: Json) -> None:
        if step.action != "model":
            step.input = input
        elif (recorded := self._state.steps.get(event.step)) and recorded.input:
            changed = isinstance(event, ev.StepChanged)
            step.input = span_content.new_in_request(recorded, changed=changed)
        else:
            step.input = None

    def _new_span(self, event: ev.StepStarted) -> "Span":
        api, started, is_model = self._api, self._state.started, event.action == "model"
        links = []
        if above := self._open.get(event.step.rpartition("/")[0]):
            parent = api.set_span_in_context(above.span)
        else:
            # A run that began without tracing still gets one trace, named after its id.
            first = started.traceparent or _correlated(started.correlation_id or started.run)
            parent = _remote(first)
            links = [api.Link(self._caller)] if self._caller.is_valid else []
        name = event.name.partition("/")[2] if is_model else event.name
        return self._tracer.start_span(
            self._secrets.redact(f"{_operation(event.action, event.kind)} {name}"),
            parent,
            kind=api.SpanKind.CLIENT if is_model else api.SpanKind.INTERNAL,
            links=links,
            start_time=_nanoseconds(event.at),
        )

    def _attributes(self, event: ev.StepStarted, recorded: StepState | None) -> dict[str, Any]:
        started, action = self._state.started, event.action
        attributes = {
            "covey.run.id": event.run,
            "covey.step.key": event.step,
            "covey.correlation.id": started.correlation_id,
            "gen_ai.conversation.id": started.session,
        }
        if action in _OPERATIONS:
            attributes["gen_ai.operation.name"] = _operation(action, event.kind)
        if action == "agent":
            what = "workflow" if event.kind == "workflow" else "agent"
            attributes[f"gen_ai.{what}.name"] = event.name
        elif action == "model":
            attributes |= _model(event.name)
        elif action == "tool":
            attributes["gen_ai.tool.name"] = event.name
            attributes["gen_ai.tool.call.id"] = _call_id(recorded) if recorded else None
        return attributes

    def _update(self, step: _OpenSpan, event: ev.Event) -> None:
        match event:
            case ev.Spent():
                step.usage += event.usage
                # After a fallback, or on an adapter's agent, this is the model that was asked last.
                answered = {"gen_ai.response.model": event.response_model or None}
                self._set(step, _model(event.model) | answered | _usage(step.usage))
            case ev.StepChanged() if self._keeps_content:
                self._keep_input(step, event, event.input)
            case ev.StepCompleted():
                if step.action == "model":
                    reasons = [span_content.finish_reason(event.value)]
                    self._set(step, {"gen_ai.response.finish_reasons": reasons})
                if self._keeps_content:
                    step.output = span_content.of_output(step.action, event)
                self._end_step(event, "completed", None)
            case ev.StepFailed():
                self._end_step(event, status_of(event.error), event.error)
            case ev.StepCancelled():
                self._end_step(event, "cancelled", None)
            case _ if span_event := self._span_event(event):
                name, facts = span_event
                step.span.add_event(name, self._clean(facts), _nanoseconds(event.at))

    def _span_event(self, event: ev.Event) -> tuple[str, dict[str, Any]] | None:
        """The name and attributes of the span event for `event`, or None if there is none."""
        match event:
            case ev.StepRetried():
                return "retry", {"error.type": event.error.kind}
            case ev.ApprovalAsked():
                return "approval_asked", {"covey.approval.id": event.approval.id}
            case ev.Noted() if event.topic or is_policy_verdict(event):
                private = () if self._capture.on_spans else _CONTENT_IN_NOTES
                shown = {k: v for k, v in event.data.items() if k not in private and v is not None}
                return event.topic or "policy", {f"covey.{k}": as_text(v) for k, v in shown.items()}
        return None

    def _end_step(self, event: ev.Event, status: str, error: Failure | None) -> None:
        # The root's span ends with the run, since a `reject_if` can still reject the result.
        if event.step != self._root:
            self._end(event.step, status, error, event.at)

    def _end_all(self, event: ev.RunEnded) -> None:
        outcome = event.outcome
        for key in reversed(list(self._open)):
            self._end(key, outcome.status, outcome.error, event.at)
        if self._first:  # The run was stopped before its first step.
            self._first.set_attributes({"covey.run.id": event.run, "covey.status": outcome.status})
            self._first.end(_nanoseconds(event.at))
            self._first = None

    def _end(self, key: str, status: str, error: Failure | None, at: float) -> None:
        step = self._open.pop(key)
        self._set(step, {"covey.status": status})
        if error and status == "failed":
            self._set(step, {"error.type": error.kind})
            # A message can quote anything that the step saw.
            why = self._secrets.redact(error.message) if self._capture.on_spans else error.kind
            step.span.set_status(self._api.StatusCode.ERROR, why)
        content = self._secrets.mask(self._input(key, step) | step.output)
        if self._capture.on_spans:
            step.span.set_attributes(self._clean({k: as_text(v) for k, v in content.items()}))
        step.span.end(_nanoseconds(at))
        if self._logger and step.action == "model":
            self._logger.emit(
                event_name=INFERENCE_EVENT,
                timestamp=_nanoseconds(at),
                context=self._api.set_span_in_context(step.span),
                attributes=step.attributes | (content if self._capture.on_events else {}),
            )

    def _input(self, key: str, step: _OpenSpan) -> dict[str, Json]:
        """A step's input as the hooks let it through."""
        input = step.input
        # Every attempt reports its usage, so a request with no usage or reply was never sent.
        has_run = step.output or "gen_ai.usage.input_tokens" in step.attributes
        if input is None or (step.action == "model" and not has_run):
            return {}
        if step.action == "agent":
            shown = shown_task(self._state)
            if key == self._root or shown.get("prompt") == REFUSED_MESSAGE:
                message = {part: shown[part] for part in ("prompt", "input") if part in shown}
                input = message | ({"context": input["context"]} if "context" in input else {})
        return span_content.of_input(step.action, input)

    def _set(self, step: _OpenSpan, attributes: dict[str, Any]) -> None:
        step.attributes |= (cleaned := self._clean(attributes))
        step.span.set_attributes(cleaned)

    def _clean(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Mask secrets. Subscribers get events as they were made, before the journal masks them."""
        return {
            key: self._secrets.redact(value) if isinstance(value, str) else value
            for key, value in attributes.items()
            if value is not None
        }


def _operation(action: ev.Action, kind: str) -> str:
    return "invoke_workflow" if kind == "workflow" else _OPERATIONS.get(action, action)


def _model(name: str) -> dict[str, Any]:
    provider, _, model = name.partition("/")
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model,
    }


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        # Many providers do not report these, so zero may mean unknown.
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "covey.cost_usd": None if usage.cost_usd is None else float(usage.cost_usd),
    }


def _call_id(step: StepState) -> Json:
    """The id that a model gave this call, found by the turn and position in the step's key."""
    place = re.search(r"-(\d+)\.(\d+)$", step.key)
    if not (place and step.parent):
        return None
    turn = step.parent.children.get(turn_name(int(place[1])))
    if not (turn and turn.action == "model" and turn.status == "completed"):
        return None
    calls = dict(enumerate(turn.value["message"].get("calls", ()), 1))
    return calls.get(int(place[2]), {}).get("id")


def _correlated(id: str) -> str:
    """A `traceparent` derived from a correlation id. A UUID is used as the trace id itself."""
    hex = id.replace("-", "").lower()
    is_uuid = re.fullmatch("[0-9a-f]{32}", hex) and int(hex, 16)
    return f"00-{hex if is_uuid else digest(id, 16)}-{digest(id, 8)}-01"


def _remote(traceparent: str) -> "Context":
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract({"traceparent": traceparent})


def _nanoseconds(moment: float) -> int:
    return int(moment * 1e9)
