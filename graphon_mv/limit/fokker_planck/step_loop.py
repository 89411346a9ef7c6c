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
#: The new state and its rate become the first two terms.
_NEXT_SLOTS = np.array([_SUM, _NEW_RATE, _RATE, _GAP, 4, _STATE])
#: The pass that only computes the weights, and the one that forms the gap.
_WEIGH, _LAST = -1, len(etdrk4.SUMS) - 1
_NO_MATRIX = np.empty((0, 0, 0))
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
        self._classes = classes = equation.classes
        count, size, transport = classes.count, len(equation.decay), equation.transport
        parts, cells = -(-count // _LANES), classes.cells
        # torch aligns an array with the cache's lines.
        self._work = torch.empty(parts, _SUM + 1, size, _LANES, dtype=torch.float64).numpy()
        self._work[-1] = 0
        self._slots = np.arange(_SUM + 1)
        #: The points at the two ends of the last step.
        self._before: Point | None = None
        self._after: Point | None = None
        self._readings = np.empty((2, len(transport.rates), count))
        self._moments, self._partials = torch.from_numpy(self._readings)
        self._squares = self._moments.new_empty(4, count)
        rates = np.array([rate.numpy().T for rate in transport.rates], order="C")
        rates[np.abs(rates) < _ROUNDING * np.abs(rates).max(axis=(1, 2), keepdims=True)] = 0
        # Where it can, the loop itself carries Γ to a matrix, and the forces back.
        is_direct = count == cells.count
        self._derivative = classes.field.kernel_derivative(self._moments) if is_direct else None
        self._fixed = (
            self._work,
            self._slots,
            np.empty((len(etdrk4.MIXING), size)),
            np.array([equation.decay.numpy(), equation.error_weights.numpy()]),
            rates,
            np.concatenate([transport.moments.numpy().T, to_tails.numpy().T]).copy(),
            self._readings,
            self._squares.numpy(),
            self._derivative.matrices.numpy() if self._derivative else _NO_MATRIX,
            cells.flat_pairs,
            classes.offset.numpy(),
            *classes.problem.box,
        )
        # As measured on one core: what torch's calls and passes add to a step.
        loss = 4e-4 + 2e-8 * count * size
        threads = threads_for(count * size // 8)
        self._loop = Loop(_stage, (_product,) * 2, threads, parts, lambda *_: math.nan, loss)

    def __call__(self, now: Point, t: float, h: float) -> tuple[Point, Tensor] | None:
        """The point at t, a step h later, and the squares of its errors; None if not compiled."""
        slots, diffusion, slope = self._slots, float(now.diffusion), (_NO_MATRIX, 0.0)
        if self._loop(_WEIGH, h, diffusion, *slope, *self._fixed):
            return None
        if now is self._after:
            slots[:] = slots[_NEXT_SLOTS]
        elif now is not self._before:
            self._load(now)
        for stage in range(_LAST + 1):
            if stage and self._derivative:
                upper, constant = self._derivative.of_matrices()
                slope = upper.numpy(), constant
            elif stage:
                self._partials.copy_(self._classes.partials(self._moments))
            self._loop(stage, h, diffusion, *slope, *self._fixed)
        moments, partials = map(torch.from_numpy, self._readings.copy())
        tiles = self._work[:, slots[_SUM]], self._work[:, slots[_NEW_RATE]]
        self._before, self._after = (
            now,
            _Tiled(
                tiles,
                moments=moments,
                partials=partials,
                diffusion=now.diffusion,
                time=t,
                values=None,
            ),
        )
        return self._after, self._squares

    def _load(self, point: Point) -> None:
        self._partials.copy_(point.partials)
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
    h: float,
    diffusion: float,
    slope: Array,
    constant: float,
    work: Array,
    slots: Array,
    weights: Array,
    by_mode: Array,
    rates: Array,
    columns: Array,
    readings: Array,
    squares: Array,
    gamma: Array,
    places: Array,
    offset: Array,
    lo: float,
    hi: float,
) -> float:
    """One pass over one tile of classes. ``columns`` lead to the moments, and then to the tails."""
    decay, error_weights, moments, partials = by_mode[0], by_mode[1], readings[0], readings[1]
    if stage == _WEIGH:
        if not part:
            _weigh(decay, diffusion, h, weights)
        return 0.0
    tile, size, count, first = work[part], len(decay), moments.shape[1], part * _LANES
    present, nothing = min(count - first, _LANES), zeros(_LANES, np.float64)
    for cell in range(first, first + present * len(slope)):
        partials[0, cell] = slope.flat[places[0, cell]] + constant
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
            store(moments, feature * count + first, product(columns[feature], state), present)
        for cell in range(first, first + present * len(gamma)):
            read = min(max(moments[0, cell] + offset[0, cell], lo), hi)
            gamma.flat[places[0, cell]] = gamma.flat[places[1, cell]] = read
        return 0.0
    store(squares, first, weighted_squares, present)
    to_tails = columns[len(moments) :]
    half = len(to_tails) // 2
    for row in range(1, 4):
        total = nothing
        for column in range(row // 3 * half, (row // 3 + 1) * half):
            tail = product(to_tails[column], out if row == 1 else state)
            total = total + tail * tail
        store(squares, row * count + first, total, present)
    return 0.0


@contracted
def _weigh(decay: Array, diffusion: float, h: float, weights: Array) -> None:
    for k in range(len(decay)):
        z = -diffusion * decay[k] * h
        phis = etdrk4.phi_functions(z / 2, h) + etdrk4.phi_functions(z, h)
        for place in range(len(weights)):
            weights[place, k] = 0
            for function, phi in enumerate(phis):
                weights[place, k] += etdrk4.MIXING[place, function] * phi


@contracted
def _product(column: Array, rows: Array) -> Any:
    """Each class's row times a ``column``."""
    total = zeros(_LANES, np.float64)
    for k in range(len(column)):
        if column[k]:
            total = total + column[k] * load(rows, k * _LANES, _LANES, _LANES)
    return total
