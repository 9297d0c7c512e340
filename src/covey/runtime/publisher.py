"""Passes one run's events to the runtime's subscribers, and to those of that run."""

import asyncio
import logging
from collections.abc import Iterable

from covey.journal.codec import masked
from covey.runtime.config import RuntimeConfig, Subscriber
from covey.types import events as ev

logger = logging.getLogger("covey")


class Publisher:
    def __init__(self, config: RuntimeConfig) -> None:
        self._config = config
        self.own: list[Subscriber] = []

    @property
    def has_subscribers(self) -> bool:
        return bool(self._config.subscribers or self.own)

    def __call__(self, event: ev.Event) -> None:
        """`event` is masked already."""
        if subscribers := self._config.subscribers + self.own:
            self._call(subscribers, event)

    def ending(self, ended: ev.RunEnded) -> None:
        """Unmasked for the run's own subscribers, since a caller who streams needs the result."""
        if self._config.subscribers:
            self._call([*self._config.subscribers], masked(ended, self._config.secrets))
        self._call([*self.own], ended)

    def _call(self, subscribers: Iterable[Subscriber], event: ev.Event) -> None:
        """`subscribers` is a copy, since one may unsubscribe during its call."""
        for subscriber in subscribers:
            try:
                subscriber(event)
            except (Exception, asyncio.CancelledError) as error:
                logger.error("a subscriber failed: %s", self._config.secrets.redact(repr(error)))
