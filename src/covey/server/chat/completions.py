"""OpenAI's Chat Completions. The `model` is an agent, and the client never runs its tools."""

import contextlib
import time
from collections.abc import Iterator
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from covey.server import user_views
from covey.server.access import Caller
from covey.server.chat.events import ChatEvent, Cited, End, Error, Reply, Text, reply, title_of
from covey.server.chat.thread import Thread, attachment
from covey.server.chat.wire import RUN_HEADER, ChatStream, parse
from covey.server.depends import CanRun, CanView, ServiceDep
from covey.server.views import own_agents
from covey.types.errors import ConfigError, Failure
from covey.types.messages import File
from covey.types.passages import PASSAGE_ID
from covey.types.values import Json

router = APIRouter(prefix="/v1")

_STATUS_BY_KIND = {"rejected": 400, "cancelled": 409, "budget": 429, "closing": 503}


class _Source(BaseModel):
    url: str = ""
    file_data: str = ""
    filename: str | None = None


class _Part(BaseModel):
    type: str
    text: str = ""
    image_url: _Source | None = None
    file: _Source | None = None

    def attached(self) -> File:
        if (source := self.image_url or self.file) is None:
            raise ConfigError(f'content of the type "{self.type}" is not supported')
        return attachment(source.url or source.file_data, source.filename)


class _Message(BaseModel):
    role: str
    content: str | list[_Part] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if part.type == "text")
        return self.content or ""

    @property
    def files(self) -> list[File]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.attached() for part in parts if part.type != "text"]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    model: str
    messages: list[_Message] = Field(min_length=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None
    user: str | None = None
    metadata: dict[str, str] | None = None


@router.get("/models")
async def list_models(caller: CanView, service: ServiceDep) -> Json:
    names = [each["name"] for each in await own_agents(service) if caller.may_use(each["name"])]
    models = [{"id": name, "object": "model", "created": 0, "owned_by": "covey"} for name in names]
    return {"object": "list", "data": models}


@router.post("/chat/completions")
async def complete_chat(
    request: Request,
    caller: CanRun,
    service: ServiceDep,
    covey_session: Annotated[str | None, Header()] = None,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Response:
    body = parse(_Body, await request.body())
    *earlier, last = body.messages
    if last.role != "user":
        raise ConfigError("the last message should be the user's")
    session = covey_session or (body.metadata or {}).get("session") or None
    prompt = last.text if session else _with_context(earlier, last.text)
    service.require_stream_capacity()
    thread = Thread(service, caller, session, caller.user or body.user)
    sent = await thread.send(body.model, idempotency_key or None, prompt, last.files)
    events = reply(service, caller, sent, approvals=False)
    encoder = _Encoder(sent.run, body, caller)
    return ChatStream(sent.run, events, encoder) if body.stream else await encoder.whole(events)


def _with_context(earlier: list[_Message], text: str) -> str:
    """Earlier messages are quoted in the prompt, so they have only the user's authority."""
    said = [f"{m.role}: {m.text}" for m in earlier if m.role in ("user", "assistant") and m.text]
    if not said:
        return text
    return "\n\n".join(["The conversation so far:", *said, "The new message:", text])


class _Encoder:
    def __init__(self, run: str, body: _Body, caller: Caller) -> None:
        self._run, self._caller = run, caller
        self._head = {"id": run, "created": int(time.time()), "model": body.model}
        self._with_usage = body.stream_options and body.stream_options.include_usage
        self._content: list[str] = []
        self._citations: dict[str, Json] = {}

    async def whole(self, events: Reply) -> Response:
        async with contextlib.aclosing(events):
            *cited, last = [each async for each in events if isinstance(each, Cited | End | Error)]
        assert not isinstance(last, Cited)
        self._citations = {c["id"]: c for e in cited if isinstance(e, Cited) for c in e.citations}
        # Without the second header, OpenAI's clients would try again, and so start another run.
        headers = {RUN_HEADER: self._run, "x-should-retry": "false"}
        if failure := _failure(last):
            return JSONResponse(_error(failure), _STATUS_BY_KIND.get(failure.kind, 500), headers)
        assert isinstance(last, End)
        message = {"role": "assistant", "content": last.text} | self._annotations(last.text)
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        data = {"object": "chat.completion", "choices": choices, "usage": _usage(last)}
        return JSONResponse(self._head | data | self._status(last), headers=headers)

    def begin(self) -> Iterator[Json]:
        yield self._chunk({"role": "assistant", "content": ""})

    def begin_text(self, block: str) -> Iterator[Json]:
        if self._content:
            yield self._text("\n\n")

    def end_text(self, block: str) -> list[Json]:
        return []

    def encode(self, event: ChatEvent) -> Iterator[Json]:
        match event:
            case Text():
                yield self._text(event.text)
            case Cited():
                self._citations |= {each["id"]: each for each in event.citations}
            case End() | Error() if failure := _failure(event):
                yield _error(failure)
            case End():
                # In one chunk, since the `openai` package cannot join lists without an `index`.
                if annotations := self._annotations("".join(self._content)):
                    yield self._chunk(annotations)
                yield self._chunk({}, "stop") | self._status(event)
                if self._with_usage:
                    yield self._chunk({}) | {"choices": [], "usage": _usage(event)}
                yield "[DONE]"

    def _text(self, text: str) -> Json:
        self._content.append(text)
        return self._chunk({"content": text})

    def _annotations(self, content: str) -> Json:
        """The protocol cites only by URL, so a file's path is given as a relative one."""
        spans = [
            {"url": quote(cited["source"]), "title": title_of(cited)}
            | {"start_index": found.start(), "end_index": found.end()}
            for found in PASSAGE_ID.finditer(content)
            if (cited := self._citations.get(found[0]))
        ]
        annotations = [{"type": "url_citation", "url_citation": each} for each in spans]
        return {"annotations": annotations} if annotations else {}

    def _status(self, end: End) -> Json:
        waits = [wait.to_json() for wait in end.outcome.waits]
        shown = waits if self._caller.user is None else user_views.shown_waits(waits)
        cited = {"citations": [*self._citations.values()]} if self._citations else {}
        return {"covey": {"status": end.outcome.status, "waits": shown} | cited}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}


def _failure(event: End | Error) -> Failure | None:
    if isinstance(event, Error):
        return event.failure
    is_cancelled = event.outcome.status == "cancelled"
    return Failure("cancelled", "the run was cancelled") if is_cancelled else None


def _error(failure: Failure) -> Json:
    return {"error": {"message": failure.message, "type": failure.kind, "code": failure.kind}}


def _usage(end: End) -> Json:
    usage = end.outcome.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.tokens,
    }
