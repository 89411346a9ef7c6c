"""A step that calls the drift and σ at each particle, where no table can stand for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.particles.kinks import Kink
from graphon_mv.stepping.particle_schemes import general_step, trapezoid_shift
from graphon_mv.stepping.particle_step import Particles


def direct_step(particles: Particles, frozen: Frozen, kinks: Sequence[Kink]) -> tuple[Tensor, ...]:
    """Advance ``particles``, calling the drift and σ at each of them. It gives their way."""
    x, dt, width = particles.x.clone(), frozen.dt, frozen.field.problem.width
    if frozen.field.problem.diffusion.depends_on_entry:
        walls = (frozen.added("sigma", x.new_tensor([0, 1])) * dt).sqrt().div(width).to(x.dtype)
        given = Frozen.pull, Frozen.variance, frozen, x, (walls[:, :1], walls[:, 1:])
        step, way = general_step(particles.rule.step, *given, *particles.noise())
        particles.take(step)
        return way
    # This is `additive_step`, with the noise and the wall rule left to the particles' own step.
    pull, trial = frozen.pull(x), particles.twin()
    trial.advance(pull * (-width / dt), frozen.sigma, dt)
    ahead, level = trial.x, frozen.level().to(x.dtype)
    change = frozen.pull(ahead) - pull
    shift = trapezoid_shift(change, ahead - x)
    for kink in kinks:
        if found := kink.catch(frozen, x, x + pull, ahead):
            caught, ends = found
            shift = torch.where(caught, ends - ahead, shift)
            ahead, change = torch.where(caught, ends, ahead), change.masked_fill_(caught, 0)
    particles.advance(shift.add_(pull).mul_(-width / dt), frozen.sigma, dt)
    return x, ahead, change, level.expand_as(x), particles.x
