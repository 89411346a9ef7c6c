"""Homomorphism densities of motifs: t(H, W) = ∫ Π W(xᵤ, xᵥ), over the edges uv of H."""

from collections import Counter
from collections.abc import Iterable
from itertools import combinations, islice
from typing import Any

from graphon_mv import checks
from graphon_mv.objectives.motifs.density import HomDensity
from graphon_mv.objectives.objective import Objective

#: The largest motif, in edges.
MOST_EDGES = 200


def edge() -> Objective:
    """R(W) = ∫∫ W, with DR = 1."""
    return _density([(0, 1)], "edge()")


def triangle() -> Objective:
    """R(W) = tr(W³)/n³, with DR = 3W²/n."""
    return _density(combinations(range(3), 2), "triangle()")


def cycle(k: int) -> Objective:
    """R(W) = tr(Wᵏ)/nᵏ, the density of the cycle on ``k`` ≥ 3 vertices."""
    k = checks.count("k", k, minimum=3)
    return _density(((v, (v + 1) % k) for v in range(k)), f"cycle({k})")


def clique(k: int) -> Objective:
    """t(Kₖ, W), the density of the complete graph on ``k`` vertices. It costs nᵏ."""
    k = checks.count("k", k)
    return _density(((u, v) for v in range(k) for u in range(v)), f"clique({k})")


def path(k: int) -> Objective:
    """t(Pₖ, W), the density of the path on ``k`` vertices, which has k - 1 edges."""
    k = checks.count("k", k)
    return _density(((v - 1, v) for v in range(1, k)), f"path({k})")


def star(k: int) -> Objective:
    """R(W) = ∫ (∫ W(x, y) dy)ᵏ dx, the density of the star with ``k`` leaves."""
    k = checks.count("k", k, minimum=0)
    return _density(((0, v) for v in range(1, k + 1)), f"star({k})")


def hom_density(graph: Any) -> Objective:
    """t(H, W) = ∫ Π W(xᵤ, xᵥ), the product over the edges uv of H, for uniform labels x.

    Parameters
    ----------
    graph : list of pairs, or networkx graph
        The motif H, undirected and without loops, with any names for its vertices. An edge that
        is listed k times, in either direction, gives Wᵏ. Edge attributes are not read.
    """
    return _density(edge_list(graph), None)


def edge_list(graph: Any) -> Any:
    """The pairs of a networkx graph, a table or an array. Other input is unchanged."""
    if checks.is_instance(graph, "networkx", "Graph"):
        if graph.is_directed():
            raise ValueError("graph is directed, but a motif is not. Pass graph.to_undirected().")
        graph = graph.edges()
    elif checks.is_instance(graph, "pandas", "DataFrame"):
        graph = graph.to_numpy()
    return _plain(graph)


def _plain(value: Any) -> Any:
    """Arrays and tensors as Python's lists and numbers. Equal tensors would count as different."""
    return value.tolist() if hasattr(value, "tolist") else value


def _density(pairs: Iterable[Any], formula: str | None) -> Objective:
    numbered = numbered_edges(pairs)
    if len(numbered) > MOST_EDGES:
        raise ValueError(
            f"{formula or 'graph'} has more than {MOST_EDGES} edges, the limit for a motif. "
            "The motif is the small graph H in t(H, W); a large one goes in as W."
        )
    edges = tuple(sorted((*pair, times) for pair, times in Counter(numbered).items()))
    return HomDensity(edges, formula or f"hom_density({numbered})")


def numbered_edges(pairs: Iterable[Any]) -> list[tuple[int, int]]:
    """The edges as (u, v) with u < v, the vertices numbered as they appear."""
    number: dict[Any, int] = {}
    try:
        ends = [
            (number.setdefault(u, len(number)), number.setdefault(v, len(number)))
            for u, v in (map(_plain, pair) for pair in islice(pairs, MOST_EDGES + 1))
        ]
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"graph must be a list of edges, as in [(0, 1), (1, 2)], or a networkx graph, got "
            f"{checks.brief(pairs)}. Read an adjacency matrix with networkx.from_numpy_array."
        ) from error
    for u, v in ends:
        if u == v:
            raise ValueError(
                f"graph has a loop at {list(number)[u]!r}, but a graphon's diagonal has no area. "
                "Remove the loop."
            )
    return [(min(pair), max(pair)) for pair in ends]
