"""Unbiased estimates of a motif's kernels, from samples of the vertices that are not the ends."""

from collections import defaultdict

import torch
from torch import Tensor

from graphon_mv.objectives.evaluation import Kernels, Node, Vertices
from graphon_mv.objectives.motifs.plan import Orbit


def sampled_factors(orbit: Orbit, kernels: Kernels, vertices: Vertices) -> tuple[Tensor, Tensor]:
    """A and B of shape (replicas, k, n): AᵀB/k is symmetric, and its mean is the orbit's kernel.

    Given the other vertices, the product over the edges is a(x)·b(y). Each row is one such draw.
    """
    drawn: dict[int, Tensor] = defaultdict(vertices.draw)
    first, second = orbit.sides
    left = _side(first, kernels, drawn)
    right = left if first == second else _side(second, kernels, drawn)
    for u, v, edge in orbit.inner:
        left = left * kernels[edge].gather(1, drawn[u]).gather(2, drawn[v][..., :1])
    if first == second:
        return left, right
    return torch.cat([left, right], 1), torch.cat([right, left], 1)


def _side(
    neighbours: tuple[tuple[int, Node], ...], kernels: Kernels, drawn: dict[int, Tensor]
) -> Tensor:
    """a(x) = Π W(v, x) over the neighbours v of one end."""
    product = None
    for v, edge in neighbours:
        rows = kernels[edge].gather(1, drawn[v])
        product = rows if product is None else product * rows
    return kernels.like.new_ones(drawn[2].shape) if product is None else product
