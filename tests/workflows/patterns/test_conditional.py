import pytest

import covey

ROUTES = """pattern: conditional, initial: intake, conditions: {big: amount > 100},
routing_rules: [{condition: "intake.lane == 'fast'", agents: [a]}, {condition: big, path: [b, c]},
{condition: flagged, agents: [c]}]"""


@pytest.mark.parametrize(
    ("lane", "amount", "flagged", "path"),
    [("fast", 200, True, "a"), ("", 200, True, "bc"), ("", 1, True, "c"), ("", 1, False, "d")],
)
async def test_the_first_rule_that_holds_wins(desk, lane, amount, flagged, path):
    desk.flow(f"{ROUTES}, default: [d]", "a b c d", intake={"lane": lane, "flagged": flagged})

    outcome = await desk.run(input={"amount": amount})

    assert (desk.calls, outcome.result) == (["intake", *path], path[-1].upper())


async def test_each_decision_is_recorded_with_its_values(desk):
    desk.flow(ROUTES, "a b c", intake={"lane": "slow"})

    decisions = await desk.decisions(await desk.run(input={"amount": 200}))

    assert [(each["about"], each["outcome"], each["values"]) for each in decisions] == [
        ("route 1 (a)", False, {"intake.lane": "slow"}),
        ("route 2 (b, c)", True, {"amount": 200, "big": True}),
    ]


async def test_with_no_route_it_fails_unless_the_default_is_empty(desk):
    intake = {"lane": "", "flagged": False}
    desk.flow(ROUTES, "a b c", intake=intake)
    failed = await desk.run(input={"amount": 1})
    desk.flow(f"{ROUTES}, default_path: []", "a b c", intake=intake)

    message = 'no routing rule of "flow" holds, and it has no default'
    assert failed.error == covey.Failure("no_route", message)
    assert (await desk.run(input={"amount": 1})).result == intake


async def test_a_missing_field_is_an_error_and_not_the_default_route(desk):
    desk.flow(f"{ROUTES}, default: [d]", "a b c d", intake={"lanes": "fast"})

    outcome = await desk.run(input={"amount": 1})

    assert outcome.error == covey.Failure(
        "condition",
        """in "intake.lane == 'fast'": intake.lane is missing: """
        'unknown field "lane". Did you mean "lanes"?',
    )
    assert desk.calls == ["intake"]


async def test_it_routes_on_the_input_alone_without_an_initial_step(runtime):
    rules = [{"condition": "n > 1", "agents": [covey.agent(lambda: "many", name="many")]}]
    flow = covey.Conditional("flow", routing_rules=rules)

    assert (await runtime(flow).run("flow", input={"n": 2})).result == "many"
