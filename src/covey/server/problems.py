"""Errors as HTTP responses. All have the form `{"error": {"kind", "message"}}`."""

from starlette.responses import JSONResponse

from covey.types.errors import ConfigError, CoveyError, NotFound, Taken

_BY_KIND = {"busy": 409, "conflict": 409, "paused": 409, "journal": 503}


class Refused(CoveyError):
    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message, kind=kind)
        self.status = status


def status_of(error: CoveyError) -> int:
    if isinstance(error, Refused):
        return error.status
    if isinstance(error, NotFound):
        return 404
    if isinstance(error, Taken):
        return 409
    return _BY_KIND.get(error.kind, 400 if isinstance(error, ConfigError) else 500)


def problem(error: CoveyError) -> JSONResponse:
    status = status_of(error)
    kind = "not_found" if status == 404 else "conflict" if isinstance(error, Taken) else error.kind
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    message = str(error).encode(errors="replace").decode()
    return JSONResponse({"error": {"kind": kind, "message": message}}, status, headers)
