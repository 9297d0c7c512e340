"""Every pattern inside every other, through an interruption, a failure and an approval."""

import asyncio
from itertools import product

import pytest

from tests.workflows.desk import fail, hang, in_turn

FINDING = {"id": "f", "confidence": 0.9}
# Each runs a step `first`, where it has room for one, and then or meanwhile the step INNER.
PATTERNS = {
    "sequential": "agents: [FIRST, INNER], result: NAME",
    "parallel": "branches: {l: [FIRST], r: [INNER]}",
    "conditional": "initial: FIRST, routing_rules: [{condition: 'true', agents: [INNER]}]",
    "hierarchical": "supervisor: INNER, teams: {t: {lead: FIRST}}",
    "phases": "phases: [{name: p, agents: [FIRST]}, {name: q, agents: [INNER], parallel: true}]",
    "fan_out": "agents: [FIRST, INNER], concurrency: 1",
    "loop": "agents: [FIRST, INNER], until: round == 1",
    "confidence_filter": "findings: input, threshold: 1, rescorer: {pattern: sequential,"
    " name: score, input: '${input}', agents: [INNER, certain]}",
    "split": "variants: [INNER]",
}


def keys(pattern, first, inner, name):
    text = PATTERNS[pattern].replace("FIRST", first).replace("NAME", name).replace("INNER", inner)
    return f"pattern: {pattern}, {text}"


@pytest.mark.slow
@pytest.mark.parametrize(("outer", "inner"), list(product(PATTERNS, repeat=2)))
async def test_no_finished_step_or_effect_runs_twice(desk, outer, inner):
    effects, reached = [], asyncio.Event()

    async def stuck(task):
        reached.set()
        await hang(task)

    async def deep(task, ctx):
        await ctx.step("before", effects.append, "before")
        await ctx.call("shaky")
        await ctx.approve("Go on?")
        await ctx.step("after", effects.append, "after")
        return "deep"

    nested = f"{{name: nested, {keys(inner, 'two', 'deep', 'deep')}}}"
    answers = {"deep": deep, "shaky": in_turn(stuck, fail, "up"), "certain": 1}
    desk.flow(keys(outer, "one", nested, "nested"), "one two", **answers)

    running = asyncio.create_task(desk.runtime.run("flow", input=[FINDING]))
    await reached.wait()
    desk.runtime.interrupt()
    interrupted = await running
    failed = await desk.resume(interrupted)
    waiting = await desk.resume(failed)
    done = await desk.approve(waiting)

    statuses = [each.status for each in (interrupted, failed, waiting, done)]
    assert statuses == ["interrupted", "failed", "waiting", "completed"]
    assert effects == ["before", "after"]
    assert desk.calls.count("shaky") == 3
    assert max(desk.calls.count("one"), desk.calls.count("two")) <= 1


async def test_a_resume_uses_the_file_as_it_was_recorded(desk, tmp_path):
    def file(last):
        return f"agents: [{{pattern: loop, max_rounds: 1, agents: [manual_review, {last}]}}]"

    settings = {"journal": tmp_path / "journal.db"}
    desk.flow(file("a"), "a b", settings)
    waiting = await desk.run()
    desk.flow(file("b"), "a b", settings)

    assert (await desk.runtime.approve(waiting.approvals[0].id)).result == "A"
