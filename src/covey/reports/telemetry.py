"""Finds out whether the program uses OpenTelemetry, and imports its modules."""

import importlib
import sys
from types import ModuleType


def is_tracing() -> bool:
    """Whether the program has set a tracer provider. If it has not, nothing is even imported."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None:
        return False
    unset = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), unset)


def logs_module(package: str, name: str) -> ModuleType:
    """Import one of OpenTelemetry's modules for logs, whose names began with `_` before 1.46."""
    try:
        return importlib.import_module(f"{package}.{name}")
    except ModuleNotFoundError:
        return importlib.import_module(f"{package}._{name}")
