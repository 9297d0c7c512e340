"""Path patterns, as rules, searches and `.gitignore` files write them."""

import re

_WILD = re.compile(r"[*?\[{]")
_TOKEN = re.compile(
    r"(?P<folders>(?<![^/])(?:\*\*/)+)"
    r"|(?P<below>/\*\*\Z)"
    r"|(?P<anything>\*{2,})"
    r"|\[(?P<set>[!^]?[^]/!^][^]/]*)\]"
    r"|\{(?P<choices>[^{}]*,[^{}]*)\}"
    r"|\\?(?P<character>.)",
    re.DOTALL,
)
_FIXED = {"folders": "(?:.*/)?", "below": "(?:/.*)?", "anything": ".*", "*": "[^/]*", "?": "[^/]"}


def translate(pattern: str) -> str:
    """A regular expression for `fullmatch`. `*` stays within a segment, and `**` crosses them."""
    return f"(?s:{_TOKEN.sub(_piece, pattern)})"


def escape(path: str) -> str:
    """A pattern for exactly this path."""
    return re.sub(r"[*?\[{\\]", r"\\\g<0>", path)


def literal_prefix(pattern: str) -> list[str]:
    """The segments that come before the first one with a wildcard."""
    segments = pattern.split("/")
    wild = (number for number, segment in enumerate(segments) if _WILD.search(segment))
    return segments[: next(wild, None)]


def _piece(token: re.Match[str]) -> str:
    if fixed := _FIXED.get(token.lastgroup or "") or _FIXED.get(token[0]):
        return fixed
    if members := token["set"]:
        negation = "^/" if members[0] in "!^" else ""
        ranges = "-".join(map(re.escape, members[bool(negation) :].split("-")))
        # Web frameworks really call folders `[id]`, so the brackets also stand for themselves.
        literal = re.escape(token[0])
        backwards = any(low > high for low, high in re.findall(r"(?=(.)-(.))", members))
        return literal if backwards or "--" in members else f"(?:[{negation}{ranges}]|{literal})"
    if choices := token["choices"]:
        return f"(?:{'|'.join(map(translate, choices.split(',')))})"
    return re.escape(token["character"])
