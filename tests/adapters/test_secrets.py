"""A foreign agent that may be a model sees secrets masked. A plain program gets true values."""

import json

import pytest

import covey
from covey.adapters import (
    Adapter,
    CommandAgent,
    ComputerAgent,
    HttpAgent,
    McpAgent,
    Pause,
    Question,
    as_skill,
)
from covey.testing import ScriptedModel
from tests.adapters.endpoint import serving
from tests.adapters.test_computer import Desktop
from tests.adapters.toy import Toy, Toys

SECRET = "tok-0123456789"
TASK = {
    "prompt": f"Use {SECRET}.",
    "input": {"key": SECRET},
    "files": [covey.File("a.txt", SECRET.encode())],
}


@pytest.fixture
def team(runtime):
    def make(agent, adapter=Toys, **settings):
        made = runtime(adapters={"toy": adapter()}, secrets=[SECRET], **settings)
        made.add("it", agent)
        return made

    return make


async def test_a_frameworks_agent_gets_a_masked_task(team):
    heard = []

    await team(Toy(lambda text: heard.append(text) or "Done.")).run("it", **TASK)

    assert (heard[0].count("[redacted]"), SECRET in heard[0]) == (3, False)


async def test_the_model_of_a_computer_agent_gets_a_masked_task(team):
    model = ScriptedModel(["Done."])

    await team(ComputerAgent(screen=Desktop().open), model=model).run("it", **TASK)

    heard = model.requests[0].messages[0].text
    assert (heard.count("[redacted]"), SECRET in heard) == (3, False)


async def test_plain_programs_get_true_values(team):
    def count(arguments):
        return {"content": [{"type": "text", "text": str(arguments["all"].count(SECRET))}]}

    code = f"import sys; print(sys.stdin.read().count({SECRET!r}))"
    with serving(lambda request: request.send(str(request.body.count(SECRET)))) as server:
        programs = [
            HttpAgent(url=server.url, request=["{text}"]),
            CommandAgent(args=["python", "-c", code]),
            McpAgent(handler=count, arguments={"all": "{text}"}),
        ]

        assert [(await team(each).run("it", **TASK)).result for each in programs] == ["3"] * 3


async def test_a_file_with_a_secret_is_sent_in_base64_like_any_other(team):
    (file,) = TASK["files"]

    with serving(lambda request: request.send("")) as server:
        await team(HttpAgent(url=server.url)).run("it", files=[file])

    sent = {"name": "a.txt", "media_type": "text/plain", "base64": file.base64}
    assert json.loads(server.seen[0].body)["files"] == [sent]


async def test_a_long_prompt_is_not_cut_within_a_secret(team):
    made = team(Toy(lambda text: 1 / 0, tool=int))

    failed = await made.run("it", "x" * 488 + SECRET * 2)

    (question,) = (await made.resume(failed.run)).approvals
    assert "tok-" not in json.dumps(question.data)


async def test_the_mask_is_no_value_of_an_output(team):
    echo = covey.adapt(Toy(json.dumps), adapter="toy", output={"type": "string"})

    assert (await team(echo).run("it", SECRET)).error.kind == "output"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"note": SECRET, "data": [SECRET]}, (True, "[redacted]", ["[redacted]"], None)),
        ({"arguments": {"key": "[redacted]", "n": 2}}, (True, "", None, {"key": SECRET, "n": 2})),
        (
            {"arguments": {"n": SECRET}},
            (
                False,
                'the corrected argument "n" holds a secret, which this agent may not see',
                None,
                None,
            ),
        ),
    ],
)
async def test_an_answer_tells_it_no_secret_and_its_tool_gets_no_mask(team, answer, expected):
    heard = []

    class Asks(Adapter):
        async def run(self, target, job):
            if job.state is None:
                return Pause(1, {"q": Question("Push?", {"key": SECRET, "n": 1}, "push")})
            return heard.append(job.answers["q"])

    made = team(covey.adapt("any", adapter="toy"), Asks)
    (question,) = (await made.run("it")).approvals

    await made.approve(question.id, **answer)

    assert [(a.approved, a.note, a.data, a.arguments) for a in heard] == [expected]


async def test_the_caller_of_a_skill_gets_a_masked_result(team):
    answer = await as_skill(team(lambda: SECRET))("it", {})

    assert answer["data"] == "[redacted]"
