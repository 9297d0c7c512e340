"""Patterns from a model or a checkout, matched under a time limit."""

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from covey.guard.globs import translate
from covey.types.errors import ToolError
from covey.types.values import clip

if TYPE_CHECKING:
    from regex import Match

Matcher: TypeAlias = Callable[[str], "Match[str] | re.Match[str] | None"]

MATCH_SECONDS = 2
MAX_REPEATS = 100_000

_LITERAL = re.compile(r"(?:[^\\.^$*+?{}\[\]()]|\\\W)*")


def expression(pattern: str, *, ignore_case: bool = False) -> Matcher:
    """Finds a regular expression anywhere in a text."""
    if _LITERAL.fullmatch(pattern):  # Plain text cannot backtrack, so skip the costly timeout.
        return re.compile(pattern, re.IGNORECASE if ignore_case else 0).search
    # The time limit does not cover compiling, which writes out every required repeat.
    nested = [int(n or 2) for n in re.findall(r"[)\s](?:\{0*(\d{1,9})|\+)", pattern)]
    plain = [int(n) for n in re.findall(r"(?<![)\s])\{0*(\d{1,9})", pattern)]
    if math.prod(max(n, 1) for n in [*nested, max(plain, default=1)]) > MAX_REPEATS:
        raise ToolError(f"the pattern repeats over {MAX_REPEATS:,} times. Use smaller counts.")
    return _with_timeout(pattern, pattern, ignore_case=ignore_case)


def wildcard(pattern: str) -> Matcher:
    """Matches a whole relative path against a glob."""
    return _with_timeout(rf"\A{translate(pattern)}\Z", pattern, ignore_case=False)


def _with_timeout(source: str, label: str, *, ignore_case: bool) -> Matcher:
    # Not `re`: nothing can interrupt it, and it holds the interpreter's lock while it runs.
    import regex

    try:
        search = regex.compile(source, regex.IGNORECASE if ignore_case else 0).search
    except (regex.error, RecursionError, OverflowError) as error:
        raise ToolError(
            f"the pattern is not a valid regular expression: {error}. "
            r"To find ( [ { . * + or ? itself, put \ before it.",
            kind="arguments",
        ) from None

    def match(text: str) -> "Match[str] | None":
        try:
            return search(text, timeout=MATCH_SECONDS)
        except (TimeoutError, MemoryError):
            raise ToolError(
                f"the pattern {clip(label, 200)} took over {MATCH_SECONDS} s for one match. "
                "Use a simpler pattern, without repeats inside repeats."
            ) from None

    return match
