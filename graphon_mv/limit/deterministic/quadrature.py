"""Quadrature that finds the jumps of its integrand, and the atoms of a start."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import legendre

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.mean_field import MeanField

PANEL_NODES = 8
_MOST_SPLITS = 400
_NODES, _WEIGHTS = legendre.leggauss(PANEL_NODES)
# A panel is also sampled just inside its ends, where a jump would hide from the nodes.
_ENDS = np.array([-1, 1]) * (1 - 1e-10)
_SAMPLES = (np.concatenate([_NODES, _ENDS]) + 1) / 2
_TO_ENDS = np.linalg.solve(
    legendre.legvander(_NODES, PANEL_NODES - 1).T, legendre.legvander(_ENDS, PANEL_NODES - 1).T
)


def panel_rule(left: Array, length: Array) -> tuple[Array, Array]:
    """Gauss nodes and weights on panels of shape (..., panels), joined along the last axis."""
    nodes = left[..., None] + length[..., None] * _SAMPLES[:PANEL_NODES]
    weights = length[..., None] * _WEIGHTS / 2
    return nodes.reshape(*left.shape[:-1], -1), weights.reshape(*left.shape[:-1], -1)


def adaptive_rule(
    function: Callable[[Array], Array], rows: int, panels: int | Array, accuracy: float, name: str
) -> tuple[Array, Array]:
    """Nodes in (0, 1) and weights, of shape (rows, nodes), for each row of ``function``.

    Each row starts with ``panels``, a number of equal ones or their edges, and halves its worst
    one until polynomials follow ``function`` to ``accuracy`` in L¹.
    ``name`` is what an error calls the function.
    """

    def misfit(left: Array, length: Array) -> Array:
        levels = left[..., None] + length[..., None] * _SAMPLES
        values = function(levels.reshape(rows, -1)).reshape(levels.shape)
        gaps = np.einsum("rpn,ne->rpe", values[..., :-2], _TO_ENDS) - values[..., -2:]
        return length * np.abs(gaps).max(axis=-1)

    edges = np.linspace(0, 1, panels + 1) if isinstance(panels, int) else panels
    left, length = np.tile(edges[:-1], (rows, 1)), np.tile(np.diff(edges), (rows, 1))
    errors, row = misfit(left, length), np.arange(rows)
    for _ in range(_MOST_SPLITS):
        if errors.sum(axis=1).max() <= accuracy:
            return panel_rule(left, length)
        worst = errors.argmax(axis=1)
        start, half = left[row, worst], length[row, worst] / 2
        halves = misfit(np.column_stack([start, start + half]), np.column_stack([half, half]))
        length[row, worst], errors[row, worst] = half, halves[:, 0]
        left, length = np.column_stack([left, start + half]), np.column_stack([length, half])
        errors = np.column_stack([errors, halves[:, 1]])
    raise EngineLimitError(
        f"{name} is too rough to integrate to this tolerance in {left.shape[1]} pieces.",
        "Loosen tolerance, or use solve_limit.",
    )


def start_atoms(field: MeanField, which: Array, nodes: int, accuracy: float) -> tuple[Array, Array]:
    """Values and weights of the start in the cells ``which``, of shape (cells, atoms).

    A `Quantile` gets at least ``nodes`` atoms, and more where it jumps or is steep, until it is
    followed to ``accuracy`` times the box's width. Any other start is exact.
    """
    start = field.start
    if not start.is_continuous:
        return start.atoms(nodes, which)
    checks.require_memory(
        120 * len(which) * nodes,
        f"initial, with {nodes} atoms in each of {len(which)} cells,",
        "Lower resolution or loosen tolerance.",
    )
    levels, weights = adaptive_rule(
        lambda u: start.quantiles(u, which),
        len(which),
        -(-nodes // PANEL_NODES),
        accuracy * field.problem.width,
        "Quantile's function",
    )
    return start.quantiles(levels, which), weights
