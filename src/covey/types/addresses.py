"""Finds addresses and whole values in text."""

import re
from collections.abc import Iterator

# In running text, `main.py` is a file, although .py is a country's domain too.
_FILE_ENDINGS = (
    "c cfg cpp cs css csv doc docx env gif go gz h html ini ipynb java jpeg jpg js json jsonl jsx "
    "lock log md mp3 mp4 pdf php png ppt pptx py rb rs rst sh sql svg tar toml ts tsx txt xls xlsx "
    "xml yaml yml zip"
)
_HOST = r"(?:[\w-]{1,63}\.){1,20}(?P<ending>[^\W\d_]{2,24})\b"
_REST = r"[^\s<>\"'`]*"
_ADDRESS = re.compile(
    rf"(?<![\w.+-])(?:[a-z]{{2,20}}://{_REST}"
    rf"|(?P<mailbox>[\w.+-]{{1,64}}@)?{_HOST}(?P<path>(?::\d+)?[/?]{_REST})?"
    rf"|\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?::\d+)?[/?]{_REST})",
    re.IGNORECASE,
)
_SCHEME = re.compile(r"^https?://", re.IGNORECASE)
_WEB_ADDRESS = re.compile(r"https?://\S|www\.\S", re.IGNORECASE)
# What would make a value a part of a longer word, number, address or path.
_JOINED_BEFORE = re.compile(r"(?:[\w@]|\w[-+.:/=?&])\Z")
_JOINED_AFTER = re.compile(r"[\w@]|[-+.:/=?&%]+\w")


def addresses_in(text: str) -> Iterator[str]:
    """The links, host names and email addresses that a reader's program could follow."""
    for found in _ADDRESS.finditer(text):
        is_bare = found["ending"] and not (found["mailbox"] or found["path"])
        if not (is_bare and found["ending"].lower() in _FILE_ENDINGS.split()):
            yield found[0].rstrip(".,;:!?)]}*_")


def is_web_address(text: str) -> bool:
    return bool(_WEB_ADDRESS.match(text.strip()))


def bare_address(address: str) -> str:
    """Without the parts that people leave out, and the fragment, which no server is sent."""
    return _SCHEME.sub("", address.strip()).partition("#")[0].removesuffix("/")


def host_of(address: str) -> str:
    return re.split(r"[/?]", bare_address(address))[0].rpartition("@")[2].lower()


def has_whole(text: str, value: str) -> bool:
    """Whether `value` is in `text`, and is no part of a longer value there."""
    start = text.find(value)
    while start >= 0:
        before = text[max(start - 2, 0) : start]
        if not (_JOINED_BEFORE.search(before) or _JOINED_AFTER.match(text, start + len(value))):
            return True
        start = text.find(value, start + 1)
    return False


def letters_of(text: str) -> str:
    """For a loose comparison, which other spacing, punctuation or case does not defeat."""
    return re.sub(r"[\W_]+", "", text).casefold()
