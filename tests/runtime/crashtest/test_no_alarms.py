"""Correct code passes the crash test, whichever of covey's features it uses."""

import asyncio
import sys
import time
import uuid
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

import covey
from covey.testing import ScriptedModel, assert_durable, call
from tests.runtime.crashtest.support import assert_passes
from tests.support import ROOT, write_files

pytestmark = pytest.mark.slow


async def first(task, ctx):
    return {"id": await ctx.step("id", lambda: str(uuid.uuid4())), "confidence": 0.9}


async def second(task, ctx):
    return await ctx.step("count", len, list(task.context))


def same(task):
    return "yes"


async def slow(task, ctx):
    await ctx.step("wait", asyncio.Event().wait, read_only=True)


async def broken(task, ctx):
    await ctx.step("divide", divmod, 1, 0, read_only=True)


async def doubtful(task, ctx):
    return {"confidence": 0.9 if "round" in ctx.key else 0.1}


@covey.tool(read_only=True)
def stock(item: str) -> str:
    """What is in stock."""
    return f"{item}: " + "plenty " * 100


@covey.tool
def refund(order: int) -> str:
    """Refund an order."""
    return str(uuid.uuid4())


def routes(name):
    rule = {"condition": "first.confidence > 0.5", "agents": [second]}
    return covey.Conditional(name, initial=first, routing_rules=[rule], default=[same])


WORKFLOWS = [
    covey.Sequential("sequential", agents=[first, second, same]),
    covey.Parallel("parallel", branches={"a": [first], "b": [same]}, aggregator=second),
    routes("conditional"),
    covey.Hierarchical(
        "hierarchical", supervisor=first, teams={"a": {"lead": second, "members": [same]}}
    ),
    covey.Phases(
        "phases",
        phases=[
            {"name": "a", "agents": [first, same], "parallel": True},
            {"name": "b", "agents": [second], "approval": "before"},
        ],
    ),
    covey.FanOut("fan-out", items="input", agent=first, concurrency=2),
    covey.FanOut("race", agents=[slow, first], fan_in="first_success"),
    covey.FanOut("vote", items="input", agent=same, fan_in="vote"),
    covey.FanOut("partly", agents=[broken, first], continue_on_error=True),
    covey.Loop("loop", agents=[first, second], until="round == 2"),
    covey.ConfidenceFilter("filter", agents=[first], threshold=0.7),
    covey.Split("split", variants=[{"agent": first, "weight": 1}, {"agent": same, "weight": 1}]),
    covey.Sequential("fallback", agents=[broken, second], fallback={"agent_error": first}),
    covey.Sequential(
        "timeout", agents=[{"agent": slow, "timeout": 0.02}, same], fallback="skip_agent"
    ),
    covey.Sequential("late", agents=[first, slow], timeout=0.05, fallback=same),
    covey.Sequential("validated", agents=[doubtful], handoff_validation=True),
    covey.Sequential("timer", agents=[first, {"sleep": "0.01s"}, second]),
]


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda each: each.name)
async def test_a_workflow(runtime, workflow):
    team = runtime(workflow, yes=True)
    await assert_passes(team, await team.run(workflow.name, input=[1, 2, 3]))


async def test_a_step_that_a_workflow_retried(runtime):
    failures = [OSError("down")]

    def flaky():
        if failures:
            raise failures.pop()

    async def fetch(task, ctx):
        await ctx.step("before", time.time)
        await ctx.step("fetch", flaky, read_only=True)

    team = runtime(covey.Sequential("flow", agents=[fetch], retry_policy={"initial_delay": 0}))
    await assert_passes(team, await team.run("flow"))


async def test_delegation_and_a_retried_model_call(runtime):
    delegations = [call("delegate", agent=name, prompt="Go.") for name in ("clerk", "first")]
    busy = covey.ModelError("busy", retryable=True)
    clerk = [busy, [call("stock", item="mug"), call("refund", order=7), call("nothing")], "Paid."]
    team = runtime(
        covey.ModelAgent("lead", agents=["clerk", "first"]),
        covey.ModelAgent("clerk", lambda ctx: f"It is {time.time()}.", tools=[stock, refund]),
        first,
        model=ScriptedModel({"lead": [delegations, "Done."], "clerk": clerk}),
    )
    await assert_passes(team, await team.run("lead", "Go."))


async def test_the_turns_of_a_conversation_with_a_handoff_and_a_question(runtime):
    async def billing(task, ctx):
        order = await ctx.ask("Which order?", schema=int)
        return [await ctx.call_tool(refund, {"order": order}), len(task.history)]

    model = ScriptedModel([call("handoff", agent="billing", reason="Money.")])
    team = runtime(covey.ModelAgent("triage", handoffs=["billing"]), billing, model=model)
    for text, status in [("Refund.", "waiting"), ("7", "completed")] * 2:
        await assert_passes(team, await team.run("triage", text, session="c1"), status)


@pytest.mark.parametrize("has_the_model", [True, False])
async def test_compaction(runtime, has_the_model):
    items = iter(range(25))

    def respond(request):
        if not request.tools or "summar" in request.messages[-1].text.lower():
            return "A summary."
        item = next(items, None)
        return "Done." if item is None else call("stock", item=str(item))

    clerk = covey.ModelAgent("clerk", tools=[stock])
    team = runtime(clerk, model=ScriptedModel(respond, context=4000, max_output=200))
    outcome = await team.run("clerk", "Count.")

    assert any("compact-" in each.step for each in await team.events(outcome.run))
    await assert_passes(team if has_the_model else runtime(clerk), outcome)


async def test_steering(runtime):
    async def steered(request):
        await team.steer("r1", "And mugs.")
        return "Kettles."

    model = ScriptedModel([steered, call("stock", item="mug"), "Both."])
    team = runtime(covey.ModelAgent("clerk", tools=[stock]), model=model)
    outcome = await team.run("clerk", "Kettles?", id="r1")

    assert outcome.result == "Both."
    await assert_passes(team, outcome)


async def test_hooks_of_each_kind(runtime, tmp_path):
    def log(call):
        with (tmp_path / "log").open("a") as file:
            file.write(call.name)

    middleware = [
        covey.before(lambda call: call.replace(arguments={"order": 8}), tool="refund"),
        covey.after(lambda call, result: result.upper(), tool="stock"),
        covey.before(
            lambda call: call.replace(task=covey.Task(call.task.prompt + "!")), action="agent"
        ),
        covey.after(lambda call, result: f"{result}.", action="agent"),
        covey.on_error(lambda call, error: "fallback", agent="broken", action="agent"),
        covey.before(log, watch=True),
    ]

    async def lead(task, ctx):
        answers = [await ctx.call(name, task.prompt) for name in ("clerk", "broken")]
        return await ctx.step("join", " ".join, [each.result for each in answers])

    model = ScriptedModel([[call("stock", item="mug"), call("refund", order=7)], "Paid"])
    clerk = covey.ModelAgent("clerk", tools=[stock, refund])
    team = runtime(lead, clerk, broken, model=model, middleware=middleware)
    outcome = await team.run("lead", "Go")
    logged = (tmp_path / "log").read_text()

    await assert_passes(team, outcome)
    assert (tmp_path / "log").read_text() == logged


async def test_an_agent_that_a_hook_answered_from_its_cache(runtime):
    cache = {}

    async def cached(call, proceed):
        if call.action != "agent" or call.name != "first":
            return await proceed(call)
        if "first" not in cache:
            cache["first"] = await proceed(call)
        return cache["first"]

    team = runtime(covey.Sequential("flow", agents=[first, second]), middleware=[cached])
    outcomes = [await team.run("flow"), await team.run("flow")]
    for outcome in outcomes:
        await assert_passes(team, outcome)
    cache.clear()
    await assert_durable(team, outcomes[1].run)


async def test_a_run_that_failed_and_was_then_resumed_redone_and_forked(runtime):
    failures = [OSError("down")]

    def archive():
        if failures:
            raise failures.pop()

    async def notify(task, ctx):
        id = await ctx.call_tool(refund, {"order": 7}, name="refund")
        await ctx.step("archive", archive)
        await ctx.approve(f"Close {id}?", name="close")
        return id

    team = runtime(notify)
    await assert_passes(team, await team.run("notify", id="r1"), "failed")
    await assert_passes(team, await team.resume("r1"), "waiting")
    await assert_passes(team, waiting := await team.resume("r1", redo=["archive"]), "waiting")
    await assert_passes(team, await team.approve(waiting.approvals[0].id))
    await assert_passes(team, fork := await team.fork("r1", "archive"), "waiting")
    await assert_passes(team, await team.reject(fork.approvals[0].id), "rejected")


async def test_a_compensation_and_an_unknown_outcome(runtime):
    def pay():
        raise ConnectionResetError

    async def order(task, ctx):
        await ctx.step("pay", pay)
        try:
            await ctx.step("ship", divmod, 1, 0)
        except covey.StepError:
            await ctx.step("refund", time.time)
            raise

    team = runtime(order)
    await assert_passes(team, waiting := await team.run("order", id="r1"), "waiting")
    await assert_passes(team, await team.reject(waiting.approvals[0].id, data="paid"), "failed")
    await assert_passes(team, await team.resume("r1"), "waiting")


async def test_cancelled_and_over_budget_runs(runtime):
    async def asker(task, ctx):
        await ctx.call("clerk", "Go.")
        await ctx.approve("Go on?")

    model = ScriptedModel(lambda request: "Done.")
    team = runtime(asker, covey.ModelAgent("clerk"), model=model)
    await assert_passes(team, await team.cancel((await team.run("asker")).run), "cancelled")
    await assert_passes(team, await team.run("asker", budget={"tokens": 1}), "failed")


async def test_races_timeouts_and_expired_waits(runtime, clock):
    async def racer(task, ctx):
        try:
            await asyncio.wait_for(ctx.call("slow"), 0.02)
        except TimeoutError:
            await ctx.step("gave-up", time.time, read_only=True)
        calls = [ctx.call("first", input=n) for n in range(4)]
        order = [(await each).result for each in asyncio.as_completed(calls)]
        await ctx.step("report", len, order)
        try:
            await ctx.wait_for("signed", timeout="1d")
        except covey.StepError as error:
            return error.kind

    team = runtime(racer, slow, first, clock=clock)
    await team.run("racer")
    (outcome,) = await clock.advance(team, "2d")
    await assert_passes(team, outcome)


async def test_a_queue_of_workers(runtime):
    async def crawl(task, ctx):
        slots, done = asyncio.Semaphore(2), []

        async def fetch(page):
            async with slots:
                await ctx.step(f"fetch-{page}", asyncio.sleep, 0.002 * (page % 3), read_only=True)
                await ctx.step(f"save-{page}", str, page)
                done.append(page)

        await asyncio.gather(*map(fetch, range(5)))
        await ctx.step("report", len, done)

    team = runtime(crawl)
    await assert_passes(team, await team.run("crawl"))


class Invoice(BaseModel):
    amount: Decimal
    due: date


async def test_typed_agents(runtime):
    reader = covey.ModelAgent("reader", output=Invoice)

    @covey.agent
    async def doubled(task, ctx) -> Invoice:
        invoice = (await ctx.call(reader, "Read.")).result
        await ctx.step("book", str, invoice)
        return Invoice(amount=invoice.amount * 2, due=invoice.due)

    model = ScriptedModel([{"amount": "wrong"}, {"amount": "1.10", "due": "2031-02-03"}])
    team = runtime(doubled, reader, model=model)
    await assert_passes(team, await team.run("doubled"))


async def test_generators_and_results_that_hold_the_time(runtime):
    async def streamer(task, ctx):
        yield await ctx.step("word", str, "a")
        yield "b"

    def stamped(task):
        return time.time()

    async def lead(task, ctx):
        results = [(await ctx.call(name)).result for name in ("streamer", "stamped")]
        await ctx.step("send", len, results)
        return date.today()

    team = runtime(lead, streamer, stamped)
    await assert_passes(team, await team.run("lead"))


async def test_pools_and_the_rows_of_a_batch(runtime):
    pool = covey.Pool("bulk", agent=covey.agent(first), capacity=2)
    team = runtime(covey.Strategy("swarm", routes=[pool]))
    await assert_passes(team, await team.run("swarm", input={"n": 1}))

    await team.batch("swarm", [{"n": 1}], id="rows")
    async for _, outcome in team.results("rows"):
        await assert_passes(team, outcome)
    with pytest.raises(covey.ConfigError, match="only started or undid other runs"):
        await assert_durable(team, "rows")


async def test_shared_state_knowledge_and_patches(runtime, tmp_path):
    write_files(tmp_path, {"handbook/a.md": "# Kettles\n\nA kettle has two years of warranty."})

    async def keeper(task, ctx):
        await ctx.blackboard.write("seen", await ctx.blackboard.get("seen"))
        await ctx.memory.put("likes", "Likes kettles.")
        found = await ctx.knowledge("handbook").search("warranty")
        if await ctx.patched("recall"):
            await ctx.step("send", len, [await ctx.memory.search("kettles"), found])
        await ctx.step("inbox", str, len(await ctx.messages()))

    team = runtime(keeper, folder=tmp_path, knowledge={"handbook": {"paths": ["handbook"]}})
    await assert_passes(team, await team.run("keeper", user="u1"))


async def test_a_tool_that_waits_and_calls_an_agent(runtime):
    @covey.tool(idempotent=True)
    async def escalate(ctx: covey.Context) -> str:
        """Escalate."""
        await ctx.call("first")
        await ctx.approve("Escalate?")
        return "Escalated."

    model = ScriptedModel([call("escalate"), "Done."])
    team = runtime(covey.ModelAgent("clerk", tools=[escalate]), first, model=model)
    await assert_passes(team, waiting := await team.run("clerk", "Go."), "waiting")
    await assert_passes(team, await team.approve(waiting.approvals[0].id))


async def test_an_agent_object_and_attached_files(runtime, tmp_path):
    class Reader:
        name, description = "reader", "Reads."

        async def run(self, task, ctx):
            return await ctx.step("size", len, [len(each.data) for each in task.files])

    folder = write_files(tmp_path, {"a.txt": "text"})
    team = runtime(Reader())
    await assert_passes(team, await team.run("reader", files=[folder / "a.txt"]))


async def test_an_mcp_tool_called_from_code(runtime):
    async def convert(task, ctx):
        return await ctx.call_tool("units.convert", {"length": 1, "unit": "km", "to": "m"})

    server = {"command": sys.executable, "args": [str(ROOT / "examples/scripts/mcp_server.py")]}
    outcome = await runtime(convert, mcp_servers={"units": server}).run("convert")

    absent = {"command": "a-program-that-is-not-installed"}
    await assert_passes(runtime(convert, mcp_servers={"units": absent}), outcome)


@pytest.mark.parametrize("knows_the_secret", [True, False])
async def test_an_export_with_secrets(runtime, tmp_path, knows_the_secret):
    secret = "a-secret-of-some-length"

    async def login(task, ctx):
        token = await ctx.step("token", lambda: secret, read_only=True)
        await ctx.step("use", len, f"Bearer {token}")
        await ctx.call_tool(stock, {"item": task.input})
        if knows_the_secret:
            await ctx.step("own", len, secret)
            await ctx.call_tool(stock, {"item": f"{secret}!"})
        return (await ctx.call("clerk", f"Log in with {token}.")).result + token

    agents = login, covey.ModelAgent("clerk")
    team = runtime(*agents, secrets=[secret], model=ScriptedModel(["Done."]))
    await assert_passes(team, await team.run("login", input=secret, id="r1"))
    await team.export("r1", file := tmp_path / "run.jsonl")
    assert secret not in file.read_text()

    elsewhere = runtime(*agents, journal=":memory:", secrets=[secret] * knows_the_secret)
    assert (await assert_durable(elsewhere, file)).notes == []
