"""Puts the emulator between a real framework and the conformance suite's brain."""

import re

import pytest

from tests.emulator import Fail, Say
from tests.support import ROOT

MODEL = "gpt-6.1-terra"


class Emulated:
    """For a suite's class. `self.url` is the emulator's, and answers with the suite's brain."""

    @pytest.fixture(autouse=True)
    def _emulated(self, emulator):
        self.emulator, self.url = emulator, emulator.url
        emulator.respond = self._respond

    def say(self, seen, text):
        """Override this for a framework that wants its answer in a tool call or a format."""
        return Say(text)

    def _respond(self, seen):
        heard = "\n".join([seen.system, *(said.text for said in seen.messages)])
        try:
            answer = self.say(seen, self.brain.answer(heard))
        except (RuntimeError, TimeoutError) as error:
            return Fail(400, str(error))
        answer.usage = (self.brain.INPUT_TOKENS, self.brain.OUTPUT_TOKENS)
        return answer


def snippet(heading):
    """The first Python block under this heading of the adapters' pages."""
    pages = "\n".join(page.read_text() for page in ROOT.glob("docs/adapters/*.md"))
    (section,) = re.findall(rf"^## {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", pages, re.M | re.S)
    return re.search(r"^```python\n(.*?)^```", section, re.M | re.S)[1]


async def asks_before_repeating(runtime, prompt="Go.", **task):
    """Runs the agent "it", which must fail, and says whether a resume then asks a person."""
    stopped = await runtime.run("it", prompt, **task)
    assert stopped.status != "completed"
    resumed = await runtime.resume(stopped.run)
    return [each.kind for each in resumed.approvals] == ["unknown_outcome"]
