import pytest

import covey
from covey.testing import ScriptedModel, call


def trial(report, case=0):
    return next(iter(report.result["results"][case]["variants"].values()))[0]


async def test_a_case_has_what_the_run_saw_and_repeats_no_effect(runtime, shop):
    note = covey.File("note.txt", b"Torn box.")
    first = await runtime.run(shop.clerk(), "Refund 7", user="ann", session="s")
    run = await runtime.run("clerk", "Refund 8", user="ann", session="s", files=[note])
    case = await runtime.case(run.run)
    assert (case["prompt"], case["user"], case["run"]) == ("Refund 8", "ann", run.run)
    assert case["history"][-1]["text"] == first.result
    assert case["files"][0]["name"] == "note.txt"
    assert case["tools"] == [
        {"tool": "lookup", "arguments": {"order": 8}, "result": {"order": 8, "paid": 40}},
        {"tool": "refund", "arguments": {"order": 8, "amount": 40}, "result": "receipt-2"},
    ]
    report = await runtime.evaluate("clerk", [case | {"expected": "Done: receipt-2"}], repeat=2)
    report.check()
    assert (shop.lookups, len(shop.refunds)) == ([7, 8], 2)
    assert len(await runtime.runs(user="ann")) == len(await runtime.history("s", user="ann")) == 2


async def test_an_effect_with_no_record_gets_a_stub_unless_tools_are_live(runtime, shop):
    case = await runtime.case((await runtime.run(shop.clerk(), "Refund 7")).run)
    other = shop.clerk(30, "other")
    report = await runtime.evaluate(other, [case | {"expected": "Done: ok"}])
    assert trial(report)["passed"]
    assert report.result["variants"][0]["stubbed"] == ["refund"]
    assert shop.refunds == [(7, 40)]
    await runtime.evaluate(["clerk", other], [case], tools="live", concurrency=1)
    assert shop.refunds == [(7, 40), (7, 40), (7, 30)]


async def test_a_fork_or_an_undo_of_a_trial_runs_no_effect_either(runtime):
    done = []

    @covey.agent
    async def pay(ctx: covey.Context):
        await ctx.step("pay", lambda: done.append("pay"), undo=lambda _: done.append("back"))

    case = await runtime.case((await runtime.run(pay)).run)
    run = trial(await runtime.evaluate(pay, [case]))["run"]
    assert (await runtime.fork(run, "pay/pay")).status == "completed"
    await runtime.undo(run)
    assert done == ["pay"]
    assert await runtime.case(run) is None


async def test_feedback_becomes_the_checks(runtime, shop):
    runtime.add(shop.clerk())
    good, bad, fixed, plain = [(await runtime.run("clerk", f"Refund {n}")).run for n in range(4)]
    await runtime.feedback(good, good=False, by="ann")
    await runtime.feedback(good, good=True, by="ann")
    await runtime.feedback(bad, good=False, note="Too curt")
    await runtime.feedback(fixed, good=False, expected="Sorry.")
    assert [each.verdict for each in await runtime.feedback_on(good)] == ["good"]
    assert [e.run for e in await runtime.runs(feedback="bad")] == [fixed, bad]
    assert [e.run for e in await runtime.runs(feedback="any", limit=1)] == [fixed]
    cases = [await runtime.case(each) for each in (good, bad, fixed, plain)]
    assert cases[1]["note"] == "Too curt"
    report = await runtime.evaluate("clerk", cases)
    assert [trial(report, n)["why"] for n in range(4)] == [
        None,
        "result is Done: receipt-2, which is known to be wrong",
        "result is Done: receipt-3, not Sorry.",
        None,
    ]


@pytest.mark.parametrize("answer", ["correct", "reject"])
async def test_an_approvers_objection_is_feedback(runtime, shop, answer):
    waiting = await runtime.run(shop.clerk(400), "Refund 7")
    (asked,) = waiting.approvals
    if answer == "correct":
        await runtime.approve(asked.id, arguments={"order": 7, "amount": 40}, by="ops")
    else:
        await runtime.reject(asked.id, note="Too much", by="ops")
    (feedback,) = await runtime.feedback_on(waiting.run)
    assert (feedback.verdict, feedback.by) == ("bad", "ops")
    (found,) = await runtime.runs(feedback="bad")
    refunds = [*shop.refunds]
    report = await runtime.evaluate(
        ["clerk", shop.clerk(40, "fixed")], [await runtime.case(found.run)]
    )
    assert (report.pass_rate("clerk"), report.pass_rate("fixed")) == (0, 1)
    assert shop.refunds == refunds
    assert len(await runtime.runs(feedback="any")) == 1


async def test_the_answers_signals_and_timers_of_a_run_are_played_again(runtime):
    @covey.agent
    async def order(ctx: covey.Context):
        size = await ctx.ask("Which size?")
        ok = await ctx.approve("Ship?")
        paid = await ctx.wait_for("paid")
        return [size, ok.data, paid]

    run = (await runtime.run(order)).run
    asked = await runtime.answer(run, "L")
    await runtime.approve(asked.approvals[0].id, data=3)
    assert (await runtime.signal(run, "paid", {"usd": 9})).result == ["L", 3, {"usd": 9}]
    await runtime.feedback(run, good=True)
    (await runtime.evaluate(order, [await runtime.case(run)])).check()


async def test_equal_calls_get_their_results_in_order_and_errors_too(runtime):
    states = ["packed", None, "shipped"]

    @covey.tool(read_only=True)
    def status() -> str:
        """The parcel."""
        if (state := states.pop(0)) is None:
            raise covey.ToolError("offline")
        return state

    def reply(request):
        seen = [each.text for each in request.messages if each.role == "tool"]
        return " ".join(seen) if len(seen) == 3 else call("status")

    agent = covey.ModelAgent("a", model=ScriptedModel(reply), tools=[status])
    outcome = await runtime.run(agent, "Where?")
    await runtime.feedback(outcome.run, good=True)
    (await runtime.evaluate(agent, [await runtime.case(outcome.run)])).check()


async def test_forgetting_a_user_erases_feedback_and_the_trials_of_their_cases(runtime, shop):
    run = (await runtime.run(shop.clerk(), "Refund 7", user="ann")).run
    await runtime.feedback(run, good=False)
    await runtime.evaluate("clerk", [await runtime.case(run)])
    await runtime.forget("ann")
    assert await runtime.runs() == await runtime.runs(feedback="any") == []


async def test_feedback_on_an_unknown_run_is_refused(runtime):
    with pytest.raises(covey.ConfigError, match='unknown run "nope"'):
        await runtime.feedback("nope", good=True)


async def passes_unchanged(runtime, agent, **options):
    outcome = await runtime.run(agent, **options)
    await runtime.feedback(outcome.run, good=True)
    case = await runtime.case(outcome.run)
    await runtime.memory().put("name", "Bob")
    report = await runtime.evaluate(agent, [case])
    report.check()
    assert report.result["variants"][0]["stubbed"] == []


async def test_reads_of_memory_are_as_then_until_the_trial_writes_that_key(runtime):
    @covey.agent
    async def visit(ctx: covey.Context):
        first = await ctx.memory.get("visits", 0)
        await ctx.memory.put("visits", first + 1)
        return [first, await ctx.memory.get("visits"), await ctx.memory.get("name")]

    await passes_unchanged(runtime, visit)


async def test_a_recorded_result_does_not_pass_the_hooks_twice(runtime):
    watched = []
    runtime.use(covey.after(lambda call, result: result * 100, action="step"))
    runtime.use(covey.after(lambda call, result: watched.append(result), action="step", watch=True))

    @covey.agent
    async def pay(ctx: covey.Context):
        return await ctx.step("pay", lambda key: 40, ctx.key)

    await passes_unchanged(runtime, pay)
    assert len(watched) == 1


async def test_equal_calls_of_concurrent_steps_get_their_own_results(runtime):
    order = [1, 2]

    @covey.agent
    async def part(task: covey.Task, ctx: covey.Context):
        return await ctx.step("pay", lambda: task.input)

    @covey.agent
    async def both(ctx: covey.Context):
        results = {n: (await ctx.call(part, input=n)).result for n in order}
        order.reverse()
        return [results[1], results[2]]

    await passes_unchanged(runtime, both)


async def test_secrets_are_masked_before_results_are_compared_or_clipped(tmp_path):
    secret = "sk-" + "q7" * 20
    agent = covey.agent(lambda task: "x" * 170 + secret, name="leak")
    async with covey.Runtime(folder=tmp_path, secrets=[secret]) as runtime:
        await passes_unchanged(runtime, agent)
        report = await runtime.evaluate(agent, [{"expected": "other"}])
    assert "q7q7" not in report.markdown() + report.junit()


async def test_a_plain_function_in_a_workflow_has_no_effect_either(runtime, tmp_path):
    def charge(task):
        (tmp_path / f"charge-{len([*tmp_path.glob('charge-*')])}").mkdir()
        return "receipt"

    def log(task):
        with (tmp_path / "log").open("a") as file:
            file.write("x")
        return task.context["charge"].upper()

    outcome = await runtime.run(covey.Sequential("flow", agents=[charge, log]))
    case = await runtime.case(outcome.run)
    report = await runtime.evaluate("flow", [case | {"expected": "RECEIPT"}], repeat=3)
    report.check()
    assert report.result["variants"][0]["stubbed"] == ["charge", "log"]
    assert (len([*tmp_path.glob("charge-*")]), (tmp_path / "log").read_text()) == (1, "x")
    assert (await runtime.run("flow")).result == "RECEIPT"
    assert (tmp_path / "log").read_text() == "xx"
