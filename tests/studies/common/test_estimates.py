import itertools

import numpy as np
import pytest
from scipy import stats

from graphon_mv.studies.common.estimates import fitted_rate, jackknife_variance, squared_bias

SIZES = np.array([32, 64, 128, 256, 512])


def test_two_sizes_give_welchs_interval():
    rng = np.random.default_rng(0)
    small, large = rng.normal(size=5), rng.normal(size=5) / 3
    means, variances = np.mean([small, large], axis=1), np.var([small, large], axis=1, ddof=1) / 5
    expected = stats.ttest_ind(large, small, equal_var=False).confidence_interval()
    assert fitted_rate(np.arange(2), means, variances, 5)[1:] == pytest.approx(tuple(expected))


def test_the_interval_covers_at_its_level_off_a_line_and_with_unequal_noise():
    rng, x, draws = np.random.default_rng(0), np.log(SIZES), 4000
    truth = np.array([0, -0.6, -0.9, -1.1, -1.2])
    logs = truth[:, None] + rng.normal(size=(draws, 5, 4)) * np.geomspace(0.2, 0.02, 5)[:, None]
    fits = np.array([fitted_rate(x, y.mean(1), y.var(1, ddof=1) / 4, 4) for y in logs])
    slope = np.polyfit(x, truth, 1)[0]
    covered = ((fits[:, 1] < slope) & (slope < fits[:, 2])).mean()
    assert covered == pytest.approx(0.95, abs=4.5 * np.sqrt(0.95 * 0.05 / draws))


def test_the_squared_bias_is_the_mean_product_of_distinct_replicas():
    samples = np.random.default_rng(0).normal(size=(4, 3, 3))
    products = [(a * b).mean() for a, b in itertools.permutations(samples, 2)]
    assert squared_bias(samples) == pytest.approx(np.mean(products))


def test_the_jackknife_of_a_difference_of_means_is_exact():
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    variance = jackknife_variance(lambda a, b: a.mean() - b.mean(), a, b)
    assert variance == pytest.approx((a.var(ddof=1) + b.var(ddof=1)) / 6)
