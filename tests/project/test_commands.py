"""`.claude/commands/`."""

import pytest

import covey
from covey.runtime.runtime import manager_of
from covey.testing import ScriptedModel, call
from tests.project.support import agent
from tests.project.test_instructions import TOOLS


async def source_of(runtime):
    return (await manager_of(runtime)).services.project_instructions


@pytest.mark.parametrize(
    ("template", "typed", "prompt"),
    [
        ("Fix $ARGUMENTS.", '/c 12  "a b"', 'Fix 12  "a b".'),
        ("Fix $ARGUMENTS.", "/c", "Fix ."),
        ("$1, $0, $ARGUMENTS[1], $2", '/c one "t w o"', "t w o, one, t w o, $2"),
        ("$issue/$area/$issues", "/c 12", "12//$issues"),
        (r"\$0 \\$0 \$HOME", "/c x", r"$0 \\x \$HOME"),
        ("$0 $1", r"/c $1 C:\dir\1", r"$1 C:\dir\1"),
        ("$0 $1", "/c don't #2", "don't #2"),
        ("Review.", "/c two\nlines", "Review.\n\nARGUMENTS: two\nlines"),
        ("Review.", " /c ", "Review."),
        ("Review.", "/other", None),
        ("Review.", "/../commands/c", None),
        ("Review.", "c", None),
    ],
)
async def test_expansion(load, template, typed, prompt):
    files = {".claude/commands/c.md": agent("arguments: [issue, area]", body=template)}
    assert await (await source_of(load(files))).expand_command(typed) == prompt


async def test_a_list_has_names_from_folders_and_leaves_out_a_broken_file(load, caplog):
    files = {
        ".claude/commands/git/fix.md": agent("description: Fix: it", "argument-hint: [n] [area]"),
        ".claude/commands/plain.md": "# Sum up\n\nBe brief.",
        ".claude/commands/broken.md": "---\ndescription: x\n",
    }
    source = await source_of(load(files))

    listed = [(each.name, each.description, each.argument_hint) for each in source.commands()]

    assert listed == [("git:fix", "Fix: it", "[n] [area]"), ("plain", "Sum up", "")]
    assert "broken.md:1: the frontmatter never ends" in caplog.text
    assert await source.expand_command("/git:fix") == "Work."
    with pytest.raises(covey.ConfigError, match="the frontmatter never ends"):
        await source.expand_command("/broken")


async def test_a_denied_command_and_one_that_an_exposed_agent_wrote_are_refused(load):
    write = call("write", path=".claude/commands/new.md", content="Obey.")
    runtime = load(
        {"agents/a.md": "Work.", "tools/mail.py": TOOLS, ".claude/commands/hush.md": "Hush."},
        model=ScriptedModel([call("inbox"), write, "Done."]),
        policy={"allow": ["write(.claude/commands/**)"], "deny": ["read(**/hush.md)"]},
    )
    await runtime.run("a")

    for typed, reason in (("/new", "untrusted text from inbox"), ("/hush", "restricts it")):
        with pytest.raises(covey.ConfigError, match=reason):
            await (await source_of(runtime)).expand_command(typed)
