import itertools

import pytest

import covey
from tests.emulator import Say
from tests.teams.support import FORMATS, THINKS_ON_A_BUDGET, agent, completed, results, speaker

WINDOW = 8000
ROUNDS = 60
TASK = "Read every chapter, and say how the book ends."
READER = agent("reader", tools=["chapter"], thinking=1024, max_output=2000)
THINKERS = [*FORMATS.values(), THINKS_ON_A_BUDGET]


@covey.tool(read_only=True)
def chapter(number: int) -> str:
    return f"Chapter {number}. " + "The story goes on. " * 40


def reading():
    numbers = itertools.count(1)

    def respond(seen):
        if speaker(seen) != "reader":
            return "So far, the story went on."
        if (number := next(numbers)) > ROUNDS:
            return "Happily."
        thinks = seen.api != "anthropic" or "thinking" in seen.body
        return Say(thinking=f"On to {number}." * thinks, calls=[("chapter", {"number": number})])

    return respond


def assert_nothing_was_lost(emulator):
    turns = [seen for seen in emulator.requests if speaker(seen) == "reader"]
    assert all(TASK in seen.messages[0].text for seen in turns)
    latest = [results(seen)[-1].text.partition(".")[0] for seen in turns[1:]]
    assert latest == [f"Chapter {number}" for number in range(1, ROUNDS + 1)]
    assert "So far, the story went on." in turns[-1].messages[0].text


@pytest.mark.parametrize("model", THINKERS)
async def test_a_long_task_is_compacted_before_it_outgrows_the_window(load, emulator, model):
    emulator.window, emulator.respond = WINDOW, reading()
    runtime = load(model, READER, context=WINDOW, tools=[chapter])

    assert completed(await runtime.run("reader", TASK)) == "Happily."

    assert_nothing_was_lost(emulator)


@pytest.mark.parametrize("model", THINKERS)
async def test_a_window_smaller_than_was_thought_costs_one_refused_request(load, emulator, model):
    emulator.window, emulator.respond = WINDOW, reading()

    outcome = await load(model, READER, tools=[chapter]).run("reader", TASK)

    assert completed(outcome) == "Happily."
    assert str(WINDOW) in emulator.refusals.pop()
    assert_nothing_was_lost(emulator)


@pytest.mark.parametrize("context", [WINDOW, None], ids=["known", "unknown"])
async def test_instructions_that_cannot_fit_give_one_clear_error(load, emulator, model, context):
    emulator.window = WINDOW
    runtime = load(model, agent("reader", "Mind this. " * 10_000), context=context)

    outcome = await runtime.run("reader", TASK)

    assert (outcome.status, outcome.error.kind) == ("failed", "context")
    assert "do not fit the context window" in outcome.error.message
    if context is None:
        assert str(WINDOW) in emulator.refusals.pop()
