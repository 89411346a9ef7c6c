"""The labels of the vertices, and the matrices at which the finite system starts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Law
from graphon_mv.graphons.step import are_equal, block_widths, midpoints
from graphon_mv.problem import Problem


def vertex_count(problem: Problem, n: int | None, labels: Any) -> int:
    """``n``, or else the number of given labels, or else the size of the start."""
    if n is not None:
        return checks.count("n", n)
    if not isinstance(labels, str):
        return np.atleast_1d(checks.real_array("labels", labels)).shape[-1]
    widths = problem.initial.widths
    if widths is None or len(widths) == 1 or not are_equal(widths):
        raise TypeError("n is required, since the start is not a matrix. Pass, say, n=256.")
    return len(widths)


def vertex_labels(labels: Any, n: int, replicas: int, rng: np.random.Generator) -> Array:
    """Sorted labels, of shape (n,) if all replicas share them and otherwise (replicas, n)."""
    if isinstance(labels, str):
        if checks.choice("labels", labels, ("grid", "random")) == "grid":
            return midpoints(block_widths(None, n))
        return np.sort(rng.random((replicas, n)))
    given = checks.real_array("labels", labels, decimal=True)
    if given.shape not in {(n,), (replicas, n)} or not given.size:
        raise ValueError(
            f"labels must have one entry for each of n={n} vertices, got shape {given.shape}."
        )
    if not ((given >= 0) & (given <= 1)).all():
        raise ValueError(
            f"labels must lie in [0, 1], but run from {given.min():g} to {given.max():g}."
        )
    return np.sort(given)


def start_matrices(
    problem: Problem, laws: Sequence[Law], labels: Array, rng: np.random.Generator
) -> Array:
    """One matrix for each law, with independent entries on and above the diagonal."""
    if labels.ndim == 1 and all(law is laws[0] for law in laws):
        return _draw(problem, laws[0], labels, len(laws), rng)
    each = np.broadcast_to(labels, (len(laws), labels.shape[-1]))
    return np.concatenate([_draw(problem, *pair, 1, rng) for pair in zip(laws, each, strict=True)])


def _draw(
    problem: Problem, law: Law, labels: Array, copies: int, rng: np.random.Generator
) -> Array:
    cells = Cells(block_widths(None, len(labels)))
    x, y = labels[cells.upper[0]], labels[cells.upper[1]]
    values = law.quantiles(rng.random((cells.count, copies)), x, y)
    return cells.unpack(problem.inside_box(values, x, y).T)
