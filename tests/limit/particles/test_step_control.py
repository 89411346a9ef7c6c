"""Problems on which a run and its halved twin could make the same mistake, against closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, optimize

import graphon_mv as gmv

EDGE = gmv.edge()
#: The engine's own steps, and a longest step that is far too long.
SETTINGS = pytest.mark.parametrize("options", [{}, {"particles": 256, "dt": 5}], ids=["own", "dt"])


def simulate(objective, start, sigma, times, box=(0, 1), **options):
    problem = gmv.Problem(objective, start, sigma=sigma, box=box)
    return gmv.simulate_limit(problem, times, rng=0, **options)


def assert_gamma(limit, expected, doubt=1e-6):
    """Within the default tolerance, and within three reported errors if there are any."""
    error = np.abs(limit.gamma.values.ravel() - expected).max()
    assert error < 1e-3 * np.ptp(limit.attrs["box"])
    assert error < 3 * limit.attrs.get("estimated_error", np.inf) + doubt


@SETTINGS
@pytest.mark.parametrize(("sigma", "time"), [(0.05, 20), (0.002, 5)])
def test_it_stops_at_the_first_state_at_rest(sigma, time, options):
    """The drift 10(0.3 - 3p² + 3p³) is the same on both walls, with two roots between them."""
    objective = 10 * (gmv.triangle() - 0.75 * gmv.cycle(4) - 0.3 * EDGE)
    root = optimize.brentq(lambda p: 0.3 - 3 * p**2 + 3 * p**3, 0, 0.6)
    # At σ = 0.05 the walls' pushes, which the formula leaves out, move Γ by about 10⁻⁴.
    assert_gamma(simulate(objective, 0, sigma, time, **options), root, doubt=0.1 * sigma**2)


@SETTINGS
@pytest.mark.parametrize("through_the_mean", [False, True])
def test_a_narrow_well_on_a_plain_slope_is_not_leapt(through_the_mean, options):
    width = 0.02 if through_the_mean else 0.004
    well = gmv.entrywise(lambda x: -5 * width * torch.exp(-(((x - 0.6) / width) ** 2)))
    limit = simulate((well.at_mean() if through_the_mean else well) - EDGE, 0, 0, 1, **options)
    assert_gamma(limit, 0.6 + width * optimize.brentq(lambda u: 10 * u - math.exp(u * u), 0, 0.5))


@SETTINGS
@pytest.mark.parametrize(("slope", "start", "sigma"), [(5, 0.5, 0.005), (-6, 0.001, 0.002)])
def test_it_does_not_stall_beside_the_entropys_wall(slope, start, sigma, options):
    limit = simulate(gmv.entropy() + slope * EDGE, start, sigma, 2, (0.001, 0.999), **options)
    # The drift's curvature moves the mean off its zero by σ²/4.
    assert_gamma(limit, 1 / (1 + math.exp(slope)), doubt=sigma**2)


def cosine_mean(start, clock):
    """E X for reflected Brownian motion in (0, 1), once ∫σ² is ``clock``."""
    k = np.arange(1, 400, 2) * np.pi
    return 0.5 - 4 * (np.cos(k * start) * np.exp(-(k**2) * clock / 2) / k**2).sum()


SCHEDULES = {
    "jump": (lambda t: 0.5 if t < 0.37 else 0.1, 2, [0.37]),
    "pulse": (lambda t: 3 if 7.301 < t < 7.304 else 0.02, 10, [7.301, 7.304]),
    "switched on": (lambda t: 0.4 * (t > 0.99), 1, [0.99]),
    "oscillation": (lambda t: 0.1 * (1 + math.sin(16 * math.pi * t)), 2, None),
}


@pytest.mark.parametrize("options", [{}, {"particles": 4096, "dt": 5}], ids=["own", "dt"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_without_drift_only_the_integral_of_sigma_squared_counts(name, options):
    level, time, jumps = SCHEDULES[name]
    clock = integrate.quad(lambda t: level(t) ** 2, 0, time, points=jumps, limit=200)[0]
    limit = simulate(0 * EDGE, 0.1, lambda t, gamma: level(float(t)), time, **options)
    assert_gamma(limit, cosine_mean(0.1, clock))


@pytest.mark.parametrize(
    ("slope", "start", "sigma", "time", "rounded"),
    [
        (-0.02, 1, lambda t, gamma: 0.05 * (1 + 0.8 * torch.sin(50 * t)), 5, 0.9375),
        (0.05, 0, lambda t, gamma: 0.6 if 9.02 < t < 9.05 else 0.1, 10, 0.1179),
    ],
)
def test_oscillation_and_a_pulse_against_a_wall(slope, start, sigma, time, rounded):
    problem = gmv.Problem(slope * EDGE, start, sigma=sigma, box=(0, 1))
    exact = gmv.solve_fokker_planck(problem, time, tolerance=1e-5).gamma.item()
    assert exact == pytest.approx(rounded, abs=1e-4)
    assert_gamma(gmv.simulate_limit(problem, time, rng=0), exact, doubt=1e-5)


@pytest.mark.parametrize("options", [{}, {"particles": 2048, "dt": 5}], ids=["own", "dt"])
def test_sigma_that_jumps_because_gamma_moves(options):
    """Γ = 0.3 + 0.1t passes 0.43 at t = 1.3, and the variance then stops growing."""
    limit = simulate(-0.1 * EDGE, 0.3, lambda t, g: 0.05 * (g.mean() < 0.43), 3, **options)
    assert limit.variance.item() ** 0.5 == pytest.approx(0.05 * 1.3**0.5, abs=1e-3)


@pytest.mark.parametrize("sigma", [0, 0.002, 0.03, 0.1])
def test_a_kink_inside_the_box_holds_a_two_sided_exponential_law(sigma):
    objective = gmv.entrywise(lambda x: (x - 0.4).abs()) - 0.5 * EDGE
    limit = simulate(objective, 0.45, sigma, 0.6)
    below, above = sigma**2 / 3, sigma**2  # σ²/2 over the speeds 1.5 and 0.5.
    assert_gamma(limit, 0.4 + above - below, doubt=1e-6 + sigma**4 / 5)
    error = abs(limit.variance.item() ** 0.5 - math.hypot(below, above))
    assert error < min(1e-3, 3 * limit.attrs["estimated_error"] + 1e-7)
    if sigma < 0.01:
        assert limit.attrs["steps"] < 300


def test_a_kink_catches_particles_on_any_device(device):
    objective = gmv.entrywise(lambda x: (x - 0.4).abs())
    assert_gamma(simulate(objective, 0.6, 0.002, 1, device=device, paths=1), 0.4)


@pytest.mark.parametrize("start", [0.11, 0.2, 0.37])
@pytest.mark.parametrize("rounding", [0, 1e-3])
def test_a_kink_that_the_drift_crosses_changes_its_speed(start, rounding):
    def relu(x):
        return torch.nn.functional.softplus(x, beta=1 / rounding) if rounding else torch.relu(x)

    limit = simulate(gmv.entrywise(lambda x: relu(x - 0.5)) - 1.5 * EDGE, start, 0, 0.6)
    # Rounding the kink saves the time rounding·log(3)·(2 - 2/3).
    arrival = (0.5 - start) / 1.5 - rounding * math.log(3) * 4 / 3
    assert_gamma(limit, 0.5 + 0.5 * (0.6 - arrival))


def test_a_kink_on_a_wall_has_its_slope_from_inside():
    limit = simulate(gmv.entrywise(torch.abs) - 0.5 * EDGE, [[0, 1], [1, 0]], 0.002, 1)
    assert_gamma(limit, [0, 0.5, 0.5, 0], doubt=1e-5)
    assert limit.local_time_lo[0, 0, 0] == pytest.approx(0.5, abs=1e-3)
