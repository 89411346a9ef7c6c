"""Particles for dX = (b - DR(Γ)) dt + σ dB + dL⁻ - dL⁺, where Γ is each replica's own mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.direct_step import direct_step
from graphon_mv.limit.particles.entrywise import SlopeTable
from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.particles.implicit import solve_forces
from graphon_mv.limit.particles.interpolation import Interpolation
from graphon_mv.limit.particles.kinks import thin_layers
from graphon_mv.limit.particles.start import stratified_start
from graphon_mv.limit.schedule import Schedule
from graphon_mv.native.tables import values_at
from graphon_mv.objectives.features import Feature
from graphon_mv.stepping.particle_loop import MEAN, VARIANCE
from graphon_mv.stepping.particle_step import CompiledParticles, Particles, particles_at, summarise
from graphon_mv.stepping.walls import WallRule

#: A step more than this many times as long as the last does not extrapolate from it. It is above 2,
#: so that a step may double without the cost of a trial step.
_LONGEST_EXTRAPOLATION = 2.5
#: The particles of the first replica whose ways are judged: about this many in all, which take a
#: tenth of a large step's time, and within these bounds in each cell.
_WITNESSES, _WITNESSES_A_CELL = 4096, (8, 512)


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
    #: If the entry is read: the drift over the box, where it jumps, and its fit for the loop.
    table: SlopeTable | None = None
    kinks: Sequence[float] = ()
    interpolation: Interpolation | None = None

    @property
    def rows(self) -> int:
        """There is a row of particles for each cell of each replica."""
        return self.replicas * self.field.cells.count

    @property
    def has_tables(self) -> bool:
        """Whether the compiled loop reads the drift and σ from polynomials."""
        fits = self.interpolation is not None and self.interpolation.fits
        return fits and self.dtype == torch.float32

    @property
    def is_rough(self) -> bool:
        """Whether the drift or σ has been seen to jump, or to have a kink, inside the box."""
        return bool(self.kinks) or not (self.interpolation is None or self.interpolation.is_smooth)

    @property
    def cost(self) -> int:
        """The time of one particle's step, as measured against that of a step with plain forces."""
        if self.table is None:
            return 1
        if self.has_tables:
            return 2 if self.field.is_separable else 4
        return 60 if self.field.problem.diffusion.depends_on_entry else 15

    @property
    def seconds(self) -> tuple[float, float]:
        """A step's overhead and its time for each particle, as measured on one core."""
        problem = self.field.problem
        calls = sum(not function.is_local for function in problem.coefficients)
        calls += problem.diffusion.depends_on_graphon and not problem.diffusion.depends_on_entry
        return 1.2e-4 * (1 if self.table is None else 3) + 7e-4 * calls, 1.6e-9 * self.cost


class Step(NamedTuple):
    """Where a step began, and what it assumed on the way."""

    #: Mₖ and DₖF at its start.
    moments: Tensor
    partials: Tensor
    #: What moved the particles, and the way of a few of them if the entry is read.
    assumed: Frozen
    way: Tensor | None
    #: For an implicit step, whether its equation was solved.
    is_solved: bool | None = None


class ParticleSystem:
    """Independent replicas of the particle system. Particles are held relative to the box.

    Attributes
    ----------
    moments, partials : tensors of shape (features, replicas, cells)
        Mₖ = E[φₖ(X)] and DₖF(M) at the current time. Moments that no force reads are left at 0.
    needs_scan : bool
        Whether the next step is to scan the user's functions again.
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
        self.setup, self.schedule, self.needs_scan = setup, setup.schedule, True
        self.shape = setup.replicas, self.field.cells.count, particles
        each = int(np.clip(_WITNESSES // self.shape[1], *_WITNESSES_A_CELL))
        self._witnesses = self.shape[1], min(each, particles)
        for_start, for_noise, for_tags = rng.spawn(3)
        start = torch.from_numpy(stratified_start(self.field, self.shape, for_start))
        start = self.to_unit(start).to(self.field.device)
        x = start.to(setup.dtype).expand(self.shape).contiguous()
        self.particles = particles_at(
            x, self.rule, self.field.problem.width, setup.lattice, for_noise
        )
        summarise(start.expand(*self.shape[:2], -1).flatten(0, 1), self.particles.summary)
        self.tagged = self._tag(setup, for_tags) if len(setup.tags) else None
        self._groups = [self.particles] + ([] if self.tagged is None else [self.tagged])
        self.last: Step | None = None
        self._unread = start.new_zeros((len(self.field.entrywise), *self.shape[:2]))
        self._take_stock()
        self._sigma = self.field.sigma(0, self.moments[0])

    def to_unit(self, values: Tensor) -> Tensor:
        """From the box to [0, 1]."""
        return (values - self.field.problem.box[0]) / self.field.problem.width

    def typical(self, count: int) -> Tensor:
        """Up to ``count`` entries from the law of each cell, in the first replica."""
        return self.field.to_box(self.particles.x[: self.shape[1], :count].double())

    def statistic(self, row: int) -> Tensor:
        """A row of the particles' summary, of shape (replicas, cells), in the box's units."""
        return self.particles.summary[row].view(self.shape[:2]) * self.field.problem.width ** (
            2 if row == VARIANCE else 1
        )

    def mean_of(self, feature: Feature) -> Tensor:
        """E φ(X) in each cell of each replica, for any feature."""
        if feature in self.field.features[: 1 if self.field.is_separable else None]:
            return self.moments[self.field.features.index(feature)]
        return feature(self.field.to_box(self.particles.x.double())).view(self.shape).mean(-1)

    def step_to(self, end: float, implicit: bool = False) -> Step:
        """Take a step that crosses no break of the schedule. It is of second order in time."""
        dt, last, is_solved = end - self.time, self.last, None
        if implicit and last is not None:
            weight = (dt + last.assumed.dt) / (2 * dt + last.assumed.dt)
            gamma = self._gamma_towards(last.moments, -dt / (2 * last.assumed.dt))
            frozen = self.frozen_until(end, last.assumed.partials, gamma)
            given = frozen.partials, weight, dt, self.particles.x.dtype
            partials, is_solved = solve_forces(self.field, partial(self._landing, frozen), *given)
            frozen = replace(frozen, partials=partials)
        else:
            frozen = self._at_mid_step(end)
        way = self._advance(self.particles, frozen)
        if self.tagged is not None:
            self._advance(self.tagged, frozen.for_tags(self._tag_cells))
        self.last, self.time = Step(self.moments, self.partials, frozen, way, is_solved), end
        self._take_stock()
        if implicit and last is not None:
            # DₖF(M) would multiply the solver's last error by the stiffness.
            self.partials = last.assumed.partials.lerp(frozen.partials, 1 / weight)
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

    def frozen_until(self, end: float, partials: Tensor, gamma: Tensor) -> Frozen:
        """The step to ``end`` with these forces and this Γ, and σ's root mean square over it."""
        diffusion, sigma, dt = self.field.problem.diffusion, self._sigma, end - self.time
        if diffusion.depends_on_time and not diffusion.depends_on_entry:
            sigma = self.schedule.mean_square(self.field, self.time, end, gamma).sqrt()
        return Frozen(self.field, self.time + dt / 2, dt, gamma, partials, sigma)

    def _at_mid_step(self, end: float) -> Frozen:
        """The mean field half a step ahead: extrapolated from the last step, or by a trial step."""
        dt, last = end - self.time, self.last
        if last is not None and dt <= _LONGEST_EXTRAPOLATION * last.assumed.dt:
            moments, partials, weight = last.moments, last.partials, -dt / (2 * last.assumed.dt)
        else:
            now = self.frozen_until(end, self.partials, self.moments[0])
            moments = self._landing(now, self.partials)
            partials, weight = self.field.partials(moments), 0.5
        gamma = self._gamma_towards(moments, weight)
        forces = partials if partials is self.partials else self.partials.lerp(partials, weight)
        return self.frozen_until(end, forces, gamma)

    def _gamma_towards(self, moments: Tensor, weight: float) -> Tensor:
        """The Γ at ``weight`` on the line from here to ``moments``, if anything will read it."""
        if self.field.drift.is_gradient and not self.field.problem.diffusion.depends_on_time:
            return self.moments[0]
        return self.moments[0].lerp(moments[0], weight).clamp_(*self.field.problem.box)

    def _landing(self, frozen: Frozen, partials: Tensor) -> Tensor:
        """The moments at which a step with these forces would land."""
        trial = self.particles.twin()
        self._advance(trial, replace(frozen, partials=partials))
        return self._moments(trial)

    def _advance(self, particles: Particles, frozen: Frozen) -> Tensor | None:
        problem, setup = self.field.problem, self.setup
        if not (self.field.entrywise or problem.coefficients):
            particles.advance(frozen.partials, frozen.sigma, frozen.dt)
            return None
        scans = self._scan(frozen)
        kinks = () if problem.diffusion.depends_on_entry else setup.kinks
        fit = setup.interpolation if setup.has_tables and frozen.homes is None else None
        if fit and (tables := fit.tables(frozen, scans)):
            assert isinstance(particles, CompiledParticles)
            forces, scale = frozen.partials[0], frozen.dt / problem.width

            def pull_at(x: Array) -> Array:
                return values_at(tables[0], x) - scale * forces.numpy().reshape(-1, 1)

            layers = thin_layers(kinks, frozen, pull_at).astype(np.float32)
            given = forces, frozen.sigma, frozen.dt, tables, layers
            return particles.advance_on_tables(*given, self._witnesses)
        return self._witnessed(direct_step(particles, frozen, kinks))

    def _scan(self, frozen: Frozen) -> dict[str, Array]:
        """The user's functions across the box, if a scan is due."""
        if not self.needs_scan or self.setup.table is None:
            return {}
        self.needs_scan = False
        self.setup.table.scan(frozen)
        return self.setup.table.scans

    def _witnessed(self, way: Sequence[Tensor]) -> Tensor:
        rows, kept = self._witnesses
        return torch.stack([part[:rows, :kept] for part in way])

    def _moments(self, particles: Particles) -> Tensor:
        """Γ = E[X | x, y] and Mₖ = E[φₖ(X) | x, y]: means over the particles of each cell.

        The particles' step has already summed X itself.
        """
        field = self.field
        gamma = field.to_box(particles.summary[MEAN].view(1, *self.shape[:2]))
        if not field.entrywise:
            return gamma
        if field.is_separable:
            return torch.cat([gamma, self._unread])
        x = field.to_box(particles.x).view(1, *self.shape)
        return torch.cat([gamma, *(feature(x).mean(-1) for feature in field.entrywise)])

    def _take_stock(self) -> None:
        self.moments = self._moments(self.particles)
        if self.last is None or self.field.drift.objective is not None:
            self.partials = self.field.partials(self.moments)

    def _tag(self, setup: Setup, rng: np.random.Generator) -> Particles:
        problem = self.field.problem
        home = self.field.cells.at(*setup.tags.T)
        self._tag_cells = torch.tensor(home, device=self.field.device)
        values = self.field.start.quantiles(rng.random((len(home), 1)), home)
        start = self.to_unit(torch.tensor(values, device=self.field.device))
        return particles_at(start[None], self.rule, problem.width, False, rng)
