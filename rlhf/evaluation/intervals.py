"""95% intervals. They count prompts and not samples, since a prompt's samples are far from independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

Interval = tuple[float, float]

_NORMAL = NormalDist().inv_cdf(0.975)
_STUDENT = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)  # by degrees of freedom, while the series below is too coarse


def wilson_interval(share: float, prompts: int) -> Interval:
    weight = _NORMAL**2 / prompts
    centre, radius = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (centre - radius) / (1 + weight)), min(1.0, (centre + radius) / (1 + weight))


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's, for the mean. One value has none."""
    if (count := len(values)) < 2:
        return None
    mean = fmean(values)
    error = math.hypot(*(value - mean for value in values)) / math.sqrt(count * (count - 1))
    radius = _student(count - 1) * error
    return mean - radius, mean + radius


def _student(freedom: int) -> float:
    """The 97.5% quantile, by Fisher's expansion in 1 / freedom."""
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    z = _NORMAL
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
