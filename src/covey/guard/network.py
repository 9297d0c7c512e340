"""Keeps `web_fetch` and browsers to addresses of the public internet."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

from covey.guard.decisions import Refusal
from covey.guard.hosts import Site

_MAPPED_OR_NAT64 = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))
_GLOBAL_UNICAST = ip_network("2000::/3")
_NOT_PUBLIC = (
    # `is_global` judges these differently from one release of Python to the next.
    *map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "3fff::/20")),
    ip_network("168.63.129.16/32"),  # On Azure, this is the virtual machine's own host.
)


def address_in(host: str) -> IPv4Address | IPv6Address | None:
    """The address that a host spells, also as `127.1` or `0x7f000001`. None for a name."""
    try:
        return ip_address(host)
    except ValueError:
        pass
    try:
        return IPv4Address(socket.inet_aton(host))
    except (OSError, ValueError):
        return None


def is_public(host: str) -> bool:
    """Whether this is a global unicast address. An embedded IPv4 address is judged as IPv4."""
    address = address_in(host)
    if isinstance(address, IPv6Address):
        if any(address in each for each in _MAPPED_OR_NAT64):
            address = IPv4Address(address.packed[-4:])
        elif address.sixtofour:
            address = address.sixtofour
        elif address not in _GLOBAL_UNICAST:
            return False
    if address is None or any(address in each for each in _NOT_PUBLIC):
        return False
    return address.is_global and not address.is_multicast


class NetworkFilter:
    """Creates the sockets of one request, checking each destination address first.

    The check follows the only DNS lookup, so a name cannot resolve differently for the check and
    the connection. `named` means that a rule allows the site even at a private address.
    """

    def __init__(self, site: Site, *, named: bool, tool: str = "web_fetch") -> None:
        self._site = site
        self._tool = tool
        self._named = named
        self._refused: str | None = None
        self._passed = False
        if not named and (address := address_in(site.host)) and not is_public(site.host):
            raise self._refusal(str(address))

    def open_socket(self, found: tuple[Any, ...]) -> socket.socket:
        """`found` is one result of `getaddrinfo`."""
        family, kind, protocol, _, (address, *_) = found
        if not (self._named or is_public(address)):
            self._refused = self._refused or address
            # An OSError, so that the connector goes on to the name's other addresses.
            raise PermissionError(f"{address} is not a public address")
        self._passed = True
        return socket.socket(family, kind, protocol)

    def raise_if_refused(self) -> None:
        """After a failure to connect, raise `Refusal` if no address was let through."""
        if self._refused and not self._passed:
            raise self._refusal(self._refused)

    def _refusal(self, address: str) -> Refusal:
        host, port = self._site.host, self._site.port
        what = f"{host} is" if host == address else f"{host} leads to {address}, which is"
        pattern = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return Refusal(
            f"{what} not a public address. The user can open it by adding "
            f'"{self._tool}({pattern})" to policy.allow.',
            "private address",
        )
