"""The drift and σ of one step, as functions of the entry alone, and the step on those functions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from graphon_mv.limit.matrix_layout import ranks
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.kinks import Kink
from graphon_mv.stepping.particle_schemes import general_step, trapezoid_shift
from graphon_mv.stepping.particle_step import Particles

#: The step of the differences for σ²'s derivatives, as a share of the box's width. It is long
#: enough for a σ that is computed in float32.
_NUDGE = 1e-3


@dataclass(frozen=True)
class Frozen:
    """The mean field at the middle ``time`` of a step, for each row of particles.

    Entries are in [0, 1], with shape (rows, k), or (k,) if all rows share them.
    """

    field: MeanField
    time: float
    dt: float
    #: Γ, of shape (replicas, cells).
    gamma: Tensor
    #: DₖF, of shape (features, ...), and σ, each with one value for each row.
    partials: Tensor
    sigma: Tensor
    #: The cell of each row, if rows are tagged particles.
    homes: Tensor | None = None

    def for_tags(self, homes: Tensor) -> Self:
        """The replicas' mean, for single particles in the cells ``homes``."""
        partials, sigma = self.partials.mean(1)[:, homes], self.sigma.mean(0)[homes]
        gamma = self.gamma.mean(0, keepdim=True)
        return replace(self, gamma=gamma, partials=partials, sigma=sigma, homes=homes)

    def first_replica(self) -> Self:
        """The same, with `added` for the first replica alone."""
        return replace(self, gamma=self.gamma[:1])

    def added(self, name: str, x: Tensor) -> Tensor:
        """The user's ``"drift"``, or the square of the user's ``"sigma"``, in the box's units."""
        read = self.field.added_drift if name == "drift" else self.field.sigma_at
        entries = self.field.to_box(x.double())
        if x.ndim == 1:
            values = read(self.time, entries, self.gamma).flatten(0, 1)
            values = values if self.homes is None else values[self.homes]
        elif self.homes is None:
            values = read(self.time, entries.view(*self.gamma.shape, -1), self.gamma).flatten(0, 1)
        else:
            rank, counts = ranks(self.homes.cpu().numpy())
            at = self.homes, torch.tensor(rank, device=x.device)
            slots = self.gamma[0, :, None, None].repeat(1, counts.max(), x.shape[1])
            values = read(self.time, slots.index_put_(at, entries).flatten(1), self.gamma[0])
            values = values.reshape(slots.shape)[at]
        return values if name == "drift" else values.square()

    def pull(self, x: Tensor) -> Tensor:
        """b(x)·dt, as a share of the box's width."""
        scale = self.dt / self.field.problem.width
        forces = (self.partials.flatten(1) * scale).to(x.dtype)
        pull = self.field.drift(forces, self.field.to_box(x) if self.field.entrywise else x)
        pull = pull.expand(-1, x.shape[-1])
        if self.field.drift.is_gradient:
            return pull
        return torch.add(pull, self.added("drift", x).to(x.dtype), alpha=scale)

    def variance(self, x: Tensor) -> tuple[Tensor, ...]:
        """σ²(x)·dt and two derivatives, likewise. The differences are taken towards the middle."""
        exact = x.double()
        nudge = (1 - 2 * exact.round()) * _NUDGE
        points = torch.cat([exact, exact + nudge, exact + 2 * nudge], dim=1)
        scale = self.dt / self.field.problem.width**2
        here, near, far = (self.added("sigma", points) * scale).chunk(3, dim=1)
        curvature = (here - 2 * near + far) / _NUDGE**2
        slope = (near - here) / nudge - curvature * nudge / 2
        return here.to(x.dtype), slope.to(x.dtype), curvature.to(x.dtype)


def step_without_tables(
    particles: Particles, frozen: Frozen, kinks: Sequence[Kink]
) -> tuple[Tensor, ...]:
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
    ahead, level = trial.x, (frozen.sigma.reshape(-1, 1) * (dt**0.5 / width)).to(x.dtype)
    change = frozen.pull(ahead) - pull
    shift = trapezoid_shift(change, ahead - x)
    for kink in kinks:
        if found := kink.catch(frozen.pull, level, x, x + pull, ahead):
            caught, ends = found
            shift = torch.where(caught, ends - ahead, shift)
            ahead, change = torch.where(caught, ends, ahead), change.masked_fill_(caught, 0)
    particles.advance(shift.add_(pull).mul_(-width / dt), frozen.sigma, dt)
    return x, ahead, change, level.expand_as(x), particles.x
