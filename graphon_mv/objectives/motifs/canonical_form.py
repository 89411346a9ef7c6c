"""One numbering for all isomorphic copies of a small rooted graph."""

from collections.abc import Iterable
from typing import Any, TypeAlias

#: ``arcs[u][v]`` is the label of the arc from u to v. Each arc has a reverse; labels are ordered.
Arcs: TypeAlias = dict[int, dict[int, Any]]


def canonical_numbers(arcs: Arcs, roots: tuple[int, ...]) -> dict[int, int]:
    """A number for each vertex, the roots first, by colour refinement.

    Graphs that are equal once renumbered are isomorphic. The converse fails only for rare
    regular graphs, which then cost a repeated product and are still right.
    """
    colours = _refined(arcs, _ranks(_distances(arcs, roots)))
    while len(set(colours.values())) < len(arcs):
        ordered = sorted(colours.values())
        tied = next(colour for k, colour in enumerate(ordered) if ordered[k + 1] == colour)
        first, *others = (v for v in arcs if colours[v] == tied)
        apart = [first, *(v for v in others if are_twins(arcs, first, v))]
        split = {v: (colours[v], apart.index(v) if v in apart else len(apart)) for v in arcs}
        colours = _refined(arcs, _ranks(split))
    return colours


def _distances(arcs: Arcs, roots: tuple[int, ...]) -> dict[int, tuple[int, ...]]:
    """A first colouring that puts the roots first and settles long paths at once."""
    colours: dict[int, tuple[int, ...]] = {
        v: (roots.index(v) if v in roots else len(roots),) for v in arcs
    }
    for root in roots:
        queue, steps = [root], {root: 0}
        for u in queue:
            for v in arcs[u]:
                if v not in steps:
                    steps[v] = steps[u] + 1
                    queue.append(v)
        colours = {v: (*colours[v], steps.get(v, len(arcs))) for v in arcs}
    return colours


def _refined(arcs: Arcs, colours: dict[int, int]) -> dict[int, int]:
    while max(colours.values()) + 1 < len(arcs):
        seen = {u: sorted((colours[v], label) for v, label in arcs[u].items()) for u in arcs}
        finer = _ranks({u: (colours[u], *seen[u]) for u in arcs})
        if finer == colours:
            break
        colours = finer
    return colours


def are_twins(arcs: Arcs, u: int, v: int) -> bool:
    """Whether exchanging u and v is a symmetry, so that their order does not matter."""
    swap = {u: v, v: u}
    return arcs[u] == {swap.get(w, w): label for w, label in arcs[v].items()}


def _ranks(signatures: dict[int, Any]) -> dict[int, int]:
    rank = {signature: k for k, signature in enumerate(sorted(set(signatures.values())))}
    return {v: rank[signature] for v, signature in signatures.items()}


def arcs_of(edges: Iterable[tuple[int, int, int]], roots: tuple[int, ...] = ()) -> Arcs:
    """The graph with these (u, v, label), and the ``roots`` even if they are isolated."""
    arcs: Arcs = {root: {} for root in roots}
    for u, v, label in edges:
        arcs.setdefault(u, {})[v] = arcs.setdefault(v, {})[u] = label
    return arcs
