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
