import asyncio

import pytest

import covey
from tests.support import until, write_files
from tests.workflows.desk import detours, fail, gated, hang

ITEMS = "pattern: fan_out, items: input, agent: echo"


def echo(task):
    return fail(task) if task.input == "bad" else task.input


@pytest.mark.parametrize(
    ("ballots", "winner"),
    [
        (["x", "y", "y"], "y"),
        (["y", "x", "x", "y"], "y"),
        ([0, {"a": 1, "b": 2}, {"b": 2.0, "a": 1}], {"a": 1, "b": 2}),
        (["x", 1, True], "x"),
        ([1, None, None], None),
    ],
)
async def test_a_vote_is_a_plurality_of_equal_json_and_a_tie_goes_first(desk, ballots, winner):
    desk.flow(f"{ITEMS}, fan_in: vote", echo=echo)

    outcome = await desk.run(input=ballots)

    assert (outcome.status, outcome.result) == ("completed", winner)


async def test_a_tie_goes_to_the_earliest_listed_after_a_resume_too(desk):
    desk.flow("pattern: parallel, branches: {z: z, a: a}, fan_in: vote", "a", z=gated("Z"))

    assert (await desk.approve(await desk.run())).result == "Z"


async def test_consensus_needs_all_to_be_equal(desk):
    desk.flow(f"{ITEMS}, fan_in: consensus", echo=echo)

    agreed, split = await desk.run(input=[1, 1]), await desk.run(input=[1, 1, 2])

    assert agreed.result == 1
    assert split.error == covey.Failure(
        "consensus", "no consensus: item-1 gave 1, but item-3 gave 2"
    )
    assert split.result == {"item-1": 1, "item-2": 1, "item-3": 2}


async def test_a_vote_is_recorded_as_a_decision(desk):
    desk.flow(f"{ITEMS}, fan_in: vote", echo=echo)

    outcome = await desk.run(input=["x", "y", "y"])

    assert await desk.decisions(outcome) == [
        {"about": "fan-in", "rule": "vote", "outcome": "item-2", "values": {"votes": 2, "of": 3}}
    ]


async def test_a_reducer_gets_every_end_in_order(desk):
    source = "def ends(all): return [[e.tag, e.result, e.error and e.error.message] for e in all]"
    write_files(desk.folder, {"my_reducers.py": source})
    desk.flow(f"{ITEMS}, fan_in: 'my_reducers:ends', continue_on_error: true", echo=echo)

    outcome = await desk.run(input=["bad", 2])

    assert outcome.result == [["item-1", None, "down"], ["item-2", 2, None]]


async def test_in_python_a_reducer_is_any_function(runtime):
    async def total(ends):
        return sum(end.result for end in ends)

    flow = covey.FanOut("flow", items="input", agent=echo, fan_in=total)

    assert (await runtime(flow).run("flow", input=[1, 2])).result == 3


async def test_the_first_success_passes_over_failures_and_starts_no_more(desk):
    desk.flow(f"{ITEMS}, fan_in: first_success, concurrency: 1", echo=echo)

    outcome = await desk.run(input=["bad", 2, 3])

    assert (outcome.result, len(desk.calls)) == (2, 2)
    assert detours(outcome) == [("flow/item-1", "failed", "down", None)]


async def test_losers_stay_cancelled_and_their_approvals_are_withdrawn(desk):
    kinds = []

    async def quick(task):
        await until(lambda: "ApprovalAsked" in kinds and "slow" in desk.calls)
        return "won"

    desk.flow(
        "pattern: fan_out, agents: [asks, slow, quick], fan_in: first_success",
        asks=gated("late"),
        slow=hang,
        quick=quick,
    )
    desk.runtime.subscribe(lambda event: kinds.append(type(event).__name__))

    outcome = await desk.run()

    assert (outcome.result, outcome.approvals) == ("won", [])
    assert kinds.count("ApprovalWithdrawn") == 1


async def test_a_resume_does_not_run_the_race_again(desk):
    desk.flow(
        "pattern: parallel, branches: {l: slow, r: b}, fan_in: first_success, aggregator: end",
        "b",
        slow=hang,
        end=gated("END"),
    )

    waiting = await desk.run()
    calls = list(desk.calls)

    assert (await desk.approve(waiting)).result == "END"
    assert desk.calls == calls


async def test_a_loser_that_ignores_its_cancellation_still_loses(desk):
    async def stubborn(task, ctx):
        try:
            await hang(task)
        except asyncio.CancelledError:
            return "late"

    desk.flow("pattern: fan_out, agents: [s, b], fan_in: first_success", "b", s=stubborn)

    assert (await desk.run()).result == "B"
