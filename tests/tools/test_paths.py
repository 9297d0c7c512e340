import os

import pytest

from tests.tools.harness import workbench

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has these spellings itself")


@pytest.fixture
def bench(tmp_path):
    bench = workbench(tmp_path)
    bench.put({"src/a.txt": "A"})
    return bench


def names(bench):
    return sorted(each.relative_to(bench.folder).as_posix() for each in bench.folder.rglob("*"))


@pytest.mark.parametrize("path", ["./src/b.txt", "src//b.txt", "src/../src/b.txt", "{}/src/b.txt"])
async def test_a_path_is_understood(bench, path):
    await bench.ok("write", path=path.format(bench.folder), content="B")
    assert names(bench) == ["src", "src/a.txt", "src/b.txt"]


@pytest.mark.parametrize(
    "path",
    [
        *("src\\b.txt", ".\\src\\b.txt", "src\\\\b.txt", "src\b.txt"),
        *('"src/b.txt"', "'src/b.txt'", "`src/b.txt`", "“src/b.txt”", "<src/b.txt>"),
        *(" src/b.txt", "src/b.txt ", "src/b.txt\n", "src / b.txt", "\ufeffsrc/b.txt"),
        *("file://{}/src/b%2Etxt", "src/b.txt:12", "src/b.txt#L3-L9"),
    ],
)
async def test_another_spelling_is_refused_with_the_right_one(bench, path):
    said = await bench.error("write", path=path.format(bench.folder), content="B")
    assert said.endswith("is not a plain path. Write it as src/b.txt")
    assert names(bench) == ["src", "src/a.txt"]


@pytest.mark.parametrize(
    "path",
    [
        *("C:\\work\\b.txt", "c:/b.txt", "\\\\share\\b.txt", "..\\b.txt", "file://{}/b.txt"),
        *("~", "~/b.txt", "~\\b.txt", "~ann/b.txt", "$HOME/b.txt", "%TEMP%\\b.txt", "s3://a/b"),
    ],
)
async def test_a_path_that_is_elsewhere_makes_no_folder(bench, path):
    said = await bench.error("write", path=path.format(bench.folder.parent), content="B")
    assert "relative to its top" in said
    assert names(bench) == ["src", "src/a.txt"]


async def test_every_tool_gives_the_same_advice(bench):
    calls = {"read": {}, "edit": {"old": "A", "new": "B"}, "grep": {"pattern": "A"}, "list": {}}
    for tool, arguments in calls.items():
        assert "Write it as src/a.txt" in await bench.error(tool, path="src\\a.txt", **arguments)
    assert "separate folders with /" in await bench.ok("glob", pattern="src\\*.txt")


async def test_no_spelling_gets_past_a_rule(bench):
    bench.options = {"policy": {"deny": ["read(src/**)"]}}
    for path in ("./src/a.txt", "src\\a.txt", "src/a.txt ", f"file://{bench.folder}/src/a.txt"):
        await bench.error("read", path=path)


async def test_unusual_names_can_be_used(bench):
    bench.put({"a\\b.txt": "1", "old /c.txt": "2"})
    assert await bench.ok("read", path="a\\b.txt") == "1"
    for path in ("old /d.txt", "routes/$id/[slug].tsx", "~$notes.txt", "at 12:30.log", "it's.md"):
        await bench.ok("write", path=path, content="x")
        assert (bench.folder / path).read_text() == "x"
