"""A runtime's adapters. Each adapter is built once, when it is first needed."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from covey.adapters.base import Adapter
from covey.adapters.catalogue import BUILT_IN, Factory, built_in, from_entry_point, installed
from covey.adapters.declared import target_of
from covey.execution.context import Context, frame_of
from covey.execution.threads import invoke
from covey.types.errors import ConfigError, Failure, unknown
from covey.types.events import AdapterActivity
from covey.types.secrets import Secrets

logger = logging.getLogger("covey")


class AdapterRegistry:
    """Builds and holds the adapters. All the event loops of a runtime share one registry."""

    def __init__(self, folder: Path, env: Mapping[str, str], secrets: Secrets) -> None:
        self._folder, self._env, self._secrets = folder, env, secrets
        self.added: dict[str, Factory] = {}
        self.built: dict[str, Adapter] = {}
        self._locks: dict[str, threading.Lock] = {}

    def add(self, name: str, adapter: Adapter | Factory) -> None:
        if not isinstance(name, str) or not name or ":" in name or name == "covey":
            raise ConfigError(f"{name!r} cannot name an adapter. Use a word, with no colon.")
        if name in self.added or name in self.built:
            raise ConfigError(f'there are two adapters called "{name}". Rename one.')
        if isinstance(adapter, Adapter):
            self.added[name], self.built[name] = lambda: adapter, adapter
        elif callable(adapter):
            self.added[name] = adapter
        else:
            raise ConfigError(
                f'adapter "{name}": {adapter!r} should be a covey.adapters.Adapter, or a function '
                "that returns an Adapter"
            )

    def learn_secrets(self, agent: object) -> None:
        """Register the agent's secrets before any run, so that none is stored in plain text."""
        if target := target_of(agent):
            target.register_secrets(self._env, self._secrets)

    def knows(self, name: str) -> bool:
        return name in self.added or name in BUILT_IN or name in installed()

    def takes_names(self, name: str) -> bool:
        """Whether the adapter can run an agent by name. Framework adapters run only objects."""
        return BUILT_IN[name].takes_names if self._is_built_in(name) else self.knows(name)

    def require(self, name: str) -> None:
        if not self.knows(name):
            raise ConfigError(unknown("adapter", name, {*self.added, *BUILT_IN, *installed()}))

    def get(self, name: str) -> Adapter:
        """This blocks while the adapter is built. If that fails, the next call tries again."""
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self.built:
                self.built[name] = self._build(name)
        return self.built[name]

    def _is_built_in(self, name: str) -> bool:
        """An added adapter replaces the built-in adapter of the same name."""
        return name in BUILT_IN and name not in self.added

    def _build(self, name: str) -> Adapter:
        self.require(name)
        try:
            if self._is_built_in(name):
                return built_in(name)(self._folder, self._env, self._secrets)
            adapter = self.added[name]() if name in self.added else from_entry_point(name)
        except Exception as error:
            problem = Failure.of(error)
            raise ConfigError(f'the adapter "{name}" cannot be used: {problem}') from error
        if not isinstance(adapter, Adapter):
            raise ConfigError(f'the adapter "{name}" is {adapter!r}, not a covey.adapters.Adapter')
        return adapter


class LiveAdapters:
    """The adapters that are set up on one event loop."""

    def __init__(self, registry: AdapterRegistry) -> None:
        self._registry = registry
        self._ready: dict[str, Adapter] = {}
        self._setup_locks: Mapping[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, name: str, ctx: Context | None = None) -> Adapter:
        """Get an adapter. The first call sets it up, and announces that to the run of `ctx`."""
        async with self._setup_locks[name]:
            if name not in self._ready:
                started = time.monotonic()
                adapter: Adapter = await invoke(partial(self._registry.get, name))
                await adapter.setup()
                self._ready[name] = adapter
                if ctx:
                    seconds = time.monotonic() - started
                    frame_of(ctx).announce(
                        AdapterActivity(
                            adapter=name, agent=ctx.agent, phase="built", seconds=seconds
                        )
                    )
        return self._ready[name]

    async def aclose(self) -> None:
        while self._ready:
            name, adapter = self._ready.popitem()
            try:
                await adapter.shutdown()
            except Exception as error:  # The others must still be closed.
                logger.warning('the adapter "%s" did not shut down: %s', name, type(error).__name__)
