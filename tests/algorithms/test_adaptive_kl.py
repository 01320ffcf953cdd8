import math
import sys

import pytest

from rlhf.algorithms.losses import adapt_kl_coef
from tests.support.samples import algorithm, trajectory, vector


def with_gaps(*gaps):
    return trajectory(length=len(gaps), old=vector(*gaps) - 20, reference=vector(*gaps).fill_(-20))


@pytest.mark.parametrize(
    ("target", "horizon", "expected"),
    [(2, 1, 0.11), (2, 8, 0.1025), (2.2, 1, 0.1), (2.5, 2, 0.088), (0.1, 1, 0.12), (100, 4, 0.09), (1, None, 0.100004)],
)
def test_worked_numbers(target, horizon, expected):
    config = algorithm(kl_coef=0.1, kl_target=target, **({"kl_horizon": horizon} if horizon else {}))
    adapted, metrics = adapt_kl_coef([with_gaps(1, 2, 1), with_gaps(0.4)], config)
    assert adapted == pytest.approx(expected, rel=1e-9)
    assert metrics == pytest.approx({"kl_coef": 0.1, "kl_per_sample": 2.2})


@pytest.mark.parametrize("gaps", [[], [math.nan, 1], [math.inf, 1], [-math.inf], [math.inf, -math.inf]])
def test_without_a_finite_kl_the_coefficient_stays(gaps):
    config = algorithm(kl_coef=0.1, kl_target=1, kl_horizon=1)
    assert adapt_kl_coef([with_gaps(gap) for gap in gaps], config) == (0.1, {"kl_coef": 0.1})


@pytest.mark.parametrize(("coef", "gap"), [(sys.float_info.max, 9), (math.ulp(0), -9)])
def test_it_never_reaches_infinity_or_zero(coef, gap):
    assert adapt_kl_coef([with_gaps(gap)], algorithm(kl_coef=coef, kl_target=1, kl_horizon=1))[0] == coef
