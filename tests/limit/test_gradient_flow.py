import numpy as np
import pytest
from scipy.integrate import solve_ivp

import graphon_mv as gmv
from graphon_mv.limit.gradient_flow import solve_once
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request

from reference import turan, worst_rms


def rising(start, box=(0, 1)):
    return gmv.Problem(-gmv.edge(), start, sigma=0, box=box)


def test_the_local_time_is_the_push_of_the_wall():
    result = gmv.gradient_flow(rising(0, (-1, 1)), [0.5, 3, 1e9]).squeeze()
    assert result.gamma.values == pytest.approx([0.5, 1, 1])
    assert result.local_time_hi.values == pytest.approx([0, 2, 1e9 - 1])
    assert not result.local_time_lo.any()


def test_half_of_a_bernoulli_start_rests_on_the_wall():
    times = np.array([0, 0.3, 1])
    result = gmv.gradient_flow(rising(gmv.Bernoulli(0.5)), times).squeeze()
    assert result.gamma.values == pytest.approx(0.5 + times / 2, abs=1e-12)
    assert result.variance.values == pytest.approx((1 - times) ** 2 / 4, abs=1e-12)


def test_a_uniform_start_piles_up_on_the_wall():
    times = np.array([0.3, 0.7])
    result = gmv.gradient_flow(rising(gmv.Quantile(lambda u, x, y: u)), times, resolution=1)
    assert result.gamma.values.ravel() == pytest.approx(1 - (1 - times) ** 2 / 2, abs=1e-6)


def test_entrywise_terms_move_each_atom():
    problem = gmv.Problem(gmv.entrywise(lambda x: x**4), gmv.Bernoulli(0.3), sigma=1, box=(0, 1))
    assert gmv.gradient_flow(problem, 1).gamma.item() == pytest.approx(0.3 / 3, abs=1e-6)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-6])
def test_cells_that_reach_and_leave_walls(tolerance):
    labels = (np.arange(6) + 0.5) / 6
    start, times = np.exp(-12 * (labels[:, None] ** 2 + labels**2)), [0.5, 2, 6]
    start[0, 0] = 1

    def field(t, flat):
        gamma = flat.reshape(6, 6).clip(0, 1)
        drift = 1 - 3 * gamma @ gamma / 6
        held = ((gamma == 0) & (drift < 0)) | ((gamma == 1) & (drift > 0))
        return np.where(held, 0, drift).ravel()

    exact = solve_ivp(field, (0, 6), start.ravel(), t_eval=times, rtol=1e-11, atol=1e-11).y
    result = gmv.gradient_flow(turan(start), times, tolerance=tolerance)
    assert worst_rms(result.gamma - exact.T.reshape(3, 6, 6)) <= result.estimated_error <= tolerance
    assert ((result.local_time_hi[-1] > 0) & (result.gamma[-1] < 1)).any()
    assert (result.objective.diff("time") < 0).all()


def test_going_on_from_a_result():
    start = gmv.Bernoulli(gmv.ripple)
    first = gmv.gradient_flow(turan(start), 1, resolution=4)
    unbroken = gmv.gradient_flow(turan(start), 2, resolution=4)
    assert worst_rms(gmv.gradient_flow(turan(first), 1).gamma.values - unbroken.gamma.values) < 1e-6


def test_gamma_tends_to_the_flow_as_the_noise_fades():
    start, times = [[0.1, 0.9], [0.9, 0.1]], [0.2, 0.6]
    flow = gmv.gradient_flow(turan(start), times).gamma
    gaps = [
        worst_rms(gmv.solve_fokker_planck(turan(start, sigma), times, tolerance=1e-4).gamma - flow)
        for sigma in (0.2, 0.1, 0.05)
    ]
    assert gaps[0] > 0.03
    assert gaps[0] > 2 * gaps[1] > 4 * gaps[2] > 0


def test_a_singular_drift_says_when():
    problem = gmv.Problem(gmv.edge() ** 0.5, 0.5, sigma=0, box=(-1, 1))
    with pytest.raises(ValueError, match=r"NaN or infinite by t = 0\.4714"):  # √2/3
        gmv.gradient_flow(problem, 3)


def test_in_place_of_a_noisy_solver_it_shows_how_sigma_depends_on_the_cells():
    # With no drift X spreads by 0.1·∬Γ, and midpoints miss that integral by 1/(12·32²).
    def sigma(t, gamma):
        return 0.1 * gamma.mean() * (t > 1)

    problem = gmv.Problem(None, lambda x, y: (x * x + y * y) / 2, sigma=sigma, box=(-1, 2))
    request = Request(np.array([2.0]), 1e-3)
    variance = solve_once(MeanField(problem, problem.cells(32)), request).fields["variance"]
    np.testing.assert_allclose(variance**0.5, 0.1 * (1 / 3 - 1 / (12 * 32**2)), rtol=1e-9)
