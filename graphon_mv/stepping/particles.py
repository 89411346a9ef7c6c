"""One step of many particles in the box [0, 1]: compiled, or by torch on any device."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.stepping import devices
from graphon_mv.stepping.bits import new_key
from graphon_mv.stepping.lattice import bucket_count, draw_lattice, table_length
from graphon_mv.stepping.noise import (
    draw_uniforms,
    exponential,
    gaussian,
    gaussian_pair,
    torch_generator,
)
from graphon_mv.stepping.particle_kernel import BLOCK, move_independently, move_on_lattice
from graphon_mv.stepping.threads import Kernel
from graphon_mv.stepping.walls import WallRule


class Particles(ABC):
    """Rows of particles, each row in one cell.

    Attributes
    ----------
    x : tensor of shape (rows, particles)
    summary : float64 tensor of shape (4, rows)
        Each row's mean, variance, and mean local times at 0 and at 1.
    """

    def __init__(self, x: Tensor, rule: WallRule) -> None:
        self.x, self.rule = x.flatten(0, 1), rule
        self.summary = x.new_zeros((4, len(self.x)), dtype=torch.float64)
        self.summarise(self.x, self.summary)
        self._steps = 0

    def advance(self, drift: Tensor, scale: Tensor) -> None:
        """Step with b·dt = ``drift``, of shape (rows, 1) or like x, and σ·√dt = ``scale``."""
        self._move(self.x, self.summary, drift.to(self.x.dtype), scale.to(self.x.dtype))
        self._steps += 1

    def predict(self, drift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The ``x`` and ``summary`` that `advance` would give, on the noise that it will use."""
        x, summary = self.x.clone(), self.summary.clone()
        self._move(x, summary, drift.to(x.dtype), scale.to(x.dtype))
        return x, summary

    def summarise(self, x: Tensor, summary: Tensor) -> None:
        """Write the mean and the variance of each row."""
        centre = x[:, :1]  # Deviations keep their digits, even where the particles coincide.
        shift = (x - centre).mean(dim=1).double()
        summary[0] = centre[:, 0] + shift
        summary[1] = ((x - centre).square_().mean(dim=1) - shift**2).relu()

    @abstractmethod
    def _move(self, x: Tensor, summary: Tensor, drift: Tensor, scale: Tensor) -> None:
        """Update ``x`` and ``summary`` in place, with the noise of the current step."""


def particles_at(x: Tensor, rule: WallRule, lattice: bool, rng: np.random.Generator) -> Particles:
    """Particles that start at ``x``, of shape (replicas, cells, particles), and move in it."""
    return (_Compiled if devices.has_kernels(x.device) else _OnTensors)(x, rule, lattice, rng)


class _Compiled(Particles):
    def __init__(self, x: Tensor, rule: WallRule, lattice: bool, rng: np.random.Generator) -> None:
        super().__init__(x, rule)
        self._key = new_key(rng)
        task = move_on_lattice if lattice else move_independently
        self._kernel = Kernel(task, (rule.step, gaussian_pair), x.dtype, x.numel())
        _, cells, particles = x.shape
        space = self._kernel.working_space
        noise = space(2, BLOCK, dtype=np.float32)
        self._rest: tuple[Any, ...] = rule.uses_spread, noise, space(BLOCK, dtype=np.uint32)
        if lattice:
            tables = np.zeros((len(noise), 2 * table_length(cells, particles)), dtype=np.float32)
            sorting = (
                space(size, dtype=np.uint32) for size in (particles, bucket_count(particles))
            )
            self._rest = cells, noise, tables, *sorting

    def _move(self, x: Tensor, summary: Tensor, drift: Tensor, scale: Tensor) -> None:
        arrays = x.numpy(), summary.numpy(), drift.contiguous().numpy(), scale.contiguous().numpy()
        self._kernel(*arrays, self._key, self._steps, *self._rest)


class _OnTensors(Particles):
    def __init__(self, x: Tensor, rule: WallRule, lattice: bool, rng: np.random.Generator) -> None:
        super().__init__(x, rule)
        self._lattice, self._generator = lattice, torch_generator(rng, x.device)
        self._drawn_for = -1

    def _move(self, x: Tensor, summary: Tensor, drift: Tensor, scale: Tensor) -> None:
        if self._drawn_for != self._steps:
            self._drawn_for = self._steps
            if self._lattice:
                v = draw_lattice(x, self._generator)
            else:
                v = draw_uniforms((1 + self.rule.uses_spread, *x.shape), self._generator)
            self._normal, self._exponential = gaussian(v[0]), exponential(v[-1])
        scale = scale[:, None]
        end, push_up, push_down = self.rule.step(
            x, drift + scale * self._normal, 2 * scale**2 * self._exponential, 0.0, 1.0
        )
        x.copy_(end)
        self.summarise(x, summary)
        summary[2:] += torch.stack([push_up.mean(dim=1), push_down.mean(dim=1)])
