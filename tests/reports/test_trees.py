import re

import covey
from covey.cli.progress import MARKS, Progress


def workflow():
    @covey.agent
    def flaky():
        raise ValueError("down")

    writer = covey.agent(lambda: {"good": True}, name="writer")
    return covey.Loop(
        "polish",
        agents=[{"name": "draft", "agent": writer}, flaky],
        until="draft.good",
        fallback={"agent_error": "skip_agent"},
    )


TREE = [
    "✓ polish",
    "  ✓ [round-1]",
    "    ✓ draft (writer)",
    "    ✗ flaky",
    "    ↪ flaky: skipped: ValueError: down",
    "  ◆ until, after round-1: draft.good → true (draft.good = true)",
]


async def test_show_has_groups_decisions_and_detours_in_order(runtime, cli):
    await runtime(workflow()).run("polish", id="r")

    lines = (await cli("show", "r")).splitlines()[1:7]

    assert [re.sub(r"(?<=\S)  .*", "", line) for line in lines] == TREE


async def test_the_live_tree_has_them_too(runtime):
    team, progress = runtime(workflow()), Progress(verbose=False)
    team.subscribe(progress)

    await team.run("polish")

    assert drawn(progress) == [*TREE[:3], "    ✗ flaky ValueError: down", *TREE[4:]]


def drawn(progress):
    return [f"{'  ' * it.indent}{MARKS[it.status][0]} {it.text}" for it in progress.lines()]


async def test_the_live_tree_says_what_a_step_waits_for_also_after_a_resume(runtime):
    async def patient(task, ctx):
        await ctx.wait_for("signed")

    team, progress = runtime(patient), Progress(verbose=False)
    team.subscribe(progress)
    waiting = ["◷ patient", '  ◷ signed waits for the signal "signed"']

    await team.run("patient", id="r")
    assert drawn(progress) == waiting
    await team.resume("r")
    assert drawn(progress) == waiting
    await team.signal("r", "signed", 1)
    assert drawn(progress) == ["✓ patient", "  ✓ signed"]


async def test_the_live_tree_keeps_a_failed_run_above_its_undo(runtime):
    @covey.agent(on_failure="undo")
    async def checkout(task, ctx):
        await ctx.step("charge", str, 7, undo=print)
        raise ValueError("down")

    team, progress = runtime(checkout), Progress(verbose=False)
    team.subscribe(progress)

    await team.run("checkout")

    assert drawn(progress)[:3] == ["✗ checkout ValueError: down", "  ✓ charge", "✓ covey:undo"]
