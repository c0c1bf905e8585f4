"""95% confidence intervals. They are closed forms, so they never vary between runs."""

from collections.abc import Sequence
from math import inf, sqrt
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)
_STUDENT_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # by degrees of freedom, where the series is too coarse


def confidence_interval(scores: Sequence[float]) -> tuple[float, float]:
    """For a mean of scores from 0 to 1: Wilson's interval if they are all 0 or 1, else Student's."""
    mean, count, distinct = fmean(scores), len(scores), set(scores)
    # Equal scores show no spread. Wilson's assumes the widest possible, where Student's would claim certainty.
    if distinct <= {0, 1} or len(distinct) == 1:
        centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
        radius = _Z * sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
    else:
        centre, radius = mean, _student_t(count - 1) * stdev(scores) / sqrt(count)
    # Rounding must not leave the mean outside.
    return max(0.0, min(centre - radius, mean)), min(1.0, max(centre + radius, mean))


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's, for values of any size. Under six that are all equal bound nothing, by the sign test."""
    if len(set(values)) == 1 and len(values) < 6:
        return -inf, inf
    radius = _student_t(len(values) - 1) * stdev(values) / sqrt(len(values))
    return fmean(values) - radius, fmean(values) + radius


def paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Between right-or-wrong scores, Agresti and Min's, which a few rows that all agree cannot shrink to a point."""
    if not set(differences) <= {-1, 0, 1}:
        return mean_interval(differences)
    count, wins, losses = len(differences) + 2, differences.count(1) + 0.5, differences.count(-1) + 0.5
    centre, radius = (wins - losses) / count, _Z * sqrt(wins + losses - (wins - losses) ** 2 / count) / count
    return max(-1, min(centre - radius, fmean(differences))), min(1, max(centre + radius, fmean(differences)))


def ratio_interval(sums: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """For the mean of values from 0 up, which come in independent groups. One group bounds nothing."""
    if len(sums) < 2:
        return 0.0, inf
    mean = sum(sums) / sum(counts)
    spread = stdev(total - mean * count for total, count in zip(sums, counts, strict=True))
    radius = _student_t(len(sums) - 1) * spread * sqrt(len(sums)) / sum(counts)
    return max(0.0, mean - radius), mean + radius


def _student_t(freedom: int) -> float:
    """The 97.5% quantile, by the Cornish-Fisher series."""
    return _STUDENT_T.get(freedom, _Z + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3)
