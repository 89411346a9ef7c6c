"""Euler's method on the CPU, where a compiled loop takes the steps that are not recorded."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from graphon_mv.native.loops import Loop
from graphon_mv.native.random_bits import new_key
from graphon_mv.native.threads import threads_for
from graphon_mv.reflected_sde import euler_loop
from graphon_mv.reflected_sde.euler import ReflectedEuler
from graphon_mv.reflected_sde.euler_loop import BLOCK, GIVEN
from graphon_mv.reflected_sde.state_dependent_noise import without_rounding
from graphon_mv.reflected_sde.wall_noise import FLAT, UNKNOWN
from graphon_mv.stepping.noise.draws import Draws, streams
from graphon_mv.stepping.noise.laws import fill_gaussian
from graphon_mv.stepping.walls import projection


class FusedEuler(ReflectedEuler):
    """From the first step that the loop cannot take, tensors go on with the loop's noise.

    So a seed gives one path, to rounding, with autograd and without.
    """

    def __init__(self, *arguments: Any, rng: np.random.Generator, **options: Any) -> None:
        super().__init__(*arguments, rng=rng, **options)
        self.y, box, size = self.y.contiguous(), self._box, self.y.numel()
        key, blocks, uses_spread = new_key(rng), -(-size // BLOCK), box.rule.uses_spread
        draws = Draws(fill_gaussian, key, blocks, min(size, BLOCK), streams(True, uses_spread))

        def loop(task: Any, rule: Any, loss: float) -> Loop:
            twin = partial(task, rule, draws, 0, 0)
            return Loop(task, (rule, fill_gaussian), threads_for(size), blocks, twin, loss)

        self._move_loop = loop(euler_loop.move, box.wall_step, 8e-4 + 8e-8 * size)  # Measured.
        # This reads no rule, so one stands for all, and it is compiled once.
        self._draw = loop(euler_loop.draw, projection, 3e-4 + 3e-8 * size)
        noise = self._move_loop.working_space(2, BLOCK, dtype=torch.float32)
        self._layout = size, key, uses_spread, box.flat_walls(BLOCK), noise
        # Forward-mode autograd sets no flag on a tensor, but makes this a view while it is on.
        self._fuses = self._increments is None and forward_ad.unpack_dual(self.y).primal is self.y
        self._is_calm, self._blanks = True, _blanks(self.y)

        self._remainders = self.y.new_empty(0)  # Until the loop asks for them.
        shape = 2, len(self.local_times) * self._fuses, *self.y.shape
        self._totals = self.y.new_zeros(shape, dtype=torch.float64)
        self._sides = [list(map(torch.from_numpy, side)) for side in self._totals.numpy()]
        self._settings = (
            self._totals.data_ptr(),
            box.scale,
            np.float32(0) if box.rule_dtype == torch.float32 else 0.0,
            self._layout,
        )

    def _noise(self) -> tuple[Tensor, Tensor]:
        z, e = self.y.new_empty(self.y.shape), self.y.new_empty(self.y.shape)
        self._draw(z.data_ptr(), e.data_ptr(), self._steps, self._layout)
        return z, e

    def _advance(self, now: Tensor, drift: Tensor, diffusion: Tensor, end: float) -> None:
        if drift.requires_grad or diffusion.requires_grad or self.y.requires_grad:
            self._fuses &= not torch.is_grad_enabled()
        if self._fuses:
            drift, diffusion = drift.contiguous(), diffusion.contiguous()
            # The loop tells whether a step needed a closer look, which tensors then take.
            if self._is_calm and self._try(now, drift, diffusion, end, checked=False):
                return
            stop = self._end_of_piece(drift, diffusion, end)
            if not len(self._remainders) and self._needs_remainder(diffusion, stop - self.t):
                self._remainders = self.y.new_zeros(2, self.y.numel())
            self._fuses = self._try(now, drift, diffusion, stop, checked=True)
            self._is_calm &= stop == end
        if not self._fuses:  # If the step is not finite, this says why.
            super()._advance(now, drift, diffusion, end)

    def _try(
        self, now: Tensor, drift: Tensor, diffusion: Tensor, end: float, checked: bool
    ) -> bool:
        """Step to ``end``, unless that is not finite, or is in doubt and not ``checked``."""
        y, new, dt, step = self.y, next(self._blanks), end - self.t, self._steps
        known, most_noise = self._wall_noise, math.inf if checked else self._box.rule.most_noise
        tensors = y.data_ptr(), drift.data_ptr(), diffusion.data_ptr(), new.data_ptr()
        remainders = self._remainders.data_ptr()
        given = *tensors, dt, step, most_noise, known.floor, remainders, *self._settings
        kind = FLAT if self._clips else known.kind(step)
        if kind == UNKNOWN or 0 < (doubts := self._move_loop(kind, 0, *given)) < math.inf:
            moved = next(self._blanks)
            if 0 < (doubts := self._move_loop(UNKNOWN, moved.data_ptr(), *given)) < math.inf:
                g = partial(self._coefficients.diffusion, now)
                there = known.call(g, moved, diffusion, step)
                there = without_rounding(g, self._box, moved, there) if checked else there
                there = there.contiguous()
                doubts = self._move_loop(GIVEN, there.data_ptr(), *given)
        self._is_calm = doubts == 0
        if doubts and (math.isnan(doubts) or not checked):
            return False
        self.y, self.t, self._steps = new, end, step + 1
        self.local_times = self._sides[1 - step % 2]
        return True


def _blanks(like: Tensor) -> Iterator[Tensor]:
    """New tensors. Small ones cost half as much if many are made at once."""
    count, shape, maker = min(2**15 // like.numel(), 64), like.shape, like.new_empty(0)
    while True:
        batch = list(maker.new_empty(count, *shape)) if count > 1 else [maker.new_empty(shape)]
        while batch:
            yield batch.pop()
