"""Graphons as networkx graphs and sparse matrices."""

from collections.abc import Hashable, Iterable
from typing import Any

import networkx as nx
import numpy as np
from scipy import sparse

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.convert import GraphonLike, as_step_graphon


def to_networkx(graphon: GraphonLike, *, nodes: Iterable[Hashable] | None = None) -> Any:
    """The graph with an edge of weight W[i, j] for each non-zero entry, self-loops included.

    ``nodes`` names the blocks in order; by default they are 0, 1, ….
    """
    values = _matrix(graphon)
    names = list(range(len(values)) if nodes is None else nodes)
    if not len(set(names)) == len(names) == len(values):
        raise ValueError(f"nodes must be {len(values)} distinct names, got {checks.brief(names)}.")
    rows, columns = np.nonzero(np.triu(values))
    checks.require_memory(400 * len(rows), f"graphon, with {len(rows)} edges,", "Use to_sparse().")
    graph = nx.empty_graph(names)
    edges = zip(rows.tolist(), columns.tolist(), values[rows, columns].tolist(), strict=True)
    graph.add_weighted_edges_from((names[i], names[j], value) for i, j, value in edges)
    return graph


def to_sparse(graphon: GraphonLike) -> Any:
    """The matrix of a graphon as a ``scipy.sparse.csr_array``."""
    return sparse.csr_array(_matrix(graphon))


def _matrix(graphon: GraphonLike) -> Array:
    kernel = as_step_graphon(graphon)
    if not kernel.has_equal_blocks:
        raise ValueError(
            f"graphon has unequal blocks, widths={kernel.widths}, but a graph's vertices are "
            "equal. Pass sample_matrix(graphon, n), or graphon.values to drop the widths."
        )
    return kernel.values
