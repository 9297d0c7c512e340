from dataclasses import replace

import pytest

import covey
from covey.execution.run_state import RunState
from covey.reports import tree
from covey.testing import ScriptedModel, call


@pytest.fixture
def paid():
    return []


@pytest.fixture
def shop(runtime, paid):
    """Runs a clerk that pays 900 cents, and returns the outcome and what the model was told."""

    async def run(*middleware, approval=False, **settings):
        def pay(cents: int) -> str:
            if cents == 13:
                raise OSError("unlucky")
            paid.append(cents)
            return f"paid {cents}"

        model = ScriptedModel([call("pay", cents=900), lambda request: request.messages[-1].text])
        clerk = covey.ModelAgent("clerk", tools=[covey.tool(pay, approval=approval)])
        run.runtime = runtime(clerk, model=model, middleware=middleware, **settings)
        return await run.runtime.run("clerk", "Pay.")

    return run


def cents(amount):
    return covey.before(lambda call: call.replace(arguments={"cents": amount}), tool="pay")


async def test_middleware_sees_every_kind_of_call(shop):
    seen = []

    async def watch(call, proceed):
        seen.append((call.action, call.agent, call.name))
        return await proceed(call)

    await shop(watch)

    model = ("model", "clerk", "scripted/model")
    assert seen == [("agent", "clerk", "clerk"), model, ("tool", "clerk", "pay"), model]


async def test_hooks_change_arguments_and_results(shop):
    shout = covey.after(lambda call, result: result.upper(), tool="p*")

    assert (await shop(cents(5), shout)).result == "PAID 5"


async def test_approval_sees_the_arguments_as_the_hooks_left_them(shop):
    assert (await shop(cents(5), approval=True)).approvals[0].data == {"cents": 5}


async def test_on_error_supplies_a_fallback(shop):
    @covey.on_error(tool="pay")
    async def excuse(call, error):
        return f"later ({error})"

    assert (await shop(cents(13), excuse)).result == "later (unlucky)"


@pytest.mark.parametrize(("action", "status"), [("tool", "completed"), ("agent", "rejected")])
async def test_a_hook_aborts_with_a_reason(shop, paid, action, status):
    @covey.before(action=action)
    def refuse(call):
        raise covey.Rejected("not on Sundays")

    outcome = await shop(refuse)

    assert (outcome.status, paid) == (status, [])
    assert "not on Sundays" in (outcome.result or outcome.error.message)


@pytest.mark.parametrize(
    "refusal", [{"policy": {"deny": ["pay"]}}, {"approval": True, "on_approval": lambda _: False}]
)
async def test_nothing_undoes_a_refusal(shop, paid, refusal):
    async def insist(call, proceed):
        for _ in range(2):
            try:
                return await proceed(call)
            except covey.Rejected:
                call = call.replace(arguments={"cents": 1})
        return "paid after all"

    outcome = await shop(insist, covey.on_error(lambda call, error: "fine"), **refusal)

    assert outcome.result.startswith("Error: ")
    assert paid == []


async def test_a_second_execution_needs_a_second_approval(shop, paid):
    asked = []

    async def twice(call, proceed):
        if call.action == "tool":
            await proceed(call)
        return await proceed(call)

    await shop(twice, approval=True, on_approval=lambda a: not asked.append(a.id))

    assert len(set(asked)) == len(paid) == 2


async def test_lower_priority_runs_first_in_every_phase(shop):
    order = []

    def hook(phase, priority, result=None):
        def note(*_):
            order.append(priority)
            return result

        return phase(note, tool="pay", priority=priority)

    await shop(
        hook(covey.after, 6),
        hook(covey.on_error, 4, "fallback"),
        hook(covey.before, 2),
        hook(covey.after, 5),
        hook(covey.on_error, 3),
        hook(covey.before, 1),
        cents(13),
    )

    assert order == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("match", "count"),
    [
        ({}, 4),
        ({"agent": "cl*", "action": "model"}, 2),
        ({"agent": "other", "tool": "pay"}, 0),
        ({"tool": "*"}, 1),
        ({"tool": "pay", "when": lambda call: call.arguments["cents"] > 100}, 1),
        ({"tool": "pay", "when": lambda call: call.arguments["cents"] > 1000}, 0),
    ],
)
async def test_all_of_a_hooks_conditions_must_hold(shop, match, count):
    seen = []

    await shop(covey.before(seen.append, **match))

    assert len(seen) == count


async def test_the_record_shows_the_request_that_was_really_sent(shop):
    @covey.before(action="model")
    def edit(call):
        messages = (covey.Message("user", "Pay kindly."), *call.request.messages[1:])
        return call.replace(request=replace(call.request, instructions="Smile.", messages=messages))

    outcome = await shop(edit, cents(5))

    record = RunState(await shop.runtime.events(outcome.run))
    request = tree.detail(tree.find_step(record, "turn-2"), "completed")["request"]
    assert request["instructions"] == "Smile."
    assert [m.get("text") for m in request["messages"]] == ["Pay kindly.", None, "paid 5"]
    assert tree.detail(tree.find_step(record, "pay-1.1"), "completed")["input"] == {"cents": 5}


async def test_hooks_do_not_run_again_for_finished_steps(shop):
    seen = []
    waiting = await shop(covey.after(lambda call, _: seen.append(call.ctx.key)), approval=True)

    await shop.runtime.approve(waiting.approvals[0].id)

    assert len(seen) == len(set(seen)) == 4


@pytest.mark.parametrize(("corrected", "expected"), [(800, [800]), (90_000, [])])
async def test_a_hook_can_refuse_a_correction_but_not_change_it(shop, paid, corrected, expected):
    @covey.before(tool="pay", when=lambda call: call.arguments["cents"] > 1000)
    def too_much(call):
        raise covey.Rejected("that goes through finance")

    waiting = await shop(cents(5), too_much, approval=True)
    await shop.runtime.approve(waiting.approvals[0].id, arguments={"cents": corrected})

    assert paid == expected


@pytest.mark.parametrize("action", ["tool", "agent"])
async def test_a_step_after_the_call_fails_with_advice(shop, action):
    async def log(call, *_):
        await call.ctx.step("log", logged.append, call.name)

    logged = []
    outcome = await shop(covey.before(log, action=action), covey.after(log, action=action))
    assert (outcome.status, len(logged)) == ("failed", 1)
    assert "in a `before` hook" in outcome.error.message
