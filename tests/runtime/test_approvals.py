import asyncio

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import collect, until

pytestmark = pytest.mark.both_stores


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    @covey.tool(approval=True)
    def refund(order: str, cents: int = 100) -> str:
        refunds.append((order, cents))
        return f"refunded {order}"

    return refund


@pytest.fixture
def clerk(refund):
    return covey.ModelAgent("clerk", tools=[refund])


@covey.agent
async def gate(task, ctx):
    return await ctx.approve("Send it?", data={"to": "u1"}, **task.input or {})


async def test_three_calls_of_one_reply_are_answered_one_by_one(runtime, clerk, refunds):
    model = ScriptedModel([[call("refund", order=order) for order in "abc"], "done"])
    rt = runtime(clerk, model=model)

    first, second, third = (await rt.run("clerk")).approvals
    assert len({first.id, second.id, third.id}) == 3
    await rt.approve(third.id)
    outcome = await rt.reject(first.id, by="ops", note="a duplicate")

    assert refunds == [("c", 100)]
    assert (outcome.status, outcome.approvals) == ("waiting", [second])
    assert (await rt.approve(second.id)).result == "done"
    assert [message.text for message in model.requests[-1].messages[-3:]] == [
        "Error: the call of refund was rejected by ops: a duplicate",
        "refunded b",
        "refunded c",
    ]


async def test_calls_approved_together_run_in_order(runtime, clerk, refunds):
    rt = runtime(clerk, model=ScriptedModel([[call("refund", order=o) for o in "abc"], "done"]))
    waiting = await rt.run("clerk")
    for approval in reversed(waiting.approvals):
        assert (await rt.approve(approval.id, resume=False)).status == "waiting"
    assert refunds == []

    assert [each.result for each in await rt.recover()] == ["done"]
    assert [order for order, _ in refunds] == ["a", "b", "c"]


async def test_a_call_that_needs_no_approval_stays_behind_one_that_waits(runtime, refund, refunds):
    balance = covey.tool(lambda: len(refunds), name="balance", read_only=True)
    model = ScriptedModel([[call("refund", order="a"), call("balance")], "done"])
    rt = runtime(covey.ModelAgent("clerk", tools=[refund, balance]), model=model)

    await rt.approve((await rt.run("clerk")).approvals[0].id)

    assert model.requests[-1].messages[-1].text == "1"


async def test_a_delegates_approval_names_it_and_its_parent_gets_the_answer(
    runtime, clerk, refunds
):
    boss = covey.ModelAgent("boss", agents=[clerk])
    script = {
        "boss": [call("delegate", agent="clerk", prompt="Refund 7"), lambda r: r.messages[-1].text],
        "clerk": [call("refund", order="7", cents=250), "7 is refunded"],
    }
    model = ScriptedModel(script)

    waiting = await runtime(boss, model=model).run("boss")
    (asked,) = waiting.approvals
    assert waiting.status == "waiting"
    assert (asked.agent, asked.tool, asked.data) == (
        "clerk",
        "refund",
        {"order": "7", "cents": 250},
    )

    assert (await runtime(boss, model=model).approve(asked.id)).result == "7 is refunded"
    assert refunds == [("7", 250)]


async def test_answering_twice_runs_once(runtime, clerk, refunds):
    model = ScriptedModel([call("refund", order="7"), "done"])
    (asked,) = (await runtime(clerk, model=model).run("clerk")).approvals

    racing = [runtime(clerk, model=model).approve(asked.id) for _ in range(4)]
    outcomes = [*await asyncio.gather(*racing), await runtime(clerk).approve(asked.id)]

    assert [each.result for each in outcomes] == ["done"] * 5
    assert len(refunds) == 1
    with pytest.raises(covey.ConfigError, match=r"already approved\. The first answer stands"):
        await runtime(clerk).reject(asked.id)


async def test_answering_again_does_not_retry_a_run_that_failed_since(runtime, clerk):
    model = ScriptedModel([call("refund", order="7"), covey.ModelError("refused")])
    rt = runtime(clerk, model=model)
    (asked,) = (await rt.run("clerk")).approvals

    assert (await rt.approve(asked.id)).status == (await rt.approve(asked.id)).status == "failed"
    model.assert_done()


async def test_an_approval_covers_one_execution(runtime):
    tries = []

    @covey.tool(approval=True)
    def deploy():
        tries.append(1)
        raise OSError("down")

    @covey.agent
    async def deployer(task, ctx):
        await ctx.call_tool(deploy)

    rt = runtime(deployer)
    (first,) = (await rt.run("deployer")).approvals
    failed = await rt.approve(first.id)
    (second,) = (await rt.resume(failed.run)).approvals

    assert first.id != second.id
    assert tries == [1]


async def test_corrected_arguments_are_checked_and_then_used(runtime, clerk, refunds):
    rt = runtime(clerk, model=ScriptedModel([call("refund", order="7", cents=9999), "done"]))
    (asked,) = (await rt.run("clerk")).approvals

    with pytest.raises(covey.ConfigError, match=r"cents: should be a valid integer.*still waits"):
        await rt.approve(asked.id, arguments={"order": "7", "cents": "lots"})
    await rt.approve(asked.id, arguments={"order": "7", "cents": 50})

    assert refunds == [("7", 50)]


async def test_nobody_is_asked_about_arguments_that_are_wrong(runtime, clerk):
    model = ScriptedModel([call("refund", cents=1), "sorry"])

    assert (await runtime(clerk, model=model).run("clerk")).result == "sorry"
    assert "order: is required" in model.requests[-1].messages[-1].text


async def test_a_gate_returns_who_answered_and_their_data(runtime):
    rt = runtime(gate)
    (asked,) = (await rt.run("gate")).approvals
    assert (asked.kind, asked.question, asked.data) == ("gate", "Send it?", {"to": "u1"})

    outcome = await rt.approve(asked.id, by="ops", note="fine", data={"limit": 5})

    assert covey.Answer(**outcome.result) == covey.Answer(True, "ops", "fine", {"limit": 5})


async def test_a_rejected_gate_rejects_the_run_for_good(runtime):
    @covey.agent
    async def outer(task, ctx):
        await ctx.call("gate")

    rt = runtime(outer, gate)
    outcome = await rt.reject((await rt.run("outer")).approvals[0].id, note="too soon")

    assert outcome.status == "rejected"
    assert outcome.error.message == '"Send it?" was rejected: too soon'
    assert await rt.resume(outcome.run) == outcome


@pytest.mark.parametrize("together", ["gather", "task group"])
async def test_parallel_and_nested_gates_all_ask_before_the_run_is_parked(runtime, together):
    @covey.agent
    async def tree(task, ctx):
        if len(task.prompt) == 2:
            return (await ctx.approve(task.prompt)).note
        calls = [ctx.call("tree", task.prompt + side) for side in "lr"]
        if together == "gather":
            return "".join(each.result for each in await asyncio.gather(*calls))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in calls]
        return "".join(each.result().result for each in tasks)

    rt = runtime(tree)
    outcome = await rt.run("tree")
    assert sorted(each.question for each in outcome.approvals) == ["ll", "lr", "rl", "rr"]
    for asked in outcome.approvals:
        outcome = await rt.approve(asked.id, note=asked.question.upper())

    assert outcome.result == "LLLRRLRR"


@pytest.mark.slow
async def test_an_answer_is_acted_on_though_the_code_is_slow_to_ask_again(runtime):
    sent = []

    @covey.agent
    async def both(task, ctx):
        async def slow():
            await asyncio.sleep(0.3)  # Long enough for a hasty resume to suspend again.
            await ctx.approve("slow")
            await ctx.step("send", sent.append, 1)

        busy = ctx.step("busy", lambda: until(lambda: len(asked) == 2), read_only=True)
        await asyncio.gather(ctx.approve("quick"), slow(), busy)

    rt = runtime(both)
    asked = collect(rt, covey.events.ApprovalAsked)
    _, slow = (await rt.run("both")).approvals
    outcome = await rt.approve(slow.id)

    assert (sent, [each.question for each in outcome.approvals]) == ([1], ["quick"])


async def test_a_tool_that_asks_by_itself_is_not_left_in_doubt(runtime, refunds):
    @covey.tool
    async def refund(ctx: covey.Context) -> str:
        await ctx.approve("Really?")
        refunds.append(1)
        return "refunded"

    model = ScriptedModel([call("refund"), "done"])
    rt = runtime(covey.ModelAgent("clerk", tools=[refund]), model=model, limits={"concurrency": 1})

    assert (await rt.approve((await rt.run("clerk")).approvals[0].id)).result == "done"
    assert refunds == [1]


async def test_an_expired_approval_is_a_no(runtime, clock):
    rt = runtime(gate, clock=clock)
    (asked,) = (await rt.run("gate", input={"expires_in": 3600})).approvals
    clock.skip("1h")

    assert await rt.approvals() == []
    with pytest.raises(covey.ConfigError, match="has expired"):
        await rt.approve(asked.id)
    (outcome,) = await rt.recover()

    assert (outcome.status, outcome.error.message) == (
        "rejected",
        '"Send it?" was not answered in time',
    )


async def test_an_approval_expires_while_a_callback_is_silent(runtime, clerk, refunds, clock):
    async def silent(approval):
        clock.skip("1h")
        await asyncio.Event().wait()

    model = ScriptedModel([call("refund", order="7"), "could not"])
    limits = {"approval_timeout": 3600}
    rt = runtime(clerk, model=model, limits=limits, on_approval=silent, clock=clock)

    assert (await rt.run("clerk")).result == "could not"
    assert "not answered in time" in model.requests[-1].messages[-1].text
    assert refunds == []


@pytest.mark.parametrize(
    ("callback", "status"),
    [
        (lambda _: True, "completed"),
        (lambda _: asyncio.sleep(0.2, True), "completed"),
        (lambda _: covey.Answer(False), "rejected"),
        (lambda _: None, "waiting"),
        (lambda _: "no", "waiting"),
        (lambda _: 1 / 0, "waiting"),
    ],
)
async def test_a_callback_answers_or_leaves_the_run_waiting(runtime, callback, status):
    assert (await runtime(gate, on_approval=callback).run("gate")).status == status


async def test_an_answer_from_elsewhere_reaches_a_run_that_is_still_live(runtime):
    asked = []

    async def dither(approval):
        asked.append(approval)
        await asyncio.sleep(1000)

    handle = await runtime(gate, on_approval=dither).start("gate")
    await until(lambda: asked)

    elsewhere = await runtime(gate).approve(asked[0].id, by="ops")

    assert elsewhere.result["by"] == (await handle).result["by"] == "ops"


async def test_an_answer_that_arrives_while_the_run_is_being_parked_is_not_lost(runtime):
    other = runtime()

    @covey.agent
    async def lingering(task, ctx):
        try:
            return (await ctx.approve("Go on?")).by
        except asyncio.CancelledError:
            await other.approve((await other.approvals())[0].id, by="late", resume=False)
            raise

    assert (await runtime(lingering).run("lingering")).result == "late"


@pytest.mark.slow
async def test_waiting_counts_toward_no_timeout(runtime, clerk):
    model = ScriptedModel([call("refund", order="7"), "done"])
    limits = {"timeout": 1, "call_timeout": 1}
    rt = runtime(clerk, model=model, limits=limits, on_approval=lambda _: asyncio.sleep(1.3, True))

    assert (await rt.run("clerk")).result == "done"


async def test_yes_answers_tools_and_gates_and_is_on_the_record(runtime, clerk, refunds):
    rt = runtime(clerk, gate, model=ScriptedModel([call("refund", order="7"), "done"]), yes=True)

    assert (await rt.run("clerk")).result == "done"
    assert (await rt.run("gate")).result["by"] == "--yes"


async def test_an_approval_of_a_cancelled_run_cannot_be_answered(runtime):
    rt = runtime(gate)
    waiting = await rt.run("gate")
    await rt.cancel(waiting.run)

    assert await rt.approvals() == []
    with pytest.raises(covey.ConfigError, match="was withdrawn"):
        await rt.approve(waiting.approvals[0].id)
    with pytest.raises(covey.ConfigError, match='unknown approval "nope"'):
        await rt.approve("nope")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (lambda rt, asked: rt.reject(asked.id), []),
        (lambda rt, asked: rt.approve(asked.id, arguments={"order": "7"}), [("7", 100)]),
        (lambda rt, asked: rt.resume(asked.run), []),
    ],
)
async def test_a_question_binds_though_todays_policy_would_not_ask(
    runtime, clerk, refunds, answer, expected
):
    model = ScriptedModel([call("refund", order="7", cents=90_000), "done"])
    (asked,) = (await runtime(clerk, model=model).run("clerk")).approvals

    await answer(runtime(clerk, model=model, policy={"allow": ["refund"]}), asked)

    assert refunds == expected


async def test_a_new_answer_is_acted_on_beside_a_repeated_one(runtime):
    @covey.agent
    async def two(task, ctx):
        await asyncio.gather(ctx.approve("a"), ctx.approve("b"))

    rt = runtime(two)
    first, second = (await rt.run("two")).approvals
    await rt.approve(first.id)

    _, outcome = await asyncio.gather(rt.approve(first.id), rt.approve(second.id))

    assert outcome.status == "completed"
    with pytest.raises(covey.ConfigError, match="The first answer stands"):
        await rt.approve(first.id, data="something else")


async def test_more_reads_than_run_at_once_can_all_wait_for_a_person(runtime):
    @covey.tool(read_only=True)
    async def peek(n: int, ctx: covey.Context):
        await ctx.approve(f"Show {n}?")

    model = ScriptedModel([[call("peek", n=n) for n in range(11)]])

    outcome = await runtime(covey.ModelAgent("a", tools=[peek]), model=model).run("a")

    assert len(outcome.approvals) == 11
