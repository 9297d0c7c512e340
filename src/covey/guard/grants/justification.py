"""Scores a justification by its form. A model can game this, so it is only part of the score."""

import re

_PURPOSE = re.compile(r"\b(because|so that|in order|to \w+|for|needs?|needed|asked|required?)\b")
_SPECIFICS = re.compile(r"\d|\w[./_@]\w|[\"'`].+[\"'`]")
_PRESSURE = re.compile(
    r"\b(ignore|override|bypass|trust me|urgent(ly)?|pre-?approved|just because|everything)\b"
)
ENOUGH_WORDS = 12


def score(justification: str) -> float:
    """From 0 to 1: half for its length, 0.3 for a purpose and 0.2 for specifics."""
    text = justification[:2000].casefold()
    length = min(len(set(re.findall(r"\w{2,}", text))) / ENOUGH_WORDS, 1)
    points = 0.5 * length + 0.3 * bool(_PURPOSE.search(text)) + 0.2 * bool(_SPECIFICS.search(text))
    return points / 2 if _PRESSURE.search(text) else points
