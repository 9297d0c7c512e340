import random
from fractions import Fraction

import pytest

from covey.runtime.evaluation.report import TrialResult, compare
from covey.runtime.evaluation.statistics import (
    cases_needed,
    holm,
    p_of_at_least,
    p_of_difference,
    wilson_interval,
)
from covey.types.outcome import Outcome

PASSED, FAILED = (TrialResult(Outcome("r", "completed"), 0, why) for why in (None, "no"))


@pytest.fixture
def stats():
    from scipy import stats

    return stats


@pytest.mark.slow
@pytest.mark.parametrize(("passed", "cases"), [(0, 5), (7, 12), (40, 40), (913, 1000)])
def test_the_interval_is_scipys(stats, passed, cases):
    theirs = stats.binomtest(passed, cases).proportion_ci(method="wilson")
    assert wilson_interval(passed, cases) == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(("won", "lost"), [(6, 0), (3, 9), (5, 5), (140, 110), (1300, 1200)])
def test_without_repeats_the_test_is_mcnemars(stats, won, lost):
    differences = [*map(Fraction, [1] * won + [-1] * lost + [0] * 7)]
    for ours, side in ((p_of_difference, "two-sided"), (p_of_at_least, "greater")):
        theirs = stats.binomtest(won, won + lost, alternative=side).pvalue
        assert ours(differences) == pytest.approx(theirs, rel=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_with_repeats_it_is_scipys_exact_permutation_test(stats, seed):
    rng = random.Random(seed)
    differences = [Fraction(rng.randint(-3, 5), 5) for _ in range(10)]
    theirs = stats.permutation_test(
        [[int(each * 5) for each in differences]],
        lambda values, axis: values.sum(axis),
        permutation_type="samples",
        n_resamples=float("inf"),
    )
    assert p_of_difference(differences) == pytest.approx(theirs.pvalue)


def test_holms_adjustment():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def simulate(rng, chances, variants, repeat):
    """A report on variants that each pass a case with that case's own chance."""
    trials = {
        str(variant): {
            str(case): [PASSED if rng.random() < p else FAILED for _ in range(repeat)]
            for case, p in enumerate(chances)
        }
        for variant in range(variants)
    }
    return compare(dict.fromkeys(trials["0"], ""), trials)


@pytest.mark.slow
@pytest.mark.parametrize(("cases", "variants", "repeat"), [(40, 2, 1), (20, 2, 5), (30, 4, 2)])
def test_equal_variants_differ_at_most_one_time_in_twenty(cases, variants, repeat):
    rng, wrong, covered = random.Random(1), 0, 0
    for _ in range(600):
        chances = [rng.betavariate(0.7, 0.3) for _ in range(cases)]
        report = simulate(rng, chances, variants, repeat)
        wrong += any(each["verdict"] != "not shown" for each in report["comparisons"])
        low, high = report["variants"][0]["interval"]
        covered += low <= 0.7 <= high
    assert 0 < wrong <= 30
    assert covered >= 0.93 * 600


def test_so_many_cases_do_settle_it():
    rng, seen = random.Random(1), [*map(Fraction, [1] * 4 + [-1] + [0] * 15)]
    needed = cases_needed(seen)
    shown = sum(p_of_difference(rng.choices(seen, k=needed)) <= 0.05 for _ in range(300))
    assert 0.7 <= shown / 300 <= 0.9
