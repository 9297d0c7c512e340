"""The secrets that covey knows, to be masked in what models, logs and screens see."""

import threading
from urllib.parse import quote, quote_plus

from covey.types.values import Json, common_prefix_length, digest, encode, map_text, plain

MARK = "[redacted]"
# Shorter values are placeholders such as "none" or "ollama"; hiding those would garble prose.
MIN_LENGTH = 8
# Generated passwords of letters alone have sixteen or more.
MAX_WORD_LENGTH = 15
# Longer than the fixed prefixes of providers' keys, such as "sk-ant-api03-".
MAX_STREAMED_PREFIX = 20


class Secrets:
    def __init__(self) -> None:
        self._texts: list[str] = []
        self._encoded: list[bytes] = []
        self._secret_by_spelling: dict[str, str] = {}
        self.are_known = False
        self.version = object()
        """Replaced when a secret is added."""
        self._adding = threading.Lock()

    def add(self, secret: str | None) -> None:
        """Hide `secret` from now on, as it is and as a URL or JSON would spell it.

        Any thread may call this.
        """
        if secret is None or len(secret := plain(secret.strip())) < MIN_LENGTH:
            return
        in_json = encode(secret).decode()[1:-1]
        forms = {secret, in_json, quote(secret, safe=""), quote_plus(secret)}
        spellings = forms | {encode(form).decode()[1:-1] for form in forms}
        with self._adding:
            # Longest first, or a secret that contains another would be left half visible.
            self._texts = sorted({*forms, *self._texts}, key=len, reverse=True)
            self._encoded = [encode(text)[1:-1] for text in self._texts]
            self._secret_by_spelling = self._secret_by_spelling | dict.fromkeys(spellings, secret)
            self.are_known, self.version = True, object()

    def found_in(self, text: str) -> set[str]:
        """The secrets in plain text or in JSON text."""
        by_spelling = self._secret_by_spelling
        return {*map(by_spelling.__getitem__, filter(text.__contains__, by_spelling))}

    def redact(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, MARK)
        return text

    def redact_piece(self, before: str, piece: str) -> tuple[str, str]:
        """Mask the next piece of a stream. Returns it, and the `before` for the piece after it.

        A secret that is split over pieces is masked as soon as its first half has come, or its
        first `MAX_STREAMED_PREFIX` characters. Reacting to fewer would let whoever chooses the text
        find out a secret one character at a time.
        """
        text, spans = before + piece, []
        for secret in self._texts:
            prefix = secret[: min(len(secret) // 2, MAX_STREAMED_PREFIX)]
            start = -1
            while (start := text.find(prefix, start + 1)) >= 0:
                end = start + common_prefix_length(secret, text[start:])
                is_marked = start + len(prefix) <= len(before)
                if end > len(before) and (is_marked or end in (start + len(secret), len(text))):
                    spans.append((start, end, is_marked))
        shown, done = "", len(before)
        for start, end, is_marked in sorted(spans):
            is_new = not is_marked and (start >= done or done == len(before))
            shown += text[done:start] + MARK * is_new
            done = max(done, end)
        return shown + text[done:], text[-len(self._texts[0]) :] if self._texts else ""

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
        """A digest from which no secret can be guessed, and which rotating one does not change."""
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


def is_maskable_alone(password: str) -> bool:
    """If not, the password of an address is masked only there, as `//user:password@host`."""
    return len(password) >= MIN_LENGTH and not is_plain_word(password)
