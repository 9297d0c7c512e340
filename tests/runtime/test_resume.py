import asyncio
import contextvars
import random
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

import covey
from covey.testing import ScriptedModel, call
from tests.support import collect, until

pytestmark = pytest.mark.both_stores


class Flaky:
    """A function that fails until it is mended, and counts its calls."""

    def __init__(self):
        self.broken, self.calls = True, 0

    def __call__(self):
        self.calls += 1
        if self.broken:
            raise OSError("down")
        return "up"


async def test_a_retried_agent_reuses_the_result_of_a_tool_that_had_run(runtime, tmp_path):
    @covey.tool
    def append() -> str:
        with (tmp_path / "lines").open("a") as file:
            file.write("line\n")
        return "appended"

    model = ScriptedModel([call("append"), covey.ModelError("bad gateway"), "done"])

    @covey.agent
    async def boss(task, ctx):
        retry = {"max_attempts": 2, "initial_delay": 0}
        return (await ctx.call("worker", "Go.", retry=retry)).result

    worker = covey.ModelAgent("worker", tools=[append])
    outcome = await runtime(boss, worker, model=model).run("boss")

    assert (outcome.status, outcome.result) == ("completed", "done")
    assert (tmp_path / "lines").read_text() == "line\n"
    assert model.requests[-1].messages[-1].text == "appended"


@pytest.mark.parametrize("named", [True, False])
async def test_of_twenty_parallel_steps_only_the_failed_one_runs_again(runtime, named):
    down = {"4"}

    async def answer(request):
        prompt = request.messages[0].text
        if prompt in down:
            return covey.ModelError("refused")
        await until(lambda: failures)  # The others are still in flight when the fourth fails.
        return f"answer {prompt}"

    order = list(range(1, 21))

    @covey.agent
    async def fan(task, ctx):
        calls = [ctx.call("worker", str(n), name=f"item-{n}" if named else None) for n in order]
        return sorted(outcome.result for outcome in await asyncio.gather(*calls))

    model = ScriptedModel(answer)
    rt = runtime(fan, covey.ModelAgent("worker"), model=model)
    failures = collect(rt, covey.events.StepFailed)
    first = await rt.run("fan")
    assert (first.status, len(first.result)) == ("failed", 19)

    down.clear()
    model.requests.clear()
    random.Random(1).shuffle(order)
    second = await runtime(fan, covey.ModelAgent("worker"), model=model).resume(first.run)

    assert second.result == sorted(f"answer {n}" for n in range(1, 21))
    assert [request.messages[0].text for request in model.requests] == ["4"]


async def test_every_failure_of_a_gather_is_reopened_at_once(runtime):
    flaky = [Flaky(), Flaky(), Flaky()]

    @covey.agent
    async def fan(task, ctx):
        return await asyncio.gather(*(ctx.step(f"s{n}", f) for n, f in enumerate(flaky)))

    rt = runtime(fan)
    failed = await rt.run("fan")
    for each in flaky:
        each.broken = False

    assert (await rt.resume(failed.run)).result == ["up"] * 3


async def test_a_failure_that_a_fallback_handled_stays_as_it_was(runtime):
    primary, last = Flaky(), Flaky()

    @covey.agent
    async def careful(task, ctx):
        try:
            source = await ctx.step("primary", primary)
        except covey.StepError as error:
            source = await ctx.step("backup", lambda why: f"backup, since {why}", str(error))
        return [source, await ctx.step("last", last)]

    rt = runtime(careful)
    failed = await rt.run("careful")
    assert failed.error == covey.Failure("error", "OSError: down")
    primary.broken = last.broken = False

    assert (await rt.resume(failed.run)).result == ["backup, since OSError: down", "up"]
    assert (primary.calls, last.calls) == (1, 2)


async def test_a_failure_is_reopened_though_a_clean_up_followed_it(runtime):
    work, tidied = Flaky(), []

    @covey.agent
    async def tidy(task, ctx):
        try:
            return await ctx.step("work", work)
        finally:
            await ctx.step("tidy", lambda: tidied.append(1), read_only=True)

    rt = runtime(tidy)
    failed = await rt.run("tidy")
    work.broken = False

    assert (await rt.resume(failed.run)).result == "up"
    assert tidied == [1]


async def test_a_tool_error_that_the_model_saw_is_not_run_again(runtime):
    flaky = Flaky()
    model = ScriptedModel([call("probe"), covey.ModelError("refused"), "it was down"])
    agent = covey.ModelAgent("a", tools=[covey.tool(lambda: flaky(), name="probe")])
    rt = runtime(agent, model=model)

    outcome = await rt.resume((await rt.run("a")).run)

    assert (outcome.result, flaky.calls) == ("it was down", 1)
    assert model.requests[2].messages == model.requests[1].messages


async def test_values_are_json_on_the_first_run_too(runtime):
    seen = []

    @covey.agent
    async def looks(task, ctx):
        value = await ctx.step("make", lambda: {1: (date(2026, 1, 2), Decimal("0.10"), 0.5)})
        seen.append((task.input, value))
        value["1"].append("mutated")
        await ctx.approve("Go on?")

    rt = runtime(looks)
    waiting = await rt.run("looks", input=(1, 2))
    await rt.approve(waiting.approvals[0].id)

    assert seen == [([1, 2], {"1": ["2026-01-02", "0.10", 0.5, "mutated"]})] * 2


async def test_the_key_is_the_same_on_every_attempt(runtime):
    keys = []

    @covey.tool
    def pay(ctx: covey.Context):
        keys.append(ctx.key)
        if len(keys) == 1:
            raise OSError("down")

    @covey.agent
    async def payer(task, ctx):
        await ctx.call_tool(pay, name="pay")

    rt = runtime(payer)
    await rt.run("payer", id="r1")
    await rt.resume("r1")

    assert keys == ["r1/payer/pay"] * 2


async def test_equal_names_and_odd_names_get_keys_of_their_own(runtime):
    @covey.agent
    async def counter(task, ctx):
        names = ["a", "a", "a#2", "a/b", ""]
        values = [await ctx.step(name, lambda n: n, n) for n, name in enumerate(names)]
        await ctx.approve("Go on?")
        return values

    rt = runtime(counter)
    waiting = await rt.run("counter")

    assert (await rt.approve(waiting.approvals[0].id)).result == [0, 1, 2, 3, 4]


async def test_a_known_id_returns_the_outcome_and_runs_nothing(runtime):
    calls, all_started = [], asyncio.Event()

    @covey.agent
    async def once(task):
        calls.append(task.prompt)
        await all_started.wait()
        return "done"

    rt = runtime(once)
    handles = await asyncio.gather(*(rt.start("once", "go", id="job") for _ in range(3)))
    all_started.set()
    outcomes = [await handle for handle in handles]
    outcomes += [await runtime(once).run("once", "go", id="job"), await rt.run("once", id="job")]

    assert {(each.run, each.result) for each in outcomes} == {("job", "done")}
    assert calls == ["go"]


@pytest.mark.parametrize(
    ("other", "what"), [({"prompt": "else", "user": "u1"}, "task"), ({"user": "u2"}, "user")]
)
async def test_an_id_cannot_be_reused_for_other_work(runtime, other, what):
    rt = runtime(covey.agent(lambda task: "private", name="a"))
    await rt.run("a", "go", id="job", user="u1")

    with pytest.raises(covey.ConfigError, match=f"run job exists with another {what}"):
        await rt.run("a", **{"prompt": "go"} | other, id="job")


async def test_a_second_owner_is_refused(runtime):
    release = asyncio.Event()

    @covey.agent
    async def slow(task):
        await release.wait()
        return "first"

    handle = await runtime(slow).start("slow", id="job")
    other = runtime(slow)

    with pytest.raises(covey.ConfigError, match="running in another process") as refusal:
        await other.resume("job")
    assert refusal.value.kind == "busy"
    assert await other.recover() == []
    assert [info.status for info in await other.runs()] == ["running"]
    release.set()
    assert (await handle).result == "first"


async def test_recover_picks_up_what_a_closed_runtime_left(runtime):
    reached, stuck = [], True

    @covey.agent
    async def job(task, ctx):
        await ctx.step("first", reached.append, task.prompt)
        await asyncio.sleep(1000 if stuck else 0)
        return f"{task.prompt} with {ctx.deps}"

    old = runtime(job)
    handles = [await old.start("job", name) for name in "ab"]
    await until(lambda: len(reached) == 2)
    await old.aclose()
    assert [(await handle).status for handle in handles] == ["interrupted"] * 2

    stuck = False
    new = runtime(job)
    assert [each.result for each in await new.recover(deps="db")] == ["a with db", "b with db"]
    assert sorted(reached) == ["a", "b"]
    assert await new.recover() == []


async def test_changed_code_that_asks_a_key_for_other_input_stops_the_run(runtime):
    amount, sent = 10, []

    @covey.agent
    async def sender(task, ctx):
        try:
            await ctx.step("send", sent.append, amount)
        except Exception:
            sent.append("fallback")
        await ctx.approve("Go on?")

    rt = runtime(sender)
    await rt.run("sender", id="r")
    amount = 20
    stopped = await rt.resume("r")

    assert stopped.error.kind == "changed"
    assert "covey resume r --keep sender/send" in stopped.error.message
    assert sent == [10]
    amount = 10
    assert (await rt.resume("r")).status == "waiting"


async def test_a_resume_uses_the_recorded_definition_and_todays_policy(runtime):
    paid = []
    pay = covey.tool(lambda: paid.append(1), name="pay", approval=True)
    model = ScriptedModel([call("pay"), "done"])
    old = covey.ModelAgent("clerk", "Old rules.", tools=[pay])
    waiting = await runtime(old, model=model).run("clerk")

    new = covey.ModelAgent("clerk", "New rules.", tools=[pay])
    await runtime(new, model=model, policy={"deny": ["pay"]}).approve(waiting.approvals[0].id)

    assert model.requests[-1].instructions == "Old rules."
    assert "denied by the policy" in model.requests[-1].messages[-1].text
    assert paid == []


async def test_a_resume_needs_no_definition_today(runtime):
    pay = covey.tool(lambda: "paid", name="pay", approval=True)
    model = ScriptedModel([call("pay"), "done"])
    clerk = covey.ModelAgent("clerk", tools=["pay"])
    flow = covey.Sequential("flow", agents=["clerk"])
    waiting = await runtime(flow, clerk, tools=[pay], model=model).run("flow")

    outcome = await runtime(tools=[pay], model=model).approve(waiting.approvals[0].id)

    assert outcome.result == "done"


async def test_the_result_is_typed_after_a_resume_and_when_read_again(runtime):
    class Ticket(BaseModel):
        due: date

    pay = covey.tool(lambda: "paid", name="pay", approval=True)
    clerk = covey.ModelAgent("clerk", tools=[pay], output=Ticket)
    model = ScriptedModel([call("pay"), {"due": "2027-01-02"}])
    waiting = await runtime(clerk, model=model).run("clerk")

    resumed = await runtime(clerk, model=model).approve(waiting.approvals[0].id)
    again = await runtime(clerk, model=model).resume(waiting.run)

    assert resumed.result == again.result == Ticket(due=date(2027, 1, 2))


async def test_the_loser_of_a_race_stays_cancelled_and_its_approval_is_withdrawn(runtime):
    entered = []

    @covey.agent
    async def hesitant(task, ctx):
        entered.append(1)
        await ctx.approve("Never mind?")

    @covey.agent
    async def racer(task, ctx):
        loser = asyncio.create_task(ctx.call("hesitant", name="loser"))
        await ctx.step("winner", asyncio.sleep, 0.05, read_only=True)
        loser.cancel()
        await asyncio.wait([loser])
        await ctx.approve("Go on?")
        return "won"

    rt = runtime(racer, hesitant)
    waiting = await rt.run("racer")
    assert [each.question for each in await rt.approvals()] == ["Go on?"]

    assert (await rt.approve(waiting.approvals[0].id)).result == "won"
    assert entered == [1]


async def test_no_step_outlives_its_parent(runtime):
    begun, stopped = asyncio.Event(), asyncio.Event()

    async def forever():
        begun.set()
        try:
            await asyncio.sleep(1000)
        finally:
            stopped.set()

    @covey.agent
    async def careless(task, ctx):
        careless.stray = asyncio.create_task(ctx.step("stray", forever, read_only=True))
        await begun.wait()
        return "left early"

    assert (await runtime(careless).run("careless")).result == "left early"
    assert stopped.is_set()


async def test_code_that_swallows_the_parking_records_no_result(runtime):
    @covey.agent
    async def stubborn(task, ctx):
        try:
            await ctx.approve("Go on?")
        except BaseException:
            return "skipped the gate"
        return "approved"

    rt = runtime(stubborn)
    waiting = await rt.run("stubborn")

    assert waiting.status == "waiting"
    assert (await rt.approve(waiting.approvals[0].id)).result == "approved"


async def test_an_agent_that_exits_fails_its_own_run_only(runtime):
    @covey.agent
    async def quitter(task):
        raise SystemExit(3)

    outcome = await runtime(quitter).run("quitter")

    assert outcome.error.message == 'agent "quitter" called exit(3)'


async def test_a_race_in_the_users_own_code_ends_the_same_on_a_resume(runtime):
    bought = []

    @covey.agent
    async def buyer(task, ctx):
        quotes = [
            ctx.step(name, asyncio.sleep, seconds, name, read_only=True)
            for name, seconds in (("slow", 0.3), ("fast", 0), ("slower", 0.4))
        ]
        order = [await quote for quote in asyncio.as_completed([*map(asyncio.create_task, quotes)])]
        await ctx.step(f"buy-{order[0]}", bought.append, order[0])
        await ctx.approve("Go on?")
        return order

    rt = runtime(buyer)
    outcome = await rt.approve((await rt.run("buyer")).approvals[0].id)

    assert (outcome.result, bought) == (["fast", "slow", "slower"], ["fast"])
    assert (await rt.replay(outcome.run)).differences == []


async def test_a_set_gives_the_same_key_whatever_its_order(runtime):
    class Mail(BaseModel):
        to: set[int]

    sent, order = [], [0, 8]  # They collide, so a set keeps them as they were added.
    send = covey.tool(lambda mail, to: sent.append(to), name="send")

    @covey.agent
    async def mailer(task, ctx):
        await ctx.call_tool(send, {"mail": Mail(to=order), "to": set(order)})
        await ctx.step("count", len, set(order))
        await ctx.approve("Go on?", data=[set(order)])

    rt = runtime(mailer)
    waiting = await rt.run("mailer")
    order.reverse()

    assert (await rt.approve(waiting.approvals[0].id)).status == "completed"
    assert sent == [[0, 8]]


async def test_an_unchecked_failure_that_is_checked_later_is_reopened(runtime):
    flaky = Flaky()
    fragile = covey.agent(lambda: flaky(), name="fragile")

    @covey.agent
    async def collector(task, ctx):
        first = await ctx.call(fragile, check=False)
        await ctx.step("other", int, read_only=True)
        first.check()
        return first.result

    rt = runtime(collector)
    failed = await rt.run("collector")
    flaky.broken = False

    assert (await rt.resume(failed.run)).result == "up"


async def test_a_key_that_the_approver_lacks_sends_no_work_to_a_fallback(runtime):
    @covey.agent
    async def gate(task, ctx):
        await ctx.approve("Go on?")

    risk = covey.ModelAgent("risk", model="anthropic/claude-sonnet-5-6")
    flow = covey.Sequential("flow", agents=[gate, risk], fallback="skip_agent")
    waiting = await runtime(flow, api_keys={"anthropic": "never-sent"}).run("flow")

    stopped = await runtime(flow).approve(waiting.approvals[0].id)
    mended = await runtime(flow).resume(waiting.run, model=ScriptedModel(["low"]))

    assert (stopped.error.kind, stopped.detours, mended.result) == ("config", [], "low")
    assert "ANTHROPIC_API_KEY" in stopped.error.message


async def test_a_recorded_traceback_starts_at_the_users_code(runtime):
    rt = runtime(covey.agent(lambda: 1 / 0, name="a"))

    *_, failed, _ = await rt.events((await rt.run("a")).run)

    assert failed.traceback.splitlines()[1].endswith("in <lambda>")


async def test_a_subscriber_sees_the_context_of_the_runs_caller(runtime):
    request = contextvars.ContextVar("request")
    seen = set()
    rt = runtime(covey.agent(lambda task: task.prompt, name="echo"))
    rt.subscribe(lambda event: seen.add((event.run, request.get(None))))

    async def serve(id):
        request.set(id)
        await rt.run("echo", id=id)

    await asyncio.gather(serve("one"), serve("two"))

    assert seen == {("one", "one"), ("two", "two")}


async def test_whatever_a_subscriber_raises_the_runs_that_share_a_commit_go_on(runtime):
    def subscriber(event):
        if event.run == "r0" and isinstance(event, covey.events.StepStarted):
            raise asyncio.CancelledError

    rt = runtime(covey.ModelAgent("a"), model=ScriptedModel(lambda _: "done"))
    rt.subscribe(subscriber)

    outcomes = await asyncio.gather(*(rt.run("a", id=f"r{n}") for n in range(10)))

    assert {each.result for each in outcomes} == {"done"}
