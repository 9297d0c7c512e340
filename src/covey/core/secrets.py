"""The secrets that covey knows, to be masked in what models, logs and screens see."""

import threading
from urllib.parse import quote, quote_plus

from covey.core.values import Json, digest, encode, map_text, plain

MARK = "[redacted]"
# Shorter values are placeholders such as "none" or "ollama"; hiding those would garble prose.
SHORTEST = 8
# Generated passwords of letters alone have sixteen or more.
MAX_WORD_LENGTH = 15


class Secrets:
    def __init__(self) -> None:
        self._texts: list[str] = []
        self._encoded: list[bytes] = []
        self._secret_by_spelling: dict[str, str] = {}
        self._adding = threading.Lock()

    def add(self, secret: str | None) -> None:
        """Hide `secret` from now on, as it is and as a URL or JSON would spell it.

        Any thread may call this.
        """
        if secret is None or len(secret := plain(secret.strip())) < SHORTEST:
            return
        in_json = encode(secret).decode()[1:-1]
        forms = {secret, in_json, quote(secret, safe=""), quote_plus(secret)}
        spellings = forms | {encode(form).decode()[1:-1] for form in forms}
        with self._adding:
            # Longest first, or a secret that contains another would be left half visible.
            self._texts = sorted({*forms, *self._texts}, key=len, reverse=True)
            self._encoded = [encode(text)[1:-1] for text in self._texts]
            self._secret_by_spelling = self._secret_by_spelling | dict.fromkeys(spellings, secret)

    @property
    def are_known(self) -> bool:
        return bool(self._texts)

    def found_in(self, text: str) -> set[str]:
        """The secrets in plain text or in JSON text."""
        return {secret for form, secret in self._secret_by_spelling.items() if form in text}

    def redact(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, MARK)
        return text

    def appear_in(self, data: bytes) -> bool:
        """Whether this encoded JSON holds a secret."""
        return any(map(data.__contains__, self._encoded))

    def mask(self, value: Json) -> Json:
        """A JSON value without its secrets: a copy if it holds any, or else `value` itself."""
        if type(value) is str:
            return self.redact(plain(value))
        holds_any = self._encoded and self.appear_in(encode(value))
        return map_text(value, self.redact) if holds_any else value

    def digest(self, value: Json, size: int = 8) -> str:
        """A digest from which no secret can be guessed, and which a new key does not change."""
        return digest(self.mask(value), size)


def holds_mask(value: Json) -> bool:
    return MARK.encode() in encode(value)


def is_plain_word(value: str) -> bool:
    """Whether a value is a word such as "postgres", which ordinary text and data hold too.

    A variable's name alone does not make such a value a secret.
    """
    word = value.strip()
    usual_case = word.islower() or word.isupper() or word.istitle()
    return word.isalpha() and usual_case and len(word) <= MAX_WORD_LENGTH
