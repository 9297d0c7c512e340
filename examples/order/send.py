"""Send a signed webhook, as a payment provider would: python send.py NAME JSON [SERVER]"""

import hashlib
import os
import sys
from datetime import UTC, datetime
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from standardwebhooks import Webhook


def send(name: str, body: str, server: str = "http://127.0.0.1:7420") -> None:
    # The same body gets the same id, so sending it again is a redelivery.
    id, now = hashlib.sha256(body.encode()).hexdigest()[:16], datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "webhook-id": id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(os.environ["HOOK_SECRET"]).sign(id, now, body),
    }
    try:
        with urlopen(Request(f"{server}/hooks/{name}", body.encode(), headers)) as reply:
            print(reply.status, reply.read().decode())
    except HTTPError as refusal:
        sys.exit(f"{refusal.status} {refusal.read().decode()}")


if __name__ == "__main__":
    send(*sys.argv[1:])
