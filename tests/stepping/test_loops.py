"""The compiled steps against plain torch, at the sizes where lanes and tiles end unevenly."""

import numpy as np
import pytest
import torch

from graphon_mv.objectives.buffered.parts import Factors, Slope
from graphon_mv.stepping.matrix_step import MatrixScheme, matrices_at
from graphon_mv.stepping.noise.laws import NOISE_LAWS
from graphon_mv.stepping.particle_step import particles_at, summarise
from graphon_mv.stepping.walls import WALL_RULES

DTYPES = [torch.float32, torch.float64]


def uniform(*shape, dtype, seed=0):
    return torch.tensor(np.random.default_rng([seed, *shape]).random(shape), dtype=dtype)


def fenced(values):
    """A copy with NaN on both sides, which a stray read brings in and a stray write removes."""
    whole = torch.full((values.numel() + 128,), torch.nan, dtype=values.dtype)
    return whole[64:-64].view(values.shape).copy_(values), whole


def stepped(w, slope, scale, box):
    w, whole = fenced(w)
    scheme = MatrixScheme(WALL_RULES["projection"], NOISE_LAWS["gaussian"], box)
    matrices = matrices_at(w, scheme, np.random.default_rng(0))
    matrices.advance(slope, scale, 0, 0.25)
    assert matrices.stayed_finite()
    assert whole.isnan().sum() == 128
    return w


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [1, 2, 7, 8, 9, 63, 64, 65, 137])
def test_a_matrix_step_takes_every_part_of_the_slope_from_the_upper_triangle(n, dtype):
    w, upper, scale = (uniform(3, n, n, dtype=dtype, seed=seed) for seed in range(3))
    w, ones = (w + w.mT) / 2, torch.ones(3, 1, 1, dtype=dtype)
    left, right = (fenced(uniform(3, 2, n, dtype=dtype, seed=seed))[0] for seed in (3, 4))
    factors = Factors(left, right, torch.tensor([1.5, -2], dtype=dtype))
    products = torch.einsum("k,rki,rkj->rij", factors.weights, left, right)
    # The same seed gives the same noise, so a free step from 0 shows it.
    noise = stepped(0 * w, Slope(0 * w), ones, (-9, 9))
    for slope, g in [
        (Slope(fenced(upper)[0], -0.5), upper - 0.5),
        (Slope(None, 0.25, factors), products + 0.25),
        (Slope(upper, 0.0, factors), upper + products),
    ]:
        torch.testing.assert_close(slope.dense(), g)
        for level in fenced(scale)[0], scale[:, :1, :1].contiguous():
            end = stepped(w, slope, level, (0, 1))
            expected = (w - 0.25 * g + level * noise).clamp(0, 1)
            torch.testing.assert_close(end.triu(), expected.triu())
            assert torch.equal(end, end.mT)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lattice", [False, True])
@pytest.mark.parametrize("count", [1, 7, 8, 17, 700, 2048, 2049, 5000])
def test_a_particle_step_and_its_summary(count, lattice, dtype):
    start, width, dt = uniform(2, 3, count, dtype=dtype), 2.0, 0.5
    gradient, sigma = 4 * uniform(6, dtype=torch.float64) - 2, uniform(6, dtype=torch.float64)

    def step(sigma):
        x, whole = fenced(start)
        particles = particles_at(x, WALL_RULES["bridge"], width, lattice, np.random.default_rng(0))
        summarise(particles.x, particles.summary)
        particles.advance(gradient, sigma, dt)
        assert whole.isnan().sum() == 128
        end = particles.x.double()
        moments = torch.stack([end.mean(1), end.var(1, correction=0)])
        torch.testing.assert_close(particles.summary[:2], moments, rtol=0, atol=1e-6)
        return end, particles.summary[2:]

    free = start.flatten(0, 1) - gradient[:, None] * dt / width
    end, pushes = step(0 * sigma)
    torch.testing.assert_close(end, free.clamp(0, 1), rtol=0, atol=1e-6)
    overshoots = torch.stack([-free, free - 1]).relu().mean(-1)
    torch.testing.assert_close(pushes, overshoots, rtol=0, atol=1e-6)
    assert (step(sigma)[0] != end).double().mean() > 0.99


@pytest.mark.parametrize("count", [5, 2051])
def test_each_particle_may_have_its_own_gradient(count):
    start, gradient = (uniform(1, 3, count, dtype=torch.float32, seed=seed) for seed in (0, 1))
    rule, rng = WALL_RULES["bridge"], np.random.default_rng(0)
    particles = particles_at(start.clone(), rule, 1.0, True, rng)
    particles.advance(fenced(gradient)[0], torch.zeros(3, dtype=torch.float64), 0.5)
    torch.testing.assert_close(particles.x, (start - gradient / 2).relu()[0])
