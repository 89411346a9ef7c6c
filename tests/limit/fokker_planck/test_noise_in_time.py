"""A σ that changes in time, against closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad

import graphon_mv as gmv


def solve(objective, start, sigma, times, box=(0, 1), **options):
    problem = gmv.Problem(objective, start, sigma=sigma, box=box)
    return gmv.solve_fokker_planck(problem, times, **options).squeeze(("x", "y"))


def mean_without_drift(start, clock):
    """The mean of Brownian motion reflected in (0, 1), when its variance has grown by ``clock``."""
    k = np.pi * np.arange(1, 2000, 2)
    return 0.5 - (4 / k**2 * np.cos(k * start) * np.exp(-(k**2) * clock / 2)).sum()


@pytest.mark.parametrize(
    ("sigma", "clock"),
    [
        (lambda t, gamma: 0.5 if t < 0.37 else 0.1, 0.25 * 0.37 + 0.01 * 1.63),
        (lambda t, gamma: 3 if 1.234 < t < 1.234 + 2 / 4096 else 0.1, 0.02 + 8.99 * 2 / 4096),
        (lambda t, gamma: 0.3 if 0.4 < t < 0.9 else 0, 0.045),
        (lambda t, gamma: 0.2 * torch.sin(3 * math.pi * t).abs(), 0.04),
        (lambda t, gamma: 0 * gamma.mean() + (2 if 0.7 < t < 0.701 else 0.1), 0.02 + 3.99e-3),
        (
            lambda t, gamma: (0.01 + 5 * torch.exp(-(((t - 1.1) / 1e-3) ** 2))).sqrt(),
            0.02 + 5e-3 * math.sqrt(math.pi),
        ),
    ],
    ids=["jump", "pulse", "silences", "lulls", "pulse that reads gamma", "smooth pulse"],
)
def test_without_drift_sigma_only_sets_the_clock(sigma, clock):
    result = solve(0 * gmv.edge(), 0.1, sigma, 2)
    assert result.gamma.item() == pytest.approx(mean_without_drift(0.1, clock), abs=1e-6)


def test_a_short_pulse_against_a_drift():
    result = solve(0.05 * gmv.edge(), 0, lambda t, gamma: 0.6 if 9.02 < t < 9.05 else 0.1, 10)
    assert result.gamma.item() == pytest.approx(0.1179, abs=5e-5)  # 0.0963 without the pulse.


def test_an_oscillation_against_a_drift():
    def sigma(t, gamma):
        return 0.05 * (1 + 0.8 * torch.sin(50 * t))

    result = solve(-0.02 * gmv.edge(), 1, sigma, 5, tolerance=1e-4)
    assert result.gamma.item() == pytest.approx(0.9375, abs=1e-4)


def test_the_variance_in_a_well_follows_an_oscillation():
    def sigma(t, gamma=None):
        return 0.3 * (1 + 0.7 * math.sin(20 * t))

    result = solve(gmv.entrywise(2), 0, sigma, 1, box=(-1.5, 1.5), tolerance=1e-5)
    variance = quad(lambda t: sigma(t) ** 2 * math.exp(-4 * (1 - t)), 0, 1)[0]
    assert result.variance.item() ** 0.5 == pytest.approx(variance**0.5, abs=1e-5)


def test_a_jump_that_gamma_sets_off():
    result = solve(-gmv.edge(), -1, lambda t, g: 0.2 if g.mean() < -0.63 else 0.4, 1, (-3, 3))
    assert result.variance.item() ** 0.5 == pytest.approx(
        (0.04 * 0.37 + 0.16 * 0.63) ** 0.5, abs=6e-6
    )


def test_while_sigma_is_zero_the_law_piles_up_on_a_wall():
    times = [0, 0.1, 0.2, 2, 2.01]
    result = solve(-gmv.edge(), 0.2, lambda t, gamma: 0.2 * (0.1 < t < 0.2 or t > 2), times)
    assert result.gamma.values[:4] == pytest.approx([0.2, 0.3, 0.4, 1], abs=1e-6)
    assert result.variance.values[:4] == pytest.approx([0, 0, 0.004, 0], abs=1e-6)
    assert result.local_time_hi[3].item() == pytest.approx(1.2, abs=2e-6)
    afresh = solve(-gmv.edge(), 1, 0.2, 0.01)
    assert result.gamma[-1].item() == pytest.approx(afresh.gamma.item(), abs=2e-6)


def test_two_runs_do_not_agree_by_clipping_a_variance_at_zero():
    """The law keeps up with so slow a σ: it is exponential on the wall, with the mean σ²/2|b|."""

    def sigma(t, gamma):
        return 0.045 * (1 + 0.6 * math.sin(t / 10))

    result = solve(0.5 * gmv.edge(), 0.2, sigma, [22.5, 45], tolerance=1e-3)
    gap = result.variance[-1].item() ** 0.5 - sigma(45, None) ** 2
    assert abs(gap) <= result.attrs["estimated_error"]
