"""The messages of a runtime's runs, as they are published or afterwards."""

from collections.abc import Callable

from covey.execution.threads import require_sync
from covey.journal.store import Store
from covey.types.bus import Interest, Message, MessageType
from covey.types.events import Event

Unsubscribe = Callable[[], None]


class Bus:
    def __init__(
        self, store: Store, subscribe: Callable[[Callable[[Event], None]], Unsubscribe]
    ) -> None:
        self._store = store
        self._subscribe = subscribe

    def subscribe(
        self,
        subscriber: Callable[..., object],
        *,
        recipient: str | None = None,
        type: MessageType | None = None,
        run: str | None = None,
    ) -> Unsubscribe:
        """Call `subscriber(message)` for each committed message. Returns an unsubscribe function.

        Any thread may subscribe. The call comes on the run's event loop, so it must not block.
        """
        require_sync(subscriber)
        interest = Interest(recipient, type)

        def on_event(event: Event) -> None:
            if run in (None, event.run):
                for fields in interest.among([event]):
                    subscriber(interest.typed(fields))

        return self._subscribe(on_event)

    async def messages(
        self, run: str, *, recipient: str | None = None, type: MessageType | None = None
    ) -> list[Message]:
        """A run's messages, oldest first."""
        interest = Interest(recipient, type)
        return [*map(interest.typed, interest.among(await self._store.events(run)))]
