"""Server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from covey.server import user_views
from covey.server.access import Caller
from covey.server.depends import CanView, ServiceDep
from covey.server.service import Service
from covey.server.sessions import Session
from covey.types import events as ev
from covey.types.errors import CoveyError
from covey.types.values import Json, as_text, displayed

T = TypeVar("T")

router = APIRouter(tags=["streams"])


class EventStream(StreamingResponse):
    """Streams `source`, until the client disconnects or its token expires. None is a keep-alive."""

    media_type = "text/event-stream"

    def __init__(
        self,
        source: AsyncGenerator[T | None, None],
        frame: Callable[[T], str],
        status_code: int = 200,
    ) -> None:
        async def frames() -> AsyncIterator[str]:
            yield "retry: 1000\n\n"
            # After an error or an expiry, the client connects again, and is told why.
            with contextlib.suppress(CoveyError, TimeoutError, StopAsyncIteration):
                while (seconds := self._caller.seconds_left) != 0:
                    async with asyncio.timeout(seconds):
                        item = await anext(source)
                    if await self._has_signed_out():
                        return
                    yield ":\n\n" if item is None else frame(item)

        self._source = source
        self._checked_at: int | None = None
        super().__init__(frames(), status_code, {"x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service: Service = scope["state"]["service"]
        self._session: Session | None = scope["state"]["identity"].session
        self._caller: Caller = scope["state"]["identity"].caller
        async with contextlib.aclosing(self._source):
            await super().__call__(scope, receive, send)

    async def _has_signed_out(self) -> bool:
        """Signing out writes to the journal, so reread the session only after a journal change."""
        if self._session is None or self._checked_at == self._service.feed.changes:
            return False
        self._checked_at = self._service.feed.changes
        return await self._service.sessions.find(self._session.id) is None


@router.get("/runs/{run}/events", response_class=EventStream)
async def follow_run(
    run: str,
    caller: CanView,
    service: ServiceDep,
    after: Annotated[int, Query(ge=0, lt=2**62)] = 0,
    follow: Annotated[bool, Query(description="Go on while the run can be resumed.")] = False,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**62)] = None,
) -> Response:
    """Each event's `data` has its `type`. Those that the journal keeps have their `seq` as `id`.

    The stream ends when the run ends or waits. If there is nothing more to send, the answer is 204.
    """
    after = after if last_event_id is None else last_event_id
    await service.require_own(caller, run)
    await service.run_cache.info(run)
    if await service.feed.is_over(run, after, until_final=follow):
        return Response(status_code=204)
    service.require_stream_capacity()

    def frame(event: Json) -> str:
        data = service.services.secrets.redact(as_text(event))
        return f"id: {event['seq']}\n" * bool(event["seq"]) + f"data: {data}\n\n"

    events = service.feed.follow(run, after, until_final=follow)
    if caller.user is not None:
        return EventStream(user_views.events(service, events), frame)
    return EventStream(events, lambda event: frame(_as_json(event)))


@router.get("/changes", response_class=EventStream)
async def follow_changes(service: ServiceDep) -> Response:
    """An event at once, and then whenever a run or the project has changed, in any process."""
    service.require_stream_capacity()
    return EventStream(service.feed.follow_changes(), lambda count: f"data: {count}\n\n")


def _as_json(event: ev.Event) -> Any:
    data = {"type": type(event).__name__, **displayed(event)}
    if isinstance(event, ev.RunEnded):
        data["outcome"] = event.outcome.to_json()
    elif isinstance(event, ev.Spent | ev.Reserved):
        data["usage"] = event.usage.to_json()
    return data
