"""The page behind a proxy that speaks HTTPS."""

import asyncio
import contextlib
import ssl
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from playwright.async_api import expect

from tests.server.browser import browsing

pytestmark = pytest.mark.framework


def self_signed(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=127.0.0.1")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    path.write_bytes(certificate + key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


@contextlib.asynccontextmanager
async def proxy_for(url, tls):
    """Passes on every header, `Host` too, adds `X-Forwarded-Proto`, and buffers no reply."""

    async def forward(request):
        headers, body = {**request.headers, "X-Forwarded-Proto": "https"}, await request.read()
        address = url + request.raw_path
        async with client.request(request.method, address, headers=headers, data=body) as reply:
            response = web.StreamResponse(status=reply.status, headers=reply.headers)
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        return response

    runner = web.ServerRunner(web.Server(forward, handler_cancellation=True))
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as client:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        try:
            yield f"https://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()
            await asyncio.sleep(0)  # Lets the transports close.


async def test_signing_in_starting_following_approving_and_signing_out(serve, tmp_path):
    served = await serve()
    async with (
        proxy_for(served.url, self_signed(tmp_path / "proxy.pem")) as url,
        browsing(ignore_https_errors=True) as (page, errors),
    ):
        await page.goto(f"{url}/start?agent=clerk&token={served.token}")
        (cookie,) = await page.context.cookies()
        assert (cookie["secure"], cookie["httpOnly"]) == (True, True)

        await page.get_by_label("Prompt").fill("Refund it.")
        async with page.expect_response("**/events?*") as stream:
            await page.get_by_label("Prompt").press("Control+Enter")
        assert (await stream.value).status == 200
        await page.get_by_role("button", name="Approve").press("Enter")
        await expect(page.locator(".prose")).to_have_text("refunded 5")
        assert (page.url.startswith(f"{url}/runs/"), errors) == (True, [])

        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_label("Token")).to_be_visible()
