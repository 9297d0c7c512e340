"""Single runs, through the Python API."""

import asyncio

import pytest

import covey
from covey import events
from covey.testing import ScriptedModel, call
from tests.support import until
from tests.support.servers import free_port

pytestmark = pytest.mark.temporal

where = covey.agent(lambda task, ctx: ctx.deps, name="where")


@covey.agent
async def gate(task, ctx):
    answer = await ctx.approve("Go?", expires_in=task.input, check=False)
    return answer.approved


async def status_becomes(client, run, status):
    while not await client.runs(run, status=status):
        await asyncio.sleep(0.05)


async def test_a_worker_plays_the_run_and_the_caller_hears_its_events(cluster):
    client = await cluster(where, workers=1)

    heard = [event async for event in client.stream("where", id="r")]

    assert (heard[-1].outcome.status, heard[-1].outcome.result) == ("completed", 0)
    assert heard == await client.events("r")
    assert [type(each) for each in heard] == [
        *(events.RunStarted, events.StepStarted, events.StepCompleted, events.RunEnded)
    ]
    assert (await client.run("where", id="r")).result == 0
    assert (await client.verify("r")).problem is None


async def test_temporal_is_told_ids_and_nothing_else(cluster, temporal):
    from temporalio.client import Client

    client = await cluster(covey.agent(lambda task: 1 / 0, name="marker-agent"), workers=1)
    await client.run("marker-agent", "marker", id="r", user="marker", labels={"marker": "marker"})

    theirs = await Client.connect(temporal.url.removeprefix("temporal://"))
    handle = theirs.get_workflow_handle(f"{cluster.settings['engine']['queue']}/r")
    await handle.result()
    history = b"".join([event.SerializeToString() async for event in handle.fetch_history_events()])
    assert (b'["r"]' in history, b"marker" in history, b"Zero" in history) == (True, False, False)


async def test_a_run_goes_on_when_its_caller_has_gone_and_can_be_joined_again(cluster):
    go = asyncio.Event()

    @covey.agent
    async def slow(task):
        return await go.wait()

    async with cluster.client(slow) as first:
        handle = await first.start("slow", id="r")
    assert (await handle).status == "running"
    assert [info.status for info in await cluster.client().runs()] == ["running"]

    joined = asyncio.ensure_future((await cluster(slow)).resume("r"))
    go.set()
    assert (await joined).result is True


async def test_a_waiting_run_frees_its_worker_and_an_answer_wakes_it(cluster):
    client = await cluster(gate, where, workers=1, slots=1)
    waiting = await client.run("gate")

    assert (waiting.status, (await client.run("where")).status) == ("waiting", "completed")
    assert (await client.approve(waiting.approvals[0].id)).result is True


async def test_an_answer_that_was_only_recorded_wakes_it_and_so_does_an_expiry(cluster):
    client = await cluster(gate)
    answered, expiring = await client.run("gate"), await client.run("gate", input=1.5)
    # One that knows nothing of Temporal is like one that died before it could tell it.
    await cluster.client(engine="local").approve(answered.approvals[0].id, resume=False)

    for each, result in ((answered, True), (expiring, False)):
        await status_becomes(client, each.run, "completed")
        assert (await client.resume(each.run)).result is result


async def test_yes_and_a_callback_answer_for_the_caller_alone(cluster):
    plain = await cluster(gate)

    assert (await cluster.client(gate, yes=True).run("gate")).result is True
    assert (await cluster.client(gate, on_approval=lambda _: False).run("gate")).result is False
    assert (await plain.run("gate")).status == "waiting"


async def test_a_failed_run_is_tried_again_only_when_asked(cluster):
    tries = []

    @covey.agent
    def flaky(task):
        tries.append(1)
        return 1 / (len(tries) - 1)

    client = await cluster(flaky)
    failed = await client.run("flaky")

    assert (failed.status, len(tries)) == ("failed", 1)
    assert (await client.resume(failed.run)).result == 1


async def test_a_budget_stops_a_run_and_a_higher_one_lets_it_go_on(cluster):
    @covey.tool(read_only=True)
    def look(n: int) -> int:
        """Look."""
        return n

    def reply(request):
        turn = len(request.messages) // 2
        calls = () if turn == 3 else (call("look", n=turn),)
        return covey.Reply(
            covey.Message("assistant", "ok", calls=calls), usage=covey.Usage(400, 100)
        )

    client = await cluster(covey.ModelAgent("a", tools=[look], model=ScriptedModel(reply)))
    stopped = await client.run("a", "go", budget={"tokens": 1010})

    assert (stopped.error.kind, stopped.usage.tokens) == ("budget", 1000)
    assert "1,000 of 1,010 tokens used" in stopped.error.message
    assert (await client.resume(stopped.run, budget={"tokens": 9000})).usage.tokens == 2000


async def test_a_cancellation_reaches_the_worker(cluster):
    began = []

    @covey.agent
    async def endless(task):
        began.append(1)
        await asyncio.Event().wait()

    client = await cluster(endless)
    handle = await client.start("endless")
    await until(lambda: began)

    assert (await cluster.client().cancel(handle.id)).status == "cancelled"
    assert (await handle).status == "cancelled"


async def test_a_stopping_worker_lets_short_runs_end_and_passes_long_ones_on(cluster):
    began, go = [], asyncio.Event()

    @covey.agent
    async def job(task, ctx):
        await ctx.step("begin", began.append, task.prompt)
        if ctx.deps == 0:
            await (go if task.prompt == "short" else asyncio.Event()).wait()
        return ctx.deps

    client = await cluster(job, workers=1, engine=cluster.settings["engine"] | {"drain": 1})
    handles = [await client.start("job", each) for each in ("short", "long")]
    await until(lambda: len(began) == 2)
    ((worker, working),) = cluster.workers.items()
    worker.stop()
    await cluster(job, workers=1)
    go.set()
    await working

    assert ([(await each).result for each in handles], len(began)) == ([0, 1], 2)


async def test_the_turns_of_a_conversation_keep_their_order(cluster):
    @covey.agent
    async def talker(task):
        await asyncio.sleep(0.05)
        return "".join(each.text for each in task.history if each.role == "user") + task.prompt

    client = cluster.client(talker)
    handles = [await client.start("talker", each, session="s") for each in "abcde"]
    await cluster(talker, workers=2, slots=1)

    assert [(await each).result for each in handles] == ["a", "ab", "abc", "abcd", "abcde"]


async def test_a_workflow_that_is_woken_again_and_again_continues_as_new(
    cluster, temporal, monkeypatch
):
    from temporalio.client import Client

    monkeypatch.setattr("covey.cluster.workflow.ROUNDS_PER_HISTORY", 1)
    began, go = [], asyncio.Event()

    @covey.agent
    async def slow(task):
        began.append(1)
        return await go.wait()

    handle = await (await cluster(slow, workers=1)).start("slow", id="r")
    await until(lambda: began)
    theirs = await Client.connect(temporal.url.removeprefix("temporal://"))
    workflow = theirs.get_workflow_handle(f"{cluster.settings['engine']['queue']}/r")
    first = await workflow.describe()
    await workflow.signal("wake")
    go.set()
    await workflow.result()

    assert ((await handle).result, began) == (True, [1])
    assert (await workflow.describe()).run_id != first.run_id


async def test_what_only_the_worker_lacks_fails_the_run_with_its_reason(cluster):
    await cluster(gate, workers=1)

    failed = await cluster.client(where).run("where")

    assert (failed.status, failed.error.kind) == ("failed", "config")
    assert failed.error.message.startswith('unknown agent "where"')


async def test_the_callers_model_comes_before_the_workers(cluster):
    mine, theirs = (
        ScriptedModel(lambda _, name=name: name, name=f"lab/{name}") for name in ("mine", "theirs")
    )
    agents = covey.ModelAgent("a"), covey.ModelAgent("b", model=mine)
    await cluster(*agents, workers=1, model=theirs)
    await cluster.client(*agents).run("b", "Its worker now knows this model.")

    assert (await cluster.client(*agents, model=mine).run("a", "hi")).result == "mine"


async def test_only_the_workers_need_a_providers_key(cluster):
    client = await cluster(covey.ModelAgent("a", model="openai/gpt-6-luna"), workers=1)

    assert "OPENAI_API_KEY" in (await client.run("a", "hi")).error.message


async def test_another_namespace_is_a_cluster_of_its_own(cluster):
    await cluster(where, workers=1, journal=cluster.settings["journal"] + "_b")
    client = await cluster(
        where, workers=1, engine=cluster.settings["engine"] | {"namespace": "other"}
    )

    assert (await client.run("where")).result == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"url": "port"}, "cannot use Temporal at 127.0.0.1"),
        ({"namespace": "nope"}, "Namespace nope is not found"),
        ({"tls": True}, "cannot use Temporal at 127.0.0.1"),
        ({"tls": {"ca": "ca.pem"}}, "engine.tls.ca: ca.pem: No such file"),
        ({"api_key_env": "TEMPORAL_KEY"}, "set TEMPORAL_KEY"),
    ],
)
async def test_a_wrong_setting_starts_nothing(cluster, change, message):
    change = {"url": f"temporal://127.0.0.1:{free_port()}"} if "url" in change else change
    client = cluster.client(where, engine=cluster.settings["engine"] | change)

    with pytest.raises(covey.CoveyError, match=message):
        await client.run("where")
    assert await client.runs() == []


async def test_deps_are_refused_and_not_dropped(cluster):
    with pytest.raises(covey.ConfigError, match="deps cannot travel"):
        await cluster.client(where).run("where", deps=1)


async def test_a_detached_runtime_still_runs_every_row_of_a_batch(cluster):
    echo = covey.agent(lambda task: task.prompt, name="echo")
    await cluster(echo, workers=1)
    detached = cluster.client(echo, detach=True)

    batch = await detached.batch("echo", map(str, range(20)))

    assert (batch.status, batch.result["completed"]) == ("completed", 20)
