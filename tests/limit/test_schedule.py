import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.integrate import quad

import graphon_mv as gmv
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.schedule import Schedule

GAMMA = torch.tensor([0.2, 0.7, 0.4], dtype=torch.float64)


def field_of(sigma):
    problem = gmv.Problem(gmv.edge(), [[0.2, 0.7], [0.7, 0.4]], sigma=sigma, box=(0, 1))
    return MeanField(problem, problem.cells(None))


def walk(sigma, horizon):
    """The breaks, and ∫σ² in the first cell by steps from each to the next."""
    field, request = field_of(sigma), Request(np.array([float(horizon)]), 1e-3)
    schedule, breaks, integral = Schedule.of(field, request), [0.0], 0.0
    while (t := breaks[-1]) < horizon:
        breaks.append(end := min(schedule.next_break(field, t, GAMMA), horizon))
        integral += (end - t) * float(schedule.mean_square(field, t, end, GAMMA)[0])
    return np.array(breaks[1:-1]), integral


@pytest.mark.parametrize(
    "pulse",
    [
        lambda a, b: lambda t, gamma: 0.6 if a < t < b else 0.1,
        lambda a, b: lambda t, gamma: 0.1 + 0.5 * ((a < t) & (t < b)).double(),
        lambda a, b: lambda t, gamma: 0.6 * torch.exp(0 * t) if a < t < b else 0.1,
        lambda a, b: lambda t, gamma: gamma.mean().expand_as(gamma) * (1.2 if a < t < b else 0.2),
        lambda a, b: lambda t, gamma: 1.2 * gamma.mean() if a < t < b else 0.1,
    ],
)
def test_the_shortest_pulse_is_found_to_rounding(pulse):
    for a in np.random.default_rng(0).uniform(0, 9.9, 3):
        b = a + 10 / 4096
        breaks, integral = walk(pulse(a, b), 10)
        assert max(np.abs(breaks - edge).min() for edge in (a, b)) < 1e-12
        assert integral == pytest.approx(0.1 + 0.35 * (b - a), abs=1e-11)
        assert len(breaks) < 32


@pytest.mark.parametrize(
    ("sigma", "most"),
    [
        (lambda t: 0.3, 0),
        (lambda t: max(0.1, 1 - t / 3), 1),
        (lambda t: t**0.25, 40),
        (lambda t: math.exp(-2 * t), 20),
        (lambda t: 0.05 * (1 + 0.8 * math.sin(50 * t)), 260),
        (lambda t: 0.1 + math.exp(-(((t - 3.3) / 0.002) ** 2)), 30),
        (lambda t: 0.2 * (1 + math.floor(3.1 * t) % 2), 40),
    ],
)
def test_the_integral_of_the_variance(sigma, most):
    breaks, integral = walk(lambda t, gamma: sigma(t), 5)
    edges = np.unique([*np.linspace(0, 5, 251), *np.arange(16) / 3.1, 2.7])
    parts = pairwise(edges)
    exact = sum(quad(lambda t: sigma(t) ** 2, a, b)[0] for a, b in parts)
    assert integral == pytest.approx(exact, rel=1e-7)
    assert len(breaks) <= most


def test_an_oscillation_in_step_with_the_scan_is_not_taken_for_a_constant():
    _, integral = walk(lambda t, gamma: torch.cos(4200 * torch.pi * t).abs(), 1)
    assert integral == pytest.approx(0.5, rel=1e-6)


@pytest.mark.parametrize("when", [0.37, 1.0])
def test_the_ends_of_a_step_are_read_on_its_own_side_of_a_jump(when):
    (jump,), _ = walk(lambda t, gamma: 0.5 if t < when else 0.1, 2)
    for edge in jump, when:
        assert Schedule.within(0.3, edge, 1) < when < Schedule.within(edge, 1.5, 0)


def test_later_runs_of_a_call_do_not_scan_again():
    field, request = field_of(lambda t, gamma: 0.3), Request(np.array([1.0]), 1e-3)
    assert Schedule.of(field, replace(request, tolerance=1e-4)) is Schedule.of(field, request)
