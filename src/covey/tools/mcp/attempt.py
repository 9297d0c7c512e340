"""Per-request state for MCP calls. The SDK's tasks inherit it from the requesting task."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

_HTTP_LOGGERS = ("connection", "http11", "http2", "proxy", "socks")


@dataclass(frozen=True, slots=True)
class Fault:
    """A failure of the transport. `what` completes a sentence that starts with the server."""

    what: str
    in_doubt: bool = True
    """Whether the server may have acted on the request."""
    needs_login: bool = False


@dataclass(slots=True)
class Attempt:
    has_effects: bool = False
    accepted: bool = False
    """The server has accepted a request, so the refusal of a later one does not undo the call."""
    fault: Fault | None = None
    """The SDK reports all HTTP failures alike, so the transport stores the real cause here."""


current: ContextVar[Attempt | None] = ContextVar("covey.mcp.attempt", default=None)


@contextlib.contextmanager
def attempting(*, has_effects: bool = False) -> Iterator[Attempt]:
    token = current.set(attempt := Attempt(has_effects))
    try:
        yield attempt
    finally:
        current.reset(token)


def mute_libraries() -> None:
    """Drop what the SDK and its HTTP client log during an attempt, and nothing else of theirs.

    They log whole URLs, headers and messages, in more spellings than redaction could know.
    """
    sdk = [name for name in list(logging.root.manager.loggerDict) if name.startswith("mcp.")]
    # "client" is the name that the SDK's session logs under.
    for name in (*sdk, "client", "httpx2", *(f"httpcore2.{each}" for each in _HTTP_LOGGERS)):
        logging.getLogger(name).addFilter(_is_outside_attempt)


def _is_outside_attempt(_: logging.LogRecord) -> bool:
    return current.get() is None
