"""A tool that waits runs again from its start, which must not repeat an effect."""

import functools

import pytest

import covey
from covey.testing import ScriptedModel, call

paid = []
totals = {}


@pytest.fixture(autouse=True)
def _nothing_paid():
    paid.clear()


async def confirm(ctx):
    return await ctx.ask("Receipt?")


def paying(function):
    @functools.wraps(function)
    async def wrapper(ctx):
        paid.append(1)
        return await function(ctx)

    return wrapper


async def asks_first(ctx):
    answer = await ctx.ask(f"Pay {len(totals)} {ctx.user}?")
    paid.append(1)
    return answer


async def acts_in_a_branch(ctx):
    if await ctx.ask("Pay?"):
        paid.append(1)


async def handles_an_error(ctx):
    try:
        await ctx.ask("Pay?", timeout="1d")
        paid.append(1)
    except covey.StepError:
        totals.clear()


async def acts_in_a_step(ctx):
    await ctx.step("pay", paid.append, 1)
    return await ctx.ask("Receipt?")


async def acts_first(ctx):
    paid.append(1)
    return await ctx.ask("Receipt?")


async def acts_in_the_question(ctx):
    return await ctx.ask(f"Paid {paid.append(1)}. Receipt?")


async def assigns_first(ctx):
    paid[:] = [*paid, 1]
    return await ctx.ask("Receipt?")


async def acts_in_a_loop(ctx):
    for is_last in (False, True):
        if is_last:
            await ctx.ask("Receipt?")
        else:
            paid.append(1)


async def waits_again_in_a_helper(ctx):
    await ctx.sleep(0)
    paid.append(1)
    return await confirm(ctx)


async def waits_again_under_another_name(ctx):
    ask = ctx.ask
    await ctx.sleep(0)
    paid.append(1)
    return await ask("Receipt?")


@paying
async def acts_in_a_decorator(ctx):
    return await ctx.ask("Receipt?")


def clerk(function, **options):
    model = ScriptedModel(lambda request: call("pay") if len(request.messages) == 1 else "done")
    tool = covey.tool(function, name="pay", **options)
    return covey.ModelAgent("clerk", model=model, tools=[tool])


@pytest.mark.parametrize(
    "function", [asks_first, acts_in_a_branch, handles_an_error, acts_in_a_step]
)
async def test_a_tool_that_waits_first_goes_on_with_the_answer(runtime, function):
    waiting = await runtime(clerk(function)).run("clerk")
    outcome = await runtime(clerk(function)).answer(waiting.run, "yes")
    assert (outcome.status, paid) == ("completed", [1])


@pytest.mark.parametrize(
    "function",
    [
        acts_first,
        acts_in_the_question,
        assigns_first,
        acts_in_a_loop,
        waits_again_in_a_helper,
        waits_again_under_another_name,
        acts_in_a_decorator,
    ],
)
async def test_a_tool_that_may_have_acted_is_not_run_again_unasked(runtime, function):
    shop = runtime(clerk(function), yes=True)
    waiting = await shop.run("clerk")
    assert (await shop.resume(waiting.run)).waits == waiting.waits

    (question,) = (await shop.answer(waiting.run, "yes")).approvals
    assert (question.kind, paid) == ("unknown_outcome", [1])
    assert "before it waits" in question.question
    assert ((await shop.reject(question.id, data="paid")).status, paid) == ("completed", [1])


async def test_a_person_can_let_it_run_again_and_the_answer_is_kept(runtime):
    shop = runtime(clerk(acts_first))
    (question,) = (await shop.answer((await shop.run("clerk")).run, "yes")).approvals
    assert ((await shop.approve(question.id)).status, paid) == ("completed", [1, 1])


async def test_an_idempotent_tool_runs_again_without_a_question(runtime):
    shop = runtime(clerk(acts_first, idempotent=True))
    assert (await shop.answer((await shop.run("clerk")).run, "yes")).status == "completed"


async def sleeps_later(ctx):
    paid.append(1)
    await ctx.sleep("2d")


async def approves_later(ctx):
    paid.append(1)
    await ctx.approve("Go on?")


@pytest.mark.parametrize("function", [sleeps_later, approves_later])
async def test_timers_and_approvals_repeat_nothing_either(runtime, clock, function):
    async def shop(task, ctx):
        return await ctx.call_tool(covey.tool(function))

    made = runtime(shop, clock=clock)
    waiting = await made.run("shop")
    if waiting.approvals:
        outcome = await made.approve(waiting.approvals[0].id)
    else:
        (outcome,) = await clock.advance(made, "3d")
    assert ([each.kind for each in outcome.approvals], paid) == (["unknown_outcome"], [1])


@covey.tool(approval=True)
def transfer() -> str:
    """Pays."""
    return "sent"


async def wraps(ctx):
    receipt = await ctx.call_tool(transfer)
    paid.append(1)
    return receipt


async def acts_and_wraps(ctx):
    paid.append(1)
    return await ctx.call_tool(transfer)


async def waits_acts_and_wraps(ctx):
    await ctx.sleep(0)
    paid.append(1)
    return await ctx.call_tool(transfer)


async def acts_before_it_awaits_the_call(ctx):
    sending = ctx.call_tool(transfer)
    paid.append(1)
    return await sending


@pytest.mark.parametrize(
    "function", [wraps, acts_and_wraps, waits_acts_and_wraps, acts_before_it_awaits_the_call]
)
async def test_after_an_inner_approval_only_a_tool_that_may_have_acted_asks(runtime, function):
    shop = runtime(clerk(function))
    outcome = await shop.run("clerk")
    kinds = []
    while outcome.approvals and len(kinds) < 3:
        (asked,) = outcome.approvals
        kinds.append(asked.kind)
        is_inner = asked.kind == "tool"
        outcome = await (shop.approve(asked.id) if is_inner else shop.reject(asked.id, data="sent"))
    assert (outcome.status, paid) == ("completed", [1])
    assert ("unknown_outcome" in kinds) == (function is not wraps)
