"""A step that calls the drift and σ at each particle, where no table can stand for them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.particles.kinks import thin_layers
from graphon_mv.stepping.particle_schemes import additive_step, general_step, trapezoid_shift
from graphon_mv.stepping.particle_step import Particles


def direct_step(particles: Particles, frozen: Frozen, kinks: Sequence[float]) -> tuple[Tensor, ...]:
    """Advance ``particles``, calling the drift and σ at each of them. It gives their way."""
    x, dt, width = particles.x.clone(), frozen.dt, frozen.field.problem.width
    if frozen.field.problem.diffusion.depends_on_entry:
        walls = (frozen.added("sigma", x.new_tensor([0, 1])) * dt).sqrt().div(width).to(x.dtype)
        given = Frozen.pull, Frozen.variance, frozen, x, (walls[:, :1], walls[:, 1:])
        return _take(particles, general_step, *given)
    level, on_device = frozen.level().to(x.dtype).expand_as(x), frozen.gamma.new_tensor
    found = thin_layers(kinks, frozen, lambda at: frozen.pull(on_device(at)).cpu().numpy())
    if len(found):
        layers = x.new_tensor(found[..., None])
        readers = Frozen.pull, lambda _, k: layers[k]
        return _take(particles, additive_step, *readers, len(layers), frozen, x, level)
    # This is `additive_step`, with the noise and the wall rule left to the particles' quicker step.
    pull, trial = frozen.pull(x), particles.twin()
    trial.advance(pull * (-width / dt), frozen.sigma, dt)
    change = frozen.pull(trial.x) - pull
    shift = trapezoid_shift(change, trial.x - x)
    particles.advance(shift.add_(pull).mul_(-width / dt), frozen.sigma, dt)
    return x, trial.x, change, level, particles.x


def _take(particles: Particles, scheme: Any, *given: Any) -> tuple[Tensor, ...]:
    step, way = scheme(particles.rule.step, *given, *particles.noise())
    particles.take(step)
    return way
