"""Compares the results of variants on the same cases."""

import contextlib
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from covey.types.outcome import Outcome
from covey.types.usage import NOTHING
from covey.types.values import Json, as_text, decode

Z_95 = 1.959964


@dataclass(frozen=True, slots=True)
class Trial:
    """One variant on one case. `failure` says why the trial did not pass."""

    outcome: Outcome
    seconds: float
    failure: str | None = None


def compare(cases: Sequence[str], trials: Mapping[str, Mapping[str, Trial]]) -> Json:
    """`trials` is by variant, then by case."""
    differing, failing = [], []
    for case in cases:
        row = {variant: by_case[case] for variant, by_case in trials.items()}
        verdicts = {trial.failure is None for trial in row.values()}
        item = {"case": case, "variants": {name: _trial_json(trial) for name, trial in row.items()}}
        if len(verdicts) > 1:
            differing.append(item)
        elif verdicts == {False}:
            failing.append(item)
    return {
        "cases": len(cases),
        "variants": [_summarize(name, list(each.values())) for name, each in trials.items()],
        "differences": differing,
        "failed_by_all": failing,
    }


def wilson_interval(passed: int, total: int) -> tuple[float, float]:
    """The 95% interval of a rate. Unlike a normal interval, it works for few cases and at 100%."""
    rate, spread = passed / total, Z_95**2 / total
    centre = (rate + spread / 2) / (1 + spread)
    half = Z_95 * math.sqrt(rate * (1 - rate) / total + spread / (4 * total)) / (1 + spread)
    return round(max(0, centre - half), 4), round(min(1, centre + half), 4)


def mismatch_with(expected: Json, result: Json, path: str = "result") -> str | None:
    """How `result` differs from `expected`, whose mappings may leave keys out."""
    if isinstance(expected, dict) and isinstance(result, dict):
        for key, value in expected.items():
            if key not in result:
                return f"{path}.{key} is missing"
            if difference := mismatch_with(value, result[key], f"{path}.{key}"):
                return difference
        return None
    if isinstance(expected, list) and isinstance(result, list) and len(expected) == len(result):
        pairs = enumerate(zip(expected, result, strict=True))
        return next(
            filter(None, (mismatch_with(e, r, f"{path}[{n}]") for n, (e, r) in pairs)), None
        )
    if isinstance(expected, str) and not isinstance(result, str):
        with contextlib.suppress(ValueError):  # A table's cells are text: "7.0" is 7, "TRUE" true.
            expected = decode(expected.lower() if isinstance(result, bool) else expected)
    if isinstance(expected, str) and isinstance(result, str):
        expected, result = expected.strip(), result.strip()
    same = expected == result and isinstance(expected, bool) == isinstance(result, bool)
    return None if same else f"{path} is {as_text(result)[:200]}, not {as_text(expected)[:200]}"


def _summarize(name: str, trials: Sequence[Trial]) -> Json:
    passed = sum(trial.failure is None for trial in trials)
    return {
        "name": name,
        "passed": passed,
        "pass_rate": round(passed / len(trials), 4),
        "interval": wilson_interval(passed, len(trials)),
        "median_seconds": round(statistics.median(trial.seconds for trial in trials), 3),
        "usage": sum((trial.outcome.usage for trial in trials), NOTHING).to_json(),
    }


def _trial_json(trial: Trial) -> Json:
    outcome = trial.outcome
    return {
        "passed": trial.failure is None,
        "why": trial.failure,
        "run": outcome.run,
        "status": outcome.status,
    }
