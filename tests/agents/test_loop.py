import asyncio

import pytest
from pydantic import BaseModel, Field

import covey
from covey.testing import ScriptedModel, call
from tests.support import until


def results(model):
    return [m.text for m in model.requests[-1].messages if m.role == "tool"]


class Timeline:
    """Tools that note when they begin and end. None ends until `together` have run at once."""

    def __init__(self, together):
        self.together = together
        self.log, self.running, self.most = [], 0, 0

    def tool(self, name, **options):
        async def work(n: int) -> int:
            self.log.append(f"+{name}{n}")
            self.running += 1
            self.most = max(self.most, self.running)
            await until(lambda: self.most >= self.together)
            await asyncio.sleep(0.03 / n)  # Later calls finish sooner.
            self.running -= 1
            self.log.append(f"-{name}{n}")
            return n

        return covey.tool(work, name=name, **options)


async def test_a_run_is_this_sequence_of_events(runtime):
    add = covey.tool(lambda a, b: a + b, name="add")
    model = ScriptedModel([call("add", a=1, b=2), "It is 3."])
    rt = runtime(covey.ModelAgent("sums", tools=[add]), model=model)

    events = [event async for event in rt.stream("sums", "1 + 2?")]

    assert [(type(event).__name__, event.step) for event in events] == [
        ("RunStarted", ""),
        ("StepStarted", "sums"),
        ("StepStarted", "sums/turn-1"),
        ("Spent", "sums/turn-1"),
        ("StepCompleted", "sums/turn-1"),
        ("StepStarted", "sums/add-1.1"),
        ("Noted", "sums/add-1.1"),
        ("EffectIntended", "sums/add-1.1"),
        ("StepCompleted", "sums/add-1.1"),
        ("StepStarted", "sums/turn-2"),
        ("TextDelta", "sums/turn-2"),
        ("Spent", "sums/turn-2"),
        ("StepCompleted", "sums/turn-2"),
        ("StepCompleted", "sums"),
        ("RunEnded", ""),
    ]
    assert events[-1].outcome.result == "It is 3."
    assert await rt.events(events[0].run) == [event for event in events if event.seq]


async def test_reads_run_together_ten_at_most_and_report_in_call_order(runtime):
    timeline = Timeline(together=10)
    model = ScriptedModel([[call("read", n=n) for n in range(1, 26)], "done"])
    agent = covey.ModelAgent("a", tools=[timeline.tool("read", read_only=True)])

    await runtime(agent, model=model).run("a")

    assert timeline.most == 10
    assert results(model) == [str(n) for n in range(1, 26)]


async def test_writes_run_alone_and_in_order(runtime):
    timeline = Timeline(together=2)
    calls = [call(name, n=n) for n, name in enumerate("rrwwr", 1)]
    tools = [timeline.tool("r", read_only=True), timeline.tool("w")]

    await runtime(covey.ModelAgent("a", tools=tools), model=ScriptedModel([calls, "done"])).run("a")

    assert timeline.log[:2] == ["+r1", "+r2"]
    assert timeline.log[4:] == ["+w3", "-w3", "+w4", "-w4", "+r5", "-r5"]


async def test_delegations_of_one_reply_run_together_and_get_only_their_task(runtime):
    everyone = asyncio.Barrier(12)

    async def meet(request):
        await everyone.wait()
        return repr([message.text for message in request.messages])

    calls = [call("delegate", agent="helper", prompt=f"part {n}") for n in range(12)]
    model = ScriptedModel({"boss": [calls, "done"], "helper": meet})
    boss = covey.ModelAgent("boss", agents=[covey.ModelAgent("helper", description="Helps.")])

    await runtime(boss, model=model).run("boss", "The whole secret plan")

    assert results(model) == [f"['part {n}']" for n in range(12)]
    assert "- helper: Helps." in model.requests[0].tools[0].description


async def test_a_parent_sees_each_childs_true_cause_of_failure(runtime):
    count = covey.tool(lambda n: n, name="count", read_only=True)
    team = [
        covey.ModelAgent("unlucky"),
        covey.ModelAgent("slow", tools=[count], limits={"iterations": 2}),
    ]
    model = ScriptedModel(
        {
            "boss": [[call("delegate", agent=a.name, prompt="Go.") for a in team], "both failed"],
            "unlucky": [covey.ModelError("the key is invalid", kind="auth")],
            "slow": lambda r: ["half way", call("count", n=len(r.messages))],
        }
    )

    await runtime(covey.ModelAgent("boss", agents=team), model=model).run("boss")

    assert all(message.is_error for message in model.requests[-1].messages[-2:])
    assert results(model) == [
        'Error: "unlucky" failed (auth): the key is invalid',
        'Error: "slow" failed (iterations): "slow" reached its limit of 2 iterations '
        "(limits.iterations)\nIts unfinished work: half way",
    ]


async def test_an_agent_can_use_only_what_it_was_given(runtime):
    used = []
    secret = covey.tool(lambda: used.append("tool"), name="launch")
    outsider = covey.agent(lambda: used.append("agent"), name="outsider")
    calls = [
        call("launch"),
        call("delegate", agent="outsider", prompt="Go."),
        call("delegate", agent="colleage", prompt="Go."),
    ]
    model = ScriptedModel([calls, "no luck"])
    boss = covey.ModelAgent("boss", agents=[covey.ModelAgent("colleague")])

    await runtime(boss, outsider, tools=[secret], model=model).run("boss")

    assert used == []
    assert 'unknown tool "launch"' in results(model)[0]
    assert 'unknown agent "outsider"' in results(model)[1]
    assert 'Did you mean "colleague"?' in results(model)[2]


async def test_an_unknown_agent_is_an_error_with_a_suggestion(runtime):
    @covey.agent
    async def caller(task, ctx):
        await ctx.call("calller")

    rt = runtime(caller)

    with pytest.raises(covey.ConfigError, match=r'unknown agent "caler"\. Did you mean "caller"'):
        await rt.run("caler")
    assert 'Did you mean "caller"?' in (await rt.run("caller")).error.message


async def test_the_same_call_with_the_same_result_is_stopped_but_polling_is_not(runtime):
    ticks = iter(range(100))
    tools = [
        covey.tool(lambda: "same", name="stuck", read_only=True),
        covey.tool(lambda: next(ticks), name="poll", read_only=True),
    ]
    model = ScriptedModel([*[call("poll")] * 15, *[call("stuck")] * 10, "unstuck"])
    rt = runtime(covey.ModelAgent("a", tools=tools), model=model)

    outcome = await rt.run("a")

    assert (outcome.error.kind, len(model.requests)) == ("repetition", 25)
    assert "stuck was repeated 10 times" in outcome.error.message
    assert (await rt.resume(outcome.run)).result == "unstuck"


@pytest.mark.parametrize(("stop", "kind"), [("length", "max_output"), ("refusal", "refusal")])
async def test_a_cut_or_declined_reply_is_not_passed_off_as_an_answer(runtime, stop, kind):
    model = ScriptedModel([covey.Reply(covey.Message("assistant", "It is"), stop)])

    outcome = await runtime(covey.ModelAgent("a"), model=model).run("a")

    assert (outcome.status, outcome.error.kind, outcome.result) == ("failed", kind, "It is")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (None, None)),
        ({"temperature": 0.3}, (0.3, None)),
        ({"behavior": "balanced"}, (0.5, 0.85)),
        ({"behavior": "deterministic"}, (0.1, 0.5)),
        ({"behavior": "precise"}, (0.2, 0.6)),
        ({"behavior": "creative"}, (0.7, 0.95)),
        ({"behavior": "exploratory"}, (0.9, 0.98)),
        ({"behavior": "precise", "temperature": 0}, (0, 0.6)),
        ({"behavior": "ours"}, (1.2, None)),
    ],
)
async def test_presets_set_the_sampling(runtime, settings, expected):
    model = ScriptedModel(["hi"])
    behaviors = {"ours": {"temperature": 1.2}}

    await runtime(covey.ModelAgent("a", **settings), model=model, behaviors=behaviors).run("a")

    (request,) = model.requests
    assert (request.temperature, request.top_p) == expected


async def test_a_redefined_default_preset_applies_to_agents_that_name_none(runtime):
    model, behaviors = ScriptedModel(["hi"]), {"balanced": {"temperature": 0.4}}
    await runtime(covey.ModelAgent("a"), model=model, behaviors=behaviors).run("a")
    assert (model.requests[0].temperature, model.requests[0].top_p) == (0.4, None)


async def test_a_runs_model_beats_the_agents_which_beats_the_runtimes(runtime):
    usual, own, forced = (ScriptedModel(lambda _, n=n: n, name=f"x/{n}") for n in "abc")
    rt = runtime(covey.ModelAgent("plain"), covey.ModelAgent("picky", model=own), model=usual)

    assert (await rt.run("plain")).result == "a"
    assert (await rt.run("picky")).result == "b"
    assert (await rt.run("picky", model=forced)).result == "c"


async def test_with_no_model_the_error_shows_the_ways_to_get_one(runtime):
    with pytest.raises(covey.ConfigError, match=r"(?s)no model is set.*ANTHROPIC_API_KEY.*local/"):
        await runtime(covey.ModelAgent("a")).run("a")


async def test_only_what_can_succeed_is_retried_and_then_a_fallback_takes_over(runtime):
    busy = ScriptedModel(lambda _: covey.ModelError("busy", retryable=True), name="x/busy")
    broke = ScriptedModel(lambda _: covey.ModelError("no credit"), name="y/broke")
    fine = ScriptedModel(["fine"], name="z/fine")

    outcome = await runtime(covey.ModelAgent("a"), model=[busy, broke, fine]).run("a")

    assert (outcome.result, len(busy.requests), len(broke.requests)) == ("fine", 5, 1)


async def test_a_task_reaches_the_model_with_its_material_first(runtime, tmp_path):
    (tmp_path / "notes.txt").write_bytes("café".encode("utf-16"))
    picture = covey.File("scan.dat", b"\x89PNG\r\n\x1a\n")
    model = ScriptedModel(["seen"])
    rt = runtime(covey.ModelAgent("a"), model=model)

    await rt.run("a", "Look.", input={"n": 1}, files=[tmp_path / "notes.txt", picture])
    refused = await rt.run("a", files=[covey.File("a.zip", b"PK\0\0\xff\0\0")])

    (message,) = model.requests[0].messages
    assert (
        message.text
        == '<file name="notes.txt">\ncafé\n</file>\n\n<input>\n{"n":1}\n</input>\n\nLook.'
    )
    assert [file.media_type for file in message.files] == ["image/png"]
    assert "cannot read the attached file a.zip" in refused.error.message


class Verdict(BaseModel):
    score: int = Field(le=10)
    why: str = ""


@pytest.mark.parametrize(
    "wrapping",
    [
        "{}",
        "```json\n{}\n```",
        "Here:\n```\n{}\n```\nSee {{this}}.",
        "```json {} ```",
        "For {{x}}, see [1]: {}",
    ],
)
async def test_structured_output_is_found_with_backticks_intact(runtime, wrapping):
    model = ScriptedModel([wrapping.format('{"score": 3, "why": "use ```py\\nx``` here"}')])

    outcome = await runtime(covey.ModelAgent("a", output=Verdict), model=model).run("a")

    assert outcome.result == Verdict(score=3, why="use ```py\nx``` here")


@pytest.mark.parametrize("output", [Verdict, Verdict.model_json_schema()])
async def test_a_mismatch_goes_back_a_bounded_number_of_times_and_names_the_field(runtime, output):
    model = ScriptedModel(["no idea", {"score": 11}, {"score": 12}, {"score": 9}])
    rt = runtime(covey.ModelAgent("a", output=output), model=model)

    outcome = await rt.run("a")

    assert (outcome.error.kind, len(model.requests)) == ("output", 3)
    assert "score: " in outcome.error.message
    assert "score: " in model.requests[2].messages[-1].text
    assert dict((await rt.resume(outcome.run)).result)["score"] == 9


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"temperature": 7}, "temperature: should be less than or equal to 2"),
        ({"thinking": "lots"}, "thinking: should be a number of tokens"),
        ({"limits": {"iteration": 3}}, 'Did you mean "iterations"'),
        ({"output": {"type": "objet"}}, "not a valid JSON Schema"),
        ({"output": {"topic": "string"}}, "would accept anything"),
        ({"output": {"$ref": "#/nope"}}, "leads to nothing"),
        ({"budget": {"usd": -1}}, "usd: should be greater than or equal to 0"),
    ],
)
def test_a_mistake_in_an_agent_is_refused_where_it_is_written(settings, problem):
    with pytest.raises(covey.ConfigError, match=f'agent "a".*{problem}'):
        covey.ModelAgent("a", **settings)


async def test_an_empty_reply_is_no_answer_unless_tools_did_the_work(runtime):
    agent = covey.ModelAgent("a", tools=[covey.tool(lambda: "done", name="act")])

    silent = await runtime(agent, model=ScriptedModel(["", " ", ""])).run("a")
    acted = await runtime(agent, model=ScriptedModel(["", call("act"), ""])).run("a")

    assert silent.error == covey.Failure(
        "output", '"a": no valid answer in 3 tries: the reply is empty'
    )
    assert (acted.status, acted.result) == ("completed", "")


@pytest.mark.parametrize(
    ("output", "reply", "result"),
    [
        ({"type": "string", "enum": ["yes", "no"]}, "yes\n", "yes"),
        ({"type": "object"}, '{"outer": {"inner": 1}, "cut": "of', None),
    ],
)
async def test_bare_text_can_be_an_answer_but_part_of_one_cannot(runtime, output, reply, result):
    agent = covey.ModelAgent("a", output=output)

    outcome = await runtime(agent, model=ScriptedModel(lambda _: reply)).run("a")

    assert (outcome.result if outcome.status == "completed" else None) == result


async def test_a_tool_whose_own_task_was_cancelled_is_an_error_for_the_model(runtime):
    async def tangled():
        helper = asyncio.create_task(asyncio.sleep(10))
        helper.cancel()
        await helper

    model = ScriptedModel([call("tangled"), "it broke"])

    assert (
        await runtime(covey.ModelAgent("a", tools=[tangled]), model=model).run("a")
    ).result == "it broke"
    assert results(model) == ['Error: something that "tangled" waited for was cancelled']


async def test_a_tool_glob_that_can_match_nothing_is_refused(runtime):
    rt = runtime(covey.ModelAgent("a", tools=["githb.*"]), model=ScriptedModel())

    with pytest.raises(covey.ConfigError, match=r'unknown tool "githb\.\*"'):
        await rt.run("a")
