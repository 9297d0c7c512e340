"""Context never dead-ends."""

import re

import pytest

import covey
from covey.testing import ScriptedModel, call


def is_summary(request):
    return "running out of room" in request.instructions


def assert_calls_have_results(request):
    asked = [use.id for message in request.messages for use in message.calls]
    assert asked == [message.call_id for message in request.messages if message.role == "tool"]


def windowed(tokens, answer):
    """Refuses what a provider with this window would."""

    def reply(request):
        assert_calls_have_results(request)
        if request.tokens > tokens:
            return covey.ModelError("prompt is too long", kind="context")
        return "Notes on what was fetched." if is_summary(request) else answer(request)

    return reply


def rounds(total):
    made = iter(range(1, total + 1))
    return lambda _: call("fetch", n=n) if (n := next(made, None)) else "done"


fetch = covey.tool(lambda n: f"page {n} " + "word " * 300, name="fetch", read_only=True)


@pytest.mark.slow
async def test_a_huge_result_is_a_marked_excerpt_that_the_model_can_page_through(runtime):
    text = "".join(f"line {n} é\n" for n in range(1_400_000))
    assert len(text.encode()) > 20_000_000

    def page_on(request):
        id, offset = re.findall(r'id="(.+?)", offset=(\d+)', request.messages[-1].text)[-1]
        return call("read_result", id=id, offset=int(offset))

    model = ScriptedModel([call("dump"), page_on, page_on, "done"])
    dump = covey.tool(lambda: text, name="dump", read_only=True)
    rt = runtime(covey.ModelAgent("a", tools=[dump]), model=model)
    outcome = await rt.run("a")

    seen = [message.text for message in model.requests[-1].messages if message.role == "tool"]
    assert all(len(each.encode()) <= 100_000 for each in seen)
    assert "[Cut: characters" in seen[0]
    assert seen[0].endswith("line 1399999 é\n")
    pages = "".join(each.partition("\n[")[0] for each in seen)
    assert len(pages) > 200_000
    assert text.startswith(pages)
    assert [len(request.tools) for request in model.requests] == [1, 2, 2, 2]
    assert text in [getattr(event, "value", None) for event in await rt.events(outcome.run)]


@pytest.mark.parametrize("passed_by", ["delegation", "workflow"])
async def test_seven_reports_that_exceed_the_window_together_are_each_excerpted(runtime, passed_by):
    reporters = [covey.agent(lambda n=None: "fact " * 4000, name=f"r{n}") for n in range(7)]
    script = [[call("delegate", agent=r.name, prompt="Report.") for r in reporters], "done"]
    replies = iter(script if passed_by == "delegation" else script[1:])
    model = ScriptedModel(windowed(16_000, lambda _: next(replies)), context=16_000)
    boss = covey.ModelAgent("boss", agents=reporters)
    flow = covey.Sequential("flow", agents=[*reporters, boss])

    outcome = await runtime(boss, flow, model=model).run(
        "boss" if passed_by == "delegation" else "flow"
    )

    assert outcome.result == "done"
    assert "".join(m.text for m in model.requests[-1].messages).count("[Cut: characters") == 7


@pytest.mark.parametrize("window_is_known", [True, False])
async def test_sixty_rounds_are_compacted_keeping_the_task(runtime, window_is_known):
    model = ScriptedModel(windowed(8000, rounds(60)), context=8000 if window_is_known else None)
    rt = runtime(covey.ModelAgent("a", tools=[fetch]), model=model)

    outcome = await rt.run("a", "Fetch all sixty pages.")

    assert outcome.result == "done"
    assert sum(request.tokens > 8000 for request in model.requests) == (not window_is_known)
    last = model.requests[-1].messages
    assert last[0].text == (
        "<earlier>\nNotes on what was fetched.\n</earlier>\n\nFetch all sixty pages."
    )
    assert last[-1].text.startswith("page 60 ")
    assert "Notes on what" in [r for r in model.requests if is_summary(r)][-1].messages[0].text
    assert (await rt.replay(outcome.run)).differences == []


async def test_compaction_is_not_redone_on_a_resume_with_another_window(runtime):
    gate = covey.tool(lambda: "passed", name="gate", approval=True)
    script = rounds(20)
    small = ScriptedModel(
        windowed(8000, lambda r: said if (said := script(r)) != "done" else call("gate")),
        context=8000,
    )
    agent = covey.ModelAgent("a", tools=[fetch, gate])
    waiting = await runtime(agent, model=small).run("a", "Fetch.")

    large = ScriptedModel(["done"], context=1_000_000)
    await runtime(agent, model=large).approve(waiting.approvals[0].id)

    assert large.requests[0].messages[:-2] == small.requests[-1].messages


@pytest.mark.parametrize(("context", "requests"), [(2000, 0), (None, 1)])
async def test_if_nothing_fits_there_is_one_clear_error(runtime, context, requests):
    model = ScriptedModel(windowed(2000, lambda _: "never"), context=context)

    outcome = await runtime(covey.ModelAgent("a"), model=model).run("a", "word " * 10_000)

    assert outcome.error.kind == "context"
    assert "do not fit the context window" in outcome.error.message
    assert len(model.requests) == requests


async def test_a_provider_that_always_overflows_is_asked_twice(runtime):
    replies = iter([call("fetch", n=1), call("fetch", n=2)])
    model = ScriptedModel(lambda _: next(replies, covey.ModelError("too long", kind="context")))

    outcome = await runtime(covey.ModelAgent("a", tools=[fetch]), model=model).run("a")

    assert outcome.error.kind == "context"
    assert len([request for request in model.requests if not is_summary(request)]) == 4
