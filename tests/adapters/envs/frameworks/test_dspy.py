import asyncio
import json
import threading

import dspy
import pytest

from covey.testing.conformance import Basics, Effects, FailsWithoutEffects, ReportsUsage, Structured
from tests.adapters.envs.frameworks.common import MODEL, Report, Usual, picture, said, team
from tests.adapters.support import Emulated, asks_before_repeating
from tests.emulator import Fail, Say

pytestmark = pytest.mark.framework


def fields(**values):
    return "\n".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def with_model(module):
    module.set_lm(dspy.LM(f"openai/{MODEL}", cache=False, num_retries=0))
    return module


class Answers:
    def say(self, seen, text):
        if text.startswith("{"):
            city, scores = json.loads(text).values()
            text = fields(city=city, scores="".join(fields(item=each) for each in scores))
        return Say(fields(plan="Hm.") * ("<plan>" in said(seen)) + fields(answer=text))


class Chat(dspy.Signature):
    history: dspy.History = dspy.InputField()
    photo: dspy.Image = dspy.InputField()
    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


class Scores(dspy.Signature):
    question: str = dspy.InputField()
    answer: Report = dspy.OutputField()


class Blocking(dspy.Module):
    def __init__(self, times=1):
        self.solve, self.times = dspy.Predict("question -> answer"), times
        self.ended = threading.Event()

    def forward(self, problem):
        try:
            return [self.solve(question=problem) for _ in range(self.times)][-1]
        finally:
            self.ended.set()


class TestABuiltInModule(Answers, Usual, Basics, ReportsUsage, Structured, FailsWithoutEffects):
    manual = "DSPy", "solver"

    def make(self, brain):
        return with_model(dspy.ChainOfThought("question -> answer"))

    def make_chatty(self):
        return with_model(dspy.Predict(Chat))

    def make_structured(self, brain):
        return with_model(dspy.Predict(Scores))


class TestABlockingModule(Answers, Emulated, Basics, ReportsUsage, Effects):
    def make(self, brain):
        return with_model(Blocking())

    def make_with_tool(self, brain, effect):
        class Pushing(Blocking):
            def forward(self, problem):
                effect()
                return super().forward(problem)

        return with_model(Pushing())


async def test_fields_are_filled_by_name_and_the_last_gets_the_rest(runtime, emulator):
    module = with_model(dspy.Predict("passage, question -> answer, sure: bool"))
    emulator.script(fields(answer="Yes.", sure=True))

    outcome = await team(runtime, module).run("it", "Wet?", input={"passage": "Rain.", "n": 1})

    assert outcome.result == {"answer": "Yes.", "sure": True}
    passage, question = emulator.requests[0].messages[-1].text.split("<question>")[:2]
    assert "Rain." in passage
    assert [word in question for word in ("Rain.", '{"n":1}', "Wet?")] == [False, True, True]
    assert module.history == []


async def test_two_fields_with_no_value_are_named(runtime):
    module = with_model(dspy.Predict("passage, question -> answer"))

    error = (await team(runtime, module).run("it", "Wet?")).error

    assert error.kind == "input"
    assert "passage, question" in error.message


async def test_react_gives_its_answer_without_its_working(runtime, emulator):
    def look() -> str:
        return "Nothing."

    emulator.script(Say(calls=[("look", {})]), Say(calls=[("submit", {"answer": "42"})]))

    outcome = await team(runtime, with_model(dspy.ReAct("question -> answer", [look]))).run("it")

    assert (outcome.result, outcome.error) == ("42", None)


async def test_a_modules_own_tracking_hides_no_usage(runtime, emulator):
    class Tracks(Blocking):
        def forward(self, problem):
            with dspy.track_usage():
                return super().forward(problem)

    emulator.script(Say(fields(answer="42"), usage=(10, 1)))

    assert (await team(runtime, with_model(Tracks())).run("it")).usage.input_tokens == 10


async def test_a_cancelled_thread_makes_no_further_call(runtime, emulator):
    module, asked, go = with_model(Blocking(times=3)), threading.Event(), threading.Event()
    emulator.respond = lambda seen: asked.set() or (go.wait(60) and fields(answer="42"))
    covey = team(runtime, module)
    running = await covey.start("it", "Go.")
    await asyncio.to_thread(asked.wait, 60)

    await covey.cancel(running.id)
    await running
    go.set()

    assert await asyncio.to_thread(module.ended.wait, 60)
    assert len(emulator.requests) == 1


@pytest.mark.parametrize("calls_a_tool", [False, True])
async def test_react_is_in_doubt_once_a_tool_has_started(runtime, emulator, calls_a_tool):
    pushes = []
    step = Say(fields(next_thought="Hm."), calls=[("push", {})])
    emulator.script(*[step] * calls_a_tool)
    emulator.respond = lambda seen: Fail(400)
    module = dspy.ReAct("question -> answer", [dspy.Tool(lambda: pushes.append(1), name="push")])

    assert await asks_before_repeating(team(runtime, with_model(module))) is calls_a_tool
    assert len(pushes) == calls_a_tool


async def test_an_image_without_a_field_fails_the_call(runtime):
    covey = team(runtime, with_model(dspy.Predict("question -> answer")))

    assert "the file dot.png" in (await covey.run("it", "Go.", files=[picture()])).error.message
