"""Each part of a task reaches a foreign agent, or the call fails before it starts."""

import json

import pytest

import covey
from covey.adapters import Adapter, CommandAgent, ComputerAgent, HttpAgent, McpAgent
from covey.adapters.inputs import bind_inputs
from covey.pools.agents import Pool, Strategy
from covey.workflows.patterns.fan_out import FanOut
from covey.workflows.patterns.sequential import Sequential
from tests.adapters.endpoint import serving
from tests.adapters.test_computer import Desktop

NOTES = covey.File("notes.txt", b"willow")
IMAGE = covey.File("scan.png", b"\x89PNG\r\n\x1a\n")
PDF = covey.File("deed.pdf", b"%PDF-1.4")
BINARY = covey.File("data.bin", bytes(range(256)))


class Named(Adapter):
    """Its agent `a,b` has the required inputs `a` and `b`, and returns their values."""

    file_kinds = ("text", "image")

    async def run(self, target, job):
        return bind_inputs(job, target.split(","))


@pytest.fixture
def team(runtime):
    def make(inputs, *others):
        it = covey.adapt(inputs, adapter="named", name="it")
        return runtime(it, *others, adapters={"named": Named()})

    return make


@pytest.fixture
def server():
    with serving(lambda request: request.send(json.loads(request.body or "0"))) as server:
        yield server


def refusal(outcome):
    assert (outcome.error and outcome.error.kind) == "input", outcome
    return outcome.error.message


async def test_an_input_that_is_left_over_gets_the_rest(team):
    outcome = await team("a,b").run("it", "Go.", input={"a": 1, "c": 2}, files=[NOTES])

    rest = '<file name="notes.txt">\nwillow\n</file>\n\n<input>\n{"c":2}\n</input>\n\nGo.'
    assert outcome.result == {"a": 1, "b": rest}


@pytest.mark.parametrize(
    ("inputs", "task", "named"),
    [
        ("a", {"prompt": "Go.", "input": {"a": 1}}, "cannot take the prompt. Its inputs are: a."),
        ("a", {"input": {"a": 1, "b": 2}}, 'cannot take the input key "b".'),
        ("a", {"input": {"a": 1}, "files": [NOTES]}, "cannot take the file notes.txt."),
        ("a", {"prompt": "Go.", "files": [IMAGE]}, "cannot take the file scan.png."),
        ("a", {"files": [PDF, BINARY]}, "cannot read deed.pdf, data.bin. Attach text or images."),
        ("prompt", {"prompt": "Go.", "input": {"prompt": "Other."}}, "cannot take the prompt."),
    ],
)
async def test_what_has_no_place_is_named(team, inputs, task, named):
    made = team(inputs)

    outcome = await made.run("it", **task)

    assert named in refusal(outcome)
    assert (await made.resume(outcome.run)).approvals == []


async def test_an_adapter_takes_only_text_files_unless_it_says_otherwise(runtime):
    class Echo(Adapter):
        async def run(self, target, job):
            return job.text

    outcome = await runtime(adapters={"echo": Echo()}).run("echo:it", "Go.", files=[IMAGE])

    assert "cannot read scan.png. Attach text." in refusal(outcome)


async def test_text_in_another_encoding_must_name_it(team):
    data = "Málaga".encode("cp1252")

    named = await team("a").run("it", files=[covey.File("a.txt", data, encoding="cp1252")])
    unnamed = await team("a").run("it", files=[covey.File("a.txt", data)])

    assert "Málaga" in named.result["a"]
    assert "name its encoding" in refusal(unnamed)


def earlier():
    return "done"


@pytest.mark.parametrize("step", ["it", Pool("pool", agent="it", capacity=1)])
async def test_a_step_takes_what_it_needs_from_what_its_workflow_shares(team, step):
    made = team("a,earlier", Sequential("flow", agents=[earlier, step]))

    outcome = await made.run("flow", "For another step.", input={"a": 1, "b": 2})

    assert outcome.result == {"a": 1, "earlier": "done"}


@pytest.mark.parametrize(
    ("own", "files", "named"),
    [
        ({"prompt": "Be brief."}, [], "the prompt"),
        ({"input": {"a": 1, "b": 2, "typo": 3}}, [], 'cannot take the input key "typo".'),
        ({}, [NOTES], "`receives` keeps files from a step"),
    ],
)
async def test_a_steps_own_task_and_any_file_must_reach_it(team, own, files, named):
    made = team("a", Sequential("flow", agents=[{"agent": "it", **own}]))

    assert named in refusal(await made.run("flow", "Go.", input={"a": 1, "b": 2}, files=files))


async def test_receives_keeps_a_file_from_a_step(team):
    steps = [earlier, {"agent": "it", "receives": ["earlier"]}]

    outcome = await team("earlier", Sequential("flow", agents=steps)).run("flow", files=[PDF])

    assert outcome.result == {"earlier": "done"}


async def test_a_fan_outs_item_must_reach_its_agent(team):
    made = team("a", FanOut("each", items="rows", agent="it"))

    taken = await made.run("each", "Go.", input={"rows": [{"a": 1}]})
    refused = await made.run("each", "Go.", input={"rows": [{"a": 1, "b": 2}]})

    assert taken.result == {"item-1": {"a": 1}}
    assert 'cannot take the input key "b".' in refused.error.message


async def test_a_step_with_no_place_for_a_prompt_can_be_asked_again(team):
    keys = {
        "handoff_validation": True,
        "confidence_threshold": 0.5,
        "retry_policy": {"max_attempts": 2},
    }
    made = team("confidence", Sequential("flow", agents=["it"], **keys))

    outcome = await made.run("flow", input={"confidence": 0.1})

    assert (outcome.error.kind, [each.action for each in outcome.detours]) == (
        "low_confidence",
        ["retried"],
    )


async def test_a_priority_is_for_the_strategy(team):
    routes = [{"pool": Pool("pool", agent="it", capacity=1)}]

    outcome = await team("a", Strategy("s", routes=routes)).run(
        "s", input={"a": 1, "priority": "high"}
    )

    assert outcome.result == {"a": 1}


@pytest.mark.parametrize(
    ("keys", "task", "named"),
    [
        ({"method": "GET"}, {"prompt": "Go."}, "the prompt. A GET has no body."),
        ({"request": ["{input}"]}, {"prompt": "Go.", "input": 1}, "the prompt."),
        ({"request": ["{prompt}"]}, {"prompt": "Go.", "input": [1]}, "the input."),
        ({"request": ["{input.a.0}"]}, {"input": {"a": [1], "b": 2}}, 'the input key "b".'),
        ({"request": ["{prompt}"]}, {"files": [NOTES]}, "the file notes.txt."),
        ({"request": ["{text}"]}, {"files": [NOTES, IMAGE]}, "the file scan.png."),
        ({"request": ["{files.0.base64}"]}, {"files": [PDF, IMAGE]}, "the file scan.png."),
    ],
)
async def test_a_request_that_would_leave_a_part_out_is_not_sent(
    runtime, server, keys, task, named
):
    made = runtime(covey.adapt(HttpAgent(url=server.url, **keys), name="it"))

    assert f"cannot take {named}" in refusal(await made.run("it", **task))
    assert server.seen == []


@pytest.mark.parametrize("template", [None, ["{text}", "{files}"], lambda task: len(task.files)])
async def test_a_request_can_hold_everything(runtime, server, template):
    made = runtime(covey.adapt(HttpAgent(url=server.url, request=template), name="it"))

    outcome = await made.run("it", "Go.", input={"a": 1}, files=[NOTES, IMAGE, PDF])

    assert outcome.status == "completed"


@pytest.mark.parametrize(
    ("agent", "task"),
    [
        (CommandAgent(args=["python", "-c", "pass"]), {"files": [IMAGE]}),
        (CommandAgent(args=["python", "-c", "pass"], send="argument"), {"files": [BINARY]}),
        (McpAgent(handler=print), {"files": [NOTES]}),
        (
            ComputerAgent(screen=Desktop().open),
            {"files": [NOTES], "input": [{"action": "screenshot"}]},
        ),
    ],
)
async def test_other_agents_refuse_a_file_by_name(runtime, agent, task):
    made = runtime()
    made.add("it", agent)

    outcome = await made.run("it", **task)

    assert task["files"][0].name in refusal(outcome)
    assert (await made.resume(outcome.run)).approvals == []
