"""An agent with too many tools to list."""

import json

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.emulator import Say
from tests.models.conftest import emulator, hosted
from tests.models.support import CLAUDE
from tests.models.test_recovery import OLLAMA

__all__ = ["emulator", "hosted"]


def tool(name, description, **options):
    return covey.tool(lambda: f"{name} ran", name=name, description=description, **options)


FILLER = [tool(f"crm.item_{n}", f"Entry {n} of a long list. " * 15) for n in range(300)]
REFUND = tool("shop.refundOrder", "Give a customer's money back.", approval=True)
MANY = covey.ModelAgent("a", tools=[*FILLER, REFUND, "read"])


def names(request):
    return [each.name for each in request.tools]


async def test_a_model_loads_what_it_needs_and_keeps_its_cache(hosted, emulator):
    item = Say(calls=[("crm__item_7", {})])
    searches = [("tool_search", {"query": q}) for q in ("refunding orders", "crm.item_7")]
    emulator.script(
        Say(calls=searches), item, item, Say(calls=[("shop__refundOrder", {})]), "Done."
    )

    (asked,) = (await hosted(MANY, model=CLAUDE).run("a", "Help. " * 1000)).approvals
    runtime = hosted(MANY, model=CLAUDE)
    outcome = await runtime.approve(asked.id)

    first, second, *later = emulator.requests
    assert (outcome.result, emulator.refusals) == ("Done.", [])
    assert first.tools == ["read", "tool_search"]
    assert second.tools[2:4] == ["shop__refundOrder", "crm__item_7"]
    assert [seen.tools for seen in later] == [second.tools] * 3
    assert all(seen.cached_tokens > 0.9 * second.input_tokens for seen in later)
    assert (await runtime.replay(outcome.run)).differences == []


@pytest.mark.parametrize(
    ("count", "context", "is_searched"),
    [(60, 10**6, False), (60, 32_000, True), (300, 10**6, True), (19, 8000, False)],
)
async def test_search_begins_at_a_share_of_the_window(runtime, count, context, is_searched):
    model = ScriptedModel(["Hi."], context=context)
    await runtime(covey.ModelAgent("a", tools=FILLER[:count]), model=model).run("a")
    assert names(model.requests[0]) == (
        ["tool_search"] if is_searched else [t.spec.name for t in FILLER[:count]]
    )


@pytest.mark.parametrize("windows", [(32_000, 10**6), (10**6, 32_000)])
async def test_a_resume_with_another_window_keeps_the_decision(runtime, windows):
    agent = covey.ModelAgent("a", tools=[*FILLER[:60], REFUND])
    before = ScriptedModel([call("shop__refundOrder")], context=windows[0])
    after = ScriptedModel(["Done."], context=windows[1])
    (asked,) = (await runtime(agent, model=before).run("a")).approvals
    await runtime(agent, model=after).approve(asked.id)
    assert {*names(before.requests[0]), "shop__refundOrder"} == {*names(after.requests[0])}


async def test_the_policy_applies_to_a_loaded_tool(runtime):
    model = ScriptedModel([call("tool_search", query="refund"), call("shop__refundOrder"), "No."])
    await runtime(MANY, model=model, policy={"deny": ["shop.*"]}).run("a")
    assert "is denied by" in model.requests[-1].messages[-1].text


async def test_a_withheld_tool_is_not_found(runtime):
    agent = covey.ModelAgent("a", tools=[*FILLER, REFUND], disallowed_tools=["shop"])
    model = ScriptedModel([call("tool_search", query="refund"), call("shop__refundOrder"), "No."])
    await runtime(agent, model=model).run("a")
    searched, called = (request.messages[-1].text for request in model.requests[1:])
    assert (searched, "unknown tool" in called) == ("No tool matches. Try other words.", True)


async def test_loaded_tools_stay_within_the_share(runtime):
    searches = [
        call("tool_search", query=" ".join(map(str, range(n, n + 5)))) for n in range(0, 50, 5)
    ]
    model = ScriptedModel([*searches, "Done."], context=32_000)
    await runtime(MANY, model=model).run("a")
    last = model.requests[-1]
    found = [each["name"] for each in json.loads(last.messages[-1].text)]
    assert set(found) < set(names(last))
    assert 10 < len(last.tools) < 25


async def test_the_next_turn_starts_with_the_tools_that_were_used(runtime):
    model = ScriptedModel([call("crm__item_7"), "Done.", "Yes."])
    rt = runtime(MANY, model=model)
    for _ in range(2):
        await rt.run("a", session="s")
    assert names(model.requests[-1]) == ["read", "tool_search", "crm__item_7"]


async def test_a_search_keeps_thinking_that_does_not_depend_on_the_tools(hosted, emulator):
    emulator.script(Say(thinking="Hm.", calls=[("tool_search", {"query": "refund"})]), "Done.")
    agent = covey.ModelAgent("a", tools=[*FILLER, REFUND], thinking="high")
    await hosted(agent, model="anthropic/claude-haiku-4-5").run("a")
    assert [seen.body["thinking"]["type"] for seen in emulator.requests] == ["enabled"] * 2


async def test_tools_are_searched_once_a_small_window_is_learnt(hosted, emulator):
    emulator.ollama_window = 4096
    emulator.script(Say(calls=[("shop__refundOrder", {})]), "Done.")
    agent = covey.ModelAgent("a", tools=[*FILLER[:50], REFUND])
    (asked,) = (await hosted(agent, model=OLLAMA).run("a")).approvals
    assert (await hosted(agent, model=OLLAMA).approve(asked.id)).result == "Done."
    assert emulator.requests[0].tools == ["tool_search"]
