import asyncio
import queue
import threading
from datetime import UTC, date, datetime

import pytest
from pydantic import Field

import covey
from covey.bus import Message, Result
from covey.reports.audit import trail
from tests.support import covey_command, covey_json, write_files

pytestmark = pytest.mark.both_stores


class Quote(Message):
    price: int
    valid: date | None = None
    content: str = ""


@covey.agent
async def dealer(task, ctx):
    ids = [ctx.publish(Quote(price=5, recipient="ann", valid=date(2030, 1, 2))) for _ in range(2)]
    ctx.publish(Result(result="ok", recipient="bob"))
    await ctx.approve("Go on?")
    ctx.publish(Quote(price=6))
    return ids


async def test_a_message_has_an_envelope_and_comes_back_as_its_class(runtime):
    made, began = runtime(dealer, yes=True), datetime.now(UTC)

    outcome = await made.run("dealer", correlation_id="order-7")

    first, second, last = await made.bus.messages(outcome.run, type=Quote)
    assert [first.id, second.id] == outcome.result != [first.id] * 2
    assert (first.sender, first.recipient, first.correlation_id) == ("dealer", "ann", "order-7")
    assert (first.type, first.valid, last.price) == ("Quote", date(2030, 1, 2), 6)
    assert began <= first.time <= last.time <= datetime.now(UTC)
    assert [type(each) for each in await made.bus.messages(outcome.run, recipient="bob")] == [
        Result,
        Message,
    ]


async def test_a_resume_a_fork_and_a_retry_publish_nothing_twice(runtime):
    attempts = []

    @covey.agent
    async def flaky(task, ctx):
        ctx.publish(Quote(price=7))
        attempts.append(1)
        assert len(attempts) > 1

    retry = {"max_attempts": 2, "initial_delay": 0}
    made = runtime(covey.Sequential("all", agents=[dealer, flaky], retry_policy=retry))
    waiting = await made.run("all", id="r")
    await made.approve(waiting.approvals[0].id)
    await made.fork("r", "flaky", id="fork")

    for run in ("r", "fork"):
        quotes = await made.bus.messages(run, type="Quote")
        assert [(each.price, each.correlation_id) for each in quotes] == [
            (price, run) for price in (5, 5, 6, 7)
        ]
    assert (await made.replay("r")).differences == []


async def test_any_thread_can_publish_and_subscribe(runtime):
    @covey.agent
    async def crowd(task, ctx):
        def shout(name):
            for price in range(50):
                ctx.publish(Quote(price=price, recipient=name))

        threads = [threading.Thread(target=shout, args=(name,)) for name in "abab"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()  # On the event loop, which publishing must therefore not wait for.
        return len(await ctx.messages(recipient="b"))

    made, inbox, stops = runtime(crowd), queue.SimpleQueue(), []
    listener = threading.Thread(
        target=lambda: stops.append(made.bus.subscribe(inbox.put, recipient="a", type=Quote))
    )
    listener.start()
    listener.join()

    outcome = await made.run("crowd")
    stops[0]()
    await made.run("crowd")

    heard = [inbox.get() for _ in range(inbox.qsize())]
    assert sorted(each.price for each in heard) == sorted([*range(50)] * 2)
    assert (len({each.id for each in heard}), outcome.result) == (100, 100)


async def test_an_agent_reads_the_same_log_again_on_a_resume(runtime):
    @covey.agent
    async def reader(task, ctx):
        seen = await ctx.messages(type=Quote)
        await ctx.call(dealer)
        return len(seen), [each.price for each in await ctx.messages(type=Quote)]

    made = runtime(reader)
    waiting = await made.run("reader")

    assert (await made.approve(waiting.approvals[0].id)).result == [0, [5, 5, 6]]


async def test_the_audit_trail_has_messages_without_secrets(runtime):
    @covey.agent
    def leak(task, ctx):
        ctx.publish(Result(result="hunter2-hunter2"))

    made = runtime(leak, secrets=["hunter2-hunter2"])

    entries = [line.to_json() for line in trail(await made.events((await made.run("leak")).run))]

    assert [e["content"]["result"] for e in entries if e["event"] == "message"] == ["[redacted]"]


async def test_mistakes_are_named(runtime):
    made = runtime(covey.agent(lambda task, ctx: ctx.publish({"price": 1}), name="a"))

    assert "Subclass covey.bus.Message" in (await made.run("a")).error.message
    for subscribe in (made.subscribe, made.bus.subscribe):
        with pytest.raises(covey.ConfigError, match="cannot be async"):
            subscribe(asyncio.Queue().put)
    with pytest.raises(covey.ConfigError, match="subclass of Message"):
        made.bus.subscribe(print, type=dict)
    with pytest.raises(covey.ConfigError, match='Order: every message has a "id"'):

        class Order(Message):
            id: str


@pytest.mark.slow
def test_show_prints_the_log(tmp_path):
    agent = """
        import covey

        class Quote(covey.bus.Message):
            price: int

        @covey.agent
        def dealer(task, ctx):
            ctx.publish(Quote(price=5, recipient="ann"))
    """
    covey_command(write_files(tmp_path, {"agents/a.py": agent}), "run", "dealer", "--id", "r")

    (message,) = covey_json(tmp_path, "show", "r", "--messages")

    assert (message["type"], message["price"], message["correlation_id"]) == ("Quote", 5, "r")
    row = covey_command(tmp_path, "show", "r", "dealer", "--messages").stdout.splitlines()[1]
    assert row.split()[1:] == ["Quote", "dealer", "->", "ann", '{"price":5}']


async def test_a_message_arrives_equal_or_is_refused(runtime):
    class Bid(Message):
        cents: int = Field(0, serialization_alias="amount")
        until: date = Field(strict=True)

    @covey.agent
    async def bidder(task, ctx):
        ctx.publish(Bid(cents=5, until=date(2030, 1, 2)))
        with pytest.raises(covey.ConfigError, match="result: date would arrive as str"):
            ctx.publish(Result(result=date(2030, 1, 2)))
        (bid,) = await ctx.messages(type=Bid)
        return [bid.cents, bid.until.year, bid.sender]

    assert (await runtime(bidder).run("bidder")).result == [5, 2030, "bidder"]
