"""Against a real provider, with your key and at your cost. Only `-m hosted` selects these.

COVEY_TEST_MODEL=anthropic/claude-sonnet-5-6 uv run pytest -n 0 -m hosted tests/hosted
"""

import os
import struct
import zlib

import pytest
from pydantic import BaseModel

import covey

pytestmark = pytest.mark.hosted
# Read before the suite's fixture hides the keys.
ENVIRONMENT = dict(os.environ)
MAX_TOKENS_PER_RUN = 20_000


@pytest.fixture
def team(runtime, monkeypatch):
    """Makes runtimes that share a journal, each with one agent, `a`."""
    if not (model := ENVIRONMENT.get("COVEY_TEST_MODEL")):
        pytest.skip("set COVEY_TEST_MODEL to provider/model, and that provider's key")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)

    def make(**options):
        agent = covey.ModelAgent("a", "Do as asked. Be brief.", max_output=4000, **options)
        return runtime(agent, model=model, budget={"tokens": MAX_TOKENS_PER_RUN}, retry={})

    return make


@covey.tool(approval=True)
def open_locker(number: int) -> str:
    """Open a locker, and see what is in it."""
    return f"Locker {number} holds a walrus."


def answer(outcome):
    assert outcome.status == "completed", outcome.error
    return outcome.result


def red_square(side=64):
    def chunk(kind, data):
        check = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", check)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + b"\xff\0\0" * side) * side))
    return covey.File("square.png", b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))


async def test_a_reply_streams_and_is_counted(team):
    *events, ended = [each async for each in team().stream("a", "Say the word walrus.")]

    deltas = [e.text for e in events if isinstance(e, covey.events.TextDelta) and not e.thinking]
    assert "walrus" in answer(ended.outcome).lower()
    assert "".join(deltas).strip() == answer(ended.outcome).strip()
    assert min(ended.outcome.usage.input_tokens, ended.outcome.usage.output_tokens) > 0


@pytest.mark.parametrize("thinking", [None, "low"])
async def test_a_tool_call_goes_back_to_the_provider_from_the_journal(team, thinking):
    options = {"tools": [open_locker], "thinking": thinking}
    waiting = await team(**options).run("a", "Open locker 7, and tell me what it holds.")
    assert [each.data for each in waiting.approvals] == [{"number": 7}], waiting

    outcome = await team(**options).approve(waiting.approvals[0].id)

    assert "walrus" in answer(outcome).lower()


async def test_an_answer_fits_its_schema(team):
    class Order(BaseModel):
        number: int

    outcome = await team(output=Order).run("a", "Which order is meant? 'Order 7 came broken.'")

    assert answer(outcome) == Order(number=7)


async def test_a_conversation_goes_on(team):
    answer(await team().run("a", "My pet is a walrus.", session="s"))

    assert "walrus" in answer(await team().run("a", "What is my pet?", session="s")).lower()


async def test_an_image_is_seen(team):
    outcome = await team().run("a", "Name this colour, in English.", files=[red_square()])

    assert "red" in answer(outcome).lower()
