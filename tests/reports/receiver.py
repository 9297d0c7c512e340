"""An OTLP/HTTP collector on loopback."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    events: list
    links: list
    error: str | None
    service: str


@dataclass
class Event:
    name: str
    span: str
    attributes: dict


def _value(value):
    kind = value.WhichOneof("value")
    held = kind and getattr(value, kind)
    if kind == "kvlist_value":
        return {each.key: _value(each.value) for each in held.values}
    return [_value(each) for each in held.values] if kind == "array_value" else held


def _attributes(holder):
    return {each.key: _value(each.value) for each in holder.attributes}


def _spans(body):
    for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
        for span in (span for scope in batch.scope_spans for span in scope.spans):
            yield Span(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                _attributes(span),
                [(event.name, _attributes(event)) for event in span.events],
                [link.span_id.hex() for link in span.links],
                span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
                _attributes(batch.resource)["service.name"],
            )


def _events(body):
    for batch in ExportLogsServiceRequest.FromString(body).resource_logs:
        for record in (record for scope in batch.scope_logs for record in scope.log_records):
            yield Event(record.event_name, record.span_id.hex(), _attributes(record))


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans = []
        self.events = []
        self.raw = b""
        self.status = 200
        """None never answers."""
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def named(self, name):
        (span,) = (each for each in self.spans if each.name == name)
        return span

    def outline(self):
        """Each span as it ended: its name, its status and its parent's name."""
        names = {span.id: span.name for span in self.spans}
        return [(s.name, s.attributes["covey.status"], names.get(s.parent)) for s in self.spans]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.status is None:
            self.server.closing.wait()
            return
        if self.path == "/v1/traces":
            self.server.raw += body
            self.server.spans += _spans(body)
        elif self.path == "/v1/logs":
            self.server.raw += body
            self.server.events += _events(body)
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
