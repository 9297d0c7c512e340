import pytest
from pydantic import BaseModel

import covey
from covey.adapters import OpenAIAssistant
from covey.execution.middleware.hooks import after
from covey.testing.conformance import Basics, FailsWithoutEffects, ReportsUsage, Streams, Structured
from covey.types.messages import File
from tests.adapters.support import MODEL, Emulated, asks_before_repeating, snippet
from tests.emulator import Fail, Raw, Say

ASSISTANT = covey.adapt(OpenAIAssistant(model=MODEL), name="it")


class City(BaseModel):
    city: str
    scores: list[float]


@pytest.fixture(autouse=True)
def _at_the_emulator(_away_from_home, monkeypatch, emulator):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{emulator.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "openai-test-key")
    emulator.key = "openai-test-key"
    emulator.respond = lambda seen: f"Re: {seen.messages[-1].text}"


class TestAnAssistant(Emulated, Basics, Streams, ReportsUsage, Structured, FailsWithoutEffects):
    def make(self, brain):
        return OpenAIAssistant(model=MODEL)

    def make_structured(self, brain):
        return covey.adapt(self.make(brain), output=City.model_json_schema())


def heard(emulator):
    return [said.text for said in emulator.requests[-1].messages]


def conversations(emulator):
    """Which conversation each request went to, numbered in the order of their making."""
    return [list(emulator.conversations).index(r.body["conversation"]) for r in emulator.requests]


async def test_a_session_continues_its_users_conversation_in_another_runtime(runtime, emulator):
    for user, prompt in [("ann", "One"), ("bob", "Two"), ("ann", "Three"), ("ann", "Four")]:
        await runtime(ASSISTANT).run("it", prompt, session="s", user=user)

    assert conversations(emulator) == [0, 1, 0, 0]
    assert len(emulator.requests[-1].body["input"]) == 1
    assert heard(emulator) == ["One", "Re: One", "Three", "Re: Three", "Four"]


async def test_structured_answers_continue_it_too(runtime, emulator):
    emulator.respond = lambda seen: '{ "city": "Oslo",\n "scores": [] }'
    runs = runtime(covey.adapt(ASSISTANT.target, name="it", output=City))

    await runs.run("it", "One", session="s")
    outcome = await runs.run("it", "Two", session="s")

    assert outcome.result == City(city="Oslo", scores=[])
    assert conversations(emulator) == [0, 0]
    assert emulator.requests[-1].schema["required"] == ["city", "scores"]


async def test_without_a_session_nothing_is_stored(runtime, emulator):
    files = [File("a.png", b"\x89PNG\r\n"), File("b.pdf", b"%PDF-1.4")]

    await runtime(ASSISTANT).run("it", "Go.", files=files)

    (seen,) = emulator.requests
    assert (seen.body["store"], emulator.conversations) == (False, {})
    assert seen.messages[-1].files == ["image/png", "application/pdf"]


async def test_a_deleted_conversation_is_made_again_from_the_journal(runtime, emulator):
    runs = runtime(ASSISTANT)
    await runs.run("it", "One", session="s")
    emulator.conversations.clear()

    await runs.run("it", "Two", session="s")

    assert heard(emulator) == ["One", "Re: One", "Two"]


async def test_what_a_hook_removed_does_not_come_back(runtime, emulator):
    runs = runtime(ASSISTANT, middleware=[after(lambda *_: "Hidden.", action="agent")])

    await runs.run("it", "One", session="s")
    await runs.run("it", "Two", session="s")

    assert heard(emulator) == ["One", "Hidden.", "Two"]


@pytest.mark.parametrize("erased", [0, 1])
async def test_an_erased_turn_does_not_come_back(runtime, emulator, erased):
    runs, prompts = runtime(ASSISTANT), ["One", "Two"]
    turns = [await runs.run("it", prompt, session="s") for prompt in prompts]
    await runs.purge(turns[erased].run)

    await runs.run("it", "Three", session="s")

    kept = prompts[1 - erased]
    assert heard(emulator) == [kept, f"Re: {kept}", "Three"]


ASKING = {"status": "completed", "output": [{"type": "mcp_approval_request"}]}


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (Say("Half", stop="length"), "ended incomplete: max_output_tokens"),
        (Say("No.", stop="refusal"), "refused: No."),
        (Fail(500, "Overheated.", midstream=True), "Overheated."),
        (Raw([]), "broke off"),
        (Raw([{"type": "response.completed", "response": ASKING}]), "hosted MCP tool"),
        (Fail(401, "Incorrect key: openai-test-key"), "Incorrect key: [redacted]"),
    ],
)
async def test_an_unfinished_reply_is_a_failure(runtime, emulator, answer, problem):
    emulator.script(answer)

    assert problem in (await runtime(ASSISTANT).run("it", "Go.")).error.message


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"tools": [{"type": "function", "name": "pay"}]}, "Give functions to a ModelAgent"),
        ({"options": {"conversation": "conv_1"}}, "covey decides conversation"),
    ],
)
def test_what_it_cannot_do_soundly_is_refused(settings, problem):
    with pytest.raises(ValueError, match=problem):
        OpenAIAssistant(model=MODEL, **settings)


async def test_the_manuals_snippet(runtime, emulator):
    exec(snippet("OpenAI Assistants"), names := {"runtime": runtime()})

    outcome = await names["runtime"].run("analyst", "Go.")

    assert (outcome.result, outcome.usage.cost_usd > 0) == ("Re: Go.", True)
    assert emulator.requests[0].tools == ["file_search", "code_interpreter"]


@pytest.mark.parametrize(("status", "asks", "requests"), [(500, True, 1), (429, False, 2)])
async def test_a_request_with_an_mcp_tool_is_sent_again_only_if_it_was_refused(
    runtime, emulator, status, asks, requests
):
    emulator.respond = lambda seen: Fail(status)
    crm = {"type": "mcp", "server_label": "crm", "server_url": emulator.url}
    made = runtime(covey.adapt(OpenAIAssistant(model=MODEL, tools=[crm]), name="it"))

    assert await asks_before_repeating(made) is asks
    assert len(emulator.requests) == requests
