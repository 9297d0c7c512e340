"""Executes a new or resumed evaluation, reports the results, and applies its gate."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from covey.cli.invocation import Invocation
from covey.cli.output import (
    EXIT_FAILED,
    comma_separated,
    located,
    note,
    print_json,
    print_table,
    print_text,
    printable,
    spending,
)
from covey.runtime.batch.results import check_writable
from covey.runtime.commands import Resume, Start
from covey.runtime.evaluation import summaries
from covey.runtime.evaluation.gate import Baseline, gate
from covey.runtime.evaluation.plan import EvaluationPlan
from covey.runtime.evaluation.summaries import MAX_CASES_SHOWN
from covey.types.errors import ConfigError
from covey.types.values import Json, clip

_WRITERS = {"junit": summaries.junit, "markdown": summaries.markdown}


def report_options(flags: Mapping[str, Any], cases: Path) -> dict[str, Json]:
    """The flags that concern only the report. They are stored, so that a resume keeps the gate."""
    baseline = flags["baseline"] and located(flags["baseline"]).resolve()
    options = {"fail_under": flags["fail_under"], "baseline": baseline and str(baseline)}
    taken = [cases.resolve(), baseline]
    for key in filter(flags.get, _WRITERS):
        if (path := Path(flags[key]).resolve()) in taken:
            raise click.UsageError(f"--{key} would overwrite {flags[key]}, which is in use")
        check_writable(path, flags[key])
        taken.append(path)
        options[key] = str(path)
    return {key: value for key, value in options.items() if value is not None}


def finish_evaluation(
    invocation: Invocation, command: Start | Resume, options: Mapping[str, Json]
) -> int:
    if invocation.detached:
        raise ConfigError("an evaluation runs in this process, so it cannot be detached")
    baseline = Baseline.read(options["baseline"]) if "baseline" in options else None
    if baseline and isinstance(command, Start):  # A mismatch must show before anything is spent.
        cases: Any = command.rows
        baseline.counterparts(EvaluationPlan(**command.started.task["input"]).variants)
        baseline.earlier([(case.id, case.task_digest) for case in cases])
    outcome = invocation.execute(invocation.start_or_resume(replace(command, here=True)))
    problems = []
    if outcome.status == "completed":
        report = invocation.services.secrets.mask(outcome.result)
        if baseline or "fail_under" in options:
            report = report | {"gate": gate(report, options.get("fail_under"), baseline)}
            problems = report["gate"]["problems"]
        outcome = replace(outcome, result=report)
    if invocation.as_json:
        print_json(outcome.to_json())
    elif outcome.status == "completed":
        _print_report(outcome.result)
    note(comma_separated(f"evaluation {outcome.run} {outcome.status}", spending(outcome.usage)))
    invocation.explain(outcome)
    if outcome.status == "completed":
        for key in filter(options.get, _WRITERS):
            _write(Path(options[key]), _WRITERS[key](outcome.result))
    for problem in problems:
        note(f"Failed: {problem}")
    return EXIT_FAILED if problems else invocation.exit_code(outcome)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{path}: cannot write this file: {error.strerror}") from None


def _print_report(report: Json) -> None:
    header, rows = summaries.table(report)
    print_table([each.upper() for each in header], rows)
    lines = [
        *_cases("Cases that differ", report["differences"]),
        *_cases("Cases that none passed", report["failed_by_all"]),
    ]
    listed = {each["case"] for each in (*report["differences"], *report["failed_by_all"])}
    flaky: dict[str, Json] = {}
    for case, variant, trial in summaries.failed_trials(report):
        if case not in listed:
            flaky.setdefault(case, {"case": case, "variants": {}})["variants"][variant] = trial
    lines += _cases("Cases that sometimes fail", [*flaky.values()])
    remarks = "\n".join(summaries.remarks(report))
    print_text(
        printable(("\n".join(lines) or "\nEvery case passed.") + f"\n\n{remarks}" * bool(remarks))
    )


def _cases(heading: str, cases: list[Json]) -> Iterator[str]:
    if cases:
        yield f"\n{heading}:"
    for case in cases[:MAX_CASES_SHOWN]:
        yield f"  {clip(case['case'], 100)}"
        for name, trial in case["variants"].items():
            why = "" if trial["passed"] else f": {clip(trial['why'], 200)} (run {trial['run']})"
            yield f"    {'✓' if trial['passed'] else '✗'} {name}{why}"
    if len(cases) > MAX_CASES_SHOWN:
        yield f"  and {len(cases) - MAX_CASES_SHOWN} more, which --json lists"
