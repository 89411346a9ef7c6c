"""Entrywise terms that are not smooth, in both engines."""

import numpy as np
import pytest
import torch
from scipy.integrate import quad

import graphon_mv as gmv

EDGE = gmv.edge()


def corner(at):
    return gmv.entrywise(lambda x: (x - at).abs())


def narrow_well(x):
    return -0.01 * torch.exp(-(((x - 0.537) / 0.002) ** 2))


def flow(objective, start, times, box=(0, 1), **options):
    return gmv.gradient_flow(gmv.Problem(objective, start, sigma=0, box=box), times, **options)


def test_a_kink_on_a_wall():
    result = flow(gmv.entrywise(torch.abs) - 0.5 * EDGE, [[0, 1], [1, 0]], 1)
    assert result.gamma.values[0] == pytest.approx(np.array([[0, 0.5], [0.5, 0]]), abs=1e-9)


@pytest.mark.parametrize("start", [0.0, 0.3, 1.0])
def test_the_flow_sticks_to_a_kink(start):
    result = flow(corner(0.3) - 0.5 * EDGE, start, [0.1, 2, 1e6]).squeeze()
    early = start + 0.1 * {0: 1.5, 0.3: 0, 1: -0.5}[start]
    assert result.gamma.values == pytest.approx([early, 0.3, 0.3], abs=1e-9)
    for name in "drift", "local_time_lo", "local_time_hi", "wall_lo", "wall_hi":
        assert not result[name][1:].any()
    assert result.attrs["steps"] < 100


def test_the_flow_passes_kinks_that_cannot_hold_it():
    result = flow(corner(0.3) + 0.5 * corner(0.5) - 2 * EDGE, 0, [0.5, 2]).squeeze()
    passed = 0.3 / 3.5 + 0.2 / 1.5
    assert result.gamma.values == pytest.approx([0.5 + 0.5 * (0.5 - passed), 1], abs=1e-6)
    assert result.local_time_hi[1].item() == pytest.approx(0.5 * (1 - passed), abs=1e-6)


def test_the_mean_field_pulls_an_atom_off_a_kink():
    # Below 0 the drift is 1 - 8e, and above it -1 - 8e. So the cell at 0 waits while |e| < 1/8.
    # The others are pushed up by a further 4 beyond 0.05, which takes e towards 3/8.
    lift = gmv.entrywise(lambda x: x.abs() - 4 * torch.relu(x - 0.05))
    result = flow(lift + 4 * EDGE**2, [[0, 0.1], [0.1, 0.1]], [0.02, 0.5], box=(-1, 1))
    freed = np.log(0.3 / 0.25) / 6  # e′ = 3(3 - 8e)/4 until then, and 10/4 - 8e afterwards.
    rest = 0.5 - freed
    fallen = -1.5 * rest + 1.5 * (1 - np.exp(-8 * rest)) / 8
    assert result.gamma.values[:, 0, 0] == pytest.approx([0, fallen], abs=2e-6)


def test_a_uniform_law_gathers_on_a_kink():
    result = flow(corner(0.3), gmv.Quantile(lambda u, x, y: u), 0.2, resolution=1)
    assert result.gamma.item() == pytest.approx(0.3 + (0.5**2 - 0.1**2) / 2, abs=1e-6)


def test_an_atom_on_a_ridge_stays_as_gradient_descent_does():
    result = flow(-corner(0.5), [[0.5, 0.51], [0.51, 0.49]], 0.1)
    assert result.gamma.values.ravel() == pytest.approx([0.5, 0.61, 0.61, 0.39], abs=1e-9)


def test_the_flow_cannot_leap_over_a_narrow_well():
    result = flow(gmv.entrywise(narrow_well) - EDGE, 0.013, 3)
    assert result.gamma.item() == pytest.approx(0.537, abs=1e-3)


@pytest.mark.parametrize(
    "potential",
    [
        lambda x: (x - 0.3).abs() - 0.5 * x,
        lambda x: 2 * torch.relu(x - 0.7) + torch.relu(0.2 - x) - 0.2 * x,
        lambda x: 5 * torch.relu(x - 0.3) ** 2,
        lambda x: ((x - 0.3) ** 2 + 1e-7).sqrt(),
        lambda x: 10 * narrow_well(x),
    ],
    ids=["abs", "two hinges", "squared hinge", "rounded abs", "narrow well"],
)
def test_the_density_ends_in_its_gibbs_law(potential):
    problem = gmv.Problem(gmv.entrywise(potential), 0.9, sigma=0.4, box=(0, 1))
    result = gmv.solve_fokker_planck(problem, 60, density=4).squeeze()

    def integral(power, lo=0, hi=1):
        def weighted(x):
            return x**power * np.exp(-12.5 * potential(torch.tensor(x, dtype=torch.float64)).item())

        points = [x for x in (0.2, 0.3, 0.53, 0.537, 0.545, 0.7) if lo < x < hi]
        return quad(weighted, lo, hi, points=points, limit=200)[0]

    total = integral(0)
    assert result.gamma.item() == pytest.approx(integral(1) / total, abs=1e-6)
    assert result.density[1].item() / 4 == pytest.approx(integral(0, 0.25, 0.5) / total, abs=1e-6)
