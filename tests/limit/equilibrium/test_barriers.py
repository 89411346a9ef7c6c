import numpy as np
import pytest
from scipy.integrate import quad
from stress.solver.model import Blocks, Case, Energy, Noise
from stress.solver.solve import FixedVolumes, solve

import graphon_mv as gmv
from graphon_mv.errors import AccuracyWarning


def double_well(x):
    return 10 * (x - 0.2) ** 2 * (x - 0.8) ** 2


def tilted(start, sigma):
    objective = gmv.entrywise(double_well) + 0.02 * gmv.edge()
    return gmv.Problem(objective, start, sigma=sigma, box=(0, 1))


def escape_time(sigma):
    """Kramers's: 1/rate = (∫ dx/(D·p) over the barrier) times the masses of the two wells."""

    def integral(sign, a, b):
        return quad(lambda x: np.exp(sign * 2 * (double_well(x) + 0.02 * x) / sigma**2), a, b)[0]

    left, right = integral(-1, 0, 0.5), integral(-1, 0.5, 1)
    return integral(1, 0.2, 0.8) * left * right / (left + right) * 2 / sigma**2


@pytest.mark.parametrize(("sigma", "stays"), [(0.05, 0.796), (0.1, 0.793)])
def test_a_state_beyond_a_barrier_says_so(sigma, stays):
    with pytest.warns(AccuracyWarning, match=r"beyond a barrier.*stays near 0\.79"):
        rest = gmv.stationary(tilted(0.8, sigma))
    assert rest.gamma.item() < 0.3
    assert rest.gamma_metastable.item() == pytest.approx(stays, abs=2e-3)
    assert rest.relaxation_time.item() == pytest.approx(escape_time(sigma), rel=0.03)


def test_a_start_near_the_top_leaves_mass_in_the_shallow_well():
    """Without noise it would all fall into the deep one."""
    energy = Energy(edge=0.02, double_well=(10, 0.2, 0.8))
    case = Case(energy, Blocks([[0.49]]), Noise((0.05,)), (10,))
    (late,) = solve(case, goal=1e-4, method=FixedVolumes)
    with pytest.warns(AccuracyWarning, match="beyond a barrier"):
        rest = gmv.stationary(tilted(0.49, 0.05))
    assert rest.gamma.item() < 0.2 < 0.3 < late.values["gamma"].item()
    assert rest.gamma_metastable.item() == pytest.approx(late.values["gamma"].item(), abs=5e-3)


def test_a_time_beyond_float64():
    with pytest.warns(AccuracyWarning, match=r"time of about 1e26\d\d\."):
        rest = gmv.stationary(tilted(0.8, 0.005))
    assert rest.relaxation_time == np.inf
    assert rest.gamma.item() == pytest.approx(0.197, abs=1e-3)


@pytest.mark.parametrize(("start", "sigma"), [(0.3, 0.05), (0.8, 0.2)])
def test_no_warning_from_the_deep_well_or_for_a_low_barrier(start, sigma):
    rest = gmv.stationary(tilted(start, sigma))
    assert rest.gamma_metastable.item() == rest.gamma.item()


@pytest.mark.parametrize(("drift", "sigma", "time"), [(0, 0.5, 1 / (3 * 0.25)), (2, 0.01, 1 / 2)])
def test_the_time_without_a_barrier_is_that_to_diffuse_or_drift_across(drift, sigma, time):
    problem = gmv.Problem(-drift * gmv.edge(), 0.3, sigma=sigma, box=(0, 1))
    assert gmv.stationary(problem).relaxation_time.item() == pytest.approx(time, rel=0.01)
