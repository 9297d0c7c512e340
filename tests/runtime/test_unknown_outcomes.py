"""No model, retry or fallback gets round an effect that may have happened."""

import asyncio
import threading

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import until
from tests.support.bank import HANG, Bank, only_question

pytestmark = pytest.mark.both_stores

RETRY = {"max_attempts": 3, "initial_delay": 0}
FAULTS = [
    covey.ToolError("the line dropped", kind="unknown_outcome"),
    TimeoutError(),
    ConnectionResetError(),
]


def clerk(tool, *script):
    return covey.ModelAgent("clerk", tools=[tool], model=ScriptedModel(list(script)))


@pytest.mark.parametrize("fault", FAULTS, ids=repr)
async def test_a_model_hears_nothing_until_a_person_has_settled_the_doubt(runtime, fault):
    bank = Bank(fault)
    rt = runtime(clerk(bank.tool(), call("pay"), lambda r: r.messages[-1].text), yes=True)

    asked = only_question(await rt.run("clerk"))
    outcome = await rt.reject(asked.id, data="payment 8812")

    assert (outcome.result, bank.paid) == ("payment 8812", [5])
    for words in (
        "(approve)",
        "(reject with data)",
        "nobody knows",
        "read_only or idempotent",
    ):
        assert words in asked.question


@pytest.mark.parametrize("rule", [{"retry_policy": RETRY}, {"fallback": {"agent_error": "backup"}}])
async def test_neither_a_retry_nor_a_fallback_nor_a_resume_pays_again(runtime, rule):
    bank = Bank(TimeoutError())
    flow = covey.Sequential("flow", agents=["payer"], **rule)
    rt = runtime(flow, bank.agent(), bank.agent("backup"))

    asked = only_question(await rt.run("flow", id="r"))
    assert only_question(await rt.resume("r")) == asked
    again = only_question(await rt.reject(asked.id))  # Nobody knows, so the step fails.
    assert bank.paid == [5]

    assert ((await rt.approve(again.id)).result, bank.paid) == ("paid", [5, 5])


async def test_a_fallback_asks_even_if_it_pays_in_another_way(runtime):
    card, wire = Bank(TimeoutError()), Bank()
    flow = covey.Sequential("flow", agents=["payer"], fallback={"agent_error": "backup"})
    rt = runtime(flow, card.agent(on_interrupt="report"), wire.agent("backup", name="wire"))

    asked = only_question(await rt.run("flow"))

    assert 'pay({"cents":5}) may or may not have taken effect' in asked.question
    assert (asked.tool, wire.paid) == ("wire", [])


@pytest.mark.parametrize("repeat", [{"cents": 5}, {"cents": "5"}, {}])
async def test_after_a_report_an_equal_call_asks_and_another_does_not(runtime, repeat):
    bank = Bank(TimeoutError())
    script = [call("pay", cents=5), call("pay", cents=6), call("pay", **repeat), "done"]
    rt = runtime(clerk(bank.tool(on_interrupt="report"), *script), yes=True)

    asked = only_question(await rt.run("clerk"))
    assert bank.paid == [5, 6]

    assert ((await rt.approve(asked.id)).result, bank.paid) == ("done", [5, 6, 5])


async def test_a_refused_repeat_fails_and_the_next_one_asks_again(runtime):
    bank = Bank(TimeoutError())
    rt = runtime(clerk(bank.tool(on_interrupt="report"), *[call("pay")] * 3, "done"))

    second = only_question(await rt.reject(only_question(await rt.run("clerk")).id))
    outcome = await rt.reject(second.id, data="it was paid")

    assert (outcome.result, bank.paid) == ("done", [5])


async def test_a_call_whose_result_was_lost_is_not_sent_again_unasked(runtime):
    paid = []
    pay = covey.tool(lambda: paid.append(1) or object(), name="pay")

    only_question(await runtime(clerk(pay, call("pay"), call("pay"))).run("clerk"))

    assert paid == [1]


async def test_an_idempotent_tool_is_repeated_once_and_asks_nobody(runtime):
    bank = Bank(ConnectionResetError())

    outcome = await runtime(bank.agent(idempotent=True)).run("payer")

    assert (outcome.result, bank.paid) == ("paid", [5, 5])


async def test_a_yes_with_data_is_refused_since_it_says_two_things(runtime):
    bank = Bank(TimeoutError())
    rt = runtime(bank.agent())
    asked = only_question(await rt.run("payer"))

    with pytest.raises(covey.ConfigError, match="runs pay again, so it takes no data"):
        await rt.approve(asked.id, data="payment 8812")

    assert (await rt.approvals(), bank.paid) == ([asked], [5])


def timed(bank, backup, **rule):
    step = {"agent": bank.agent(), "timeout": 0.5}
    return covey.Sequential(
        "flow", agents=[step], **rule or {"fallback": {"agent_timeout": backup}}
    )


@pytest.mark.parametrize("fallback", ["backup", "skip_agent"])
async def test_a_timeout_that_cuts_a_payment_short_asks_before_any_fallback(runtime, fallback):
    bank, other = Bank(HANG), Bank()
    rt = runtime(timed(bank, fallback), other.agent("backup", name="wire"), yes=True)

    asked = only_question(await rt.run("flow", id="r"))
    assert (asked.tool, asked.data, asked.agent) == ("pay", {"cents": 5}, "payer")
    assert only_question(await rt.resume("r")) == asked
    outcome = await rt.reject(asked.id, data="payment 8812")

    assert (outcome.result, outcome.detours) == ("payment 8812", [])
    assert (bank.paid, other.paid) == ([5], [])


async def test_the_fallback_takes_over_once_a_person_says_that_nothing_was_paid(runtime):
    bank, other = Bank(HANG), Bank()
    rt = runtime(timed(bank, "backup"), other.agent("backup"))

    outcome = await rt.approve(only_question(await rt.run("flow")).id)

    assert (outcome.result, bank.paid, other.paid) == ("paid", [5], [5])
    assert outcome.detours[0].reason == '"payer" reached its timeout of 0.5 s'


async def test_the_timeout_of_a_branch_asks_too(runtime):
    bank = Bank(HANG)
    branches = {"a": {"agents": [bank.agent()], "timeout": 0.5}}
    flow = covey.Parallel("flow", branches=branches, fallback={"agent_timeout": "backup"})
    rt = runtime(flow, bank.agent("backup"))

    outcome = await rt.reject(only_question(await rt.run("flow")).id, data="payment 8812")

    assert (outcome.result, bank.paid) == ({"a": "payment 8812"}, [5])


async def test_code_that_cancels_a_payment_cannot_pay_in_another_way_unasked(runtime):
    card, wire = Bank(HANG), Bank()

    async def payer(task, ctx):
        try:
            return await asyncio.wait_for(ctx.step("card", card.pay), 0.5)
        except TimeoutError:
            return await ctx.step("wire", wire.pay)

    rt = runtime(payer)
    asked = only_question(await rt.run("payer"))
    assert wire.paid == []

    assert ((await rt.approve(asked.id)).result, card.paid, wire.paid) == ("paid", [5], [5])


class SlowBank:
    """Blocks its thread until covey says that it waits for the result."""

    def __init__(self, caplog, error=None):
        self.paid, self._caplog, self._error = [], caplog, error
        self.release = threading.Event()

    def pay(self) -> str:
        self.paid.append(5)
        while not (self.release.wait(0.005) or "its result is awaited" in self._caplog.text):
            pass
        if self._error:
            raise self._error
        return "paid late"


@pytest.mark.parametrize("choice", ["ask", "retry", "report"])
async def test_a_blocking_call_that_outlives_its_timeout_is_waited_for(runtime, caplog, choice):
    bank = SlowBank(caplog)
    tool = covey.tool(bank.pay, timeout=0.2, on_interrupt=choice)

    outcome = await runtime(clerk(tool, call("pay"), lambda r: r.messages[-1].text)).run("clerk")

    assert (outcome.result, bank.paid) == ("paid late", [5])


@pytest.mark.parametrize(("error", "status"), [(KeyError(), "failed"), (TimeoutError(), "waiting")])
async def test_its_late_error_counts_like_any_other(runtime, caplog, error, status):
    bank = SlowBank(caplog, error)

    async def payer(task, ctx):
        await ctx.step("pay", bank.pay, timeout=0.2)

    assert (await runtime(payer).run("payer")).status == status


async def test_a_resume_in_the_same_process_waits_for_the_thread(runtime, caplog):
    bank = SlowBank(caplog)

    async def payer(task, ctx):
        return await ctx.step("pay", bank.pay)

    first = runtime(payer)
    handle = await first.start("payer")
    await until(lambda: bank.paid)
    first.interrupt()
    first.interrupt()
    await handle

    assert ((await runtime(payer).resume(handle.id)).result, bank.paid) == ("paid late", [5])


async def test_a_fallback_asks_after_a_payment_that_finished_late(runtime, caplog):
    bank, other = SlowBank(caplog), Bank()

    async def payer(task, ctx):
        return await ctx.step("card", bank.pay)

    step = {"agent": payer, "timeout": 0.5}
    flow = covey.Sequential("flow", agents=[step], fallback={"agent_timeout": "backup"})
    asked = only_question(await runtime(flow, other.agent("backup")).run("flow"))

    assert ("card has already taken effect" in asked.question, other.paid) == (True, [])


def clumsy(bank, result=None):
    """Pays, and then fails or returns `result`."""
    tool = bank.tool()

    async def payer(task, ctx):
        await ctx.call_tool(tool, {"cents": 5})
        return result or 1 / 0

    return payer


@pytest.mark.parametrize(
    ("rule", "result"),
    [
        ({"fallback": {"agent_error": "backup"}}, None),
        ({"handoff_validation": True, "retry_policy": RETRY}, {"confidence": 0.1}),
    ],
    ids=["fallback", "second round"],
)
async def test_whatever_replaces_a_step_asks_before_it_repeats_its_payment(runtime, rule, result):
    bank = Bank()
    flow = covey.Sequential("flow", agents=[clumsy(bank, result)], **rule)

    asked = only_question(await runtime(flow, bank.agent("backup")).run("flow"))

    assert "pay has already taken effect in step flow/payer/" in asked.question
    assert bank.paid == [5]


async def test_a_model_that_delegates_again_does_not_pay_again(runtime):
    bank = Bank()
    script = [call("delegate", agent="payer", prompt=text) for text in ("Pay.", "Please pay.")]
    boss = covey.ModelAgent("boss", agents=["payer"], model=ScriptedModel(script))

    only_question(await runtime(boss, clumsy(bank)).run("boss"))

    assert bank.paid == [5]


async def test_equal_calls_for_other_items_are_other_work(runtime):
    bank = Bank()
    keys = {"concurrency": 1, "fallback": {"agent_error": "skip_agent"}}
    flow = covey.FanOut("flow", items="input.items", agent=clumsy(bank), **keys)

    outcome = await runtime(flow).run("flow", input={"items": [1, 2, 3]})

    assert (outcome.status, bank.paid) == ("completed", [5, 5, 5])


async def test_a_model_may_repeat_a_call_that_it_saw_succeed(runtime):
    bank = Bank()

    outcome = await runtime(clerk(bank.tool(), call("pay"), call("pay"), "done")).run("clerk")

    assert (outcome.result, bank.paid) == ("done", [5, 5])


async def test_a_step_whose_name_only_extends_anothers_is_no_fallback(runtime):
    bank = Bank()
    steps = [{"agent": "payer", "name": name} for name in ("example.com", "example.com.au")]

    outcome = await runtime(covey.Sequential("flow", agents=steps), bank.agent()).run("flow")

    assert (outcome.status, bank.paid) == ("completed", [5, 5])


@pytest.mark.parametrize("choice", ["ask", "report"])
async def test_a_later_turn_asks_before_it_repeats_the_call(runtime, choice):
    bank = Bank(TimeoutError())

    def reply(request):
        return call("pay") if request.messages[-1].text == "Pay." else "OK."

    tools = [bank.tool(on_interrupt=choice)]
    rt = runtime(covey.ModelAgent("clerk", tools=tools, model=ScriptedModel(reply)))
    for prompt in ("Pay.", "Hello?"):
        await rt.run("clerk", prompt, session="s")

    asked = only_question(await rt.run("clerk", "Pay.", session="s"))
    assert bank.paid == [5]

    await rt.approve(asked.id)
    assert ((await rt.run("clerk", "Pay.", session="s")).status, bank.paid) == (
        "completed",
        [5] * 3,
    )


async def test_a_turn_forgets_a_doubt_that_has_since_been_settled(runtime):
    bank = Bank(TimeoutError())
    rt = runtime(clerk(bank.tool(), call("pay"), "Hello.", "Paid.", call("pay"), "Paid again."))
    asked = only_question(await rt.run("clerk", "Pay.", session="s"))
    await rt.run("clerk", "Hello?", session="s")
    await rt.reject(asked.id, data="paid")

    assert (await rt.run("clerk", "Pay once more.", session="s")).result == "Paid again."


async def test_a_fork_does_not_get_round_an_open_question(runtime):
    bank = Bank(TimeoutError())
    rt = runtime(bank.agent())
    asked = only_question(await rt.run("payer"))

    again = only_question(await rt.fork(asked.run, asked.step))

    assert (f"in step {asked.run}/{asked.step}" in again.question, bank.paid) == (True, [5])


async def test_a_secret_that_a_hook_adds_does_not_hide_a_duplicate(runtime):
    paid = []
    pay = covey.tool(lambda key="": paid.append(key), name="pay")
    sign = covey.before(lambda call: call.replace(arguments={"key": "sk-12345678"}), tool="pay")

    async def payer(task, ctx):
        await ctx.call_tool(pay)
        raise OSError("no receipt")

    flow = covey.Sequential("flow", agents=[payer], fallback={"agent_error": payer})
    only_question(await runtime(flow, middleware=[sign], secrets=["sk-12345678"]).run("flow"))

    assert paid == ["sk-12345678"]
