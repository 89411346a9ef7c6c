from functools import partial

import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.mean_field import MeanField

START = [[0.2, 0.7], [0.7, 0.4]]


def problem(drift=None, sigma=0.3):
    return gmv.Problem(None, START, drift=drift, sigma=sigma, box=(0, 1))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"drift": 0.3}, r"drift must be a function drift\(t, x, gamma\)"),
        ({"drift": gmv.edge()}, "drift must be a function"),
        ({"drift": lambda t, gamma: gamma}, r"drift\(t, x, gamma\)"),
        ({"drift": lambda t, x, gamma: x.log()}, r"drift gave -inf at t = 0, in entry .* x = 0"),
        ({"drift": lambda t, x, gamma: gamma.mean(dim=0)}, r"drift gave shape \(2,\) at t = 0"),
        ({"drift": lambda t, x, gamma: x * gamma.mean(dim=0)}, r"entry \(0, 1\).*symmetric"),
        ({"sigma": lambda t, x, gamma: x - 0.5}, "sigma gave -0.5 at t = 0.*at least 0"),
    ],
)
def test_a_faulty_function_is_refused_at_once(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        problem(**parts)


@pytest.mark.parametrize("engine", ["solve_fokker_planck", "gradient_flow", "simulate_limit"])
def test_a_later_fault_is_refused_with_its_time(engine):
    with pytest.raises(ValueError, match=r"drift gave nan at t = 1"):
        getattr(gmv, engine)(problem(lambda t, x, gamma: (1 - t).sqrt() * (0.5 - x)), 1.5)


def test_three_arguments_make_sigma_read_the_entry():
    class Noise(torch.nn.Module):
        def forward(self, t, x, gamma):
            return x

    def scaled(t, x, gamma, scale):
        return scale * x

    assert problem(sigma=Noise()).diffusion.depends_on_entry
    assert problem(sigma=partial(scaled, scale=2)).diffusion.depends_on_entry
    assert not problem(sigma=lambda t, gamma, level=0.3: level).diffusion.depends_on_entry


@pytest.mark.parametrize(
    ("drift", "reads_time", "is_local"),
    [
        (lambda t, x, gamma: -x, False, True),
        (lambda t, x, gamma: t, True, False),
        (lambda t, x, gamma: x if t == 0 else -x, True, False),
        (lambda t, x, gamma: t if gamma.mean() > 0.9 else x, True, False),
        (lambda t, x, gamma: gamma.mean() - x, False, False),
        (lambda t, x, gamma: x * torch.eye(x.shape[-1]), False, False),
    ],
)
def test_what_a_function_reads(drift, reads_time, is_local):
    function = problem(drift).drift.function
    assert (function.reads_time, function.is_local) == (reads_time, is_local)


@pytest.mark.parametrize(
    "cells",
    [Cells(np.array([0.3, 0.7])), Cells(np.full(12, 1 / 12)).with_tracers(np.array([0.2, 0.77]))],
)
def test_a_function_of_matrices_works_on_any_cells(cells):
    field = MeanField(problem(lambda t, x, g: (1 - x) * (g @ g) / len(g) - x * x), cells)
    gamma = 0.1 + 0.8 * np.prod(cells.labels, axis=0)
    paths = cells.pack(cells.unpack(gamma) * cells.widths @ cells.unpack(gamma))[:, None]
    for shape in 5, (cells.count, 23):
        x = np.random.default_rng(0).random(shape)
        found = field.added_drift(0, torch.from_numpy(x), torch.from_numpy(gamma))
        np.testing.assert_allclose(found, (1 - x) * paths - x * x, atol=1e-14)
