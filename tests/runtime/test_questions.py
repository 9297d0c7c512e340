"""Questions for the user, and steering."""

import asyncio
from dataclasses import replace

import pytest
from pydantic import BaseModel

import covey
from covey import events
from covey.execution.screening import REFUSED_MESSAGE
from covey.testing import ScriptedModel, call

pytestmark = pytest.mark.both_stores

SESSION = {"session": "s", "user": "u1"}


def texts(request):
    return [each.text for each in request.messages]


def clerk():
    def reply(request):
        last = request.messages[-1]
        if last.text == "Refund it.":
            return call("ask_user", question="Which order?", options=["7", "8"])
        return f"Heard: {' | '.join(filter(None, texts(request)))}"

    return covey.ModelAgent("clerk", model=ScriptedModel(reply), tools=["ask_user"])


async def test_the_sessions_next_message_answers_and_the_same_run_goes_on(runtime):
    asked = await runtime(clerk(), yes=True).run("clerk", "Refund it.", id="m1", **SESSION)
    (wait,) = asked.to_json()["waits"]
    assert (wait["kind"], wait["question"], wait["options"]) == (
        "question",
        "Which order?",
        ("7", "8"),
    )

    rt = runtime(clerk(), yes=True)
    assert await rt.approvals() == []
    with pytest.raises(covey.ConfigError, match="unknown approval"):
        await rt.approve(wait["id"])
    with pytest.raises(covey.ConfigError, match="covey's own"):
        await rt.signal("m1", "covey:answer", {"prompt": "9"})
    assert (await rt.run("clerk", "Refund it.", id="m1", **SESSION)).status == "waiting"
    assert (await rt.run("clerk", "Hi.", session="s", user="u2")).run != "m1"

    done = await rt.run("clerk", "7", id="m2", **SESSION)
    assert (done.run, done.result) == ("m1", "Heard: Refund it. | 7")
    assert await rt.run("clerk", "7", id="m2", **SESSION) == done
    assert "Refund it. | 7 | Heard" in (await rt.run("clerk", "Thanks.", **SESSION)).result
    assert len(await rt.history(**SESSION)) == 2


async def test_of_two_messages_at_once_one_answers_and_one_is_a_turn(runtime):
    await runtime(clerk()).run("clerk", "Refund it.", id="m1", **SESSION)
    both = await asyncio.gather(*(runtime(clerk()).run("clerk", m, **SESSION) for m in "78"))
    assert sorted((each.run == "m1", each.status) for each in both) == [
        (False, "completed"),
        (True, "completed"),
    ]


async def test_a_message_answers_no_approval(runtime):
    async def gate(task, ctx):
        return task.prompt if task.history else await ctx.approve("Pay?")

    rt = runtime(gate)
    await rt.run("gate", "Pay.", **SESSION)
    assert (await rt.run("gate", "yes", **SESSION)).result == "yes"
    assert len(await rt.approvals()) == 1


class Size(BaseModel):
    size: int


async def test_an_answer_that_does_not_fit_gets_the_question_again(runtime):
    async def form(task, ctx):
        if task.history:
            return [each.text for each in task.history]
        return [(await ctx.ask("Size?", schema=Size)).size, await ctx.ask("Wrap it?", schema=bool)]

    rt = runtime(form)
    run = (await rt.run("form", "Shoes.", **SESSION)).run
    (again,) = (await rt.answer(run, "large")).questions
    assert (again.question, "integer" in again.problem) == ("Size?", True)
    await rt.answer(run, "42")
    assert (await rt.run("form", "yes", **SESSION)).result == [42, True]
    with pytest.raises(covey.ConfigError, match="no open question"):
        await rt.answer(run, "no")
    heard = (await rt.run("form", "And?", **SESSION)).result
    assert heard[:5] == ["Shoes.", "Size?", '{"size":42}', "Wrap it?", "true"]


async def test_all_tools_does_not_include_asking(runtime):
    model = ScriptedModel(["Hi."])
    await runtime(covey.ModelAgent("a", model=model, tools=["*"])).run("a")
    assert "ask_user" not in [each.name for each in model.requests[0].tools]


class Worker:
    """Its model calls a tool that needs an approval if asked to, and then reports what it heard."""

    def __init__(self):
        self.thinking, self.go_on = asyncio.Event(), asyncio.Event()
        self.go_on.set()

    def agent(self, **options):
        async def reply(request):
            self.thinking.set()
            await self.go_on.wait()
            return call("work") if texts(request) == ["Work."] else " | ".join(texts(request))

        work = covey.tool(lambda: "ok", name="work", approval=True)
        return covey.ModelAgent("a", model=ScriptedModel(reply), tools=[work], **options)


async def test_steering_reaches_the_next_call_once_across_processes(runtime):
    worker = Worker()
    waiting = await runtime(worker.agent()).run("a", "Work.")
    for _ in range(2):
        await runtime().steer(waiting.run, "Be brief.", id="1")
    await runtime(worker.agent()).resume(waiting.run)
    rt = runtime(worker.agent())
    done = await rt.approve(waiting.approvals[0].id)

    assert (done.result, done.next_turn) == ("Work. |  | ok | Be brief.", None)
    assert (await rt.replay(done.run)).differences == []
    with pytest.raises(covey.ConfigError, match="has ended"):
        await rt.steer(done.run, "More.")


async def test_a_message_during_the_last_call_gets_another_call(runtime):
    worker = Worker()
    worker.go_on.clear()
    handle = await runtime(worker.agent()).start("a", "Hi.")
    await worker.thinking.wait()
    await runtime().steer(handle.id, "In French.")
    worker.go_on.set()
    assert (await handle).result == "Hi. | Hi. | In French."


@pytest.mark.parametrize("session", ["s", None])
async def test_a_message_after_the_last_call_begins_the_next_turn(runtime, session):
    @covey.after(action="agent", watch=True)
    async def late(call, _):
        if call.task.prompt == "Hi.":
            await runtime().steer(call.ctx.run, "And bye.")

    rt = runtime(Worker().agent(), middleware=[late])
    first = await rt.run("a", "Hi.", session=session)
    assert first.result == "Hi."
    assert (await rt.resume(first.next_turn)).result == "Hi. | Hi. | And bye."


async def test_following_replays_and_goes_on_through_a_wait(runtime):
    worker = Worker()
    waiting = await runtime(worker.agent()).run("a", "Work.")
    seen = []
    async for event in runtime().follow(waiting.run, after=2):
        seen.append(event)
        if isinstance(event, events.RunEnded) and event.outcome.status == "waiting":
            await runtime(worker.agent()).approve(waiting.approvals[0].id)
    assert seen == (await runtime().events(waiting.run))[2:]
    assert seen[-1].outcome.status == "completed"


@covey.before(action="agent")
def guard(call):
    if "DROP" in call.task.prompt:
        raise covey.Rejected("not here")
    return call.replace(task=replace(call.task, prompt=call.task.prompt.replace("4111", "CARD")))


async def test_an_answer_passes_the_hooks_that_a_prompt_passes(runtime):
    rt = runtime(clerk(), middleware=[guard])
    await rt.run("clerk", "Refund it.", **SESSION)

    again = await rt.run("clerk", "DROP it", **SESSION)
    assert again.waits[0].question.problem == "not here"
    done = await rt.run("clerk", "Card 4111", **SESSION)
    assert done.result == "Heard: Refund it. | Card CARD"
    later = await rt.run("clerk", "Thanks.", **SESSION)
    assert "4111" not in later.result
    assert "DROP" not in later.result


async def test_steering_passes_the_hooks_that_a_prompt_passes(runtime):
    rt = runtime(Worker().agent(), middleware=[guard])
    waiting = await rt.run("a", "Work.")
    await rt.steer(waiting.run, "DROP it")
    await rt.steer(waiting.run, "Card 4111")

    done = await rt.approve(waiting.approvals[0].id)
    assert done.result == f"Work. |  | ok | {REFUSED_MESSAGE} | Card CARD"


async def test_another_message_under_an_answers_id_is_refused(runtime):
    rt = runtime(clerk())
    await rt.run("clerk", "Refund it.", **SESSION)
    done = await rt.run("clerk", "7", id="m2", **SESSION)

    assert (await rt.run("clerk", "7", id="m2", **SESSION)).result == done.result
    with pytest.raises(covey.ConfigError, match="already used for another answer"):
        await rt.run("clerk", "8", id="m2", **SESSION)


async def test_late_steering_does_not_repeat_a_functions_effects(runtime):
    paid = []

    @covey.agent
    async def pay(task, ctx):
        await ctx.step("pay", lambda: paid.append(task.prompt))
        await ctx.ask("Anything else?")

    rt = runtime(pay)
    asked = await rt.run("pay", "Order 7", **SESSION)
    await rt.steer(asked.run, "Be quick.")
    done = await rt.run("pay", "No.", **SESSION)

    assert (done.status, done.next_turn, paid) == ("completed", None, ["Order 7"])
    assert len(await rt.runs()) == 1


async def test_late_steering_does_not_repeat_a_workflows_effects(runtime):
    paid = []

    @covey.agent
    async def pay(task, ctx):
        await rt.steer("r", "Be quick.")
        await ctx.step("pay", lambda: paid.append(task.prompt))

    rt = runtime(pay, covey.Sequential("w", steps=["pay"]))
    done = await rt.run("w", "Order 7", id="r", **SESSION)
    assert (done.status, done.next_turn, paid) == ("completed", None, ["Order 7"])


async def test_steering_that_began_no_turn_reaches_the_sessions_next_turn_once(runtime):
    @covey.agent
    async def pay(task, ctx):
        await rt.steer("r", "Be quick.")
        await ctx.step("pay", lambda: None)

    rt = runtime(pay, clerk())
    await rt.run("pay", "Order 7", id="r", **SESSION)
    assert (await rt.run("clerk", "Done?", **SESSION)).result.endswith("Done? | Be quick.")
    assert (await rt.run("clerk", "Bye.", **SESSION)).result.endswith("Be quick. | Bye.")
