"""The web search and the code execution that a provider runs itself."""

import json
from dataclasses import replace
from decimal import Decimal

import pytest

import covey
from tests.emulator import Say
from tests.models.support import BEDROCK, CLAUDE, GPT, OPEN

URL = "https://example.com/tides"
SEARCH, CODE = "provider.web_search", "provider.code_exec"
both = pytest.mark.parametrize("model", [CLAUDE, GPT])


@covey.tool(approval=True)
def book() -> str:
    return "Booked."


def agent(*tools, **options):
    return covey.ModelAgent("a", tools=tools or [SEARCH, CODE, book], **options)


@both
async def test_blocks_and_citations_survive_a_resume_and_the_next_turn(hosted, emulator, model):
    found = Say("High at six.", [("book", {})], searches=[("tides", URL)], code=[("1+1", "two")])
    emulator.script(found, "Booked for six.", "Yes.")

    (asked,) = (await hosted(agent(), model=model).run("a", session="s")).approvals
    runtime = hosted(agent(), model=model)
    outcome = await runtime.approve(asked.id)
    await runtime.run("a", "Sure?", session="s")

    assert outcome.result == f"Booked for six.\n\nSources:\n- Tides: {URL}"
    assert emulator.refusals == []
    for seen in emulator.requests[1:]:
        sent = json.dumps(seen.body)
        assert sent.count(URL) == 2  # The result, and the citation.
        assert "1+1" in sent
        assert "two" in sent
    assert (await runtime.replay(outcome.run)).differences == []


@both
async def test_an_agent_without_them_continues_the_conversation(hosted, emulator, model):
    emulator.script(Say("High at six.", searches=[("tides", URL)]), "Yes.")
    runtime = hosted(agent(), covey.ModelAgent("plain"), model=model)
    await runtime.run("a", session="s")
    assert (await runtime.run("plain", session="s")).result == "Yes."
    assert (emulator.refusals, URL in json.dumps(emulator.requests[1].body)) == ([], False)


async def test_a_paused_reply_continues_in_its_container(hosted, emulator):
    emulator.script(Say(code=[("make", "built")], stop="pause"), "Built.")
    assert (await hosted(agent(), model=CLAUDE).run("a")).result == "Built."
    body = emulator.requests[1].body
    assert body["container"] == "container_1"
    assert body["messages"][-1]["content"][-1]["type"] == "bash_code_execution_tool_result"


@pytest.mark.parametrize(("model", "container"), [(CLAUDE, "0.0042"), (GPT, "0.03")])
async def test_their_cost_counts(hosted, emulator, model, container):
    used = {"searches": [("a", URL), ("b", URL)], "code": [("x", "1"), ("y", "2")]}
    emulator.script(Say("Hi.", usage=(100, 10)), Say("Hi.", usage=(100, 10), **used))
    runtime = hosted(agent(), model=model)
    without, spent = [(await runtime.run("a")).usage.cost_usd for _ in range(2)]
    assert spent - without == Decimal("0.02") + Decimal(container)


@both
async def test_a_budget_must_cover_what_they_may_cost(hosted, emulator, model):
    runtime = hosted(agent(SEARCH), model=model)
    outcome = await runtime.run("a", budget={"usd": 0.1})
    assert (outcome.error.kind, emulator.requests) == ("budget", [])

    emulator.script(Say("Hi.", searches=[("tides", URL)]))
    assert (await runtime.resume(outcome.run, budget={"usd": 1})).status == "completed"
    body = emulator.requests[0].body
    assert (body.get("max_tool_calls") or body["tools"][0]["max_uses"]) == 5


@pytest.mark.parametrize(
    ("denied", "offered"),
    [
        ("provider.web_search", ["code_execution"]),
        ("web_search", ["code_execution"]),
        ("web_fetch(example.com)", ["code_execution"]),
        ("code_exec", ["web_search"]),
        ("provider.*", []),
    ],
)
async def test_the_policy_decides_what_is_offered(hosted, emulator, denied, offered):
    emulator.script("Hi.")
    runtime = hosted(agent(SEARCH, CODE), model=CLAUDE, policy={"deny": [denied]})
    assert (await runtime.run("a")).result == "Hi."
    assert emulator.requests[0].tools == offered


@pytest.mark.parametrize(("verb", "offered"), [("approve", ["web_search"]), ("reject", [])])
async def test_a_person_can_be_asked_first(hosted, emulator, verb, offered):
    runtime = hosted(agent(SEARCH), model=GPT, policy={"ask": [SEARCH]})
    (asked,) = (await runtime.run("a")).approvals
    assert (asked.tool, emulator.requests) == (SEARCH, [])

    emulator.script("Hi.")
    await getattr(runtime, verb)(asked.id)
    assert emulator.requests[0].tools == offered


async def test_all_tools_does_not_include_them(hosted, emulator):
    emulator.script("Hi.")
    runtime = hosted(agent("*"), model=GPT)
    await runtime.run("a")
    assert {tool["type"] for tool in emulator.requests[0].body["tools"]} == {"function"}
    assert "provider." not in str(await runtime.agents())
    assert "only a model" in (await runtime.call_tool(SEARCH)).error.message


@pytest.mark.parametrize(
    ("model", "tools", "problem"),
    [
        (OPEN, [SEARCH], "has no provider.web_search"),
        (BEDROCK, [SEARCH], "has no provider.web_search"),
        ("vertex/claude-opus-5-6", [CODE], "has no provider.code_exec"),
        (CLAUDE, [SEARCH, "web_search"], "cannot have both"),
    ],
)
async def test_a_provider_that_cannot_run_them(hosted, emulator, model, tools, problem):
    outcome = await hosted(agent(*tools), model=model).run("a")
    assert (outcome.error.kind, emulator.requests) == ("config", [])
    assert problem in outcome.error.message


async def test_a_fork_obeys_a_newer_deny_rule(hosted, emulator):
    emulator.script(Say(calls=[("look", {})]), "Hi.", "Hi.")
    looks = agent(SEARCH, covey.tool(lambda: "", name="look", read_only=True))
    first = await hosted(looks, model=CLAUDE).run("a")
    await hosted(looks, model=CLAUDE, policy={"deny": [SEARCH]}).fork(first.run, "a/turn-2")
    assert [seen.tools for seen in emulator.requests[1:]] == [["web_search", "look"], ["look"]]


async def test_sources_do_not_show_what_a_hook_took_out(hosted, emulator):
    @covey.after(action="model")
    def withhold(_, reply):
        return replace(reply, message=replace(reply.message, text="[withheld]"))

    emulator.script(Say(f"See {URL}", searches=[("tides", URL)]))
    outcome = await hosted(agent(SEARCH), model=CLAUDE, middleware=[withhold]).run("a")
    assert outcome.result == "[withheld]"


@pytest.mark.parametrize(("text", "is_listed"), [(f"See {URL}.", False), (f"{URL}/2025", True)])
async def test_a_source_is_listed_unless_the_answer_links_it(hosted, emulator, text, is_listed):
    emulator.script(Say(text, searches=[("tides", URL)]))
    outcome = await hosted(agent(SEARCH), model=CLAUDE).run("a")
    assert ("Sources:" in outcome.result) == is_listed


def test_extra_body_cannot_lift_the_limit_on_their_calls():
    with pytest.raises(covey.ConfigError, match="max_tool_calls"):
        agent(SEARCH, extra_body={"max_tool_calls": 500})
