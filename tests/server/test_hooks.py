"""Webhooks, and the routes for signals and undo."""

import asyncio
import hmac
import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from tests.server.support import SETTINGS, bearer, http_client

SECRET = "whsec_c2lnbmluZy1zZWNyZXQtZm9yLXRlc3Rz"
SCHEMES = ("standard", "github", "stripe")
REFUNDS = []


def refund(receipt):
    REFUNDS.append(receipt)


async def order(task, ctx):
    await ctx.step("charge", lambda: "receipt", undo=refund)
    return [task.input, await ctx.wait_for("signed", schema={"type": "object"})]


def signed(scheme, data, id="1", secret=SECRET, age=0):
    def mac(message):
        return hmac.new(secret.encode(), message, "sha256").hexdigest()

    sent = datetime.now(UTC) - timedelta(seconds=age)
    seconds = int(sent.timestamp())
    if scheme == "github":
        return {"X-Hub-Signature-256": f"sha256={mac(data)}", "X-GitHub-Delivery": str(time.time())}
    if scheme == "stripe":
        return {"Stripe-Signature": f"t={seconds},v1=00,v1={mac(b'%d.%b' % (seconds, data))}"}
    signature = Webhook(secret).sign(id, sent, data)
    return {"webhook-id": id, "webhook-timestamp": str(seconds), "webhook-signature": signature}


@pytest.fixture
async def shop(serve):
    def hook(scheme, **keys):
        return {"webhook": {"scheme": scheme, "secret_env": "HOOK_SECRET"}, **keys}

    triggers = {scheme: hook(scheme, run="order") for scheme in SCHEMES} | {
        "paid": hook("standard", run="order", id="order-${body.order}"),
        "signed": hook("standard", signal={"run": "order-${body.order}", "name": "signed"}),
    }
    served = await serve(order, triggers=triggers, env=SETTINGS["env"] | {"HOOK_SECRET": SECRET})
    async with http_client(base_url=served.url) as sender:

        async def deliver(name, body, headers=None, **signing):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            scheme = name if name in SCHEMES else "standard"
            headers = signed(scheme, data, **signing) if headers is None else headers
            return await sender.post(f"/hooks/{name}", content=data, headers=headers)

        served.deliver = deliver
        yield served


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_delivery_starts_one_run_with_its_body(shop, scheme):
    body = {"id": "evt_1", "total": 5}
    replies = await asyncio.gather(*(shop.deliver(scheme, body) for _ in range(3)))
    assert sorted(each.status_code for each in replies) == [200, 200, 202]
    (run,) = {each.json()["run"] for each in replies}
    assert (await shop.get(f"/runs/{run}"))["input"] == body
    assert (await shop.deliver(scheme, {"id": "evt_2"}, id="2")).status_code == 202
    assert len((await shop.get("/runs"))["runs"]) == 2


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_only_a_valid_signature_is_accepted(shop, scheme):
    wrong = [
        {},
        bearer("owner"),
        signed(scheme, b"[]"),
        signed(scheme, b"{}", secret="whsec_b3RoZXI="),
    ]
    wrong += [signed(scheme, b"{}", age=600)] * (scheme != "github")
    wrong += [dict.fromkeys(signed(scheme, b"{}"), "\xe9=,".encode("latin-1"))]
    assert {(await shop.deliver(scheme, b"{}", each)).status_code for each in wrong} == {401}
    assert (await shop.get("/runs"))["runs"] == []


async def test_a_body_that_cannot_be_used(shop):
    assert (await shop.deliver("nowhere", {})).status_code == 404
    assert "should be JSON" in (await shop.deliver("standard", b"payload=x")).text
    assert "body.order" in (await shop.deliver("paid", {"total": 1})).text
    assert (await shop.deliver("signed", {"order": 7})).status_code == 404
    ping = signed("github", b"{}") | {"X-GitHub-Event": "ping"}
    assert (await shop.deliver("github", b"{}", ping)).json() == {"run": None}


async def test_a_webhook_signals_the_run_that_another_started(shop):
    await shop.deliver("paid", {"order": 7})
    assert (await shop.deliver("paid", {"order": 7, "again": 1}, id="2")).status_code == 409
    assert (await shop.deliver("signed", {"order": 7, "by": "u7"})).status_code == 202
    done = await shop.get("/runs/order-7", wait=100)
    assert done["result"] == [{"order": 7}, {"order": 7, "by": "u7"}]
    assert (await shop.deliver("signed", {"order": 7, "by": "u7"})).status_code == 200


async def test_the_api_signals_and_undoes(shop):
    REFUNDS.clear()
    run = (await shop.run("order"))["run"]
    (listed,) = (await shop.get("/runs"))["runs"]
    assert [(each["kind"], each["name"]) for each in listed["waits"]] == [("signal", "signed")]

    path = f"/runs/{run}/signals/signed"
    await shop.post(path, {"data": {}}, status=403, headers=bearer("view"))
    await shop.post(path, {"data": 5}, status=400)
    done = await shop.post(path, {"data": {}, "id": "a"}, status=202, wait=100)
    assert done["status"] == "completed"
    await shop.post(path, {"data": {}, "id": "a"}, status=200)
    await shop.post(path, {"data": {}}, status=409)

    assert [each["status"] for each in await shop.get(f"/runs/{run}/undo")] == ["planned"]
    undo = await shop.post(f"/runs/{run}/undo")
    assert (REFUNDS, (await shop.get(f"/runs/{run}"))["undo"]) == (["receipt"], undo["run"])
