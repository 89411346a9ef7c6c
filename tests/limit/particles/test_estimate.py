"""The tolerance and the reported errors cover everything that is returned."""

import math

import numpy as np
import pytest
from scipy import stats

import graphon_mv as gmv


@pytest.mark.parametrize(("stiffness", "sigma", "time"), [(5, 0.5, 2), (40, 1, 0.02)])
def test_the_variance_and_the_objective_are_right_where_gamma_shows_nothing(stiffness, sigma, time):
    """Ornstein-Uhlenbeck from its centre: Γ is 0 with any steps."""
    well = gmv.entrywise(lambda x: stiffness * x**2)
    problem = gmv.Problem(well, 0, sigma=sigma, box=(-1, 1))
    limit = gmv.simulate_limit(problem, time, observe={"fourth": gmv.entrywise(4)}, rng=0)
    variance = sigma**2 / (4 * stiffness) * -math.expm1(-4 * stiffness * time)
    assert abs(limit.variance.item() ** 0.5 - variance**0.5) < limit.attrs["tolerance"]
    for name, exact in ("objective", stiffness * variance), ("fourth", 3 * variance**2):
        error = limit[f"{name}_error"].item()
        assert abs(limit[name].item() - exact) < 4 * error
        assert error < limit.attrs["tolerance"]


def test_a_density_is_held_to_the_tolerance():
    problem = gmv.Problem(0 * gmv.edge(), 0.5, sigma=0.05, box=(0, 1))
    limit = gmv.simulate_limit(problem, 1, density=16, tolerance=3e-4, rng=0)
    exact = np.diff(stats.norm.cdf(np.linspace(0, 1, 17), 0.5, 0.05))
    error = np.sqrt(((limit.density.values.ravel() / 16 - exact) ** 2).mean())
    assert error < min(3e-4, 3 * limit.attrs["estimated_error"])
    plain = gmv.simulate_limit(problem, 1, tolerance=3e-4, rng=0)
    assert limit.attrs["particles"] > plain.attrs["particles"]


def test_local_times_are_held_to_the_tolerance():
    """Γ has long forgotten how it left the wall, and the local time has not."""
    problem = gmv.Problem(4 * (gmv.entrywise(2) - 0.2 * gmv.edge()), 0, sigma=0.4, box=(0, 1))
    limit = gmv.simulate_limit(problem, 1.5, rng=0)
    exact = gmv.solve_fokker_planck(problem, 1.5, tolerance=1e-5)
    error = abs(limit.local_time_lo - exact.local_time_lo).item()
    assert error < min(1e-3, 3 * limit.attrs["estimated_error"])


def test_a_rare_value_of_the_start_is_drawn():
    problem = gmv.Problem(0 * gmv.edge(), gmv.Bernoulli(1e-4), sigma=0, box=(0, 1))
    limit = gmv.simulate_limit(problem, 1, rng=0)
    assert limit.variance.item() ** 0.5 == pytest.approx(0.01, abs=1e-3)


def test_a_wall_rule_of_low_order_knows_its_error():
    problem = gmv.Problem(0 * gmv.edge(), 0, sigma=0.1, box=(0, 1))
    limit = gmv.simulate_limit(problem, 1, scheme="projection", tolerance=4e-3, rng=0)
    error = abs(limit.gamma.item() - 0.1 * math.sqrt(2 / math.pi))
    assert error / 1.5 < limit.attrs["step_error"] < 1.5 * error < 1.5 * 4e-3


def test_an_observed_value_that_is_not_a_number_is_refused():
    problem = gmv.Problem(-gmv.edge(), 0.2, sigma=0.1, box=(0, 1))
    with pytest.raises(ValueError, match=r"root = .* is not finite at t = 1"):
        gmv.simulate_limit(problem, 1, observe={"root": (0.7 - gmv.edge()) ** 0.5}, rng=0)


@pytest.mark.parametrize("seed", [1, 2])
def test_the_push_of_a_wall_on_the_side_of_a_well(seed):
    """At rest the wall's push is the mean of the drift, under a law that is known."""
    sigma, x = 0.007, np.linspace(0, 0.02, 200_001)
    law = np.exp(-2 * (0.05 * x + 4.5 * x**2) / sigma**2)
    push = np.trapezoid((0.05 + 9 * x) * law) / np.trapezoid(law)
    problem = gmv.Problem(0.05 * gmv.edge() + 4.5 * gmv.entrywise(2), 0, sigma=sigma, box=(0, 1))
    limit = gmv.simulate_limit(problem, 40, rng=seed)
    error = abs((limit.local_time_lo - limit.gamma).item() / (40 * push) - 1)
    assert error < min(3 * limit.estimated_error, 2e-3)


def test_a_local_time_in_a_thin_curved_layer_is_not_taken_to_be_of_second_order():
    """Halving the steps divides this bias by only 2.2 to 2.6. At rest dL/dt = σ²·p(wall)/2."""
    sigma, x = 0.066, np.linspace(0.01, 0.1, 10**5)
    problem = gmv.Problem(4.93 * gmv.edge() + gmv.entropy(), 0.012, sigma=sigma, box=(0.01, 0.99))
    potential = 4.93 * x + x * np.log(x) + (1 - x) * np.log1p(-x)
    rate = sigma**2 / 2 / np.trapezoid(np.exp(-2 * (potential - potential[0]) / sigma**2), x)
    limit = gmv.simulate_limit(problem, 40, tolerance=2e-3, rng=0)
    assert abs(limit.local_time_lo.item() / (40 * rate) - 1) < 2 * limit.attrs["estimated_error"]
