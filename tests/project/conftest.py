import pytest

import covey
from covey.testing import ScriptedModel
from tests.support import write_files
from tests.support.checks import check_project


@pytest.fixture
async def load(tmp_path):
    """Lays out a project and loads it. Each call gets a folder of its own."""
    loaded = []

    def make(files, **overrides):
        folder = tmp_path / f"project-{len(loaded)}"
        folder.mkdir(exist_ok=True)
        loaded.append(covey.Runtime.load(write_files(folder, files), **overrides))
        return loaded[-1]

    yield make
    for each in loaded:
        await each.aclose()


@pytest.fixture
def refusal(load):
    """The message with which a project refuses to run `agent`."""

    async def refused(files, agent="a"):
        with pytest.raises(covey.ConfigError) as caught:
            await load(files).run(agent, "Go.")
        return str(caught.value)

    return refused


@pytest.fixture
def check(load, tmp_path_factory):
    """The lines of `covey check`, run in this process. `load` puts `sys.path` back."""

    async def lines(files):
        folder = write_files(tmp_path_factory.mktemp("checked"), files)
        found = await check_project(folder)
        assert not (folder / ".covey").exists()
        return [": ".join(filter(None, [m.where, m.severity, m.message])) for m in found]

    return lines


@pytest.fixture
def listed(load):
    """A project's agents by name, as `covey agents --json` has them."""

    async def agents(files, **overrides):
        return {each["name"]: each for each in await load(files, **overrides).agents()}

    return agents


@pytest.fixture
def play(load):
    """Runs an agent whose model makes these calls. Gives its first request, and their results."""

    async def played(files, *calls, agent="a", **overrides):
        model = ScriptedModel([list(calls), "Done."] if calls else ["Done."])
        runtime = load(files, model=model, journal=":memory:", **overrides)
        outcome = await runtime.run(agent, "Go.")
        assert outcome.status == "completed", (outcome.error, outcome.approvals)
        return model.requests[0], [each.text for each in model.requests[-1].messages[2:]]

    return played
