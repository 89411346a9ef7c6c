"""A run at rest skips the time that is left, and a run that only seems at rest does not."""

import math

import numpy as np
import pytest
from scipy import integrate

import graphon_mv as gmv

EDGE = gmv.edge()


def test_a_long_horizon_costs_little_and_the_local_times_go_on():
    sigma, times = 3, np.array([50, 200])
    limit = gmv.simulate_limit(gmv.Problem(-EDGE, 0, sigma=sigma, box=(0, 1)), times, rng=0)
    rate = 2 / sigma**2  # The density at rest is ∝ exp(rate·x).
    mean = 1 / -math.expm1(-rate) - 1 / rate
    np.testing.assert_allclose(limit.gamma.squeeze(), mean, atol=1e-3)
    pushed = limit.local_time_lo.diff("time").item() / 150
    assert pushed == pytest.approx(1 / math.expm1(rate), rel=1e-3)
    assert limit.attrs["steps"] < 3000  # The wall rule alone would take 28,800.


def test_rest_ends_where_sigma_changes():
    problem = gmv.Problem(
        20 * gmv.entrywise(2), 0.5, sigma=lambda t, gamma: 0.02 if t < 150 else 0.2, box=(-1, 1)
    )
    limit = gmv.simulate_limit(problem, [100, 150.01, 200], rng=0)
    before, after = 0.02**2 / 80, 0.2**2 / 80
    expected = np.sqrt([before, after + (before - after) * math.exp(-0.8), after])
    np.testing.assert_allclose(np.sqrt(limit.variance.squeeze()), expected, rtol=0.02)
    assert limit.attrs["steps"] < 2000


def test_a_slow_drift_beside_a_stiff_one_is_followed():
    """The mean is held at 50/99.9 within t = 0.1, and the two blocks part at the rate 0.1."""
    objective = 50 * (EDGE - 0.5) ** 2 - 0.05 * gmv.entrywise(2).at_mean()
    start = 0.5 + 1e-4 * np.array([[1, -1], [-1, 1]])
    problem, exact = gmv.Problem(objective, start, sigma=0, box=(0, 1)), 1e-4 * math.exp(3)
    for tolerance in None, 1e-5:
        limit = gmv.simulate_limit(problem, 30, tolerance=tolerance, rng=0)
        error = abs(limit.gamma[0, 0, 0].item() - 50 / 99.9 - exact)
        assert error < 2 * limit.attrs["estimated_error"]
    assert error < 0.01 * exact


def test_rare_crossings_of_a_barrier_are_not_taken_for_rest():
    sigma, time = 0.13, 12

    def potential(x):
        return 10 * (x - 0.2) ** 2 * (x - 0.8) ** 2

    def gibbs(x):
        return math.exp(-2 * potential(x) / sigma**2)

    # Kramers: each well loses its particles at 1/(2·the mean time to reach the top).
    well = integrate.quad(gibbs, 0, 0.5)[0]
    rate = sigma**2 / (2 * well * integrate.quad(lambda x: 1 / gibbs(x), 0.2, 0.8)[0])
    problem = gmv.Problem(gmv.entrywise(potential), 0.2, sigma=sigma, box=(0, 1))
    limit = gmv.simulate_limit(problem, [2, time], particles=1024, rng=0)
    gained = limit.gamma.diff("time").item()
    assert gained == pytest.approx(0.6 * rate * (time - 2), abs=3 * limit.attrs["sampling_error"])
    assert gained > 0.2 * rate * (time - 2)


def test_a_drift_that_reads_the_time_rests_between_its_jumps():
    def drift(t, x, gamma):
        return 10 * ((0.3 if t < 150 else 0.6) - x)

    problem = gmv.Problem(None, 0.5, drift=drift, sigma=0.1, box=(0, 1))
    limit = gmv.simulate_limit(problem, [100, 150.1, 200], rng=0)
    np.testing.assert_allclose(limit.gamma.squeeze(), [0.3, 0.6 - 0.3 / math.e, 0.6], atol=1e-3)
    assert limit.attrs["steps"] < 1500  # The time is 2,000 times that to relax.
