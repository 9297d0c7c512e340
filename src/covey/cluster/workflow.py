"""The one Temporal workflow. It knows the ids of its runs and nothing else, and runs no user code.

Workflows that are open when covey is upgraded are replayed by the new code, so what this does, and
in which order, must stay as it is.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from covey.runtime.remote.temporal import WAKE, WORKFLOW

ACTIVITY = "advance"
ROUNDS_PER_HISTORY = 100


@workflow.defn(name=WORKFLOW, sandboxed=False)
class Advance:
    """Ends when its runs have ended or are waiting. A wake-up starts a new one."""

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, runs: list[str], lease: float) -> None:
        for _ in range(ROUNDS_PER_HISTORY):
            self._woken = False
            await workflow.execute_activity(
                ACTIVITY,
                runs,
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=timedelta(seconds=lease),
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=lease)),
            )
            if not self._woken:
                return
        workflow.continue_as_new(args=[runs, lease])
