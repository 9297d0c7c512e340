import asyncio

import covey
from tests.workflows.desk import hang

PIPELINE = """pattern: phases, phases: [
{name: research, agents: [r1, r2], parallel: true},
{name: review, agents: [reviewer], requires_approval: true},
{name: deploy, agents: [build, ship], input: {found: '${research.r1}', verdict: '${review}'}}]"""
NAMES = "r1 r2 reviewer build ship"
RESEARCH = {"r1": "R1", "r2": "R2"}


async def test_a_gate_holds_its_phase_and_each_phase_has_a_result(desk):
    desk.flow(PIPELINE, NAMES)

    waiting = await desk.run()
    (gate,) = waiting.approvals
    assert (gate.step, gate.question) == ("flow/review.gate", 'Start the phase "review"?')
    assert (gate.data, desk.calls) == ({"results": {"research": RESEARCH}}, ["r1", "r2"])
    done = await desk.approve(waiting)

    assert done.result == {"research": RESEARCH, "review": "REVIEWER", "deploy": "SHIP"}
    assert desk.tasks["ship"][0].input == {"found": "R1", "verdict": "REVIEWER"}
    assert desk.calls == NAMES.split()


async def test_a_rejected_gate_ends_the_run_with_the_phases_before_it(desk):
    desk.flow(PIPELINE, NAMES)

    outcome = await desk.reject(await desk.run(), by="ops")

    assert (outcome.status, outcome.result["research"]) == ("rejected", RESEARCH)
    assert desk.calls == ["r1", "r2"]


async def test_a_gate_after_a_phase_shows_its_result(desk):
    desk.flow("pattern: phases, phases: [{name: p, agents: [a], approval: after}]", "a")

    (gate,) = (await desk.run()).approvals

    assert (gate.question, gate.data) == ('Accept the result of the phase "p"?', "A")


async def test_yes_answers_gates_and_phases_have_start_and_end_events(desk):
    desk.flow(PIPELINE, NAMES, {"yes": True})

    events = await desk.runtime.events((await desk.run()).run)

    phases = ["flow/research", "flow/review", "flow/deploy"]
    assert [(type(each).__name__, each.step) for each in events if each.step in phases] == [
        (kind, phase) for phase in phases for kind in ("StepStarted", "StepCompleted")
    ]


async def test_a_phase_that_times_out_can_be_skipped(desk):
    desk.flow(
        """pattern: phases, fallback: skip_agent,
        phases: [{name: p, agents: [slow], timeout: 0.05}, {name: q, agents: [a]}]""",
        "a",
        slow=hang,
    )

    assert (await desk.run()).result == {"q": "A"}


async def test_the_agents_of_a_parallel_phase_run_together(runtime):
    both = asyncio.Barrier(2)

    async def meet(task):
        await both.wait()
        return dict(task.context)

    agents = [{"name": name, "agent": meet} for name in "ab"]
    flow = covey.Phases("flow", phases=[{"name": "p", "agents": agents, "parallel": True}])

    assert (await runtime(flow).run("flow")).result == {"p": {"a": {}, "b": {}}}
