"""Penalties far too stiff for explicit steps, against the constrained equation."""

import math

import numpy as np
import pytest
from scipy import integrate

import graphon_mv as gmv

PENALTY = 1e6 * (gmv.edge() - 0.5) ** 2


def test_a_held_mean_leaves_the_spread_free(device):
    problem = gmv.Problem(PENALTY, 0.4, sigma=0.02, box=(0, 1))
    limit = gmv.simulate_limit(problem, [1, 10], device=device, rng=0)
    np.testing.assert_allclose(limit.gamma, 0.5, atol=1e-6)
    np.testing.assert_allclose(limit.variance.squeeze() ** 0.5, [0.02, 0.02 * 10**0.5], atol=1e-3)
    assert limit.attrs["steps"] < 1000  # Explicit steps would number 10⁸.


def test_long_steps_do_not_damp_a_mode_that_grows():
    """The blocks part at the rate 0.5, from a gap far below any step's allowed error."""
    objective = PENALTY - 0.25 * gmv.entrywise(2).at_mean()
    start = 0.5 + 1e-6 * np.array([[1, -1], [-1, 1]])
    limit = gmv.simulate_limit(gmv.Problem(objective, start, sigma=0, box=(0, 1)), 20, rng=0)
    assert limit.gamma[0, 0, 0].item() == pytest.approx(0.5 + 1e-6 * math.exp(10), abs=1e-3)


def test_a_penalty_beside_an_entrywise_term():
    """Without noise each block follows x' = mean(logit x) - logit x."""
    start, box = np.array([[0.3, 0.6], [0.6, 0.5]]), (0.01, 0.99)

    def velocity(_, x):
        slope = np.log(x / (1 - x))
        return slope.mean() - slope

    exact = integrate.solve_ivp(velocity, (0, 0.3), start.ravel(), rtol=1e-9, atol=1e-9).y[:, -1]
    problem = gmv.Problem(PENALTY + gmv.entropy(), start, sigma=0, box=box)
    limit = gmv.simulate_limit(problem, 0.3, rng=0)
    error = np.sqrt(((limit.gamma.values.ravel() - exact) ** 2).mean())
    assert error < min(1e-3, 3 * limit.attrs["estimated_error"] + 1e-6)


def test_a_kink_in_the_mean_field_is_not_taken_for_a_penalty(monkeypatch):
    monkeypatch.setattr("graphon_mv.limit.particles.system.solve_forces", None)
    kink = gmv.entrywise(lambda x: (x - 0.4).abs()).at_mean()
    problem = gmv.Problem(kink - 0.5 * gmv.edge(), 0.45, sigma=0.002, box=(0, 1))
    limit = gmv.simulate_limit(problem, 2, particles=32, dt=1, rng=0)
    assert limit.gamma.item() == pytest.approx(0.4, abs=4e-3)
