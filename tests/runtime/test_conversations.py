import asyncio

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import until

pytestmark = pytest.mark.both_stores

lookup = covey.tool(lambda order: f"order {order} has shipped", name="lookup", read_only=True)
refund = covey.tool(lambda: "refunded", name="refund", approval=True)
clerk = covey.ModelAgent("clerk", tools=[lookup, refund])


def said(model):
    return [(m.role, m.text or m.calls[0].name) for m in model.requests[-1].messages]


async def test_a_turn_sees_the_earlier_ones_with_their_tool_calls(runtime):
    model = ScriptedModel([call("lookup", order=7), "Shipped.", "Welcome.", "Bye."])
    for prompt in ("Where is 7?", "Thanks.", "Bye."):
        await runtime(clerk, model=model).run("clerk", prompt, session="s", user="u1")

    assert said(model) == [
        ("user", "Where is 7?"),
        ("assistant", "lookup"),
        ("tool", "order 7 has shipped"),
        ("assistant", "Shipped."),
        ("user", "Thanks."),
        ("assistant", "Welcome."),
        ("user", "Bye."),
    ]
    turns = await runtime().history("s", user="u1")
    assert [(turn.prompt, turn.result) for turn in turns][:2] == [
        ("Where is 7?", "Shipped."),
        ("Thanks.", "Welcome."),
    ]


async def test_a_conversation_belongs_to_its_user(runtime):
    model = ScriptedModel(lambda _: "Noted.")
    rt = runtime(clerk, model=model)
    await rt.run("clerk", "My address is private.", session="s", user="u1")

    for other in ("u2", None):
        assert await rt.history("s", user=other) == []
        await rt.run("clerk", "What was said?", session="s", user=other)
        assert said(model) == [("user", "What was said?")]


async def test_turns_run_one_at_a_time_and_in_order_across_runtimes(runtime):
    all_started = asyncio.Event()

    @covey.agent
    async def counter(task):
        await all_started.wait()
        return f"{task.prompt} after {len(task.history) // 2}"

    handles = [await runtime(counter).start("counter", name, session="s") for name in "abc"]
    all_started.set()

    assert [(await each).result for each in handles] == ["a after 0", "b after 1", "c after 2"]


async def test_a_waiting_turn_is_pending_to_the_next_and_settled_to_the_one_after(runtime):
    model = ScriptedModel([call("refund"), "Not yet.", "Refunded it.", "Yes."])
    rt = runtime(clerk, model=model)
    waiting = await rt.run("clerk", "Refund me.", session="s")

    assert (await rt.run("clerk", "Done?", session="s")).result == "Not yet."
    assert said(model)[2][1].startswith("Pending: this call is waiting")
    assert [turn.status for turn in await rt.history("s")] == ["waiting", "completed"]

    await rt.approve(waiting.approvals[0].id)
    await rt.run("clerk", "And now?", session="s")
    assert [text for _, text in said(model)] == [
        *("Refund me.", "refund", "refunded", "Refunded it."),
        *("Done?", "Not yet."),
        "And now?",
    ]


async def test_history_stays_valid_after_an_interruption_inside_a_tool(runtime):
    begun = []

    @covey.tool
    async def hang():
        begun.append(1)
        await asyncio.sleep(1000)

    model = ScriptedModel([[call("lookup", order=1), call("hang"), call("hang")], "Sorry."])
    rt = runtime(covey.ModelAgent("clerk", tools=[lookup, hang]), model=model)
    handle = await rt.start("clerk", "Go.", session="s")
    await until(lambda: begun)
    rt.interrupt()
    rt.interrupt()
    await handle

    await rt.run("clerk", "Hello?", session="s")

    assert said(model)[2:] == [
        ("tool", "order 1 has shipped"),
        ("tool", "This call was interrupted, and its outcome is unknown."),
        ("tool", "This call did not run."),
        ("assistant", "[This turn ended interrupted]"),
        ("user", "Hello?"),
    ]


async def test_a_purged_turn_leaves_the_conversation(runtime):
    model = ScriptedModel(lambda _: "Noted.")
    rt = runtime(clerk, model=model)
    first = await rt.run("clerk", "Forget this.", session="s")
    await rt.run("clerk", "Keep this.", session="s")
    await rt.purge(first.run)

    await rt.run("clerk", "Well?", session="s")

    assert [text for _, text in said(model)] == ["Keep this.", "Noted.", "Well?"]


async def test_a_long_conversation_is_summarised_now_and_then_not_on_every_turn(runtime):
    model = ScriptedModel(lambda r: "A summary." if r.instructions else "word " * 200, context=4000)
    rt = runtime(covey.ModelAgent("a"), model=model)

    for number in range(25):
        assert (await rt.run("a", f"Question {number}", session="s")).status == "completed"

    assert 2 <= sum(bool(request.instructions) for request in model.requests) <= 5
    assert max(request.tokens for request in model.requests) < 4000


async def test_what_a_hook_or_a_provider_refused_does_not_come_back_as_history(runtime):
    def answer(request):
        pictures = any(message.files for message in request.messages)
        return covey.ModelError("this model takes no images") if pictures else "Fine."

    @covey.before(action="agent", when=lambda call: "forbidden" in call.task.prompt)
    def guard(call):
        raise covey.Rejected("not that")

    model = ScriptedModel(answer)
    rt = runtime(clerk, model=model, middleware=[guard])
    await rt.run("clerk", "Something forbidden.", session="s")
    await rt.run("clerk", "Look.", files=[covey.File("a.png", b"\x89PNG\r\n")], session="s")

    assert (await rt.run("clerk", "Hello.", session="s")).result == "Fine."
    assert [text for role, text in said(model) if role == "user"] == [
        "[A message that was refused.]",
        "Look.",
        "Hello.",
    ]
