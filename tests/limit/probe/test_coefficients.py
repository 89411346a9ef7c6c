"""The probe on a ``drift`` or a ``sigma`` of (t, x, gamma)."""

import math

import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.limit.probe.experiments import bases
from graphon_mv.limit.probe.refusals import refuse_along_path, refuse_hidden_entrywise_terms

from reference import GENERAL, general
from reference import triangles_through as square


def degrees(gamma):
    return gamma.mean(1)[:, None] + gamma.mean(1)


def distance(gamma):
    labels = (torch.arange(len(gamma), dtype=gamma.dtype) + 0.5) / len(gamma)
    return (labels[:, None] - labels).abs()


def problem(function, role="drift", box=(0, 1), initial=0.5):
    parts = {"sigma": 0.2, role: function}
    return gmv.Problem(None, box[0] + initial * (box[1] - box[0]), box=box, **parts)


def probe(*arguments, levels=(0, 1), **keywords):
    probed = problem(*arguments, **keywords)
    gamma = probed.box[0] + probed.width * np.array(levels)[:, None]
    refuse_along_path(probed, probed.cells(), np.linspace(0, 4, len(levels) + 1)[1:], gamma)


HONEST = {
    "a number": lambda t, x, g: 0.3,
    "local": lambda t, x, g: (x - 0.4).abs() + (x > 0.7),
    "in place": lambda t, x, g: x.mul_(degrees(g)).square_(),
    "logistic": lambda t, x, g: torch.sigmoid(2 - 12 * square(g)) * x.exp(),
    "threshold": lambda t, x, g: (square(g) > 0.25) * (1 + x**2),
    "float32": lambda t, x, g: (x.float() - g.float().mean()).abs() + square(g.float()),
    "float32 past a hinge": lambda t, x, g: x.exp() * (square(g.float()) - 0.17).relu() ** 2,
    "numpy": lambda t, x, g: np.cos(x.numpy()) ** 2 * square(g.numpy()) ** 2,
    "labels": lambda t, x, g: x**2 * torch.exp(-3 * distance(g)),
    "a season": lambda t, x, g: (1 + math.sin(3 * t)) * square(g) ** 2 * x**2,
    "a switch": lambda t, x, g: x**2 if t < 2 else degrees(g) ** 2,
}
ON_GAMMA = {
    "Wright-Fisher": lambda t, x, g: g * (1 - g),
    "reversion": lambda t, x, g: 1 + g - x,
    "weak": lambda t, x, g: (1 - x) * square(g) + 1e-4 * g**2,
    "an average of squares": lambda t, x, g: x * degrees(g) + 0.01 * (g**2).mean(),
    "only for high x": lambda t, x, g: square(g) + (x - 0.9).relu() * g,
    "growing": lambda t, x, g: square(g) + t * g,
    "late": lambda t, x, g: g if 2.5 < t < 2.6 else x,
    "in a pulse": lambda t, x, g: square(g) + g * ((t - 2.3).abs() < 0.002),
    "near the path": lambda t, x, g: x + (0.06 - (g.mean() - 0.33).abs()).relu() * g,
}
MIXING = {
    "mean": lambda t, x, g: x.mean(),
    "mean of each": lambda t, x, g: x * x.mean(dim=(-2, -1), keepdim=True),
    "product": lambda t, x, g: x @ x / len(g),
    "weak": lambda t, x, g: x + square(g) + 1e-7 * x.mean(),
    "largest": lambda t, x, g: x / (1 + x.max()),
    "length": lambda t, x, g: g @ g / len(x),
    "when dense": lambda t, x, g: x * (1 + (x.mean() > 0.8)),
    "in a pulse": lambda t, x, g: x + x.mean() * ((t - 2.3).abs() < 0.002),
}
UNSCALED = {
    "product": lambda t, x, g: (1 - x) * (g @ g),
    "weak": lambda t, x, g: x * square(g) + 1e-6 * g.sum(),
    "vanishing": lambda t, x, g: x / x.shape[-1],
    "another divisor": lambda t, x, g: g @ g / (len(g) + 2),
}


@pytest.mark.parametrize(("role", "box"), [("drift", (-1, 1)), ("sigma", (0, 1))], ids=str)
@pytest.mark.parametrize("name", HONEST)
def test_functions_of_the_entry_and_of_averages_pass(name, role, box):
    probe(HONEST[name], role, box)


@pytest.mark.parametrize("role", ["drift", "sigma"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        pytest.param(function, message, id=f"{message[:5]}, {name}")
        for functions, message in [
            (ON_GAMMA, "single entries of gamma.*use x"),
            (MIXING, "mixes the entries of x.*from gamma"),
            (UNSCALED, "every cell is split"),
        ]
        for name, function in functions.items()
    ],
)
def test_what_has_another_limit_or_none_is_refused(function, message, role):
    with pytest.raises(ValueError, match=f"^{role} .*{message}"):
        probe(function, role)


def test_a_jump_in_an_average_passes_even_right_on_it():
    level = float(square(torch.from_numpy(bases()[0]))[3, 7])
    probe(lambda t, x, g: (square(g) > level + 1e-12) * (1 - x))


@pytest.mark.parametrize("name", GENERAL)
def test_a_local_sigma_stays_free_of_the_graphon(name):
    refuse_hidden_entrywise_terms(probed := general(name), probed.cells())
    assert not probed.diffusion.depends_on_graphon


def test_a_drift_of_the_labels_needs_more_than_the_blocks_of_the_start():
    labelled = problem(HONEST["labels"])
    with pytest.raises(ValueError, match=r"drift varies with the labels.*Pass resolution="):
        refuse_hidden_entrywise_terms(labelled, labelled.cells())


def test_a_drift_of_one_size_is_refused():
    target = torch.eye(3, dtype=torch.float64)
    fixed = gmv.Problem(None, target, sigma=0.1, box=(0, 1), drift=lambda t, x, g: g @ target - x)
    with pytest.raises(ValueError, match="drift must work for a gamma of any size"):
        refuse_hidden_entrywise_terms(fixed)


def test_a_complement_is_probed_on_the_values_that_it_gets():
    term = gmv.functional(lambda w: (w - 0.8).relu().square().mean())
    refuse_hidden_entrywise_terms(gmv.Problem(term, 0.2, sigma=0.1, box=(0, 0.5)))
    with pytest.raises(ValueError, match="single entries"):
        refuse_hidden_entrywise_terms(gmv.Problem(term.complement(), 0.2, sigma=0.1, box=(0, 0.5)))
