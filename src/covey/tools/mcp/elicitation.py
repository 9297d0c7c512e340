"""A server's requests for input, as questions to the run's user.

Only the tool's step counts as an effect, so a request that is cut off leaves that step in doubt.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from mcp_types import (
    ElicitRequest,
    ElicitRequestParams,
    ElicitResult,
    InputRequiredResult,
    InputResponses,
)

from covey.execution.context import Context, call_target, frame_of
from covey.execution.frame import Frame
from covey.execution.tool import Arguments, FunctionStep
from covey.execution.wait_steps import question_step
from covey.types.declared import DeclaredType
from covey.types.errors import ConfigError, StepError, ToolError
from covey.types.values import Json, as_text

T = TypeVar("T")

MAX_ROUNDS = 10
# Before the next round, if the server asked nothing and only wants to be called again.
PAUSE_SECONDS = 0.25
MAX_HOLD_SECONDS = 3600


class Questions:
    """The questions of one call. Without a `ctx`, the call is outside any run and asks nobody."""

    def __init__(self, server: str, ctx: Context | None, timeout: float | None) -> None:
        self._server = f'MCP server "{server}"'
        self._frame = frame_of(ctx) if ctx else None
        self._timeout = timeout

    async def in_rounds(
        self,
        send: Callable[[InputResponses | None, str | None], Awaitable[T | InputRequiredResult]],
    ) -> T:
        """Send until there is a result. A round that asks is a step, and is not sent again."""
        frame, answers, state = self._frame, None, None
        # A call that has failed starts over, since the server may no longer take its state.
        retry = f"retry-{frame.state.reopenings}-" if frame and frame.state.reopenings else ""
        for number in range(1, MAX_ROUNDS + 1):
            name, reply = f"{retry}round-{number}", None
            recorded = frame.state.children.get(name) if frame else None
            if not (recorded and recorded.status == "completed"):
                result = await send(answers, state)
                if not isinstance(result, InputRequiredResult):
                    return result
                reply = result.model_dump(mode="json", by_alias=True, exclude_none=True)
            if frame is None:
                raise ToolError(f"{self._server} asked for input, which only a run can give.")
            asked = InputRequiredResult.model_validate(await _record(frame, name, reply))
            answers, state = await self._answers(frame, name, asked), asked.request_state
            if reply and not answers:
                await asyncio.sleep(PAUSE_SECONDS)
        raise ToolError(f"{self._server} still asked for input after {MAX_ROUNDS} rounds.")

    async def in_mid_call(self, params: ElicitRequestParams) -> ElicitResult:
        """For an older server, whose call ends with its connection. So the run is not suspended."""
        if (frame := self._frame) is None:
            return ElicitResult(action="cancel")
        for step in frame.state.children.values():  # The questions of a call that was cut off.
            if step.is_waiting and all(each.state is not step for each in frame.children):
                frame.run.waits.withdraw(step)
        seconds = self._timeout or frame.scope.limits.call_timeout or MAX_HOLD_SECONDS
        # This open step keeps the run from being suspended. A crash leaves the call in doubt.
        with frame.child("connection"):
            if frame.timeout:
                frame.timeout.pause()
            # A new name each time, so that no call gets an answer that was meant for another.
            name = f"ask-{frame.run.state.seq}"
            try:
                return await self._ask(frame, name, params, min(seconds, MAX_HOLD_SECONDS))
            except StepError as error:
                frame.handled(error)
                return ElicitResult(action="cancel")
            finally:
                if frame.timeout:
                    frame.timeout.resume()

    async def _answers(
        self, frame: Frame, name: str, asked: InputRequiredResult
    ) -> InputResponses | None:
        questions = {}
        for key, request in sorted((asked.input_requests or {}).items()):
            if not isinstance(request, ElicitRequest):
                raise ToolError(f"{self._server} needs {request.method}, which covey lacks.")
            questions[key] = request.params
        answers: InputResponses = {}
        for key, params in questions.items():
            answers[key] = await self._ask(frame, f"{name}-ask", params)
        return answers or None

    async def _ask(
        self, frame: Frame, name: str, params: ElicitRequestParams, seconds: float | None = None
    ) -> ElicitResult:
        lines = [f"{self._server} asks: {params.message}"]
        if params.mode == "url":
            lines.append(f"If you trust this address, open it yourself and accept: {params.url}")
        schema = {"type": "object"} if params.mode == "url" else params.requested_schema
        try:
            form = _Form(schema, f"{self._server} sent a form that is not valid")
        except ConfigError as error:
            raise ToolError(str(error)) from None
        step, arguments = question_step("\n".join(lines + form.lines), form.options, seconds, form)
        answer = await call_target(frame.child(name), step, arguments)
        if isinstance(answer, dict):
            return ElicitResult(action="accept", content=None if params.mode == "url" else answer)
        return ElicitResult(action=answer)


async def _record(frame: Frame, name: str, reply: Json) -> Json:
    async def give(_: Arguments, __: Context) -> Json:
        return reply

    step = FunctionStep(name="round", invoke=give, read_only=True)
    return await call_target(frame.child(name), step, {})


class _Form(DeclaredType):
    """Takes the fields, with their defaults, or one of the words accept, decline and cancel."""

    @property
    def fields(self) -> dict[str, dict[str, Any]]:
        given = self.schema.get("properties", {})
        return {name: each if isinstance(each, dict) else {} for name, each in given.items()}

    @property
    def lines(self) -> list[str]:
        return [f"  {_described(name, field)}" for name, field in self.fields.items()]

    @property
    def options(self) -> list[str]:
        with contextlib.suppress(ValueError):
            self.checked({})
            return ["accept", "decline"]
        return ["decline"]

    def checked(self, result: object) -> Json:
        word = result.lower() if isinstance(result, str) else None
        if word in ("decline", "cancel"):
            return word
        given, fields = {} if word == "accept" else result, self.fields
        if not isinstance(given, dict) or given.keys() - fields.keys():
            wanted = f"a JSON object with the fields {', '.join(fields)}" if fields else '"accept"'
            raise ValueError(f'answer with {wanted}, or with "decline"')
        content = {name: each["default"] for name, each in fields.items() if "default" in each}
        for name, value in given.items():
            if fields[name].get("type") == "boolean" and isinstance(value, str):
                value = {"yes": True, "no": False}.get(value.lower(), value)
            content[name] = value
        content = super().checked({name: v for name, v in content.items() if v is not None})
        ElicitResult(action="accept", content=content)  # Refuses what the protocol cannot carry.
        return content


def _described(name: str, field: dict[str, Any]) -> str:
    choices = field["items"] if isinstance(field.get("items"), dict) else field
    titled = [e for e in choices.get("oneOf") or choices.get("anyOf") or () if isinstance(e, dict)]
    values = choices.get("enum") or [each["const"] for each in titled if "const" in each]
    facts = [as_text(field.get("type", "any")), " | ".join(map(as_text, values))]
    facts += [f"default {as_text(field['default'])}"] if "default" in field else []
    about = field.get("description") or field.get("title") or ""
    return f"{name} ({', '.join(filter(None, facts))}) {about}".rstrip()
