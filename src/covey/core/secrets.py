"""Keeps the secrets that covey knows out of results, errors, logs and the journal."""

import threading
from urllib.parse import quote, quote_plus

from covey.core.values import Json, decode, encode, map_text, plain, sort_sets

MARK = "[redacted]"
# Shorter values are placeholders such as "none" or "ollama"; hiding those would garble prose.
SHORTEST = 8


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

    def clean_input(self, value: object) -> Json:
        """As `clean`, and the same in every process, since a step is known by its input."""
        return sort_sets(value, self.clean(value))

    def clean(self, value: object) -> Json:
        """A plain JSON copy of `value` without secrets. Raises `TypeError` if it has none."""
        if type(value) is str:
            return self.redact(plain(value))
        data = encode(value)
        try:
            copy = decode(data)
        except ValueError as error:
            raise TypeError(str(error)) from None
        return map_text(copy, self.redact) if self.appear_in(data) else copy
