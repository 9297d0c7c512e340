"""An exported run as a regression test."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.types.outcome import Outcome

if TYPE_CHECKING:
    from covey.runtime.runtime import Runtime


async def assert_replays(
    runtime: "Runtime", export: str | os.PathLike[str], *, deps: Any = None
) -> Outcome:
    """Fail with the differences unless `runtime`'s agents still behave as in the exported run."""
    __tracebackhide__ = True
    replay = await runtime.replay(Path(export), deps=deps)
    if replay.differences:
        raise AssertionError("\n\n".join([f"{export} no longer replays:", *replay.differences]))
    return replay.outcome
