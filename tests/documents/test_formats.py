import sys

import pytest

from covey.documents import MAX_FILE_BYTES, Unreadable, is_supported, passages


def test_documents_are_told_from_other_files_by_name():
    documents = ["a/B.MD", "a.pdf", "a.docx", "a.doc", "a.xlsx", "a.py", "a.yaml", "docs/README"]
    others = ["a.png", "a.svg", "a.tar.gz", "a.exe", "a.pem", ".env", "~$a.docx", "b/._a.md", "md"]

    assert [name for name in documents + others if is_supported(name)] == documents


@pytest.mark.parametrize("name", ["a.md", "a.txt", "a.rst", "a.html", "a.csv", "a.json"])
def test_line_ends_and_encodings_do_not_change_the_passages(name):
    text = "---\ntitle: Café\n---\n\nLeave\n=====\n\n" + "Été, 25 days.\n\n" * 300
    expected = passages(name, text.encode())

    assert len(expected) > 1
    assert passages(name, text.replace("\n", "\r\n").encode("utf-8-sig")) == expected
    assert passages(name, text.replace("\n", "\r").encode("utf-16")) == expected
    assert passages(name, text.encode("cp1252"), "cp1252") == expected


def test_a_pages_own_declaration_comes_before_the_given_encoding():
    page = '<meta charset="windows-1251"><p>Отпуск'.encode("cp1251")

    assert passages("a.html", page, "cp1252")[0].text == "Отпуск"


@pytest.mark.parametrize("name", ["a.md", "a.txt", "a.rst", "a.html", "a.csv", "a.pdf", "a.docx"])
def test_an_empty_file_has_no_passages(name):
    assert passages(name, b"") == []
    if name not in ("a.pdf", "a.docx"):
        assert passages(name, b"\xef\xbb\xbf \n\n") == []


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"ok\ncaf\xe9 au lait", r"line 2 is not valid UTF-8 \(byte 0xE9\).*encoding"),
        ("a.md", b"\x89PNG\r\n\x1a\n\0\0", "binary"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("a.doc", b"\xd0\xcf\x11\xe0", r"Save the file as \.docx"),
        ("a.png", b"\x89PNG", "cannot be read"),
    ],
)
def test_an_unreadable_file_gets_its_cause(name, data, message):
    with pytest.raises(Unreadable, match=message):
        passages(name, data)


def test_an_unknown_encoding_is_named():
    with pytest.raises(Unreadable, match="'latin-99' is not a text encoding"):
        passages("a.txt", b"text", "latin-99")


@pytest.mark.parametrize(
    ("byte", "count", "message"),
    [
        (b"a", MAX_FILE_BYTES + 1, "larger than 50 MB"),
        (b"a", 10_000_001, "over 10,000,000 characters"),
        (b"\n", 200_001, "over 200,000 lines"),
    ],
)
def test_a_file_past_a_limit_is_refused(byte, count, message):
    with pytest.raises(Unreadable, match=message):
        passages("a.md", byte * count)


@pytest.mark.parametrize(("name", "module"), [("a.pdf", "pypdfium2"), ("a.docx", "docx")])
def test_a_missing_extra_is_named(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(Unreadable, match=r"pip install 'covey\[documents\]'"):
        passages(name, b"data")
