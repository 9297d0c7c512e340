import json
from xml.etree import ElementTree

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


GATED = """
    import itertools
    from pathlib import Path

    import covey

    tosses = itertools.cycle([True, False])
    coin = covey.agent(lambda task: task.input > 0 or next(tosses), name="coin")
    below = covey.agent(lambda task: task.input < int(Path("limit").read_text()), name="below")
    judge = covey.agent(
        lambda task: task.input["result"] if Path("awake").exists() else "perhaps", name="judge"
    )

    def charge():
        with open("charges.txt", "a") as file:
            print("charged", file=file)
        return "real"

    @covey.agent
    async def payer(ctx):
        return await ctx.step("charge", charge)
"""


def write_cases(folder, cases, name="cases.jsonl"):
    write_files(folder, {name: "\n".join(map(json.dumps, cases))})


@pytest.fixture
def evaluate(tmp_path, cli):
    """Of the six cases, the agent `below` passes the first `limit`."""
    write_files(tmp_path, {"agents/gated.py": GATED})
    write_cases(tmp_path, [{"id": f"n{n}", "input": n, "expected": True} for n in range(6)])

    def run(*words, limit=6, code=0):
        write_files(tmp_path, {"limit": str(limit)})
        return cli("eval", "--cases", "cases.jsonl", *words, code=code)

    return run


def test_repeats_name_the_flaky_cases(evaluate, tmp_path):
    write_cases(tmp_path, [{"id": f"n{n}", "input": n, "expected": True} for n in range(2)])

    text = evaluate("coin", "--repeat", 2, "--junit", "out.xml").out

    header, row = text.splitlines()[:2]
    assert "EVERY TIME  FLAKY" in header
    assert row.split()[:8] == ["coin", "3/4", "75%", "20%", "to", "97%", "50%", "1"]
    assert "Cases that sometimes fail:\n  n0\n    ✗ coin: result is false, not true" in text
    (failure,) = ElementTree.parse("out.xml").iter("failure")
    assert failure.get("message") == "1 of 2 failed: result is false, not true"


@pytest.mark.parametrize(
    ("case", "flags", "result"),
    [
        ({}, [], "real"),
        ({}, ["--tools", "recorded"], "ok"),
        ({"tools": {}}, [], "ok"),
        ({"tools": {}}, ["--tools", "live"], "real"),
        ({"tools": {"charge": "given"}}, ["--tools", "live"], "given"),
        ({"run": "r", "tools": {"charge": "given"}}, ["--yes"], "given"),
        ({"run": "r", "tools": {"charge": "given"}}, ["--tools", "live"], "real"),
    ],
)
def test_the_case_and_the_flag_decide_whether_effects_run(evaluate, tmp_path, case, flags, result):
    write_cases(tmp_path, [case | {"expected": result}])

    text = evaluate("payer", "--fail-under", 1, *flags).out

    assert (tmp_path / "charges.txt").exists() == (result == "real")
    assert ("which got a stub: charge." in text) == (result == "ok")


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ([], 0),
        (["--fail-under", "0.5"], 0),
        (["--fail-under", "50%"], 0),
        (["--fail-under=51%"], 1),
    ],
)
def test_only_a_rate_under_the_given_one_exits_1(evaluate, flags, code):
    printed = evaluate("below", *flags, limit=3, code=code)

    assert ("Failed: below passed 3 of 6, which is under 51.0%" in printed.err) == bool(code)


def test_one_variant_under_the_rate_fails_the_gate_and_not_the_run(evaluate):
    printed = evaluate("coin", "below", "--fail-under", "0.8", "--json", limit=1, code=1)

    outcome = json.loads(printed.out)
    assert outcome["status"] == "completed"
    assert outcome["result"]["gate"] == {
        "passed": False,
        "problems": ["below passed 1 of 6, which is under 80.0%"],
        "fail_under": 0.8,
        "baseline": [],
    }


@pytest.mark.parametrize(
    ("limit", "code", "remark"),
    [
        (6, 0, "below broke no case."),
        (2, 0, "below broke: n2, n3, n4, n5. That may be chance (p = 0.062)."),
        (1, 1, "below broke: n1, n2, n3, n4, n5.\n"),
    ],
)
def test_a_baseline_fails_from_five_broken_cases(evaluate, tmp_path, limit, code, remark):
    write_files(tmp_path, {"base.json": evaluate("below", "--json").out})

    printed = evaluate("below", "--baseline", "base.json", limit=limit, code=code)

    assert f"Since the baseline, {remark}" in printed.out
    assert ("is worse than the baseline: of 6 cases, 5 broke" in printed.err) == bool(code)


@pytest.mark.slow
def test_a_case_whose_task_has_changed_is_not_compared(evaluate, tmp_path):
    write_files(tmp_path, {"base.json": evaluate("below", "--json").out})
    write_cases(tmp_path, [{"id": f"n{n}", "input": n * 9, "expected": True} for n in range(6)])

    text = evaluate("below", "--baseline", "base.json").out

    assert "The baseline lacks 5 of the cases of below." in text
    assert "below broke no case" in text


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "base.json: cannot read the baseline"),
        ("", "not the report of a completed evaluation"),
        ("[]", "not the report of a completed evaluation"),
        ('{"status": "failed", "result": null}', "not the report of a completed evaluation"),
        ('{"result": {"cases": 6, "variants": []}}', "not the report of a completed evaluation"),
        (b"\xff\x00\x81", "base.json"),
    ],
)
def test_a_bad_baseline_is_refused_before_anything_runs(evaluate, cli, tmp_path, content, problem):
    write_files(tmp_path, {} if content is None else {"base.json": content})

    assert problem in evaluate("below", "--baseline", "base.json", code=2).err
    assert json.loads(cli("runs", "--json").out) == []


@pytest.mark.slow
def test_a_mismatched_baseline_is_refused_before_anything_runs(evaluate, cli, tmp_path):
    write_files(tmp_path, {"base.json": evaluate("below", "coin", "--json").out})
    runs = cli("runs", "--json").out

    other_variant = evaluate("payer", "--baseline", "base.json", code=2)
    write_cases(tmp_path, [{"input": 99, "expected": True}])
    other_cases = evaluate("below", "--baseline", "base.json", code=2)

    assert 'the baseline has no variant "payer", only: below, coin' in other_variant.err
    assert "the baseline has none of these cases" in other_cases.err
    assert cli("runs", "--json").out == runs


def test_the_reports_are_written_when_the_gate_fails_too(evaluate, tmp_path):
    files = ["--junit", "out.xml", "--markdown", "out.md"]

    evaluate("below", "--fail-under", 1, *files, limit=5, code=1)

    (suite,) = ElementTree.parse("out.xml").getroot()
    assert suite.attrib == {"name": "below", "errors": "0", "tests": "6", "failures": "1"}
    assert [each.get("name") for each in suite if len(each)] == ["n5"]
    summary = (tmp_path / "out.md").read_text()
    assert "**Failed:** below passed 5 of 6, which is under 100.0%" in summary
    assert "| below | 5/6 | 83% |" in summary
    assert "| n5 | below | result is false, not true |" in summary


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--repeat 0", "1<=x<=1000"),
        ("--tools real", "'recorded', 'live'"),
        ("--fail-under 90", "such as 0.9 or 90%"),
        ("--fail-under nan", "such as 0.9 or 90%"),
        ("--junit cases.jsonl", "--junit would overwrite cases.jsonl"),
        ("--baseline base.json --markdown base.json", "--markdown would overwrite base.json"),
        ("--junit out --markdown out", "--markdown would overwrite out"),
        ("--junit agents", "agents: "),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(evaluate, cli, flags, problem):
    assert problem in evaluate("below", *flags.split(), code=2).err
    assert json.loads(cli("runs", "--json").out) == []


@pytest.mark.slow
def test_a_resume_keeps_the_gate_and_writes_the_reports(evaluate, cli, tmp_path):
    write_files(tmp_path, {"base.json": evaluate("below", "--json").out})
    gate = ["--fail-under", "0.9", "--baseline", "base.json", "--junit", "out.xml"]
    stopped = evaluate("below", "--judge", "judge", "--id", "e", *gate, limit=1, code=1)
    assert "the judge gave no verdict" in stopped.err
    assert not (tmp_path / "out.xml").exists()
    write_files(tmp_path, {"awake": "", "limit": "6"})

    resumed = cli("resume", "e", code=1)

    assert "Failed: below passed 1 of 6, which is under 90.0%" in resumed.err
    assert "Failed: below is worse than the baseline" in resumed.err
    assert len([*ElementTree.parse("out.xml").iter("failure")]) == 5
