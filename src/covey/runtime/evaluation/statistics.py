"""Intervals and tests whose unit is the case, since a case's repeats are not independent."""

import math
from collections.abc import Sequence
from fractions import Fraction
from statistics import NormalDist

ALPHA = 0.05
_Z = NormalDist().inv_cdf(1 - ALPHA / 2)
_Z_OF_POWER = NormalDist().inv_cdf(0.8)
# With fewer cases that differ, even a win on all of them has a two-sided p above `ALPHA`.
_MIN_DIFFERING_CASES = 6
_MAX_EXACT_WORK = 4_000_000


def wilson_interval(passed: float, cases: int) -> tuple[float, float]:
    """The 95% interval of a rate. Unlike a normal interval, it works for few cases and at 100%.

    `passed` sums the share of each case's repeats that passed. Shares vary at most as much as
    single trials do, so with repeats the interval errs on the wide side.
    """
    rate, spread = passed / cases, _Z**2 / cases
    centre = (rate + spread / 2) / (1 + spread)
    half = _Z * math.sqrt(rate * (1 - rate) / cases + spread / (4 * cases)) / (1 + spread)
    return round(max(0, centre - half), 4), round(min(1, centre + half), 4)


def p_of_at_least(differences: Sequence[Fraction]) -> float:
    """A one-sided paired permutation test: the chance of so large a sum, were each sign random.

    Without repeats, this is McNemar's exact test. For very many cases, the sum is taken as normal.
    """
    unit = math.lcm(*(each.denominator for each in differences))
    steps = [int(each * unit) for each in differences if each]
    if not steps:
        return 1.0
    divisor = math.gcd(*steps)
    sizes = [abs(each) // divisor for each in steps]
    gained = sum(each for each in steps if each > 0) // divisor
    if len(sizes) * sum(sizes) > _MAX_EXACT_WORK:
        spread = math.sqrt(sum(each * each for each in sizes)) / 2
        return NormalDist(sum(sizes) / 2, spread).cdf(sum(sizes) - gained + 0.5)
    chances = [1.0]  # By the sum of the sizes whose sign is plus.
    for size in sizes:
        zeros = [0.0] * size
        chances = [(a + b) / 2 for a, b in zip(chances + zeros, zeros + chances, strict=True)]
    return min(1.0, math.fsum(chances[gained:]))


def p_of_difference(differences: Sequence[Fraction]) -> float:
    """The two-sided form of `p_of_at_least`."""
    sign = 1 if sum(differences) >= 0 else -1
    return min(1.0, 2 * p_of_at_least([sign * each for each in differences]))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusts several tests, so that the chance of any false finding stays at most `ALPHA`."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = adjusted[index] = min(1.0, max(highest, (len(p_values) - rank) * p_values[index]))
    return adjusted


def cases_needed(differences: Sequence[Fraction]) -> int | None:
    """How many such cases would show this difference four times in five. None if there is none."""
    if not (mean := float(sum(differences) / len(differences))):
        return None
    square = float(sum(each * each for each in differences) / len(differences))
    needed = (_Z * math.sqrt(square) + _Z_OF_POWER * math.sqrt(max(0, square - mean**2))) ** 2
    share_that_differs = sum(map(bool, differences)) / len(differences)
    fewest = max(_MIN_DIFFERING_CASES / share_that_differs, len(differences) + 1)
    return math.ceil(max(needed / mean**2, fewest))
