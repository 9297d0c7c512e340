import asyncio
import codecs
import gzip
import os
import random
import re
import stat

import pytest

import covey
from tests.tools.harness import workbench

TEXT = "café – 1\nnaïve 2\n"  # noqa: RUF001
SAVED = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
}
DECLARED = {"utf-16-unmarked": {"encoding": "utf-16-le"}, "windows-1252": {"encoding": "cp1252"}}


@pytest.fixture
def bench(tmp_path):
    return workbench(tmp_path)


@pytest.mark.parametrize("saved", SAVED)
async def test_read_then_write_changes_only_what_the_model_changed(bench, saved):
    bench.put({"a.txt": SAVED[saved](TEXT)})
    file = {"path": "a.txt", **DECLARED.get(saved, {})}
    assert await bench.ok("read", **file) == TEXT
    await bench.ok("write", **file, content=f"né\n{TEXT}")
    assert (bench.folder / "a.txt").read_bytes() == SAVED[saved](f"né\n{TEXT}")


@pytest.mark.parametrize("saved", SAVED)
async def test_edit_keeps_the_encoding_mark_and_line_ends(bench, saved):
    bench.put({"a.txt": SAVED[saved](TEXT)})
    await bench.ok(
        "edit", path="a.txt", old="1\nnaïve", new="1\nné\nnaïf", **DECLARED.get(saved, {})
    )
    expected = TEXT.replace("1\nnaïve", "1\nné\nnaïf")
    assert (bench.folder / "a.txt").read_bytes() == SAVED[saved](expected)


async def test_mixed_line_ends_stay_with_their_lines(bench):
    path = bench.folder / "a"
    path.write_bytes(b"a\r\nb\nc\r\nd\re\n")
    await bench.ok("write", path="a", content="a\nnew\nb\nC\nd\ne\n")
    assert path.read_bytes() == b"a\r\nnew\r\nb\nC\r\nd\re\n"
    await bench.ok("edit", path="a", old="new\nb\nC\nd", new="b\nC\nD")
    assert path.read_bytes() == b"a\r\nb\nC\r\nD\re\n"
    path.write_bytes(b"x\nx\r\n")
    await bench.ok("edit", path="a", old="x", new="y\nz", replace_all=True)
    assert path.read_bytes() == b"y\nz\ny\r\nz\r\n"


@pytest.mark.slow
async def test_writing_what_was_read_changes_no_byte(bench):
    for seed in range(15):
        chance = random.Random(seed)
        text = "".join(chance.choices(["a", "é", "\n", "\r\n", "\r", "\ufeff"], k=600))
        bench.put({"a": (data := text.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"])))})
        await bench.ok("write", path="a", content=await bench.ok("read", path="a"))
        assert (bench.folder / "a").read_bytes() == data, seed


async def test_no_tool_guesses_an_encoding(bench):
    bench.put({"a.csv": (data := "name\n Иван\n".encode("cp1251")), "b.csv": "name\n"})
    calls = {"read": {}, "edit": {"old": "name", "new": "x"}, "write": {"content": "x"}}
    for tool, arguments in (calls | {"grep": {"pattern": "z"}}).items():
        said = await bench.error(tool, path="a.csv", **arguments)
        assert "a.csv:2: not valid UTF-8 (byte 0xC8). If you know its encoding, pass it" in said
        said = await bench.error(tool, path="a.csv", encoding="base64", **arguments)
        assert "'base64' is not a text encoding" in said
    assert (bench.folder / "a.csv").read_bytes() == data
    assert await bench.ok("grep", pattern="name") == (
        "b.csv:1:name\n[left out paths in another encoding, such as a.csv (pass encoding): 1]"
    )
    assert await bench.ok("grep", pattern="Иван", encoding="cp1251") == "a.csv:2: Иван"


@pytest.mark.parametrize(
    ("before", "encoding", "after"),
    [
        ("é\r\n".encode("cp1252"), "utf-8", "é\r\n".encode()),
        ("é\r\n".encode("utf-16"), "utf-8", "é\r\n".encode()),
        ("é\n".encode("utf-8-sig"), "UTF8", "é\n".encode("utf-8-sig")),
        ("\ufeffé\n".encode("utf-16-be"), "utf-16", "\ufeffé\n".encode("utf-16-be")),
        (b"x\n", "utf-8-sig", "é\n".encode("utf-8-sig")),
        (None, "utf-16", "\ufeffé\n".encode("utf-16-le")),
        (None, "cp1252", b"\xe9\n"),
    ],
)
async def test_write_saves_in_the_encoding_that_is_asked_for(bench, before, encoding, after):
    bench.put({"a": before} if before else {})
    await bench.ok("write", path="a", content="é\n", encoding=encoding)
    assert (bench.folder / "a").read_bytes() == after


async def test_an_edit_that_would_change_other_bytes_is_refused(bench):
    bench.put({"a": b"old \xfa\x4a"})  # The second of two codes for one character.
    said = await bench.error("edit", path="a", old="old", new="new", encoding="cp932")
    assert "would change bytes outside the edit" in said


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs extended attributes")
async def test_a_change_keeps_extended_attributes(bench):
    bench.put({"a": "old"})
    try:
        os.setxattr(bench.folder / "a", "user.origin", b"scanner")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    await bench.ok("write", path="a", content="new")
    assert os.getxattr(bench.folder / "a", "user.origin") == b"scanner"


async def test_a_page_says_how_to_go_on(bench):
    bench.put({"a.txt": "1\n2\n3\n4\n5"})
    page = await bench.ok("read", path="a.txt", offset=2, limit=2)
    assert page == "2\n3\n[cut after line 3; read on with offset=4]"
    assert await bench.ok("read", path="a.txt", offset=4, limit=2) == "4\n5"
    assert "it has 5 lines" in await bench.error("read", path="a.txt", offset=6)
    assert "ends before column 9" in await bench.error("read", path="a.txt", column=9)


async def test_following_the_notes_reads_all_of_a_file_with_a_huge_line(bench):
    text = "short\n" + "é😀x" * 40_000 + "\n" + ("y" * 999 + "\n") * 150
    bench.put({"a.txt": text})
    seen, onward = "", {}
    while True:
        page = await bench.ok("read", path="a.txt", **onward)
        assert len(page.encode()) < 100_000
        note = re.search(r"(\n\[cut inside|\[cut after).*\]\Z", page)
        seen += page[: note.start()] if note else page
        if not note:
            break
        onward = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", note[0])}
    assert seen == text


async def test_an_empty_file_is_said_to_be_empty(bench):
    bench.put({"a.txt": ""})
    assert await bench.ok("read", path="a.txt") == "[the file is empty]"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x01\x02\x00\x00\x00\x09\x07", "binary"),
        (b"%PDF-1.7\n", "a PDF"),
        (gzip.compress(b"text"), "gzip"),
        ("、日本語".encode("shift_jis"), "not valid UTF-8"),
    ],
    ids=["binary", "pdf", "gzip", "shift-jis"],
)
async def test_what_is_not_text_is_refused_by_its_cause(bench, content, cause):
    bench.put({"a": content})
    assert cause in await bench.error("read", path="a")
    assert cause in await bench.error("edit", path="a", old="a", new="b")
    assert cause in await bench.error("write", path="a", content="b")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
async def test_a_pipe_is_refused_instead_of_waited_on(bench):
    os.mkfifo(bench.folder / "pipe")
    assert "not a regular file" in await bench.error("read", path="pipe")
    assert "not a regular file" in await bench.error("write", path="pipe", content="x")
    assert "no matches" in await bench.ok("grep", pattern="x")


async def test_mistaken_paths_get_a_remedy(bench):
    bench.put({"docs/a.txt": "a"})
    assert "list or glob" in await bench.error("read", path="b.txt")
    assert "is a folder" in await bench.error("read", path="docs")
    assert "is a folder" in await bench.error("write", path="docs", content="x")
    assert "names a folder" in await bench.error("write", path="new/", content="x")
    assert "is a file" in await bench.error("write", path="docs/a.txt/b", content="x")
    assert "not a usable path" in await bench.error("read", path="a\0b")


async def test_write_makes_folders_and_leaves_nothing_else(bench):
    assert await bench.ok("write", path="a/b/c.txt", content="é\n") == "Wrote 3 bytes to a/b/c.txt."
    assert [each.name for each in (bench.folder / "a/b").iterdir()] == ["c.txt"]
    assert (bench.folder / "a/b/c.txt").read_bytes() == "é\n".encode()


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes")
async def test_a_change_replaces_the_file_in_one_step_and_keeps_its_mode(bench):
    bench.put({"run.sh": "old"})
    path = bench.folder / "run.sh"
    path.chmod(0o750)
    with path.open() as reader:
        await bench.ok("write", path="run.sh", content="new")
        await bench.ok("edit", path="run.sh", old="new", new="newer")
        assert reader.read() == "old"
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("newer", 0o750)


async def test_a_full_disk_leaves_the_old_content(bench, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    bench.put({"a.txt": "old"})
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in await bench.error("write", path="a.txt", content="new")
    assert {each.name: each.read_text() for each in bench.folder.iterdir()} == {"a.txt": "old"}


async def test_a_read_only_file_is_not_replaced(bench):
    bench.put({"a.txt": "old"})
    (bench.folder / "a.txt").chmod(0o444)
    assert "read-only" in await bench.error("write", path="a.txt", content="new")


async def test_an_edit_that_is_unclear_changes_nothing(bench):
    before = b"x = 1\nif y:\n\tx = 1\n# e"
    bench.put({"a": before})
    assert "lines 1 and 3" in await bench.error("edit", path="a", old="x = 1", new="z")
    assert "indentation" in await bench.error("edit", path="a", old="if y:\n  x", new="z")
    assert "is empty" in await bench.error("edit", path="a", old="", new="z")
    assert "has no '😀'" in await bench.error(
        "edit", path="a", old="if y", new="😀", encoding="cp1252"
    )
    assert (bench.folder / "a").read_bytes() == before


async def test_replace_all_takes_the_new_text_literally(bench):
    bench.put({"a": "a.b a.b axb"})
    said = await bench.ok("edit", path="a", old="a.b", new=r"\1", replace_all=True)
    assert said == "Replaced 2 occurrences in a."
    assert (bench.folder / "a").read_text() == r"\1 \1 axb"


async def test_edits_of_one_file_at_once_are_all_kept(bench):
    bench.put({"a": "".join(f"<{n}>" for n in range(20))})

    @covey.agent
    async def editor(task, ctx):
        edits = [{"path": "a", "old": f"<{n}>", "new": "."} for n in range(20)]
        await asyncio.gather(*(ctx.call_tool("edit", each) for each in edits))

    options = {"journal": ":memory:", "workspace": bench.folder, "yes": True}
    async with covey.Runtime(agents=[editor], **options) as runtime:
        assert (await runtime.run("editor")).status == "completed"
    assert (bench.folder / "a").read_text() == "." * 20


async def test_a_wrong_encoding_is_not_mixed_into_a_utf8_file(bench):
    bench.put({"a": "café\nb\n"})
    garbled = await bench.ok("read", path="a", encoding="cp1252")

    edited = await bench.error("edit", path="a", old="b", new="naïve", encoding="cp1252")
    written = await bench.error("write", path="a", content=f"{garbled}naïve", encoding="cp1252")

    assert "a is UTF-8" in edited
    assert "a is UTF-8" in written
    assert (bench.folder / "a").read_bytes() == "café\nb\n".encode()
    await bench.ok("write", path="a", content="café", encoding="cp1252")
    assert (bench.folder / "a").read_bytes() == b"caf\xe9"


async def test_write_says_that_it_kept_line_ends_and_converts_them_if_asked(bench):
    bench.put({"a": "a\r\nb\r\n"})

    assert "Kept the file's CRLF line ends" in await bench.ok("write", path="a", content="a\nb\n")
    for line_ends, saved in [("lf", b"a\nb\n"), ("crlf", b"a\r\nb\r\n")]:
        said = await bench.ok("write", path="a", content="a\nb\r\n", line_ends=line_ends)
        assert said == f"Wrote {len(saved)} bytes to a."
        assert (bench.folder / "a").read_bytes() == saved
