"""A deploy never redoes what a run has done."""

import asyncio
import itertools

import pytest

import covey
from covey.reports.audit import trail
from covey.testing import ScriptedModel, call
from tests.support import write_files
from tests.support.bank import Bank, only_question

pytestmark = pytest.mark.both_stores


class Deploy:
    """A run that paid and waits, and whose `pay` a deploy then replaces."""

    def __init__(self, runtime):
        self.bank = bank = Bank()
        self.tool = bank.tool()

        async def boss(task, ctx):
            result = await self.pay(ctx)
            await ctx.approve("Go on?")
            return result

        self.runtime = runtime(boss, bank.agent(), bank.agent("cashier"))

    async def change(self, before, after):
        self.pay = before
        asked = only_question(await self.runtime.run("boss", id="r"), "gate")
        self.pay = after
        return await self.runtime.approve(asked.id)


@pytest.fixture
def deploy(runtime):
    return Deploy(runtime)


async def result(outcome):
    return (await outcome).result


def changes(d):
    """Each is the code before and after a deploy."""

    def agent(prompt, who="payer", **options):
        return lambda ctx: result(ctx.call(who, prompt, **options))

    def tool(cents, **options):
        return lambda ctx: ctx.call_tool(d.tool, {"cents": cents}, **options)

    def step(name, cents):
        return lambda ctx: ctx.step(name, d.bank.pay, cents)

    return {
        "prompt": (agent("Pay invoice 7"), agent("Pay invoice 7.")),
        "named prompt": (agent("Pay", name="p"), agent("Pay.", name="p")),
        "name": (agent("Pay", name="p"), agent("Pay", name="q")),
        "name added": (agent("Pay"), agent("Pay.", name="p")),
        "agent renamed and prompt": (agent("Pay", name="p"), agent("Pay.", "cashier", name="p")),
        "argument": (tool(5), tool(6)),
        "step's argument": (step("pay", 5), step("pay", 6)),
        "step renamed": (step("pay-0900", 5), step("pay-0905", 5)),
    }


CHANGES = list(changes(None))


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("choice", ["keep", "keep_all", "redo"])
async def test_a_changed_call_stops_the_run_until_it_is_kept_or_redone(deploy, change, choice):
    stopped = await deploy.change(*changes(deploy)[change])
    message = stopped.error.message
    assert (stopped.error.kind, deploy.bank.paid) == ("changed", [5])
    assert "--- recorded\n+++ now" in message
    assert (await deploy.runtime.resume("r")).error == stopped.error
    step = message.split("--keep ")[1].split()[0]

    outcome = await deploy.runtime.resume("r", **{choice: choice == "keep_all" or [step]})

    assert (outcome.status, outcome.result) == ("completed", "paid")
    assert len(deploy.bank.paid) == (2 if choice == "redo" else 1)


async def test_a_named_step_with_other_arguments_is_another_step(deploy):
    outcome = await deploy.change(
        lambda ctx: ctx.step("pay-a", deploy.bank.pay, 5),
        lambda ctx: ctx.step("pay-b", deploy.bank.pay, 6),
    )

    assert (outcome.status, deploy.bank.paid) == ("completed", [5, 6])


@pytest.mark.parametrize("on_change", ["stop", "keep"])
async def test_a_call_after_a_wait_is_not_taken_for_a_slower_tasks(runtime, on_change):
    paid, ann_is_paid = [], asyncio.Event()
    pay = covey.tool(lambda to: paid.append(to) or to, name="pay")

    async def ann(ctx):
        await ctx.approve("Pay Ann?")
        try:
            return await ctx.call_tool(pay, {"to": "ann"}, on_change=on_change)
        finally:
            ann_is_paid.set()

    async def bob(ctx):
        await (ann_is_paid.wait() if paid else asyncio.sleep(0))
        return await ctx.call_tool(pay, {"to": "bob"}, on_change=on_change)

    async def boss(task, ctx):
        return await asyncio.gather(ann(ctx), bob(ctx))

    rt = runtime(boss)
    outcome = await rt.approve((await rt.run("boss")).approvals[0].id)

    assert (outcome.result, paid) == (["ann", "bob"], ["bob", "ann"])


async def test_kept_calls_find_their_own_results_in_any_order(runtime):
    clock, names = itertools.count(), ["ann", "bob", "cy"]
    pay = covey.tool(lambda to, at: to, name="pay")

    async def boss(task, ctx):
        calls = (ctx.call_tool(pay, {"to": n, "at": next(clock)}, on_change="keep") for n in names)
        results = await asyncio.gather(*calls)
        await ctx.approve("Go on?")
        return results

    rt = runtime(boss)
    waiting = await rt.run("boss")
    names[:] = ["dee", "cy", "bob", "ann"]

    assert (await rt.approve(waiting.approvals[0].id)).result == names


async def test_a_question_is_kept_in_advance_only_by_its_name(runtime):
    async def boss(task, ctx):
        await ctx.approve("Pay?", on_change="keep")

    assert "needs a name=" in (await runtime(boss).run("boss")).error.message


async def test_a_payment_that_moved_into_another_agent_asks(deploy):
    async def after_a_gather(ctx, payment):
        await asyncio.gather(*(ctx.step(name, int, read_only=True) for name in "ab"))
        await payment

    outcome = await deploy.change(
        lambda ctx: after_a_gather(ctx, ctx.call_tool(deploy.tool, {"cents": 5})),
        lambda ctx: after_a_gather(ctx, ctx.call("payer")),
    )

    assert "has already taken effect" in outcome.approvals[0].question
    assert deploy.bank.paid == [5]


async def test_a_new_step_before_the_recorded_ones_just_runs(deploy):
    logged = []

    async def with_a_log(ctx):
        await ctx.step("log", logged.append, "begun")
        return await ctx.step("pay", deploy.bank.pay)

    outcome = await deploy.change(lambda ctx: ctx.step("pay", deploy.bank.pay), with_a_log)

    assert (outcome.status, logged, deploy.bank.paid) == ("completed", ["begun"], [5])


async def test_a_new_call_that_resembles_a_recorded_one_can_be_declared_new(deploy):
    async def with_a_fee(ctx):
        await ctx.call_tool(deploy.tool, {"cents": 1})
        return await ctx.call_tool(deploy.tool, {"cents": 5})

    stopped = await deploy.change(lambda ctx: ctx.call_tool(deploy.tool, {"cents": 5}), with_a_fee)
    new_step = stopped.error.message.split("--redo ")[2].split()[0]
    outcome = await deploy.runtime.resume("r", redo=[new_step])

    assert (outcome.status, deploy.bank.paid) == ("completed", [5, 1])


@pytest.mark.parametrize("name", [None, "pay"])
async def test_a_call_can_say_in_advance_that_its_prompt_varies(deploy, name):
    clock = itertools.count()

    def pay(ctx):
        return result(ctx.call("payer", f"Pay at {next(clock)}", name=name, on_change="keep"))

    assert ((await deploy.change(pay, pay)).result, deploy.bank.paid) == ("paid", [5])
    assert (await deploy.runtime.replay("r")).differences == []


async def test_calls_that_ran_together_keep_their_own_results(runtime):
    paid, stop = [], ""
    pay = covey.tool(lambda memo: paid.append(memo) or memo, name="pay")

    async def boss(task, ctx):
        memos = [f"{n}{stop * (n != 2)}" for n in (1, 2, 3)]
        results = await asyncio.gather(*(ctx.call_tool(pay, {"memo": each}) for each in memos))
        await ctx.approve("Go on?")
        return results

    rt = runtime(boss)
    asked = only_question(await rt.run("boss", id="r"), "gate")
    await rt.approve(asked.id, resume=False)
    stop = "."

    assert (await rt.resume("r", keep_all=True)).result == sorted(paid) == ["1", "2", "3"]


async def test_a_kept_step_stays_kept_and_an_unfinished_one_keeps_its_task(runtime):
    bank, clock = Bank(), itertools.count()

    async def payer(task, ctx):
        await ctx.step("pay", bank.pay)
        await ctx.approve("First?")
        await ctx.approve("Second?")
        return task.prompt

    async def boss(task, ctx):
        return (await ctx.call("payer", f"Pay at {next(clock)}")).result

    rt = runtime(boss, payer)
    first = only_question(await rt.run("boss", id="r"), "gate")
    assert (await rt.approve(first.id)).error.kind == "changed"
    second = only_question(await rt.resume("r", keep_all=True), "gate")

    assert ((await rt.approve(second.id)).result, bank.paid) == ("Pay at 0", [5])


async def test_a_changed_call_that_only_asked_a_model_runs_again(runtime):
    clock = itertools.count()
    writer = covey.ModelAgent("writer", model=ScriptedModel(lambda r: r.messages[0].text))

    async def boss(task, ctx):
        text = (await ctx.call("writer", f"It is {next(clock)}")).result
        await ctx.approve("Go on?")
        return text

    rt = runtime(boss, writer)

    assert (await rt.approve((await rt.run("boss")).approvals[0].id)).result == "It is 1"


@pytest.mark.parametrize("name", [None, "gate"])
async def test_an_answer_outlives_a_rewording_but_is_never_applied_unseen(runtime, name):
    question = "Pay?"

    async def boss(task, ctx):
        return (await ctx.approve(question, name=name)).by

    rt = runtime(boss)
    asked = only_question(await rt.run("boss", id="r"), "gate")
    question = "Pay the invoice?"
    stopped = await rt.approve(asked.id, by="finance")

    assert (stopped.error.kind, stopped.approvals) == ("changed", [])
    assert (await rt.resume("r", keep_all=True)).result == "finance"


@pytest.mark.parametrize("name", [None, "gate"])
async def test_a_question_that_is_reworded_before_its_answer_is_replaced(runtime, name):
    question = "Pay 5?"

    async def boss(task, ctx):
        return (await ctx.approve(question, name=name)).approved

    rt = runtime(boss)
    old = only_question(await rt.run("boss", id="r"), "gate")
    question = "Pay 5,000?"
    new = only_question(await rt.resume("r"), "gate")

    with pytest.raises(covey.ConfigError, match="withdrawn"):
        await rt.approve(old.id)
    assert (new.question, (await rt.approve(new.id)).result) == ("Pay 5,000?", True)


async def test_a_redone_step_has_a_new_idempotency_key_and_both_tries_are_audited(runtime):
    keys = []
    pay = covey.tool(lambda ctx: keys.append(ctx.key), name="pay")
    clerk = covey.ModelAgent("clerk", tools=[pay], model=ScriptedModel([call("pay"), "ok"] * 2))

    async def boss(task, ctx):
        await ctx.call("clerk", name="clerk")
        await ctx.approve("Go on?")

    rt = runtime(boss, clerk)
    await rt.run("boss", id="r")
    await rt.resume("r", redo=["clerk"])

    assert keys == ["r/boss/clerk/pay-1.1", "r/boss/clerk/pay-1.1~1"]
    events = [line.entry.event for line in trail(await rt.events("r"), "detailed")]
    assert [events.count(each) for each in ("tool_call", "model_request", "step_reset")] == [
        2,
        4,
        1,
    ]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"keep": ["nope"]}, 'unknown step "nope"'),
        ({"keep": ["p"], "redo": ["p"]}, "both kept and redone"),
        ({"redo": ["boss/p/pay"]}, "Redo all of it with: covey resume r --redo boss/p$"),
        ({"redo": [7]}, "takes the keys of steps"),
    ],
)
async def test_a_mistaken_choice_changes_nothing(runtime, options, problem):
    bank = Bank()

    async def payer(task, ctx):
        await ctx.step("pay", bank.pay)

    async def boss(task, ctx):
        await ctx.call("payer", name="p")
        await ctx.approve("Go on?")

    rt = runtime(boss, payer)
    await rt.run("boss", id="r")
    before = await rt.events("r")

    with pytest.raises(covey.ConfigError, match=problem):
        await rt.resume("r", **options)
    assert await rt.events("r") == before


async def test_a_run_that_has_completed_is_forked_and_not_redone(runtime):
    rt = runtime(Bank().agent())
    await rt.run("payer", id="r")

    with pytest.raises(covey.ConfigError, match="covey fork r --from payer"):
        await rt.resume("r", redo=["payer"])


async def test_a_resumed_workflow_uses_one_version_of_each_agent(tmp_path, journal):
    steps = "[{agent: writer, name: a}, manual_review, {agent: writer, name: b}, lead]"
    flow = f"orchestration: {{flow: {{agents: {steps}}}}}"
    lead = "---\nagents: [helper]\n---\nLead."

    def load(version, *script):
        files = {f"agents/{name}.md": f"{name} {version}" for name in ("writer", "helper")}
        write_files(tmp_path, files | {"workflows/flow.yaml": flow, "agents/lead.md": lead})
        return covey.Runtime.load(tmp_path, journal=journal, model=ScriptedModel(list(script)))

    def instructions(request):
        seen.append(request.instructions)
        return "ok"

    seen = []
    async with load("v1", instructions) as rt:
        waiting = await rt.run("flow")
    rest = [instructions, call("delegate", agent="helper", prompt="Go."), instructions, "done"]
    async with load("v2", *rest, *rest) as rt:
        await rt.approve(waiting.approvals[0].id)
        assert seen == ["writer v1", "writer v1", "helper v1"]
        assert "writer v2" in (await rt.replay(waiting.run)).differences[0]

        await rt.fork(waiting.run, "flow/b")
        assert seen[3:] == ["writer v2", "helper v2"]


async def test_the_diff_shows_a_change_far_into_a_long_prompt(deploy):
    def pay(end):
        return lambda ctx: result(ctx.call("payer", "x" * 5000 + end))

    message = (await deploy.change(pay("Ann"), pay("Bob"))).error.message

    assert ("Ann" in message, "Bob" in message, len(message) < 1500) == (True, True, True)
