"""Particles for dX = -DR(Γ) dt + σ dB + dL⁻ - dL⁺, where Γ is each replica's own mean."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.objectives.features import Feature
from graphon_mv.stepping.particle_loop import MEAN, VARIANCE
from graphon_mv.stepping.particle_step import Particles, particles_at
from graphon_mv.stepping.walls import WallRule, inner_walls

#: A step this many times longer than the last would extrapolate too far from it.
_LONGEST_EXTRAPOLATION = 2.5


@dataclass(frozen=True)
class Sampling:
    """Everything about a particle run but its numbers of particles and steps."""

    field: MeanField
    rule: WallRule
    lattice: bool
    replicas: int
    dtype: torch.dtype
    device: torch.device
    #: The labels of tagged particles, of shape (tags, 2).
    tags: Array


class ParticleSystem:
    """Independent replicas of the particle system. Particles are held relative to the box.

    Attributes
    ----------
    moments, partials : tensors of shape (features, replicas, cells)
        Mₖ = E[φₖ(X)] and DₖF(M) at the current time.
    tagged : Particles or None
        Single particles that feel the replicas' mean field, and do not act on it.
    """

    has_local_times = True
    #: The most particle steps in a run whose size the engine chose: about ten minutes' work.
    most_work = 5e11

    def __init__(self, sampling: Sampling, particles: int, rng: np.random.Generator) -> None:
        self.field, self.rule, self.time = sampling.field, sampling.rule, 0.0
        self.shape = sampling.replicas, self.field.cells.count, particles
        box = self.field.problem.box
        self._lo, self._hi = torch.tensor(box, dtype=torch.float64, device=sampling.device)
        self._walls = {dtype: inner_walls(box, dtype) for dtype in (torch.float32, torch.float64)}
        for_start, for_noise, for_tags = rng.spawn(3)
        start = torch.from_numpy(stratified_start(self.field, self.shape, for_start))
        start = self.to_unit(start).to(sampling.device)
        x = start.to(sampling.dtype).expand(self.shape).contiguous()
        self.particles = particles_at(
            x, self.rule, self.field.problem.width, sampling.lattice, for_noise
        )
        self.particles.summarise(start.expand(*self.shape[:2], -1).flatten(0, 1))
        self._means = self.particles.summary[MEAN].view(1, *self.shape[:2])
        self.tagged = self._tag(sampling, for_tags) if len(sampling.tags) else None
        self._before: tuple[float, Tensor, Tensor] | None = None
        self._take_stock()
        self._sigma = self.sigma_at(0)

    def to_unit(self, values: Tensor) -> Tensor:
        """From the box to [0, 1]."""
        return (values - self.field.problem.box[0]) / self.field.problem.width

    def to_box(self, unit: Tensor) -> Tensor:
        """From [0, 1] to the box, in float64."""
        return torch.lerp(self._lo, self._hi, unit.double())  # It never rounds past its ends.

    def _values(self, x: Tensor) -> Tensor:
        """`to_box` in the dtype of ``x``, and several times faster on many particles."""
        return torch.add(self._lo, x, alpha=self.field.problem.width).clamp_(*self._walls[x.dtype])

    def statistic(self, row: int) -> Tensor:
        """A row of the particles' summary, of shape (replicas, cells), in the box's units."""
        return self.particles.summary[row].view(self.shape[:2]) * self.field.problem.width ** (
            2 if row == VARIANCE else 1
        )

    def mean_of(self, feature: Feature) -> Tensor:
        """E φ(X) in each cell of each replica, for any feature."""
        if feature in self.field.features:
            return self.moments[self.field.features.index(feature)]
        return feature(self.to_box(self.particles.x)).view(self.shape).mean(-1)

    def step_to(self, end: float) -> None:
        """Take one step, with the mean field and σ at its middle: second order in time."""
        dt = end - self.time
        partials, sigma = self._at_mid_step(dt)
        self._advance(self.particles, partials, sigma, dt)
        if self.tagged is not None:
            felt = partials.mean(1)[:, self._tag_cells], sigma.mean(0)[self._tag_cells]
            self._advance(self.tagged, *felt, dt)
        self._before, self.time = (dt, self.partials, self.moments), end
        self._take_stock()

    def sigma_at(self, time: float) -> Tensor:
        """σ at ``time`` for the present Γ, of shape (replicas, cells)."""
        return self.field.sigma(time, self.moments[0])

    def _at_mid_step(self, dt: float) -> tuple[Tensor, Tensor]:
        """DₖF and σ half a step ahead: extrapolated from the last step, or else by a trial step."""
        middle = self.time + dt / 2
        if self._before is not None and dt <= _LONGEST_EXTRAPOLATION * self._before[0]:
            last, partials, moments = self._before
            weight = -dt / (2 * last)
        else:
            gradient = self._gradient(self.partials, self.particles.x)
            x, summary = self.particles.predict(gradient, self.sigma_at(middle), dt)
            moments = self._moments(x, summary[MEAN].view_as(self._means))
            partials, weight = self.field.partials(moments), 0.5
        if self.field.problem.diffusion.depends_on_time:
            gamma = self.moments[0].lerp(moments[0], weight).clamp_(*self.field.problem.box)
            self._sigma = self.field.sigma(middle, gamma)
        return self.partials.lerp(partials, weight), self._sigma

    def _advance(self, particles: Particles, partials: Tensor, sigma: Tensor, dt: float) -> None:
        gradient = self._gradient(partials, particles.x)
        if self.field.entrywise:  # Heun: average the drift at X and where the same noise takes X.
            ahead = particles.predict(gradient, sigma, dt)[0]
            gradient = gradient.lerp_(self._gradient(partials, ahead), 0.5)
        particles.advance(gradient, sigma, dt)

    def _gradient(self, partials: Tensor, x: Tensor) -> Tensor:
        """Minus the drift, for each row or, with entrywise terms, each particle."""
        if not self.field.entrywise:
            return partials
        return self.field.drift(partials.flatten(1).neg().to(x.dtype), self._values(x))

    def _moments(self, x: Tensor, means: Tensor) -> Tensor:
        gamma = self.to_box(means)
        if not self.field.entrywise:
            return gamma
        values = self._values(x).view(1, *self.shape)
        return torch.cat([gamma, *(f(values).mean(-1) for f in self.field.entrywise)])

    def _take_stock(self) -> None:
        self.moments = self._moments(self.particles.x, self._means)
        self.partials = self.field.partials(self.moments)

    def _tag(self, sampling: Sampling, rng: np.random.Generator) -> Particles:
        problem = self.field.problem
        home = self.field.cells.at(*sampling.tags.T)
        self._tag_cells = torch.tensor(home, device=sampling.device)
        values = self.field.start.quantiles(rng.random((len(home), 1)), home)
        start = self.to_unit(torch.tensor(values, device=sampling.device))
        return particles_at(start[None], self.rule, problem.width, False, rng)


def stratified_start(
    field: MeanField, shape: tuple[int, int, int], rng: np.random.Generator
) -> Array:
    """Particle k of P at the level (k + u)/P of its cell's law, with u random for each row.

    The result broadcasts to ``shape``, which is (replicas, cells, particles).
    """
    replicas, cells, particles = shape
    values = field.start.atoms(2)[0]
    if values.shape[1] == 1:
        return values[None]
    start = np.empty(shape)
    for replica in range(replicas):
        levels = (np.arange(particles) + rng.random((cells, 1))) / particles
        start[replica] = field.start.quantiles(levels)
    return start
