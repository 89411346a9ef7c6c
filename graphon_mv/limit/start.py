"""The law of X(0) in each cell."""

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Bernoulli, Dirac, Law, Tabulated
from graphon_mv.graphons.step import block_widths
from graphon_mv.problem import Problem


class Start:
    """A problem's start at the labels of ``cells``, refused wherever it is outside the box.

    Parameters
    ----------
    table : optional
        Values and weights of shape (cells, atoms), to take its place.
    is_averaged : bool
        Whether that table holds the law over each whole cell, and not at its labels.
    """

    def __init__(
        self,
        problem: Problem,
        cells: Cells,
        table: tuple[Array, Array] | None = None,
        is_averaged: bool = False,
    ) -> None:
        self.cells, self.is_averaged, self._problem = cells, is_averaged, problem
        self._law: Law = problem.initial
        self._x, self._y = cells.labels
        if table is not None:  # Its rows are found by position, which tracers and slivers have too.
            positions = Cells(block_widths(None, cells.size))
            self._law, (self._x, self._y) = Tabulated(positions, *table), positions.labels
        #: Whether the law has infinitely many values, so that `atoms` is only a quadrature of it.
        self.is_continuous = self._law.is_continuous
        #: Whether X(0) truly sits on the atoms, which then tell its density at a wall.
        self.is_atomic = isinstance(problem.initial, Dirac | Bernoulli)

    def atoms(self, nodes: int, which: Array | slice = slice(None)) -> tuple[Array, Array]:
        """Values and weights in the cells ``which``. A continuous law gets ``nodes`` atoms."""
        values, weights = self._law.atoms(self._x[which], self._y[which], nodes)
        return self._inside_box(values, which), np.array(weights)

    def quantiles(self, levels: Array, which: Array | slice = slice(None)) -> Array:
        """The values at ``levels`` in (0, 1), of shape (cells, levels)."""
        values = self._law.quantiles(levels, self._x[which], self._y[which])
        return self._inside_box(values, which)

    def _inside_box(self, values: Array, which: Array | slice) -> Array:
        return self._problem.inside_box(values, *(labels[which] for labels in self.cells.labels))


def on_own_blocks(problem: Problem) -> Start:
    """A start that has blocks, on them. Even one too thin to hold a label keeps its values."""
    return Start(problem, problem.cells(), problem.initial.block_atoms())
