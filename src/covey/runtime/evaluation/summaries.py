"""A report for people and for CI: as a table with remarks, as Markdown and as JUnit XML."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from xml.etree import ElementTree

from covey.runtime.evaluation.report import shown_trial
from covey.types.usage import dollars
from covey.types.values import Json, clip

MAX_CASES_SHOWN = 30
MIN_BASELINE_CASES = 5
_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def table(report: Json) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each variant."""
    repeats = report.get("repeat", 1) > 1
    scorers = [*dict.fromkeys(name for e in report["variants"] for name in e.get("scores", ()))]
    header = ["Variant", "Passed", "Rate", "95% interval", *["Every time", "Flaky"] * repeats]
    rows = []
    for each in report["variants"]:
        row = [each["name"], f"{each['passed']}/{each.get('trials', report['cases'])}"]
        row += [f"{each['pass_rate']:.0%}", "{:.0%} to {:.0%}".format(*each["interval"])]
        if repeats:
            row += [f"{each['always_pass_rate']:.0%}", str(len(each["flaky"]))]
        row += (f"{each['scores'][name]:.3g}" if each["scores"] else "" for name in scorers)
        usd = each["usage"]["cost_usd"]
        cost = "unknown" if usd is None else dollars(Decimal(str(usd)))
        rows.append([*row, cost, f"{each['median_seconds']:.2f}s"])
    return [*header, *scorers, "Cost", "Median time"], rows


def remarks(report: Json) -> Iterator[str]:
    """The comparisons, the flaky cases, the stubs and the gate, a sentence or two for each."""
    yield from map(comparison_text, report.get("comparisons", ()))
    for each in report["variants"]:
        if flaky := each.get("flaky"):
            yield f"{each['name']} passes these only sometimes: {_listed(flaky)}."
        if stubbed := each.get("stubbed"):
            yield f"{each['name']} made calls with no record, which got a stub: {_listed(stubbed)}."
    for each in report.get("gate", {}).get("baseline", ()):
        if new := report["cases"] - each["compared"]:
            yield f"The baseline lacks {new} of the cases of {each['variant']}."
        if each["compared"] < MIN_BASELINE_CASES and not report["gate"]["fail_under"]:
            yield (
                f"With under {MIN_BASELINE_CASES} cases, the baseline can fail no evaluation. "
                "Add cases, or a pass rate to fail under."
            )
        if each["broken"]:
            chance = "" if each["worse"] else f" That may be chance (p = {each['p']:.2g})."
            yield f"Since the baseline, {each['variant']} broke: {_listed(each['broken'])}.{chance}"
        else:
            yield f"Since the baseline, {each['variant']} broke no case."


def comparison_text(each: Json) -> str:
    name, other, needed = each["variant"], each["against"], each["cases_needed"]
    counts = f"better on {each['better_on']} and worse on {each['worse_on']} (p = {each['p']:.2g})"
    if each["verdict"] != "not shown":
        return f"{name} is {each['verdict']} than {other}: {counts}."
    more = f" About {needed:,} such cases would settle it." if needed else ""
    return f"A difference between {name} and {other} is not shown: {counts}.{more}"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_CASES_SHOWN} more" * (len(names) > MAX_CASES_SHOWN)
    return ", ".join(clip(each, 100) for each in names[:MAX_CASES_SHOWN]) + more


def failed_trials(report: Json) -> Iterator[tuple[str, str, Json]]:
    """The case, the variant and a failed trial, for each pair that has one."""
    for each in report.get("results", ()):
        for variant, repeats in each["variants"].items():
            if not (trial := shown_trial(repeats))["passed"]:
                yield each["case"], variant, trial


def markdown(report: Json) -> str:
    problems = report.get("gate", {}).get("problems", ())
    failed = [
        [case, name, clip(e["why"], 200), e["run"]] for case, name, e in failed_trials(report)
    ]
    parts = [
        "## Evaluation",
        *(f"**Failed:** {_escaped(each)}" for each in problems),
        _markdown_table(*table(report)),
        *map(_escaped, remarks(report)),
    ]
    if failed:
        parts.append(_markdown_table(["Case", "Variant", "Why", "Run"], failed[:MAX_CASES_SHOWN]))
    if len(failed) > MAX_CASES_SHOWN:
        parts.append(f"And {len(failed) - MAX_CASES_SHOWN} more.")
    return "\n\n".join(parts) + "\n"


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(map(_escaped, row))} |" for row in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def _escaped(text: str) -> str:
    """A model's words must not become markup, a link or a mention in a pull request."""
    text = re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", " ".join(_NOT_IN_XML.sub(" ", text).split()))
    return re.sub(r"(@(?=\w)|:(?=//)|(?<=www)\.)", "\\1&#8203;", text)


def junit(report: Json) -> str:
    """A suite for each variant, with a test for each case. A flaky case fails."""
    root = ElementTree.Element("testsuites", name="covey")
    for name in (each["name"] for each in report["variants"]):
        suite = ElementTree.SubElement(root, "testsuite", name=name, errors="0")
        for each in report.get("results", ()):
            test = ElementTree.SubElement(suite, "testcase", classname=name, name=each["case"])
            repeats = each["variants"][name]
            if failed := [trial for trial in repeats if not trial["passed"]]:
                share = f"{len(failed)} of {len(repeats)} failed: " * (len(repeats) > 1)
                failure = ElementTree.SubElement(test, "failure", message=share + failed[0]["why"])
                failure.text = "\n".join(f"run {e['run']}: {e['why']}" for e in failed)
        suite.attrib |= {"tests": str(len(suite)), "failures": str(len(suite.findall("*/failure")))}
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{_NOT_IN_XML.sub(" ", text)}\n'
