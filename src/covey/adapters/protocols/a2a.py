"""A remote A2A agent, through the official SDK."""

import asyncio
import base64
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import httpx2

from covey.adapters.base import BuiltIn, Pause, Question
from covey.adapters.declared import A2AAgent
from covey.adapters.job import Job
from covey.adapters.task_parts import ALL_FILES
from covey.agents.first_message import whole_text
from covey.types.errors import ConfigError, CoveyError, chain_of
from covey.types.outcome import Answer
from covey.types.values import Json, as_text, clip, with_integers

try:
    from a2a import types
    from a2a.client import A2ACardResolver, A2AClientError, ClientConfig, ClientFactory
    from a2a.helpers import get_data_parts, new_data_part
    from a2a.utils.errors import A2AError
except ImportError as error:
    raise ConfigError(
        "an A2A agent needs the package a2a-sdk. Install it, or covey with its a2a extra."
    ) from error

CONNECT_SECONDS = 30
CANCEL_SECONDS = 3
FIRST_POLL_SECONDS, MAX_POLL_SECONDS = 0.05, 2.0
_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_INPUT = "input"
_IN_PROGRESS = ("UNSPECIFIED", "SUBMITTED", "WORKING")


class A2AAdapter(BuiltIn):
    file_kinds = ALL_FILES

    async def run(self, target: A2AAgent, job: Job) -> Json:
        job.may_have_effects = False
        async with self._connected(target) as (http, card):
            # The first reply must not wait for the work, or there would be no id to cancel it by.
            config = ClientConfig(
                httpx_client=http, supported_protocol_bindings=_BINDINGS, polling=job.state is None
            )
            call = _Call(ClientFactory(config).create(card), card, job)
            try:
                async with asyncio.timeout(target.timeout):
                    await call.finish()
            except asyncio.CancelledError:
                await call.cancel()
                raise
            except TimeoutError:
                await call.cancel()
                what, in_doubt = f"did not finish within {target.timeout or 0:g} s", call.sent
            except A2AError as error:
                what, in_doubt = _describe_error(error, self.secrets.redact)
                if not call.accepted and _never_reached_agent(error):
                    job.may_have_effects = False
                if in_doubt := call.sent and (in_doubt or call.accepted):
                    await call.cancel()
            else:
                return await call.outcome()
        # Raised out here so that the SDK's error, which quotes the URL, is not its context.
        what += ". It may or may not have taken effect" * in_doubt
        raise CoveyError(f'"{job.ctx.agent}" {what}', kind="unknown_outcome" if in_doubt else None)

    async def check(self, target: A2AAgent | None) -> None:
        if target is not None:
            async with self._connected(target):
                pass

    @contextlib.asynccontextmanager
    async def _connected(self, target: A2AAgent) -> AsyncIterator[tuple[httpx2.AsyncClient, Any]]:
        target.register_secrets(self.env, self.secrets)
        text, headers = target.address(self.env)
        try:
            url = httpx2.URL(text)
        except httpx2.InvalidURL:
            raise ConfigError("this agent's url is not valid. Check its host and port.") from None
        timeouts = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        auth = (url.username, url.password) if url.userinfo else None
        # Building a client reads the system's certificates.
        http = await asyncio.to_thread(
            httpx2.AsyncClient, headers=headers, auth=auth, timeout=timeouts
        )
        async with http:
            yield http, await self._card(http, url, private=bool(headers or auth))

    async def _card(self, http: httpx2.AsyncClient, url: httpx2.URL, *, private: bool) -> Any:
        """Fetch the card, keeping only usable interfaces. Credentials stay with their origin."""
        base, where = str(url.copy_with(query=None, fragment=None)), url.netloc.decode()
        own_path = [""] if url.path.endswith(".json") else []
        options = {"params": url.params, "timeout": CONNECT_SECONDS}
        try:
            card = await A2ACardResolver(http, base, *own_path).get_agent_card(http_kwargs=options)
        except A2AError as error:
            status = getattr(error, "status_code", None)
            why = f"HTTP {status}" if status else type(error.__cause__).__name__
            problem = f"no A2A card could be read at {where} ({why}). Check the url and headers."
            raise CoveyError(problem) from None
        supported = [
            each for each in card.supported_interfaces if each.protocol_binding in _BINDINGS
        ]
        if not supported:
            raise ConfigError(f"the A2A agent at {where} offers neither JSON-RPC nor HTTP+JSON")
        usable = [each for each in supported if not private or _same_origin(url, each.url)]
        if not usable:
            raise ConfigError(
                f"the A2A card at {where} names another address, which is not sent this agent's "
                "credentials. Give the url of a card at that address, or correct the card."
            )
        allowed = types.AgentCard()
        allowed.CopyFrom(card)
        allowed.ClearField("supported_interfaces")
        allowed.supported_interfaces.extend(usable)
        return allowed


class _Call:
    """Sends one message, and follows the remote task until it ends or needs a person."""

    def __init__(self, client: Any, card: Any, job: Job) -> None:
        self.sent = self.accepted = False
        self._client, self._card, self._job = client, card, job
        self._id: str = job.state["task"] if job.state else ""
        self._context: str = job.state["context"] if job.state else ""
        self._status = types.TaskStatus()
        self._artifacts: dict[str, list[Any]] = {}

    @property
    def _state(self) -> str:
        return str(types.TaskState.Name(self._status.state)).removeprefix("TASK_STATE_")

    async def finish(self) -> None:
        if self._job.state:
            self._update_from(await self._fetch(), stream=False)
            # After a lost reply the task may be at a new question, which must not get this answer.
            same = self._status.message.message_id == self._job.state["question"]
            if same and self._state == "INPUT_REQUIRED":
                await self._send(_reply(self._job.answers))
        else:
            await self._send(self._initial_parts())
        wait = FIRST_POLL_SECONDS
        while self._state in _IN_PROGRESS:
            if not self._id:
                raise A2AClientError("it ended its answer without a task or a message")
            await asyncio.sleep(wait)
            wait = min(wait * 2, MAX_POLL_SECONDS)
            self._update_from(await self._fetch())

    async def cancel(self) -> None:
        if self._id and self.sent:
            with contextlib.suppress(A2AError, TimeoutError):
                async with asyncio.timeout(CANCEL_SECONDS):
                    await self._client.cancel_task(types.CancelTaskRequest(id=self._id))

    async def outcome(self) -> Json:
        status = [*_values(self._status.message.parts)]
        artifacts = [value for parts in self._artifacts.values() for value in _values(parts)]
        if self._state == "COMPLETED":
            if not artifacts:
                self._say(self._status.message.parts)
            return _joined(artifacts or status)
        agent = f'"{self._job.ctx.agent}"'
        if self._state == "INPUT_REQUIRED":
            text = _joined([each for each in status if isinstance(each, str)])
            data = _joined([each for each in status if not isinstance(each, str)]) or None
            question = Question(text or f"{agent} needs an answer to go on.", data)
            message_id = self._status.message.message_id
            state = {"task": self._id, "context": self._context, "question": message_id}
            return Pause(state, _remote_approvals(data) or {_INPUT: question})
        what = {"FAILED": "failed", "REJECTED": "refused the task", "CANCELED": "was cancelled"}
        if self._state == "AUTH_REQUIRED":
            await self.cancel()
        problem = f"{agent} {what.get(self._state, 'needs credentials. Put them in its headers')}"
        problem += f": {as_text(_joined(status))}" if status else ""
        raise CoveyError(problem, partial=_joined(artifacts) or None)

    def _initial_parts(self) -> list[Any]:
        """The first message. The input is a data part only if the card says it accepts JSON."""
        task, card = self._job.task, self._card
        modes = [*card.default_input_modes, *(m for each in card.skills for m in each.input_modes)]
        as_data = isinstance(task.input, dict | list) and "application/json" in modes
        rest = replace(task, files=(), input=None if as_data else task.input)
        parts = [new_data_part(task.input, "application/json")] if as_data else []
        parts += [
            types.Part(raw=f.data, filename=f.name, media_type=f.media_type) for f in task.files
        ]
        if rest.prompt or rest.context or rest.history or rest.input is not None or not parts:
            parts.insert(0, types.Part(text=self._job.after_history(whole_text(rest))))
        return parts

    async def _send(self, parts: list[Any]) -> None:
        message = types.Message(
            message_id=str(uuid.uuid4()),
            role=types.Role.ROLE_USER,
            parts=parts,
            task_id=self._id,
            context_id=self._context,
        )
        self.sent = self._job.may_have_effects = True
        events = self._client.send_message(types.SendMessageRequest(message=message))
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    self.accepted = True
                    self._handle_event(event)
                    # A resumed task may first be reported in its old state, still asking for input.
                    stale = self._job.state and event.HasField("task")
                    if self._state not in _IN_PROGRESS and not stale:
                        return
        except A2AClientError:
            if not (self.accepted and self._id):  # Otherwise only the stream is lost, not the task.
                raise

    def _handle_event(self, event: Any) -> None:
        if event.HasField("task"):
            self._update_from(event.task)
        elif event.HasField("message"):
            done = types.TaskState.TASK_STATE_COMPLETED
            self._status = types.TaskStatus(state=done, message=event.message)
        elif event.HasField("status_update"):
            update = event.status_update
            self._id, self._context, self._status = update.task_id, update.context_id, update.status
            if self._state in _IN_PROGRESS:
                self._say(update.status.message.parts, thinking=True)
        elif event.HasField("artifact_update"):
            update, artifact = event.artifact_update, event.artifact_update.artifact
            self._id, self._context = update.task_id, update.context_id
            self._status = types.TaskStatus(state=types.TaskState.TASK_STATE_WORKING)
            parts = self._artifacts.setdefault(artifact.artifact_id, [])
            if update.append or not parts:
                self._say(artifact.parts)
            parts[len(parts) if update.append else 0 :] = artifact.parts

    def _update_from(self, task: Any, *, stream: bool = True) -> None:
        self._id, self._context, self._status = task.id, task.context_id, task.status
        for artifact in task.artifacts:
            known = len(self._artifacts.get(artifact.artifact_id, ()))
            self._artifacts[artifact.artifact_id] = parts = list(artifact.parts)
            self._say(parts[known:] if stream else ())

    async def _fetch(self) -> Any:
        return await self._client.get_task(types.GetTaskRequest(id=self._id, history_length=0))

    def _say(self, parts: Iterable[Any], *, thinking: bool = False) -> None:
        self._job.say("".join(part.text for part in parts), thinking=thinking)


def _remote_approvals(data: Json) -> dict[str, Question]:
    """The pending approvals of a remote covey server, each as a question of its own."""
    questions = {}
    approvals = data.get("approvals") if isinstance(data, dict) else None
    for each in approvals if isinstance(approvals, list) else ():
        match each:
            case {"id": str(id), "question": str(text), "needs_person": bool(needs_person)}:
                questions[id] = Question(text, each.get("data"), each.get("tool"), needs_person)
    return questions


def _answer_part(id: str, answer: Answer) -> Any:
    fields = {"note": answer.note, "data": answer.data, "arguments": answer.arguments}
    data = {"approval": id, "approved": answer.approved, **fields}
    return new_data_part(data, "application/json")


def _reply(answers: Mapping[str, Answer]) -> list[Any]:
    if (answer := answers.get(_INPUT)) is None:
        return [_answer_part(id, answer) for id, answer in answers.items()]
    data = [] if answer.data is None else [new_data_part(answer.data, "application/json")]
    if not answer.approved:
        return [types.Part(text=f"No. {answer.note}".strip()), *data]
    return [types.Part(text=answer.note or "Yes."), *data] if answer.note or not data else data


def _values(parts: Iterable[Any]) -> Iterator[Json]:
    """Neighbouring pieces of text are one value."""
    text = ""
    for part in parts:
        if part.HasField("text"):
            text += part.text
            continue
        if text:
            yield text
        text, file_info = "", {"name": part.filename, "media_type": part.media_type}
        if part.HasField("data"):
            yield with_integers(get_data_parts([part])[0])
        elif part.HasField("raw"):
            yield file_info | {"base64": base64.b64encode(part.raw).decode()}
        else:
            yield file_info | {"url": part.url}
    if text:
        yield text


def _joined(values: list[Json]) -> Json:
    if all(isinstance(each, str) for each in values):
        return "\n\n".join(values)
    return values[0] if len(values) == 1 else values


def _same_origin(url: httpx2.URL, other: str) -> bool:
    try:
        to = httpx2.URL(other)
    except httpx2.InvalidURL:
        return False
    return (to.scheme, to.host, to.port) == (url.scheme, url.host, url.port)


def _never_reached_agent(error: Exception) -> bool:
    """Whether the request never reached the agent: there was no connection, or a 4xx answer."""
    return any(
        isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
        or (isinstance(cause, httpx2.HTTPStatusError) and cause.response.is_client_error)
        for cause in chain_of(error)
    )


def _describe_error(error: Exception, redact: Callable[[str], str]) -> tuple[str, bool]:
    """What happened, and whether the agent may have acted all the same."""
    for cause in chain_of(error):
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            return "cannot be reached at the address in its card", False
        if isinstance(cause, httpx2.RequestError):
            return f"dropped the connection ({type(cause).__name__})", True
        if isinstance(cause, httpx2.HTTPStatusError) and isinstance(error, A2AClientError):
            status = cause.response.status_code
            return f"answered HTTP {status}", status in (502, 504)
    return f"answered with an error: {clip(redact(str(error)), 500)}", False
