import pytest

import covey
from covey.execution.run_state import RunState
from covey.runtime.asked_calls import asked_call, diff_of
from covey.runtime.runtime import config_of
from covey.testing import ScriptedModel, call
from tests.support import write_files

HIDDEN = "@@ the whole file; any text that it has now is not shown @@\n+new"
WRITE = call("write", path="a.txt", content="new")


@pytest.fixture
def ask(runtime, tmp_path):
    """Makes a call wait. Returns a function that gives its diff, in a runtime with any settings."""

    async def start(made, *, own=None, workspace=None, **settings):
        agent = covey.ModelAgent(
            "a", tools=["write", "edit"], model=ScriptedModel([made]), policy=own
        )
        outcome = await runtime(agent, folder=tmp_path, **settings).run("a", workspace=workspace)
        (approval,) = outcome.approvals

        async def diff(**now):
            config = config_of(other := runtime(folder=tmp_path, **settings | now))
            state = RunState(await other.events(outcome.run))
            return diff_of(config, asked_call(config, approval, state))

        return diff

    return start


@pytest.mark.parametrize(
    ("before", "made", "expected"),
    [
        (None, WRITE, "@@ -0,0 +1,1 @@\n+new\n\\ No newline at end of file"),
        (b"new", WRITE, None),
        (b"\0\1", WRITE, HIDDEN),
        (
            b"a\r\nb\r\n",
            call("write", path="a.txt", content="a\nc\x0c\r\x1b\n"),
            "@@ -1,2 +1,2 @@\n a\n-b\n+c\x0c\r\x1b",
        ),
        (
            b"1\n2\n3\n4\n5\nx = 6\n7\n",
            call("edit", path="a.txt", old="6", new="9"),
            "@@ -3,5 +3,5 @@\n 3\n 4\n 5\n-x = 6\n+x = 9\n 7",
        ),
        (
            b"a\na\n",
            call("edit", path="a.txt", old="a", new="b", replace_all=True),
            "@@ -1,2 +1,2 @@\n-a\n-a\n+b\n+b",
        ),
        (
            b"a\na\n",
            call("edit", path="a.txt", old="a", new="b"),
            "@@ the replaced text only; the file is not shown @@\n-a\n+b",
        ),
        (
            b"\xe9\n",
            call("write", path="a.txt", content="e\n", encoding="cp1252"),
            "@@ -1,1 +1,1 @@\n-é\n+e",
        ),
    ],
)
async def test_a_call_is_compared_with_its_file(ask, tmp_path, before, made, expected):
    if before is not None:
        (tmp_path / "a.txt").write_bytes(before)
    assert await (await ask(made))() == expected


async def test_the_file_is_that_of_the_runs_workspace_and_its_secrets_are_masked(ask, tmp_path):
    write_files(tmp_path, {"a.txt": "wrong\n", "work/a.txt": "key = s3cret-value\n"})
    diff = await ask(WRITE, workspace=tmp_path / "work", secrets=["s3cret-value"])
    assert "\n-key = [redacted]\n+new" in await diff()


@pytest.mark.parametrize("verdict", ["ask", "deny"])
@pytest.mark.parametrize("whose", ["own", "policy", "later"])
async def test_a_file_that_the_agent_may_not_read_is_not_shown(ask, tmp_path, whose, verdict):
    (tmp_path / "a.txt").write_text("salaries\n")
    rules = {verdict: ["read(a.txt)"]}
    diff = await ask(WRITE, **({} if whose == "later" else {whose: rules}))
    assert await diff(**({"policy": rules} if whose == "later" else {})) == HIDDEN


@pytest.mark.parametrize("target", [".env", "hr/pay.txt", "../outside.txt"])
async def test_a_link_that_appears_during_the_wait_is_not_followed(ask, tmp_path, target):
    work = write_files(tmp_path / "work", {".env": "A=1", "hr/pay.txt": "1"})
    (tmp_path / "outside.txt").write_text("1")
    diff = await ask(WRITE, workspace=work, own={"deny": ["read(hr/**)"]})
    (work / "a.txt").symlink_to(target)
    assert await diff() == HIDDEN


async def test_a_small_edit_of_a_long_file_has_a_short_diff(ask, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {n}.\n" for n in range(1, 20_000)))
    diff = await (await ask(call("edit", path="a.txt", old="line 9000.", new="x")))()
    assert (diff.split("\n")[0], diff.count("\n")) == ("@@ -8997,7 +8997,7 @@", 8)


@pytest.mark.slow
async def test_a_call_in_a_worktree_is_compared_with_the_file_there(runtime, tmp_path):
    @covey.agent
    async def lead(task, ctx):
        return (await ctx.call("a", "Write.", isolation="worktree")).result

    (tmp_path / "a.txt").write_text("in both\n")
    agent = covey.ModelAgent("a", tools=["write"], model=ScriptedModel([WRITE]))
    outcome = await (made := runtime(lead, agent, folder=tmp_path)).run("lead")
    (tmp_path / "a.txt").write_text("only in the original\n")
    state = RunState(await made.events(outcome.run))
    found = asked_call(config_of(made), outcome.approvals[0], state)
    assert "\n-in both\n+new" in diff_of(config_of(made), found)
