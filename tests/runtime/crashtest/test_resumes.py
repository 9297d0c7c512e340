import asyncio
import time

import pytest

import covey
from covey.testing import assert_durable
from tests.runtime.crashtest.support import findings_in


async def stamp(task, ctx):
    await ctx.step("stamp", str, [task.input, time.time()])


async def test_the_failure_has_the_line_and_the_remedy_and_no_secret(runtime):
    secret = "a-secret-of-some-length"
    team = runtime(stamp, secrets=[secret])
    await team.run("stamp", input=secret, id="r1")

    with pytest.raises(AssertionError, match=r"test_resumes.py:\d+: a resume gives stamp/") as got:
        await assert_durable(team, "r1")

    assert "read_only=True" in str(got.value)
    assert "record a new run" in str(got.value)
    assert secret not in str(got.value)


@pytest.mark.parametrize(
    ("kind", "use"), [("failed", lambda found: found["seat"]), ("result", lambda found: found)]
)
async def test_what_a_step_left_in_a_closure_is_missed_on_a_resume(runtime, kind, use):
    async def book(task, ctx):
        found = {}
        await ctx.step("reserve", lambda: found.update(seat="14C"))
        return use(found)

    team = runtime(book)
    await team.run("book", id="r1")

    assert [each.kind for each in await findings_in(team, "r1")] == [kind]


async def test_a_mistake_in_a_sync_agent_inside_a_workflow_is_found(runtime, tmp_path):
    def save(task):
        with (tmp_path / "saved").open("a") as file:
            file.write("x")

    team = runtime(covey.Parallel("flow", branches={"a": [save], "b": [stamp]}))
    await team.run("flow", id="r1")

    assert {each.kind for each in await findings_in(team, "r1")} == {"write", "changed"}
    assert (tmp_path / "saved").read_text() == "x"


@pytest.mark.slow
async def test_a_long_run_is_sampled_and_its_last_step_is_tested(runtime):
    async def long(task, ctx):
        for number in range(30):
            await ctx.step("count", str, number)
        await stamp(task, ctx)

    team = runtime(long)
    await team.run("long", id="r1")

    assert [each.step for each in await findings_in(team, "r1")] == ["long/stamp"]


async def test_a_run_with_deps_needs_them(runtime):
    team = runtime(stamp)
    await team.run("stamp", id="r1", deps=1)

    with pytest.raises(covey.ConfigError, match="was started with deps"):
        await assert_durable(team, "r1")


async def test_a_busy_runtime_is_refused(runtime):
    over = asyncio.Event()

    async def busy(task):
        await over.wait()

    team = runtime(stamp, busy)
    await team.run("stamp", id="r1")
    handle = await team.start("busy")

    with pytest.raises(covey.ConfigError, match="must run nothing else"):
        await assert_durable(team, "r1")
    over.set()
    await handle
