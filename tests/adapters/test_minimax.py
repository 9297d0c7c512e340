"""MiniMax is a provider, so its agent is covey's own."""

import pytest

import covey
from covey.testing.conformance import Basics, Streams, Structured
from tests.adapters.support import Emulated, snippet
from tests.emulator import Say


@pytest.fixture(autouse=True)
def _key(_away_from_home, monkeypatch):
    monkeypatch.setenv("MINIMAX_API_KEY", "minimax-test-key")


def at(emulator):
    return {"providers": {"minimax": {"base_url": f"{emulator.url}/anthropic"}}}


class TestMiniMax(Emulated, Basics, Streams, Structured):
    def settings(self):
        return at(self.emulator)

    def make(self, brain):
        return covey.ModelAgent("subject", model="minimax/MiniMax-M4")

    def make_structured(self, brain):
        return covey.ModelAgent("subject", model="minimax/MiniMax-M4", output={"type": "object"})


async def test_the_manuals_snippet(runtime, emulator):
    emulator.script(Say("A haiku.", usage=(700, 30)))
    exec(snippet("MiniMax"), names := {"runtime": runtime(**at(emulator))})

    outcome = await names["runtime"].run("writer", "Go.")

    assert (outcome.result, outcome.usage.tokens) == ("A haiku.", 730)
    assert emulator.requests[0].headers["x-api-key"] == "minimax-test-key"
