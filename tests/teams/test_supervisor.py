"""The built-in supervisor, with its own Markdown agents."""

import json

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.emulator import Say
from tests.support import covey_command, covey_json, write_files
from tests.teams.support import CLAUDE, GPT, OPEN, completed

PLAN = [{"id": "look", "description": "Look it up.", "agent": "researcher", "depends_on": []}]
CRITIQUE = {"feedback": "", "correctness": 1, "completeness": 1, "clarity": 1, "verdict": "APPROVE"}
REVIEW = {"justification": "Sound.", "quality_score": 0.9, "approved": True, "answer": "Paris."}
ROLES = {"You plan": "planner", "You research": "researcher", "You check": "critic"}


def respond_as_the_roles(emulator, review=REVIEW):
    """Returns the model that each role was run on."""
    models = {}
    answers = {"planner": {"subtasks": PLAN}, "critic": CRITIQUE, "reviewer": review}

    def respond(seen):
        role = next((v for k, v in ROLES.items() if seen.system.startswith(k)), "reviewer")
        models[role] = seen.model
        return Say(json.dumps(answers[role]) if role in answers else "Paris [1]")

    emulator.respond = respond
    return models


@pytest.mark.parametrize(
    ("configured", "strong", "standard"),
    [
        (CLAUDE, "claude-opus-5-6", "claude-sonnet-5-6"),
        (GPT, "gpt-6.3-astra", "gpt-6.2-sol"),
        (OPEN, "qwen3:8b", "qwen3:8b"),
    ],
)
async def test_each_role_gets_its_providers_model(load, emulator, configured, strong, standard):
    models = respond_as_the_roles(emulator)

    result = completed(await load(configured).run("supervisor", "The capital of France?"))

    assert (result["result"], result["answer"]) == ({"look": "Paris [1]"}, "Paris.")
    assert result["subtasks"]["look"]["agent"] == "covey:researcher"
    assert [*models.values()] == [strong, standard, standard, strong]


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({"model": CLAUDE}, {}, ["anthropic/claude-opus-5-6", CLAUDE]),
        ({"model": CLAUDE}, {"model": GPT}, [GPT]),
        ({"model": "anthropic/glm-5"}, {}, ["anthropic/glm-5"]),
        (
            {"model": GPT, "providers": {"openai": {"tiers": {"strong": "ours"}}}},
            {},
            ["openai/ours", GPT],
        ),
    ],
)
async def test_a_tier_falls_back_to_the_configured_model(
    runtime, emulator, settings, options, expected
):
    asked = []

    async def look(call, proceed):
        if call.action != "model":
            return await proceed(call)
        asked.extend([call.request.model, *call.request.fallbacks])
        return covey.Reply(covey.Message("assistant", "Hello."))

    made = runtime(covey.ModelAgent("a", model="strong"), middleware=[look], **settings)

    await made.run("a", **options)

    assert asked == expected


@pytest.mark.slow
@pytest.mark.parametrize(("approved", "code"), [(True, 0), (False, 4)])
def test_with_a_key_and_no_files_the_command_prints_the_answer(tmp_path, emulator, approved, code):
    respond_as_the_roles(emulator, REVIEW | {"approved": approved})

    done = covey_command(tmp_path, "run", "supervisor", "The capital of France?", "--id", "r")

    assert (done.returncode, done.stdout) == (code, "Paris.\n")
    assert covey_json(tmp_path, "resume", "r", code=code)["result"]["subtask_count"] == 1


@pytest.mark.slow
def test_without_a_model_it_says_so_once(tmp_path):
    done = covey_command(tmp_path, "run", "supervisor", "A task.")

    assert (done.returncode, done.stderr.count("no model is set")) == (2, 1)


async def test_a_projects_own_agents_replace_no_role_unless_it_says_so(tmp_path):
    workflow = "orchestration:\n  strict: {pattern: supervisor, reviewer: reviewer, workers: res*}"
    files = {f"agents/{name}.md": "Ours." for name in ("reviewer", "researcher")}
    write_files(tmp_path, files | {"workflows/w.yaml": workflow})
    said = {"planner": {"subtasks": PLAN}, "critic": CRITIQUE, "reviewer": REVIEW}
    model = ScriptedModel(lambda request: said.get(request.agent.removeprefix("covey:"), "Found."))

    async with covey.Runtime.load(tmp_path, model=model) as runtime:
        for name in ("supervisor", "strict"):
            completed(await runtime.run(name, "A task."))

    common = ["covey:planner", "researcher", "covey:critic"]
    assert [r.agent for r in model.requests] == [*common, "covey:reviewer", *common, "reviewer"]
    assert model.requests[-1].output_schema["required"] == [*REVIEW]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "said"), [("---\ntools: 5\n---", "agents/supervisor.md:2"), (None, "covey:planner")]
)
def test_the_short_name_is_the_built_in_ones_unless_a_file_claims_it(tmp_path, file, said):
    write_files(tmp_path, {"agents/supervisor.md": file} if file else {})

    done = covey_command(tmp_path, "graph", "supervisor")

    assert said in done.stdout.replace("#58;", ":") + done.stderr
    assert done.returncode == (2 if file else 0)


async def test_a_model_agent_can_delegate_to_a_built_in_one(runtime):
    script = {
        "lead": [call("delegate", agent="covey:coder", prompt="Add."), "Done."],
        "covey:coder": "2",
    }
    model = ScriptedModel(script)

    await runtime(covey.ModelAgent("lead", agents=["covey:coder"]), model=model).run("lead")

    model.assert_done()
