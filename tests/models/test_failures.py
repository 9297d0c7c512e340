import logging
import socket
import time
import traceback
from email.utils import formatdate

import pytest

from covey.types.errors import ModelError, chain_of
from covey.types.messages import Message
from tests.emulator import Fail, Raw, Say
from tests.models.support import BEDROCK, CLAUDE, EVERY, FORMATS, GPT, HELLO, OPEN, ROUTED


async def failure(caller, model, *messages, **more) -> ModelError:
    with pytest.raises(ModelError) as caught:
        await caller.ask(model, *messages, **more)
    assert str(caught.value).startswith(f"{model}: ")
    return caught.value


@pytest.mark.parametrize("model", [*FORMATS, BEDROCK, "gemini/gemini-3.8-flash"])
async def test_statuses_are_sorted_and_each_is_one_attempt(caller, emulator, model):
    expected = {
        400: ("model", False),
        401: ("auth", False),
        402: ("billing", False),
        403: ("auth", False),
        404: ("model", False),
        408: ("model", True),
        409: ("model", True),
        413: ("context", False),
        429: ("rate_limit", True),
        500: ("model", True),
        529: ("model", True),
    }
    for status, outcome in expected.items():
        emulator.script(Fail(status, "As the provider put it."))
        error = await failure(caller, model)
        assert (error.kind, error.retryable) == outcome
        assert f"As the provider put it (HTTP {status})" in str(error)
    assert len(emulator.requests) == len(expected)


@pytest.mark.parametrize(
    ("model", "fail"),
    [
        (CLAUDE, Fail(429, code="enforced_spend_limit_reached")),
        (CLAUDE, Fail(400, "Your credit balance is too low to access the API.")),
        (CLAUDE, Fail(400, "You have reached your specified API usage limits.")),
        (GPT, Fail(429, code="insufficient_quota")),
        (GPT, Fail(429, code="credit_balance_exhausted")),
        (GPT, Fail(429, code="billing_hard_limit_reached")),
        (GPT, Fail(429, code="project_spend_limit_exceeded")),
        (GPT, Fail(429, code="organization_usage_limit_exceeded")),
        (ROUTED, Fail(402, midstream=True)),
    ],
)
async def test_no_money_is_never_retried(caller, emulator, model, fail):
    emulator.script(fail)
    error = await failure(caller, model)
    assert (error.kind, error.retryable) == ("billing", False)
    assert "Add credit" in str(error)


@pytest.mark.parametrize("model", [*FORMATS, BEDROCK, ROUTED])
async def test_an_error_after_http_200(caller, emulator, model):
    emulator.script(Fail(529, "Overloaded", midstream=True), Fail(429, midstream=True))
    overloaded, limited = await failure(caller, model), await failure(caller, model)
    assert (overloaded.kind, overloaded.retryable, limited.kind) == ("model", True, "rate_limit")
    assert "Overloaded" in str(overloaded)


async def test_an_error_as_the_whole_body_of_http_200(caller, emulator):
    body = '{"error": {"code": 400, "message": "Upstream error", "metadata": {"raw": "Bad image"}}}'
    emulator.script(Raw([body]))
    error = await failure(caller, ROUTED)
    assert (error.retryable, "Upstream error: Bad image" in str(error)) == (False, True)


@pytest.mark.parametrize("model", EVERY)
async def test_an_overflow_is_recognised(caller, emulator, model):
    emulator.window = 100
    error = await failure(caller, model, Message("user", "word " * 200))
    assert (error.kind, error.retryable) == ("context", False)


@pytest.mark.parametrize(
    ("model", "answer"),
    [
        (OPEN, Fail(400, "request (1231 tokens) exceeds the available context size (512 tokens)")),
        (OPEN, Fail(500, "Context size has been exceeded.", midstream=True)),
        (OPEN, Fail(400, "The prompt (length 9000) is longer than the maximum model length.")),
        (OPEN, Fail(400, "The input token count (9) exceeds the maximum number allowed (8).")),
        (BEDROCK, Fail(400, "Input is too long for requested model.")),
        (CLAUDE, Say("And so", stop="model_context_window_exceeded")),
    ],
)
async def test_other_ways_to_say_overflow(caller, emulator, model, answer):
    emulator.script(answer)
    assert (await failure(caller, model)).kind == "context"


async def test_a_reply_that_escaped_its_schema_is_discarded_but_paid_for(caller, emulator):
    emulator.script(Say(calls=[("read", {})], stop="schema_enforcement_failed", usage=(50, 7)))
    assert (await failure(caller, CLAUDE)).retryable
    assert caller.listener.usages[-1].tokens == 57


async def test_thinking_from_a_changed_conversation_is_stale(caller, emulator):
    emulator.script("Yes.")
    reply = await caller.ask(CLAUDE)
    error = await failure(caller, CLAUDE, Message("user", "A summary."), reply.message, HELLO)
    assert (error.kind, error.retryable) == ("stale_thinking", False)


async def test_reasoning_that_cannot_be_decrypted_is_stale(caller, emulator):
    emulator.script(Fail(400, "It could not be verified.", code="invalid_encrypted_content"))
    assert (await failure(caller, GPT)).kind == "stale_thinking"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "nan"}, None),
    ],
)
async def test_the_advised_wait(caller, emulator, headers, seconds):
    emulator.script(Fail(429, headers=headers))
    assert (await failure(caller, OPEN)).retry_after == seconds


async def test_an_advised_date(caller, emulator):
    emulator.script(Fail(503, headers={"Retry-After": formatdate(time.time() + 9000, usegmt=True)}))
    assert 8000 < (await failure(caller, OPEN)).retry_after <= 9000


async def test_the_provider_may_overrule_the_status(caller, emulator):
    emulator.script(Fail(500, headers={"x-should-retry": "false"}))
    emulator.script(Fail(400, headers={"x-should-retry": "true"}))
    assert [(await failure(caller, CLAUDE)).retryable for _ in range(2)] == [False, True]


async def test_a_gateways_error_page_is_not_quoted(caller, emulator):
    emulator.script(Raw(["<html>" + "x" * 9000], status=502))
    error = await failure(caller, OPEN)
    assert (str(error), error.retryable) == (f"{OPEN}: Bad Gateway (HTTP 502).", True)


@pytest.mark.parametrize("model", [CLAUDE, OPEN])
async def test_a_redirect_does_not_take_the_key_along(caller, emulator, model):
    emulator.script(Fail(307, headers={"location": f"{emulator.url}/v1/elsewhere"}))
    assert "Redirects are not followed" in str(await failure(caller, model))
    assert emulator.refusals == []


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize("listening", [True, False])
async def test_no_secret_is_in_an_error_or_a_log(caller, emulator, caplog, api, listening):
    caplog.set_level(logging.INFO)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = emulator.url[7:] if listening else f"127.0.0.1:{deaf.getsockname()[1]}"
        url = f"http://me:MARKER%2Fpassword@{host}/v1?token=MARKER-query"
        lab = {"api": api, "base_url": url, "headers": {"X-Team": "Token MARKER-header"}}
        caller.build({"lab": lab}, keys={"lab": "MARKER-api-key"})
        echo = "Bad: MARKER-api-key MARKER/password MARKER-query MARKER-header"
        emulator.script(Fail(401, echo))
        error = await failure(caller, OPEN)

    assert list(chain_of(error)) == [error]
    shown = "".join(traceback.format_exception(error)) + caplog.text + str(caller.models.describe())
    assert "MARKER" not in shown
    if listening:
        seen = emulator.requests[0]
        assert seen.path.endswith("?token=MARKER-query")
        assert seen.headers["authorization"] == "Basic bWU6TUFSS0VSL3Bhc3N3b3Jk"
        assert seen.headers["x-team"] == "Token MARKER-header"
    else:
        assert error.retryable
        assert f"cannot reach http://{host}/v1" in str(error)
