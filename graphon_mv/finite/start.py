"""The labels of the vertices, and the matrices at which the finite system starts."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.laws import Dirac, Law, Tabulated
from graphon_mv.graphons.sampling import sample_matrix, vertex_labels
from graphon_mv.graphons.step import are_equal
from graphon_mv.problem import Problem


def vertex_count(problem: Problem, n: int | None, labels: Any) -> int:
    """``n``, or else the number of given labels, or else the size of the start."""
    if n is not None:
        return checks.count("n", n)
    if not isinstance(labels, str):
        return checks.real_array("labels", labels).size
    widths, is_limit = problem.initial.widths, isinstance(problem.initial, Tabulated)
    if widths is None or len(widths) == 1 or not are_equal(widths) or is_limit:
        raise TypeError("n is required, since the start is not a matrix. Pass, say, n=256.")
    return len(widths)


def generators(law: Law, seed: int, replicas: int, count: int) -> list[np.random.Generator]:
    """Independent streams. A run that goes on from another gets new ones, even on the same seed.

    The same noise twice would add up to twice the variance that it should.
    """
    if law.run_labels is None:
        return np.random.default_rng(seed).spawn(count)
    last = sample_matrix(law.for_replicas(replicas)[0], law.run_labels.shape[-1], labels="grid")
    return np.random.default_rng([zlib.crc32(last.tobytes()), seed]).spawn(count)


def places_and_labels(
    law: Law, labels: Any, n: int, replicas: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Where the start is read, and the labels to record. Each is (n,) or (replicas, n).

    A run that goes on from another of its size keeps the vertices, and does not sample them again.
    """
    places, kept = _sorted_labels(labels, n, replicas, rng), law.run_labels
    if kept is None or kept.shape[-1] != n:
        return places, places
    if not isinstance(labels, str) and not np.allclose(places, np.sort(kept), 0, checks.ROUNDING):
        raise ValueError(
            "labels differ from those of the run that initial goes on from. Leave labels out, or "
            "to sample its last matrix as a graphon, start from run.weights.isel(time=-1)."
        )
    return vertex_labels("grid", n, rng), kept.copy()


def _sorted_labels(labels: Any, n: int, replicas: int, rng: np.random.Generator) -> Array:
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
