import numpy as np
import pytest

import graphon_mv as gmv

from reference import turan

E, STAR = gmv.edge(), gmv.star(2)


@pytest.mark.parametrize(("sigma", "stable"), [(0.25, False), (0.4075, False), (0.409, True)])
@pytest.mark.parametrize("start", [0.4, gmv.StepGraphon(np.full((2, 2), 0.4), [1e-12, 1 - 1e-12])])
def test_a_constant_state_is_unstable_to_splitting_below_a_threshold(start, sigma, stable):
    """The law at rest is uniform, and the degrees' mode has 1 - 2·(1/12)/σ²: σ = 1/√6 = 0.40825."""
    problem = gmv.Problem(E**2 - STAR + (E - 0.5) ** 2, start, sigma=sigma, box=(0, 1))
    rest = gmv.stationary(problem)
    assert rest.gamma.values == pytest.approx(0.5, abs=1e-8)
    assert rest.stable.item() is stable


@pytest.mark.parametrize(("beta", "stable"), [(1.49, True), (1.51, False)])
def test_the_threshold_on_another_box(beta, stable):
    """It is β = 3σ²/2."""
    problem = gmv.Problem(-beta * (STAR - E**2), 0.3, sigma=1, box=(-1, 1))
    assert gmv.stationary(problem, resolution=3).stable.item() is stable


@pytest.mark.parametrize(("beta", "stable"), [(0.1, True), (3, False)])
def test_a_mode_with_mean_zero_in_both_labels(beta, stable):
    """Among simple motifs no term has such a mode, but one taken at Γ does."""
    objective = 2 * beta * STAR - beta * gmv.entrywise(2).at_mean()
    problem = gmv.Problem(objective, 0, sigma=1, box=(-1, 1))
    assert gmv.stationary(problem).stable.item() is stable


@pytest.mark.parametrize("sigma", [0.01, 0.25])
def test_the_two_block_state_is_stable(sigma):
    assert gmv.stationary(turan([[0.1, 0.9], [0.9, 0.1]], sigma)).stable
