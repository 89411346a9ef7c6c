"""Explicit steps by the compiled `stage`. They agree with `explicit_step` to rounding."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.fokker_planck import etdrk4, stage_loop
from graphon_mv.limit.fokker_planck.equation import Equation, Point
from graphon_mv.limit.fokker_planck.stage_loop import GAP, KEPT, LANES, NEW, SUM, WEIGH
from graphon_mv.native.loops import Loop
from graphon_mv.native.threads import threads_for

#: BLAS was measured to be faster on longer rows.
LONGEST_ROW = 200
#: An entry of a matrix that is smaller than this share of the largest is a rounded 0.
_ROUNDING = 1e-15
_NO_MATRIX = np.empty((0, 0, 0))


class _Tiled(Point):
    """A point whose state and rate stay in the loop's tiles until they are asked for."""

    def __init__(self, tiles: tuple[Array, Array], **others: Any) -> None:
        self.__dict__.update(others, _tiles=tiles)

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

    ``to_tails`` is that of `Modes`. Until compiling would pay, each method gives None.
    """

    def __init__(self, equation: Equation, to_tails: Tensor) -> None:
        self._classes = classes = equation.classes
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
            *np.empty((2, features, count)),
            np.empty((4, count)),
        )
        self._moments = torch.from_numpy(work.moments)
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

    def step(self, now: Point, t: float, h: float) -> tuple[Point, Tensor] | None:
        """The point at t, a step h later, and the squares of its errors."""
        if not self._weigh(h, now):
            return None
        if now is self._after:  # The sum and what is kept become the state and its rate.
            self._work.slots[:] = self._work.slots[::-1]
        elif now is not self._before:
            self._load(now, now.state, now.rate)
        self._before = now
        return self._run(0, now, t), torch.from_numpy(self._work.squares)

    def at(self, state: Tensor, like: Point) -> Point | None:
        """`Equation.at`, with the time and D of another point: the end of a step of length 0."""
        if not self._weigh(0.0, like):
            return None
        self._load(like, state)
        return self._run(NEW, like, like.time)

    def _weigh(self, h: float, now: Point) -> bool:
        return not self._loop(WEIGH, False, h, float(now.diffusion), _NO_MATRIX, 0.0, *self._fixed)

    def _run(self, first: int, now: Point, t: float) -> Point:
        work, diffusion, slope, constant = self._work, float(now.diffusion), _NO_MATRIX, 0.0
        for row in range(first, GAP + 1):
            if row > first and self._derivative:
                upper, constant = self._derivative.of_matrices()
                slope = upper.numpy()
            elif row > first:
                work.partials[:] = self._classes.partials(self._moments).numpy()
            self._loop(row, row > first, 0.0, diffusion, slope, constant, *self._fixed)
        self._after = _Tiled(
            (self._tiles[:, work.slots[SUM]], self._tiles[:, work.slots[KEPT]]),
            moments=torch.from_numpy(work.moments.copy()),
            partials=torch.from_numpy(work.partials.copy()),
            diffusion=now.diffusion,
            time=t,
            values=None,
        )
        return self._after

    def _load(self, point: Point, *terms: Tensor) -> None:
        self._work.partials[:] = point.partials.numpy()
        whole, rest = divmod(self._classes.count, LANES)
        for slot, term in zip(self._work.slots, terms, strict=False):
            rows, tiles = term.numpy(), self._tiles[:, slot].swapaxes(1, 2)
            tiles[:whole] = rows[: whole * LANES].reshape(whole, *tiles.shape[1:])
            tiles[whole:, :rest] = rows[whole * LANES :]
