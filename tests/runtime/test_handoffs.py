"""Handoffs, and conversations behind a router."""

import pytest

import covey
from covey import events
from covey.testing import ScriptedModel, call
from tests.support import write_files

SESSION = {"session": "s"}


@covey.tool(read_only=True)
def look(order: int) -> str:
    return f"order {order} is late"


class Team:
    """An agent hands off to NAME if the message has "AGENT>NAME", and looks if it has "look"."""

    def __init__(self, **triage):
        self.requests, model = [], ScriptedModel(self.reply)
        self.agents = [
            covey.ModelAgent(
                name,
                model=model,
                tools=[look],
                handoffs=others,
                **(triage if name == "triage" else {}),
            )
            for name, others in [
                ("triage", ["billing"]),
                ("billing", ["triage", "tech"]),
                ("tech", []),
            ]
        ]

    def reply(self, request):
        self.requests.append(request)
        place = max(n for n, each in enumerate(request.messages) if each.role == "user")
        words = request.messages[place].text.splitlines()[-1].split()
        results = request.messages[place + 1 :]
        if f"{request.agent}:look" in words and not results:
            return call("look", order=7)
        wanted = [w.partition(">")[2] for w in words if w.startswith(f"{request.agent}>")]
        if wanted and not any(each.is_error for each in results):
            return call("handoff", agent=wanted[0], reason="Yours.")
        return f"{request.agent}: {results[-1].text if results else 'here'}"


async def test_the_specialist_keeps_the_conversation_until_it_hands_over(runtime):
    team = Team()

    async def say(text, session="s"):
        return (await runtime(*team.agents).run("triage", text, session=session)).result

    assert await say("Hello.") == "triage: here"
    assert await say("triage:look triage>billing") == "billing: here"
    told = team.requests[-1].messages
    assert [each.text for each in told[:2]] == ["Hello.", "triage: here"]
    assert all(each in told[-1].text for each in ("order 7 is late", "Yours.", "triage>billing"))

    del team.requests[:]
    assert await say("billing:look") == "billing: order 7 is late"
    assert {each.agent for each in team.requests} == {"billing"}
    assert await say("Other.", "other") == "triage: here"
    assert await say("billing>tech") == "tech: here"
    assert await say("Still?") == "tech: here"
    history = team.requests[-1].messages
    assert [c.name for each in history for c in each.calls] == [
        "look",
        "handoff",
        "look",
        "handoff",
    ]
    assert [each.text for each in history if each.role == "assistant" and each.text] == [
        *("triage: here", "billing: here", "billing: order 7 is late", "tech: here")
    ]
    rt = runtime(*team.agents)
    assert [(await rt.replay(each.run)).differences for each in await rt.runs()] == [[]] * 6


async def test_handing_back(runtime):
    rt = runtime(*Team().agents)
    await rt.run("triage", "triage>billing", **SESSION)
    assert (await rt.run("triage", "billing>triage", **SESSION)).result == "triage: here"
    assert (await rt.run("triage", "Now?", **SESSION)).result == "triage: here"


async def test_a_loop_of_handoffs_ends_in_an_answer(runtime):
    outcome = await runtime(*Team().agents).run("triage", "triage>billing billing>triage")
    assert "handed off too often" in outcome.result


async def test_policy_and_budgets_carry_over_to_later_turns(runtime):
    rt = runtime(*Team(policy={"deny": ["look"]}).agents)
    await rt.run("triage", "triage>billing", **SESSION)
    assert "denied" in (await rt.run("triage", "billing:look", **SESSION)).result
    poor = runtime(*Team(budget={"tokens": 1}).agents)
    assert (await poor.run("triage", "Hi.", **SESSION)).error.kind == "budget"
    denied = runtime(*Team().agents, policy={"deny": ["handoff(billing)"]})
    assert (await denied.run("triage", "triage>billing")).result.startswith("triage: Error")


async def test_a_function_hands_off(runtime):
    calls = []

    async def front(task, ctx):
        calls.append(task.prompt)
        return await ctx.handoff("tech", "A fault.")

    rt = runtime(front, *Team().agents)
    results = [(await rt.run("front", text, **SESSION)).result for text in ("One.", "Two.")]
    assert (results, calls) == (["tech: here"] * 2, ["One."])


async def test_a_delegate_cannot_hand_off(runtime):
    team = Team()
    script = [call("delegate", agent="triage", prompt="Hi."), "Done."]
    lead = covey.ModelAgent("lead", model=ScriptedModel(script, name="lead"), agents=["triage"])
    stream = [each async for each in runtime(lead, *team.agents).stream("lead")]
    assert [each.name for each in team.requests[0].tools] == ["look"]
    assert (
        "".join(e.text for e in stream if isinstance(e, events.TextDelta) and e.for_user) == "Done."
    )


@pytest.mark.parametrize("way", ["workflow", "function"])
async def test_behind_a_router(runtime, way):
    team, output = Team(), {"type": "object"}
    router = covey.ModelAgent(
        "router", model=ScriptedModel(lambda _: '{"to": "tech"}', name="router"), output=output
    )

    async def desk(task, ctx):
        to = (await ctx.call("router", task.prompt)).result["to"]
        return (await ctx.call(to, task.prompt, history=task.history, for_user=True)).result

    rules = [{"condition": "to == 'tech'", "agents": ["tech"]}]
    flow = covey.Conditional("desk", initial="router", routing_rules=rules)
    rt = runtime(flow if way == "workflow" else desk, router, *team.agents)
    stream = [each async for each in rt.stream("desk", "tech:look", **SESSION)]
    deltas = [each for each in stream if isinstance(each, events.TextDelta)]
    assert "".join(each.text for each in deltas) == "tech: order 7 is late"
    assert all(each.for_user for each in deltas)

    await rt.run("desk", "Thanks.", **SESSION)
    assert [(each.role, each.text) for each in team.requests[-1].messages[:-1]] == [
        *(("user", "tech:look"), ("assistant", ""), ("tool", "order 7 is late")),
        ("assistant", "tech: order 7 is late"),
    ]


@pytest.mark.parametrize(
    ("written", "has_tool"), [("[b]", True), ("[{label: Go, agent: b}]", False)]
)
async def test_copilots_buttons_give_the_model_nothing(tmp_path, written, has_tool):
    write_files(
        tmp_path, {"agents/a.md": f"---\nhandoffs: {written}\n---\nA.", "agents/b.md": "B."}
    )
    model = ScriptedModel(["Hi."])
    async with covey.Runtime.load(tmp_path, model=model) as rt:
        await rt.run("a")
    assert ("handoff" in [each.name for each in model.requests[0].tools]) == has_tool


@pytest.mark.parametrize("first", ["triage", "flow"])
async def test_an_attachment_stays_in_the_history_of_an_inner_agent(runtime, first):
    team = Team()
    rt = runtime(*team.agents, covey.Sequential("flow", steps=["triage"]))
    await rt.run(first, "triage>billing", **SESSION)
    await rt.run(first, "See this.", files=[covey.File("a.txt", b"Serial 42")], **SESSION)
    await rt.run(first, "And?", **SESSION)

    assert sum("Serial 42" in each.text for each in team.requests[-1].messages) == 1


async def test_a_handoff_after_a_wait_outlasts_the_turns_in_between(runtime):
    @covey.agent
    async def desk(task, ctx):
        if task.prompt != "Refund.":
            return "desk"
        await ctx.approve("May I?")
        return await ctx.handoff("tech")

    rt = runtime(desk, *Team().agents)
    waiting = await rt.run("desk", "Refund.", **SESSION)
    assert (await rt.run("desk", "Any news?", **SESSION)).result == "desk"
    await rt.approve(waiting.approvals[0].id)

    assert (await rt.run("desk", "And now?", **SESSION)).result == "tech: here"


async def test_a_specialist_that_a_hook_refuses_does_not_keep_the_conversation(runtime):
    @covey.before(action="agent", when=lambda call: call.name == "billing")
    def closed(call):
        raise covey.Rejected("billing is closed")

    rt = runtime(*Team().agents, middleware=[closed])
    assert (await rt.run("triage", "triage>billing", **SESSION)).status == "rejected"
    assert (await rt.run("triage", "Hello?", **SESSION)).result == "triage: here"


@pytest.mark.parametrize("step", ["triage", "turn-1"])
async def test_a_fork_of_a_specialists_turn_is_the_specialists(runtime, step):
    rt = runtime(*Team().agents)
    await rt.run("triage", "triage>billing", **SESSION)
    later = await rt.run("triage", "And?", **SESSION)
    assert (await rt.fork(later.run, step)).result == "billing: here"
