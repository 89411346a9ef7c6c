"""A block model as the optimiser sees it: one vector of values and widths."""

from functools import cache
from typing import NamedTuple

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells


@cache
def cells_of(size: int) -> Cells:
    """The packing of a symmetric matrix with ``size`` blocks a side."""
    return Cells(np.full(size, 1 / size))


def areas(widths: Array) -> Array:
    """`Cells.areas`, without making cells at each of a search's many evaluations."""
    return np.bincount(cells_of(len(widths)).index.ravel(), (widths[:, None] * widths).ravel())


def symmetric(matrix: Array) -> Array:
    """The upper triangle, and its mirror image."""
    return np.triu(matrix) + np.triu(matrix, 1).T


class BlockModel(NamedTuple):
    """Symmetric ``values`` in units of the box, so in [0, 1], on ``widths`` that may be 0."""

    values: Array
    widths: Array

    @classmethod
    def equal(cls, values: Array) -> "BlockModel":
        """``values`` on equal blocks."""
        return cls(values, cells_of(len(values)).widths)

    @classmethod
    def unpacked(cls, x: Array, size: int) -> "BlockModel":
        """The model whose `packed` vector is ``x``."""
        return cls(x[cells_of(size).index], x[-size:])

    @property
    def size(self) -> int:
        """The number of blocks."""
        return len(self.widths)

    def complexity(self) -> tuple[int, int]:
        """The number of blocks, and of values off the walls. Of equal optima, the least is kept."""
        return self.size, int((self.values != self.values.round()).sum())

    def packed(self) -> Array:
        """The value of each cell, and then the widths."""
        return np.concatenate([self.values.take(cells_of(self.size).flat), self.widths])

    def distances(self) -> Array:
        """The largest difference between each two rows, and infinity from a row to itself."""
        gaps = np.abs(self.values[:, None] - self.values).max(-1)
        return gaps + np.diag(np.full(self.size, np.inf))

    def rounded(self, reach: float) -> "BlockModel":
        """Values within ``reach`` of a wall, put on it."""
        walls = self.values.round()
        return self._replace(
            values=np.where(np.abs(self.values - walls) <= reach, walls, self.values)
        )

    def shaken(self, rng: np.random.Generator, blocks: int | slice = slice(None)) -> "BlockModel":
        """The values of ``blocks`` moved a little: off the walls, where they would be held."""
        values = self.values.copy()
        moved = 0.97 * values + 0.03 * symmetric(rng.random(values.shape))
        values[blocks] = values[:, blocks] = moved[blocks]
        return self._replace(values=values)

    def taken(self, blocks: Array, widths: Array) -> "BlockModel":
        """These ``blocks``, which may repeat, in the proportions of ``widths``."""
        return BlockModel(self.values[np.ix_(blocks, blocks)], widths / widths.sum())

    def divided(self, block: int, share: float) -> "BlockModel":
        """The same graphon, with a ``share`` of ``block`` as a new last block."""
        widths = np.append(self.widths, self.widths[block])
        widths[[block, -1]] *= 1 - share, share
        return self.taken(np.append(np.arange(self.size), block), widths)

    def without(self, block: int) -> "BlockModel":
        """One block fewer. The others grow in proportion."""
        kept = np.delete(np.arange(self.size), block)
        return self.taken(kept, self.widths[kept])

    def with_row(self, row: Array, within: float, width: float) -> "BlockModel":
        """One block more, which has the values ``row`` to the others and ``within`` inside."""
        values = np.empty((self.size + 1,) * 2)
        values[:-1, :-1], values[-1, -1] = self.values, within
        values[-1, :-1] = values[:-1, -1] = row
        return BlockModel(values, np.append(self.widths * (1 - width), width))

    def with_closest_merged(self) -> "BlockModel":
        """One block fewer: the two most alike become their average."""
        first, second = np.unravel_index(self.distances().argmin(), self.values.shape)
        shares = np.diag(self.widths)
        shares[first] += shares[second]
        shares = np.delete(shares, second, axis=0)
        widths = shares.sum(1)
        shares /= widths[:, None]
        values = shares @ self.values @ shares.T
        return BlockModel((values + values.T) / 2, widths)
