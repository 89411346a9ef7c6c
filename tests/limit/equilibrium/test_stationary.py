import numpy as np
import pytest
from scipy.integrate import quad
from scipy.optimize import fsolve

import graphon_mv as gmv

from reference import turan

TWO_BLOCKS = [[0.1, 0.9], [0.9, 0.1]]


def two_block_state(sigma):
    """Γ within and across, from the mean of the law exp(θz) on [0, 1]."""

    def residual(state):
        within, across = state
        theta = 2 * (1 - 3 * np.array([(within**2 + across**2) / 2, within * across])) / sigma**2
        return (1 + 1 / np.tanh(theta / 2)) / 2 - 1 / theta - state

    return fsolve(residual, [0.05, 0.97], xtol=1e-12)


def test_reference_values():
    rest = gmv.stationary(gmv.Problem(-gmv.edge(), 0, sigma=1, box=(-1, 1)))
    assert rest.gamma.item() == pytest.approx(1 / np.tanh(2) - 0.5, abs=1e-6)
    assert "time" not in rest.coords
    assert rest.gamma.dims == ("x", "y")
    gamma = gmv.stationary(turan(TWO_BLOCKS)).gamma[0].values
    assert gamma == pytest.approx([0.08007001, 0.95939156], abs=1e-6)


@pytest.mark.parametrize("sigma", [0.001, 0.01, 0.1, 0.324])
def test_the_two_block_state(sigma):
    gamma = gmv.stationary(turan(TWO_BLOCKS, sigma)).gamma[0].values
    assert gamma == pytest.approx(two_block_state(sigma), abs=1e-8)


def test_the_two_block_state_is_gone_past_its_threshold():
    assert np.ptp(gmv.stationary(turan(TWO_BLOCKS, 0.326)).gamma.values) < 1e-6


@pytest.mark.parametrize(("sigma", "lower"), [(0.302, True), (0.303, False)])
def test_the_threshold_in_free_energy(sigma, lower):
    two, one = (turan(start, sigma) for start in (TWO_BLOCKS, 0.5))
    energies = [gmv.free_energy(problem, gmv.stationary(problem)).item() for problem in (two, one)]
    assert (energies[0] < energies[1]) == lower


@pytest.mark.parametrize(("sigma", "bipartite"), [(0.23, True), (0.235, False)])
def test_the_state_is_the_one_that_the_start_leads_to(sigma, bipartite):
    rest = gmv.stationary(turan(sigma=sigma), resolution=32).gamma.values
    assert (np.ptp(rest) > 0.8) == bipartite
    late = gmv.solve_fokker_planck(turan(sigma=sigma), 70, resolution=32, tolerance=1e-3)
    assert rest == pytest.approx(late.gamma.values[0], abs=1e-3)


def test_a_constant_start_stays_constant():
    gamma = gmv.stationary(turan(0.5, 0.01), resolution=16).gamma.values
    assert np.ptp(gamma) == 0
    assert gamma[0, 0] == pytest.approx(3**-0.5, abs=1e-4)


@pytest.mark.parametrize("sigma", [0.5, 0.01])
def test_the_entropy(sigma):
    def energy(x):
        return x * np.log(x) + (1 - x) * np.log(1 - x) - x

    peak = np.e / (1 + np.e)

    def moment(k):
        def integrand(x):
            return x**k * np.exp(2 * (energy(peak) - energy(x)) / sigma**2)

        return quad(integrand, 0.01, 0.99, points=[peak - 0.02, peak, peak + 0.02], epsabs=1e-13)[0]

    problem = gmv.Problem(gmv.entropy() - gmv.edge(), 0.2, sigma=sigma, box=(0.01, 0.99))
    rest = gmv.stationary(problem)
    assert rest.gamma.item() == pytest.approx(moment(1) / moment(0), abs=1e-8)
    exact = energy(peak) - sigma**2 / 2 * np.log(moment(0))
    assert gmv.free_energy(problem, rest).item() == pytest.approx(exact, abs=1e-8)


def test_a_state_at_rest_as_a_start_stays_there(tmp_path):
    gmv.save(gmv.stationary(turan(gmv.StepGraphon(TWO_BLOCKS, [0.4, 0.6]))), tmp_path / "rest.nc")
    rest = gmv.load(tmp_path / "rest.nc")
    later = gmv.solve_fokker_planck(turan(rest), [0, 0.1, 2])
    assert abs(later.gamma - rest.gamma).max() < 1e-6
    assert abs(gmv.stationary(turan(rest)).gamma - rest.gamma).max() < 1e-6


def test_an_unstable_start():
    def tipping(start):
        return gmv.Problem(-2 * gmv.edge() ** 2, start, sigma=1, box=(-1, 1))

    assert gmv.stationary(tipping(-1e-6)).gamma.item() < -0.8
    with pytest.raises(ValueError, match="unstable"):
        gmv.stationary(tipping(0))


@pytest.mark.parametrize("sigma", [0, lambda t, gamma: 0.3])
def test_sigma_must_be_a_positive_number(sigma):
    with pytest.raises(ValueError, match=r"stationary needs.*sigma"):
        gmv.stationary(turan(0.5, sigma))
