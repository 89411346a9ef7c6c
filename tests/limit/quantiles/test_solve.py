"""The quantiles, against closed forms and Fokker-Planck's series."""

import math

import numpy as np
import pytest
import torch
from scipy.special import ndtr

import graphon_mv as gmv
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.calls import solve
from graphon_mv.limit.calls.engines import QUANTILES
from graphon_mv.limit.quantiles import implicit_euler

from reference import reflected_moments, triangles_through, turan, wright_fisher

BLOCKS = [[0.2, 0.7], [0.7, 0.4]]


@pytest.fixture(autouse=True)
def no_rivals(monkeypatch):
    monkeypatch.setattr(solve, "_soonest", lambda *_: QUANTILES)


def moved_by(drift, start, sigma):
    return gmv.Problem(None, start, drift=lambda t, x, gamma: drift(x), sigma=sigma, box=(0, 1))


@pytest.mark.parametrize("sigma", [1e-6, 0.02])
def test_an_ornstein_uhlenbeck_process_is_gaussian(sigma):
    times = np.array([0, 0.1, 2])
    limit = gmv.solve_limit(moved_by(lambda x: 0.7 - x, 0.2, sigma), times, density=50)
    mean, std = 0.7 - 0.5 * np.exp(-times), sigma * np.sqrt(-np.expm1(-2 * times) / 2)
    assert np.abs(limit.gamma.squeeze() - mean).max() <= limit.attrs["estimated_error"] < 1e-3
    assert np.sqrt(limit.variance.values.ravel()) == pytest.approx(std, rel=5e-3)
    bins = np.diff(ndtr((np.linspace(0, 1, 51) - mean[-1]) / std[-1]))
    assert limit.density.values[-1].ravel() / 50 == pytest.approx(bins, abs=1e-3)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-5])
def test_the_error_covers_the_gap_to_reflected_brownian_motion(tolerance):
    problem = gmv.Problem(-0.5 * gmv.edge(), 0.8, sigma=0.3, box=(0, 1))
    limit = gmv.solve_limit(problem, 0.6, tolerance=tolerance)
    mean, variance = reflected_moments(0.6, 0.8, drift=0.5, sigma=0.3, box=(0, 1))
    gaps = limit.gamma.item() - mean, limit.variance.item() ** 0.5 - variance**0.5
    assert np.abs(gaps).max() <= limit.attrs["estimated_error"] <= tolerance


@pytest.mark.parametrize("sigma", [1e-5, 0.02])
def test_a_layer_on_a_wall_is_exponential_however_thin(sigma):
    problem = gmv.Problem(2 * gmv.edge(), 0.5, sigma=sigma, box=(0, 1))
    limit = gmv.solve_limit(problem, [1, 100], density=True).isel(time=-1)
    depth = sigma**2 / 4
    assert limit.gamma.item() == pytest.approx(depth, rel=0.01)
    assert limit.local_time_lo.item() == pytest.approx(199.5 + depth, abs=1e-5)
    assert limit.local_time_hi.item() < 1e-6
    assert gmv.velocity(problem, limit).wall_lo.item() == pytest.approx(2, rel=1e-4)
    exact = 2 * depth - sigma**2 / 2 * (1 + math.log(depth))
    assert gmv.free_energy(problem, limit).item() == pytest.approx(exact, rel=0.01)


def test_a_kink_holds_laplaces_law():
    problem = gmv.Problem(gmv.entrywise(lambda w: (w - 0.3).abs()), 0.9, sigma=0.05, box=(0, 1))
    limit = gmv.solve_limit(problem, 5, tolerance=1e-4)
    assert abs(limit.gamma.item() - 0.3) <= limit.attrs["estimated_error"] <= 1e-4
    assert limit.variance.item() == pytest.approx(2 * (0.05**2 / 2) ** 2, rel=0.01)


def test_each_atom_of_a_start_goes_its_own_way():
    """The mass at 1 stays on its wall, and the mass at 0 travels."""
    problem = gmv.Problem(-gmv.edge(), gmv.Bernoulli(0.3), sigma=1e-4, box=(0, 1))
    limit = gmv.solve_limit(problem, 0.5)
    assert limit.gamma.item() == pytest.approx(0.3 + 0.7 * 0.5, abs=1e-5)
    assert limit.variance.item() == pytest.approx(0.21 * 0.25, abs=1e-5)
    assert limit.local_time_hi.item() == pytest.approx(0.3 * 0.5, abs=1e-5)


def test_a_short_pulse_of_sigma_adds_its_variance():
    problem = gmv.Problem(None, 0.5, sigma=lambda t, w: 0.5 * (0.4 < t < 0.402), box=(0, 1))
    assert gmv.solve_limit(problem, 1).variance.item() == pytest.approx(0.25 * 0.002, rel=0.01)


ALIKE = {
    "triangles": turan(BLOCKS, 0.1),
    "entropy": gmv.Problem(
        gmv.triangle() - gmv.edge() + 0.2 * gmv.entropy(), BLOCKS, sigma=0.1, box=(0.01, 0.99)
    ),
    "stiff": gmv.Problem(
        gmv.triangle() + 300 * (gmv.edge() - 0.5) ** 2, BLOCKS, sigma=0.2, box=(0, 1)
    ),
    "sigma reads gamma": turan(BLOCKS, lambda t, gamma: 0.05 + 0.3 * triangles_through(gamma)),
    "no gradient": gmv.Problem(
        None,
        BLOCKS,
        drift=lambda t, x, gamma: torch.sin(3 * t + triangles_through(gamma)) - 2 * x,
        sigma=0.15,
        box=(0, 1),
    ),
}


@pytest.mark.parametrize("problem", ALIKE.values(), ids=ALIKE)
def test_it_agrees_with_the_series(problem):
    options = {"times": [0.3, 2], "observe": {"squares": gmv.entrywise(torch.square)}}
    limit = gmv.solve_limit(problem, **options)
    series = gmv.solve_fokker_planck(problem, tolerance=1e-5, **options)
    for name in "gamma", "local_time_lo", "local_time_hi", "squares":
        assert np.abs(limit[name] - series[name]).max() < 2 * limit.attrs["estimated_error"]
    assert limit.attrs["estimated_error"] < 1e-3


def test_a_saved_result_goes_on_as_an_unbroken_run(tmp_path):
    problem = turan(BLOCKS, 0.1)
    gmv.save(gmv.solve_limit(problem, 1, tolerance=1e-4), tmp_path / "first.nc")
    later = gmv.solve_fokker_planck(turan(gmv.load(tmp_path / "first.nc"), 0.1), 1)
    assert later.gamma.values == pytest.approx(
        gmv.solve_fokker_planck(problem, 2).gamma.values, abs=1e-4
    )


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (moved_by(lambda x: -40 * (x - 0.2) * (x - 0.5) * (x - 0.8), 0.2, 0.15), "barrier"),
        (turan(0.5, wright_fisher), "does not read x"),
        (turan(gmv.Quantile(lambda u, x, y: u), 0.1), "start of atoms"),
    ],
)
def test_it_refuses_what_quantiles_would_miss(problem, reason):
    with pytest.raises(EngineLimitError, match=reason):
        gmv.solve_limit(problem, 1, resolution=1)


def test_the_interpreter_gives_the_loops_numbers(monkeypatch):
    problem = moved_by(lambda x: -1 - x, 0.05, 0.05)
    compiled = gmv.solve_limit(problem, 0.1, tolerance=0.01)
    monkeypatch.setattr(implicit_euler, "_solve_all", implicit_euler._solve_all.__wrapped__)
    interpreted = gmv.solve_limit(problem, 0.1, tolerance=0.01)
    np.testing.assert_array_equal(interpreted.law_value, compiled.law_value)
