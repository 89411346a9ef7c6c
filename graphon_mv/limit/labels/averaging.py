"""The law of the start over a whole cell, for cells in which no one label can stand for it."""

import math

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_of, common_refinement
from graphon_mv.limit.labels.rules import gauss
from graphon_mv.limit.labels.survey import Survey, signature, spread_evenly
from graphon_mv.limit.start import Start, on_own_blocks
from graphon_mv.problem import Problem

#: A cell's values are pooled into this many bins of their range, which keeps the mean exactly,
#: and all but a thousandth of the variance.
_BINS = 32
#: Points a side at which a cell is read to see whether a jump crosses it.
_LOOKS = 9
#: The most strata a side in which a crossed cell is sampled.
_MOST_STRATA = 160
_POINTS_AT_ONCE = 2**19


def start_on(problem: Problem, resolution: int | None, tracers: Array | None = None) -> Start:
    """The start on its own blocks or on equal cells, averaged if sampling could miss a block."""
    own = problem.initial.widths
    if own is not None and resolution is None:
        return on_own_blocks(problem)
    cells = problem.cells(resolution)
    is_finer = own is not None and own.min() * cells.size < 1 - 1e-9
    if tracers is not None and len(tracers):  # A field is not to be interpolated across a jump.
        cells = Cells(cells.widths, None, Survey(problem, tracers).jumps).with_tracers(tracers)
    return _average_blocks(problem, cells) if is_finer else Start(problem, cells)


def _average_blocks(problem: Problem, cells: Cells) -> Start:
    """A start that has blocks of its own, averaged exactly over each of ``cells``."""
    own = problem.initial.widths
    assert own is not None
    blocks, tracers = cells.blocks, np.arange(cells.blocks.size, cells.size)
    lengths, old, new = common_refinement(own, blocks.widths)
    old, new = np.append(old, block_of(own, cells.nodes[tracers])), np.append(new, tracers)
    lengths = np.append(lengths, np.ones(len(tracers)))
    checks.require_memory(100 * len(lengths) ** 2, "Averaging initial", "Coarsen it first.")
    i, j = np.nonzero(new[:, None] <= new)
    values, weights = (a[Cells(own).index[old[i], old[j]]] for a in on_own_blocks(problem).atoms(1))
    cell = cells.index[new[i], new[j]]
    table = _pooled(cell, values, weights * (lengths[i] * lengths[j])[:, None], cells.count)
    return Start(problem, cells, table, is_averaged=True)


def average_function(problem: Problem, cells: Cells, jump: float, goal: float) -> Start:
    """A start with jumps of about this size along curves, averaged over each of ``cells``."""
    # One random point in each of k×k strata misjudges an area by about k^(-3/2)/3.
    strata, rng = min(math.ceil((3 * goal) ** (-2 / 3)), _MOST_STRATA), np.random.default_rng(0)
    corners = np.indices((strata, strata)).reshape(2, 1, -1)
    rough = _crossed(problem, cells, jump) | problem.initial.is_continuous
    tables = []
    for some in _batches(np.flatnonzero(rough), strata**2):
        u, v = (corners + rng.random((2, len(some), strata**2))) / strata
        tables.append((some, *_sampled_law(problem, *_places(cells, some, u, v))))
    u, v = (a.ravel() for a in np.meshgrid(*[gauss(2)[0]] * 2))
    for some in _batches(np.flatnonzero(~rough), len(u)):
        tables.append((some, *_sampled_law(problem, *_places(cells, some, u, v))))
    values, weights = np.zeros((2, cells.count, max(own.shape[1] for _, own, _ in tables)))
    for some, own, masses in tables:
        values[some] = own[:, -1:]
        values[some, : own.shape[1]], weights[some, : own.shape[1]] = own, masses
    return Start(problem, cells, (values, weights), is_averaged=True)


def _crossed(problem: Problem, cells: Cells, jump: float) -> Array:
    """Fourth differences within a cell are tiny for a smooth start, and at least a jump's size."""
    u, v = (a.ravel() for a in np.meshgrid(*[np.linspace(1e-6, 1 - 1e-6, _LOOKS)] * 2))
    crossed = np.empty(cells.count, dtype=bool)
    for some in _batches(np.arange(cells.count), len(u)):
        values = signature(problem, *_places(cells, some, u, v)).reshape(-1, _LOOKS, _LOOKS)
        bends = [np.abs(np.diff(values, 4, axis)).max(axis=(1, 2)) for axis in (1, 2)]
        crossed[some] = np.maximum(*bends) > jump / 10
    return crossed


def _batches(cells: Array, points: int) -> list[Array]:
    size = max(_POINTS_AT_ONCE // points, 1)
    return [cells[first : first + size] for first in range(0, len(cells), size)]


def _places(cells: Cells, some: Array, u: Array, v: Array) -> tuple[Array, Array]:
    """Points (u, v) of the unit square, moved into ``some`` cells."""
    x, y = (
        cells.nodes[block[some], None] + cells.widths[block[some], None] * (share - 0.5)
        for block, share in zip(cells.upper, (u, v), strict=True)
    )
    return x, y


def _sampled_law(problem: Problem, x: Array, y: Array) -> tuple[Array, Array]:
    law, (count, size), x, y = problem.initial, x.shape, x.ravel(), y.ravel()
    if law.is_continuous:
        values = law.quantiles(np.tile(spread_evenly(size), count)[:, None], x, y)
        weights = np.ones_like(values)
    else:
        values, weights = law.atoms(x, y, 1)
    return _pooled(np.arange(count).repeat(size), problem.inside_box(values, x, y), weights, count)


def _pooled(cell: Array, values: Array, weights: Array, count: int) -> tuple[Array, Array]:
    """A few sorted atoms for each of ``count`` cells, from the rows of atoms that fall in it."""
    kept = weights != 0
    cell, values, weights = (
        np.broadcast_to(cell[:, None], kept.shape)[kept],
        values[kept],
        weights[kept],
    )
    low, high = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(low, cell, values)
    np.maximum.at(high, cell, values)
    scale = _BINS / np.where(high > low, high - low, np.inf)
    bins = ((values - low[cell]) * scale[cell]).astype(np.int64).clip(max=_BINS - 1)
    # The negative weights of a quadrature get bins of their own, so that no mean leaves its bin.
    key = (cell * _BINS + bins) * 2 + (weights < 0)
    masses, sums = (
        np.bincount(key, w, 2 * _BINS * count).reshape(count, -1)
        for w in (weights, weights * values)
    )
    order = np.argsort(masses == 0, axis=1, kind="stable")[:, : (masses != 0).sum(axis=1).max()]
    masses, sums = (np.take_along_axis(a, order, axis=1) for a in (masses, sums))
    means = np.divide(sums, masses, out=np.tile(high[:, None], masses.shape[1]), where=masses != 0)
    return means.clip(low[:, None], high[:, None]), masses / masses.sum(axis=1, keepdims=True)
