"""Proxies, certificates, reuse of connections, and signing in to a cloud."""

import asyncio
import datetime
import ipaddress
import os
import socket
import ssl
from contextlib import asynccontextmanager

import google.auth
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.auth.exceptions import DefaultCredentialsError, TransportError

from covey import adapt
from covey.adapters import HttpAgent
from covey.types.errors import ModelError
from tests.models.support import OPEN

VERTEX = "vertex/claude-opus-5-6"
ANSWER = b'{"choices": [{"message": {"content": "Hi."}}]}'
OK = b"HTTP/1.1 200 OK\r\nset-cookie: a=b\r\ncontent-length: %d\r\n\r\n%b" % (len(ANSWER), ANSWER)


@pytest.fixture(autouse=True)
def _no_proxy_of_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def elsewhere():
    """An address of ours at which nobody listens, and which covey does not take for loopback."""
    with socket.socket() as deaf:
        try:
            deaf.bind(("127.0.0.2", 0))
        except OSError:
            pytest.skip("only 127.0.0.1 is local here")
        yield f"127.0.0.2:{deaf.getsockname()[1]}"


@asynccontextmanager
async def serving(response, tls=None):
    """Yields its address, and for each connection the heads of its requests."""
    connections, writers = [], []

    async def serve(reader, writer):
        connections.append(heads := [])
        writers.append(writer)
        try:
            while head := (await reader.readuntil(b"\r\n\r\n")).decode().lower():
                heads.append(head)
                await reader.readexactly(
                    int((head + "length: 0\r").split("length: ")[1].split()[0])
                )
                writer.write(response)
        except (asyncio.IncompleteReadError, OSError):
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", connections
        finally:
            for writer in writers:
                writer.transport.abort()
            await asyncio.sleep(0.01)


async def test_calls_share_a_connection_but_no_cookie(caller):
    async with serving(OK) as (address, connections):
        caller.build({"lab": {"base_url": f"http://{address}"}})
        for _ in range(3):
            await caller.ask(OPEN)
    assert [len(heads) for heads in connections] == [3]
    assert "cookie" not in str(connections)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "ALL_PROXY"])
async def test_the_environments_proxy_is_used(caller, monkeypatch, elsewhere, variable):
    async with serving(OK) as (proxy, connections):
        monkeypatch.setenv(variable, proxy)
        caller.build({"lab": {"base_url": f"http://{elsewhere}/v1"}})
        assert (await caller.ask(OPEN)).message.text == "Hi."
    assert connections[0][0].startswith(f"post http://{elsewhere}/v1/chat/completions ")


async def test_loopback_and_exempted_hosts_go_round_the_proxy(caller, monkeypatch, elsewhere):
    async with serving(OK) as (proxy, connections):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        monkeypatch.setenv("NO_PROXY", "127.0.0.2")
        await caller.sent(OPEN)
        caller.build({"lab": {"base_url": f"http://{elsewhere}/v1"}})
        with pytest.raises(ModelError, match="cannot reach"):
            await caller.ask(OPEN)
    assert connections == []


async def test_a_proxy_is_not_shown_the_key_of_a_tunnelled_call(caller, monkeypatch, elsewhere):
    async with serving(b"HTTP/1.1 403 No\r\ncontent-length: 0\r\n\r\n") as (proxy, connections):
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        caller.build({"lab": {"base_url": f"https://{elsewhere}"}}, keys={"lab": "marker-key"})
        with pytest.raises(ModelError, match="cannot reach"):
            await caller.ask(OPEN)
    assert connections[0][0].startswith(f"connect {elsewhere} ")
    assert "marker" not in str(connections)


def self_signed(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(hosts, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(secret + certificate.public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


async def test_a_certificate_must_be_trusted(caller, monkeypatch, tmp_path):
    async with serving(OK, self_signed(tmp_path / "lab.pem")) as (address, connections):
        caller.build({"lab": {"base_url": f"https://{address}"}})
        with pytest.raises(ModelError, match="CERTIFICATE_VERIFY_FAILED"):
            await caller.ask(OPEN)
        assert connections == []

        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "lab.pem"))
        caller.build({"lab": {"base_url": f"https://{address}"}})
        assert (await caller.ask(OPEN)).message.text == "Hi."


class GoogleLogin:
    valid, refreshes = False, 0

    def refresh(self, _request):
        self.refreshes += 1
        self.valid, self.token = True, f"token-{self.refreshes}"


@pytest.fixture
def keyless_vertex(caller, emulator):
    caller.build({"vertex": {"base_url": f"{emulator.url}/v1"}}, {"GOOGLE_CLOUD_PROJECT": "demo"})
    return caller


async def test_vertex_renews_its_token_only_when_it_has_expired(keyless_vertex, monkeypatch):
    login = GoogleLogin()
    monkeypatch.setattr(google.auth, "default", lambda scopes: (login, None))
    sent = [await keyless_vertex.sent(VERTEX) for _ in range(2)]
    login.valid = False
    sent.append(await keyless_vertex.sent(VERTEX))
    assert [seen.headers["authorization"][-7:] for seen in sent] == [
        "token-1",
        "token-1",
        "token-2",
    ]


@pytest.mark.parametrize(
    ("error", "verdict"),
    [(DefaultCredentialsError, ("auth", False)), (TransportError, ("model", True))],
)
async def test_only_an_outage_at_signing_in_is_retried(keyless_vertex, monkeypatch, error, verdict):
    def refuse(scopes):
        raise error("no")

    monkeypatch.setattr(google.auth, "default", refuse)
    with pytest.raises(ModelError, match="cannot sign in") as raised:
        await keyless_vertex.ask(VERTEX)
    assert (raised.value.kind, raised.value.retryable) == verdict


@pytest.mark.parametrize("key", ["", "the-labs-own"])
async def test_openais_sdk_sends_only_its_providers_credentials(caller, emulator, monkeypatch, key):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "MARKER")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gate: MARKER")
    caller.build({"lab": {"api": "responses", "base_url": f"{emulator.url}/v1"}}, keys={"lab": key})
    emulator.script("Hi.")

    client, access = await caller.models.get(OPEN).openai_client()
    await client.responses.create(model="m", input=[{"role": "user", "content": "Hi"}], **access)

    headers = emulator.requests[0].headers
    assert "MARKER" not in str(headers)
    assert headers.get("authorization", "") == (key and f"Bearer {key}")


@asynccontextmanager
async def socks_proxy():
    """A SOCKS5 proxy that answers for the server itself. Yields what it was asked to connect to."""
    asked = []

    async def serve(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\5\0")
        by_name = (await reader.readexactly(4))[3] == 3
        host = await reader.readexactly((await reader.readexactly(1))[0] if by_name else 4)
        asked.append(host.decode() if by_name else socket.inet_ntoa(host))
        await reader.readexactly(2)
        writer.write(b"\5\0\0\1" + bytes(6))
        await reader.readuntil(b"}")
        writer.write(OK)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", asked


@pytest.mark.parametrize(("scheme", "host"), [("socks5", "127.0.0.2"), ("socks5h", "lab.invalid")])
async def test_a_socks_proxy(caller, monkeypatch, runtime, elsewhere, scheme, host):
    url = f"http://{host}:{elsewhere.partition(':')[2]}/v1"
    async with socks_proxy() as (proxy, asked):
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{proxy}")
        caller.build({"lab": {"base_url": url}})
        assert (await caller.ask(OPEN)).message.text == "Hi."
        assert (
            await runtime().run(adapt(HttpAgent(url=url), name="h"), "Hi")
        ).status == "completed"
    assert asked == [host, host]


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_a_proxy_that_is_down_gets_the_blame(caller, monkeypatch, elsewhere, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:hunter2@{elsewhere}")
    caller.build({"lab": {"base_url": f"http://{elsewhere}/v1"}})
    with pytest.raises(ModelError, match=f"the proxy {scheme}://{elsewhere} .*ALL_PROXY") as raised:
        await caller.ask(OPEN)
    assert "hunter2" not in str(raised.value)


async def test_no_proxy_takes_networks(caller, monkeypatch, elsewhere):
    async with serving(OK) as (proxy, connections):
        monkeypatch.setenv("ALL_PROXY", proxy)
        monkeypatch.setenv("NO_PROXY", "example.com, 127.0.0.0/8")
        caller.build({"lab": {"base_url": f"http://{elsewhere}/v1"}})
        with pytest.raises(ModelError, match="Check that the server"):
            await caller.ask(OPEN)
    assert connections == []
