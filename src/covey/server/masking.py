"""Masks known secrets in every JSON response, whichever route or error made it."""

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from covey.types.secrets import Secrets
from covey.types.values import decode, encode


def masking(send: Send, secrets: Secrets) -> Send:
    """Wrap `send`. Pages and event streams pass unchanged, since they mask their own values."""
    start: Message | None = None
    body = bytearray()

    async def masked_send(message: Message) -> None:
        nonlocal start
        if message["type"] == "http.response.start" and _is_json(message):
            start = message
        elif start is None:
            await send(message)
        else:
            body.extend(message.get("body", b""))
            if message.get("more_body"):
                return
            if secrets.appear_in(data := bytes(body)):
                data = encode(secrets.mask(decode(data)))
                MutableHeaders(scope=start)["content-length"] = str(len(data))
            await send(start)
            await send({"type": "http.response.body", "body": data})

    return masked_send


def _is_json(start: Message) -> bool:
    return MutableHeaders(scope=start).get("content-type", "").startswith("application/json")
