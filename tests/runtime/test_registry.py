"""An agent that is passed as an object, as in a notebook whose cell is edited and run again."""

import asyncio

import pytest

import covey
from covey.testing import ScriptedModel, call


async def test_an_edited_agent_and_its_delegates_replace_the_earlier_ones(runtime):
    script = {"a": [call("delegate", agent="b", prompt="go"), "ok"] * 2, "b": ["ok"] * 2}
    made = runtime(model=(model := ScriptedModel(script)))

    for version in ("one", "two"):
        helper = covey.ModelAgent("b", f"b {version}")
        await made.run(covey.ModelAgent("a", f"a {version}", agents=[helper]))

    seen = [request.instructions for request in model.requests]
    assert seen == ["a one", "b one", "a one", "a two", "b two", "a two"]


def test_an_edited_function_replaces_the_earlier_one():
    with covey.Runtime(journal=":memory:") as made:
        for version in ("one", "two"):

            def cell(task, version=version):
                return version

            assert made.run_sync(cell).result == made.run_sync("cell").result == version


async def test_no_agent_is_replaced_under_a_run(runtime):
    release, made = asyncio.Event(), runtime()

    async def slow(task):
        await release.wait()
        return "first"

    handle = await made.start(covey.agent(slow, name="a"))
    with pytest.raises(covey.ConfigError, match='two agents called "a"'):
        await made.run(covey.agent(lambda task: "second", name="a"))
    release.set()

    assert (await handle).result == "first"


async def test_an_agent_of_the_project_is_not_replaced(tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/a.md").write_text("Be careful.")

    async with covey.Runtime.load(tmp_path) as made:
        with pytest.raises(covey.ConfigError, match='two agents called "a"'):
            await made.run(covey.ModelAgent("a", "Be bold."))


async def test_an_agent_always_gets_its_own_delegates(runtime):
    delegating = [call("delegate", agent="w", prompt="go"), "ok"]
    model = ScriptedModel({"a": delegating * 2, "b": delegating, "w": ["ok"] * 3})
    a, b = (covey.ModelAgent(n, agents=[covey.ModelAgent("w", f"of {n}")]) for n in "ab")
    made = runtime(model=model)

    for agent in (a, b, a):
        await made.run(agent)

    seen = [request.instructions for request in model.requests if request.agent == "w"]
    assert seen == ["of a", "of b", "of a"]


async def test_two_agents_of_one_name_in_one_team_are_refused(runtime):
    with pytest.raises(covey.ConfigError, match='two agents called "a"'):
        await runtime().run(covey.ModelAgent("a", agents=[covey.ModelAgent("a")]))


async def test_no_agent_is_replaced_under_a_batch_that_is_starting(runtime):
    made = runtime()
    agents = [covey.agent(lambda task, n=n: n, name="a") for n in ("first", "second")]

    first, second = await asyncio.gather(
        *(made.batch(each, ["x"]) for each in agents), return_exceptions=True
    )

    assert [outcome.result async for _, outcome in made.results(first.run)] == ["first"]
    assert isinstance(second, covey.ConfigError)
