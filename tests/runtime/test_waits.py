"""Timers and signals."""

import asyncio
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from pydantic import BaseModel, field_validator

import covey
from covey import events
from covey.journal.store import Store
from covey.runtime import execution_cache
from covey.runtime.runtime import config_of
from covey.testing import ScriptedModel, call
from tests.support import collect, until
from tests.support.servers import sql, stored_in

pytestmark = pytest.mark.both_stores

DAY = 86_400


class Signature(BaseModel):
    by: str

    @field_validator("by")
    @classmethod
    def is_known(cls, by):
        if by == "nobody":
            raise ValueError("is not a customer")
        return by


async def sleeper(task, ctx):
    await ctx.sleep(timedelta(days=2))
    return "woke"


async def signing(task, ctx):
    return (await ctx.wait_for("signed", timeout="3d", schema=Signature)).by


async def test_a_sleep_suspends_the_run_until_any_process_wakes_it(runtime, clock):
    waiting = await runtime(sleeper, clock=clock, yes=True).run("sleeper")
    (wait,) = waiting.waits
    assert (waiting.status, wait.kind, waiting.approvals) == ("waiting", "timer", [])
    assert wait.until == pytest.approx(clock.now() + 2 * DAY, abs=60)

    other = runtime(sleeper, clock=clock, yes=True)
    assert await other.approvals() == []
    with pytest.raises(covey.ConfigError, match="unknown approval"):
        await other.approve(wait.id)
    clock.skip("1d")
    assert await other.tick() == []
    assert (await other.resume(waiting.run)).waits == [wait]
    clock.skip("1d")
    assert [each.result for each in await other.tick()] == ["woke"]
    assert (await other.replay(waiting.run)).differences == []


async def test_a_short_sleep_stays_in_its_process(runtime):
    async def nap(task, ctx):
        await ctx.sleep(0.2)

    rt = runtime(nap)
    ended = collect(rt, events.RunEnded)
    await rt.run("nap")
    assert [each.outcome.status for each in ended] == ["completed"]


async def test_a_deadline_that_is_computed_again_stays_as_it_was(runtime, clock):
    async def until(task, ctx):
        await ctx.sleep(until=datetime.now(UTC) + timedelta(days=1))

    first = await runtime(until, clock=clock).run("until")
    assert (await runtime(until, clock=clock).resume(first.run)).waits == first.waits


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({}, "either a duration or until"),
        ({"duration": "soon"}, "not a duration"),
        ({"duration": -1}, "negative"),
        ({"duration": "9999w"}, "31 years"),
        ({"until": datetime(2030, 1, 1)}, "time zone"),
    ],
)
async def test_a_bad_sleep(runtime, given, problem):
    async def bad(task, ctx):
        await ctx.sleep(**given)

    assert problem in (await runtime(bad).run("bad")).error.message


async def test_a_timer_outlasts_another_steps_failure(runtime, clock):
    failures = [ValueError("down")]

    def flaky():
        if failures:
            raise failures.pop()

    async def both(task, ctx):
        await asyncio.gather(ctx.sleep("2d"), ctx.step("flaky", flaky))

    rt = runtime(both, clock=clock)
    failed = await rt.run("both")
    clock.skip("3d")
    assert (failed.status, await rt.tick()) == ("failed", [])
    assert (await rt.resume(failed.run)).status == "completed"


async def test_a_signal_is_checked_and_goes_on_with_the_run(runtime):
    waiting = await runtime(signing, yes=True).run("signing")
    assert [(each.kind, each.name) for each in waiting.waits] == [("signal", "signed")]

    rt = runtime(signing)
    with pytest.raises(covey.ConfigError, match="does not match its schema"):
        await rt.signal(waiting.run, "signed", {"by": 7}, id="1")
    with pytest.raises(covey.ConfigError, match="is not a customer"):
        await rt.signal(waiting.run, "signed", {"by": "nobody"})
    (still,) = (await rt.resume(waiting.run)).waits
    assert still.until == waiting.waits[0].until

    done = await rt.signal(waiting.run, "signed", {"by": "u7"}, id="1")
    assert done.result == "u7"
    assert await rt.signal(waiting.run, "signed", {"by": "u8"}, id="1") == done
    with pytest.raises(covey.ConfigError, match="has ended"):
        await rt.signal(waiting.run, "signed", {"by": "u8"}, id="2")


async def test_early_signals_are_kept_and_arrive_in_order_each_once(runtime):
    async def three(task, ctx):
        await ctx.wait_for("go")
        return [await ctx.wait_for("item", schema=int) for _ in range(3)]

    rt = runtime(three)
    run = (await rt.run("three")).run
    for id, data in [("a", 1), ("a", 9), ("b", "not a number"), ("c", 2)]:
        assert (await runtime(three).signal(run, "item", data, id=id)).status == "waiting"
    assert [each.name for each in (await rt.signal(run, "go")).waits] == ["item"]
    assert (await rt.signal(run, "item", 3)).result == [1, 2, 3]


async def test_many_senders_at_once(runtime):
    async def collector(task, ctx):
        return sorted([await ctx.wait_for("item") for _ in range(12)])

    senders = [runtime(collector) for _ in range(3)]
    run = (await senders[0].run("collector")).run
    await asyncio.gather(
        *(each.signal(run, "item", n, id=str(n)) for n in range(12) for each in senders)
    )
    assert (await senders[0].resume(run)).result == [*range(12)]


async def test_a_timeout_raises_expired_and_a_late_signal_does_not_change_that(runtime, clock):
    rt = runtime(signing, clock=clock)
    run = (await rt.run("signing")).run
    clock.skip("4d")
    await rt.signal(run, "signed", {"by": "u7"}, resume=False)
    (failed,) = await rt.tick()
    assert (failed.status, failed.error.kind) == ("failed", "expired")
    assert (await rt.resume(run)).result == "u7"


@pytest.mark.parametrize(("signal_after", "winner"), [("1d", "signal"), ("3d", "timer")])
async def test_a_race_is_won_by_the_earlier_on_every_resume(runtime, clock, signal_after, winner):
    seen = []

    async def race(task, ctx):
        racers = [
            asyncio.create_task(ctx.sleep("2d"), name="timer"),
            asyncio.create_task(ctx.wait_for("paid"), name="signal"),
        ]
        done, pending = await asyncio.wait(racers, return_when="FIRST_COMPLETED")
        for each in pending:
            each.cancel()
        seen.append([each.get_name() for each in done])
        await ctx.wait_for("go")
        return await ctx.wait_for("paid", timeout=0) if pending == {racers[1]} else None

    run = (await runtime(race, clock=clock).run("race")).run
    clock.skip(signal_after)
    await runtime(race, clock=clock).signal(run, "paid", 5, resume=False)
    clock.skip("5d")
    await runtime(race, clock=clock).tick()
    await runtime(race, clock=clock).resume(run)
    done = await runtime(race, clock=clock).signal(run, "go")

    assert seen == [[winner]] * 3
    assert done.result == (5 if winner == "timer" else None)  # A signal that lost is not used up.


@pytest.mark.parametrize("way", ["timeout", "wait_for", "wait"])
async def test_a_resume_does_not_wait_for_the_timeout_that_cancelled_a_step(runtime, way):
    attempts, early = [], []

    async def slow():
        attempts.append(1)
        await asyncio.Event().wait()

    async def impatient(task, ctx):
        step, began = ctx.step("slow", slow, read_only=True), time.monotonic()
        try:
            if way == "timeout":
                async with asyncio.timeout(0.4):
                    await step
            elif way == "wait_for":
                await asyncio.wait_for(step, 0.4)
            else:
                _, (pending,) = await asyncio.wait([asyncio.create_task(step)], timeout=0.4)
                pending.cancel()
        except TimeoutError:
            pass
        early.append(asyncio.get_running_loop().time() < began + 0.4)
        await ctx.wait_for("go")

    run = (await runtime(impatient).run("impatient")).run
    # With the loop's time stopped, only a timer that is fired early can end the timeout.
    loop, rt = asyncio.get_running_loop(), runtime(impatient)
    frozen = loop.time()
    config_of(rt).store.clock.settle_seconds = 0
    loop.time = lambda: frozen
    try:
        done = await rt.signal(run, "go")
    finally:
        del loop.time
    assert (done.status, attempts, early) == ("completed", [1], [False, True])


async def test_a_models_tool_can_wait(runtime, clock):
    @covey.tool
    async def remind(ctx) -> str:
        await ctx.sleep("1d")
        return "A day has passed."

    def make():
        model = ScriptedModel(lambda r: r.messages[-1].text if r.messages[1:] else call("remind"))
        return runtime(covey.ModelAgent("a", model=model, tools=[remind]), clock=clock)

    assert (await make().run("a")).status == "waiting"
    (done,) = await clock.advance(make(), "1d")
    assert done.result == "A day has passed."


async def test_a_batchs_rows_wake_by_themselves(runtime, clock):
    rt = runtime(sleeper, clock=clock)
    batch = await rt.batch("sleeper", ["a", "b"], id="b")
    assert [each.kind for each in batch.waits] == ["timer", "timer"]
    assert [each.result for each in await clock.advance(rt, "2d")] == ["woke", "woke"]
    assert (await rt.batch("sleeper", ["a", "b"], id="b")).status == "completed"


async def test_a_watcher_wakes_timers_and_expired_approvals_of_other_processes(runtime, clock):
    async def gate(task, ctx):
        return (await ctx.approve("Go?", expires_in=60, check=False)).expired

    starter, watcher = (runtime(sleeper, gate, clock=clock) for _ in range(2))
    for name in ("sleeper", "gate"):
        await starter.run(name)
    ended = asyncio.Queue()
    watcher.subscribe(lambda e: isinstance(e, events.RunEnded) and ended.put_nowait(e.outcome))
    assert not await config_of(starter).store.watchers.is_any_alive()
    watcher.watch()
    clock.skip("2d")

    assert {(await ended.get()).result for _ in range(2)} == {"woke", True}
    assert await config_of(starter).store.watchers.is_any_alive()
    await watcher.aclose()
    assert not await config_of(starter).store.watchers.is_any_alive()


class Daily:
    def __init__(self):
        self.starts, self.days = 0, []

        async def daily(task, ctx):
            self.starts += 1
            for day in range(40):
                await ctx.sleep("1d")
                await ctx.step(f"day-{day}", self.days.append, day)

        self.agent = daily


@pytest.mark.slow
async def test_a_long_run_is_not_replayed_at_each_wake(runtime, clock, monkeypatch):
    async def journal_of(id):
        daily = Daily()
        rt = runtime(daily.agent, clock=clock)
        await rt.run("daily", id=id)
        (done,) = await clock.advance(rt, "41d")
        assert (done.status, daily.days) == ("completed", [*range(40)])
        assert (await rt.verify(id)).problem is None
        return daily.starts, Counter((type(e), e.step) for e in await rt.events(id))

    starts, recorded = await journal_of("kept")
    monkeypatch.setattr(execution_cache, "MAX_RUNS", 0)
    assert await journal_of("replayed") == (41, recorded)
    assert starts < 20


async def test_a_kept_run_that_went_on_elsewhere_is_read_again(runtime, clock):
    daily = Daily()
    here, there = (runtime(daily.agent, clock=clock) for _ in range(2))
    run = (await here.run("daily")).run
    for rt, days in [(here, "30d"), (there, "3d"), (here, "3d")]:
        await clock.advance(rt, days)
    assert daily.days == [*range(len(daily.days))]
    assert (await here.cancel(run)).status == "cancelled"
    assert await clock.advance(there, "30d") == []


@pytest.mark.sqlite_only
async def test_signals_are_encrypted_signed_and_purged(runtime, journal):
    async def late(task, ctx):
        await ctx.wait_for("go")
        return await ctx.wait_for("quokka")

    rt = runtime(late, journal_key="a passphrase of some length")
    run = (await rt.run("late")).run
    await rt.signal(run, "quokka", "marigold", id="wombat")
    assert not any(word in stored_in(journal) for word in (b"quokka", b"marigold", b"wombat"))

    sql(journal, "UPDATE signals SET signature = NULL")
    assert (await rt.signal(run, "go")).error.kind == "journal"
    await rt.purge(run)
    assert sql(journal, "SELECT * FROM signals") == []


@pytest.mark.sqlite_only
async def test_looking_for_due_runs_reads_no_sleeping_run(runtime):
    rt = runtime(sleeper, signing)
    store, counts = config_of(rt).store, []
    for _ in range(2):
        await asyncio.gather(*(rt.run(name) for name in ("sleeper", "signing") * 10))
        instructions = []
        count = partial(instructions.append, None)
        await store.read(lambda db, count=count: db.set_progress_handler(count, 1))
        await asyncio.gather(store.due(), store.pending_items(), store.outbox.overdue())
        await store.approvals()
        await store.read(lambda db: db.set_progress_handler(None, 1))
        counts.append(len(instructions))
    assert counts[1] < counts[0] + 20


async def test_a_new_timeout_leaves_a_loops_signals_in_order(runtime):
    def make(timeout):
        async def loop(task, ctx):
            return [await ctx.wait_for("x", timeout=timeout) for _ in range(4)]

        return runtime(loop)

    run = (await make("1d").run("loop")).run
    for data, timeout in zip("ABCD", ["1d", "1d", "2d", "2d"], strict=True):
        outcome = await make(timeout).signal(run, "x", data)
    assert outcome.result == [*"ABCD"]


async def test_a_late_approval_loses_to_a_timer(runtime, clock, monkeypatch):
    post, pending_items = Store.post, Store.pending_items
    reads = []

    async def counted(store):
        reads.append(items := await pending_items(store))
        return items

    async def after_a_poll(store, id, answer):
        if answer.expired:  # The poll finds the approval's answer, and not yet the timer's.
            reads.clear()
            await until(lambda: reads)
        return await post(store, id, answer)

    monkeypatch.setattr(Store, "pending_items", counted)
    monkeypatch.setattr(Store, "post", after_a_poll)

    async def race(task, ctx):
        racers = [asyncio.create_task(each) for each in (ctx.approve("Pay?"), ctx.sleep("1d"))]
        done, pending = await asyncio.wait(racers, return_when="FIRST_COMPLETED")
        for each in pending:
            each.cancel()
        return [racers.index(each) for each in done]

    rt = runtime(race, clock=clock)
    (asked,) = (await rt.run("race")).approvals
    clock.skip("2d")
    assert (await rt.approve(asked.id)).result == [1]


async def test_a_redone_wait_gets_the_next_signal_and_a_later_one_keeps_its_deadline(runtime):
    async def twice(task, ctx):
        return [await ctx.wait_for("s", name=name, timeout="1d") for name in ("one", "two")]

    rt = runtime(twice)
    run = (await rt.run("twice")).run
    (before,) = (await rt.signal(run, "s", "A")).waits
    await rt.resume(run, redo=["one"])
    assert [each.until for each in (await rt.signal(run, "s", "B")).waits] == [before.until]
    assert (await rt.signal(run, "s", "C")).result == ["B", "C"]


async def test_a_run_with_a_timeout_of_its_own_is_not_kept_in_memory(runtime, monkeypatch):
    monkeypatch.setattr("covey.runtime.runner.MIN_EVENTS", 0)
    ended = []

    async def guarded(task, ctx):
        try:
            async with asyncio.timeout(60 if task.prompt else None):
                await ctx.wait_for("go")
        finally:
            ended.append(task.prompt)

    rt = runtime(guarded)
    for prompt in ("", "timed"):
        await rt.run("guarded", prompt)
    assert ended == ["timed"]


async def test_a_run_that_only_looked_due_is_left_as_it_is(runtime, monkeypatch):
    """Its owner suspended it, or another process woke it, just after the look."""
    made = runtime(sleeper)
    waiting = await made.run("sleeper")
    before = await made.events(waiting.run)

    async def due(*_, **__):
        return [waiting.run]

    monkeypatch.setattr(Store, "due", due)
    await made.tick()
    assert await made.events(waiting.run) == before


async def test_a_signal_that_no_wait_takes_yet_still_lets_the_run_go_on(runtime):
    async def twice(task, ctx):
        return [await ctx.wait_for("s") for _ in range(2)]

    rt = runtime(twice)
    run = (await rt.run("twice")).run
    await rt.signal(run, "s", "A", resume=False)

    assert (await rt.signal(run, "s", "B")).result == ["A", "B"]
