import pytest

import covey


async def shares(runtime, **weights):
    agents = [covey.agent(lambda ctx: ctx.agent, name=name) for name in weights]
    flow = covey.Split("flow", variants=weights, key="input")
    each = covey.FanOut("each", items="input", agent=flow, concurrency=100)
    outcome = await runtime(each, *agents, journal=":memory:").run("each", input=list(range(400)))
    return list(outcome.result.values())


@pytest.mark.slow
async def test_shares_follow_the_weights_and_a_new_variant_moves_no_other_key(runtime):
    before = await shares(runtime, a=3, b=1, c=0)
    after = await shares(runtime, a=3, b=1, c=1)

    assert before.count("a") == pytest.approx(300, abs=25)
    assert "c" not in before
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"c"}


async def test_without_a_key_a_user_always_gets_the_same_variant(desk):
    desk.flow("pattern: split, variants: [a, {pattern: sequential, agents: [b], weight: 1}]", "a b")

    async def seen(user):
        return {(await desk.run(user=user)).result for _ in range(2)}

    by_user = [await seen(f"u{number}") for number in range(8)]

    assert {frozenset(each) for each in by_user} == {frozenset("A"), frozenset("B")}


def test_some_variant_needs_a_weight():
    with pytest.raises(covey.ConfigError, match="at least one variant needs a weight above 0"):
        covey.Split("flow", variants={"a": 0})
