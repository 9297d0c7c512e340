"""A SOCKS5 proxy on loopback, so that each connection of a browser passes a `NetworkFilter`.

A browser's own interception misses redirects and WebSockets, and looks names up for itself.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from ipaddress import ip_address

from covey.guard.decisions import Refusal
from covey.guard.hosts import Site
from covey.guard.network import NetworkFilter
from covey.types.errors import ToolError

CONNECT_SECONDS = 10
_VERSION, _CONNECT = 5, 1
_IPV4, _NAME = 1, 3
_NO_LOGIN = b"\5\0"
_CONNECTED, _FAILED = b"\5\0\0\1" + bytes(6), b"\5\1\0\1" + bytes(6)

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Proxy:
    """`filter_for` and its filters may raise `Refusal`. `refused` is called with each refusal."""

    def __init__(
        self, filter_for: Callable[[Site], NetworkFilter], refused: Callable[[Site, Refusal], None]
    ) -> None:
        self._filter_for = filter_for
        self._refused = refused
        self._tunnels: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Yield the proxy's URL. No connection outlives the block."""
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        try:
            yield f"socks5://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()
            for tunnel in self._tunnels:
                tunnel.cancel()
            await asyncio.gather(*self._tunnels, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tunnel = asyncio.create_task(self._tunnel(reader, writer))
        self._tunnels.add(tunnel)
        tunnel.add_done_callback(self._tunnels.discard)
        tunnel.add_done_callback(lambda _: writer.close())

    async def _tunnel(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            site = await _read_destination(reader, writer)
            remote_reader, remote_writer = await self._connect(site)
        except (OSError, EOFError, ValueError, ToolError, Refusal):
            writer.write(_FAILED)
            return
        with contextlib.closing(remote_writer):
            writer.write(_CONNECTED)
            await asyncio.gather(_relay(reader, remote_writer), _relay(remote_reader, writer))

    async def _connect(self, site: Site) -> _Streams:
        try:
            network_filter = self._filter_for(site)
            loop = asyncio.get_running_loop()
            for found in await loop.getaddrinfo(site.host, site.port, type=socket.SOCK_STREAM):
                with contextlib.suppress(OSError), contextlib.ExitStack() as unless_connected:
                    opened = unless_connected.enter_context(network_filter.open_socket(found))
                    opened.setblocking(False)
                    async with asyncio.timeout(CONNECT_SECONDS):
                        await loop.sock_connect(opened, found[4])
                    unless_connected.pop_all()
                    return await asyncio.open_connection(sock=opened)
            network_filter.raise_if_refused()
        except Refusal as refusal:
            self._refused(site, refusal)
            raise
        raise ConnectionError(f"{site.host} cannot be reached")


async def _read_destination(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Site:
    """Perform the SOCKS5 handshake (RFC 1928) and return the requested destination."""
    version, methods = await reader.readexactly(2)
    if version != _VERSION:
        raise ValueError("this is not SOCKS5")
    await reader.readexactly(methods)
    writer.write(_NO_LOGIN)
    _, command, _, kind = await reader.readexactly(4)
    if command != _CONNECT:
        raise ValueError("only CONNECT is served")
    if kind == _NAME:
        host = (await reader.readexactly(*await reader.readexactly(1))).decode("ascii").strip("[]")
    else:
        host = str(ip_address(await reader.readexactly(4 if kind == _IPV4 else 16)))
    port = int.from_bytes(await reader.readexactly(2))
    return Site.of(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")


async def _relay(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.closing(sink), contextlib.suppress(OSError):
        while piece := await source.read(64 * 1024):
            sink.write(piece)
            await sink.drain()
