"""The drift as a function of the entry: what a step passes over, and its barriers."""

import math
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.native.compiling import deferred, inlined
from graphon_mv.native.lanes import may_hold
from graphon_mv.native.twins import in_python

#: Equal parts of the box. A well that is narrower than one of them can go unseen.
_PARTS = 8192
#: The largest λ·dt in a well of stiffness λ. The trapezoidal rule hardly damps a far longer step.
#: Two halvings bring this to 4, where a displacement falls to a third in each step.
_STIFFEST = 16
#: A step with this ratio may double, so no time is spent on finding a smaller one.
_HARMLESS = 0.15
#: Particles cross a barrier of height h·σ² at e^(-2h) times their well's own rate. Below the first
#: height that is a common event, and above the second it does not happen in 10⁵ relaxation times.
_LOW_BARRIER, _HIGH_BARRIER = 2, 12

#: DₖF in each cell, and the tables of φₖ′ and of a user's drift, from `_with_variations`.
_Drift: TypeAlias = tuple[Array, Array, Array]


class SlopeTable:
    """φₖ′ on a fine grid of the box, for each feature, and the user's functions as last scanned.

    Attributes
    ----------
    scans : dict
        The user's ``"drift"`` and the square of ``"sigma"`` on an even grid, with a row for each
        cell of the first replica, or one for all.
    largest_sigma, least_sigma : float or None
        If σ reads the entry: its largest value in them, and its least off the walls in any so far.
    """

    def __init__(self, field: MeanField) -> None:
        self._width, self.scans = field.problem.width, dict[str, Array]()
        grid = torch.tensor(np.linspace(*field.problem.box, _PARTS + 1), device=field.device)
        self.slopes = torch.stack([f.slope(grid) for f in field.features]).cpu().numpy()
        self._features, self._added = _with_variations(self.slopes), np.zeros((1, 2, 2))
        self.largest_sigma: float | None = None
        self.least_sigma: float | None = None

    def scan(self, frozen: Frozen) -> None:
        """Read the user's functions across the box."""
        field = frozen.field
        for function in field.problem.coefficients:
            if function.is_local and function.name in self.scans:
                continue
            grid = torch.tensor(frozen.grid(function.name), device=field.device)
            values = frozen.first_replica().added(function.name, grid)
            self.scans[function.name] = found = values.contiguous().cpu().numpy()
            if function.name == "drift":
                self._added = _with_variations(found)
            else:
                margin, so_far = found.shape[1] // 50, self.least_sigma
                least = float(found[:, margin:-margin].min()) ** 0.5
                self.largest_sigma = float(found.max()) ** 0.5
                self.least_sigma = least if so_far is None else min(least, so_far)

    def examine(self, partials: Array, way: Array, dt: float, slip: float) -> tuple[float, Array]:
        """The worst ratio of a particle's error to what is allowed, and the largest |φₖ′| felt.

        ``way`` holds a step's way, of shape (parts, cells, particles). A particle passes if
        the drift's variation along its way, times ``dt``, is less than its move plus its noise
        and ``slip``, a share of the box. A well that could stop it varies the drift by more. The
        drift's bend, as at a kink, must also carry it less far than the noise and ``slip``.
        In a steep well it also passes if it moved less than those two, and the drift where it
        landed is on the straight line that the step assumed.
        """
        found = np.zeros(len(self.slopes))
        found[0] = _HARMLESS
        if not math.isfinite(way.sum()):
            return math.nan, found
        drift, scale = (partials.copy(), self._features, self._added), dt / self._width
        given = way, drift, scale, slip, found
        if _examine_all(5e-4 + 3e-8 * way.size, *given) is None:  # The twin's loss, as measured.
            cells, particles = np.ogrid[: way.shape[1], : way.shape[2]]
            with np.errstate(all="ignore"):
                _examine(cells, particles, *given)
        ratio, found[0] = float(found[0]), 1
        return ratio, found

    def layer_step(self, partials: Array, sigma: float, pushes: Array, tolerance: float) -> float:
        """The longest step that shows how a wall's push depends on the drift's slope λ there.

        Particles on a wall forget their place in the time τ = σ²/b². Every far longer step errs
        in the local time by the same share, measured as 0.7·(λτ/2)², so halving it shows nothing.
        ``pushes`` are the local times that each wall and cell will reach, in shares of the box.
        """
        walls, squares = np.array([[0.0], [1.0]]), self.scans.get("sigma")
        at_wall = self._drift(partials, walls)
        memory = (sigma**2 if squares is None else squares[:, [0, -1]].T) / (at_wall**2 + 1e-200)
        depth = (memory * np.abs(at_wall) / (2 * self._width)).clip(1 / _PARTS, 1 / 8)
        rate = np.abs(self._drift(partials, np.abs(walls - depth)) - at_wall) / (
            depth * self._width
        )
        bias = 0.7 * (rate * memory / 2).clip(max=1) ** 2 * pushes.clip(max=1)
        matters = bias > tolerance / 3
        return float(2 * np.minimum(memory[matters], 1 / rate[matters]).min(initial=math.inf))

    def has_rare_crossings(self, partials: Array, sigma: float) -> bool:
        """Whether, at ``partials`` of shape (features, cells), some cell has a slow barrier.

        The density at rest is exp(-2U), for U = log σ - ∫b/σ². So a wall that absorbs is a well.
        """
        parts = _PARTS if len(self.slopes) > 1 else max(s.shape[1] for s in self.scans.values())
        x = (np.arange(parts) + 0.5) / parts
        squares = self.scans.get("sigma", np.full((1, 2), sigma**2))
        unlike = np.unique(partials, return_index=True, axis=1)[1]
        for cell in range(partials.shape[1]) if self.scans else unlike:
            added, square = (rows[min(cell, len(rows) - 1)] for rows in (self._added, squares))
            square = np.interp(x, np.linspace(0, 1, len(square)), square)
            if not square.all():  # Nothing crosses a barrier without noise.
                continue
            drift = _drift_at(x, 0, (partials[:, [cell]], self._features, added[None]))
            potential = np.log(square) / 2 - np.cumsum(drift / square) * self._width / parts
            rises = np.diff(potential, prepend=2 * potential[0] - potential[1]) > 0
            tops = potential[:-1][rises[:-1] & ~rises[1:]]
            if len(tops):
                is_bottom = ~np.append(False, rises[:-1]) & np.append(rises[:-1], True)
                bottoms = potential[is_bottom]
                highest, lowest = tops.max() - bottoms.min(), tops.min() - bottoms.max()
                if highest > _LOW_BARRIER and lowest < _HIGH_BARRIER:
                    return True
        return False

    def _drift(self, partials: Array, x: Array) -> Array:
        """b at ``x``, whose last axis broadcasts to the cells."""
        return _drift_at(x, np.arange(partials.shape[1]), (partials, self._features, self._added))


def _with_variations(values: Array) -> Array:
    """Shape (rows, 2, points): each row of ``values``, and its total variation so far."""
    return np.stack([values, np.abs(np.diff(values, prepend=values[:, :1])).cumsum(axis=1)], axis=1)


# What follows runs on one particle in the loop, and on arrays of all of them as its twin.
_min, _max = in_python(np.minimum)(min), in_python(np.maximum)(max)
_where = in_python(np.where)(inlined(lambda holds, yes, no: yes if holds else no))


@partial(deferred, price=1.5)  # Seconds, as measured.
def _examine_all(way: Array, drift: _Drift, scale: float, slip: float, found: Array) -> bool:
    for cell in range(way.shape[1]):
        for i in range(way.shape[2]):
            _examine(cell, i, way, drift, scale, slip, found)
    return True


@inlined
def _examine(
    cell: Any, i: Any, way: Array, drift: _Drift, scale: float, slip: float, found: Array
) -> None:
    """Raise ``found[0]`` to a particle's ratio, and ``found[k]`` to the |φₖ′| that it felt."""
    partials, features, added = drift
    start, ahead = np.float64(way[0, cell, i]), np.float64(way[1, cell, i])
    change, end = np.float64(way[2, cell, i]), np.float64(way[4, cell, i])
    allowed, move = np.float64(way[3, cell, i]) + slip, abs(end - start)
    low, high = _min(start, _min(ahead, end)), _max(start, _max(ahead, end))
    row, unseen = cell * (len(added) > 1), 0.0
    rise = added[row, 0, -1] - added[row, 0, 0]
    wiggles = (added[row, 1, -1] - abs(rise)) * scale > slip / 100
    if may_hold(wiggles):
        unseen = wiggles * _turns(added, row, low, high)
    for k in range(1, len(features)):
        unseen = unseen + abs(partials[k, cell]) * _turns(features, k, low, high)
        _raise(found, k, abs(features[k, 0, _part(features, low)]))
    ratio = (abs(change) + scale * unseen) / (move + allowed)
    if may_hold(abs(change) / allowed > found[0]):  # Otherwise it cannot bend enough.
        ends = _drift_at(start, cell, drift) + _drift_at(ahead, cell, drift)
        bend = scale * (2 * _drift_at((start + ahead) / 2, cell, drift) - ends)
        ratio = _max(ratio, _min(abs(bend), abs(change)) / allowed)
    if may_hold(ratio > found[0]):
        rate = change / (start - ahead)
        rise = scale * (_drift_at(end, cell, drift) - _drift_at(start, cell, drift))
        off_line = abs(rise + rate * (end - start)) + scale * unseen
        in_well = _max(_max(move / allowed, off_line / slip), rate / _STIFFEST)
        _raise(found, 0, _where(change * (ahead - start) < 0, _min(ratio, in_well), ratio))


@in_python(lambda found, k, values: found.put(k, values.max(initial=found[k])))
@inlined
def _raise(found: Array, k: int, value: float) -> None:
    found[k] = max(found[k], value)


@inlined
def _part(table: Array, x: Any) -> Any:
    parts = table.shape[2] - 1
    return _min(_max(np.int64(x * parts), 0), parts - 1)


@inlined
def _turns(table: Array, row: Any, low: Any, high: Any) -> Any:
    """Two ends tell all about a monotone function. This is what they miss of another."""
    a, b = _part(table, low), _part(table, high) + 1
    return table[row, 1, b] - table[row, 1, a] - abs(table[row, 0, b] - table[row, 0, a])


@inlined
def _read(table: Array, row: Any, x: Any) -> Any:
    i = _part(table, x)
    share = x * (table.shape[2] - 1) - i
    return table[row, 0, i] + share * (table[row, 0, i + 1] - table[row, 0, i])


@inlined
def _drift_at(x: Any, cell: Any, drift: _Drift) -> Any:
    """b(x) - Σₖ DₖF·φₖ′(x), by linear interpolation."""
    partials, features, added = drift
    total = _read(added, cell * (len(added) > 1), x) - partials[0, cell]
    for k in range(1, len(features)):
        total -= partials[k, cell] * _read(features, k, x)
    return total
