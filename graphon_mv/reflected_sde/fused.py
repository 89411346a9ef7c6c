"""Euler's method on the CPU, where a compiled loop takes the steps that are not recorded."""

import math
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
from graphon_mv.reflected_sde.euler_loop import BLOCK
from graphon_mv.reflected_sde.state_dependent_noise import Coefficient, without_rounding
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

        self._step = loop(euler_loop.move, box.wall_step, 8e-4 + 8e-8 * size)  # Measured losses.
        # These read no rule, so one stands for all, and they are compiled once.
        self._draw = loop(euler_loop.draw, projection, 3e-4 + 3e-8 * size)
        self._locate = loop(euler_loop.locate, projection, 5e-4 + 4e-8 * size)
        noise = self._step.working_space(2, BLOCK, dtype=torch.float32)
        self._layout = size, key, uses_spread, box.flat_walls(BLOCK), noise
        # Forward-mode autograd sets no flag on a tensor, but makes this a view while it is on.
        self._fuses = self._increments is None and forward_ad.unpack_dual(self.y).primal is self.y
        self._is_calm, self._side = True, 0
        # glibc keeps free memory up to twice the largest block, below 32 MB, that it has seen
        # freed. Without this one, the temporaries of f and g can fault in afresh on every step.
        torch.empty(min(8 * self.y.nbytes, 30 * 2**20), dtype=torch.uint8, device="cpu")

        has_remainder = self._fuses and self.y.dtype == torch.float32
        self._remainders = [torch.zeros_like(self.y), torch.empty_like(self.y)] * has_remainder
        self._totals = self.local_times, [total.clone() for total in self.local_times]
        self._settings = (
            _addresses(self._remainders),
            tuple(map(_addresses, self._totals)),
            (box.rule.most_noise, box.scale, torch.finfo(self.y.dtype).eps),
            np.float32(0) if box.rule_dtype == torch.float32 else 0.0,
            self._layout,
        )

    def _noise(self) -> tuple[Tensor, Tensor]:
        z, e = self.y.new_empty(self.y.shape), self.y.new_empty(self.y.shape)
        self._draw(z.data_ptr(), e.data_ptr(), self._steps, self._layout)
        return z, e

    def _advance(self, now: Tensor, drift: Tensor, diffusion: Tensor, end: float) -> None:
        if self._fuses:
            recorded = drift.requires_grad or diffusion.requires_grad or self.y.requires_grad
            self._fuses = not (recorded and torch.is_grad_enabled())
        if self._fuses:
            drift, diffusion = drift.contiguous(), diffusion.contiguous()
            at_now = partial(self._coefficients.diffusion, now)
            g = None if self._clips or self._is_additive(at_now, self.y, diffusion) else at_now
            # The loop tells whether a step needed a closer look, which tensors then take.
            if self._is_calm and self._try(drift, diffusion, g, end, checked=False):
                return
            stop = self._end_of_piece(drift, diffusion, end)
            self._fuses = self._try(drift, diffusion, g, stop, checked=True)
            self._is_calm &= stop == end
        if not self._fuses:  # If the step is not finite, this says why.
            super()._advance(now, drift, diffusion, end)

    def _try(
        self, drift: Tensor, diffusion: Tensor, g: Coefficient | None, end: float, checked: bool
    ) -> bool:
        """Step to ``end``, unless that is not finite, or is in doubt and not ``checked``."""
        y, dt, step, on_wall = self.y, end - self.t, self._steps, 0
        given, new = (y.data_ptr(), drift.data_ptr(), diffusion.data_ptr()), torch.empty_like(y)
        if g is not None and self._locate(*given, new.data_ptr(), dt, step, self._layout):
            there = g(new)
            there = (without_rounding(g, self._box, new, there) if checked else there).contiguous()
            on_wall, new = there.data_ptr(), torch.empty_like(y)
        doubts = self._step(*given, on_wall, new.data_ptr(), dt, step, self._side, *self._settings)
        self._is_calm = doubts == 0
        if doubts and (math.isnan(doubts) or not checked):
            return False
        self.y, self.t, self._steps, self._side = new, end, step + 1, 1 - self._side
        self.local_times = self._totals[self._side]
        return True


def _addresses(pair: list[Tensor]) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() for tensor in pair) or (0, 0)
