import os
import stat
import subprocess

import pytest

import covey

LINES = "".join(f"line {n}\n" for n in range(20))


class Tree:
    """A project's folder."""

    def __init__(self, root):
        self.root = root

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def read(self, path):
        return (self.root / path).read_text()

    def state(self):
        found = {}
        for path in self.root.rglob("*"):
            if not {".git", ".covey"} & {*path.relative_to(self.root).parts}:
                mode = path.lstat().st_mode
                content = stat.S_ISREG(mode) and path.read_bytes()
                found[path] = mode, path.readlink() if path.is_symlink() else content
        return found

    def git(self, *words, cwd=None):
        author = ("-c", "user.name=Ann", "-c", "user.email=ann@shop.example")
        return subprocess.run(
            ["git", *author, *words],
            cwd=cwd or self.root,
            check=True,
            capture_output=True,
            errors="replace",
            env={"PATH": os.environ["PATH"]},
        ).stdout

    def commit(self):
        for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "First"]):
            self.git(*words)


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path / "project")
    tree.write("a.txt", LINES)
    tree.write("src/b.py", "b = 1\n")
    return tree


@pytest.fixture
async def runtime(tree):
    async with covey.Runtime(folder=tree.root, yes=True) as runtime:
        yield runtime


def edit(ctx, old, new, path="a.txt", **options):
    return ctx.call_tool("edit", {"path": path, "old": old, "new": new}, **options)


async def shell(ctx, command, **options):
    result = await ctx.call_tool("shell", {"command": command}, **options)
    assert result["success"], result
    return result["stdout"] + result["stderr"]
