"""The cells on which an engine works: the pairs i ≤ j of blocks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.step import block_of, midpoints


@dataclass(frozen=True, eq=False)
class Cells:
    """The upper triangle of a grid, row by row. A *packed* array has one entry for each cell."""

    widths: Array

    @property
    def size(self) -> int:
        """Blocks a side."""
        return len(self.widths)

    @property
    def count(self) -> int:
        """The length of a packed array."""
        return self.size * (self.size + 1) // 2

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
    def labels(self) -> tuple[Array, Array]:
        """The midpoint (x, y) of each cell."""
        centres = midpoints(self.widths)
        return centres[self.upper[0]], centres[self.upper[1]]

    def at(self, x: Array, y: Array) -> Array:
        """The cell that holds each pair of labels."""
        return self.index[block_of(self.widths, x), block_of(self.widths, y)]

    def pack(self, matrices: Array) -> Array:
        """From shape (..., size, size) to (..., count)."""
        return matrices[..., self.upper[0], self.upper[1]]

    def unpack(self, packed: Array, axis: int = -1) -> Array:
        """Replace the ``axis`` of cells by two of length ``size``."""
        return np.take(packed, self.index, axis=axis)
