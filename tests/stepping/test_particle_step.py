"""The compiled loop against the plain equations, on the same noise."""

import numpy as np
import pytest
import torch

from graphon_mv.stepping.particle_step import particle_step, particles_at, summarise
from graphon_mv.stepping.walls import WALL_RULES

SHAPE, DT, BRIDGE = (1, 3, 101), 0.25, WALL_RULES["bridge"]


def compiled_step(start, drift, sigma):
    particles = particles_at(start.clone(), BRIDGE, 1.0, False, np.random.default_rng(0))
    summarise(particles.x, particles.summary)
    particles.advance(-drift, sigma, DT)
    return particles


def test_the_loop_is_the_twin_of_the_plain_step_and_of_the_conditional_mean():
    # One seed gives one noise. A step in the open shows Z, and a step from a wall then shows E.
    ones, level = torch.ones(3, dtype=torch.float64), 0.01
    middle = torch.full(SHAPE, 0.5, dtype=torch.float64)
    normal = (compiled_step(middle, 0 * ones, level * ones).x - 0.5) / (level * DT**0.5)
    lifted = compiled_step(0 * middle, 0 * ones, level * ones).x / (level * DT**0.5)
    exponential = ((2 * lifted - normal) ** 2 - normal**2) / 2

    start = torch.from_numpy(np.random.default_rng(1).random(SHAPE))
    drift, sigma = ones.new_tensor([-1, 0.2, 1]), ones.new_tensor([0.1, 0.5, 0.3])
    loop = compiled_step(start, drift, sigma)
    given = start[0], drift[:, None], sigma[:, None], DT
    end, up, down = particle_step(*given, (normal, exponential), BRIDGE)
    summary = torch.stack([0 * ones, 0 * ones, up.mean(1), down.mean(1)])
    summarise(end, summary)
    torch.testing.assert_close(loop.x, end)
    torch.testing.assert_close(loop.summary, summary)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(loop.x, particle_step(*given, (normal, 0 * normal), BRIDGE)[0])


def test_going_back_restores_the_particles_and_draws_fresh_noise(device):
    start = torch.full(SHAPE, 0.5, dtype=torch.float64, device=device)
    particles = particles_at(start.clone(), BRIDGE, 1.0, True, np.random.default_rng(0))
    ones, ends = start.new_ones(3), []
    particles.save()
    for _ in range(2):
        particles.advance(ones, ones, DT)
        ends.append(particles.x.clone())
        particles.restore()
        assert (particles.x == 0.5).all()
        assert not particles.summary.any()
    assert (ends[0] != ends[1]).all()
