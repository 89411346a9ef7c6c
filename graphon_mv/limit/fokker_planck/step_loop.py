"""The explicit step as a compiled loop, for a gradient drift and one D in all classes.

The mean field couples the classes between two stages, so each stage is one pass over them: it
finishes the last stage's rate, forms the next sum of `etdrk4`, and reads that sum's moments.
It agrees with `explicit_step` to rounding, which runs until compiling would pay.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.fokker_planck import etdrk4
from graphon_mv.limit.fokker_planck.equation import Equation, Point
from graphon_mv.native.compiling import contracted
from graphon_mv.native.lanes import zeros
from graphon_mv.native.load_store import load, store
from graphon_mv.native.loops import Loop
from graphon_mv.native.threads import threads_for

#: The classes that are treated at once: eight registers, which keep the multipliers busy.
_LANES = 64
#: BLAS was measured to be faster on longer rows.
LONGEST_ROW = 140
#: Where the step's terms are kept, and the sum last formed. The last pass needs few of the terms,
#: and overwrites two.
_STATE, _RATE, _NEW_RATE, _GAP, _SUM = 0, 1, 2, 3, 5
_SLOT_OF_TERM = np.array([_STATE, _RATE, 2, 3, 4, _NEW_RATE])
_SLOT_OF_WEIGHT = _SLOT_OF_TERM[[term for row in etdrk4.SUMS for term, _ in row]]
_FIRST_WEIGHTS = np.cumsum([0, *map(len, etdrk4.SUMS)])
_LAST = len(etdrk4.SUMS) - 1
#: Symmetry makes half of each matrix 0, but for rounding of this relative size.
_ROUNDING = 1e-15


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

    ``to_tails`` is that of `Modes`.
    """

    def __init__(self, equation: Equation, to_tails: Tensor) -> None:
        self._classes, self._decay = equation.classes, equation.decay.numpy()
        count, size, transport = equation.classes.count, len(self._decay), equation.transport
        parts = -(-count // _LANES)
        # torch aligns an array with the cache's lines.
        self._work = torch.empty(parts, _SUM + 1, size, _LANES, dtype=torch.float64).numpy()
        self._work[-1] = 0
        self._slots = np.arange(_SUM + 1)
        #: The points at the two ends of the last step.
        self._before: Point | None = None
        self._after: Point | None = None
        self._moments = torch.empty(len(transport.rates), count, dtype=torch.float64)
        self._squares = self._moments.new_empty(4, count)
        rates = np.array([rate.numpy().T for rate in transport.rates], order="C")
        rates[np.abs(rates) < _ROUNDING * np.abs(rates).max(axis=(1, 2), keepdims=True)] = 0
        self._fixed = (
            self._work,
            self._slots,
            rates,
            transport.moments.numpy().T.copy(),
            to_tails.numpy().T.copy(),
            equation.error_weights.numpy(),
            self._moments.numpy(),
            self._squares.numpy(),
        )
        # As measured on one core: what torch's calls and passes add to a step.
        loss = 4e-4 + 2e-8 * count * size
        threads = threads_for(count * size // 8)
        self._loop = Loop(_stage, (_product,) * 2, threads, parts, lambda *_: math.nan, loss)

    def __call__(self, now: Point, t: float, h: float) -> tuple[Point, Tensor] | None:
        """The point at t, a step h later, and the squares of its errors; None if not compiled."""
        slots, diffusion = self._slots, float(now.diffusion)
        if now is self._after:
            slots[:] = slots[[_SUM, _NEW_RATE, _RATE, _GAP, 4, _STATE]]
        elif now is not self._before:
            self._load(now)
        weights = etdrk4.weights(-diffusion * self._decay, h)
        self._before, self._after, partials = now, None, now.partials
        for stage in range(_LAST + 1):
            if stage:
                partials = self._classes.partials(self._moments)
            if self._loop(stage, weights, partials.contiguous().numpy(), diffusion, *self._fixed):
                return None
        self._after = _Tiled(
            (self._work[:, slots[_SUM]], self._work[:, slots[_NEW_RATE]]),
            moments=self._moments.clone(),
            partials=partials,
            diffusion=now.diffusion,
            time=t,
            values=None,
        )
        return self._after, self._squares.T

    def _load(self, point: Point) -> None:
        whole, rest = divmod(len(point.state), _LANES)
        for slot, given in zip(self._slots, (point.state, point.rate), strict=False):
            rows, tiles = given.numpy(), self._work[:, slot].swapaxes(1, 2)
            tiles[:whole] = rows[: whole * _LANES].reshape(whole, *tiles.shape[1:])
            tiles[whole:, :rest] = rows[whole * _LANES :]


@contracted
def _stage(
    product: Any,
    _: Any,
    thread: int,
    part: int,
    stage: int,
    weights: Array,
    partials: Array,
    diffusion: float,
    work: Array,
    slots: Array,
    rates: Array,
    to_moments: Array,
    to_tails: Array,
    error_weights: Array,
    moments: Array,
    squares: Array,
) -> float:
    """One pass over one tile of classes."""
    tile, size, count, first = work[part], work.shape[2], moments.shape[1], part * _LANES
    present, nothing = min(count - first, _LANES), zeros(_LANES, np.float64)
    state, new_term = tile[slots[_SUM]], tile[slots[_SLOT_OF_TERM[stage + 1]]]
    for k in range(size if stage else 0):
        rate = nothing + (2 * diffusion if k == size - 1 else 0.0)
        for feature in range(len(rates)):
            force = load(partials, feature * count + first, _LANES, present)
            rate = rate + force * product(rates[feature, k], state)
        store(new_term, k * _LANES, rate, _LANES)

    out, weighted_squares = tile[slots[_GAP if stage == _LAST else _SUM]], nothing
    for k in range(size):
        total = nothing
        for place in range(_FIRST_WEIGHTS[stage], _FIRST_WEIGHTS[stage + 1]):
            term = load(tile[slots[_SLOT_OF_WEIGHT[place]]], k * _LANES, _LANES, _LANES)
            total = total + weights[place, k] * term
        store(out, k * _LANES, total, _LANES)
        weighted_squares = weighted_squares + error_weights[k] * total * total

    if stage < _LAST:
        for feature in range(len(moments)):
            store(moments, feature * count + first, product(to_moments[feature], state), present)
        return 0.0
    store(squares, first, weighted_squares, present)
    half = len(to_tails) // 2
    for row in range(1, 4):
        total = nothing
        for column in range(row // 3 * half, (row // 3 + 1) * half):
            tail = product(to_tails[column], out if row == 1 else state)
            total = total + tail * tail
        store(squares, row * count + first, total, present)
    return 0.0


@contracted
def _product(column: Array, rows: Array) -> Any:
    """Each class's row times a ``column``."""
    total = zeros(_LANES, np.float64)
    for k in range(len(column)):
        if column[k]:
            total = total + column[k] * load(rows, k * _LANES, _LANES, _LANES)
    return total
