"""Bytes to text: by a byte order mark, else by a declared encoding, else as UTF-8.

Nothing is detected and there is no fallback, because a wrong guess garbles text without an error.
"""

import codecs
import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Self, TextIO

SAVE_AS_UTF8 = "Save it as UTF-8."
SAVE_OR_DECLARE = (
    'Save it as UTF-8 ("CSV UTF-8" in Excel), or name its encoding, such as --encoding cp1252.'
)
SAVE_OR_DECLARE_ATTACHMENT = (
    "Save text as UTF-8, or name its encoding: --encoding cp1252, or in Python "
    'File.read(path, encoding="cp1252").'
)

# The mark of UTF-32-LE starts with the mark of UTF-16-LE, so it must be tried first.
_MARKS = {
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
_WRITTEN_WITH_A_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
# Python counts these as text encodings, but no file is saved in them.
_NOT_FOR_FILES = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "charmap", "utf-7")
_HOLDS_NUL = "binary, or UTF-16 without a byte order mark"
_CHUNK_BYTES = 64 * 1024


class DecodeError(ValueError):
    """Bytes that are not text in their encoding. The message describes the fault on `line`."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line, self.problem = line, problem

    def explain(self, name: str, remedy: str) -> str:
        return f"{name}:{self.line}: {self.problem}. {remedy}"

    def locate(self, name: str, remedy: str) -> None:
        """Put the file, the line and the remedy in the message, for code that only prints it."""
        self.args = (self.explain(name, remedy),)


def codec_name(label: str) -> str:
    """Python's name for an encoding that a user names. Raises `ValueError` if there is none."""
    with contextlib.suppress(LookupError, ValueError, TypeError):
        "a".encode(label)  # Refuses codecs such as base64.
        if (name := codecs.lookup(label).name) not in _NOT_FOR_FILES:
            return name
    raise ValueError(
        f"{label!r} is not a text encoding. Name one such as utf-8, cp1252, cp1251 or shift_jis."
    )


@dataclass(frozen=True, slots=True)
class Encoding:
    """A codec, and the byte order mark that comes before the text, if there is one."""

    name: str = "utf-8"
    mark: bytes = b""

    @classmethod
    def of(cls, head: bytes, declared: str | None = None) -> Self:
        """The encoding of data that starts with `head`, which needs four bytes at most."""
        for name, mark in _MARKS.items():
            if head.startswith(mark):
                return cls(name, mark)
        name = codec_name(declared or "utf-8").removesuffix("-sig")
        if head and name in _WRITTEN_WITH_A_MARK:
            raise DecodeError(
                1, f"either {name}-le or {name}-be, and no byte order mark says which"
            )
        return cls(_WRITTEN_WITH_A_MARK.get(name, name))

    @classmethod
    def named(cls, label: str) -> Self:
        """The encoding in which to write new text."""
        if codec := _WRITTEN_WITH_A_MARK.get(name := codec_name(label)):
            return cls(codec, _MARKS[codec])
        return cls(name)

    @property
    def is_wide(self) -> bool:
        return self.name.startswith(("utf-16", "utf-32"))

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.name)


class Decoder:
    """Decodes data that arrives in pieces, and raises `DecodeError`. Line ends stay as they are."""

    def __init__(self, declared: str | None = None) -> None:
        self._declared = declared
        self._head = b""
        self._encoding = Encoding()
        self._decoder: codecs.IncrementalDecoder | None = None
        self._line_feeds = self._returns = 0

    def decode(self, data: bytes, *, final: bool = False) -> str:
        if self._decoder is None:
            data = self._head = self._head + data
            if not final and any(mark.startswith(data) for mark in _MARKS.values()):
                return ""
            self._encoding = Encoding.of(data, self._declared)
            self._decoder = codecs.getincrementaldecoder(self._encoding.name)()
            data = data[len(self._encoding.mark) :]
        try:
            return self._counted(self._decoder.decode(data, final))
        except UnicodeDecodeError as error:
            self._counted(error.object[: error.start].decode(self._encoding.name, "replace"))
            byte, name = error.object[error.start], self._encoding.name.upper()
            is_binary = b"\0" in error.object and not self._encoding.is_wide
            problem = _HOLDS_NUL if is_binary else f"not valid {name} (byte 0x{byte:02X})"
            raise DecodeError(max(self._line_feeds, self._returns) + 1, problem) from None

    def _counted(self, text: str) -> str:
        self._line_feeds += text.count("\n")
        self._returns += text.count("\r")
        return text


def decode_text(data: bytes, declared: str | None = None) -> str:
    """All of `data`, without its mark and with its own line ends. Raises `DecodeError`."""
    return without_nul(Decoder(declared).decode(data, final=True))


def without_nul(text: str, line: int = 1) -> str:
    """`text`, which starts on `line`. Binary data and UTF-16 can pass for UTF-8 but for NULs."""
    if (at := text.find("\0")) >= 0:
        raise DecodeError(line + text.count("\n", 0, at), _HOLDS_NUL)
    return text


@contextlib.contextmanager
def open_decoded(file: BinaryIO, declared: str | None = None) -> Iterator[TextIO]:
    """A seekable file as text with LF line ends. Raises `DecodeError` at invalid bytes."""
    file.seek(0)
    encoding = Encoding.of(file.read(4), declared)
    file.seek(len(encoding.mark))
    text = io.TextIOWrapper(file, encoding.name)
    try:
        yield text
    except UnicodeDecodeError:
        # The wrapper reads ahead and counts no lines, so the fault is found again.
        file.seek(0)
        decoder = Decoder(declared)
        while chunk := file.read(_CHUNK_BYTES):
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
        raise
    finally:
        text.detach()


def decode_lossy(data: bytes) -> str:
    """Decode `data`, with U+FFFD for invalid bytes. Not for text that is passed on."""
    encoding = Encoding.of(data)
    return data[len(encoding.mark) :].decode(encoding.name, "replace")


def stored_encoding(data: bytes) -> str | None:
    """What the journal's format implies for an attachment that is stored without an encoding.

    Formats 1 and 2 stored no encoding. A task's JSON names its step, so this must never change, and
    it is not for reading new text. None stands for a byte order mark, UTF-8 or binary data.
    """
    if Encoding.of(data).mark:
        return None
    even, odd = data[0:400:2], data[1:400:2]
    for zeros, others, name in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if len(zeros) > 1 and zeros.count(0) > len(zeros) * 0.7 and 0 not in others:
            return name
    for name in () if b"\0" in data else ("utf-8", "cp1252"):
        with contextlib.suppress(UnicodeDecodeError):
            data.decode(name)
            return None if name == "utf-8" else name
    return None
