import random

import pytest

from covey.types.text import DecodeError, Decoder, codec_name, decode_text

TEXT = "Иван\r\n日本 😀\n"


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_mark_declares_the_encoding_however_the_data_is_split(codec):
    data = f"\ufeff{TEXT}".encode(codec)
    for seed in range(20):
        cuts = [0, *sorted(random.Random(seed).choices(range(len(data)), k=9)), len(data)]
        decoder = Decoder("cp1252")
        pieces = [decoder.decode(data[cuts[n] : cuts[n + 1]]) for n in range(10)]
        assert "".join(pieces) + decoder.decode(b"", final=True) == TEXT


@pytest.mark.parametrize(
    ("data", "declared", "line", "problem"),
    [
        ("a\r\nb\r\n Иван".encode("cp1251"), None, 3, "not valid UTF-8 (byte 0xC8)"),
        (b"a\rb\xe9", None, 2, "not valid UTF-8 (byte 0xE9)"),
        (b"a\n\x81", "cp1252", 2, "not valid CP1252 (byte 0x81)"),
        ("a\nb".encode("utf-16")[:-1], None, 2, "not valid UTF-16-LE"),
        ("a\nb".encode("utf-16-le"), None, 1, "UTF-16 without a byte order mark"),
        ("a\nb".encode("utf-16-le"), "utf-16", 1, "utf-16-le or utf-16-be"),
    ],
)
def test_other_bytes_are_refused_at_their_line(data, declared, line, problem):
    with pytest.raises(DecodeError) as caught:
        decode_text(data, declared)
    assert caught.value.line == line
    assert problem in str(caught.value)


@pytest.mark.parametrize(
    "label", ["", "cp9999", "base64", "rot13", "unicode_escape", "idna", "undefined", "a\0", 1252]
)
def test_only_text_encodings_can_be_named(label):
    with pytest.raises(ValueError, match="is not a text encoding"):
        codec_name(label)
