"""The labels of the vertices, and the matrices at which the finite system starts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.laws import Dirac, Law
from graphon_mv.graphons.sampling import sample_matrix, vertex_labels
from graphon_mv.graphons.step import are_equal
from graphon_mv.problem import Problem


def vertex_count(problem: Problem, n: int | None, labels: Any) -> int:
    """``n``, or else the number of given labels, or else the size of the start."""
    if n is not None:
        return checks.count("n", n)
    if not isinstance(labels, str):
        return checks.real_array("labels", labels).size
    widths = problem.initial.widths
    if widths is None or len(widths) == 1 or not are_equal(widths):
        raise TypeError("n is required, since the start is not a matrix. Pass, say, n=256.")
    return len(widths)


def sorted_labels(labels: Any, n: int, replicas: int, rng: np.random.Generator) -> Array:
    """Of shape (replicas, n) if they are random, and otherwise (n,)."""
    if isinstance(labels, str) and labels == "random":
        return np.stack([vertex_labels(labels, n, rng) for _ in range(replicas)])
    return np.sort(vertex_labels(labels, n, rng))


def start_matrices(
    problem: Problem, laws: Sequence[Law], labels: Array, rng: np.random.Generator
) -> Array:
    """One matrix for each law, with independent entries on and above the diagonal."""
    if labels.ndim == 1 and len(laws) > 1 and isinstance(laws[0], Dirac) and laws[0] is laws[1]:
        return start_matrices(problem, laws[:1], labels, rng).repeat(len(laws), axis=0)
    matrices = []
    for law, own in zip(laws, np.broadcast_to(labels, (len(laws), labels.shape[-1])), strict=True):
        values = sample_matrix(law, labels=own, rng=rng)[..., None]
        matrices.append(problem.inside_box(values, *np.broadcast_arrays(own[:, None], own))[..., 0])
    return np.stack(matrices)
