"""The error from the labels, measured: the limit on a grid against that on a better one.

Tracers carry the first grid's labels into the second, so nothing is interpolated. Where cells hold
averages, the second grid cuts each of them in three instead.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_edges, block_of, block_widths
from graphon_mv.limit.labels.fronts import ROUNDED_BY, SEPARATED, find_fronts
from graphon_mv.limit.labels.grids import Grid, Grids
from graphon_mv.limit.labels.rules import midpoint
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.solution import Errors, Solution
from graphon_mv.limit.start import Start

#: A quick solver for the problem on any cells.
Surrogate: TypeAlias = Callable[[MeanField], Solution]

#: The share of the first grid's error that the second keeps, and so the gap lacks: usually at most
#: the first of these. Past the second, what is left is small beside the errors of other kinds.
_USUALLY_KEPT, _MOST_KEPT = 0.25, 0.9
#: Nodes a side at which smooth solutions are compared, and labels between the nodes.
_PROBES, _TRACERS = 16, 8
#: In averaged cells, a standard deviation below this share of the box is judged by its square.
_LEAST_SPREAD = 0.1


class Measurement(NamedTuple):
    """A grid with the start on it, and the errors that it leaves."""

    grid: Grid
    start: Start
    errors: Errors
    #: The worst of them, as a share of the box.
    error: float
    #: The same among Γ and the observed values alone.
    main_error: float
    #: Whether parts have separated at a label that the grid can only round.
    has_front: bool


def measure(grids: Grids, grid: Grid, surrogate: Surrogate) -> Measurement:
    """Solve on ``grid`` and on a better one."""

    def solve(cells: Cells) -> Solution:
        return surrogate(MeanField(grids.problem, cells, start=grids.start(cells)))

    # A rule of high order gives the result through tracers, which a user's function interpolates.
    tracers = (
        grids.labels if grid.rule is midpoint else np.append(midpoint(_TRACERS)[0], grids.labels)
    )
    own = solve(grid.cells.with_tracers(tracers))
    cells = own.mean_field.cells
    fronts, formed = find_fronts(own.fields["gamma"] / grids.problem.width, cells, cells.breaks)
    has_front, kept = not grids.crossing_jump and bool(fronts.any()), _USUALLY_KEPT
    if grids.crossing_jump and grids.can_afford(3 * grid.cells.size):
        thirds = block_widths(np.repeat(grid.cells.widths / 3, 3), 3 * grid.cells.size)
        better = Grid(midpoint, Cells(thirds, None, grid.cells.breaks))
        errors = _gaps_from_thirds(own, solve(better.cells.with_tracers(grids.labels)))
        # A third of a cell that a jump cuts near its edge loses almost as much as the whole cell.
        before, after = (_mixing(each.cells, grids.survey.jumps) for each in (grid, better))
        kept = min(max(after / (before + 1e-9), kept), _MOST_KEPT)
    else:
        better, probes = _better(grids, grid, has_front), _probes(grids, cells, has_front)
        other = solve(better.cells.with_tracers(cells.nodes[probes]))
        errors = _gaps_at_rows(own, other, probes, better.cells.size + np.arange(len(probes)))
    if has_front and formed.any():  # The better grid rounds it too, and maybe to the same place.
        share = ROUNDED_BY * np.count_nonzero(fronts) ** 0.5 * grid.cells.size / better.cells.size
        moved = _gaps_from_moving(own, int(formed.argmax()), solve)
        errors = {name: np.hypot(error, share * moved[name]) for name, error in errors.items()}
    errors = {name: error / (1 - kept) for name, error in errors.items()}
    if (unseen := grids.start_error(better)) > grids.goal:  # Both grids may share this error.
        errors["gamma"] = np.maximum(errors["gamma"], unseen * grids.problem.width)
    main = {name: errors[name] for name in ("gamma", *own.values)}
    return Measurement(
        grid, own.mean_field.start, errors, own.worst(errors), own.worst(main), has_front
    )


def _mixing(cells: Cells, jumps: Array) -> float:
    """The covariance that averaging loses at unit ``jumps``: Σ width·p(1 - p), for cuts at p."""
    block, edges = block_of(cells.widths, jumps), block_edges(cells.widths)
    return float(((jumps - edges[block]) * (edges[block + 1] - jumps) / cells.widths[block]).sum())


def _better(grids: Grids, grid: Grid, has_front: bool) -> Grid:
    """The smallest grid that is clearly better at the start. Its size is even, like the first."""
    size, enough = grid.cells.size, max(grids.start_error(grid) / 4, grids.goal / 100)
    # At a front every rule has order 1. Elsewhere a higher order is worth more than size.
    least = 2 if has_front else 1.5 if grid.rule is grids.best_rule else 1
    options = [
        (rule, 2 * int(factor * size / 2) + 2)
        for factor in (1, 1.5, 2, 3)
        for rule in dict.fromkeys([grids.best_rule, midpoint])
        if factor >= max(least, 2 * (rule is midpoint))
    ]
    options = [o for o in options if grids.can_afford(o[1])] or [(grids.best_rule, size + 5)]
    return grids.first_within(enough, (grids.grid(*option) for option in options))


def _probes(grids: Grids, own: Cells, has_front: bool) -> Array:
    """The rows at which to compare: evenly spread, on each side of each break, and the tracers."""
    cells = own.blocks
    count = cells.size if has_front else _PROBES if grids.can_afford(3 * cells.size) else 4
    spread = (midpoint(min(count, cells.size))[0] * cells.size).astype(int)
    sides = np.unique(np.searchsorted(cells.breaks, cells.nodes), return_index=True)[1]
    return np.concatenate([np.union1d(spread, sides), np.arange(cells.size, own.size)])


def _gaps_from_moving(own: Solution, front: int, solve: Callable[[Cells], Solution]) -> Errors:
    """What it does to move the front after the block ``front`` by one cell.

    The next block gets that one's label, so there can be no tracers, which are interpolated. Rows
    that change sides are left out.
    """
    cells = own.mean_field.cells.blocks
    nodes, kept = cells.nodes.copy(), cells.pack(own.mean_field.cells.index)
    nodes[front + 1] = nodes[front]
    other = solve(Cells(cells.widths, nodes, cells.breaks))
    squares = cells.unpack((own.fields["gamma"][:, kept] - other.fields["gamma"]) ** 2)
    changes = np.sqrt(np.median(squares, axis=-1).max(axis=0)) / own.mean_field.problem.width
    stays = changes <= max(SEPARATED, np.median(changes))
    stays[front + 1] = False
    return _gaps_at_rows(own, other, *[np.flatnonzero(stays)] * 2)


def _gaps_at_rows(own: Solution, other: Solution, probes: Array, rows: Array) -> Errors:
    """Between the rows ``probes`` of ``own``, and the ``rows`` of ``other`` with their labels."""
    mine, theirs = own.mean_field.cells, other.mean_field.cells
    # Each probe stands for the blocks that are nearest to it.
    inner = probes[probes < mine.blocks.size]
    nearest = np.searchsorted((inner[:-1] + inner[1:]) / 2, np.arange(mine.blocks.size))
    compared = Cells(np.bincount(nearest, mine.blocks.widths, len(probes)), mine.nodes[probes])
    here = compared.pack(mine.index[np.ix_(probes, probes)])
    there = compared.pack(theirs.index[np.ix_(rows, rows)])
    return {
        name: own.size((q - other.quantities[name]) ** 2)
        if q.ndim == 1
        else own.size((q[:, here] - other.quantities[name][:, there]) ** 2, compared)
        for name, q in own.quantities.items()
    }


def _gaps_from_thirds(own: Solution, other: Solution) -> Errors:
    mine, theirs = own.mean_field.cells, other.mean_field.cells
    size = mine.blocks.size
    parts = np.concatenate([np.arange(3 * size), np.arange(3 * size, theirs.size).repeat(3)])
    rows, columns = (parts.reshape(-1, 3)[block] for block in mine.upper)
    ninths = theirs.index[rows[:, :, None], columns[:, None]].reshape(-1, 9)
    fields = {name: other.fields[name][:, ninths].mean(axis=2) for name in own.fields}
    fields["variance"] += other.fields["gamma"][:, ninths].var(axis=2)
    errors = own.gaps(replace(own, fields=fields, values=other.values))
    # Without noise a cell's variance comes from its extent alone, which a root would magnify.
    spread = np.maximum(own.quantities["std"], _LEAST_SPREAD * own.mean_field.problem.width)
    return errors | {
        "std": own.size(((fields["variance"] - own.fields["variance"]) / (2 * spread)) ** 2)
    }
