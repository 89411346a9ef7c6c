"""Euler's method between walls, on tensors that autograd can follow."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.reflected_sde.state_dependent_noise import (
    Coefficient,
    noise_at_walls,
    step_beside_wall,
    with_finite_slope,
)
from graphon_mv.reflected_sde.torchsde_protocol import Coefficients
from graphon_mv.reflected_sde.wall_noise import UNKNOWN, WallNoise, assumed_noise
from graphon_mv.reflected_sde.walls import Box, Index, is_near, lost_to_rounding, nearer_wall
from graphon_mv.stepping.noise.brownian import Increments
from graphon_mv.stepping.noise.laws import (
    draw_uniforms,
    exponential,
    gaussian,
    torch_generator,
)
from graphon_mv.stepping.rounding import is_dithered
from graphon_mv.stepping.walls import projection
from graphon_mv.tensors import widest_dtype

#: If the noise stops between two reviews, at most half this many units in the last place are lost.
_STEPS_PER_REVIEW = 16


class ReflectedEuler:
    """The state ``y`` at time ``t``, and its ``local_times`` L⁻ and L⁺ in float64 if wanted."""

    def __init__(
        self,
        coefficients: Coefficients,
        box: Box,
        y0: Tensor,
        t0: float,
        *,
        increments: Increments | None,
        rng: np.random.Generator,
        longest_step: float,
        local_times: bool,
    ) -> None:
        self.y, self.t = box.admit(y0), t0
        widest = widest_dtype(y0.device)
        self.local_times = [y0.new_zeros(y0.shape, dtype=widest) for _ in range(2 * local_times)]
        self._coefficients, self._box, self._increments = coefficients, box, increments
        self._generator, self._clips = torch_generator(rng, y0.device), box.rule.step is projection
        #: What float32 has rounded off the state, as in Kahan's summation, while that matters.
        self._remainder: Tensor | None = None
        self._steps = 0
        self._wall_noise = WallNoise(box, longest_step, coefficients.noise_reads_time)

    def step(self, now: Tensor, end: float) -> None:
        """One step from ``now``, which is ``t`` as f and g see it, in the wall rule's pieces."""
        if self._wall_noise.watched:
            self._wall_noise.watch(partial(self._coefficients.diffusion, now), self._steps)
        while self.t < end:
            self._advance(now, *self._coefficients.both(now, self.y), end)
            now = now.new_tensor(self.t) if self.t < end else now

    def _advance(self, now: Tensor, drift: Tensor, diffusion: Tensor, end: float) -> None:
        """The next piece of a step to ``end``."""
        y, box, g = self.y, self._box, partial(self._coefficients.diffusion, now)
        if (drift.requires_grad or diffusion.requires_grad) and box.on_wall(y.detach()).any():
            drift = with_finite_slope(partial(self._coefficients.drift, now), box, y, drift)
            diffusion = with_finite_slope(g, box, y, diffusion)
        stop = self._end_of_piece(drift, diffusion, end)
        if self._steps % _STEPS_PER_REVIEW == 0:
            if not self._needs_remainder(diffusion, stop - self.t):
                self._remainder = None
            elif self._remainder is None:
                self._remainder = torch.zeros_like(y)
        self._move(drift, diffusion, g, stop)

    def _noise(self) -> tuple[Tensor, Tensor]:
        """A normal and an exponential for each entry."""
        first, second = draw_uniforms((2, *self.y.shape), self._generator)
        return gaussian(first).to(self.y.dtype), exponential(second).to(self.y.dtype)

    def _end_of_piece(self, drift: Tensor, diffusion: Tensor, end: float) -> float:
        # The slack keeps float32's rounding of the coefficients from adding a piece.
        pieces = self._box.pieces(drift, diffusion, (end - self.t) * (1 - 1e-6))
        stop = end if pieces == 1 else self.t + (end - self.t) / pieces
        if stop == self.t:
            raise ValueError(
                f"At t = {self.t:g} the sde needs steps too short for the clock to count. Start "
                "ts nearer to 0, widen the box, or use scheme='mirror'."
            )
        return stop

    def _needs_remainder(self, diffusion: Tensor, dt: float) -> bool:
        """Whether some entry has too little noise to make float32's rounding errors cancel."""
        if self.y.dtype != torch.float32:
            return False
        noise, size = diffusion.detach().abs() * math.sqrt(dt), self.y.detach().abs()
        return not is_dithered(noise, size, self.y.dtype).all()

    def _move(self, drift: Tensor, diffusion: Tensor, g: Coefficient, end: float) -> None:
        """Y ← rule(Y + f·dt + g·ΔB)."""
        dt, x, box, (normal, extremes) = end - self.t, self.y, self._box, self._noise()
        if self._increments is None:
            noise = diffusion * (normal * math.sqrt(dt))
        else:
            noise = diffusion * self._increments.between(self.t, end)
        increment = torch.add(noise, drift, alpha=dt)
        if self._remainder is not None:
            increment.add_(self._remainder)
        y = x + increment
        if _non_finite_entry(y):  # Checked before a wall can hide it.
            _refuse_non_finite(self.t, drift=drift, diffusion=diffusion, state=y)
        if self._remainder is not None:
            self._remainder = (x.detach() - y.detach()).add_(increment.detach())
        extremes = extremes * (2 * dt * box.rule.uses_spread)
        with torch.no_grad():
            # A wall without noise cuts g·ΔB on both sides, so then both directions count.
            reach = increment.abs() if self._clips else noise.abs() + (drift * dt).abs()
            spread = diffusion.square().mul_(extremes)
            near = is_near(x, reach, spread, box.lo, box.hi).nonzero(as_tuple=True)
        if len(near[0]):
            start, increment, here = x[near], increment[near], diffusion[near]
            if self._clips or self._wall_noise.lets_freeze(here, self._steps):
                variance = here.square()
            else:
                pull, lo = drift[near] * dt, box.lo[near]
                wall = nearer_wall((start + pull).detach(), lo, box.hi[near])
                there = self._on_walls(g, diffusion, near, wall, here, dt)
                start, increment, variance = step_beside_wall(
                    start, increment, pull, noise[near], here, there, wall, lo
                )
            self._reflect(y, near, start, increment, variance * extremes[near])
        self.y, self.t, self._steps = y, end, self._steps + 1

    def _on_walls(
        self, g: Coefficient, diffusion: Tensor, near: Index, wall: Tensor, here: Tensor, dt: float
    ) -> Tensor:
        """g on the ``wall`` of each entry ``near`` one, at which it is ``here``."""
        known = self._wall_noise
        if (kind := known.kind(self._steps)) != UNKNOWN:
            given = self.y.detach()[near], here, wall, self._box.lo[near], known.floor
            there, is_wrong = assumed_noise(kind, *given)
            if not is_wrong.any():
                return there
        moved = self.y.index_put(near, wall)
        level = known.call(g, moved, diffusion, self._steps)
        return noise_at_walls(g, self._box, moved, level, near, here, dt)

    def _reflect(
        self, y: Tensor, near: Index, x: Tensor, increment: Tensor, spread: Tensor
    ) -> None:
        """Write the wall rule's step into the entries ``near`` of ``y``."""
        end, up, down = self._box.step(near, x, increment, spread)
        y[near] = end.to(y.dtype)
        if where := _non_finite_entry(y):
            raise ValueError(
                f"At t = {self.t:g} a step of sde overflows {y.dtype} at a wall, in entry "
                f"{where}. Lower dt, or rescale the state."
            )
        if self._remainder is not None:
            lost = lost_to_rounding(x, y[near], increment, up - down)
            self._remainder[near] = lost.detach().to(y.dtype)
        for total, push in zip(self.local_times, (up, down), strict=False):
            total.index_put_(near, push.to(total.dtype), accumulate=True)


def _non_finite_entry(values: Tensor) -> tuple[int, ...] | None:
    if math.isfinite(values.detach().sum()):  # Far quicker than a search, but it can overflow.
        return None
    bad = (~values.isfinite()).nonzero()
    return tuple(bad[0].tolist()) if len(bad) else None


def _refuse_non_finite(t: float, **suspects: Tensor) -> None:
    for name, values in suspects.items():
        if where := _non_finite_entry(values):
            raise ValueError(
                f"The {name} of sde turned {values[where].item():g} at t = {t:g}, in entry "
                f"{where}. Lower dt, or choose a box on which f and g are finite."
            )
