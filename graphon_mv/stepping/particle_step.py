"""One step of many particles in the box [0, 1]: by torch on any device, or compiled."""

import copy
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.loops import Loop
from graphon_mv.native.random_bits import new_key
from graphon_mv.native.tables import Table, vanishes_at_ends
from graphon_mv.native.threads import threads_for
from graphon_mv.stepping import devices
from graphon_mv.stepping.noise.lattice import FETCHED, bucket_count, draw_lattice, table_length
from graphon_mv.stepping.noise.laws import (
    draw_uniforms,
    exponential,
    gaussian,
    torch_generator,
)
from graphon_mv.stepping.particle_loop import (
    BLOCK,
    LOCAL_TIME_LO,
    MEAN,
    VARIANCE,
    additive_scheme,
    constant_scheme,
    general_scheme,
    move_independently,
    move_on_lattice,
    rows_together,
)
from graphon_mv.stepping.particle_schemes import WAY_PARTS
from graphon_mv.stepping.particle_twin import ParticleTwin
from graphon_mv.stepping.walls import WALL_RULES, Step, WallRule, bridge


def particle_step(
    x: Tensor, drift: Tensor, sigma: Tensor, dt: float, noise: tuple[Tensor, Tensor], rule: WallRule
) -> Step:
    """X ← X + b·dt + σ·√dt·Z + ΔL⁻ - ΔL⁺ in [0, 1]. It gives the new X, ΔL⁻ and ΔL⁺.

    ``noise`` holds a normal Z and a unit exponential E for each particle. The wall ``rule`` uses E
    to draw how far the path strayed between the step's ends.
    """
    normal, exponential = noise
    increment = drift * dt + sigma * math.sqrt(dt) * normal
    return rule.step(x, increment, 2 * sigma**2 * dt * exponential, 0.0, 1.0)


def summarise(x: Tensor, summary: Tensor) -> None:
    """Γ(x, y) = E[X | x, y] and Var[X | x, y], as means over the particles of each cell.

    Each row of ``x`` holds one cell's particles. The results go into ``summary``.
    """
    deviations = x - x[:, :1]  # They keep their digits, even where the particles coincide.
    shift = deviations.mean(dim=1).double()
    summary[MEAN] = x[:, 0] + shift
    summary[VARIANCE] = (deviations.square_().mean(dim=1) - shift**2).relu()


class Particles:
    """Rows of particles, each row in one cell, of a box whose ``width`` is scaled to 1.

    Attributes
    ----------
    x : tensor of shape (rows, particles)
    summary : float64 tensor of shape (4, rows)
        Each row's mean, variance, and mean local times at 0 and at 1. A step or `summarise`
        updates it in place.
    """

    def __init__(
        self, x: Tensor, rule: WallRule, width: float, lattice: bool, rng: np.random.Generator
    ) -> None:
        self.x, self.rule, self._width = x.flatten(0, 1), rule, width
        self.summary = x.new_zeros((4, len(self.x)), dtype=torch.float64)
        self._saved = torch.empty_like(self.x), torch.empty_like(self.summary)
        self._lattice, self._generator = lattice, torch_generator(rng, x.device)
        self._drawn: dict[int, tuple[Tensor, Tensor]] = {}
        self._steps = 0

    def advance(self, gradient: Tensor, sigma: Tensor, dt: float) -> None:
        """Take a step of dX = -``gradient`` dt + σ dB + dL⁻ - dL⁺, in the box's own units.

        ``sigma`` has one value for each row, in any shape, and ``gradient`` one for each row or
        for each particle.
        """
        drift = (gradient.reshape(len(self.x), -1) / -self._width).to(self.x.dtype)
        level = (sigma.reshape(-1, 1) / self._width).to(self.x.dtype)
        self.take(particle_step(self.x, drift, level, dt, self.noise(), self.rule))

    def noise(self) -> tuple[Tensor, Tensor]:
        """The normals and exponentials of the next step on tensors."""
        if self._steps not in self._drawn:
            self._drawn.clear()
            if self._lattice:
                v = draw_lattice(self.x, self._generator)
            else:
                v = draw_uniforms((1 + self.rule.uses_spread, *self.x.shape), self._generator)
            self._drawn[self._steps] = gaussian(v[0]), exponential(v[-1])
        return self._drawn[self._steps]

    def take(self, step: Step) -> None:
        """Take a step that was computed on `noise`."""
        end, push_up, push_down = step
        self.x.copy_(end)
        summarise(self.x, self.summary)
        self.summary[LOCAL_TIME_LO:] += torch.stack([push_up.mean(dim=1), push_down.mean(dim=1)])
        self._steps += 1

    def twin(self) -> Self:
        """A copy for a trial step, which gets the noise that the next true step will."""
        twin = copy.copy(self)
        twin.x, twin.summary = self.x.clone(), self.summary.clone()
        return twin

    def save(self) -> None:
        """Keep a copy of ``x`` and ``summary`` for `restore`."""
        self._saved[0].copy_(self.x)
        self._saved[1].copy_(self.summary)

    def restore(self) -> None:
        """Go back to the last `save`. The steps from there get fresh noise."""
        self.x.copy_(self._saved[0])
        self.summary.copy_(self._saved[1])


def particles_at(
    x: Tensor, rule: WallRule, width: float, lattice: bool, rng: np.random.Generator
) -> Particles:
    """Particles that start at ``x``, of shape (replicas, cells, particles), and move in it."""
    kind = CompiledParticles if devices.has_loops(x.device) else Particles
    return kind(x, rule, width, lattice, rng)


class CompiledParticles(Particles):
    """Particles that the compiled loops move."""

    def __init__(
        self, x: Tensor, rule: WallRule, width: float, lattice: bool, rng: np.random.Generator
    ) -> None:
        self._key = new_key(rng)
        super().__init__(x, rule, width, lattice, rng)
        task = move_on_lattice if lattice else move_independently
        (_, cells, particles), threads = x.shape, threads_for(x.numel())
        groups = -(-len(self.x) // rows_together(particles))
        layout = self._key, len(self.x), particles, cells if lattice else None

        @cache
        def loop(rule: WallRule, scheme: Any) -> Loop:
            loss = (1e-3 + 8e-8 * x.numel()) * (1 if scheme is constant_scheme else 3)  # Measured.
            twin = ParticleTwin(rule, scheme, *layout)
            return Loop(task, (rule.step, scheme), threads, groups, twin, loss)

        self._loop, space = loop, loop(rule, constant_scheme).working_space
        noise = space(2, BLOCK, dtype=torch.float32)
        self._rest: tuple[Any, ...] = (noise,)
        if lattice:
            self._rest = (
                cells,
                noise,
                np.zeros((len(noise), table_length(cells, particles)), dtype=np.uint64),
                space(1, dtype=torch.int64),
                space(particles, dtype=torch.uint32),
                space(bucket_count(particles), dtype=torch.uint32),
                space(FETCHED, dtype=torch.uint64),
            )

    def advance(self, gradient: Tensor, sigma: Tensor, dt: float) -> None:
        self._run(self.rule, constant_scheme, gradient, sigma, dt, None)

    def advance_on_tables(
        self,
        gradient: Tensor,
        sigma: Tensor,
        dt: float,
        tables: Sequence[Table],
        layers: Array,
        kept: tuple[int, int],
    ) -> Tensor:
        """`advance` float32 particles, with ``tables`` of more drift, b·dt, and perhaps of σ²·dt.

        ``layers`` at kinks have shape (kinks, 3, rows). It gives the way of the first ``kept``
        (rows, particles).
        """
        ways, rule = np.empty((WAY_PARTS, *kept), dtype=np.float32), self.rule
        scheme = general_scheme if len(tables) > 1 else additive_scheme
        if scheme is general_scheme and rule.step is bridge and vanishes_at_ends(tables[1]):
            rule = WALL_RULES["projection"]  # The bridge is no more than that at noiseless walls.
        self._run(rule, scheme, gradient, sigma, dt, (tables[0], tables[-1], ways, layers))
        return torch.from_numpy(ways)

    def _run(
        self, rule: WallRule, scheme: Any, gradient: Tensor, sigma: Tensor, dt: float, tables: Any
    ) -> None:
        state = self.x.numpy(), self.summary.numpy()
        given = gradient.numpy().ravel().reshape(len(self.x), -1), sigma.numpy().ravel()
        scales = dt / self._width, math.sqrt(dt) / self._width
        settings = self._steps, self._key, rule.uses_spread, *self._rest
        self._loop(rule, scheme)((*state, *given, *scales), tables, *settings)
        self._steps += 1
