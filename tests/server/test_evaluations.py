"""An evaluation's page, and the page of each case."""

import pytest

import covey
from covey.runtime.evaluation import agent as evaluation
from covey.server.pages import diffs, evaluations
from covey.server.pages.cost_chart import cost_chart
from covey.testing import ScriptedModel, call
from tests.server.test_pages import HOSTILE, crawl, look

CASES = [
    {"id": "easy", "prompt": "ONE", "expected": "ONE"},
    {"id": "hard", "prompt": "two", "expected": "three"},
    {"id": "split", "prompt": "say four", "expected": "say four"},
]


@covey.agent
def loud(task):
    return task.prompt.replace("four", "FOUR")


@pytest.fixture
async def served(serve):
    return await serve(loud)


async def test_cases_that_differ_or_fail_come_first_and_are_paged(served, monkeypatch):
    await served.runtime.evaluate(["echo", "loud"], CASES, id="e")
    page = await look(served, "/runs/e", "view")
    assert "echo 2/3 67% 21% to 94%" in page.text
    assert (
        "A difference between loud and echo is not shown: better on 0 and worse on 1" in page.text
    )
    assert "split echo passed loud failed result is say FOUR, not say four hard" in page.text
    assert "Every time" not in page.text

    monkeypatch.setattr(evaluations, "CASES", 2)
    last = await look(served, "/runs/e", offset=2)
    assert ("easy" in last.text, "hard" in last.text) == (True, False)
    case = await look(served, "/runs/e/cases/3")
    assert "Case easy" in case.text
    assert "The same result." in case.text
    assert {"/runs/e?offset=2", "/runs/e/cases/2"} < {*case.values("href")}
    assert "Against echo say fourFOUR" in (await look(served, "/runs/e/cases/1")).text


async def test_what_is_no_case_is_not_found(served):
    await served.runtime.evaluate("echo", CASES[:1], id="e")
    await served.run("echo", id="r")
    for path in ("e/cases/0", "e/cases/2", "e/cases/1?repeat=2", "r/cases/1", "nope/cases/1"):
        await look(served, f"/runs/{path}", code=404)
    assert "Step" in (await look(served, "/runs/r", tab="cases")).text


async def test_repeats_show_flaky_cases_scores_and_the_first_failure(serve):
    answers = iter(["yes", "no", "yes"])
    served = await serve(covey.agent(lambda task: next(answers), name="moody"))

    def length(transcript):
        return len(transcript.result)

    cases = [{"id": "a", "expected": "yes"}]
    await served.runtime.evaluate("moody", cases, id="e", repeat=3, scorers=[length], concurrency=1)

    shown = (await look(served, "/runs/e")).text
    for each in ("Every timeFlakylength", "0% 1 2.67", "sometimes: a.", "flaky, 2 of 3 passed"):
        assert each in shown
    assert (
        "Repeat 2 failed: result is no, not yes length2"
        in (await look(served, "/runs/e/cases/1")).text
    )
    assert "Repeat 3 passed" in (await look(served, "/runs/e/cases/1", repeat=3)).text


@pytest.mark.slow
async def test_a_case_shows_the_calls_of_every_turn_masked_and_as_text(serve):
    secret = "marker-0123456789abcdef"

    @covey.tool
    def send(to: str) -> str:
        raise AssertionError

    def sender(name, answer):
        script = [call("send", to=HOSTILE + secret), "Sent.", answer]
        model = ScriptedModel(script, name=f"scripted/{name}", input_usd=1, output_usd=1)
        return covey.ModelAgent(name, model=model, tools=[send])

    agents = sender("old", f"Key {secret}"), sender("new", f"Key {secret[:-1]}X {HOSTILE}")
    served = await serve(*agents, secrets=[secret], policy={"allow": ["send"]})
    case = {"id": HOSTILE + secret, "turns": ["Send it.", HOSTILE], "expected": HOSTILE}
    await served.runtime.evaluate(["old", "new"], [case], id="e", tools="recorded")

    pages = await crawl(served, "")
    for address, page in pages.items():
        assert "xss" not in [tag for tag, _ in page.elements], address
        assert page.values("style") == []
        assert secret not in f"{address} {page.text} {page.elements}"
        assert "/conversation?session=e" not in address
    shown = pages[f"{served.url}/runs/e/cases/1"].text
    assert shown.count(f"Turn 1 send got a stub to {HOSTILE}[redacted]") == 2
    assert shown.count("Result of turn 2") == 2
    assert "Cost against quality" in pages[f"{served.url}/runs/e"].text


async def test_a_case_outlasts_its_trials(served):
    report = await served.runtime.evaluate(["echo", "loud"], CASES[2:], id="e")
    await served.runtime.purge(report.result["results"][0]["variants"]["echo"][0]["run"])
    shown = (await look(served, "/runs/e/cases/1")).text
    assert "The trial passed The run of this trial has been purged." in shown
    assert "Result say FOUR" in shown


async def test_a_report_of_the_earlier_release_still_shows(served, monkeypatch):
    def earlier(*given, compare=evaluation.compare):
        report = compare(*given)
        keys = ("name", "passed", "pass_rate", "interval", "median_seconds", "usage")
        variants = [{key: each[key] for key in keys} for each in report["variants"]]
        kept = {key: report[key] for key in ("cases", "differences", "failed_by_all")}
        return kept | {"variants": variants}

    monkeypatch.setattr(evaluation, "compare", earlier)
    await served.runtime.evaluate(["echo", "loud"], CASES, id="e")

    for path in ("/project/evaluations", "/runs/e"):
        assert "echo 2/3 67%" in (page := await look(served, path)).text
    assert "does not list the cases that every variant passed (1)" in page.text
    assert "Against echo say fourFOUR" in (await look(served, "/runs/e/cases/1")).text
    await look(served, "/runs/e/cases/3", code=404)


def variant(usd, tokens=10, rate=0.5):
    usage = {"cost_usd": usd, "input_tokens": tokens, "output_tokens": 0}
    return {"name": "v", "usage": usage, "pass_rate": rate, "interval": [0.1, 0.9]}


def test_the_chart_places_variants_and_shares_labels_that_would_overlap():
    chart = cost_chart([variant(0.03), variant(0.01, rate=1), variant(0.0301)])
    assert [label for _, label in chart["x_ticks"]] == ["$0.00", "$0.02", "$0.04"]
    dear, cheap, _ = chart["points"]
    assert (cheap["x"] < dear["x"], cheap["y"] < dear["y"]) == (True, True)
    assert [each["numbers"] for each in chart["labels"]] == [[2], [1, 3]]


def test_the_chart_falls_back_to_tokens_or_is_left_out():
    for usd in (None, 0):
        assert cost_chart([variant(0), variant(usd)])["measure"] == "Tokens"
    assert cost_chart([variant(0, tokens=0)] * 2) is None
    assert cost_chart([variant(1)]) is None


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("Refunded 40 euros.", "Refunded 45 euros.", [("removed", "40"), ("added", "45")]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, []),
        ("7", 7, [("removed", '"'), ("removed", '"')]),
        ("a " * 9000 + "b", "a " * 9000 + "c", [("removed", "b"), ("added", "c")]),
    ],
    ids=["words", "order of keys", "types", "late"],
)
def test_a_diff_marks_only_what_differs(old, new, changes):
    diff = diffs.word_diff(old, new)
    assert [each for each in diff["parts"] if each[0] != "same"] == changes
    assert not diff["is_cut"]


def test_a_long_diff_is_cut():
    diff = diffs.word_diff("a " * 9000, "b " * 9000)
    assert diff["is_cut"]
    assert sum(len(text) for _, text in diff["parts"]) < 10_000
