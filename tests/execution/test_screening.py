"""What a hook refused or masked stays so."""

import asyncio
from dataclasses import replace

import pytest

import covey
from covey.events import TextDelta
from covey.testing import ScriptedModel, call
from tests.support import covey_command, write_files

CARD = "4111111111111111"
ANSWER = f"Your card is {CARD}."


def refuse(call, result):
    if CARD in repr(result):
        raise covey.Rejected("a card number")


def mask(call, result):
    if call.action != "model":
        return result.replace(CARD, "****")
    return replace(result, message=replace(result.message, text=mask_text(result.message.text)))


def mask_text(text):
    return text.replace(CARD, "****")


async def refusing_middleware(call, proceed):
    result = await proceed(call)
    return refuse(call, result) or result if call.action == "agent" else result


def team(runtime, hook, *script):
    model = ScriptedModel([*script, "Goodbye."])
    flow = covey.Sequential("flow", agents=["clerk"])
    rt = runtime(covey.ModelAgent("clerk"), flow, model=model, middleware=[hook])
    return rt, model


def streamed(events):
    return "".join(each.text for each in events if isinstance(each, TextDelta))


@pytest.mark.parametrize(
    ("root", "hook"),
    [
        ("clerk", covey.after(refuse, action="agent")),
        ("clerk", covey.after(refuse, action="model")),
        ("clerk", refusing_middleware),
        ("flow", covey.after(refuse, action="agent", agent="clerk")),
        ("flow", covey.after(refuse, action="agent", agent="flow")),
    ],
    ids=["agent", "model", "middleware", "a workflow's step", "a workflow"],
)
async def test_a_refused_answer_is_nowhere_and_the_question_stays(runtime, root, hook):
    rt, model = team(runtime, hook, ANSWER)

    events = [each async for each in rt.stream(root, "Which card?", session="s")]
    await rt.run("clerk", "Thanks.", session="s")

    outcome, turns = events[-1].outcome, await rt.history("s")
    assert (outcome.status, outcome.result) == ("rejected", None)
    assert CARD not in repr([events, turns, model.requests[-1]])
    assert [each.text for each in model.requests[-1].messages] == [
        "Which card?",
        "[This turn ended rejected: a card number]",
        "Thanks.",
    ]


@pytest.mark.parametrize("action", ["agent", "model"])
async def test_a_changed_answer_is_the_one_that_is_streamed_and_remembered(runtime, action):
    rt, model = team(runtime, covey.after(mask, action=action), ANSWER)

    events = [each async for each in rt.stream("clerk", "Which card?", session="s")]
    await rt.run("clerk", "Thanks.", session="s")

    shown = [streamed(events), events[-1].outcome.result, model.requests[-1].messages[1].text]
    assert (shown, CARD in repr(events)) == (["Your card is ****."] * 3, False)


async def test_a_generators_text_waits_for_the_hook_too(runtime):
    def talker():
        yield "Your card is "
        yield CARD

    rt = runtime(talker, middleware=[covey.after(mask)])

    assert streamed([each async for each in rt.stream("talker")]) == "Your card is ****"


async def test_an_unfinished_answer_that_no_hook_has_seen_is_not_shown(runtime):
    reply = covey.Reply(covey.Message("assistant", ANSWER), stop="length")
    rt, _ = team(runtime, covey.after(refuse, action="agent"), reply)

    outcome = await rt.run("clerk")

    assert (outcome.error.kind, outcome.result) == ("max_output", None)


async def test_a_model_that_delegates_is_not_told_what_was_refused(runtime):
    model = ScriptedModel([call("delegate", agent="clerk", prompt="Card?"), ANSWER, "Sorry."])
    agents = covey.ModelAgent("boss", agents=["clerk"]), covey.ModelAgent("clerk")
    hook = covey.after(refuse, action="agent", agent="clerk")

    await runtime(*agents, model=model, middleware=[hook]).run("boss")

    assert model.requests[-1].messages[-1].text == 'Error: "clerk" was rejected: a card number'


@pytest.mark.parametrize("kind", ["hook", "middleware", "another agent's hook"])
async def test_a_watcher_holds_nothing_back(runtime, kind):
    heard = asyncio.Event()

    async def talker():
        yield "one "
        await heard.wait()
        yield "two"

    async def meddle(call, proceed):
        await proceed(call)
        return "ignored"

    rt = runtime(talker)
    if kind == "middleware":
        rt.use(meddle, watch=True)
    else:
        options = {"watch": True} if kind == "hook" else {"agent": "other"}
        rt.use(covey.after(lambda call, result: "ignored", **options))
    rt.subscribe(lambda event: isinstance(event, TextDelta) and heard.set())

    assert (await rt.run("talker")).result == "one two"


async def test_a_masked_message_is_the_one_in_the_history_and_the_title(runtime):
    def masking(call):
        return call.replace(task=replace(call.task, prompt=mask_text(call.task.prompt)))

    rt, model = team(runtime, covey.before(masking, action="agent"), "Noted.")

    await rt.run("clerk", f"It is {CARD}.", session="s")
    await rt.run("clerk", "Thanks.", session="s")

    shown = [(await rt.history("s"))[0].prompt, (await rt.runs())[1].title]
    assert [*shown, model.requests[-1].messages[0].text] == ["It is ****."] * 3


@pytest.mark.parametrize("action", ["agent", "model"])
async def test_a_refused_message_is_in_neither(runtime, action):
    rt, model = team(runtime, covey.before(lambda call: refuse(call, call), action=action))

    await rt.run("clerk", f"It is {CARD}.", session="s")
    await rt.run("clerk", "Thanks.", session="s")

    shown = [(await rt.history("s"))[0].prompt, (await rt.runs())[1].title]
    assert [*shown, model.requests[-1].messages[0].text] == ["[A message that was refused.]"] * 3


@pytest.mark.slow
def test_the_command_prints_no_refused_answer(tmp_path):
    code = f"""
        import covey
        from covey.testing import ScriptedModel

        clerk = covey.ModelAgent("clerk", model=ScriptedModel(["{ANSWER}"]))

        @covey.after(action="agent")
        def no_cards(call, result):
            raise covey.Rejected("a card number")
    """
    write_files(tmp_path, {"agents/clerk.py": code})

    runs = [("run", "clerk", "Card?", "--id", "r", "-v"), ("show", "r"), ("show", "r", "turn-1")]
    done = [covey_command(tmp_path, *words) for words in runs]

    assert [each.returncode for each in done] == [4, 0, 0]
    assert CARD not in repr(done)


async def test_a_message_that_a_steps_hook_masked_stays_masked(runtime):
    def masking(call):
        return call.replace(task=replace(call.task, prompt=mask_text(call.task.prompt)))

    rt, model = team(runtime, covey.before(masking, action="agent", agent="clerk"), "Noted.")

    await rt.run("flow", f"It is {CARD}.", session="s")
    await rt.run("flow", "Thanks.", session="s")

    assert model.requests[-1].messages[0].text == "It is ****."
    assert CARD not in repr([await rt.history("s"), await rt.runs()])


async def test_a_message_is_hidden_until_a_broken_hook_has_passed_it(runtime):
    faults = [OSError("the filter is down")]

    def check(call):
        if faults:
            raise faults.pop()

    rt, _ = team(runtime, covey.before(check, action="agent"))

    failed = await rt.run("clerk", "Hello.", session="s")
    assert (await rt.history("s"))[0].prompt == "[A message that was refused.]"
    await rt.resume(failed.run)

    assert [(await rt.history("s"))[0].prompt, (await rt.runs())[0].title] == ["Hello."] * 2


@pytest.mark.parametrize("watch", [False, True])
async def test_what_a_refused_agent_said_beside_its_calls_is_not_used_again(runtime, watch):
    aside = covey.Message("assistant", ANSWER, calls=(call("ping"),))
    model = ScriptedModel([covey.Reply(aside), ANSWER, "Goodbye."])
    clerk = covey.ModelAgent("clerk", tools=[covey.tool(lambda: "pong", name="ping")])
    rt = runtime(clerk, model=model, middleware=[covey.after(refuse, action="agent", watch=watch)])

    await rt.run("clerk", "Which card?", session="s")
    await rt.run("clerk", "Thanks.", session="s")

    assert [each.text for each in model.requests[-1].messages[:3]] == ["Which card?", "", "pong"]
    assert CARD not in repr(model.requests[-1])
