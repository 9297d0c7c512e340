"""A PostgreSQL URL, in one form for libpq and another that is safe to show."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, unquote, urlsplit

SCHEMES = ("postgresql://", "postgres://")
DEFAULT_SCHEMA = "covey"
_BARE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})|%00")


@dataclass(frozen=True, slots=True)
class Address:
    url: str = field(repr=False)
    schema: str
    """The schema for the journal's tables. `?schema=` is covey's option, and not libpq's."""
    shown: str
    passwords: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """Raises `ValueError`, whose message never quotes the URL."""
        base, _, query = url.partition("?")
        try:
            parts = urlsplit(base)
        except ValueError:
            parts = None
        stray = parts and parts.netloc.partition("@")[2] + parts.path + parts.fragment
        if parts is None or "@" in f"{stray}{query.partition('=')[0]}" or _BARE_PERCENT.search(url):
            raise ValueError("is not a valid URL. In a password, escape % / ? # [ ] @, as in %40.")
        options = dict(parse_qsl(query))
        if not re.fullmatch(
            r"[a-z_][a-z0-9_]{0,62}", schema := options.get("schema", DEFAULT_SCHEMA)
        ):
            raise ValueError("has a schema that is not up to 63 of a-z, 0-9 and _")
        others = "&".join(o for o in query.split("&") if o and not o.startswith("schema="))
        shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        shown += f"?schema={schema}" * (schema != DEFAULT_SCHEMA)
        given = (unquote(parts.password or ""), options.get("password"), options.get("sslpassword"))
        return cls(base + f"?{others}" * bool(others), schema, shown, tuple(filter(None, given)))
