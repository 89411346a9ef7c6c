"""Fronts: labels at which the rows of Γ have separated, and which a grid can only round."""

import math
from typing import NamedTuple

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells

#: Neighbouring rows this far apart, in shares of the box, and this many times further apart than
#: most, have separated.
SEPARATED, _ABRUPT = 0.1, 5
#: A front has formed once it is this many times the jumps on its two sides together. From `ripple`,
#: those that two grids still told apart had ratios up to 6, and those at rest over 90.
_SHARP = 10
#: The RMS distance from a front to the nearest edge, in cells: that of a uniform rounding.
ROUNDED_BY = 1 / math.sqrt(12)
#: Rows are compared on at least this many columns, which bounds the cost on a fine grid.
_COLUMNS = 32


class Fronts(NamedTuple):
    """The largest jump from each block's row to the next one's, or 0 where there is no front."""

    sizes: Array
    #: The same for fronts that are so sharp that no node tells where in the cell they lie.
    formed: Array


def find_fronts(gamma: Array, cells: Cells, breaks: Array) -> Fronts:
    """Those of a packed ``gamma`` of shape (time, cells), in units of the box's width.

    A jump at one of ``breaks`` is the start's own.
    """
    blocks = cells.blocks
    columns = slice(0, blocks.size, max(blocks.size // _COLUMNS, 1))
    rows, weights = gamma.take(cells.index[: blocks.size, columns], 1), blocks.widths[columns]
    jumps = np.sqrt(np.einsum("tij,j->ti", np.diff(rows, axis=1) ** 2, weights / weights.sum()))
    if not (jumps > SEPARATED).any():
        return Fronts(*np.zeros((2, blocks.size - 1)))
    is_free = np.diff(np.searchsorted(breaks, blocks.nodes)) == 0
    usual = np.median(jumps[:, is_free], axis=1, keepdims=True) if is_free.any() else 0
    sizes = jumps * (is_free & (jumps > np.maximum(SEPARATED, _ABRUPT * usual)))
    beside = np.zeros_like(jumps)
    beside[:, 1:] = jumps[:, :-1] * is_free[:-1]
    beside[:, :-1] += jumps[:, 1:] * is_free[1:]
    return Fronts(sizes.max(axis=0), (sizes * (sizes > _SHARP * beside)).max(axis=0))
