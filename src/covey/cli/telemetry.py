"""Sends a command's traces to the OTLP collector that its environment names, if it names one."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from covey import __version__
from covey.cli.loading import export_dotenv
from covey.cli.output import note

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

FLUSH_SECONDS = 3
# The SDK's default is five seconds, and a crash would lose that much of the trace.
BATCH_MILLISECONDS = 1000
_NO_TRACES = "warning: no traces are sent:"

Shutdown = Callable[[], object]


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Export traces during the block. A tracing failure never affects the command or exit code."""
    _export_otel_variables()
    if not _is_enabled():
        yield
        return
    from opentelemetry import context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    from covey.reports.telemetry import is_tracing

    failures = _ExportFailures()
    # A launcher such as opentelemetry-instrument has a provider of its own, and flushes it.
    shutdowns = [] if is_tracing() else _set_up(failures)
    carrier = {key: os.environ.get(key.upper(), "") for key in ("traceparent", "tracestate")}
    token = context.attach(TraceContextTextMapPropagator().extract(carrier))
    try:
        yield
    finally:
        context.detach(token)
        if shutdowns and (not _flushed(shutdowns) or failures.seen):
            note(
                "warning: some traces were not delivered. "
                "Check the collector and the OTEL_EXPORTER_OTLP_* variables."
            )


class _ExportFailures(logging.Handler):
    """Notes failures in place of the exporter's log, which can quote the endpoint's credentials."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.seen = False

    def emit(self, record: logging.LogRecord) -> None:
        self.seen = True


def _export_otel_variables() -> None:
    try:
        # Parsing `.env` needs imports that most commands can do without.
        if not (Path(".env").is_file() and b"OTEL_" in Path(".env").read_bytes()):
            return
    except OSError:
        return
    from covey.types.errors import ConfigError

    with contextlib.suppress(ConfigError):  # The command reports a bad file.
        export_dotenv("OTEL_")


def _is_enabled() -> bool:
    return (
        bool(_setting("ENDPOINT"))
        and os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true"
        and os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() != "none"
    )


def _setting(name: str, signal: str = "TRACES") -> str:
    names = (f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, (os.environ.get(each, "").strip() for each in names)), "")


def _set_up(failures: _ExportFailures) -> list[Shutdown]:
    if _setting("PROTOCOL") == "grpc":
        hint = "Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, and use the HTTP port."
        note(f"{_NO_TRACES} covey exports over HTTP, not gRPC. {hint}")
        return []
    logger = logging.getLogger("opentelemetry")
    logger.addHandler(failures)
    logger.propagate = False
    try:
        return _providers()
    except ImportError:
        note(f"{_NO_TRACES} the exporter is missing. Install covey with its otel extra.")
    except (ValueError, OSError):
        note(f"{_NO_TRACES} the SDK refuses the value of an OTEL_* variable. Correct it.")
    return []


def _providers() -> list[Shutdown]:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # The exporter would treat an empty value as an address.
    for name in ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"):
        if not os.environ.get(name, "").strip():
            os.environ.pop(name, None)
    own = Resource.create({"service.name": "covey", "covey.version": __version__})
    resource = own.merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    delay = None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else BATCH_MILLISECONDS
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=delay))
    shutdowns = [provider.shutdown, *_event_provider(resource)]
    trace.set_tracer_provider(provider)
    return shutdowns


def _event_provider(resource: "Resource") -> list[Shutdown]:
    """Export the events of model calls, which OpenTelemetry sends as logs, if they are wanted."""
    from covey.reports.telemetry import logs_module
    from covey.reports.tracing import Capture

    is_off = os.environ.get("OTEL_LOGS_EXPORTER", "").strip().lower() == "none"
    if is_off or not Capture.of(os.environ).emits_events:
        return []
    if not _setting("ENDPOINT", "LOGS"):
        note("warning: no events are sent. Set OTEL_EXPORTER_OTLP_LOGS_ENDPOINT.")
        return []
    exporter = logs_module("opentelemetry.exporter.otlp.proto.http", "log_exporter")
    processor = logs_module("opentelemetry.sdk", "logs.export").BatchLogRecordProcessor
    provider = logs_module("opentelemetry.sdk", "logs").LoggerProvider(
        resource=resource, shutdown_on_exit=False
    )
    provider.add_log_record_processor(processor(exporter.OTLPLogExporter()))
    logs_module("opentelemetry", "logs").set_logger_provider(provider)
    return [provider.shutdown]


def _flushed(shutdowns: Sequence[Shutdown]) -> bool:
    # The SDK waits 30 s for a collector that is down. A daemon thread can be abandoned.
    closing = threading.Thread(target=lambda: [each() for each in shutdowns], daemon=True)
    closing.start()
    with contextlib.suppress(KeyboardInterrupt):  # The command has printed its outcome already.
        closing.join(FLUSH_SECONDS)
    return not closing.is_alive()
