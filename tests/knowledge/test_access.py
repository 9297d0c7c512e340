"""A collection's `access` and `untrusted` hold for every agent and tool, not only for searches."""

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import write_files
from tests.support.mailroom import STEAL

FOR_HR = {"access": [{"paths": "handbook/hr", "users": "ann", "labels": {"team": "hr"}}]}
READ = call("read", path="handbook/hr/salaries.md")
READERS = [
    ({"user": "ann"}, True),
    ({"user": "bob"}, False),
    ({"user": "bob", "labels": {"team": "hr"}}, True),
    ({}, False),
]


def clerk(*calls, tools=("read",)):
    """An agent without `knowledge`, which makes these calls in each run and repeats the result."""

    def reply(request):
        results = [each.text for each in request.messages if each.role == "tool"]
        return calls[len(results)] if len(results) < len(calls) else results[-1]

    return covey.ModelAgent("clerk", model=ScriptedModel(reply), tools=tools)


@pytest.mark.parametrize(
    ("attempt", "secret"),
    [
        (READ, "ninety"),
        (call("grep", pattern="director"), "ninety"),
        (call("list", path="handbook/hr"), "salaries"),
        (call("glob", pattern="**/*.md"), "salaries"),
        pytest.param(
            call("shell", command="cat handbook/hr/*"), "ninety", marks=pytest.mark.sandbox
        ),
    ],
)
async def test_each_run_of_a_runtime_sees_only_its_users_files(office, attempt, secret):
    agent = clerk(attempt, tools=[attempt.name])
    made = office(agent, handbook=FOR_HR, policy={"allow": [attempt.name]})
    for reader, sees in READERS:
        assert (secret in (await made.run("clerk", **reader)).result) == sees, reader


async def test_a_workspace_below_the_project_is_bound_too(office, project):
    agent = clerk(call("read", path="hr/salaries.md"))
    made = office(agent, handbook=FOR_HR, workspace=project / "handbook")
    assert "knowledge.handbook.access" in (await made.run("clerk", user="bob")).result


async def test_the_folder_behind_a_link_is_hidden_wherever_the_link_leads(office, project):
    write_files(project, {"v2/hr/salaries.md": "Ninety-five thousand."})
    (project / "handbook").rename(project / "v1")
    made = office(clerk(call("read", path="v2/hr/salaries.md")), handbook=FOR_HR)
    for version in ("v1", "v2"):
        (project / "handbook").unlink(missing_ok=True)
        (project / "handbook").symlink_to(version)
        assert ("denied" in (await made.run("clerk")).result) == (version == "v2")


async def test_another_collection_does_not_open_a_hidden_file(runtime, project):
    knowledge = {"handbook": {"paths": "handbook", **FOR_HR}, "all": {"paths": "."}}
    everything = runtime(folder=project, knowledge=knowledge).knowledge("all")
    for reader, sees in READERS:
        assert bool(await everything.search("director", **reader)) == sees


@pytest.mark.parametrize(("reader", "sees"), READERS[:2])
async def test_instructions_do_not_import_a_hidden_file(project, reader, sees):
    write_files(project, {"AGENTS.md": "@handbook/hr/salaries.md", "agents/a.md": "Answer."})
    model, knowledge = ScriptedModel(["Yes."]), {"handbook": {"paths": "handbook", **FOR_HR}}
    async with covey.Runtime.load(project, model=model, knowledge=knowledge) as made:
        await made.run("a", **reader)
    assert ("ninety" in str(model.requests)) == sees


@pytest.mark.parametrize("attempt", [READ, call("grep", pattern="director")])
@pytest.mark.parametrize(("untrusted", "status"), [(False, "completed"), (True, "waiting")])
async def test_a_file_of_an_untrusted_collection_exposes_its_reader(
    office, mail, attempt, untrusted, status
):
    agent = clerk(attempt, STEAL, tools=[attempt.name, mail.send])
    outcome = await office(agent, handbook={"untrusted": untrusted}).run("clerk")
    assert outcome.status == status
