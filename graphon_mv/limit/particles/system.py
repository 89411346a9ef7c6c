"""Particles for dX = -DR(Γ) dt + σ dB + dL⁻ - dL⁺, where Γ is each replica's own mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.entrywise import SlopeTable
from graphon_mv.limit.particles.implicit import solve_forces
from graphon_mv.limit.particles.kinks import Kink
from graphon_mv.limit.particles.start import stratified_start
from graphon_mv.limit.particles.trapezoid import Prediction, trapezoid
from graphon_mv.limit.schedule import Schedule
from graphon_mv.objectives.features import Feature
from graphon_mv.stepping.particle_loop import MEAN, VARIANCE
from graphon_mv.stepping.particle_step import Particles, particles_at, summarise
from graphon_mv.stepping.walls import WallRule, inner_walls

#: A step more than this many times as long as the last does not extrapolate from it. It is above 2,
#: so that a step may double without the cost of a trial step.
_LONGEST_EXTRAPOLATION = 2.5


@dataclass(frozen=True)
class Setup:
    """Everything about a particle run but its numbers of particles and steps."""

    field: MeanField
    schedule: Schedule
    rule: WallRule
    lattice: bool
    replicas: int
    dtype: torch.dtype
    #: The labels of tagged particles, of shape (tags, 2).
    tags: Array
    #: With entrywise terms: their slopes over the box, and where those jump.
    table: SlopeTable | None = None
    kinks: Sequence[Kink] = ()


class Step(NamedTuple):
    """Where a step began, and what it assumed on the way."""

    dt: float
    #: Mₖ and DₖF at its start.
    moments: Tensor
    partials: Tensor
    #: The DₖF and the σ that moved the particles.
    assumed: Tensor
    sigma: Tensor
    prediction: Prediction | None
    #: For an implicit step, whether its equation was solved.
    is_solved: bool | None = None


class ParticleSystem:
    """Independent replicas of the particle system. Particles are held relative to the box.

    Attributes
    ----------
    moments, partials : tensors of shape (features, replicas, cells)
        Mₖ = E[φₖ(X)] and DₖF(M) at the current time.
    values : tensor of shape (replicas·cells, particles)
        X in the box's units. It is kept only if the drift has entrywise terms.
    last : Step or None
        The step that led here.
    tagged : Particles or None
        Single particles that feel the replicas' mean field, and do not act on it.
    """

    partials: Tensor
    has_local_times = has_implicit_steps = True
    #: The most particle steps in a run whose size the engine chose: about ten minutes' work.
    most_particle_steps = 5e11

    def __init__(self, setup: Setup, particles: int, rng: np.random.Generator) -> None:
        self.field, self.rule, self.time = setup.field, setup.rule, 0.0
        self.schedule, self._kinks = setup.schedule, setup.kinks
        self.shape = setup.replicas, self.field.cells.count, particles
        box = self.field.problem.box
        self._lo, self._hi = torch.tensor(box, dtype=torch.float64, device=self.field.device)
        self._walls = {dtype: inner_walls(box, dtype) for dtype in (torch.float32, torch.float64)}
        for_start, for_noise, for_tags = rng.spawn(3)
        start = torch.from_numpy(stratified_start(self.field, self.shape, for_start))
        start = self.to_unit(start).to(self.field.device)
        x = start.to(setup.dtype).expand(self.shape).contiguous()
        self.particles = particles_at(
            x, self.rule, self.field.problem.width, setup.lattice, for_noise
        )
        summarise(start.expand(*self.shape[:2], -1).flatten(0, 1), self.particles.summary)
        self._means = self.particles.summary[MEAN].view(1, *self.shape[:2])
        self.tagged = self._tag(setup, for_tags) if len(setup.tags) else None
        self._groups = [self.particles] + ([] if self.tagged is None else [self.tagged])
        self.last: Step | None = None
        self._take_stock()
        self._sigma = self.field.sigma(0, self.moments[0])

    def to_unit(self, values: Tensor) -> Tensor:
        """From the box to [0, 1]."""
        return (values - self.field.problem.box[0]) / self.field.problem.width

    def to_box(self, unit: Tensor) -> Tensor:
        """From [0, 1] to the box, in float64."""
        return torch.lerp(self._lo, self._hi, unit.double())  # It never rounds past its ends.

    def _in_box(self, x: Tensor) -> Tensor:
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

    def step_to(self, end: float, implicit: bool = False) -> Step:
        """Take a step that crosses no break of σ. It is of second order in time."""
        dt, last = end - self.time, self.last
        if implicit and last is not None:
            weight = (dt + last.dt) / (2 * dt + last.dt)
            sigma = self._sigma_at_mid_step(end, last.moments, -dt / (2 * last.dt))
            landing = partial(self._landing, sigma, dt)
            given = last.assumed, weight, dt, self.particles.x.dtype
            partials, is_solved = solve_forces(self.field, landing, *given)
        else:
            (partials, sigma), is_solved = self._at_mid_step(end), None
        gradient, prediction = self._mean_gradient(self.particles, self.values, partials, sigma, dt)
        self.particles.advance(gradient, sigma, dt)
        if self.tagged is not None:
            felt, level = partials.mean(1)[:, self._tag_cells], sigma.mean(0)[self._tag_cells]
            values = self._in_box(self.tagged.x)
            own = self._mean_gradient(self.tagged, values, felt, level, dt)[0]
            self.tagged.advance(own, level, dt)
        self.last = Step(dt, self.moments, self.partials, partials, sigma, prediction, is_solved)
        self.time = end
        self._take_stock()
        if implicit and last is not None:
            # DₖF(M) would multiply the solver's last error by the stiffness.
            self.partials = last.assumed.lerp(partials, 1 / weight)
        return self.last

    def save(self) -> None:
        """Keep the present state for `restore`."""
        self._saved = self.time, self.last, self.partials
        for group in self._groups:
            group.save()

    def restore(self) -> None:
        """Go back to the last `save`."""
        for group in self._groups:
            group.restore()
        self._take_stock()
        self.time, self.last, self.partials = self._saved

    def sigma_until(self, end: float, gamma: Tensor) -> Tensor:
        """The root mean square of σ(t, ``gamma``) from now to ``end``."""
        if not self.field.problem.diffusion.depends_on_time:
            return self._sigma
        if self.schedule.is_tabulated:
            level = math.sqrt(self.schedule.tabulated_mean_square(self.time, end))
            return torch.full_like(gamma, level)
        return self.schedule.mean_square(self.field, self.time, end, gamma).sqrt()

    def _at_mid_step(self, end: float) -> tuple[Tensor, Tensor]:
        """DₖF and σ half a step ahead: extrapolated from the last step, or else by a trial step."""
        dt, last = end - self.time, self.last
        if last is not None and dt <= _LONGEST_EXTRAPOLATION * last.dt:
            moments, partials, weight = last.moments, last.partials, -dt / (2 * last.dt)
        else:
            moments = self._landing(self.sigma_until(end, self.moments[0]), dt, self.partials)
            partials, weight = self.field.partials(moments), 0.5
        return self.partials.lerp(partials, weight), self._sigma_at_mid_step(end, moments, weight)

    def _sigma_at_mid_step(self, end: float, moments: Tensor, weight: float) -> Tensor:
        """σ for the Γ that lies at ``weight`` on the line from here to ``moments``."""
        if not self.field.problem.diffusion.depends_on_time:
            return self._sigma
        gamma = self.moments[0].lerp(moments[0], weight).clamp_(*self.field.problem.box)
        return self.sigma_until(end, gamma)

    def _landing(self, sigma: Tensor, dt: float, partials: Tensor) -> Tensor:
        """The moments at which a step with these forces would land."""
        gradient = self._mean_gradient(self.particles, self.values, partials, sigma, dt)[0]
        x, summary = self.particles.predict(gradient, sigma, dt)
        return self._moments(summary[MEAN].view_as(self._means), self._entries(x))

    def _mean_gradient(
        self, particles: Particles, values: Tensor, partials: Tensor, sigma: Tensor, dt: float
    ) -> tuple[Tensor, Prediction | None]:
        """Minus the drift over a step, for each row or, with entrywise terms, each particle."""
        if not self.field.entrywise:
            return partials, None

        def euler(gradient: Tensor) -> Tensor:
            return self._in_box(particles.predict(gradient, sigma, dt)[0])

        return trapezoid(self.field.drift, self._kinks, euler, values, partials, sigma, dt)

    def _entries(self, x: Tensor) -> Tensor:
        """What the features read: ``x`` in the box, or ``x`` as it is if none will read it."""
        return self._in_box(x) if self.field.entrywise else x

    def _moments(self, means: Tensor, values: Tensor) -> Tensor:
        """Γ = E[X | x, y] and Mₖ = E[φₖ(X) | x, y]: means over the particles of each cell.

        The particles' step has already summed X itself, into ``means``.
        """
        gamma = self.to_box(means)
        if not self.field.entrywise:
            return gamma
        x = values.view(1, *self.shape)
        return torch.cat([gamma, *(feature(x).mean(-1) for feature in self.field.entrywise)])

    def _take_stock(self) -> None:
        self.values = self._entries(self.particles.x)
        self.moments = self._moments(self._means, self.values)
        self.partials = self.field.partials(self.moments)

    def _tag(self, setup: Setup, rng: np.random.Generator) -> Particles:
        problem = self.field.problem
        home = self.field.cells.at(*setup.tags.T)
        self._tag_cells = torch.tensor(home, device=self.field.device)
        values = self.field.start.quantiles(rng.random((len(home), 1)), home)
        start = self.to_unit(torch.tensor(values, device=self.field.device))
        return particles_at(start[None], self.rule, problem.width, False, rng)
