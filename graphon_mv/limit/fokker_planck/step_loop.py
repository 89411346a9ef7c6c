"""Explicit steps by the compiled `stage`. They agree with `explicit_step` to rounding."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.fokker_planck import etdrk4, stage_loop
from graphon_mv.limit.fokker_planck.equation import Equation, Point
from graphon_mv.limit.fokker_planck.stage_loop import GAP, KEPT, LANES, NEW, SUM, WEIGH
from graphon_mv.native.loops import Loop
from graphon_mv.native.threads import threads_for

#: (share of a step, Γ) ↦ D.
Diffusion: TypeAlias = Callable[[float, Tensor], Tensor]
#: BLAS was measured to be faster on longer rows.
LONGEST_ROW = 200
#: An entry of a matrix that is smaller than this share of the largest is a rounded 0.
_ROUNDING = 1e-15
_NO_MATRIX = np.empty((0, 0, 0))


class _Tiled(Point):
    """A point whose state and rate stay in the loop's tiles until they are asked for."""

    def __init__(self, tiles: Array, work: stage_loop.Work, diffusion: Tensor, time: float) -> None:
        self._tiles = tiles[:, work.slots[SUM]], tiles[:, work.slots[KEPT]]
        self.moments = torch.from_numpy(work.moments.copy())
        self.partials = torch.from_numpy(work.partials.copy())
        self.diffusion, self.time, self.values = diffusion, time, None

    @cached_property
    def state(self) -> Tensor:  # type: ignore[override]
        return self._rows(self._tiles[0])

    @cached_property
    def rate(self) -> Tensor:  # type: ignore[override]
        return self._rows(self._tiles[1])

    def _rows(self, tiles: Array) -> Tensor:
        columns = tiles.swapaxes(0, 1).copy().reshape(tiles.shape[1], -1)
        return torch.from_numpy(columns[:, : self.moments.shape[1]].T)


class StepLoop:
    """Steps of ``equation``. A point that it gives must be read before the step after the next.

    ``to_tails`` is that of `Modes`. Each method gives None until compiling would pay, and where
    the classes differ in D.
    """

    def __init__(self, equation: Equation, to_tails: Tensor) -> None:
        self.equation, self._classes = equation, (classes := equation.classes)
        count, size, transport = classes.count, len(equation.decay), equation.transport
        parts, features = -(-count // LANES), len(transport.rates)
        # As measured on one core: what torch's calls and passes add to a step.
        loss, threads = 6e-4 + 4e-8 * count * size, threads_for(count * size // 8)
        formulas = (stage_loop.product,) * 2
        self._loop = Loop(stage_loop.stage, formulas, threads, parts, lambda *_: math.nan, loss)
        rates = np.array([rate.numpy().T for rate in transport.rates], order="C")
        rates[np.abs(rates) < _ROUNDING * np.abs(rates).max(axis=(1, 2), keepdims=True)] = 0
        matrices = stage_loop.Matrices(
            equation.decay.numpy(),
            rates,
            transport.moments.numpy().T.copy(),
            to_tails.numpy().T.copy().reshape(2, -1, size),
            equation.error_weights.numpy(),
        )
        # torch aligns an array with the cache's lines.
        self._tiles = torch.empty(parts, 4, size, LANES, dtype=torch.float64).numpy()
        self._tiles[-1] = 0
        self._work = work = stage_loop.Work(
            self._tiles.reshape(parts, 4, -1),
            np.arange(4),
            self._loop.working_space(size * LANES, dtype=torch.float64),
            np.empty((len(etdrk4.TABLEAU), size, 4)),
            np.empty((features, count)),
            np.empty((features, count)),
            np.empty((4, count)),
        )
        self._moments, self._gamma = map(torch.from_numpy, (work.moments, work.moments[0]))
        is_direct = count == classes.cells.count
        self._derivative = classes.field.kernel_derivative(self._moments) if is_direct else None
        coupling = stage_loop.Coupling(
            self._derivative.matrices.numpy() if self._derivative else _NO_MATRIX,
            classes.cells.flat_pairs,
            classes.offset.numpy(),
            *classes.problem.box,
        )
        self._fixed = matrices, work, coupling
        #: The points at the two ends of the last step.
        self._before: Point | None = None
        self._after: Point | None = None

    def step(
        self, now: Point, t: float, h: float, exact: Tensor, diffusion: Diffusion
    ) -> tuple[Point, Tensor] | None:
        """`Equation.step`: the point at t, a step h later, and the squares of its errors."""
        if not self._weigh(h, exact, now.diffusion):
            return None
        if now is self._after:  # The sum and what is kept become the state and its rate.
            self._work.slots[:] = self._work.slots[::-1]
        elif now is not self._before:
            self._load(now.partials, now.state, now.rate)
        self._before, self._after = now, None
        point = self._run(0, t, exact, diffusion)
        return (point, torch.from_numpy(self._work.squares)) if point else None

    def at(self, t: float, state: Tensor, diffusion: Tensor, partials: Tensor) -> Point | None:
        """`Equation.at`, as the end of a step of length 0. It keeps any constant ``partials``."""
        if not self._weigh(0.0, diffusion, diffusion):
            return None
        self._load(partials, state)
        return self._run(NEW, t, diffusion, lambda *_: diffusion)

    def _weigh(self, h: float, exact: Tensor, first: Tensor) -> bool:
        if exact.numel() > 1 or first.numel() > 1:
            return False
        given = h, exact.item(), first.item(), _NO_MATRIX, 0.0
        return not self._loop(WEIGH, False, *given, *self._fixed)

    def _run(self, first: int, t: float, exact: Tensor, diffusion: Diffusion) -> Point | None:
        work, taken, slope, constant = self._work, exact.item(), _NO_MATRIX, 0.0
        self._loop(first, False, 0.0, taken, taken, slope, constant, *self._fixed)
        for row in range(first + 1, GAP + 1):
            if (last := diffusion(etdrk4.SHARES[row - 1], self._gamma)).numel() > 1:
                return None
            if self._derivative:
                upper, constant = self._derivative.of_matrices()
                slope = upper.numpy()
            else:
                work.partials[:] = self._classes.partials(self._moments).numpy()
            self._loop(row, True, 0.0, taken, last.item(), slope, constant, *self._fixed)
        self._after = _Tiled(self._tiles, work, last, t)
        return self._after

    def _load(self, partials: Tensor, *terms: Tensor) -> None:
        self._work.partials[:] = partials.numpy()
        whole, rest = divmod(self._classes.count, LANES)
        for slot, term in zip(self._work.slots, terms, strict=False):
            rows, tiles = term.numpy(), self._tiles[:, slot].swapaxes(1, 2)
            tiles[:whole] = rows[: whole * LANES].reshape(whole, *tiles.shape[1:])
            tiles[whole:, :rest] = rows[whole * LANES :]
