"""Fronts: labels at which the rows of Γ have separated, and which a grid can only round."""

import math

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells

#: Neighbouring rows this far apart, in shares of the box, and this many times further apart than
#: most, have separated.
SEPARATED, _ABRUPT = 0.1, 5
#: The RMS distance from a front to the nearest edge, in cells: that of a uniform rounding.
ROUNDED_BY = 1 / math.sqrt(12)
#: Rows are compared on at least this many columns, which bounds the cost on a fine grid.
_COLUMNS = 32


def front_sizes(gamma: Array, cells: Cells, breaks: Array) -> Array:
    """The largest jump from each block's row to the next one's, or 0 where there is no front.

    ``gamma`` is packed, of shape (time, cells), in units of the box's width. A jump at one of
    ``breaks`` is the start's own.
    """
    blocks = cells.blocks
    columns = slice(0, blocks.size, max(blocks.size // _COLUMNS, 1))
    rows, weights = gamma.take(cells.index[: blocks.size, columns], 1), blocks.widths[columns]
    jumps = np.sqrt(np.einsum("tij,j->ti", np.diff(rows, axis=1) ** 2, weights / weights.sum()))
    is_free = np.diff(np.searchsorted(breaks, blocks.nodes)) == 0
    usual = np.median(jumps[:, is_free], axis=1, keepdims=True) if is_free.any() else 0
    return (jumps * (is_free & (jumps > np.maximum(SEPARATED, _ABRUPT * usual)))).max(axis=0)
