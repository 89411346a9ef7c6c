"""Induced densities: the chance that random vertices span a given graph, and nothing more."""

from itertools import combinations, permutations
from typing import Any

from graphon_mv import checks
from graphon_mv.objectives.motifs.density import HomDensity
from graphon_mv.objectives.motifs.named import edge, edge_list, numbered_edges
from graphon_mv.objectives.motifs.nodes import NON_EDGE
from graphon_mv.objectives.objective import Objective

#: Every pair is linked, so k vertices cost nᵏ on n blocks.
MOST_VERTICES = 7


def induced_density(graph: Any, *, vertices: int | None = None) -> Objective:
    """The chance that k random vertices induce a copy of a graph H on k vertices.

    It is k!/aut(H) · ∫ Π W(xᵤ, xᵥ) · Π (1 - W(xᵤ, xᵥ)), with the first product over the edges of
    H and the second over its other pairs. Its maximum is the inducibility of H.

    Parameters
    ----------
    graph : list of pairs, or networkx graph
        H, undirected and without loops, on up to seven vertices with any names. The isolated
        vertices of a networkx graph count. An edge that is listed twice is one edge.
    vertices : int, optional
        k, if H has isolated vertices that a list of edges cannot show.

    Examples
    --------
    >>> cherry = induced_density([(0, 1), (1, 2)])
    >>> one_edge_of_three = induced_density([(0, 1)], vertices=3)
    """
    pairs = sorted(set(numbered_edges(edge_list(graph))))
    joined = len({v for pair in pairs for v in pair})
    size = len(graph) if checks.is_instance(graph, "networkx", "Graph") else joined
    if vertices is not None:
        size = checks.count("vertices", vertices, minimum=size)
    if not 1 <= size <= MOST_VERTICES:
        raise ValueError(
            f"graph must have from 1 to {MOST_VERTICES} vertices, got {size}. It is the small "
            "graph that is counted; pass vertices= if it has no edges."
        )
    if size == 2 and not pairs:
        return edge().complement()
    edges = tuple(
        (u, v, 1 if (u, v) in pairs else NON_EDGE) for u, v in combinations(range(size), 2)
    )
    copies = {
        frozenset(1 << name[u] | 1 << name[v] for u, v in pairs)
        for name in permutations(range(size))
    }
    isolated = f", vertices={size}" if size > joined else ""
    return HomDensity(edges, f"induced_density({pairs}{isolated})", len(copies))
