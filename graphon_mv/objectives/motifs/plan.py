"""From a motif to the products that give its density and its derivative."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeAlias

from graphon_mv.objectives.evaluation import Node
from graphon_mv.objectives.features import Feature
from graphon_mv.objectives.motifs import nodes
from graphon_mv.objectives.motifs.canonical_form import arcs_of, canonical_numbers
from graphon_mv.objectives.motifs.contraction import contraction
from graphon_mv.objectives.motifs.nodes import NON_EDGE, ONE
from graphon_mv.objectives.motifs.tiling import Work

#: Sorted (u, v, multiplicity) with u < v. A multiplicity may be `NON_EDGE`.
Edges: TypeAlias = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True, eq=False)
class Orbit:
    """Edges that a symmetry of the motif exchanges. They add ``count`` times one kernel to DF.

    That kernel is the density of ``rest``, the motif without the edge, given the labels (x, y) of
    the edge's ends 0 and 1. ``node`` gives it, and must be symmetrised unless ``symmetric``.
    The ``count`` of non-edges is negative.
    """

    edge: Node
    feature: Feature
    count: int
    rest: Edges
    symmetric: bool
    node: Node
    works: tuple[Work, ...]

    @cached_property
    def sides(self) -> tuple[tuple[tuple[int, Node], ...], ...]:
        """The neighbours of each end, with the edge that links them."""
        return tuple(tuple((v, nodes.edge(k)) for u, v, k in self.rest if u == x) for x in (0, 1))

    @cached_property
    def inner(self) -> tuple[tuple[int, int, Node], ...]:
        """The edges that touch neither end."""
        return tuple((u, v, nodes.edge(k)) for u, v, k in self.rest if u > 1)


@cache
def density(edges: Edges) -> tuple[Node, tuple[Work, ...]]:
    """The number t(H, W) = ∫ Π W(xᵤ, xᵥ), and the work in it beyond matrix products."""
    return _Reduction(edges, ()).run()


@cache
def orbits(edges: Edges, copies: int = 1) -> tuple[Orbit, ...]:
    """The derivative of copies·t(H, W): each edge is left out in turn, with its ends held fixed."""
    counts: Counter[tuple[int, Edges, bool]] = Counter()
    for edge in edges:
        u, v, multiplicity = edge
        rest = tuple(other for other in edges if other != edge)
        forward, backward = _rooted(rest, u, v), _rooted(rest, v, u)
        share = -copies if multiplicity == NON_EDGE else copies
        counts[multiplicity, min(forward, backward), forward == backward] += share
    found = []
    for (multiplicity, rest, flips), count in counts.items():
        node, works = _Reduction(rest, (0, 1)).run()
        link, symmetric = nodes.edge(multiplicity), flips or node.T is node
        found.append(Orbit(link, link.feature, count, rest, symmetric, node, works))
    return tuple(found)


def _rooted(edges: Edges, *roots: int) -> Edges:
    k = canonical_numbers(arcs_of(edges, roots), roots)
    return tuple(sorted((min(k[u], k[v]), max(k[u], k[v]), times) for u, v, times in edges))


class _Reduction:
    """Integrate the vertices that are not roots, the cheapest first.

    A leaf costs a matrix-vector product, and a vertex with two neighbours a matrix product.
    This is variable elimination. Where there is neither, a whole connected piece becomes one edge,
    by a `Contraction`.
    """

    def __init__(self, edges: Edges, roots: tuple[int, ...]) -> None:
        self.roots = roots
        self.arcs: dict[int, dict[int, Node]] = {root: {} for root in roots}
        for u, v, multiplicity in edges:
            self._link(u, v, nodes.edge(multiplicity))
        self.columns = dict.fromkeys(self.arcs, ONE)
        self.number = ONE
        self.works: list[Work] = []

    def run(self) -> tuple[Node, tuple[Work, ...]]:
        """A number without roots, or else a kernel in the two of them; and the `Work` in it."""
        while inner := [v for v in self.arcs if v not in self.roots]:
            vertex = min(inner, key=self._cost)
            if len(self.arcs[vertex]) <= 2:
                self._integrate_vertex(vertex)
            else:
                self._integrate_piece(vertex)
        return self._kernel() if self.roots else self.number, tuple(self.works)

    def _kernel(self) -> Node:
        first, second = self.columns[0], self.columns[1]
        if self.arcs[0] or first is second is ONE:
            return nodes.pointwise(self.number, first, second.T, *self.arcs[0].values())
        return nodes.outer(nodes.pointwise(self.number, first), second)

    def _cost(self, vertex: int) -> tuple[int, int]:
        """Small subexpressions go first, as they are the likeliest to be shared between terms."""
        around = self.arcs[vertex].values()
        return len(around), self.columns[vertex].size + sum(node.size for node in around)

    def _link(self, u: int, v: int, node: Node) -> None:
        node = nodes.pointwise(self.arcs.setdefault(u, {}).get(v, ONE), node)
        self.arcs[u][v], self.arcs.setdefault(v, {})[u] = node, node.T

    def _remove(self, vertex: int) -> tuple[Node, dict[int, Node]]:
        for neighbour in self.arcs[vertex]:
            del self.arcs[neighbour][vertex]
        return self.columns.pop(vertex), self.arcs.pop(vertex)

    def _integrate_vertex(self, vertex: int) -> None:
        column, around = self._remove(vertex)
        match list(around.items()):
            case []:
                self.number = nodes.pointwise(self.number, nodes.total(column))
            case [(u, node)]:
                self.columns[u] = nodes.pointwise(self.columns[u], nodes.marginal(node.T, column))
            case [(u, left), (v, right)]:
                self._link(u, v, nodes.chain(nodes.pointwise(left.T, column.T), right))

    def _integrate_piece(self, vertex: int) -> None:
        piece = self._piece(vertex, self.roots)
        ends = [root for root in self.roots if self.arcs[root].keys() & piece] or [vertex]
        while len(ends) == 1:  # Holding both ends of an edge fixed costs nothing more.
            ends.append(min(self.arcs[ends[0]].keys() & piece))
            piece = self._piece(min(self.arcs[ends[1]].keys() - {ends[0]}), tuple(ends))
            ends = [end for end in ends if self.arcs[end].keys() & piece]
        factors = []
        for u in piece:
            column, around = self._remove(u)
            factors += [(u, v, node) for v, node in around.items()]
            factors += [(u, u, column)] if column is not ONE else []
        node = contraction(tuple(factors), (ends[0], ends[1]))
        self.works.append(node.work)
        self._link(ends[0], ends[1], node)

    def _piece(self, vertex: int, barriers: tuple[int, ...]) -> list[int]:
        """The vertices that ``vertex`` reaches without passing the barriers."""
        piece = [vertex]
        for u in piece:
            piece += [v for v in self.arcs[u] if v not in piece and v not in barriers]
        return piece
