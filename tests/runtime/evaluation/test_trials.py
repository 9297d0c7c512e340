import itertools
from xml.etree import ElementTree

import pytest

import covey
from covey.testing import ScriptedModel, call


def whys(report):
    return [next(iter(e["variants"].values()))[0]["why"] for e in report.result["results"]]


async def test_handwritten_cases_are_live_unless_they_have_stubs_or_are_protected(runtime, shop):
    clerk, case = shop.clerk(), {"prompt": "Refund 7", "status": "completed"}
    await runtime.evaluate(clerk, [case], tools="recorded")
    await runtime.evaluate(clerk, [case | {"tools": {"lookup": {"paid": 1}}}])
    other_order = [{"tool": "refund", "arguments": {"order": 8, "amount": 40}}]
    await runtime.evaluate(clerk, [case | {"tools": other_order}], tools="live")
    assert shop.refunds == []
    await runtime.evaluate(clerk, [case])
    assert shop.refunds == [(7, 40)]


async def test_a_condition_sees_calls_agents_cost_and_turns(runtime, shop):
    conditions = [
        "tools == ['lookup', 'refund'] and arguments.refund.amount == 40 and counts.refund == 1",
        "calls[0].result.paid == 40 and agents == ['clerk'] and turns == 3 and counts.write == 0",
        "'refund' not in tools",
    ]
    cases = [{"prompt": "Refund 7", "expect": each} for each in conditions]
    cases.append(
        {"prompt": "Refund 7", "expected_calls": [{"tool": "refund", "arguments": {"amount": 9}}]}
    )
    assert whys(await runtime.evaluate(shop.clerk(), cases, tools="recorded")) == [
        None,
        None,
        "'refund' not in tools does not hold",
        'refund was not called with {"amount":9}, but with {"order":7,"amount":40}',
    ]


async def test_scripted_approvals_win_over_yes_and_the_callback(tmp_path, shop):
    asked = []
    cases = [
        {"approvals": [False], "expect": "'rejected' in result"},
        {
            "approvals": [{"tool": "refund", "arguments": {"order": 7, "amount": 5}}],
            "status": "completed",
        },
        {"tools": {}, "expected": "Done: ok"},
    ]
    async with covey.Runtime(folder=tmp_path, yes=True, on_approval=asked.append) as runtime:
        report = await runtime.evaluate(
            shop.clerk(400), [e | {"prompt": "Refund 7"} for e in cases]
        )
    report.check()
    assert (shop.refunds, asked) == ([(7, 5)], [])


async def test_an_interrupted_evaluations_approvals_are_not_put_to_people(runtime, shop):
    runtime.subscribe(lambda e: isinstance(e, covey.events.ApprovalAsked) and runtime.interrupt())
    cases = [{"prompt": "Refund 7", "approvals": [True], "status": "completed"}]
    await runtime.evaluate(shop.clerk(400), cases, id="eval")
    assert ((await runtime.runs("eval"))[0].status, shop.refunds) == ("interrupted", [])
    assert await runtime.approvals() == await runtime.approvals("eval") == []


async def test_an_approval_with_no_answer_is_named(runtime, shop):
    report = await runtime.evaluate(shop.clerk(400), [{"prompt": "Refund 7", "expected": "x"}])
    assert whys(report) == ["it ended waiting: the case has no answer for refund"]
    assert await runtime.approvals() == []


async def test_turns_are_one_conversation_with_checks_of_their_own(runtime):
    def reply(request):
        said = [each.text for each in request.messages if each.role == "user"]
        return "+".join(said)

    echo = covey.ModelAgent("echo", model=ScriptedModel(reply))
    history = [{"role": "user", "content": "0"}, {"role": "assistant", "content": "0"}]
    cases = [
        {
            "history": history,
            "turns": ["a", {"prompt": "b", "expected": "0+a+b"}, "c"],
            "expected": "0+a+b+c",
            "expect": "turns == 3",
        },
        {"turns": [{"prompt": "a", "expected": "x"}, "b"]},
    ]
    assert whys(await runtime.evaluate(echo, cases, repeat=2)) == [
        None,
        "turn 1: result is a, not x",
    ]


async def test_the_next_turn_answers_a_question(runtime):
    @covey.agent
    async def size(ctx: covey.Context):
        return await ctx.ask("Which size?")

    case = {"turns": [{"prompt": "Shoes", "expected": "Which size?"}, "44"], "expected": "44"}
    (await runtime.evaluate(size, [case, {"answers": ["45"], "expected": "45"}])).check()


async def test_timers_are_skipped_only_without_real_effects(runtime):
    sent = []

    @covey.agent
    async def remind(ctx: covey.Context):
        await ctx.sleep("3d")
        return await ctx.step("send", lambda: sent.append(1))

    cases = [{"tools": {"send": "sent"}, "expected": "sent"}, {"status": "waiting"}]
    (await runtime.evaluate(remind, cases)).check()
    assert sent == []


async def test_a_trial_sees_memory_and_boards_and_changes_neither(runtime):
    @covey.agent
    async def counter(ctx: covey.Context):
        board, seen = ctx.blackboard.shared("stock"), []
        for _ in range(2):
            seen += [await ctx.memory.get("visits"), await board.get("left")]
            await ctx.memory.put("visits", seen[-2] + 1)
            await board.write("left", seen[-1] - 1)
        return [ctx.user, ctx.labels["team"], await ctx.memory.get("name"), *seen]

    await runtime.memory("ann").put("visits", 1)
    await runtime.memory("ann").put("name", "Ann")
    await runtime.blackboard("stock").write("left", 9)
    case = {"user": "ann", "labels": {"team": "hr"}, "expected": ["ann", "hr", "Ann", 1, 9, 2, 8]}
    (await runtime.evaluate(counter, [case], repeat=3)).check()
    assert await runtime.memory("ann").get("visits") == 1
    assert await runtime.blackboard("stock").get("left") == 9
    rows = "SELECT (SELECT count(*) FROM memories), (SELECT count(*) FROM board_entries)"
    assert await runtime._store.read(lambda db: tuple(db.execute(rows).fetchone())) == (2, 1)


async def test_a_trial_uses_none_of_its_users_budget(tmp_path):
    agent = covey.ModelAgent("a", model=ScriptedModel(lambda _: "Hello."))
    caps = [{"per": "user", "tokens": 1, "window": "1d"}]
    async with covey.Runtime(folder=tmp_path, budgets=caps) as runtime:
        (await runtime.evaluate(agent, [{"user": "ann", "expected": "Hello."}])).check()
        assert [each["user"] for each in await runtime.spend()] == [None]


async def test_repeats_show_the_flaky_cases(runtime):
    tosses = itertools.cycle([True, False])

    @covey.agent
    async def coin(task: covey.Task):
        return next(tosses) if task.prompt == "toss" else True

    cases = [{"id": each, "prompt": each, "expected": True} for each in ("toss", "sure")]
    report = await runtime.evaluate(coin, cases, repeat=4)
    (variant,) = report.result["variants"]
    assert (variant["passed"], variant["trials"], variant["pass_rate"]) == (6, 8, 0.75)
    assert (variant["always_pass_rate"], variant["flaky"]) == (0.5, ["toss"])
    report.check(fail_under=0.75)
    with pytest.raises(
        AssertionError, match=r"(?s)coin passed 6 of 8.*toss, coin: result is false"
    ):
        report.check()
    (failure,) = ElementTree.fromstring(report.junit()).iter("failure")
    assert failure.get("message") == "2 of 4 failed: result is false, not true"


async def test_scorers_and_deps(runtime):
    @covey.agent
    async def price(task: covey.Task, ctx: covey.Context):
        return ctx.deps[task.prompt]

    def cheap(transcript):
        assert transcript.result < 5, "too dear"

    async def dollars(transcript):
        return transcript.result

    cases = [{"prompt": "tea"}, {"prompt": "cake"}]
    report = await runtime.evaluate(
        price, cases, scorers=[cheap, dollars], deps={"tea": 2, "cake": 8}
    )
    assert report.result["variants"][0]["scores"] == {"cheap": 0.5, "dollars": 5}
    assert whys(report)[1].startswith("the scorer cheap said no: too dear")


async def test_a_broken_scorer_blames_no_variant_and_no_trial_runs_twice(runtime, shop):
    is_broken = [True]

    def scorer(transcript):
        return 1 / (not is_broken[0])

    arguments = (shop.clerk(), [{"prompt": "Refund 7"}])
    with pytest.raises(covey.StepError, match='scorer scorer failed on the case "1": ZeroDiv'):
        await runtime.evaluate(*arguments, scorers=[scorer], id="e")
    assert "call runtime.evaluate again" in (await runtime.resume("e")).error.message
    is_broken[0] = False
    (await runtime.evaluate(*arguments, scorers=[scorer], id="e")).check()
    assert shop.refunds == [(7, 40)]


async def test_variants_and_baselines_are_compared_case_by_case(runtime):
    def passing(name, count):
        return covey.agent(lambda task: task.input < count, name=name)

    cases = [{"input": n, "expected": True} for n in range(8)]
    old, worse, close = passing("old", 8), passing("worse", 1), passing("close", 6)
    comparisons = (await runtime.evaluate([old, worse, close], cases)).result["comparisons"]
    assert [each["verdict"] for each in comparisons] == ["worse", "not shown"]
    assert comparisons[1]["cases_needed"] == 29
    baseline = await runtime.evaluate(old, cases)
    (await runtime.evaluate(close, cases)).check(baseline=baseline)
    with pytest.raises(AssertionError, match=r"(?s)7 broke and 0 improved.*broke: 1, 2, 3, 4, 5"):
        (await runtime.evaluate(worse, cases[::-1])).check(baseline=baseline)


async def test_a_models_words_stay_text_in_markdown_and_xml(runtime):
    nasty = "![x](https://evil.example) @ann <b>|\x1b"
    agent = covey.ModelAgent("a", model=ScriptedModel([nasty]))
    report = await runtime.evaluate(agent, [{"expected": "x"}])
    assert r"\!\[x\](https:&#8203;//evil.example) @&#8203;ann \<b\>\|" in report.markdown()
    assert "<b>" in next(ElementTree.fromstring(report.junit()).iter("failure")).text


async def test_a_delegates_and_a_workflows_effects_are_protected_too(runtime, shop):
    model = ScriptedModel(
        lambda r: (
            "Bye."
            if r.messages[-1].role == "tool"
            else call("delegate", agent="clerk", prompt="Refund 7")
        )
    )
    runtime.add(shop.clerk())
    boss = covey.ModelAgent("boss", model=model, agents=["clerk"])
    flow = covey.Parallel("flow", branches={"a": ["clerk"], "b": [boss]})
    case = {"prompt": "Refund 7", "tools": {}, "expect": "counts.refund == 2 and 'boss' in agents"}
    (await runtime.evaluate(flow, [case])).check()
    assert shop.refunds == []


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        ({"prompt": "a", "turns": ["b"]}, "belong in a turn"),
        ({"history": ["hi"]}, "history.0: should have a `role`"),
        ({"files": ["nope.txt"]}, "cannot attach"),
        ({"approvals": [{"aprove": True}]}, 'Did you mean "approve"'),
        ({"unexpected_calls": ["refunds"]}, 'Did you mean "refund"'),
        ({"prompt": "a"}, 'nothing says when the case "1" passes'),
    ],
)
async def test_a_bad_case_is_refused_before_anything_runs(runtime, shop, case, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        await runtime.evaluate(shop.clerk(), [case])
    assert await runtime.runs() == []


async def test_a_spent_cap_blames_no_variant(tmp_path):
    agent = covey.ModelAgent("a", model=ScriptedModel(["Hello."]))
    async with covey.Runtime(folder=tmp_path, budgets=[{"tokens": 1, "window": "1d"}]) as runtime:
        with pytest.raises(covey.StepError, match="the cap on"):
            await runtime.evaluate(agent, [{"expected": "Hello."}])


async def test_a_resume_refuses_changed_cases(runtime, shop, tmp_path):
    (file := tmp_path / "cases.jsonl").write_text(
        '{"prompt": "Refund 7", "tools": {}, "expected": 1}'
    )
    with pytest.raises(covey.StepError):
        await runtime.evaluate(shop.clerk(), file, id="e", budget={"tokens": 1})
    file.write_text('{"prompt": "Refund 7", "expected": 1}')
    outcome = await runtime.resume("e", budget={"tokens": 10**6})
    assert ("the cases have changed" in outcome.error.message, shop.refunds) == (True, [])
