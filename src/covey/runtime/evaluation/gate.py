"""Whether an evaluation is good enough: by its pass rate, or against an earlier evaluation."""

import os
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

from pydantic import BaseModel, Field

from covey.runtime.evaluation.statistics import ALPHA, holm, p_of_at_least
from covey.types.errors import ConfigError
from covey.types.text import decode_text
from covey.types.values import Json, decode


class _Trial(BaseModel, defer_build=True):
    passed: bool


class _CaseResult(BaseModel, defer_build=True):
    case: str
    task: str
    variants: dict[str, list[_Trial]]

    def share(self, variant: str) -> Fraction:
        trials = self.variants.get(variant, ())
        return Fraction(sum(each.passed for each in trials), len(trials) or 1)


class Baseline(BaseModel, defer_build=True):
    """The parts of an earlier report that a later one is compared with."""

    results: list[_CaseResult] = Field(min_length=1)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Baseline":
        try:
            data = decode(decode_text(Path(path).read_bytes()))
            return cls.model_validate(data.get("result", data))
        except OSError as error:
            raise ConfigError(f"{path}: cannot read the baseline: {error.strerror}") from None
        except (ValueError, AttributeError):
            raise ConfigError(
                f"{path}: this is not the report of a completed evaluation, with each case's "
                "results. Write one with: covey eval NAME --cases FILE --json > BASELINE"
            ) from None

    def counterparts(self, variants: Collection[str]) -> dict[str, str]:
        """For each variant, the baseline's variant of that name, or else its only one."""
        known = self.results[0].variants
        if len(known) > 1 and (missing := [each for each in variants if each not in known]):
            raise ConfigError(
                f'the baseline has no variant "{missing[0]}", only: {", ".join(known)}'
            )
        return {each: each if each in known else next(iter(known)) for each in variants}

    def earlier(self, cases: Sequence[tuple[str, str]]) -> dict[str, _CaseResult]:
        """The result of each case, given as its id and its digest, that has the same task."""
        by_both = {(each.case, each.task): each for each in self.results}
        # An id that is only a line's number changes when a case is added above that line.
        by_task = {each.task: each for each in self.results if each.case.isdecimal()}
        found = {id: by_both.get((id, task)) or by_task.get(task) for id, task in cases}
        if not any(found.values()):
            raise ConfigError("the baseline has none of these cases, so nothing can be compared")
        return {id: each for id, each in found.items() if each}


def gate(report: Json, fail_under: float | None, baseline: Baseline | None) -> Json:
    """`problems` says why the gate is not passed. `baseline` has each variant's comparison."""
    if not (fail_under is None or (isinstance(fail_under, int | float) and 0 <= fail_under <= 1)):
        raise ConfigError(f"fail_under should be a rate from 0 to 1, not {fail_under!r}")
    compared = _compare_with_baseline(report, baseline) if baseline else []
    problems = [*_low_pass_rates(report, fail_under)] if fail_under else []
    problems += (_regression(each) for each in compared if each["worse"])
    return {
        "passed": not problems,
        "problems": problems,
        "fail_under": fail_under,
        "baseline": compared,
    }


def _low_pass_rates(report: Json, fail_under: float) -> Iterator[str]:
    for variant in report["variants"]:
        passed, trials = variant["passed"], variant.get("trials", report["cases"])
        if passed < Fraction(str(fail_under)) * trials:
            yield f"{variant['name']} passed {passed} of {trials}, which is under {fail_under:.1%}"


def _compare_with_baseline(report: Json, baseline: Baseline) -> list[Json]:
    now = Baseline.model_validate(report).results
    earlier = baseline.earlier([(each.case, each.task) for each in now])
    losses = {
        variant: {
            each.case: earlier[each.case].share(counterpart) - each.share(variant)
            for each in now
            if each.case in earlier
        }
        for variant, counterpart in baseline.counterparts(now[0].variants).items()
    }
    p_values = holm([p_of_at_least([*each.values()]) for each in losses.values()])
    return [
        {
            "variant": variant,
            "worse": p <= ALPHA,
            "p": p,
            "compared": len(lost),
            "broken": [case for case, loss in lost.items() if loss > 0],
            "fixed": [case for case, loss in lost.items() if loss < 0],
        }
        for (variant, lost), p in zip(losses.items(), p_values, strict=True)
    ]


def _regression(compared: Json) -> str:
    broken, fixed = len(compared["broken"]), len(compared["fixed"])
    return (
        f"{compared['variant']} is worse than the baseline: of {compared['compared']} cases, "
        f"{broken} broke and {fixed} improved (p = {compared['p']:.2g})"
    )
