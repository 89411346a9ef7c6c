"""Euler's method between walls, on tensors that autograd can follow."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphon_mv.reflected_sde.state_dependent_noise import (
    AdditiveNoiseTest,
    Coefficient,
    mean_preserving_step,
    noise_at_walls,
    with_finite_slope,
)
from graphon_mv.reflected_sde.torchsde_protocol import Coefficients
from graphon_mv.reflected_sde.walls import Box, Index
from graphon_mv.stepping.noise.brownian import Increments
from graphon_mv.stepping.rounding import is_dithered
from graphon_mv.stepping.walls import projection
from graphon_mv.tensors import widest_dtype

#: A small state gets its noise for many steps at once, about this many draws.
_DRAWS_PER_BLOCK = 2**14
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
        generator: torch.Generator,
        time_dtype: torch.dtype,
        local_times: bool,
    ) -> None:
        self.y, self.t = box.admit(y0), t0
        widest = widest_dtype(y0.device)
        self.local_times = [torch.zeros_like(y0, dtype=widest) for _ in range(2 * local_times)]
        self._coefficients, self._box, self._increments = coefficients, box, increments
        self._time_dtype, self._is_additive = time_dtype, AdditiveNoiseTest(box)
        self._normals = _draws(torch.randn, y0, generator)
        self._exponentials = _draws(_exponentials, y0, generator)
        #: What float32 has rounded off the state, as in Kahan's summation, while that matters.
        self._remainder: Tensor | None = None
        self._steps = 0

    def step_to(self, end: float) -> None:
        """One step, in as many pieces as the wall rule needs."""
        while self.t < end:
            y, box = self.y, self._box
            now = torch.scalar_tensor(self.t, dtype=self._time_dtype, device=y.device)
            drift, diffusion = self._coefficients.both(now, y)
            g = partial(self._coefficients.diffusion, now)
            recorded = drift.requires_grad or diffusion.requires_grad
            clips = box.rule.step is projection
            additive = (clips and not recorded) or self._is_additive(g, y, diffusion)
            if recorded and not (additive and diffusion.all()):
                drift = with_finite_slope(partial(self._coefficients.drift, now), box, y, drift)
                diffusion = with_finite_slope(g, box, y, diffusion)
            stop = self._end_of_piece(drift, diffusion, end)
            self._review_rounding(diffusion, stop - self.t)
            self._move(drift, diffusion, None if additive or clips else g, stop)

    def snapshot(self) -> list[Tensor]:
        """Copies of ``y`` and of the local times, in the dtype of ``y``."""
        return [values.to(self.y.dtype, copy=True) for values in (self.y, *self.local_times)]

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

    def _review_rounding(self, diffusion: Tensor, dt: float) -> None:
        """Keep a remainder unless the noise of every entry makes its rounding errors cancel."""
        if self.y.dtype == torch.float32 and self._steps % _STEPS_PER_REVIEW == 0:
            noise, size = diffusion.detach().abs() * math.sqrt(dt), self.y.detach().abs()
            if is_dithered(noise, size, self.y.dtype).all():
                self._remainder = None
            elif self._remainder is None:
                self._remainder = torch.zeros_like(self.y)
        self._steps += 1

    def _move(self, drift: Tensor, diffusion: Tensor, g: Coefficient | None, end: float) -> None:
        """Y ← rule(Y + f·dt + g·ΔB). ``g`` is given if the rule needs its value on the walls."""
        dt, x, uses_spread = end - self.t, self.y, self._box.rule.uses_spread
        if self._increments is None:
            noise = diffusion * (next(self._normals) * math.sqrt(dt))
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
        extremes = next(self._exponentials) * (2 * dt) if uses_spread else None
        if g is None and extremes is None:
            near = self._box.within(y.detach(), None)
        else:
            # A wall without noise cuts g·ΔB on both sides, so then both directions count.
            reach = (increment if g is None else noise.abs() + drift.abs() * dt).detach().abs()
            if extremes is not None:
                reach.add_(diffusion.detach().square().mul_(extremes).sqrt_(), alpha=0.5)
            near = self._box.within(x.detach(), reach)
        if len(near[0]):
            start, increment = x[near], increment[near]
            if g is None:
                spread = (
                    increment if extremes is None else diffusion[near].square() * extremes[near]
                )
            else:
                here, pull = diffusion[near], drift[near] * dt
                wall, inwards = self._box.nearer_wall(near, (start + pull).detach())
                there = noise_at_walls(g, self._box, x, near, wall, here, dt)
                cut = mean_preserving_step(start, pull, noise[near], wall, inwards)
                start, increment = map(torch.where, [there == 0] * 2, cut, (start, increment))
                # In units of the noise, the wall is ∫dy/g ≈ distance / √(g(Y)·g(wall)) away.
                spread = increment if extremes is None else (here * there).relu() * extremes[near]
            self._reflect(y, near, start, increment, spread)
        self.y, self.t = y, end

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
            # Only a short step's remainder is kept: a long one cancels against its push, and leaves
            # an error of its own size.
            lost = ((x - y[near]) + increment + (up - down)).detach().to(y.dtype)
            self._remainder[near] = lost * (increment.detach().abs() * 1000 < x.detach().abs())
        for total, push in zip(self.local_times, (up, down), strict=False):
            total.index_put_(near, push.to(total.dtype), accumulate=True)


def _draws(
    draw: Callable[..., Tensor], like: Tensor, generator: torch.Generator
) -> Iterator[Tensor]:
    """Noise for one step after another, drawn in float32, where torch is several times faster."""
    shape = max(1, _DRAWS_PER_BLOCK // like.numel()), *like.shape
    while True:
        block = draw(shape, generator=generator, dtype=torch.float32, device=like.device)
        yield from block.to(like.dtype)


def _exponentials(*shape: Any, **options: Any) -> Tensor:
    return torch.rand(*shape, **options).neg_().log1p_().neg_()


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
