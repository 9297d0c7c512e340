"""AG-UI, which CopilotKit speaks. Questions and approvals are its interrupts."""

from collections.abc import Iterator
from secrets import token_hex

from ag_ui import core as ag
from starlette.responses import Response

from covey.server.access import Caller
from covey.server.chat import events as chat
from covey.server.chat.thread import Thread, attachment
from covey.server.chat.wire import ChatStream, parse
from covey.server.service import Sent, Service
from covey.types.errors import ConfigError
from covey.types.messages import File
from covey.types.outcome import Answer, iso
from covey.types.values import Json, as_text

_DECISION = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


async def respond(service: Service, caller: Caller, agent: str, body: bytes) -> Response:
    given = parse(ag.RunAgentInput, body)
    if not given.thread_id:
        raise ConfigError("threadId should not be empty")
    service.require_stream_capacity()
    thread, entries = Thread(service, caller, given.thread_id, caller.user), given.resume or []
    sent = await _resume(thread, entries)
    # The client cannot send a new message without cancelling the interrupts that it leaves open.
    has_message = given.messages and given.messages[-1].role == "user"
    if sent is None or (has_message and all(each.status == "cancelled" for each in entries)):
        sent = await _send(thread, agent, given)
    return ChatStream(sent.run, chat.reply(service, caller, sent), _Encoder(sent.run, given))


async def _send(thread: Thread, agent: str, given: ag.RunAgentInput) -> Sent:
    last = next((m for m in given.messages[::-1] if isinstance(m, ag.UserMessage)), None)
    if last is None:
        raise ConfigError("there is no message from the user")
    parts = [ag.TextPart(text=last.content)] if isinstance(last.content, str) else last.content
    text = "\n".join(part.text for part in parts if isinstance(part, ag.TextPart))
    files = [
        _file(part.source, part.metadata) for part in parts if not isinstance(part, ag.TextPart)
    ]
    return await thread.send(agent, [last.id, text], text, files)


def _file(source: ag.PartSource, metadata: Json) -> File:
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    prefix = "data:;base64," if isinstance(source, ag.DataSource) else ""
    return attachment(prefix + source.value, name if isinstance(name, str) else None)


async def _resume(thread: Thread, entries: list[ag.ResumeEntry]) -> Sent | None:
    found = [(entry, *await thread.find(entry.interrupt_id)) for entry in entries]
    decisions = {e.interrupt_id: _decision(e) for e, row, _ in found if row.kind == "approval"}
    sent = await thread.decide(decisions) if decisions else None
    for entry, row, place in found:
        if row.kind != "question":
            continue
        if entry.status == "cancelled":
            if row.is_open and not row.answer:
                await thread.service.cancel(thread.caller, place.run)
            sent = place
        elif entry.payload in (None, ""):
            raise ConfigError("the answer to a question should be its entry's payload")
        else:
            sent = await thread.answer(entry.interrupt_id, as_text(entry.payload))
    return sent


def _decision(entry: ag.ResumeEntry) -> Answer:
    if entry.status == "cancelled":
        return Answer(False)
    match entry.payload:
        case {"approved": bool(approved), **rest}:
            return Answer(approved, note=as_text(rest.get("reason") or ""))
    raise ConfigError('the payload for an approval should be {"approved": true or false}')


class _Encoder:
    def __init__(self, run: str, given: ag.RunAgentInput) -> None:
        self._run, self._thread, self._request = run, given.thread_id, given.run_id
        self._interrupts: list[ag.Interrupt] = []
        self._is_in_message = False
        self._metadata: Json = None
        """For the end of the open message. Clients copy it to the message."""

    def begin(self) -> Iterator[Json]:
        started = ag.RunStartedEvent(
            thread_id=self._thread,
            run_id=self._request,
            protocol_version=ag.PROTOCOL_VERSION,
            metadata={"run": self._run},
        )
        yield _json(started)

    def begin_text(self, block: str) -> Iterator[Json]:
        self._is_in_message, self._metadata = True, None
        yield _json(ag.TextMessageStartEvent(message_id=block, role="assistant"))

    def end_text(self, block: str) -> Iterator[Json]:
        self._is_in_message = False
        yield _json(ag.TextMessageEndEvent(message_id=block, metadata=self._metadata))

    def encode(self, event: chat.ChatEvent) -> Iterator[Json]:
        return map(_json, self._events(event))

    def _events(self, event: chat.ChatEvent) -> Iterator[ag.BaseEvent]:
        match event:
            case chat.Text():
                yield ag.TextMessageContentEvent(message_id=event.block, delta=event.text)
            case chat.Cited(citations) if self._is_in_message:
                self._metadata = {"citations": citations}
            case chat.Cited(citations):  # A tool call has ended the answer's message.
                yield ag.TextMessageStartEvent(message_id=(id := token_hex(8)), role="assistant")
                yield ag.TextMessageEndEvent(message_id=id, metadata={"citations": citations})
            case chat.ToolStarted(call):
                yield ag.ToolCallStartEvent(tool_call_id=call, tool_call_name=event.name)
                yield ag.ToolCallArgsEvent(tool_call_id=call, delta=as_text(event.arguments))
                yield ag.ToolCallEndEvent(tool_call_id=call)
            case chat.ToolEnded(call):
                content = as_text(event.result) if event.error is None else f"Error: {event.error}"
                yield ag.ToolCallResultEvent(
                    message_id=f"{call}-result", tool_call_id=call, content=content, role="tool"
                )
            case chat.Asked() | chat.ApprovalNeeded():
                self._interrupts.append(_interrupt(event))
            case chat.Error(failure):
                yield ag.RunErrorEvent(message=failure.message, code=failure.kind)
            case chat.End(outcome):
                ending: ag.RunFinishedOutcome = ag.RunFinishedSuccessOutcome()
                if self._interrupts:
                    ending = ag.RunFinishedInterruptOutcome(interrupts=self._interrupts)
                elif outcome.status == "cancelled":
                    ending = ag.RunFinishedCancelledOutcome()
                yield ag.RunFinishedEvent(
                    thread_id=self._thread,
                    run_id=self._request,
                    outcome=ending,
                    metadata={"run": outcome.run, "status": outcome.status},
                )


def _interrupt(event: chat.Asked | chat.ApprovalNeeded) -> ag.Interrupt:
    if isinstance(event, chat.Asked):
        return ag.Interrupt(
            id=event.id,
            reason="input_required",
            message=event.question.question,
            response_schema=event.question.schema or {"type": "string"},
            metadata={"options": [*event.question.options]},
        )
    approval = event.approval
    return ag.Interrupt(
        id=approval.id,
        reason="tool_call" if event.call else "confirmation",
        message=approval.question,
        tool_call_id=event.call,
        response_schema=_DECISION,
        expires_at=iso(approval.expires_at),
        metadata={"tool": approval.tool, "data": approval.data},
    )


def _json(event: ag.BaseEvent) -> Json:
    return event.model_dump(mode="json", by_alias=True)
