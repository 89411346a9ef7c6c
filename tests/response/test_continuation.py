import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import graphon_mv as gmv

from reference import turan, wright_fisher

E, T, STAR = gmv.edge(), gmv.triangle(), gmv.star(2)
TWO = [[0.1, 0.9], [0.9, 0.1]]


def gibbs_mean(force, sigma):
    """E X on (0, 1) for p ∝ exp(-2·force·x/σ²)."""
    theta = 2 * force / sigma**2
    return 1 / theta - 1 / np.expm1(theta)


def events(branch):
    names = "fold", "branch_point", "hopf"
    return {name: branch.parameter.values[branch[name]] for name in names if branch[name].any()}


@pytest.fixture(scope="module")
def blocks():
    return gmv.continuation(lambda s: turan(TWO, s), (0.28, 0.4), observe={"triangles": T})


def test_the_two_block_state_folds(blocks):
    fold = blocks.isel(point=blocks.fold.values).squeeze("point")
    assert list(events(blocks)) == ["fold"]
    assert fold.parameter == pytest.approx(0.32466727, abs=1e-8)
    assert fold.gamma.values[0] == pytest.approx([0.239609, 0.862139], abs=1e-6)
    assert abs(fold.growth_rate) < 1e-6
    assert list(blocks.stable) == list(blocks.point < blocks.fold.values.argmax())
    assert blocks.parameter.values[[0, -1]].tolist() == [0.28, 0.28]


def test_every_point_is_at_rest(blocks):
    gamma, sigma = blocks.gamma.values, blocks.parameter.values[:, None, None]
    np.testing.assert_allclose(gibbs_mean(1.5 * gamma @ gamma - 1, sigma), gamma, atol=1e-8)
    np.testing.assert_allclose(blocks.triangles, T(gamma), atol=1e-12)


def test_points_agree_with_stationary_and_stability(blocks):
    point = blocks.isel(point=5)
    problem = turan(TWO, point.parameter.item())
    energy = gmv.free_energy(problem, gmv.stationary(problem))
    assert point.free_energy == pytest.approx(energy.item(), abs=1e-8)
    for k in -5, blocks.fold.values.argmax():
        point = blocks.isel(point=k)
        found = gmv.stability(turan(TWO, point.parameter.item()), point)
        assert found.growth_rate[0] == pytest.approx(point.growth_rate.item(), abs=1e-5)


def test_a_branch_can_be_saved(blocks, tmp_path):
    gmv.save(blocks, tmp_path / "branch.nc")
    assert gmv.load(tmp_path / "branch.nc").identical(blocks)


def test_the_same_drift_as_a_function_folds_there_too():
    def at(sigma):
        def drift(t, x, gamma):
            return 1 - 3 * gamma @ gamma / len(gamma)

        return gmv.Problem(None, TWO, drift=drift, sigma=sigma, box=(0, 1))

    branch = gmv.continuation(at, (0.3246, 0.33))
    assert branch.gamma[branch.fold.values, 0, 0] == pytest.approx(0.23960887, abs=2e-7)
    assert events(branch) == {"fold": pytest.approx([0.32466727], abs=1e-8)}
    assert "free_energy" not in branch


def test_a_constant_state_loses_stability_to_splitting():
    branch = gmv.continuation(
        lambda beta: gmv.Problem(-beta * (STAR - E**2), 0, sigma=1, box=(-1, 1)), (0, 3)
    )
    assert events(branch) == {"branch_point": pytest.approx([1.5], abs=1e-7)}
    assert list(branch.stable) == list((branch.parameter < 1.5) & ~branch.branch_point)


def test_the_turn_at_a_pitchfork_is_no_fold():
    """Curie and Weiss's threshold: 2·(1/3)·2/σ² = 1."""
    branch = gmv.continuation(lambda s: gmv.Problem(-(E**2), 0.5, sigma=s, box=(-1, 1)), (0.9, 2))
    assert events(branch) == {"branch_point": pytest.approx([np.sqrt(4 / 3)], abs=1e-7)}
    assert branch.gamma[-1] == pytest.approx(-branch.gamma[0].item())
    assert abs(branch.gamma[branch.branch_point.values]) < 1e-6


@pytest.mark.parametrize("beta", [1, 0.7502])
def test_both_folds_of_a_hysteresis_however_narrow(beta):
    """Γ = L(θ) for Langevin's function, with θ = 2(2βΓ + h), which folds where 4β·L′ = 1."""
    theta = brentq(lambda u: 4 * beta * (u**-2 - np.sinh(u) ** -2) - 1, 1e-2, 5)
    field = 2 * beta * (1 / np.tanh(theta) - 1 / theta) - theta / 2
    branch = gmv.continuation(
        lambda h: gmv.Problem(-beta * E**2 - h * E, -0.5, sigma=1, box=(-1, 1)), (-0.3, 0.4)
    )
    assert events(branch) == {"fold": pytest.approx([field, -field], abs=1e-8)}


def test_an_entrywise_term_that_sets_in_from_zero():
    def at(weight):
        return gmv.Problem(T - E + weight * gmv.entrywise(2), 0.5, sigma=0.3, box=(0, 1))

    branch = gmv.continuation(at, (0, 1))
    for k in 0, 7, -1:
        rest = gmv.stationary(at(branch.parameter[k].item()))
        assert branch.gamma[k].item() == pytest.approx(rest.gamma.item(), abs=1e-8)


def test_the_parameter_may_be_the_width_of_a_block():
    branch = gmv.continuation(lambda w: turan(gmv.StepGraphon(TWO, [w, 1 - w])), (0.4, 0.2))
    gamma, widths = branch.gamma.values, branch.width.values
    np.testing.assert_allclose(widths[:, 0], branch.parameter)
    forces = 3 * gamma * widths[:, None] @ gamma - 1
    np.testing.assert_allclose(gibbs_mean(forces, 0.25), gamma, atol=1e-7)
    assert branch.fold.sum() == 1


def test_a_kink_in_the_parameter_is_passed():
    branch = gmv.continuation(
        lambda h: gmv.Problem((0.1 + abs(h)) * E, 0.5, sigma=0.5, box=(0, 1)), (-0.1, 0.2)
    )
    exact = gibbs_mean(0.1 + abs(branch.parameter), 0.5)
    np.testing.assert_allclose(branch.gamma.squeeze(), exact, atol=1e-9)
    assert branch.parameter[-1] == 0.2


def test_an_epidemic_ends_where_it_meets_extinction():
    def at(infection):
        def drift(t, x, gamma):
            return infection * (1 - x) * gamma.mean() - 0.6 * x

        return gmv.Problem(None, 0.5, drift=drift, sigma=wright_fisher, box=(0, 1))

    branch = gmv.continuation(at, (1, 0))
    assert events(branch) == {"branch_point": pytest.approx([0.6], abs=1e-6)}
    assert branch.branch_point[-1]
    np.testing.assert_allclose(branch.gamma.squeeze(), 1 - 0.6 / branch.parameter, atol=1e-6)


def test_a_hopf_point():
    """The degrees' first harmonic has the rates gain·(3 ± 4i)/2 - 1."""

    def at(gain):
        def drift(t, x, gamma):
            angles = 2 * torch.pi * torch.arange(len(gamma), dtype=gamma.dtype) / len(gamma)
            lags = angles[:, None] - angles
            push = gain * (3 * lags.cos() + 4 * lags.sin()) @ gamma.mean(1) / len(gamma)
            return push[:, None] + push - x

        return gmv.Problem(None, 0, drift=drift, sigma=0.2, box=(-1, 1))

    branch = gmv.continuation(at, (0.3, 1), resolution=3, tolerance=1e-4)
    assert events(branch) == {"hopf": pytest.approx([2 / 3], abs=1e-6)}
    assert branch.frequency.values[branch.hopf] == pytest.approx(4 / 3, abs=1e-5)


@pytest.mark.parametrize(
    ("make_problem", "interval", "options", "message"),
    [
        (turan(0.5), (0.1, 0.4), {}, "make_problem must be a function"),
        (lambda s: s, (0.1, 0.4), {}, "must return a Problem"),
        (lambda s: turan(0.5, s), (0.1, 0.1), {}, "two different numbers"),
        (lambda s: turan(0.5, s), [0.1, 0.2, 0.3], {}, "two different numbers"),
        (lambda s: turan(0.5, s), (0.4, 0), {}, "sigma > 0"),
        (lambda s: turan(0.5, lambda t, gamma: s + t), (0.1, 0.4), {}, "reads t"),
        (lambda s: turan(0.5, s), (0.1, 0.4), {"observe": {"fold": T}}, "cannot use the name"),
        (lambda s: turan(0.5, 0.2 + (s > 0.2)), (0.1, 0.4), {}, r"parameter 0\.(2|199).*breaks"),
    ],
)
def test_refusals(make_problem, interval, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gmv.continuation(make_problem, interval, **options)
