"""What the tests of `examples/order` share."""

import asyncio
import contextlib
import json
from datetime import UTC, datetime
from pathlib import Path

from standardwebhooks import Webhook

from covey.events import RunEnded
from covey.types.clock import Clock
from covey.types.errors import NotFound

SECRET = "c2lnbmluZy1zZWNyZXQtZm9yLXRlc3Rz"
PIANO, LAMP = ({"order": 7, "item": item} for item in ("piano", "lamp"))
SIGNATURE = {"order": 7, "by": "u7"}
PAID = ["booked payment-7", "reserved piano", "mailed contract-7"]
UNDONE = [*PAID, "released piano", "refunded payment-7"]


class ThreeDaysAgo(Clock):
    """A cooling-off period that begins by this clock is over for every other process."""

    def now(self):
        return super().now() - 3 * 86_400


def ledger(folder="."):
    path = Path(folder, "ledger.txt")
    return path.read_text().splitlines() if path.exists() else []


async def deliver(client, name, body):
    """Send a signed webhook, always with the same id, and return the HTTP status."""
    data, now = json.dumps(body), datetime.now(UTC)
    headers = {
        "webhook-id": name,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(SECRET).sign(name, now, data),
    }
    return (await client.post(f"/hooks/{name}", content=data, headers=headers)).status_code


async def until_run(runtime, run, status, *waits):
    """A run's outcome, once it has this status and waits of these kinds. This wakes nothing."""
    while True:
        with contextlib.suppress(NotFound):
            if isinstance(last := (await runtime.events(run))[-1], RunEnded):
                kinds = tuple(each.kind for each in last.outcome.waits)
                if (last.outcome.status, kinds) == (status, waits):
                    return last.outcome
        await asyncio.sleep(0.02)
