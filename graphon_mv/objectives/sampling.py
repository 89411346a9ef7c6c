"""Unbiased estimates of a motif's kernels, from samples of the vertices that are not the ends."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.objectives.features import Feature
from graphon_mv.objectives.kernels import Kernels
from graphon_mv.objectives.plan import Orbit

#: About this many vertices come from each call to the generator.
_BLOCK = 512


class Vertices:
    """Independent uniform vertices: ``batch`` at a time for each replica of ``like``."""

    def __init__(self, like: Tensor, batch: int, rng: np.random.Generator) -> None:
        replicas, self._size, _ = like.shape
        count = checks.count("batch", batch)
        size = 8 * replicas * count * (self._size * like.itemsize + 16)
        checks.require_memory(size, f"batch={batch}", "Lower it.")
        self._shape = max(_BLOCK // (replicas * count), 16), replicas, count, 1
        self._device, self._rng = like.device, rng
        self._drawn: list[Tensor] = []

    def draw(self) -> Tensor:
        """Vertices as an index of shape (replicas, batch, n), which gathers their rows."""
        if not self._drawn:
            block = torch.from_numpy(self._rng.integers(self._size, size=self._shape))
            on_device = block.to(self._device, non_blocking=True)
            self._drawn = list(on_device.expand(-1, -1, -1, self._size).unbind())
        return self._drawn.pop()


def sampled_factors(orbit: Orbit, kernels: Kernels, vertices: Vertices) -> tuple[Tensor, Tensor]:
    """A and B of shape (replicas, k, n): AᵀB/k is symmetric, and its mean is the orbit's kernel.

    Given the other vertices, the product over the edges is a(x)·b(y). Each row is one such draw.
    """
    drawn: dict[int, Tensor] = defaultdict(vertices.draw)
    first, second = orbit.sides
    left = _side(first, kernels, drawn)
    right = left if first == second else _side(second, kernels, drawn)
    for u, v, feature in orbit.inner:
        left = left * kernels.moments[feature].gather(1, drawn[u]).gather(2, drawn[v][..., :1])
    if first == second:
        return left, right
    return torch.cat([left, right], 1), torch.cat([right, left], 1)


def _side(
    neighbours: tuple[tuple[int, Feature], ...], kernels: Kernels, drawn: dict[int, Tensor]
) -> Tensor:
    """a(x) = Π W(v, x) over the neighbours v of one end."""
    product = None
    for v, feature in neighbours:
        rows = kernels.moments[feature].gather(1, drawn[v])
        product = rows if product is None else product * rows
    return kernels.like.new_ones(drawn[2].shape) if product is None else product
