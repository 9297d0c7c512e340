"""The development server speaks no TLS, so a proxy in front of it does."""

import asyncio
import contextlib
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import covey
from tests.support.servers import free_port

pytestmark = pytest.mark.temporal


def write_identity(folder, name):
    """A certificate that is its own authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    dates = (now - timedelta(days=1), now + timedelta(days=1))
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, *dates)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / f"{name}.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (folder / f"{name}.key").write_bytes(private)


async def test_certificates_and_an_api_key_reach_the_server(cluster, temporal, tmp_path):
    from hpack.huffman import HuffmanEncoder
    from hpack.huffman_constants import REQUEST_CODES, REQUEST_CODES_LENGTH

    for name in ("server", "client"):
        write_identity(tmp_path, name)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "client.pem")
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    heard, relays = bytearray(), set()

    async def relay(reader, writer):
        try:
            while data := await reader.read(65536):
                heard.extend(data)
                writer.write(data)
        finally:
            writer.transport.abort()

    async def serve(reader, writer):
        relays.add(asyncio.current_task())
        up_reader, up_writer = await asyncio.open_connection("127.0.0.1", temporal.port)
        with contextlib.suppress(OSError, asyncio.CancelledError):
            await asyncio.gather(relay(reader, up_writer), relay(up_reader, writer))

    echo = covey.agent(lambda task: task.prompt, name="echo")
    await cluster(echo, workers=1)
    tls = {"ca": "server.pem", "server_name": "server"}
    async with await asyncio.start_server(serve, "127.0.0.1", port := free_port(), ssl=context):
        engine = cluster.settings["engine"] | {"url": f"temporal://127.0.0.1:{port}"}
        with pytest.raises(covey.CoveyError, match="cannot use Temporal"):
            await cluster.client(echo, engine=engine | {"tls": tls}).run("echo")
        engine |= {"tls": tls | {"cert": "client.pem", "key": "client.key"}, "api_key_env": "KEY"}
        client = cluster.client(echo, engine=engine, env={"KEY": "marker-key"})
        outcome = await client.run("echo", "marker-key")
        shown = await client.events(outcome.run)
        for each in relays:
            each.cancel()
        await asyncio.gather(*relays)

    assert (outcome.result, shown[-1].outcome.result) == ("marker-key", "[redacted]")
    assert HuffmanEncoder(REQUEST_CODES, REQUEST_CODES_LENGTH).encode(b"Bearer marker-key") in heard
