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
#: Where a tile holds u, the first rate, what is kept, and the sum last formed. After a step the
#: last two hold the new rate and the new state, so the order is then reversed.
_STATE, _FIRST, _KEPT, _SUM = range(4)
#: The pass that only computes the weights, and those that form the new state and its gap.
_WEIGH, _NEW, _GAP = -1, 3, 4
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
        parts = -(-count // _LANES)
        # As measured on one core: what torch's calls and passes add to a step.
        loss = 4e-4 + 2e-8 * count * size
        threads = threads_for(count * size // 8)
        self._loop = Loop(_pass, (_product,) * 2, threads, parts, lambda *_: math.nan, loss)
        # torch aligns an array with the cache's lines.
        self._tiles = torch.empty(parts, 4, size, _LANES, dtype=torch.float64).numpy()
        self._tiles[-1] = 0
        self._slots = np.arange(4)
        #: The points at the two ends of the last step.
        self._before: Point | None = None
        self._after: Point | None = None
        #: The moments and their partials; and the squares of `Galerkin`'s errors.
        self._readings, self._squares = (
            np.empty((2, len(transport.rates), count)),
            np.empty((4, count)),
        )
        self._moments, self._partials = map(torch.from_numpy, self._readings)
        rates = np.array([rate.numpy().T for rate in transport.rates], order="C")
        rates[np.abs(rates) < _ROUNDING * np.abs(rates).max(axis=(1, 2), keepdims=True)] = 0
        # Where it can, the loop itself carries Γ to a matrix, and the forces back.
        is_direct = count == classes.cells.count
        self._derivative = classes.field.kernel_derivative(self._moments) if is_direct else None
        self._fixed = (
            self._tiles.reshape(parts, 4, -1),
            self._slots,
            self._loop.working_space(size * _LANES, dtype=torch.float64),
            np.empty((*etdrk4.TABLEAU.shape[:2], size)),
            np.array([equation.decay.numpy(), equation.error_weights.numpy()]),
            rates,
            np.concatenate([transport.moments.numpy().T, to_tails.numpy().T]).copy(),
            self._readings,
            self._squares,
            self._derivative.matrices.numpy() if self._derivative else _NO_MATRIX,
            classes.cells.flat_pairs,
            classes.offset.numpy(),
            *classes.problem.box,
        )

    def step(self, now: Point, t: float, h: float) -> tuple[Point, Tensor] | None:
        """The point at t, a step h later, and the squares of its errors; None if not compiled."""
        if not self._weigh(h, now):
            return None
        if now is self._after:
            self._slots[:] = self._slots[::-1]
        elif now is not self._before:
            self._load(now, now.state, now.rate)
        self._before = now
        return self._run(0, now, t), torch.from_numpy(self._squares)

    def at(self, state: Tensor, like: Point) -> Point | None:
        """`Equation.at`, with the time and D of another point: the end of a step of length 0."""
        if not self._weigh(0.0, like):
            return None
        self._load(like, state)
        return self._run(_NEW, like, like.time)

    def _weigh(self, h: float, now: Point) -> bool:
        return not self._loop(_WEIGH, False, h, float(now.diffusion), _NO_MATRIX, 0.0, *self._fixed)

    def _run(self, first: int, now: Point, t: float) -> Point:
        diffusion, slope, constant = float(now.diffusion), _NO_MATRIX, 0.0
        for row in range(first, _GAP + 1):
            if row > first and self._derivative:
                upper, constant = self._derivative.of_matrices()
                slope = upper.numpy()
            elif row > first:
                self._partials.copy_(self._classes.partials(self._moments))
            self._loop(row, row > first, 0.0, diffusion, slope, constant, *self._fixed)
        moments, partials = map(torch.from_numpy, self._readings.copy())
        tiles = self._tiles[:, self._slots[_SUM]], self._tiles[:, self._slots[_KEPT]]
        self._after = _Tiled(
            tiles, moments=moments, partials=partials, diffusion=now.diffusion, time=t, values=None
        )
        return self._after

    def _load(self, point: Point, *terms: Tensor) -> None:
        self._partials.copy_(point.partials)
        whole, rest = divmod(self._classes.count, _LANES)
        for slot, term in zip(self._slots, terms, strict=False):
            rows, tiles = term.numpy(), self._tiles[:, slot].swapaxes(1, 2)
            tiles[:whole] = rows[: whole * _LANES].reshape(whole, *tiles.shape[1:])
            tiles[whole:, :rest] = rows[whole * _LANES :]


@contracted
def _pass(
    product: Any,
    _: Any,
    thread: int,
    part: int,
    row: int,
    has_rate: bool,
    h: float,
    diffusion: float,
    slope: Array,
    constant: float,
    tiles: Array,
    slots: Array,
    spaces: Array,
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
    """A ``row`` of the tableau on one tile. ``columns`` lead to the moments, then to the tails."""
    decay, error_weights, moments, partials = by_mode[0], by_mode[1], readings[0], readings[1]
    if row == _WEIGH:
        if not part:
            _weigh(decay, diffusion, h, weights)
        return 0.0
    tile, size, count, first = tiles[part], len(decay), moments.shape[1], part * _LANES
    present, nothing = min(count - first, _LANES), zeros(_LANES, np.float64)
    state, kept, latest = tile[slots[_SUM]], tile[slots[_KEPT]], spaces[thread]

    for cell in range(first, first + present * len(slope)):
        partials[0, cell] = slope.flat[places[0, cell]] + constant
    for k in range(size if has_rate else 0):
        rate = nothing + (2 * diffusion if k == size - 1 else 0.0)
        for feature in range(len(rates)):
            force = load(partials, feature * count + first, _LANES, present)
            rate = rate + force * product(rates[feature, k], state)
        store(latest, k * _LANES, rate, _LANES)

    out, weighted_squares = (latest if row == _GAP else state), nothing
    for k in range(size):
        at = k * _LANES
        rate = load(latest, at, _LANES, _LANES) if has_rate else nothing
        total = weights[row, _SUM, k] * rate
        for term in range(_SUM):
            if weights[row, term, k]:
                total = total + weights[row, term, k] * load(tile[slots[term]], at, _LANES, _LANES)
        if row == etdrk4.ADDS_TO_KEPT:
            rate = rate + load(kept, at, _LANES, _LANES)
        if row:
            store(kept, at, rate, _LANES)
        store(out, at, total, _LANES)
        weighted_squares = weighted_squares + error_weights[k] * total * total

    if row < _GAP:
        for feature in range(len(moments)):
            store(moments, feature * count + first, product(columns[feature], state), present)
        for cell in range(first, first + present * len(gamma)):
            read = min(max(moments[0, cell] + offset[0, cell], lo), hi)
            gamma.flat[places[0, cell]] = gamma.flat[places[1, cell]] = read
        return 0.0
    store(squares, first, weighted_squares, present)
    half = (len(columns) - len(moments)) // 2
    for kind in range(1, 4):
        total, top = nothing, len(moments) + kind // 3 * half
        for column in range(top, top + half):
            tail = product(columns[column], out if kind == 1 else state)
            total = total + tail * tail
        store(squares, kind * count + first, total, present)
    return 0.0


@contracted
def _weigh(decay: Array, diffusion: float, h: float, weights: Array) -> None:
    for k in range(len(decay)):
        z = -diffusion * decay[k] * h
        phis = etdrk4.phi_functions(z / 2, h) + etdrk4.phi_functions(z, h)
        for row, term in np.ndindex(weights.shape[:2]):
            weights[row, term, k] = 0
            for function, phi in enumerate(phis):
                weights[row, term, k] += etdrk4.TABLEAU[row, term, function] * phi


@contracted
def _product(column: Array, rows: Array) -> Any:
    """Each class's row times a ``column``."""
    total = zeros(_LANES, np.float64)
    for k in range(len(column)):
        if column[k]:
            total = total + column[k] * load(rows, k * _LANES, _LANES, _LANES)
    return total
