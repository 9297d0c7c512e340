import pytest

import covey
from covey.runtime.reloading import Reloader
from covey.runtime.runtime import config_of, manager_of
from covey.testing import ScriptedModel
from tests.support import write_files

PYTHON = """
    import covey, tempfile
    tempfile.mkdtemp(prefix="imported", dir=".")

    @covey.agent
    def fixed(task):
        return "old"
"""
FILES = {
    "agents/a.md": "---\nname: talker\n---\nFirst.",
    "agents/p.py": PYTHON,
    "workflows/w.yaml": "orchestration: {flow: {agents: [fixed, talker]}}",
}


@pytest.fixture
async def project(tmp_path):
    model = ScriptedModel(lambda request: request.instructions)
    async with covey.Runtime.load(write_files(tmp_path, FILES), model=model) as runtime:
        runtime.add("extra", lambda: "in code")
        reloader = Reloader((await manager_of(runtime)).services, config_of(runtime).project)

        async def edit(files, agent):
            write_files(tmp_path, files)
            await reloader.refresh()
            problems = [str(each) for each in config_of(runtime).registry.problems]
            return (await runtime.run(agent)).result, problems

        edit.runtime, edit.reloader = runtime, reloader
        yield edit


async def test_an_edit_takes_effect_and_runs_no_python_again(project, tmp_path):
    assert await project({"agents/a.md": "---\nname: talker\n---\nNew."}, "flow") == ("New.", [])
    assert await project({"agents/b.md": "Added."}, "b") == ("Added.", [])
    assert await project({}, "extra") == ("in code", [])
    assert len([*tmp_path.glob("imported*")]) == 1

    (tmp_path / "agents/b.md").unlink()
    with pytest.raises(covey.ConfigError, match='unknown agent "b"'):
        await project({}, "b")


@pytest.mark.parametrize(
    ("file", "text", "agent", "result"),
    [
        ("agents/a.md", "---\nnam: [\n---\nNew.", "talker", "First."),
        ("agents/a.md", "---\nname: talker\nagents: [nobody]\n---\nNew.", "talker", "First."),
        ("workflows/w.yaml", "orchestration: [", "flow", "First."),
        ("workflows/w.yaml", "orchestration: {flow: {agents: [nobody]}}", "flow", "First."),
        ("agents/p.py", "def (", "fixed", "old"),
        ("agents/p.py", "@covey.before\ndef (", "fixed", "old"),
    ],
)
async def test_a_broken_edit_is_shown_and_the_last_good_version_serves(
    project, file, text, agent, result
):
    for files in ({file: text}, {"agents/other.md": "Another edit."}):
        still, (problem,) = await project(files, agent)
        assert (still, problem.partition(":")[0]) == (result, file)

    assert await project({file: FILES[file]}, agent) == (result, [])


async def test_a_new_file_that_names_what_does_not_exist_is_shown(project):
    for files in ({"agents/b.md": "---\nagents: [nobody]\n---\nNew."}, {"agents/c.md": "Fine."}):
        _, (problem,) = await project(files, "flow")
        assert problem.startswith('agents/b.md:2: unknown agent "nobody"')


async def test_edited_python_brings_its_agents_and_hooks(project):
    hook = '\n    loud = covey.after(lambda call, result: result.upper(), agent="fixed")'
    code = FILES["agents/p.py"].replace("old", "new")

    assert await project({"agents/p.py": code + hook}, "fixed") == ("NEW", [])
    assert await project({"agents/p.py": code}, "fixed") == ("new", [])


async def test_settings_wait_for_a_restart(project):
    await project({"covey.yaml": "limits: {depth: 0}"}, "flow")

    assert project.reloader.needs_restart == ["covey.yaml"]


async def test_an_agent_with_a_model_object_outlives_an_edit_of_python(project):
    code = """
        import covey, covey.testing
        model = covey.testing.ScriptedModel(lambda request: "{}", name="own/model")
        own = covey.ModelAgent("own", model=model)
    """

    for word in ("old", "newer"):
        assert await project({"agents/own.py": code.format(word)}, "own") == (word, [])


async def test_a_rename_shows_the_files_that_need_the_old_name(project):
    _, (problem,) = await project({"agents/a.md": "---\nname: speaker\n---\nFirst."}, "speaker")

    assert problem.startswith('workflows/w.yaml:1: unknown agent "talker"')


async def test_instructions_skills_and_aliases_follow_their_files(project):
    result, _ = await project({"AGENTS.md": "Use tabs.", "skills/s/SKILL.md": "Sort."}, "a")
    assert (result[:6], result[-9:]) == ("First.", "Use tabs.")
    assert "skill" in (await project.runtime.agents())[-1]["tools"]

    assert (await project({"agents/a.md": "---\ntools: [\n---\n"}, "talker"))[0] == result
