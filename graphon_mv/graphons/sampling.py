"""Matrices and graphs sampled from a graphon."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array, Seed
from graphon_mv.graphons.convert import GraphonLike
from graphon_mv.graphons.laws import Dirac, Law, require_probabilities
from graphon_mv.graphons.step import check_labels, grid_labels

_PAIRS_AT_ONCE = 2**18
_BYTES_PER_EDGE = 300

#: Every pair of vertices is visited, so the time grows as n².
MOST_VERTICES = 100_000


def sample_matrix(
    graphon: GraphonLike, n: int | None = None, *, labels: Any = "random", rng: Seed = None
) -> Array:
    """The n × n matrix W(Uᵢ, Uⱼ), diagonal included.

    Parameters
    ----------
    graphon
        A graphon in any form. With a law (`Bernoulli`, `Quantile`), the entries on and above the
        diagonal are independent draws from it.
    n : int, optional
        Vertices. By default the number of given labels.
    labels : {"random", "grid"} or array of shape (n,)
        Sorted independent uniforms, the midpoints (i + ½)/n, or your own, kept in their order.
    rng : int or numpy.random.Generator, optional
    """
    generator = np.random.default_rng(checks.seed_from(rng))
    places = vertex_labels(labels, n, generator)
    size = len(places)
    checks.require_memory(9 * size**2, f"n={size}", "Lower it.")
    matrix = np.empty((size, size))
    for i, j, values in _entries(_law(graphon), places, generator, diagonal=True):
        matrix[i, j] = matrix[j, i] = values
    return matrix


def sample_graph(
    graphon: GraphonLike, n: int | None = None, *, labels: Any = "random", rng: Seed = None
) -> Any:
    """A simple graph in which i and j are joined with probability W(Uᵢ, Uⱼ), independently.

    The arguments are those of `sample_matrix`, and one seed gives both the same labels.

    Returns
    -------
    networkx.Graph
        On the nodes 0, …, n - 1, each with its ``"label"``.
    """
    import networkx as nx

    generator = np.random.default_rng(checks.seed_from(rng))
    places = vertex_labels(labels, n, generator)
    law = _law(graphon)
    if len(places) > 1024:
        _require_room(law, places)
    graph = nx.Graph()
    graph.add_nodes_from((node, {"label": label}) for node, label in enumerate(places.tolist()))
    for i, j, chances in _entries(law, places, generator, diagonal=False):
        require_probabilities("graphon", chances, places[i], places[j])
        joined = generator.random(len(chances)) < chances
        graph.add_edges_from(zip(i[joined].tolist(), j[joined].tolist(), strict=True))
    return graph


def _entries(
    law: Law, labels: Array, generator: np.random.Generator, *, diagonal: bool
) -> Iterator[tuple[Array, Array, Array]]:
    """Rows, columns and values of the upper triangle, a few rows at a time."""
    size = len(labels)
    skip, rows = int(not diagonal), max(_PAIRS_AT_ONCE // size, 1)
    for first in range(0, size - skip, rows):
        i, j = np.triu_indices(min(rows, size - first), first + skip, size)
        i += first
        yield i, j, law.quantiles(generator.random((len(i), 1)), labels[i], labels[j])[:, 0]


def _law(graphon: GraphonLike) -> Law:
    return graphon if isinstance(graphon, Law) else Dirac(graphon)


def _require_room(law: Law, labels: Array) -> None:
    """Refuse a graph with too many edges to hold, judging by a few of its vertices."""
    few = labels[:: len(labels) // 256]
    edges = sample_matrix(law, labels=few, rng=0).clip(0, 1).mean() * len(labels) ** 2 / 2
    request = f"n={len(labels)}, with about {edges:,.0f} edges,"
    checks.require_memory(_BYTES_PER_EDGE * edges, request, "Lower it.")


def vertex_labels(labels: Any, n: int | None, generator: np.random.Generator) -> Array:
    """The labels that ``labels=`` and ``n=`` ask for."""
    size = None if n is None else checks.count("n", n)
    if not isinstance(labels, str):
        given = checks.real_array("labels", labels, decimal=True)
        if given.ndim != 1 or not given.size or size not in (None, len(given)):
            raise ValueError(f"labels must be a list of n={n} numbers, got shape {given.shape}.")
        return check_labels("labels", given)
    rule = checks.choice("labels", labels, ["random", "grid"])
    if size is None:
        raise TypeError(f"n is required with labels={labels!r}. Pass, say, n=256.")
    if size > MOST_VERTICES:
        raise ValueError(f"n={size} is past the limit of {MOST_VERTICES:,} vertices. Lower it.")
    return grid_labels(size) if rule == "grid" else np.sort(generator.random(size))
