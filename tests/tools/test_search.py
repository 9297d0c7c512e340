import pytest

from tests.tools.harness import workbench


@pytest.fixture
def bench(tmp_path):
    bench = workbench(tmp_path)
    bench.put(
        {
            "a.py": "import os\nTODO one\n",
            "app/[id]/page.tsx": "",
            "notes.md": "todo two\r\n".encode("utf-16"),
            "src/b.py": "x\ny\nTODO three",
            "src/deep/c.py": b"TODO\0\0\0\x01\x02",
        }
    )
    return bench


async def test_list_shows_one_folder(bench):
    (bench.folder / "empty").mkdir()
    assert await bench.ok("list") == "a.py\napp/\nempty/\nnotes.md\nsrc/"
    assert await bench.ok("list", path="src") == "b.py\ndeep/"
    assert await bench.ok("list", path="empty") == "[the folder is empty]"
    assert "is a file" in await bench.error("list", path="a.py")


@pytest.mark.parametrize(
    ("pattern", "path", "found"),
    [
        ("*.py", ".", "a.py"),
        ("**/*.py", ".", "a.py src/b.py src/deep/c.py"),
        ("./src/*.py", ".", "src/b.py"),
        ("src/b.py", ".", "src/b.py"),
        ("*/?.py", "src", "src/deep/c.py"),
        ("*.{md,py}", ".", "a.py notes.md"),
        ("**/[!a-b].py", ".", "src/deep/c.py"),
        ("app/[id]/*", ".", "app/[id]/page.tsx"),
    ],
)
async def test_glob_finds_files_by_name(bench, pattern, path, found):
    assert (await bench.ok("glob", pattern=pattern, path=path)).split() == found.split()


async def test_finding_nothing_is_no_error_but_a_missing_folder_is(bench):
    assert "no files match" in await bench.ok("glob", pattern="lib/*.py")
    assert "no files match" in await bench.ok("glob", pattern="[z-a]")
    for tool in ("glob", "grep"):
        assert "does not exist" in await bench.error(tool, pattern="x", path="lib")


async def test_grep_gives_path_line_and_text(bench):
    assert await bench.ok("grep", pattern="^TODO") == "a.py:2:TODO one\nsrc/b.py:3:TODO three"
    found = await bench.ok("grep", pattern="TODO.*o$", ignore_case=True)
    assert found == "notes.md:1:todo two"
    assert await bench.ok("grep", pattern=".", glob="*.py", files_only=True) == "a.py\nsrc/b.py"
    assert await bench.ok("grep", pattern="y", path="src/b.py") == "src/b.py:2:y"
    assert "binary" in await bench.error("grep", pattern="TODO", path="src/deep/c.py")


async def test_grep_shows_the_part_of_a_long_line_that_matched(bench):
    bench.put({"min.js": "x" * 1_500_000 + "needle" + "x" * 5000 + "\nneedle\n"})
    first, second = (await bench.ok("grep", pattern="needle")).splitlines()
    assert "needle" in first
    assert first.endswith("from column 1499901]")
    assert len(first) < 400
    assert second == "min.js:2:needle"


async def test_long_results_are_cut_and_marked(bench):
    bench.put({"many/hits.txt": "hit\n" * 500} | {f"many/{n}": "" for n in range(1001)})
    assert "[cut after 200 results" in await bench.ok("grep", pattern="hit")
    assert "[cut after 1000 results" in await bench.ok("glob", pattern="many/*")
    assert "[cut after 1000 results" in await bench.ok("list", path="many")


@pytest.mark.slow
async def test_a_bad_or_ruinous_pattern_is_an_error_and_not_a_hang(bench):
    bench.put({"slow.txt": "a" * 200 + "!"})
    assert "not a valid regular expression" in await bench.error("grep", pattern="f(")
    assert "simpler" in await bench.error("grep", pattern="^(a|aa)+$")
    assert "smaller counts" in await bench.error("grep", pattern="((a{100}){100}){100}")


async def test_gitignore_is_followed_unless_the_call_says_otherwise(bench):
    bench.put(
        {
            ".gitignore": "# built\r\nbuild/\r\n*.log\r\n!keep.log\r\n/top.txt\r\n",
            "src/.gitignore": "local.txt\n",
        }
    )
    kept = ["keep.log", "local.txt", "src/top.txt"]
    ignored = ["build/x.log", "src/local.txt", "src/x.log", "top.txt"]
    bench.put(dict.fromkeys([*kept, *ignored, ".git/HEAD"], "mark"))

    async def found(**arguments):
        return (await bench.ok("grep", pattern="mark", files_only=True, **arguments)).split()

    assert await found() == kept
    assert await found(path="src") == ["src/top.txt"]
    assert await found(path="build") == ["build/x.log"]
    assert await found(include_ignored=True) == sorted(kept + ignored)
    assert await bench.ok("glob", pattern="build/*") == "build/x.log"
    assert "include_ignored=true" in await bench.ok("glob", pattern="**/x.log")


async def test_a_link_back_up_does_not_loop(bench):
    (bench.folder / "src/up").symlink_to(bench.folder)
    assert await bench.ok("glob", pattern="**/b.py") == "src/b.py"


async def test_grep_finds_a_match_across_two_pieces_of_a_long_line(bench):
    bench.put({"long.txt": "x" * (2**20 - 3) + "needle" + "x" * 10 + "\nneedle"})

    first, second = (await bench.ok("grep", pattern="needle", path="long.txt")).splitlines()

    assert first.endswith(f"needle{'x' * 10} [part of a long line, from column {2**20 - 102}]")
    assert second == "long.txt:2:needle"


async def test_grep_explains_a_backslash_in_its_glob(bench):
    bench.put({"src/a.py": "x"})

    assert "separate folders with /" in await bench.ok("grep", pattern="x", glob="src\\*")
