"""Chooses the reader by the file's name, and decodes text files."""

import re
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import PurePath

import webencodings

from covey.documents.chunk import (
    MAX_FILE_BYTES,
    SPLIT_THE_FILE,
    Chunk,
    Unreadable,
    check_length,
)
from covey.documents.markup import read_html, read_markdown, read_rst
from covey.documents.pdf import read_pdf
from covey.documents.splitting import split
from covey.documents.table import read_table
from covey.documents.word import read_word
from covey.tools.web.markup import words
from covey.types.text import DecodeError, decode_text

_PLAIN = words(
    "txt text adoc asciidoc org tex log srt vtt "
    "json jsonc json5 jsonl ndjson yaml yml toml ini cfg conf properties xml xsd "
    "bash bat c cc cjs clj cmake cpp cs css cxx dart erl ex exs fish go gql gradle graphql groovy "
    "h hcl hpp hs java jl js jsx kt kts less lua m mjs ml mm php pl proto ps1 py pyi r rb rs sass "
    "scala scss sh sql svelte swift tf ts tsx vb vue zig zsh"
)
_PLAIN_NAMES = words(
    "authors changelog changes contributing copying dockerfile faq gemfile install jenkinsfile "
    "justfile license licence makefile news notes notice rakefile readme todo"
)
_TEXT_READERS: dict[str, Callable[[str], Iterable[Chunk]]] = {
    **dict.fromkeys(_PLAIN, lambda text: split(text, line=1)),
    **dict.fromkeys(words("md markdown mdx qmd rmd"), read_markdown),
    **dict.fromkeys(words("html htm xhtml"), read_html),
    **dict.fromkeys(words("csv tsv"), read_table),
    "rst": read_rst,
}
_BINARY_READERS = {"pdf": read_pdf, "docx": read_word}
_EXTRA_MODULES = {"pdf": "pypdfium2", "docx": "docx"}
# People expect these documents to be read, so each gets an error that names a better format.
_SAVE_AS = {
    **dict.fromkeys(words("doc odt rtf"), ".docx"),
    **dict.fromkeys(words("ppt pptx odp"), ".pdf"),
    **dict.fromkeys(words("xls xlsx ods"), ".csv"),
}
_DECLARATION = re.compile(
    rb"""<(?:meta\s[^<>]{0,200}?charset|\?xml\s[^<>]{0,200}?encoding)\s*=\s*["']?([\w.:-]+)""",
    re.IGNORECASE,
)
_SEARCHED_BYTES = 16 * 1024


def is_supported(name: str) -> bool:
    """Whether the file is a document, which `passages` reads or gives a reason to refuse."""
    if PurePath(name).name.startswith(("~$", "._")):  # Office's lock files, and macOS's metadata.
        return False
    return any(_kind(name) in kinds for kinds in (_TEXT_READERS, _BINARY_READERS, _SAVE_AS))


def lacks_extra(name: str) -> bool:
    """Whether reading `name` needs the `documents` extra, which is not installed."""
    module = _EXTRA_MODULES.get(_kind(name))
    return module is not None and find_spec(module) is None


def passages(name: str, data: bytes, encoding: str | None = None) -> list[Chunk]:
    """The passages of a file, in order. Raises `Unreadable`.

    `encoding` is for a text file that has no byte order mark and declares no encoding itself.
    """
    kind = _kind(name)
    if len(data) > MAX_FILE_BYTES:
        raise Unreadable(f"the file is larger than {MAX_FILE_BYTES // 10**6} MB. {SPLIT_THE_FILE}")
    if not data:
        return []
    if kind in _BINARY_READERS:
        return _BINARY_READERS[kind](data)
    if kind not in _TEXT_READERS:
        wanted = _SAVE_AS.get(kind, "Markdown, text, HTML, .pdf or .docx")
        raise Unreadable(f"this format cannot be read. Save the file as {wanted}.")
    if kind in ("html", "htm", "xhtml", "xml", "xsd"):
        encoding = _declared_encoding(data) or encoding
    return list(_TEXT_READERS[kind](_decoded(data, encoding)))


def _kind(name: str) -> str:
    path = PurePath(name.lower())
    return "txt" if path.name in _PLAIN_NAMES else path.suffix[1:]


def _declared_encoding(data: bytes) -> str | None:
    found = _DECLARATION.search(data, 0, _SEARCHED_BYTES)
    known = found and webencodings.lookup(found[1].decode())
    if not known or known.name in ("replacement", "x-user-defined"):
        return None
    if known.name.startswith("utf"):  # The declaration was readable as ASCII, so not UTF-16.
        return "utf-8"
    return "gb18030" if known.name == "gbk" else str(known.codec_info.name)


def _decoded(data: bytes, encoding: str | None) -> str:
    try:
        text = decode_text(data, encoding)
    except DecodeError as error:
        raise Unreadable(
            f"line {error.line} is {error.problem}. "
            "If the file is text, save it as UTF-8, or name its encoding, such as cp1252."
        ) from None
    except ValueError as error:  # There is no such encoding.
        raise Unreadable(str(error)) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    check_length(len(text))
    return text
