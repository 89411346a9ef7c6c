"""The law of X(0) in each cell."""

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Bernoulli, Dirac, Quantile
from graphon_mv.problem import Problem


class Start:
    """A problem's start on ``cells``, refused wherever it is outside the box.

    ``which`` picks cells by their packed index.
    """

    def __init__(self, problem: Problem, cells: Cells) -> None:
        self._problem, self._law, self._labels = problem, problem.initial, cells.labels
        #: Whether the law has infinitely many values, so that `atoms` is only a quadrature of it.
        self.is_continuous = isinstance(self._law, Quantile)
        #: Whether X(0) truly sits on the atoms, which then tell its density at a wall.
        self.is_atomic = isinstance(self._law, Dirac | Bernoulli)

    def atoms(self, nodes: int, which: Array | slice = slice(None)) -> tuple[Array, Array]:
        """Values and weights of shape (cells, atoms). A continuous law gets ``nodes`` atoms."""
        x, y = (labels[which] for labels in self._labels)
        values, weights = self._law.atoms(x, y, nodes)
        return self._problem.inside_box(values, x, y), np.array(weights)

    def quantiles(self, levels: Array, which: Array | slice = slice(None)) -> Array:
        """The values at ``levels`` in (0, 1), of shape (cells, levels)."""
        x, y = (labels[which] for labels in self._labels)
        return self._problem.inside_box(self._law.quantiles(levels, x, y), x, y)
