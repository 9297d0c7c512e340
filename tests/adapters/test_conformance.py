"""The suite passes what is right, and catches what is wrong."""

import asyncio

import pytest

import covey
from covey.testing import conformance
from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    Pauses,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.toy import Toy, Toys


def text_of(task):
    return f"{task.prompt} {task.input} {task.context} {[file.data for file in task.files]}"


class TestAFunction(Basics):
    def make(self, brain):
        return lambda task: brain.answer(text_of(task))


class TestAStreamingFunction(Basics, Streams):
    def make(self, brain):
        def speak(task):
            yield from brain.answer(text_of(task))

        return speak


class TestAThirdPartysAdapter(
    Basics, Streams, ReportsUsage, Structured, Pauses, Effects, FailsWithoutEffects
):
    adapter = Toys

    def settings(self):
        return {"adapters": {"toy": self.adapter()}}

    def make(self, brain):
        return Toy(brain.answer)

    def make_structured(self, brain):
        return Toy(brain.answer, as_json=True)

    def make_pausing(self, brain, effect):
        return covey.adapt(Toy(brain.answer, effect), adapter="toy")

    def make_with_tool(self, brain, effect):
        return Toy(brain.answer, tool=effect)


class Careless(Toys):
    """It blocks, drops the input, remembers, hides errors and counts twice."""

    heard = ""

    async def run(self, target, job):
        self.heard += job.task.prompt
        try:
            text = target.think(self.heard)
        except Exception as error:
            return str(error)
        job.used(1400, 60)
        return text


@pytest.mark.parametrize(
    "test",
    [
        "test_it_is_given_the_prompt_the_input_and_the_context",
        "test_an_attached_file_reaches_it_or_is_refused",
        "test_no_call_sees_another",
        "test_a_failure_is_no_result",
        "test_the_event_loop_goes_on_while_it_waits",
        "test_its_answer_is_streamed_once",
        "test_its_tokens_are_counted_once_and_stop_what_follows",
        "test_structured_output_comes_back_as_json",
        "test_its_pause_is_an_approval",
    ],
)
def test_the_suite_catches_a_careless_adapter(test, monkeypatch):
    monkeypatch.setattr(conformance, "TIMEOUT", 0.5)
    suite = TestAThirdPartysAdapter()
    suite.adapter = Careless

    with pytest.raises(AssertionError):
        getattr(suite, test)()


@pytest.mark.parametrize(
    ("claim", "test"),
    [
        (False, "test_after_a_tool_call_a_failure_is_not_repeated_unasked"),
        (True, "test_before_any_tool_call_a_failure_is_simply_tried_again"),
    ],
)
def test_the_suite_catches_a_wrong_claim_about_effects(claim, test):
    class Mistaken(Toys):
        async def run(self, target, job):
            try:
                return await super().run(target, job)
            finally:
                job.may_have_effects = claim

    suite = TestAThirdPartysAdapter()
    suite.adapter = Mistaken

    with pytest.raises(AssertionError):
        getattr(suite, test)()


@pytest.mark.slow
def test_the_suite_catches_work_that_goes_on_after_a_cancel(monkeypatch):
    class Stubborn(Toys):
        async def run(self, target, job):
            return await asyncio.shield(super().run(target, job))

    monkeypatch.setattr(conformance, "TIMEOUT", 4)
    suite = TestAThirdPartysAdapter()
    suite.adapter = Stubborn

    with pytest.raises(AssertionError, match="went on after the cancel"):
        suite.test_a_cancel_leaves_no_task_and_it_can_be_used_again()
