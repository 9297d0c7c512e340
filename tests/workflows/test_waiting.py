"""A workflow's `sleep`, `sleep_until` and `wait_for`."""

import pytest

import covey
from tests.support import covey_command, write_files


def quote(task):
    return {"delay": "1h"}


def ship(task):
    return task.context


def chase(task):
    return {"chased": task.input}


STEPS = ["quote", {"sleep": "2d"}, {"wait_for": "signed", "timeout": "3d"}, "ship"]


async def test_a_signals_data_is_its_steps_result_and_a_sleep_has_none(runtime, clock):
    steps = [*STEPS[:2], {"sleep": "${quote.delay}"}, *STEPS[2:]]
    rt = runtime(quote, ship, covey.Sequential("order", agents=steps), clock=clock)
    run = (await rt.run("order")).run
    (waiting,) = await clock.advance(rt, "3d")
    assert [each.step for each in waiting.waits] == ["order/signed"]
    done = await rt.signal(run, "signed", {"by": "u7"})
    assert done.result == {"quote": {"delay": "1h"}, "signed": {"by": "u7"}}
    assert (await rt.replay(run)).differences == []


async def test_a_fallback_handles_a_timeout(runtime, clock):
    order = covey.Sequential("order", agents=STEPS, fallback={"agent_timeout": "chase"})
    rt = runtime(quote, ship, chase, order, clock=clock)
    await rt.run("order", input=7)
    (done,) = await clock.advance(rt, "6d")
    assert done.result["signed"] == {"chased": 7}


async def test_parallel_waits_and_a_moment_from_the_input(runtime, clock):
    steps = [{"wait_for": "a", "schema": {"type": "integer"}}, {"sleep_until": "${input.due}"}]
    rt = runtime(
        covey.Parallel("both", branches=dict(zip("ab", ([each] for each in steps), strict=True))),
        clock=clock,
    )
    waiting = await rt.run("both", input={"due": "2040-01-01T01:00:00+01:00"})
    assert {each.to_json()["until"] for each in waiting.waits} == {
        None,
        "2040-01-01T00:00:00.000+00:00",
    }
    with pytest.raises(covey.ConfigError, match="schema"):
        await rt.signal(waiting.run, "a", "one")
    await rt.signal(waiting.run, "a", 1)
    (done,) = await clock.advance(rt, "1500w")
    assert done.result == {"a": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "problem"),
    [
        ("{sleep: 2 days}", "is not a duration"),
        ("{sleep: }", "exactly one of"),
        ("{sleep: 2d, wait_for: x}", "exactly one of"),
        ("{sleep: 2d, timeout: 1d}", "only wait_for takes"),
        ("{sleep_until: 2040-01-01T09:00:00}", "time zone"),
        ("{wait_for: a b}", "cannot be a signal's name"),
        ("{wait_for: x, timeot: 1d}", 'Did you mean "timeout"'),
        ("{wait_for: x, schema: {type: nope}}", "schema"),
    ],
)
def test_a_mistake_is_found_with_its_line(tmp_path, step, problem):
    write_files(
        tmp_path, {"workflows/w.yaml": f"orchestration:\n  w:\n    agents:\n    - {step}\n"}
    )
    printed = covey_command(tmp_path, "check").stdout
    assert "w.yaml:4" in printed
    assert problem in printed


@pytest.mark.parametrize("order", ["ab", "ba"])
async def test_the_earlier_signal_wins_a_race_and_the_other_is_kept(runtime, order):
    branches = {name: [{"wait_for": name}] for name in "ab"}
    race = covey.Parallel("race", branches=branches, merge_strategy="first_success")
    steps = [{"wait_for": "go"}, race, {"wait_for": order[1], "name": "loser"}, "ship"]
    rt = runtime(covey.Sequential("w", agents=steps), ship)
    run = (await rt.run("w")).run
    for name in order:
        await rt.signal(run, name, name)
    assert (await rt.signal(run, "go")).result == {"go": None, "race": order[0], "loser": order[1]}
