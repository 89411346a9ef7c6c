"""Reading a networkx graph as a graphon."""

from collections.abc import Hashable, Iterable
from typing import Any

import networkx as nx
import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.step import StepGraphon, require_dense
from graphon_mv.graphons.symmetry import worst_asymmetry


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


def _check_edges(values: Array, nodes: list[Hashable], name: str) -> None:
    """Report faults by the nodes' own names."""
    if not np.isfinite(values).all():
        i, j = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(
            f"{name} has weight {values[i, j]} on the edge ({nodes[i]!r}, {nodes[j]!r}). "
            "Every weight must be finite."
        )
    if where := worst_asymmetry(values):
        i, j = where
        raise ValueError(
            f"{name} is directed, with weight {values[i, j]:g} from {nodes[i]!r} to {nodes[j]!r} "
            f"but {values[j, i]:g} back. A graphon is symmetric: pass graph.to_undirected()."
        )
