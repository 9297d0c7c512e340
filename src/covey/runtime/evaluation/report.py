"""An evaluation's result: each variant's figures, and the variants compared case by case."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias

from covey.runtime.evaluation.statistics import (
    ALPHA,
    cases_needed,
    holm,
    p_of_difference,
    wilson_interval,
)
from covey.types.outcome import Outcome
from covey.types.usage import NOTHING
from covey.types.values import Json


@dataclass(frozen=True, slots=True)
class TrialResult:
    """`failure` says why the trial did not pass."""

    outcome: Outcome
    seconds: float
    failure: str | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    stubbed: Sequence[str] = ()


ByCase: TypeAlias = Mapping[str, Sequence[TrialResult]]


def compare(cases: Mapping[str, str], trials: Mapping[str, ByCase]) -> Json:
    """`cases` has each case's digest by its id, and `trials` is by variant."""
    results, differing, failing = [], [], []
    for case, digest in cases.items():
        row = {variant: by_case[case] for variant, by_case in trials.items()}
        variants = {name: [*map(_trial_json, repeats)] for name, repeats in row.items()}
        results.append({"case": case, "task": digest, "variants": variants})
        shown = {name: shown_trial(repeats) for name, repeats in variants.items()}
        shares = {*map(_share, row.values())}
        if len(shares) > 1:
            differing.append({"case": case, "variants": shown})
        elif shares == {0}:
            failing.append({"case": case, "variants": shown})
    return {
        "cases": len(cases),
        "repeat": len(next(iter(row.values()))),
        "variants": [_summarize(name, by_case) for name, by_case in trials.items()],
        "comparisons": _comparisons(trials),
        "differences": differing,
        "failed_by_all": failing,
        "results": results,
    }


def shown_trial(repeats: Sequence[Json]) -> Json:
    """Of the repeats in a report, the first that failed, or else the first."""
    return next((each for each in repeats if not each["passed"]), repeats[0])


def _share(repeats: Sequence[TrialResult]) -> Fraction:
    return Fraction(sum(each.failure is None for each in repeats), len(repeats))


def _summarize(name: str, by_case: ByCase) -> Json:
    shares = {case: _share(repeats) for case, repeats in by_case.items()}
    trials = [each for repeats in by_case.values() for each in repeats]
    scorers = dict.fromkeys(scorer for each in trials for scorer in each.scores)
    return {
        "name": name,
        "passed": sum(each.failure is None for each in trials),
        "trials": len(trials),
        "pass_rate": round(float(sum(shares.values()) / len(shares)), 4),
        "interval": wilson_interval(float(sum(shares.values())), len(shares)),
        "always_pass_rate": round(sum(each == 1 for each in shares.values()) / len(shares), 4),
        "flaky": [case for case, share in shares.items() if 0 < share < 1],
        "scores": {
            scorer: round(statistics.fmean(e.scores[scorer] for e in trials if e.scores), 4)
            for scorer in scorers
        },
        "stubbed": sorted({tool for each in trials for tool in each.stubbed}),
        "median_seconds": round(statistics.median(each.seconds for each in trials), 3),
        "usage": sum((each.outcome.usage for each in trials), NOTHING).to_json(),
    }


def _comparisons(trials: Mapping[str, ByCase]) -> list[Json]:
    """Each later variant against the first."""
    (first, base), *others = trials.items()
    differences = {
        name: [_share(by_case[case]) - _share(base[case]) for case in base]
        for name, by_case in others
    }
    p_values = holm([*map(p_of_difference, differences.values())])
    return [
        {
            "variant": name,
            "against": first,
            "verdict": "not shown" if p > ALPHA else "better" if sum(paired) > 0 else "worse",
            "difference": round(float(sum(paired) / len(paired)), 4),
            "better_on": sum(each > 0 for each in paired),
            "worse_on": sum(each < 0 for each in paired),
            "p": p,
            "cases_needed": cases_needed(paired) if p > ALPHA else None,
        }
        for (name, paired), p in zip(differences.items(), p_values, strict=True)
    ]


def _trial_json(trial: TrialResult) -> Json:
    outcome = trial.outcome
    details = {"scores": dict(trial.scores), "stubbed": [*trial.stubbed]}
    return {
        "passed": trial.failure is None,
        "why": trial.failure,
        "run": outcome.run,
        "status": outcome.status,
    } | {key: value for key, value in details.items() if value}
