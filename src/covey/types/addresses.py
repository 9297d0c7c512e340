"""Finds addresses in text."""

import html
import re
from collections.abc import Iterator

# A bare host counts if programs make a link of it. `main.py` is a file, though .py is a country's.
_GENERIC_DOMAINS = (
    "aero app asia biz blog click cloud club com coop dev edu example gov info link live museum "
    "name net online org page pro shop site store tech test top web xxx xyz"
)
_FILE_ENDINGS = "cs go gz js md py rb rs sh tf ts"
_HOST = r"(?:[\w-]{1,63}\.){1,20}(?P<ending>[^\W\d_]{2,24})\b"
_REST = r"[^\s<>\"'`]*"
# Compiled on first use, since that takes milliseconds.
_ADDRESS = (
    rf"(?i)(?:(?<![a-z])[a-z]{{2,20}}:|(?<![\w/]))//[^\s/]{_REST}"
    rf"|(?<![\w+-])(?<!\w\.)(?:(?P<mailbox>[\w.+-]{{1,64}}@)?{_HOST}(?P<path>(?::\d+)?[/?#]{_REST})?"
    rf"|\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?::\d+)?[/?]{_REST})"
)
_ENTITY = re.compile(r"&#\w{1,8};?|&\w{1,30};")
_SCHEME = re.compile(r"^https?://(?=[^/?#]*[.:])", re.IGNORECASE)
_WEB_ADDRESS = re.compile(r"https?://\S|www\.\S", re.IGNORECASE)


def addresses_in(text: str) -> Iterator[str]:
    """The links, host names and email addresses that a reader's program could follow."""
    for found in re.finditer(_ADDRESS, _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)):
        is_bare = found["ending"] and not (found["mailbox"] or found["path"])
        if not is_bare or _is_a_domain(found["ending"].lower()) or is_web_address(found[0]):
            yield found[0].rstrip(".,;:!?)]}*_")


def _is_a_domain(ending: str) -> bool:
    is_country = len(ending) == 2 and ending not in _FILE_ENDINGS.split()
    return is_country or ending in _GENERIC_DOMAINS.split()


def is_web_address(text: str) -> bool:
    return bool(_WEB_ADDRESS.match(text.strip()))


def bare_address(address: str) -> str:
    """Without the parts that people leave out."""
    return _SCHEME.sub("", address.strip()).removesuffix("/")


def page_of(address: str) -> str:
    """Also without the fragment, which no server is sent."""
    return bare_address(address.partition("#")[0])


def host_of(address: str) -> str:
    return re.split(r"[/?]", page_of(address))[0].rpartition("@")[2].lower()
