"""What covey leaves to Python's garbage collector."""

import asyncio
import gc
import weakref

import pytest

import covey
from covey.execution.context import frame_of
from covey.system.collector import LARGE_IMPORT, THRESHOLD, fewer_collections, importing
from covey.testing import ScriptedModel, call


@pytest.fixture(autouse=True)
def usual_settings():
    before = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*before)
    gc.enable()


async def test_the_threshold_is_raised_only_while_many_runs_are_in_flight(runtime):
    async def look(task):
        return gc.get_threshold()[0]

    made = runtime(look)

    assert (await made.run("look")).result == 700
    outcomes = await asyncio.gather(*(made.run("look") for _ in range(60)))
    assert {each.result for each in outcomes} == {THRESHOLD}
    assert gc.get_threshold()[0] == 700


async def test_the_threshold_falls_although_one_run_goes_on(runtime):
    burst_ended = asyncio.Event()

    async def long(task):
        await burst_ended.wait()
        return gc.get_threshold()[0]

    async def short(task):
        pass

    made = runtime(long, short)
    running = asyncio.create_task(made.run("long"))
    await asyncio.gather(*(made.run("short") for _ in range(60)))
    burst_ended.set()

    assert (await running).result == 700


async def test_the_threshold_grows_with_the_runs_in_flight(runtime, monkeypatch):
    async def look(task):
        return gc.get_threshold()[0]

    monkeypatch.setattr("covey.runtime.manager.THRESHOLD_PER_RUN", THRESHOLD)
    made = runtime(look)

    for count, last_raised_at in ((110, 100), (60, 50)):
        outcomes = await asyncio.gather(*(made.run("look") for _ in range(count)))
        assert max(each.result for each in outcomes) == last_raised_at * THRESHOLD
        assert gc.get_threshold()[0] == 700


def test_a_collector_that_is_turned_off_stays_off():
    gc.set_threshold(0)
    with fewer_collections():
        assert gc.get_threshold()[0] == 0


def test_garbage_from_a_large_import_is_still_collected():
    class Cycle:
        def __init__(self):
            self.itself = self

    with importing():
        garbage = [weakref.ref(Cycle()) for _ in range(LARGE_IMPORT)]
    gc.collect()

    assert not any(each() for each in garbage)


def test_what_the_program_has_frozen_stays_frozen():
    own = []
    gc.freeze()
    try:
        with importing():
            made = [[] for _ in range(2 * LARGE_IMPORT)]
        collectable = {*map(id, gc.get_objects())}
    finally:
        gc.unfreeze()

    assert (id(own) in collectable, id(made) in collectable) == (False, True)


@pytest.mark.parametrize("own", [0, 5, 2 * THRESHOLD])
def test_the_programs_own_threshold_stays(own):
    with fewer_collections():
        gc.set_threshold(own)
    with fewer_collections():
        pass

    assert gc.get_threshold()[0] == own


async def test_an_execution_is_freed_without_a_collection(runtime):
    executions = []

    @covey.tool(approval=lambda ctx: executions.append(weakref.ref(frame_of(ctx).run)) or True)
    def pay() -> str:
        raise ValueError("declined")

    made = runtime(covey.ModelAgent("a", tools=[pay], model=ScriptedModel([call("pay"), "Sorry."])))
    gc.disable()

    outcome = await made.approve((await made.run("a")).approvals[0].id)
    await made.aclose()

    assert (outcome.result, [each() for each in executions]) == ("Sorry.", [None, None])
