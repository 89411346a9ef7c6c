"""A motif on six vertices that links every pair, as a triangle on three pairs of vertices.

One product of n²×n² matrices then gives the density, and three give all 15 terms of the derivative,
with only n⁴ numbers held. Eliminating a vertex at a time would hold n⁵, for each orbit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from graphon_mv.objectives.evaluation import Kernels, Node
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.motifs import nodes
from graphon_mv.objectives.motifs.plan import Edges, Orbit

#: Above this many blocks, n⁴ numbers are too many to hold.
_MOST_BLOCKS = 64
#: A stack is cut into pieces of about this many numbers, which stay in the cache.
_PIECE = 2**18
_PAIRS = (0, 1), (2, 3), (4, 5)


def applies(edges: Edges, like: Tensor) -> bool:
    """Whether this is such a motif, with no multiple edge, on few enough blocks."""
    is_complete = len(edges) == 15 and all(v < 6 and abs(times) == 1 for _, v, times in edges)
    return is_complete and like.shape[-1] <= _MOST_BLOCKS


@cache
def density(edges: Edges) -> Node:
    """The number t(H, W)."""
    return _InPieces(edges, _Triangle.density)


@cache
def orbit(edges: Edges, copies: int) -> Orbit:
    """The whole derivative of copies·t(H, W), as one term."""
    node = _InPieces(edges, _Triangle.derivative)
    return Orbit(nodes.edge(1), IDENTITY, copies, edges, False, node, ())


class _Triangle:
    """The factors of the motif, for a stack of kernels of shape (count, n, n)."""

    def __init__(self, edges: Edges, kernel: Tensor, widths: Tensor) -> None:
        factors = {1: kernel, nodes.NON_EDGE: 1 - kernel}
        self.signs = {pair: times for u, v, times in edges for pair in ((u, v), (v, u))}
        self.links = {pair: factors[times] for pair, times in self.signs.items()}
        self.widths = widths
        #: Each pair's own link and widths, of shape (count, n²).
        self.within = [(self.links[pair] * widths * widths[:, None]).flatten(1) for pair in _PAIRS]
        #: The four links from each pair to the next, of shape (count, n², n²).
        self.across = [
            (self._to(pair, c)[..., None] * self._to(pair, d)[..., None, :])
            .flatten(3)
            .flatten(1, 2)
            for pair, (c, d) in zip(_PAIRS, _PAIRS[1:] + _PAIRS[:1], strict=True)
        ]

    def density(self) -> Tensor:
        closed = self._through(1) * self.across[2].mT
        return self.within[0][:, None] @ closed @ self.within[2][..., None]

    def derivative(self) -> Tensor:
        """The sum, over the pairs uv, of ± the density without uv given the labels of u and v."""
        links, widths, terms = self.links, self.widths, []
        for k in range(3):
            (a, b), (c, d) = _PAIRS[k - 1], _PAIRS[k - 2]
            paths = self._through(k).unflatten(2, (len(widths),) * 2) * links[c, d][:, None]
            for v, last, rest in (c, d, paths), (d, c, paths.mT):
                # All but the triangle on a, b and v is integrated, which leaves (count, n, n, n).
                column = (self._to((a, b), last) * widths).flatten(1, 2)[..., None]
                given = (rest @ column)[..., 0].unflatten(1, (len(widths),) * 2)
                at_ab = given * links[a, b][..., None]
                terms += [
                    self.signs[a, v] * (at_ab * (links[b, v] * widths[:, None])[:, None]).sum(2),
                    self.signs[b, v] * (at_ab * (links[a, v] * widths[:, None])[:, :, None]).sum(1),
                ]
            terms.append(self.signs[a, b] * (given * self._to((a, b), v)) @ widths)
        return torch.stack(terms).sum(0)

    def _to(self, pair: tuple[int, int], vertex: int) -> Tensor:
        """The links from both of a pair to a third vertex, of shape (count, n, n, n)."""
        return self.links[pair[0], vertex][:, :, None] * self.links[pair[1], vertex][:, None]

    def _through(self, k: int) -> Tensor:
        """The integral over pair k, as a kernel from the pair before it to the pair after it."""
        return self.across[k - 1] * self.within[k][:, None] @ self.across[k]


@dataclass(eq=False)
class _InPieces(Node):
    edges: Edges
    method: Callable[[_Triangle], Tensor]

    def __post_init__(self) -> None:
        self.size, self.key = len(self.edges), f"{self.method.__name__}{self.edges}"

    def evaluate(self, kernels: Kernels) -> Tensor:
        kernel = kernels.moments[IDENTITY]
        *stack, size, _ = kernel.shape
        widths = kernel.new_full((size,), 1 / size) if kernels.widths is None else kernels.widths
        pieces = kernel.reshape(-1, size, size).split(max(1, _PIECE // size**4))
        result = torch.cat([self.method(_Triangle(self.edges, each, widths)) for each in pieces])
        return result.view(*stack, *result.shape[1:])
