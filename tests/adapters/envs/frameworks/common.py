"""What these adapters share beyond the conformance suite."""

from io import BytesIO

from PIL import Image
from pydantic import BaseModel

import covey
from covey.testing.conformance import Brain
from covey.types.messages import File
from tests.adapters.support import Emulated, snippet
from tests.emulator import Say

MODEL = "gpt-4o"
WITHOUT_PDFS = ("AutoGen", "DSPy", "smolagents")


class Report(BaseModel):
    city: str
    scores: list[float]


def picture():
    data = BytesIO()
    Image.new("RGB", (8, 8)).save(data, "PNG")
    return File("dot.png", data.getvalue())


def said(seen):
    return "\n".join([seen.system, *(each.text for each in seen.messages)])


def team(runtime, subject, **settings):
    return runtime(covey.adapt(subject, name="it"), **settings)


class Usual(Emulated):
    """`manual` is the heading of the adapter's section, and the variable that its snippet sets."""

    manual: tuple[str, str]

    def make_chatty(self):
        """One that takes history and images."""
        return self.make(self.brain)

    async def test_the_manuals_snippet_runs_and_is_priced(self, runtime):
        self.brain, (heading, name), variables = Brain(), self.manual, {}
        exec(snippet(heading), variables)

        outcome = await team(runtime, variables[name]).run("it", "Go.")

        assert (outcome.result, outcome.error) == ("The answer is marigold.", None)
        assert outcome.usage.input_tokens == Brain.INPUT_TOKENS
        assert outcome.usage.cost_usd

    async def test_it_is_given_the_history_and_an_image(self, runtime):
        self.brain = Brain()
        covey_ = team(runtime, self.make_chatty())

        await covey_.run("it", "first-aspen", session="s", files=[picture()])
        outcome = await covey_.run("it", "second-birch", session="s", files=[picture()])

        first, last = self.emulator.requests
        assert outcome.error is None
        assert [said(last).count(word) for word in ("aspen", "marigold", "birch")] == [1, 1, 1]
        for seen in (first, last):
            assert [kind for each in seen.messages for kind in each.files] == ["image/png"]

    async def test_a_pdf_is_passed_on_or_refused_by_name(self, runtime):
        self.brain = Brain()
        files = [File("a.pdf", b"%PDF-1.4")]

        outcome = await team(runtime, self.make_chatty()).run("it", "Go.", files=files)

        if self.manual[0] in WITHOUT_PDFS:
            assert "cannot read a.pdf" in outcome.error.message
        else:
            assert outcome.error is None
            assert self.emulator.requests[0].messages[-1].files == ["application/pdf"]


class CallsPush:
    """The model calls `push` once if it is offered."""

    def say(self, seen, text):
        if "push" in seen.tools and not any(each.role == "tool" for each in seen.messages):
            return Say(calls=[("push", {"branch": "main"})])
        return Say(text)
