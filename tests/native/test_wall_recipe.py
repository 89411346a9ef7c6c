"""The manual's recipe for a new wall rule, followed for one with a logarithm and a choice."""

import dataclasses

import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.native.compiling import inlined
from graphon_mv.stepping.walls import WALL_RULES

from reference import turan


@inlined
def bridge_by_logarithms(x, increment, spread, lo, hi):
    middle = x + increment / 2
    reach = torch.exp(torch.log(increment**2 + spread) / 2) / 2
    push_up = torch.where(middle - reach < lo, lo - (middle - reach), 0.0)
    raised = x + increment + push_up
    end = torch.clamp(raised - torch.relu(middle + reach - hi), lo, hi)
    return end, push_up, torch.relu(raised - end)


class Drifting:
    noise_type, sde_type = "diagonal", "ito"

    def f(self, t, y):
        return -torch.ones_like(y)

    def g(self, t, y):
        return torch.full_like(y, 0.5)


def by_particles(scheme):
    """So little noise puts the particles in float64."""
    problem = gmv.Problem(gmv.edge(), 0.25, sigma=1e-8, box=(0, 1))
    result = gmv.simulate_limit(problem, 1, particles=64, dt=0.1, scheme=scheme, rng=0)
    return result.gamma.values, result.local_time_lo.values


def by_pnsgd(scheme):
    return gmv.pnsgd(turan(), 1, n=9, step=0.1, scheme=scheme, rng=0).weights.values


def by_sdeint(scheme):
    start = torch.full((20, 2), 0.1, dtype=torch.float64)
    return gmv.sdeint(Drifting(), start, [0, 1], dt=0.1, box=(0, 1), scheme=scheme, rng=0).numpy()


def by_optimiser(scheme):
    w = torch.full((9, 9), 0.1, dtype=torch.float64, requires_grad=True)
    optimiser = gmv.optim.PNSGD([w], lr=0.1, sigma=0.5, box=(0, 1), scheme=scheme, rng=0)
    w.mean().backward()
    optimiser.step()
    return w.detach().numpy()


@pytest.mark.parametrize("run", [by_particles, by_pnsgd, by_sdeint, by_optimiser])
def test_every_engine_takes_the_new_rule_at_float64_accuracy(run, monkeypatch):
    rule = dataclasses.replace(WALL_RULES["bridge"], step=bridge_by_logarithms)
    monkeypatch.setitem(WALL_RULES, "logarithms", rule)
    np.testing.assert_allclose(run("logarithms"), run("bridge"), rtol=0, atol=1e-13)
