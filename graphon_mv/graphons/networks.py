"""Conversion to and from networkx graphs and sparse matrices."""

from collections.abc import Hashable, Iterable
from typing import Any

import networkx as nx
import numpy as np
from scipy import sparse

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.convert import GraphonLike, as_step_graphon
from graphon_mv.graphons.step import StepGraphon, require_dense


def from_networkx(
    graph: Any,
    *,
    nodes: Iterable[Hashable] | None = None,
    weight: str | None = "weight",
    name: str = "graph",
) -> StepGraphon:
    """The step graphon of a graph's adjacency matrix, with one equal block for each node.

    Parameters
    ----------
    graph : networkx graph
        Parallel edges add up. A directed graph must have every edge in both directions.
    nodes : optional
        The nodes to keep, in order. By default ``list(graph)``.
    weight : str or None
        The edge attribute to read. An edge without it counts 1, as all do for None.
    name : str
        What to call ``graph`` in an error.
    """
    if not isinstance(graph, nx.Graph):
        raise TypeError(f"{name} must be a networkx graph, got {checks.brief(graph)}.")
    order = list(graph if nodes is None else nodes)
    if not order:
        raise ValueError(f"{name} has no nodes. A graphon needs at least one.")
    if len(set(order)) < len(order) or not all(node in graph for node in order):
        raise ValueError(f"nodes must be distinct nodes of {name}, got {checks.brief(order)}.")
    chosen = weight not in ("weight", None)
    if chosen and graph.size() and not nx.get_edge_attributes(graph, weight):
        raise ValueError(f"weight={weight!r} is on no edge of {name}. Pass None to count edges.")
    require_dense(name, len(order) ** 2)
    try:
        values = nx.to_numpy_array(graph, order, dtype=np.float64, weight=weight)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} has a {weight!r} that is not a number: {error}. "
            "Use from_networkx(graph, weight=None) to count edges."
        ) from error
    _check_edges(values, order, name)
    return StepGraphon(values, name=name)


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


def _check_edges(values: Array, nodes: list[Hashable], name: str) -> None:
    """Report faults by the nodes' own names."""
    if not np.isfinite(values).all():
        i, j = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(
            f"{name} has weight {values[i, j]} on the edge ({nodes[i]!r}, {nodes[j]!r}). "
            "Every weight must be finite."
        )
    one_way = np.abs(values - values.T) > 2 * checks.ROUNDING * np.abs(values).max()
    if one_way.any():
        i, j = np.argwhere(one_way)[0]
        raise ValueError(
            f"{name} is directed, with weight {values[i, j]:g} from {nodes[i]!r} to {nodes[j]!r} "
            f"but {values[j, i]:g} back. A graphon is symmetric: pass graph.to_undirected()."
        )
