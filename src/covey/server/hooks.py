"""`POST /hooks/NAME`: webhooks, which a signature authenticates in place of a token."""

import hashlib
import hmac
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from covey.server.depends import ServiceDep
from covey.server.middleware import HOOKS
from covey.server.problems import Refused
from covey.types.errors import ConfigError, NotFound
from covey.types.values import Json, decode_exact

router = APIRouter(tags=["triggers"])

# A request that was signed longer ago than this may be a replay.
TOLERANCE_SECONDS = 300
_PLAIN_ID = re.compile(r"[\w.-]{1,90}", re.ASCII)


@router.post(f"{HOOKS}{{name}}", status_code=202, openapi_extra={"security": []})
async def receive_webhook(
    name: str, request: Request, service: ServiceDep, response: Response
) -> dict[str, Any]:
    """Answers once the run or the signal is recorded. A redelivery gets 200 and changes nothing."""
    config = service.services.config
    if (trigger := config.settings.triggers.get(name)) is None or trigger.webhook is None:
        raise NotFound("there is no such webhook")
    if not (secret := config.env.get(trigger.webhook.secret_env)):
        raise Refused(503, "config", "this webhook's secret is not set on the server")
    scheme, data = trigger.webhook.scheme, await request.body()
    if not _VERIFIERS[scheme](secret, request.headers, data):
        raise Refused(401, "signature", "the signature is missing, wrong or too old")
    if scheme == "github" and request.headers.get("x-github-event") == "ping":
        response.status_code = 200
        return {"run": None}
    try:
        body = decode_exact(data.decode("utf-8-sig"))
    except ValueError as error:
        raise ConfigError(f"the body should be JSON, sent as application/json: {error}") from None
    run, is_new = await service.deliver(name, _delivery_id(scheme, request, data, body), body)
    response.status_code = 202 if is_new else 200
    return {"run": run}


def _delivery_id(scheme: str, request: Request, data: bytes, body: Json) -> str:
    """Only signed parts count. GitHub signs neither its delivery's id nor a time."""
    given = request.headers["webhook-id"] if scheme == "standard" else None
    if scheme == "stripe" and isinstance(body, dict) and isinstance(body.get("id"), str):
        given = body["id"]
    if given and _PLAIN_ID.fullmatch(given):
        return given
    return hashlib.sha256(given.encode() if given else data).hexdigest()[:32]


def _standard(secret: str, headers: Mapping[str, str], data: bytes) -> bool:
    from standardwebhooks import Webhook, WebhookVerificationError

    try:
        webhook = Webhook(secret)
    except Exception:  # The library raises several kinds of error for a bad secret.
        raise Refused(503, "config", "this webhook's secret is not in base64") from None
    try:
        webhook.verify(data, dict(headers), json_parse=False)
    except WebhookVerificationError:
        return False
    return True


def _github(secret: str, headers: Mapping[str, str], data: bytes) -> bool:
    prefix, _, given = headers.get("x-hub-signature-256", "").partition("=")
    return prefix == "sha256" and _is_signature(given, secret, data)


def _stripe(secret: str, headers: Mapping[str, str], data: bytes) -> bool:
    parts = [each.partition("=") for each in headers.get("stripe-signature", "").split(",")]
    sent = next((value for key, _, value in parts if key == "t"), "")
    if not re.fullmatch(r"[0-9]{1,12}", sent) or abs(time.time() - int(sent)) > TOLERANCE_SECONDS:
        return False
    signed = f"{sent}.".encode() + data
    return any(key == "v1" and _is_signature(value, secret, signed) for key, _, value in parts[:10])


def _is_signature(given: str, secret: str, data: bytes) -> bool:
    wanted = hmac.new(secret.encode(), data, "sha256").hexdigest()
    return hmac.compare_digest(wanted.encode(), given.encode())


_VERIFIERS: dict[str, Callable[[str, Mapping[str, str], bytes], bool]] = {
    "standard": _standard,
    "github": _github,
    "stripe": _stripe,
}
