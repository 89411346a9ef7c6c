import numpy as np
import pytest
from scipy.integrate import quad
from scipy.optimize import fsolve
from scipy.special import gammainc
from stress.solver.model import Blocks, Case, Energy, Noise
from stress.solver.solve import solve

import graphon_mv as gmv
from graphon_mv.errors import AccuracyWarning, UnstableStateError

from reference import KNOWN, turan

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
    assert gamma == pytest.approx(KNOWN["turan_two_blocks_at_rest"][:2], abs=1e-6)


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
    with pytest.raises(UnstableStateError, match="unstable"):
        gmv.stationary(tipping(0))


@pytest.mark.parametrize("sigma", [0, lambda t, gamma: 0.3])
def test_sigma_must_be_a_positive_number(sigma):
    with pytest.raises(ValueError, match=r"stationary needs.*sigma"):
        gmv.stationary(turan(0.5, sigma))


@pytest.mark.parametrize("corner", [0, 0.37, 0.5])
@pytest.mark.parametrize("sigma", [0.4, 0.01])
def test_a_kink(corner, sigma):
    """The density is exponential on either side of it."""
    objective = gmv.entrywise(lambda x: (x - corner).abs()) - 0.5 * gmv.edge()
    rest = gmv.stationary(gmv.Problem(objective, 0.9, sigma=sigma, box=(0, 1)))
    scales = sigma**2 / 2 / np.array([1.5, 0.5])
    lengths = np.array([corner, 1 - corner]) / scales
    masses, distances = scales * gammainc(1, lengths), scales**2 * gammainc(2, lengths)
    assert rest.gamma.item() == pytest.approx(
        corner + np.diff(distances)[0] / masses.sum(), abs=1e-9
    )


def test_a_stiff_penalty():
    problem = gmv.Problem(1e6 * (gmv.edge() - 0.3) ** 2, 0.4, sigma=0.25, box=(0, 1))
    theta = fsolve(lambda theta: 1 / theta - 1 / np.expm1(theta) - 0.3, 2)[0]
    assert gmv.stationary(problem).gamma.item() == pytest.approx(0.3 + theta / 64e6, abs=1e-10)


def test_a_tiny_block_and_a_label_of_no_width_get_their_own_state():
    """Each joins the second part, and so has its values."""
    within, across = two_block_state(0.2)
    values = [[0.1, 0.9, 0.7], [0.9, 0.1, 0.3], [0.7, 0.3, 0.5]]
    rest = gmv.stationary(turan(gmv.block_model(values, [1, 1, 1e-12]), 0.2))
    assert rest.gamma[2].values == pytest.approx([across, within, within], abs=1e-8)

    def start(x, y):
        return 0.5 - 0.4 * np.cos(np.pi * x) * np.cos(np.pi * y)

    rest = gmv.stationary(turan(start, 0.2), resolution=4, labels=[0.1, 0.7])
    assert rest.gamma_at.values.ravel() == pytest.approx([within, across, across, within], abs=1e-8)


def near_a_border(sigma):
    """Without noise the block across goes to 1 from above ½, and else to 0."""
    start = gmv.StepGraphon([[1, 0.4999], [0.4999, 0]], [0.3, 0.7])
    return gmv.Problem(1.6 * gmv.edge() - 2 * gmv.star(2), start, sigma=sigma, box=(0, 1))


def test_a_little_noise_decides_near_the_border_of_two_basins():
    problem = near_a_border(0.03)
    assert gmv.gradient_flow(problem, 20).gamma[0, 0, 1] == 0
    start = Blocks(problem.initial.graphon.values.tolist(), (0.3, 0.7))
    (late,) = solve(Case(Energy(edge=1.6, star=-2), start, Noise((0.03,)), (30,)), goal=1e-5)
    assert late.values["gamma"][0, 1] > 0.99
    rest = gmv.stationary(problem).gamma.values[np.triu_indices(2)]
    assert rest == pytest.approx(late.values["gamma"][0], abs=1e-5)


def test_noise_too_small_to_follow_leaves_a_doubt_that_is_reported():
    with pytest.warns(AccuracyWarning, match="border of two basins"):
        assert gmv.stationary(near_a_border(0.006)).estimated_error > 0.5
