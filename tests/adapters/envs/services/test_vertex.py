"""The stand-in reads and writes with the SDK's own types, which refuse unknown fields."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from google.genai import types
from google.oauth2.credentials import Credentials

import covey
from covey import events
from covey.adapters import VertexAgent
from covey.testing.conformance import (
    Basics,
    Brain,
    FailsWithoutEffects,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.envs.services.program import CITY, PIXEL
from tests.adapters.support import snippet

pytestmark = [
    pytest.mark.framework,
    pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession:DeprecationWarning"),
]

MODEL = "gemini-3.8-flash"


def chunk(*parts, ending=None, **usage):
    content = types.Content(role="model", parts=parts)
    counts = {"prompt_token_count": Brain.INPUT_TOKENS} | usage
    return types.GenerateContentResponse(
        candidates=[types.Candidate(content=content, finish_reason=ending)], usage_metadata=counts
    )


def saying(text):
    last = chunk({"text": text[5:]}, ending="STOP", candidates_token_count=Brain.OUTPUT_TOKENS)
    return [chunk({"text": text[:5]}, candidates_token_count=1), last]


class Gemini(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append((self.path, self.headers, body))
        types.GenerationConfig.model_validate(body.get("generationConfig", {}))
        contents = [types.Content.model_validate(each) for each in body["contents"]]
        try:
            chunks = server.respond(" ".join(p.text or "" for c in contents for p in c.parts))
            dumped = (each.model_dump_json(by_alias=True, exclude_none=True) for each in chunks)
            status, text = 200, "".join(f"data: {each}\r\n\r\n" for each in dumped)
        except (RuntimeError, TimeoutError) as error:
            status, text = 400, json.dumps({"error": {"code": 400, "message": str(error)}})
        with suppress(OSError):
            self.send_response_only(status)
            self.send_header(
                "content-type", "application/json" if status > 200 else "text/event-stream"
            )
            self.end_headers()
            self.wfile.write(text.encode())


@pytest.fixture(autouse=True)
def gemini(_nothing_of_this_machine, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gemini) as server:
        server.requests, server.respond = [], lambda heard: saying("A red dot.")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        # Looking for default credentials would end at Google's metadata server.
        monkeypatch.setattr("google.auth.default", lambda **_: pytest.fail("it sought a login"))
        yield server
        server.shutdown()


def agent(**settings):
    return VertexAgent(model=MODEL, project="acme", credentials=Credentials("static"), **settings)


class TestVertex(Basics, Streams, ReportsUsage, Structured, FailsWithoutEffects):
    @pytest.fixture(autouse=True)
    def _with_the_brain(self, gemini):
        gemini.respond = lambda heard: saying(self.brain.answer(heard))

    def make(self, brain):
        return agent()

    def make_structured(self, brain):
        return covey.adapt(agent(), output=CITY)


async def test_the_request(runtime, gemini):
    gemini.respond = lambda heard: saying('{"city":"Oslo","scores":[]}')
    it = agent(instructions="Be brief.", location="europe-west4", options={"temperature": 0.5})
    runs = runtime(covey.adapt(it, name="it", output=CITY))

    await runs.run("it", "Hello.", session="s")
    await runs.run("it", "Where?", session="s", files=[PIXEL])

    path, headers, body = gemini.requests[-1]
    assert path.endswith(
        f"/projects/acme/locations/europe-west4/publishers/google/models/{MODEL}"
        ":streamGenerateContent?alt=sse"
    )
    assert headers["authorization"] == "Bearer static"
    assert [each["role"] for each in body["contents"]] == ["user", "model", "user"]
    assert types.Content(**body["contents"][-1]).parts[0].inline_data.data == PIXEL.data
    assert body["systemInstruction"]["parts"] == [{"text": "Be brief."}]
    config = body["generationConfig"]
    assert (config["temperature"], config["responseJsonSchema"]) == (0.5, CITY)


async def test_thoughts_are_paid_for_but_are_not_the_answer(runtime, gemini):
    usage = {"candidates_token_count": 2, "thoughts_token_count": 40}
    last = chunk({"text": "Yes."}, ending="STOP", cached_content_token_count=500, **usage)
    gemini.respond = lambda heard: [chunk({"text": "Hmm.", "thought": True}), last]

    seen = [each async for each in runtime(covey.adapt(agent(), name="it")).stream("it", "Go.")]

    deltas = [(each.text, each.thinking) for each in seen if isinstance(each, events.TextDelta)]
    outcome = seen[-1].outcome
    assert (deltas, outcome.result) == ([("Hmm.", True), ("Yes.", False)], "Yes.")
    assert (outcome.usage.output_tokens, outcome.usage.cached_tokens) == (42, 500)
    assert outcome.usage.cost_usd > 0


BLOCKED = types.GenerateContentResponse(
    prompt_feedback={"block_reason": "SAFETY"}, usage_metadata={"prompt_token_count": 700}
)


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (chunk({"text": "Half"}), "broke off"),
        (chunk({"text": "Half"}, ending="MAX_TOKENS"), "ended with MAX_TOKENS"),
        (chunk({"function_call": {"name": "pay"}}, ending="STOP"), "it called pay"),
        (BLOCKED, "blocked (SAFETY)"),
    ],
)
async def test_an_unfinished_reply_fails_and_is_paid_for(runtime, gemini, reply, problem):
    gemini.respond = lambda heard: [reply]

    outcome = await runtime(covey.adapt(agent(), name="it")).run("it", "Go.")

    assert problem in outcome.error.message
    assert outcome.usage.input_tokens == 700


async def test_without_a_project_it_says_what_to_set(runtime):
    health = await runtime(covey.adapt(VertexAgent(model=MODEL), name="it")).health("it")

    assert "GOOGLE_CLOUD_PROJECT" in health["it"]


async def test_the_manuals_snippet(runtime, gemini, monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "express-test-key")
    exec(snippet("Vertex AI"), names := {"runtime": runtime()})

    assert (await names["runtime"].run("viewer", files=[PIXEL])).result == "A red dot."
    assert gemini.requests[0][1]["x-goog-api-key"] == "express-test-key"
