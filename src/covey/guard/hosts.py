"""The hosts of web addresses, as rules such as `web_fetch(*.python.org)` name them."""

import ipaddress
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from covey.types.errors import ToolError

_PATTERN = re.compile(
    r"(?:domain:|https?://)?(?P<host>\[[\da-f:.]+\]|[^\s/:@?#\[\]]+)(?::(?P<port>\d+|\*))?(?:/\**)?"
)


@dataclass(frozen=True, slots=True)
class Site:
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> Self:
        """Parse with the HTTP client's URL library, so that rules and sockets see the same host."""
        from yarl import URL

        try:
            parsed = URL(url.strip())
            if parsed.scheme in ("http", "https") and parsed.raw_host and parsed.port:
                return cls(_canonical(parsed.raw_host), parsed.port)
        except ValueError:
            pass
        raise ToolError(
            f"{url!r} is not a web address. Give one that starts with https:// or http://.",
            kind="arguments",
        )

    def matches(self, pattern: str) -> bool:
        host, port = host_and_port(pattern)
        return fnmatchcase(self.host, host) and port in (None, self.port)

    def is_named_by(self, pattern: str) -> bool:
        """Whether the pattern spells this host out, with no wildcard."""
        return self.matches(pattern) and host_and_port(pattern)[0] == self.host


def host_and_port(pattern: str) -> tuple[str, int | None]:
    """Raises `ValueError`, saying how to fix the pattern."""
    if not (found := _PATTERN.fullmatch(pattern.lower())):
        raise ValueError("should be a host with no path, such as web_fetch(*.python.org)")
    host = found["host"].strip("[]")
    if not host.isascii():
        host = host.encode("idna").decode()
    return _canonical(host), int(found["port"]) if found["port"] not in (None, "*") else None


def _canonical(host: str) -> str:
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return host.lower().rstrip(".")
