"""The cells on which an engine works: a quadrature rule for the labels, taken in pairs i ≤ j."""

from functools import cached_property
from typing import Any

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.errors import UnsuitableCellsError
from graphon_mv.graphons.step import block_of, midpoints

#: Nodes that an interpolation goes through. Its order is that of the best rule with equal cells.
_STENCIL = 6


class Cells:
    """The upper triangle of a grid, row by row. A *packed* array has one entry for each cell.

    Parameters
    ----------
    widths : array of shape (size,)
        The weights of the rule. The last ones may be 0: such a *tracer* feels the mean field and
        does not act on it, which gives Γ at any label.
    nodes : array of shape (size,), optional
        The label that stands for each block. By default its midpoint.
    breaks : array, optional
        Labels across which a kernel on these cells need not be smooth.
    """

    def __init__(self, widths: Array, nodes: Array | None = None, breaks: Any = ()) -> None:
        self.breaks = np.asarray(breaks, dtype=np.float64)
        self.widths, self.nodes = widths, midpoints(widths) if nodes is None else nodes
        #: Blocks a side, tracers included.
        self.size = len(widths)
        #: The length of a packed array.
        self.count = self.size * (self.size + 1) // 2
        self.tracers = int((widths == 0).sum())

    def with_tracers(self, labels: Array) -> "Cells":
        """The same rule, with further tracers at ``labels``."""
        return Cells(np.append(self.widths, 0 * labels), np.append(self.nodes, labels), self.breaks)

    @cached_property
    def blocks(self) -> "Cells":
        """The same rule without its tracers."""
        end = self.size - self.tracers
        return Cells(self.widths[:end], self.nodes[:end], self.breaks) if self.tracers else self

    @cached_property
    def interpolation(self) -> Array:
        """The matrix from values at the blocks' nodes to values at all nodes, tracers included.

        It is Lagrange's, through the nearest nodes on the same side of every break.
        """
        size = self.blocks.size
        matrix, side = np.eye(self.size, size), np.searchsorted(self.breaks, self.nodes, "right")
        for k in range(size, self.size):
            own = np.flatnonzero(side[:size] == side[k])
            if not len(own):
                raise UnsuitableCellsError(
                    f"labels holds {self.nodes[k]:g}, in a part of the start that is too thin for "
                    "the equal cells which a functional, or a sigma that reads gamma, needs.",
                    "Drop that label, or pass a resolution that puts a cell there.",
                )
            near = own[np.argsort(np.abs(self.nodes[own] - self.nodes[k]))[:_STENCIL]]
            others = ~np.eye(len(near), dtype=bool)
            gaps = np.where(others, self.nodes[near, None] - self.nodes[near], 1)
            matrix[k, near] = ((self.nodes[k] - self.nodes[near]) / gaps).prod(axis=1, where=others)
        return matrix

    @cached_property
    def upper(self) -> tuple[Array, Array]:
        """The row and the column of each cell."""
        rows, columns = np.triu_indices(self.size)
        return rows, columns

    @cached_property
    def index(self) -> Array:
        """The cell of each entry of the full matrix."""
        index = np.empty((self.size, self.size), dtype=np.int64)
        index[self.upper] = index.T[self.upper] = np.arange(self.count)
        return index

    @cached_property
    def flat(self) -> Array:
        """The place of each cell in a flattened matrix."""
        return self.upper[0] * self.size + self.upper[1]

    @cached_property
    def labels(self) -> tuple[Array, Array]:
        """The labels (x, y) of each cell."""
        return self.nodes[self.upper[0]], self.nodes[self.upper[1]]

    def at(self, x: Array, y: Array) -> Array:
        """The cell of positive area that holds each pair of labels."""
        widths = self.blocks.widths
        return self.index[block_of(widths, x), block_of(widths, y)]

    def pack(self, matrices: Any) -> Any:
        """From shape (..., size, size) to (..., count)."""
        return matrices[..., self.upper[0], self.upper[1]]

    def unpack(self, packed: Array, axis: int = -1) -> Array:
        """Replace the ``axis`` of cells by two of length ``size``."""
        return np.take(packed, self.index, axis=axis)

    @cached_property
    def areas(self) -> Array:
        """The share of the unit square that each cell and its mirror image cover."""
        return self._pair_weights(self.widths)

    @cached_property
    def measures(self) -> Array:
        """The weights of `norm`, of shape (count, measures). Each column has sum 1."""
        sides = [self.widths, np.ones(self.size)] + [self.widths == 0] * bool(self.tracers)
        return np.stack([self._pair_weights(side / side.sum()) for side in sides]).T

    def norm(self, errors: Array) -> Array:
        """The size of an error of shape (..., count), in which every tolerance is meant.

        It is the RMS weighted by area. So that a small block cannot hide in that, the RMS with all
        blocks counted alike, or that over the tracers alone, takes its place if it is larger.
        """
        return self.norm_from_squares(np.square(errors))

    def norm_from_squares(self, squares: Array) -> Array:
        """`norm` from estimates of the squared errors, some of which may be negative."""
        return norm_from_squares(squares, self.measures)

    def _pair_weights(self, side: Array) -> Array:
        rows, columns = self.upper
        return side[rows] * side[columns] * (2 - (rows == columns))


def norm_from_squares(squares: Array, measures: Array) -> Array:
    """The largest RMS along the last axis, in any of the columns of ``measures``."""
    return norm_from_means(np.einsum("...c,cm->...m", squares, measures))


def norm_from_means(means: Array) -> Array:
    """The same, from the mean square in each measure."""
    return np.sqrt(means.max(axis=-1, initial=0))
