"""A crash test as a test."""

import os
from typing import TYPE_CHECKING, Any

from covey.runtime.runtime import Runtime, manager_of

if TYPE_CHECKING:
    from covey.runtime.crashtest.findings import CrashTest


async def assert_durable(
    runtime: Runtime, run: str | os.PathLike[str], *, deps: Any = None
) -> "CrashTest":
    """Fail unless `runtime`'s agents can resume this run, or this export, at every point."""
    from covey.runtime.crashtest.resumes import crashtest
    from covey.runtime.replay import recorded_events

    __tracebackhide__ = True
    manager = await manager_of(runtime)
    tested = await crashtest(manager, await recorded_events(manager.services.store, run), deps)
    if tested.findings:
        parts = [f"{run} is not durable:", *map(str, tested.findings), *tested.notes]
        if any(each.kind != "write" for each in tested.findings):
            parts.append("If you have changed this code since the run, record a new run.")
        raise AssertionError("\n\n".join(parts))
    return tested
