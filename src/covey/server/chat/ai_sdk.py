"""The UI message stream of Vercel's AI SDK, which `useChat` reads."""

from collections.abc import Iterator
from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, StrictBool

from covey.server.chat import events as chat
from covey.server.chat.thread import Thread, attachment
from covey.server.chat.wire import ChatStream, parse
from covey.server.depends import CanRun, ServiceDep
from covey.types.outcome import Answer
from covey.types.values import Json

router = APIRouter()


class _Decision(BaseModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class _Part(BaseModel):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    call: str = Field("", alias="toolCallId")
    state: str | None = None
    input: Json = None
    approval: _Decision | None = None

    @property
    def decision(self) -> _Decision | None:
        is_new = self.state == "approval-responded" and self.approval
        return self.approval if is_new and is_new.approved is not None else None


class _Message(BaseModel):
    id: str
    role: str
    parts: list[_Part]


class _Body(BaseModel):
    id: str = Field(min_length=1)
    messages: list[_Message] = Field(min_length=1)
    message_id: str | None = Field(None, alias="messageId")

    @property
    def continued(self) -> list[_Part]:
        """The parts of the assistant's message that the client will add this reply to."""
        message = next((m for m in self.messages if m.id == self.message_id), self.messages[-1])
        return message.parts if message.role == "assistant" else []


@router.post("/ai-sdk/{agent:path}")
async def run_ai_sdk(agent: str, request: Request, caller: CanRun, service: ServiceDep) -> Response:
    body = parse(_Body, await request.body())
    service.require_stream_capacity()
    thread = Thread(service, caller, body.id, caller.user)
    if decisions := [part.decision for part in body.continued if part.decision]:
        answers = {
            each.id: Answer(bool(each.approved), note=each.reason or "") for each in decisions
        }
        sent = await thread.decide(answers)
    else:
        id, parts = next(
            ((m.id, m.parts) for m in body.messages[::-1] if m.role == "user"), ("", [])
        )
        text = "\n".join(part.text for part in parts if part.type == "text")
        files = [attachment(part.url, part.filename) for part in parts if part.type == "file"]
        sent = await thread.send(agent, [id, text], text, files)  # An edited message keeps its id.
    events, encoder = chat.reply(service, caller, sent), _Encoder(sent.run, body.continued)
    return ChatStream(sent.run, events, encoder, {"x-vercel-ai-ui-message-stream": "v1"})


class _Encoder:
    def __init__(self, run: str, continued: list[_Part]) -> None:
        self._run, self._continued = run, continued
        self._calls = {part.call for part in continued if part.call}
        """The client fails on an update to a call that is not in its message."""
        self._has_asked = False

    def begin(self) -> Iterator[Json]:
        yield {"type": "start", "messageMetadata": {"run": self._run}}
        # A part that stayed `approval-responded` would make the client send it again and again.
        for part in self._continued:
            if (decision := part.decision) is None:
                continue
            if not decision.approved:
                self._calls.discard(part.call)
                yield {"type": "tool-output-denied", "toolCallId": part.call}
            elif part.call == decision.id:
                yield from self.encode(chat.ToolEnded(part.call, "approved"))
            else:
                name = part.type.removeprefix("tool-")
                yield from self.encode(chat.ToolStarted(part.call, name, part.input))

    def begin_text(self, block: str) -> Iterator[Json]:
        yield {"type": "text-start", "id": block}

    def end_text(self, block: str) -> Iterator[Json]:
        yield {"type": "text-end", "id": block}

    def encode(self, event: chat.ChatEvent) -> Iterator[Json]:
        match event:
            case chat.Text():
                yield {"type": "text-delta", "id": event.block, "delta": event.text}
            case chat.Cited():
                yield from map(_source, event.citations)
            case chat.ToolStarted():
                self._calls.add(event.call)
                yield _tool(
                    "input-available", event.call, toolName=event.name, input=event.arguments
                )
            case chat.ToolEnded(error=None) if event.call in self._calls:
                yield _tool("output-available", event.call, output=event.result)
            case chat.ToolEnded() if event.call in self._calls:
                yield _tool("output-error", event.call, errorText=event.error)
            case chat.Asked():
                yield {"type": "data-question", "id": event.id, "data": asdict(event.question)}
            case chat.ApprovalNeeded():
                yield from self._ask_approval(event)
            case chat.Error():
                yield {"type": "error", "errorText": event.failure.message}
                yield "[DONE]"
            case chat.End(outcome):
                metadata = {"run": outcome.run, "status": outcome.status}
                yield {"type": "message-metadata", "messageMetadata": metadata}
                yield {"type": "abort" if outcome.status == "cancelled" else "finish"}
                yield "[DONE]"

    def _ask_approval(self, event: chat.ApprovalNeeded) -> Iterator[Json]:
        """The SDK approves only tool calls, so any other approval gets a call of its own."""
        approval = event.approval
        call = event.call if event.call and event.call in self._calls else approval.id
        if call == approval.id and not self._has_asked:
            yield {"type": "start-step"}  # An open call in its step would hold the decision back.
        self._has_asked = True
        name = (approval.kind == "tool" and approval.tool) or "approval"
        yield from self.encode(chat.ToolStarted(call, name, approval.data))  # Hooks may change it.
        request = {"approvalId": approval.id, "toolCallId": call, "reason": approval.question}
        yield {"type": "tool-approval-request", **request}


def _source(citation: Json) -> Json:
    """The source is the passage, which is plain text whatever the type of its file."""
    return {
        "type": "source-document",
        "sourceId": citation["id"],
        "mediaType": "text/plain",
        "title": chat.title_of(citation),
        "filename": citation["source"],
        "providerMetadata": {"covey": citation},
    }


def _tool(update: str, call: str, **fields: Json) -> Json:
    """`providerExecuted` tells the client not to run the call itself."""
    return {"type": f"tool-{update}", "toolCallId": call, "providerExecuted": True, **fields}
