"""SIGKILL at the journal's writes. COVEY_CRASH_POINTS=all tries every one, and -s counts them."""

import multiprocessing
import os
import random
import signal
from decimal import Decimal

import pytest

import covey
from tests.runtime.crash_team import (
    finish,
    lines,
    live_until,
    make_runtime,
    spend_and_die,
    spender,
    ten_cents_a_call,
)

SAMPLE = 30

# Each life is a real process, forked from one that has done the imports.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["covey.runtime.runtime", "covey.testing", "covey.tools.search"])


def live(folder, moment, number, life=live_until):
    folder.mkdir(exist_ok=True)
    process = processes.Process(target=life, args=(folder, moment, number))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


async def recorded_model_calls(runtime):
    events = await runtime.events("run") if await runtime.runs() else []
    return {
        event.step
        for event in events
        if isinstance(event, covey.events.StepCompleted) and "/turn-" in event.step
    }


@pytest.fixture
async def uninterrupted(tmp_path):
    folder = tmp_path / "whole"
    live(folder, "never", 0)
    async with make_runtime(folder) as runtime:
        outcome, events = await runtime.resume("run"), await runtime.events("run")
    assert outcome.status == "completed"
    assert len(lines(folder / "effects")) == 16
    points = [("before commit", int(n)) for n in lines(folder / "commits")]
    points += [("after entry", event.seq) for event in events]
    return outcome, sorted(lines(folder / "effects")), points


async def survive(folder, deaths, expected, effects):
    """Die at each of `deaths` in turn, finish, and compare. Returns how many deaths there were."""
    died = 0
    async with make_runtime(folder) as runtime:
        for death in [*deaths, None]:
            recorded, made = await recorded_model_calls(runtime), len(lines(folder / "model-calls"))
            if death:
                died += live(folder, *death)
            else:
                outcome = await finish(runtime, folder)
            assert not recorded & set(lines(folder / "model-calls")[made:]), deaths
        assert (await runtime.replay("run", deps=folder)).differences == [], deaths
    assert (outcome.status, outcome.result) == ("completed", expected.result), deaths
    assert sorted(lines(folder / "effects")) == effects, deaths
    return died


@pytest.mark.slow
@pytest.mark.timeout(1200)
async def test_a_kill_at_any_journal_write_changes_nothing(tmp_path, uninterrupted):
    expected, effects, points = uninterrupted
    if os.environ.get("COVEY_CRASH_POINTS") != "all":
        points = random.Random(1).sample(points, SAMPLE)

    died = 0
    for number, point in enumerate(points):
        died += await survive(tmp_path / str(number), [point], expected, effects)

    print(f"{died} kills at {len(points)} points")
    # Commits are grouped by timing, so a few of the last points may not come up in another life.
    assert died > len(points) * 0.8


@pytest.mark.slow
async def test_a_run_that_is_killed_again_and_again_still_gets_there(tmp_path, uninterrupted):
    expected, effects, _ = uninterrupted
    deaths = [("before commit", number) for number in random.Random(2).choices(range(3, 12), k=10)]

    assert await survive(tmp_path / "unlucky", deaths, expected, effects) >= 5


async def test_a_killed_run_shows_as_interrupted_and_is_recovered_at_once(tmp_path):
    live(tmp_path, "after entry", 2)

    async with make_runtime(tmp_path) as runtime:
        assert [info.status for info in await runtime.runs()] == ["interrupted"]
        assert [outcome.status for outcome in await runtime.recover(deps=tmp_path)] == ["waiting"]


async def test_after_a_kill_what_was_spent_or_reserved_stays_charged(runtime, tmp_path):
    """Eight calls of ten cents are done, and the process dies inside the ninth."""
    process = processes.Process(target=spend_and_die, args=(tmp_path,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL

    model = ten_cents_a_call()
    outcome = await runtime(spender, covey.ModelAgent("worker"), model=model).resume("run")

    assert (len(model.requests), outcome.usage.cost_usd) == (1, Decimal("0.9"))
    assert "$1.00 of $1.00 used, with what a crash left reserved" in outcome.error.message
