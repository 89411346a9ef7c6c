"""Quadrature rules for the labels, with a cell's edge on each of some ``breaks``."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy.special import roots_legendre

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_widths

#: From a count to that many nodes in (0, 1), and their weights.
Rule: TypeAlias = Callable[[int], tuple[Array, Array]]

#: Chebyshev's four nodes in (-1, 1), which integrate quintics with equal weights.
_CHEBYSHEV = np.sort(np.roots([45, 0, -30, 0, 1]))
CHEBYSHEV_NODES = len(_CHEBYSHEV)


def midpoint(count: int) -> tuple[Array, Array]:
    """Equal cells, of order 2."""
    return (np.arange(count) + 0.5) / count, np.full(count, 1 / count)


def gauss(count: int) -> tuple[Array, Array]:
    """Gauss-Legendre. Each node lies in the cell that its weight gives it."""
    nodes, weights = roots_legendre(count)
    return (nodes + 1) / 2, weights / 2


def chebyshev(count: int) -> tuple[Array, Array]:
    """Equal cells, of order 6, for a ``count`` that `CHEBYSHEV_NODES` divides."""
    centres = midpoint(count // CHEBYSHEV_NODES)[0]
    return (centres[:, None] + _CHEBYSHEV / (2 * len(centres))).ravel(), midpoint(count)[1]


def composite(rule: Rule, size: int, breaks: Array) -> Cells:
    """About ``size`` cells a side: ``rule`` on each interval between breaks, by its length."""
    edges = np.concatenate([[0], breaks, [1]])
    lengths = np.diff(edges)
    # Gauss's order follows its count, so even a short interval gains nodes as the size grows.
    counts = np.maximum(np.round(size * lengths), size // 16 if rule is gauss else 1)
    pieces = [rule(max(int(count), 1)) for count in counts]
    nodes = [
        left + length * own for left, length, (own, _) in zip(edges, lengths, pieces, strict=False)
    ]
    widths = np.concatenate(
        [length * own for length, (_, own) in zip(lengths, pieces, strict=True)]
    )
    return Cells(
        block_widths(widths, len(widths)),
        None if rule is midpoint else np.concatenate(nodes),
        breaks,
    )
