"""The requests that A2A 1.0 clients send, and the protocol's error codes."""

import mimetypes
import re
from base64 import b64decode
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StrictBool, StrictInt
from pydantic.alias_generators import to_camel

from covey.types.errors import ConfigError, CoveyError
from covey.types.messages import File
from covey.types.schema import Options
from covey.types.values import Json, with_integers

NOT_JSON, INVALID_REQUEST, NO_SUCH_METHOD, INVALID_PARAMS = -32700, -32600, -32601, -32602
NO_SUCH_TASK, NOT_CANCELABLE, NO_PUSH, UNSUPPORTED = -32001, -32002, -32003, -32004
UNSUPPORTED_CONTENT, UNSUPPORTED_VERSION = -32005, -32009
_REASONS = {
    NO_SUCH_TASK: "TASK_NOT_FOUND",
    NOT_CANCELABLE: "TASK_NOT_CANCELABLE",
    NO_PUSH: "PUSH_NOTIFICATION_NOT_SUPPORTED",
    UNSUPPORTED: "UNSUPPORTED_OPERATION",
    UNSUPPORTED_CONTENT: "CONTENT_TYPE_NOT_SUPPORTED",
    UNSUPPORTED_VERSION: "VERSION_NOT_SUPPORTED",
}
_ERROR_INFO = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "domain": "a2a-protocol.org"}

TaskState = Literal[
    "TASK_STATE_UNSPECIFIED",
    "TASK_STATE_SUBMITTED",
    "TASK_STATE_WORKING",
    "TASK_STATE_INPUT_REQUIRED",
    "TASK_STATE_AUTH_REQUIRED",
    "TASK_STATE_COMPLETED",
    "TASK_STATE_FAILED",
    "TASK_STATE_REJECTED",
    "TASK_STATE_CANCELED",
]


class RpcError(CoveyError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    def to_json(self) -> Json:
        """A2A's own errors have an `ErrorInfo`. Those that JSON-RPC defines have none."""
        error = {"code": self.code, "message": str(self)}
        reason = _REASONS.get(self.code)
        return error | {"data": [_ERROR_INFO | {"reason": reason}]} if reason else error


class Shape(BaseModel):
    """As in Protocol Buffers' JSON: either spelling of a name, and unknown fields are ignored."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class RpcRequest(Shape):
    jsonrpc: Literal["2.0"]
    id: StrictInt | str | None = None
    method: str
    params: Any = None


class Part(Shape):
    text: str | None = None
    data: Any = None
    raw: str | None = None
    url: str | None = None
    filename: str = ""
    media_type: str = ""

    def file(self, number: int) -> File:
        name = self.filename or f"part-{number}{mimetypes.guess_extension(self.media_type) or ''}"
        raw = (self.raw or "").rstrip("=")
        charset = re.search(r'charset="?([^";\s]+)', self.media_type, re.IGNORECASE)
        try:  # Padding is optional, and either alphabet may be used.
            data = b64decode(raw + "=" * (-len(raw) % 4), b"-_", validate=True)
            return File(name, data, encoding=charset[1] if charset else None)
        except ValueError as error:
            raise ConfigError(f"the file {name} is not in base64: {error}") from None


class Message(Shape):
    message_id: str = Field(min_length=1)
    parts: list[Part] = Field(min_length=1)
    context_id: str = ""
    task_id: str = ""

    @property
    def text(self) -> str:
        return "\n\n".join(part.text for part in self.parts if part.text)

    @property
    def data(self) -> list[Any]:
        return [with_integers(part.data) for part in self.parts if part.data is not None]

    @property
    def files(self) -> list[File]:
        return [part.file(n) for n, part in enumerate(self.parts, 1) if part.raw is not None]


class Configuration(Shape):
    return_immediately: bool = False
    task_push_notification_config: Any = None


class SendParams(Shape):
    message: Message
    configuration: Configuration = Configuration()


class TaskParams(Shape):
    id: str


class ListParams(Shape):
    context_id: str = ""
    status: TaskState = "TASK_STATE_UNSPECIFIED"
    page_size: int = Field(default=50, ge=1, le=100)
    page_token: str = ""
    status_timestamp_after: AwareDatetime | None = None
    include_artifacts: bool = False

    @property
    def cursor(self) -> tuple[float, str] | None:
        """The time and id of the last task on the page before."""
        if not self.page_token:
            return None
        if not (found := re.fullmatch(r"(\d{1,12}\.\d+):([^\0]+)", self.page_token)):
            raise ConfigError("pageToken is not valid. Send the nextPageToken of the page before.")
        return float(found[1]), found[2]


def page_token(updated_at: float, run: str) -> str:
    # The time is in the token since that run may be updated before the next page is read.
    return f"{updated_at!r}:{run}"


class Verdict(Options):
    """The data part that answers an approval."""

    approval: str
    approved: StrictBool
    note: str = ""
    data: Any = None
    arguments: dict[str, Any] | None = None
