"""With its kink on a wall, |x - wall| is linear on the box, so every engine must treat it so."""

import pickle

import numpy as np
import pytest
import torch

import graphon_mv as gmv

KINKED = {
    "abs": ((0, 1), gmv.entrywise(torch.abs), 1),
    "relu": ((0, 1), gmv.entrywise(torch.relu), 1),
    "upper wall": ((0, 1), gmv.entrywise(lambda x: (1 - x).relu()), -1),
    "inexact wall": ((0.3, 1.3), gmv.entrywise(lambda x: (10 * x - 3).abs() / 10), 1),
    "at the mean": ((0, 1), gmv.entrywise(torch.abs).at_mean(), 1),
    "a feature": ((0, 1), gmv.functional(lambda w: w.mean(), features=[torch.abs]), 1),
}
HIDDEN = {"functional": ((0, 1), gmv.functional(lambda w: w.abs().mean()), 1)}


def twins(case, sigma):
    box, term, slope = (KINKED | HIDDEN)[case]
    start = [[box[0], box[1]], [box[1], box[0]]]
    return [
        gmv.Problem(linear - 0.5 * slope * gmv.edge(), start, sigma=sigma, box=box)
        for linear in (term, slope * gmv.edge())
    ]


@pytest.mark.parametrize("case", KINKED | HIDDEN)
def test_the_flow(case):
    kinked, linear = (gmv.gradient_flow(problem, 1) for problem in twins(case, 0))
    np.testing.assert_allclose(kinked.gamma, linear.gamma, atol=1e-6)
    if case == "abs":
        np.testing.assert_allclose(kinked.gamma[-1], [[0, 0.5], [0.5, 0]], atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("case", KINKED)
def test_pnsgd(case, dtype):
    kinked, linear = (
        gmv.pnsgd(problem, 0.5, n=8, step=0.05, dtype=dtype, rng=0) for problem in twins(case, 0.1)
    )
    np.testing.assert_allclose(kinked.weights, linear.weights, atol=1e-6)


def test_the_coupling():
    kinked, linear = (gmv.coupled_paths(p, 0.25, n=4, step=1 / 8, rng=0) for p in twins("abs", 0.3))
    for name in "weights", "reflected", "particles":
        np.testing.assert_allclose(kinked[name], linear[name], atol=1e-9)


def test_the_slope_follows_the_box_and_survives_pickling():
    problem = gmv.Problem(gmv.entrywise(torch.abs), 0, sigma=0, box=(0, 1))
    zero = torch.zeros(1, 1, dtype=torch.float64)
    for box, drift in ((0, 1), -1), ((-1, 0), 1), ((-1, 1), 0):
        moved = pickle.loads(pickle.dumps(problem.replace(box=box)))
        assert moved.drift.of_matrices(zero).item() == drift
        assert moved.drift.entrywise == moved.objective.features


def test_a_smooth_term_is_taken_on_the_wall_itself():
    w = torch.tensor([[0.0, 1], [1, 0]], dtype=torch.float64)
    for f in torch.exp, lambda x: 1e9 * x**2, lambda x: (3 * x).cos(), lambda x: x**1.5:
        assert gmv.Problem(gmv.entrywise(f), 0, sigma=0, box=(0, 1)).drift.inside(w) is w
