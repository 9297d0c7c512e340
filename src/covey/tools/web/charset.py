"""The text of a response, in the encoding that it declares."""

import re

import webencodings

from covey.types.text import Decoder

_DECLARATION = re.compile(
    rb"""<(?:meta\s[^<>]{0,200}?charset|\?xml\s[^<>]{0,200}?encoding)\s*=\s*["']?([\w.:-]+)""",
    re.IGNORECASE,
)
_SEARCHED_BYTES = 16 * 1024


def text_of(body: bytes, charset: str | None, *, is_markup: bool) -> str:
    """Decode by the byte order mark, else the header's `charset`, else the markup's declaration.

    The default is UTF-8. Raises `DecodeError`.
    """
    encoding = _encoding(charset)
    if not encoding and is_markup and (found := _DECLARATION.search(body, 0, _SEARCHED_BYTES)):
        encoding = _encoding(found[1].decode())
        if encoding and encoding.startswith("utf"):  # Readable as ASCII, so not UTF-16.
            encoding = "utf-8"
    return Decoder(encoding).decode(body, final=True)


def _encoding(label: str | None) -> str | None:
    """Accept only browsers' labels: Python's include punycode, which a site must not choose."""
    found = webencodings.lookup(label or "")
    if found is None or found.name in ("replacement", "x-user-defined"):
        return None
    return "gb18030" if found.name == "gbk" else str(found.codec_info.name)
