"""The compiled loop against the plain equations, on the same noise."""

import numpy as np
import pytest
import torch
from scipy import stats

import graphon_mv as gmv
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.direct_step import direct_step
from graphon_mv.limit.particles.entrywise import SlopeTable
from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.particles.interpolation import Interpolation
from graphon_mv.stepping.particle_schemes import additive_step
from graphon_mv.stepping.particle_step import Particles, particle_step, particles_at, summarise
from graphon_mv.stepping.walls import WALL_RULES

SHAPE, DT, BRIDGE = (1, 3, 301), 0.25, WALL_RULES["bridge"]


def particles_from(start, width=1.0):
    particles = particles_at(start.clone(), BRIDGE, width, False, np.random.default_rng(0))
    summarise(particles.x, particles.summary)
    return particles


def compiled_step(start, drift, sigma):
    particles = particles_from(start)
    particles.advance(-drift, sigma, DT)
    return particles


def loop_noise():
    """One seed gives one noise. A step in the open shows Z, and one from a wall then shows E."""
    ones, level = torch.ones(3, dtype=torch.float64), 0.01
    middle = torch.full(SHAPE, 0.5, dtype=torch.float64)
    normal = (compiled_step(middle, 0 * ones, level * ones).x - 0.5) / (level * DT**0.5)
    lifted = compiled_step(0 * middle, 0 * ones, level * ones).x / (level * DT**0.5)
    return normal, ((2 * lifted - normal) ** 2 - normal**2) / 2


def test_the_loop_is_the_twin_of_the_plain_step_and_of_the_conditional_mean():
    ones, (normal, exponential) = torch.ones(3, dtype=torch.float64), loop_noise()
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


@pytest.mark.parametrize("reads_entry", [False, True])
def test_the_loop_on_tables_is_the_twin_of_the_step_on_the_functions_themselves(
    reads_entry, monkeypatch
):
    monkeypatch.setattr("graphon_mv.limit.particles.frozen._NUDGE", 1e-5)  # This σ is float64.
    rates, box, dt = torch.tensor([[0.5], [-1.0], [2.0]]), (0.01, 0.99), 0.05
    problem = gmv.Problem(
        0.3 * gmv.entropy(),
        0.5,
        drift=lambda t, x, gamma: (3 * x).sin() * gamma.mean() - (x - 0.3).abs(),
        sigma=(lambda t, x, gamma: (x - 0.01).sqrt() * x.cos()) if reads_entry else 0.4,
        box=box,
    )
    field = MeanField(problem, problem.cells(2))
    ones = torch.ones(1, 3, dtype=torch.float64)
    frozen = Frozen(field, 0.0, dt, ones / 2, torch.stack([rates.T * ones, 0.3 * ones]), 0.4 * ones)
    tables = Interpolation(field, SlopeTable(field).slopes, 1e-4).tables(frozen, {})
    start = torch.from_numpy(np.random.default_rng(1).random(SHAPE) ** 3)
    loop = particles_from(start.float(), problem.width)
    layers = np.empty((0, 3, 0), np.float32)
    way = loop.advance_on_tables(frozen.partials[0], frozen.sigma, dt, tables, layers, (3, 20))

    plain = Particles(start.clone(), BRIDGE, problem.width, False, np.random.default_rng(0))
    plain._drawn[0] = loop_noise()
    # Beside a noiseless wall the weight of Z is the root of a difference that float32 rounds.
    expected = torch.stack(direct_step(plain, frozen, ()))
    torch.testing.assert_close(loop.x.double(), plain.x, rtol=0, atol=2e-5)
    torch.testing.assert_close(loop.summary, plain.summary, rtol=0, atol=2e-5)
    torch.testing.assert_close(way.double(), expected[..., :20], rtol=0, atol=2e-5)


@pytest.mark.parametrize("places", [(0.3, 0.6), (0.6, 0.3)])
def test_the_first_kink_on_the_way_holds_an_asymmetric_laplace_law(places):
    rng, widths = np.random.default_rng(0), (1e-3, 3e-3)
    x, level = torch.tensor([[0.9], [0.5], [1.0]]).expand(3, 20_000), torch.tensor(0.01)
    noise = torch.tensor(rng.normal(size=x.shape)), torch.tensor(rng.exponential(size=x.shape))
    layers = torch.tensor([(place, *widths) for place in places])
    given = lambda _, x: x * 0 - 2, lambda _, k: layers[k], 2, None, x.double(), level
    (end, push_up, _), _ = additive_step(BRIDGE.step, *given, *noise)
    for row, place in zip(end, (0.6, 0.3), strict=False):
        law = stats.laplace_asymmetric(
            (widths[0] / widths[1]) ** 0.5, place, np.prod(widths) ** 0.5
        )
        assert stats.kstest(row, law.cdf).pvalue > 1e-5
        assert stats.kstest(2 * place - row, law.cdf).pvalue < 1e-5
    # A particle that starts on a wall would lose its local time there, so it is not caught.
    assert not push_up[:2].any()
    assert push_up[2].all()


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
