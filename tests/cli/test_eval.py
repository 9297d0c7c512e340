import json

import pytest

from covey.runtime.evaluation.statistics import wilson_interval
from tests.emulator import Say
from tests.support import covey_command, covey_json, write_files

CODE = """
    import covey

    right = covey.agent(lambda task: {"double": int(task.input["n"]) * 2, "by": "+"}, name="right")

    @covey.agent
    def square(task):
        if (n := int(task.input["n"])) == 4:
            raise OSError("down")
        return {"double": n * n}

    judge = covey.agent(
        lambda task: {"pass": task.input["result"]["double"] < 7, "reason": "too big"}, name="judge"
    )
    mumbler = covey.agent(lambda: "perhaps", name="mumbler")

    @covey.agent
    async def sleeper(task, ctx):
        await ctx.step("charge", str, 7, undo=print)
        await ctx.sleep("2d")
"""
CASES = [{"id": f"n{n}", "input": {"n": n}, "expected": {"double": n * 2}} for n in (0, 2, 3, 4)]


@pytest.fixture
def project(project):
    lines = "\n".join(map(json.dumps, CASES))
    table = "id;n;expected.double\n" + "".join(f"n{n};{n};{n * 2}\n" for n in (0, 2, 3, 4))
    return write_files(project, {"agents/sums.py": CODE, "cases.jsonl": lines, "cases.csv": table})


def passed(report):
    return {variant["name"]: variant["passed"] for variant in report["result"]["variants"]}


@pytest.mark.slow
@pytest.mark.parametrize("cases", ["cases.jsonl", "cases.csv"])
def test_variants_are_compared_by_expected_values(project, cases):
    report = covey_json(project, "eval", "right", "square", "--cases", cases)

    assert passed(report) == {"right": 4, "square": 2}
    assert report["result"]["variants"][1]["interval"] == [0.15, 0.85]
    assert [
        (d["case"], d["variants"]["square"]["why"]) for d in report["result"]["differences"]
    ] == [
        ("n3", "result.double is 9, not 6"),
        ("n4", "it ended failed: OSError: down"),
    ]


@pytest.mark.slow
def test_the_report_is_a_table_with_the_cases_that_differ(project):
    text = covey_command(project, "eval", "right", "square", "--cases", "cases.jsonl").stdout

    assert text.splitlines()[1].split()[:7] == [
        "right",
        "4/4",
        "100%",
        "51%",
        "to",
        "100%",
        "$0.00",
    ]
    assert "Cases that differ:\n  n3\n    ✓ right\n    ✗ square: result.double is 9, not 6" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--expect", "double >= expected.double"], {"right": 4, "square": 3}),
        (["--judge", "judge"], {"right": 3, "square": 2}),
    ],
)
def test_a_condition_or_a_judge_can_decide(project, flags, expected):
    report = covey_json(project, "eval", "right", "square", "--cases", "cases.jsonl", *flags)

    assert passed(report) == expected


@pytest.mark.slow
def test_a_judge_without_a_verdict_fails_the_evaluation_and_not_the_variant(project):
    flags = ["--cases", "cases.jsonl", "--judge", "mumbler"]

    failed = covey_json(project, "eval", "right", *flags, code=1)

    assert "it said perhaps, not true or false" in failed["error"]["message"]
    write_files(project, {"agents/sums.py": CODE.replace('"perhaps"', '"true"')})
    assert passed(covey_json(project, "resume", failed["run"])) == {"right": 4}


@pytest.mark.slow
def test_models_are_compared_with_their_cost_under_one_budget(project, emulator):
    emulator.respond = lambda seen: Say("Paris" if seen.model == "m" else "Lyon", usage=(900, 100))
    settings = (project / "covey.yaml").read_text()
    cases = "".join(f"- {{prompt: 'Capital? {n}', expected: Paris}}\n" for n in range(3))
    files = {
        "covey.yaml": settings.replace("{m: ", "{big: {input_usd: 10, output_usd: 10}, m: "),
        "agents/quiz.md": "---\ntools: []\n---\nAnswer.",
        "quiz.yaml": cases,
    }
    write_files(project, files)
    flags = ["--cases", "quiz.yaml", "--model", "lab/m", "--model", "lab/big", "--id", "e"]

    stopped = covey_json(project, "eval", "quiz", *flags, "--budget-usd", "0.011", code=1)
    report = covey_json(project, "resume", "e", "--budget-usd", "1")

    assert stopped["error"]["kind"] == "budget"
    assert passed(report) == {"quiz @ lab/m": 3, "quiz @ lab/big": 0}
    assert [v["usage"]["cost_usd"] for v in report["result"]["variants"]] == [0.003, 0.03]
    assert len(emulator.requests) == 6


@pytest.mark.slow
def test_a_case_that_waits_leaves_nothing_to_approve(project):
    write_files(project, {"gate.jsonl": '{"status": "waiting"}'})

    assert passed(covey_json(project, "eval", "gate", "--cases", "gate.jsonl")) == {"gate": 1}
    assert covey_json(project, "approvals") == []


@pytest.mark.slow
def test_a_case_that_sleeps_is_cancelled_and_undone(project):
    write_files(project, {"sleep.jsonl": '{"status": "waiting"}'})

    report = covey_json(project, "eval", "sleeper", "--cases", "sleep.jsonl")

    runs = {each["agent"]: each["status"] for each in covey_json(project, "runs")}
    assert passed(report) == {"sleeper": 1}
    assert (runs["sleeper"], runs["covey:undo"]) == ("cancelled", "completed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "problem"),
    [
        ('{"input": 1}', 'nothing says when the case "1" passes'),
        ('{"expeced": 1}', 'bad.jsonl:1: expeced: unknown key "expeced". Did you mean "expected"?'),
    ],
)
def test_a_case_that_cannot_be_graded_is_refused_before_any_runs(project, case, problem):
    write_files(project, {"bad.jsonl": case})

    refused = covey_json(project, "eval", "right", "--cases", "bad.jsonl", code=2)

    assert problem in refused["error"]["message"]


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == (0.2553, 0.3662)
    assert wilson_interval(15, 148) == (0.0624, 0.1605)
    assert wilson_interval(0, 20) == (0, 0.1611)
    assert wilson_interval(1, 29) == (0.0061, 0.1718)


@pytest.mark.slow
def test_a_tables_cells_are_read_as_the_results_types(project):
    code = """
        import covey

        facts = covey.agent(lambda task: {"ok": True, "n": 100, **task.input}, name="facts")
    """
    table = "name,expected.ok,expected.n,expected.name\nx,TRUE,100.0,x\n"
    write_files(project, {"agents/facts.py": code, "t.csv": table, "bad.csv": "input,lang\na,b"})

    report = covey_json(project, "eval", "facts", "--cases", "t.csv", "--id", "e")
    clash = covey_json(project, "eval", "facts", "--cases", "bad.csv", code=2)
    reused = covey_json(project, "eval", "facts", "--cases", "cases.csv", "--id", "e", code=2)

    assert passed(report) == {"facts": 1}
    assert 'input: is given whole, and also by the column "lang"' in clash["error"]["message"]
    assert "run e exists with another task" in reused["error"]["message"]
