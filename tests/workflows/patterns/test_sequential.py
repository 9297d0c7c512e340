import pytest

import covey
from covey.testing import ScriptedModel
from tests.workflows.desk import fail, hang


async def test_each_step_gets_the_task_and_all_earlier_results(runtime):
    seen = {}

    def step(name):
        def work(task):
            seen[name] = (task.prompt, task.input, dict(task.context))
            return name.upper()

        return covey.agent(work, name=name)

    flow = covey.Sequential("flow", agents=["a", "b", "c"])
    outcome = await runtime(flow, *map(step, "abc")).run("flow", "Go.", input=1)

    assert outcome.result == "C"
    assert seen["a"] == ("Go.", 1, {})
    assert seen["c"] == ("Go.", 1, {"a": "A", "b": "B"})


async def test_a_model_reads_earlier_results_by_name(runtime):
    model = ScriptedModel(["fine"])
    credit = covey.agent(lambda: {"score": 700}, name="credit")
    flow = covey.Sequential("flow", agents=[credit, covey.ModelAgent("risk")])

    await runtime(flow, model=model).run("flow", "Decide.")

    assert model.requests[0].messages[0].text == (
        '<result name="credit">\n{"score":700}\n</result>\n\nDecide.'
    )


async def test_a_step_can_have_its_own_name_prompt_and_input(desk):
    desk.flow(
        """agents: [a, {name: again, agent: a, prompt: 'Check ${a.n} for ${who}. $${kept}',
        input: {n: '${a.n + 1}', asked: '${prompt}'}}, b]""",
        "b",
        a={"n": 1},
    )

    await desk.run(prompt="Go.", input={"who": "${a}"})

    task = desk.tasks["a"][1]
    assert (task.prompt, task.input) == ("Check 1 for ${a}. ${kept}", {"n": 2, "asked": "Go."})
    assert desk.context("b") == {"a": {"n": 1}, "again": {"n": 1}}


async def test_result_names_another_step_than_the_last(desk):
    desk.flow("path: [a, b], result: a", "a b")

    assert (await desk.run()).result == "A"


@pytest.mark.parametrize(
    ("keys", "who"),
    [
        ("agents: [a, {agent: slow, timeout: 0.1}, b]", "slow"),
        ("agents: [a, slow, b], timeout_seconds: 0.1", "flow"),
    ],
)
async def test_a_timeout_fails_the_run_and_keeps_the_work_before_it(desk, keys, who):
    desk.flow(keys, "a b", slow=hang)

    outcome = await desk.run()

    assert outcome.error == covey.Failure("timeout", f'"{who}" reached its timeout of 0.1 s')
    assert outcome.result == {"a": "A"}


async def test_a_failure_stops_the_steps_after_it(desk):
    desk.flow("agents: [a, broken, b]", "a b", broken=fail)

    outcome = await desk.run()

    assert (outcome.status, outcome.result, desk.calls) == ("failed", {"a": "A"}, ["a", "broken"])


@pytest.mark.parametrize(
    ("receives", "input", "context"),
    [
        ("[application, intake_assessment]", 7, {"intake": "INTAKE"}),
        ("[credit_agent]", None, {"credit": "CREDIT"}),
        ("all_assessments", None, {"intake": "INTAKE", "credit": "CREDIT"}),
        ("[]", None, {}),
    ],
)
async def test_a_step_receives_what_is_listed_and_nothing_else(desk, receives, input, context):
    rule = f"context_passing: {{risk_agent: {{receives: {receives}}}}}"
    desk.flow(f"agents: [intake, credit, risk], {rule}", "intake credit risk")

    await desk.run(prompt="Go.", input=7)

    assert desk.tasks["risk"] == [covey.Task("Go." if input else "", input, context=context)]


async def test_the_input_schema_is_checked_before_anything_runs(desk):
    schema = "input_schema: {type: object, required: [id]}"
    desk.load(
        f"""
        orchestration:
          inner: {{agents: [a], {schema}}}
          outer: {{agents: [inner]}}
        """,
        "a",
    )

    with pytest.raises(covey.ConfigError, match="'id' is a required property"):
        await desk.run("inner", input={})
    nested = await desk.run("outer", input={})

    message = """the input of "inner" is wrong: 'id' is a required property"""
    assert (nested.error, desk.calls) == (covey.Failure("input", message), [])
    assert (await desk.run("outer", input={"id": 1})).result == "A"


@pytest.mark.parametrize("step", ["flow", "first", "second"])
async def test_a_fork_keeps_the_inputs_defaults(runtime, step):
    def first(task):
        return task.input["currency"]

    def second(task):
        return [task.context["first"], task.input["currency"]]

    schema = {"type": "object", "properties": {"currency": {"default": "USD"}}}
    made = runtime(covey.Sequential("flow", agents=[first, second], input_schema=schema))
    outcome = await made.run("flow", input={})

    fork = await made.fork(outcome.run, step)

    assert (fork.error, fork.result) == (None, ["USD", "USD"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"agents": []}, "agents: .*at least 1"),
        ({"agents": ["a", "a"]}, 'two steps are called "a"'),
        ({"agents": ["a"], "timeot": 1}, 'Did you mean "timeout"'),
        ({"agents": ["a"], "result": "b"}, 'unknown step "b"'),
        ({"agents": ["a", "b"], "handoff_rules": {"b_to_a": {}}}, "in the order they run: a, b"),
        ({"agents": ["a"], "conditions": {"x": "y", "y": "x"}}, "depends on itself"),
        ({"agents": [{"agent": "a", "prompt": "${1 +}"}]}, "not a valid expression"),
        ({"agents": [{"pattern": "lop"}]}, 'Did you mean "loop"'),
    ],
)
def test_a_mistake_in_the_keys_is_named(keys, message):
    with pytest.raises(covey.ConfigError, match=message):
        covey.Sequential("flow", **keys)
