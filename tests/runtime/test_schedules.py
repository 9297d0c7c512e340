"""`cron` triggers."""

import asyncio
from datetime import datetime

import pytest

import covey
from covey.testing import SkippingClock

pytestmark = pytest.mark.both_stores


def at(moment):
    clock = SkippingClock()
    clock.skip(datetime.fromisoformat(moment).timestamp() - clock.now())
    return clock


def close(task):
    return task.input


async def slow(task, ctx):
    await ctx.wait_for("go")


def nightly(**keys):
    return {"nightly": {"cron": "30 2 * * *", "run": "close", "input": "${due}", **keys}}


async def fired(rt):
    return [info.run.removeprefix("nightly@")[5:16] for info in reversed(await rt.runs())]


@pytest.mark.parametrize(
    ("start", "times"),
    [
        ("2040-03-24T00:00Z", ["03-24T01:30", "03-25T01:00", "03-26T00:30"]),
        ("2040-10-27T00:00Z", ["10-27T00:30", "10-28T00:30", "10-29T01:30"]),
    ],
)
async def test_once_a_day_across_daylight_saving_restarts_and_processes(runtime, start, times):
    clock, triggers = at(start), nightly(timezone="Europe/Berlin")
    for _ in range(3):
        several = [runtime(close, clock=clock, triggers=triggers) for _ in range(2)]
        for minutes in (40, 30, 30, 30, 1310):
            await asyncio.gather(*(each.tick() for each in several))
            clock.skip(minutes * 60)
        for each in several:
            await each.aclose()
    assert await fired(runtime()) == times


@pytest.mark.parametrize(
    ("missed", "times"),
    [
        ("latest", ["01-03T02:30"]),
        ("skip", []),
        ("all", ["01-01T02:30", "01-02T02:30", "01-03T02:30"]),
    ],
)
async def test_missed_times(runtime, missed, times):
    clock = at("2040-01-01T00:00Z")
    rt = runtime(close, clock=clock, triggers=nightly(missed=missed))
    await rt.tick()
    clock.skip("3d")
    for _ in range(4):
        await rt.tick()
    (listed,) = await rt.triggers()
    assert await fired(rt) == times
    assert listed["next"].startswith("2040-01-04T02:30")
    assert bool(listed["last_skipped"]) == (missed != "all")


@pytest.mark.parametrize(
    ("overlap", "counts"), [("skip", (1, 1)), ("wait", (1, 2)), ("allow", (2, 2))]
)
async def test_overlapping_runs(runtime, overlap, counts):
    clock = at("2040-01-01T00:00Z")
    rt = runtime(slow, clock=clock, triggers=nightly(run="slow", overlap=overlap))
    first, *_ = await clock.advance(rt, "2d")
    during = len(await fired(rt))
    await rt.signal(first.run, "go")
    await rt.tick()
    assert (during, len(await fired(rt))) == counts


async def test_a_failed_or_purged_run_is_not_fired_again(runtime):
    def close(task):
        raise ValueError(task.input)

    clock = at("2040-01-01T02:30:05+01:00")
    rt = runtime(close, clock=clock, triggers=nightly(timezone="Europe/Berlin"))
    (failed,) = await rt.tick()
    assert "2040-01-01T02:30:00+01:00" in failed.error.message
    assert await rt.tick() == []
    await rt.purge(failed.run)
    assert await rt.tick() == []


async def test_a_due_time_outlasts_a_broken_project(runtime):
    clock = at("2040-01-01T02:30:05Z")
    assert await runtime(clock=clock, triggers=nightly()).tick() == []
    assert len(await runtime(close, clock=clock, triggers=nightly()).tick()) == 1


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"cron": "every day"}, "cron expression"),
        ({"cron": "0 0 31 2 *"}, "cron"),
        ({"timezone": "Berlin"}, "time zone"),
        ({"run": None}, "either run or signal"),
        ({"id": "x"}, "goes only with webhook"),
        ({"input": "${body.x}"}, "the only name here is due"),
    ],
)
def test_a_bad_trigger(keys, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        covey.Runtime(triggers=nightly(**keys))


async def test_a_changed_schedule_does_not_fire_for_the_past(runtime):
    clock = at("2040-01-01T02:30:05Z")
    await runtime(close, clock=clock, triggers=nightly()).tick()
    clock.skip("12h")
    assert await runtime(close, clock=clock, triggers=nightly(cron="0 9 * * *")).tick() == []
