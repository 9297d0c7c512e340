"""Recognises a timeout or a broken connection, after which a request may have been carried out.

Exceptions are matched by the names of their classes, so no HTTP client has to be imported.
"""

import errno
import re
from collections.abc import Iterator

from covey.types.errors import NothingDone, StepError, chain_of

_NEVER_CONNECTED = {
    "ConnectionRefusedError",
    "gaierror",
    "ConnectError",  # httpx
    "ClientConnectorError",  # aiohttp
    "NewConnectionError",  # urllib3
}
_BROKEN = {
    "ConnectionResetError",
    "ConnectionAbortedError",
    "BrokenPipeError",
    "SSLEOFError",
    "IncompleteRead",  # http.client
    "IncompleteReadError",  # asyncio
    "ReadError",  # httpx
    "WriteError",  # httpx
    "RemoteProtocolError",  # httpx
    "ChunkedEncodingError",  # requests
    "ClientPayloadError",  # aiohttp
    "ClientOSError",  # aiohttp
}
_TIMED_OUT_OR_DISCONNECTED = re.compile(
    "Timeout|TimedOut|DeadlineExceeded|Disconnected|ConnectionClosed|ConnectionLost|ConnectionReset"
)
# These can be ambiguous kind of failure. The exception that they wrap says which.
_AMBIGUOUS = re.compile(r"\w*ConnectionError")


def was_cut_off(error: BaseException, outer: BaseException | None = None) -> bool:
    """Whether `error`, or an exception that led to it, is a timeout or a broken connection.

    `outer` is the exception that the caller was already handling. Python chains it to every new
    exception, but it says nothing about this call.
    """
    never_connected = ambiguous = False
    for each in _causes(error, outer):
        names = [kind.__name__ for kind in type(each).__mro__]
        if isinstance(each, OSError) and each.errno == errno.ENETRESET:
            return True
        if not _NEVER_CONNECTED.isdisjoint(names):
            never_connected = True
        elif not _BROKEN.isdisjoint(names) or any(map(_TIMED_OUT_OR_DISCONNECTED.search, names)):
            return True
        elif any(map(_AMBIGUOUS.fullmatch, names)):
            ambiguous = True
    return ambiguous and not never_connected


def _causes(error: BaseException, outer: BaseException | None) -> Iterator[BaseException]:
    def is_settled(each: BaseException) -> bool:
        # A `StepError` comes from a child step, which has settled its own outcome.
        return each is outer or isinstance(each, StepError | NothingDone)

    for each in chain_of(error, stop_at=is_settled):
        for exception in (each, getattr(each, "reason", None)):  # urllib wraps it as `reason`.
            if isinstance(exception, BaseException):
                yield exception
