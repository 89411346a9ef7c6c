"""Euler's method between walls, on tensors that autograd can follow."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from graphon_mv.reflected_sde.torchsde_protocol import Coefficients
from graphon_mv.reflected_sde.walls import Box
from graphon_mv.stepping.noise.brownian import Increments

#: A small state gets its noise for many steps at once, about this many draws.
_DRAWS_PER_BLOCK = 2**14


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
        self.local_times = [
            torch.zeros_like(y0, dtype=torch.float64) for _ in range(2 * local_times)
        ]
        self._coefficients, self._box, self._increments = coefficients, box, increments
        self._time_dtype = time_dtype
        self._normals = _draws(torch.randn, y0, generator)
        self._exponentials = _draws(_exponentials, y0, generator)

    def step_to(self, end: float) -> None:
        """One step, in as many pieces as the wall rule needs."""
        while self.t < end:
            now = torch.scalar_tensor(self.t, dtype=self._time_dtype, device=self.y.device)
            drift, diffusion = self._coefficients(now, self.y)
            self._move(drift, diffusion, self._end_of_piece(drift, diffusion, end))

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

    def _move(self, drift: Tensor, diffusion: Tensor, end: float) -> None:
        dt = end - self.t
        if self._increments is None:
            brownian = next(self._normals) * math.sqrt(dt)
        else:
            brownian = self._increments.between(self.t, end)
        increment = spread = torch.add(diffusion * brownian, drift, alpha=dt)
        if self._box.rule.uses_spread:
            spread = diffusion.square() * (next(self._exponentials) * (2 * dt))
        y = self.y + increment
        if _non_finite_entry(y):  # Checked before a wall can hide it.
            _refuse_non_finite(self.t, drift=drift, diffusion=diffusion, state=y)
        near = self._box.near_walls(self.y, increment, spread)
        if len(near[0]):
            reflected, *pushes = self._box.step(near, self.y, increment, spread)
            y[near] = reflected.to(y.dtype)
            if where := _non_finite_entry(y):
                raise ValueError(
                    f"At t = {self.t:g} a step of sde overflows {y.dtype} at a wall, in entry "
                    f"{where}. Lower dt, or rescale the state."
                )
            for total, push in zip(self.local_times, pushes, strict=False):
                total.index_put_(near, push.double(), accumulate=True)
        self.y, self.t = y, end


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
