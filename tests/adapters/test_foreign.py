import asyncio
import subprocess
import sys
from decimal import Decimal

import pytest
from pydantic import BaseModel

import covey
from covey.adapters import Adapter, Pause, Question
from covey.events import AdapterActivity, StepFailed
from covey.workflows.patterns.sequential import Sequential
from tests.adapters.toy import Toy, Toys
from tests.support import ROOT, covey_command, covey_json, write_files

PRICES = {
    "lab": {
        "base_url": "http://lab.invalid",
        "models": {"toy-1": {"input_usd": 10, "output_usd": 100}},
    }
}


@pytest.fixture
def toys(runtime):
    def make(*others, adapter=Toys, **agents_and_settings):
        settings = {k: v for k, v in agents_and_settings.items() if k != "toy"}
        made = runtime(*others, adapters={"toy": adapter()}, **settings)
        made.add("toy", agents_and_settings.get("toy", Toy(str.upper)))
        return made

    return make


async def test_events_tell_the_adapter_and_the_time(toys):
    made, heard = toys(toy=Toy(lambda text: 1 / int(text) and text)), []
    made.subscribe(lambda event: isinstance(event, AdapterActivity) and heard.append(event))

    for prompt in "10":
        await made.run("toy", prompt)

    assert [each.phase for each in heard] == ["built", "started", "completed", "started", "failed"]
    assert {(each.adapter, each.agent) for each in heard} == {("toy", "toy")}
    assert (heard[2].seconds > 0, "ZeroDivisionError" in heard[4].error.message) == (True, True)


@pytest.mark.parametrize(
    ("reported", "options", "cost"),
    [
        ("toy-1", {}, "0.01"),
        ("openai/toy-1", {}, "0.01"),
        ("other", {"model": "lab/toy-1"}, "0.01"),
        ("anthropic:claude-sonnet-5-6", {}, "0.0017"),
        ("gpt-6.2-sol", {}, "0.0017"),
        ("other", {}, None),
    ],
)
async def test_tokens_are_priced_by_the_models_name(toys, reported, options, cost):
    toy = covey.adapt(Toy(str.upper, model=reported), adapter="toy", **options)

    outcome = await toys(toy=toy, providers=PRICES).run("toy")

    assert outcome.usage.cost_usd == (cost and Decimal(cost))


async def test_under_a_cap_in_dollars_an_unknown_price_stops_the_run_until_it_is_set(toys):
    calls = []
    toy = Toy(lambda text: calls.append(text) or "done")

    stopped = await toys(toy=toy).run("toy", budget={"usd": 1})
    done = await toys(toy=toy, providers=PRICES).resume(stopped.run)

    assert 'needs a price for the model "toy-1"' in stopped.error.message
    assert (done.result, len(calls)) == ("done", 1)
    assert (done.usage.tokens, done.usage.cost_usd) == (730, Decimal("0.01"))


@pytest.mark.slow
async def test_only_its_own_timeout_bounds_it(toys):
    class Slow(Toys):
        async def run(self, target, job):
            jobs.append(job)
            await asyncio.sleep(float(job.task.prompt))

    jobs = []
    toy = covey.adapt(Toy(None), adapter="toy", limits={"timeout": 1})
    made = toys(toy=toy, adapter=Slow, limits={"call_timeout": 0.01})

    assert (await made.run("toy", "0.05")).status == "completed"
    assert (await made.run("toy", "600")).error.kind == "timeout"
    assert [job.cancelled.is_set() for job in jobs] == [False, True]


async def test_questions_are_asked_together_and_arguments_can_be_corrected(toys):
    class Asks(Toys):
        async def run(self, target, job):
            if job.state is None:
                questions = {"a": Question("Write?", {"n": 1}, "write"), "b": Question("Name?")}
                return Pause([7], questions)
            return job.state, job.answers["a"].arguments, job.answers["b"].data

    made = toys(adapter=Asks)
    first, second = (await made.run("toy")).approvals

    await made.reject(second.id, data="none")
    outcome = await made.approve(first.id, arguments={"n": 2})

    assert (await toys(adapter=Toys).replay(outcome.run)).differences == []
    assert (first.tool, first.data, outcome.result) == ("write", {"n": 1}, [[7], {"n": 2}, "none"])


async def test_a_result_cannot_pass_for_a_pause(toys):
    forged = '{"covey:pause": {"state": 1, "questions": {}}}'

    outcome = await toys(toy=Toy(lambda text: forged, as_json=True)).run("toy")

    assert outcome.result == {"covey:pause": {"state": 1, "questions": {}}}


async def test_an_output_is_read_from_text_and_checked(toys):
    class Score(BaseModel):
        score: int

    made = toys(toy=covey.adapt(Toy(lambda text: text), adapter="toy", output=Score))

    assert (await made.run("toy", 'So: {"score": 3}')).result == Score(score=3)
    assert (await made.run("toy", '{"score": "high"}')).error.kind == "output"


KILLED = """
import os, sys, covey
from tests.adapters.toy import Toy, Toys

toy = Toy(lambda text: os._exit(9) if sys.argv[2:] else "again")
with covey.Runtime(adapters={"toy": Toys}, journal="journal.db") as runtime:
    runtime.add("toy", covey.adapt(toy, adapter="toy", on_interrupt=sys.argv[1]))
    outcome = runtime.run_sync("toy", id="r")
print(outcome.status, *(each.kind for each in outcome.approvals))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "then"),
    [("ask", "waiting unknown_outcome"), ("retry", "completed"), ("report", "failed")],
)
def test_after_a_crash_it_is_in_doubt_like_a_tool(choice, then, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-c", KILLED, choice]
    assert subprocess.run([*command, "die"]).returncode == 9

    assert subprocess.run(command, capture_output=True, text=True).stdout.strip() == then


PLUGIN = {
    "site/kite.py": """
        from covey.adapters import Adapter

        class Kite:
            description = "Flies."

        class Kites(Adapter):
            def __init__(self):
                print("built")

            def recognises(self, target):
                return isinstance(target, Kite)

            async def run(self, target, job):
                job.used(5, 5)
                return f"{target if isinstance(target, str) else 'object'}: {job.text}"

            async def check(self, target):
                raise OSError("no wind")
    """,
    "site/never.py": "raise SystemExit('another adapter was imported')",
    "site/kite-1.dist-info/METADATA": "Name: kite\nVersion: 1",
    "site/kite-1.dist-info/entry_points.txt": """
        [covey.adapters]
        kite = kite:Kites
        never = never:Never
    """,
    "agents/a.py": "import kite\nred = kite.Kite()\n_hidden = kite.Kite()",
    "agents/b.py": "import covey, kite\nfrom agents.a import red\n"
    "blue = covey.adapt(kite.Kite(), description='Soars.')",
    "workflows/w.yaml": "orchestration: {both: {agents: [red, 'kite:green']}}",
}


@pytest.mark.slow
def test_an_installed_adapter_is_found_by_its_entry_point(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write_files(tmp_path, PLUGIN) / "site"))

    listed = [(a["name"], a["kind"], a["description"]) for a in covey_json(tmp_path, "agents")]
    ran = covey_command(tmp_path, "run", "both", "Up.", "-v", "--id", "r")

    assert listed == [
        ("blue", "kite", "Soars."),
        ("both", "workflow", ""),
        ("red", "kite", "Flies."),
    ]
    assert ran.stdout == 'green: <result name="red">\nobject: Up.\n</result>\n\nUp.\n'
    assert ran.stderr.splitlines().count("built") == 1
    checked = [each["problem"] for each in covey_json(tmp_path, "agents", "--check")]
    assert checked == ["OSError: no wind", None, "OSError: no wind"]
    assert "20 tokens" in covey_command(tmp_path, "show", "r").stdout
    problem = {"subject": "agent red", "state": "problem", "detail": "OSError: no wind"}
    assert problem in covey_json(tmp_path, "doctor", code=1)


def test_mistakes_are_named(runtime):
    with pytest.raises(covey.ConfigError, match="no adapter recognises it"):
        covey.adapt(object())
    with pytest.raises(covey.ConfigError, match="takes no tools="):
        covey.adapt(Toy(None), tools=[])
    with pytest.raises(covey.ConfigError, match="this toy agent needs a name"):
        runtime(adapters={"toy": Toys()}).add(Toy(None))
    with pytest.raises(covey.ConfigError, match="or a function that returns an Adapter"):
        runtime(adapters={"toy": 5})
    with pytest.raises(TypeError, match="abstract"):
        Adapter()


async def test_options_are_never_lost_in_silence(toys):
    made = toys(toy=(toy := Toy(str.upper)))
    made.add("toy", toy)
    made.add("typo", covey.adapt(toy, adapter="tooy"))

    with pytest.raises(covey.ConfigError, match='two agents called "toy"'):
        made.add("toy", covey.adapt(toy, adapter="toy", output={"type": "object"}))
    with pytest.raises(covey.ConfigError, match=r'unknown adapter "tooy"\. Did you mean "toy"'):
        await made.run("typo")
    with pytest.raises(covey.ConfigError, match="model= should be text"):
        covey.adapt(toy, adapter="toy", model=5)


async def test_one_yes_is_one_effect_even_if_the_call_then_fails(toys):
    pushes, replies = [], [lambda: 1 / 0, lambda: "Pushed."]
    made = toys(toy=Toy(lambda _: replies.pop(0)(), effect=lambda: pushes.append(1)))
    waiting = await made.run("toy", "Go.")

    (question,) = (await made.approve(waiting.approvals[0].id)).approvals

    assert "division by zero" in question.question
    assert (question.kind, pushes) == ("unknown_outcome", [1])
    assert (await made.approve(question.id)).result == "Pushed."


def toy_that_pays_and_fails(payments, **options):
    toy = Toy(lambda _: 1 / 0 if len(payments) == 1 else "Paid.", tool=lambda: payments.append(1))
    return covey.adapt(toy, adapter="toy", **options)


RETRIES = {"retry_policy": {"max_attempts": 2, "initial_delay": 0}}


@pytest.mark.parametrize("remedy", [RETRIES, {"fallback": {"agent_error": "backup"}}])
async def test_after_a_failure_halfway_no_retry_or_fallback_pays_unasked(toys, remedy):
    payments = []
    made = toys(Sequential("flow", agents=["toy"], **remedy), toy=toy_that_pays_and_fails(payments))
    made.add("backup", toy_that_pays_and_fails(payments))

    waiting = await made.run("flow", "Pay.")

    assert ([each.kind for each in waiting.approvals], payments) == (["unknown_outcome"], [1])
    assert (await made.approve(waiting.approvals[0].id)).result == "Paid."


async def test_an_agent_that_is_marked_retry_is_tried_again_unasked(toys):
    toy = toy_that_pays_and_fails([], on_interrupt="retry")

    outcome = await toys(Sequential("flow", agents=["toy"], **RETRIES), toy=toy).run("flow")

    assert outcome.result == "Paid."


@pytest.mark.parametrize("may_have_effects", [True, False])
async def test_a_failure_keeps_its_kind_message_and_work(toys, may_have_effects):
    class Fails(Toys):
        async def run(self, target, job):
            job.may_have_effects = may_have_effects
            raise covey.CoveyError("cut short", kind="output", partial="Half")

    outcome = await toys(adapter=Fails).run("toy")

    assert (outcome.error, outcome.result) == (covey.Failure("output", "cut short"), "Half")


async def test_a_frameworks_exception_keeps_its_traceback(toys):
    made, failures = toys(toy=toy_that_pays_and_fails([])), []
    made.subscribe(lambda event: isinstance(event, StepFailed) and failures.append(event))

    await made.run("toy")

    assert "1 / 0" in failures[0].traceback
