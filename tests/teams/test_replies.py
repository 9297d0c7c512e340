"""Typed answers, attachments, and the odd replies that servers send."""

import json

import pytest

import covey
from tests.emulator import Raw, Say
from tests.teams.support import OPEN, agent, completed, results

SCHEMA = {
    "type": "object",
    "properties": {"total": {"type": "integer", "minimum": 0}},
    "required": ["total"],
}
BILL = """
    from pydantic import BaseModel, NonNegativeInt

    class Bill(BaseModel):
        total: NonNegativeInt
        note: str | None = None
"""


@pytest.fixture
def ran():
    return []


@pytest.fixture
def clerk(load, ran):
    @covey.tool
    def note(text: str) -> str:
        ran.append(text)
        return f"noted {text}"

    @covey.tool
    def ring() -> str:
        ran.append("ring")
        return "rang"

    def start(model, files=None, **frontmatter):
        files = agent("clerk", tools=["note", "ring"], **frontmatter) | (files or {})
        return load(model, files, tools=[note, ring]).run("clerk", "Go.")

    return start


def paired(seen):
    """Each call's arguments, with the text of the result that bears its id."""
    texts = {result.call_id: result.text for result in results(seen)}
    return [(call.arguments, texts[call.id]) for said in seen.messages for call in said.calls]


def chat_stream(*fragments):
    chunks = [{"choices": [{"index": 0, "delta": {"tool_calls": [each]}}]} for each in fragments]
    end = {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}
    return Raw([*chunks, end, "data: [DONE]\n\n"])


def fragment(arguments, name=None, **place):
    return place | {"function": {"arguments": arguments} | ({"name": name} if name else {})}


async def test_an_agent_calls_a_tool_and_then_gives_its_typed_answer(clerk, emulator, model, ran):
    emulator.script(Say(calls=[("note", {"text": "a"})]), '{"total": 3, "note": null}')

    bill = completed(await clerk(model, {"bills.py": BILL}, output="bills:Bill"))

    assert (type(bill).__name__, bill.total, ran) == ("Bill", 3, ["a"])
    assert [seen.body.get("tool_choice") for seen in emulator.requests] == [None, None]


async def test_an_answer_that_misses_the_schema_is_sent_back(clerk, emulator, model):
    emulator.script(Say(calls=[("ring", {})]), '{"total": -1}', '{"total": 1}')

    assert completed(await clerk(model, output=SCHEMA)) == {"total": 1}

    assert "total" in emulator.requests[-1].messages[-1].text
    assert not emulator.requests[-1].may_call


async def test_images_and_pdfs_reach_the_model_even_after_the_originals_are_gone(
    load, emulator, model, tmp_path
):
    attached = {"scan.png": b"\x89PNG\r\n\x1a\n" + bytes(32), "bill.pdf": b"%PDF-1.7\n%%EOF\n"}
    emulator.script(Say(calls=[("write", {"path": "total.txt", "content": "3"})]), "Filed.")
    runtime = load(model, agent("clerk", tools=["write"]) | attached)
    waiting = await runtime.run("clerk", "File these.", files=list(attached))
    for name in attached:
        (tmp_path / name).unlink()

    assert completed(await load(model).approve(waiting.approvals[0].id)) == "Filed."

    for seen in emulator.requests:
        assert seen.messages[0].files == ["image/png", "application/pdf"]
        assert covey.File("scan.png", attached["scan.png"]).base64 in json.dumps(seen.body)


STREAMS = {
    "interleaved": chat_stream(
        fragment('{"text"', "note", index=0, id="one"),
        fragment('{"text"', "note", index=1, id="two"),
        fragment(': "a"}', index=0),
        fragment(': "b"}', index=1),
    ),
    "both at index 0": chat_stream(
        fragment('{"text"', "note", index=0, id="one"),
        fragment(': "a"}', index=0),
        fragment('{"text"', "note", index=0, id="two"),
        fragment(': "b"}', index=0),
    ),
    "no index or id": chat_stream(
        fragment('{"text": "a"}', "note"), fragment('{"text": "b"}', "note")
    ),
}


@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
async def test_two_streamed_calls_keep_their_own_arguments(clerk, emulator, ran, stream):
    emulator.script(stream, "Done.")

    completed(await clerk(OPEN))

    assert ran == ["a", "b"]
    assert paired(emulator.requests[1]) == [({"text": t}, f"noted {t}") for t in "ab"]


@pytest.mark.parametrize("id", ["", "same"], ids=["empty", "equal"])
async def test_calls_without_ids_of_their_own_each_run_once(clerk, emulator, model, ran, id):
    replies = [Say(calls=[("note", {"text": text}, id) for text in pair]) for pair in ("ab", "cd")]
    emulator.script(*replies, "Done.")

    completed(await clerk(model))

    assert ran == list("abcd")
    assert paired(emulator.requests[2]) == [({"text": t}, f"noted {t}") for t in "abcd"]


@pytest.mark.parametrize("plain", [False, True], ids=["streamed", "whole"])
async def test_a_tool_without_parameters_runs_however_nothing_is_spelt(
    clerk, emulator, model, ran, plain
):
    emulator.script(Say(calls=[("ring", ""), ("ring", '{}""')], plain=plain), "Done.")

    completed(await clerk(model))

    assert ran == ["ring", "ring"]
    assert paired(emulator.requests[1]) == [({}, "rang")] * 2


@pytest.mark.parametrize("stop", [None, "length"])
async def test_a_call_that_was_cut_off_does_not_run(clerk, emulator, model, ran, stop):
    emulator.script(Say(calls=[("note", '{"text": "half a sen')], stop=stop), "Sorry.")

    completed(await clerk(model))

    (result,) = results(emulator.requests[1])
    assert (ran, result.is_error) == ([], True)
    assert "cut off" in result.text
