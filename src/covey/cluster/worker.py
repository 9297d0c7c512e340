"""`Worker`: takes runs from Temporal, and executes them as any runtime would."""

import asyncio
from datetime import timedelta
from typing import Any

from covey.runtime.runtime import Runtime, config_of, manager_of
from covey.runtime.waker import Waker
from covey.types.errors import ConfigError

HEARTBEATS_PER_LEASE = 4


class Worker:
    """Executes a cluster's runs. `deps` is given to every run.

    The event `ready` is set once the worker takes runs.
    """

    def __init__(self, runtime: Runtime, *, slots: int | None = None, deps: Any = None) -> None:
        config = config_of(runtime)
        if (settings := config.settings.engine) is None:
            raise ConfigError("a worker needs a cluster. Set `engine` to temporal://HOST:PORT.")
        if slots is not None and not (isinstance(slots, int) and slots > 0):
            raise ConfigError(f"slots should be a whole number from 1, not {slots!r}")
        self.slots = slots or settings.slots
        self.ready = asyncio.Event()
        """Set once the worker takes runs."""
        self._runtime, self._settings, self._deps = runtime, settings, deps
        self._lease = config.settings.lease
        self._stopping, self._skip_drain = asyncio.Event(), asyncio.Event()

    def stop(self) -> None:
        """Take no more runs. After `engine.drain` seconds, or a second call, hand the rest back."""
        (self._skip_drain if self._stopping.is_set() else self._stopping).set()

    async def run(self) -> None:
        """Take and execute runs until `stop` is called."""
        manager = await manager_of(self._runtime)
        assert manager.services.cluster is not None
        client = await manager.services.cluster.scheduler.client()
        await manager.services.store.examine(thorough=False)

        from temporalio import worker as temporal

        from covey.cluster.activity import RunActivity
        from covey.cluster.slots import WorkerSlots
        from covey.cluster.workflow import Advance

        slots = WorkerSlots(self.slots, manager)
        heartbeat = self._lease / HEARTBEATS_PER_LEASE
        run_activity = RunActivity(manager, slots, self._deps, heartbeat)

        fixed_slots = temporal.FixedSizeSlotSupplier(10)
        poller = temporal.Worker(
            client,
            task_queue=self._settings.queue,
            workflows=[Advance],
            activities=[run_activity.advance],
            tuner=temporal.WorkerTuner.create_composite(
                workflow_supplier=fixed_slots,
                activity_supplier=slots,
                local_activity_supplier=fixed_slots,
                nexus_supplier=fixed_slots,
            ),
            # A cached workflow would wait for its worker after that worker has died.
            max_cached_workflows=0,
            max_heartbeat_throttle_interval=timedelta(seconds=heartbeat),
            graceful_shutdown_timeout=timedelta(days=1),
        )
        # The waker only submits runs, which get their deps from the worker that takes them.
        polling, waking = asyncio.create_task(poller.run()), Waker(manager, deps=None).watch()
        stopping = asyncio.create_task(self._stopping.wait())
        self.ready.set()
        try:
            await asyncio.wait([polling, stopping], return_when="FIRST_COMPLETED")
        except asyncio.CancelledError:
            self._skip_drain.set()
            raise
        finally:
            waking.cancel()
            stopping.cancel()
            closing = asyncio.create_task(poller.shutdown())
            await run_activity.drain(self._settings.drain, self._skip_drain)
            await closing
        await polling
