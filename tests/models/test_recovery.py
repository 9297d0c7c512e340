"""Whole runs that go on after a provider refuses something."""

import json

import pytest

import covey
from covey.types.messages import File
from tests.emulator import Fail, Raw, Say
from tests.models.support import CLAUDE, FORMATS, GPT, OPEN
from tests.support import png

OLLAMA = "ollama/qwen3:8b"


@covey.tool(read_only=True)
def chart(width: int) -> list:
    return ["Sales by day.", File("chart.png", png(width, 1))]


@pytest.mark.parametrize("model", ["lab/kimi-k3", "gemini/gemini-3.8-flash", OPEN])
async def test_no_sampling_is_sent_that_nobody_chose(hosted, emulator, model):
    emulator.script("Hi.")
    assert (await hosted(covey.ModelAgent("a"), model=model).run("a")).result == "Hi."
    assert {"temperature", "top_p"}.isdisjoint(emulator.requests[0].body)


@pytest.mark.parametrize("model", [CLAUDE, GPT, "lab/gpt-6-luna"])
async def test_the_model_is_told_of_a_refused_image(hosted, emulator, model):
    emulator.script(*(Say(calls=[("chart", {"width": w})]) for w in (10, 9000)), "Done.", "Again.")
    runtime = hosted(covey.ModelAgent("a", tools=[chart]), model=model)

    outcome = await runtime.run("a", session="s")

    assert (outcome.result, len(emulator.refusals)) == ("Done.", 1)
    messages = emulator.requests[-1].messages
    assert [file for said in messages for file in said.files] == ["image/png"]
    assert messages[-1].text.startswith("Sales by day.\n[An image was here, but you cannot be")
    assert (await runtime.replay(outcome.run)).differences == []
    assert ((await runtime.run("a", session="s")).result, len(emulator.refusals)) == ("Again.", 1)


async def test_a_model_that_takes_no_images_goes_on_without_them(hosted, emulator):
    refusal = Fail(404, "No endpoints found that support image input")
    emulator.script(Say(calls=[("chart", {"width": 10})]), refusal, "Done.")
    assert (
        await hosted(covey.ModelAgent("a", tools=[chart]), model=OPEN).run("a")
    ).result == "Done."


async def test_the_users_own_image_is_never_dropped(hosted, emulator):
    runtime = hosted(covey.ModelAgent("a"), model=CLAUDE)
    outcome = await runtime.run("a", files=[File("wide.png", png(9000, 1))])
    assert (outcome.status, outcome.error.kind) == ("failed", "model")
    assert "image dimensions" in outcome.error.message


@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize("written", ['{"name": "chart", "arguments": {"w": 1}}', ""])
async def test_a_call_that_groq_rejects_is_tried_again(hosted, emulator, in_stream, written):
    error = {
        "code": "tool_use_failed",
        "type": "invalid_request_error",
        "failed_generation": written,
    }
    body = {"error": error | {"message": "Tool call validation failed: missing 'width'"}}
    emulator.script(Raw([body]) if in_stream else Raw([json.dumps(body)], 400), "Done.")

    outcome = await hosted(covey.ModelAgent("a", tools=[chart]), model=OPEN).run("a")

    told = emulator.requests[-1].messages[-1]
    assert (outcome.result, told.role, told.is_error) == ("Done.", "tool", True)
    assert "missing 'width'" in told.text


async def test_ollama_is_never_sent_more_than_its_window(hosted, emulator):
    emulator.ollama_window = 4096
    emulator.script(Say(calls=[("approved", {})]), "Done.")
    agent = covey.ModelAgent("a", tools=[covey.tool(lambda: "ok", name="approved", approval=True)])
    notes = File("notes.txt", b"The word is plum. " + b"filler " * 20_000)

    (asked,) = (await hosted(agent, model=OLLAMA).run("a", files=[notes])).approvals
    outcome = await hosted(agent, model=OLLAMA).approve(asked.id)

    first, second = emulator.requests
    assert (outcome.result, first.messages[0]) == ("Done.", second.messages[0])
    assert max(first.input_tokens, second.input_tokens) < 4096
    assert "The word is plum." in first.messages[0].text
    assert "read_result" in first.tools


async def test_instructions_that_ollama_would_cut_fail_with_the_remedy(hosted, emulator):
    emulator.ollama_window = 4096
    outcome = await hosted(covey.ModelAgent("a", "Be brief. " * 5000), model=OLLAMA).run("a")
    assert (outcome.error.kind, emulator.requests) == ("context", [])
    assert "OLLAMA_CONTEXT_LENGTH" in outcome.error.message


@pytest.mark.parametrize("model", FORMATS)
async def test_an_agents_extra_body_outlasts_a_resume(hosted, emulator, model):
    emulator.script(Say(calls=[("approved", {})]), "Done.")
    tool = covey.tool(lambda: "ok", name="approved", approval=True)
    agent = covey.ModelAgent("a", tools=[tool], extra_body={"metadata": {"user_id": "7"}})
    (asked,) = (await hosted(agent, model=model).run("a")).approvals
    await hosted(agent, model=model).approve(asked.id)
    assert [seen.body["metadata"] for seen in emulator.requests] == [{"user_id": "7"}] * 2
