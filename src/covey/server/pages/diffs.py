"""Compares two results word by word, since a model's answer is often one long line."""

import json
import re
from difflib import SequenceMatcher
from itertools import takewhile

from covey.types.values import Json

MAX_TOKENS = 4000
"""Of each result, from the first difference on. Matching more would hold up the server."""
CONTEXT = 120
MAX_CHANGE_LENGTH = 2000
_TOKEN = re.compile(r"\w+|\s+|.")


def word_diff(old: Json, new: Json) -> Json:
    """`parts` has each `(kind, text)`, where the kind is `same`, `removed` or `added`."""
    if not (isinstance(old, str) and isinstance(new, str)):
        old, new = (json.dumps(e, indent=2, sort_keys=True, ensure_ascii=False) for e in (old, new))
    if old == new:
        return {"parts": [], "is_cut": False}
    before, after = _TOKEN.findall(old), _TOKEN.findall(new)
    start = sum(1 for _ in takewhile(lambda e: e[0] == e[1], zip(before, after, strict=False)))
    parts = [("same", "".join(before[:start]))]
    is_cut = max(len(before), len(after)) > start + MAX_TOKENS
    before, after = (each[start : start + MAX_TOKENS] for each in (before, after))
    for tag, i, j, k, m in SequenceMatcher(str.isspace, before, after).get_opcodes():
        was, now = "".join(before[i:j]), "".join(after[k:m])
        parts += [("same", was)] if tag == "equal" else [("removed", was), ("added", now)]
    shown = [(kind, _shortened(kind, text)) for kind, text in parts if text]
    return {"parts": shown, "is_cut": is_cut}


def _shortened(kind: str, text: str) -> str:
    kept = CONTEXT if kind == "same" else MAX_CHANGE_LENGTH // 2
    return text if len(text) <= 3 * kept else f"{text[:kept]} […] {text[-kept:]}"
