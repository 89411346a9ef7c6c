"""The state of one evaluation: the feature kernels, their measure, and the shared products."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.objectives.features import IDENTITY, Feature

#: About this many vertices come from each call to the generator, which spreads the call's cost.
_BLOCK = 512
#: From this size on, a symmetric product is computed in strips that cover its upper triangle.
#: That saves up to half the multiplications, and costs one call for each strip.
STRIPS_FROM = 257

#: A coefficient: one number, or one for each kernel, of shape (..., 1, 1).
Weight: TypeAlias = float | Tensor


class Node(ABC):
    """A function of at most two labels (x, y), built from the feature kernels."""

    #: The number of the motif's edges that it stands for.
    size: int
    #: A formula that orders nodes in the same way in every process.
    key: str

    @abstractmethod
    def evaluate(self, kernels: "Kernels") -> Tensor:
        """Compute it from its operands. Use ``kernels[node]``, which remembers."""

    def _transposed(self) -> "Node":
        return self

    @cached_property
    def T(self) -> "Node":
        """The node with x and y exchanged, which is itself if it is symmetric."""
        return self._transposed()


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


class Kernels:
    """Feature kernels Mₖ of shape (..., m, m) on blocks ``widths``, which are equal if None.

    With ``vertices`` to draw from, each value and partial is a fresh unbiased estimate.
    """

    __slots__ = ("_products", "moments", "vertices", "widths")

    def __init__(
        self,
        moments: Mapping[Feature, Tensor],
        widths: Tensor | None = None,
        vertices: Vertices | None = None,
    ) -> None:
        self.moments, self.vertices = moments, vertices
        self.widths = widths if widths is None else widths.to(self.like)
        self._products: dict[Node, Tensor] = {}

    def __getitem__(self, node: Node) -> Tensor:
        """The value of ``node``, computed once for all the terms that need it."""
        known = self._products
        if node not in known:
            known[node] = known[node.T].mT if node.T in known else node.evaluate(self)
        return known[node]

    def __contains__(self, node: Node) -> bool:
        return node in self._products

    @property
    def like(self) -> Tensor:
        """One of the kernels, for its shape, dtype and device."""
        return next(iter(self.moments.values()))

    def constant(self, value: float) -> Tensor:
        """``value`` for each kernel, of shape (..., 1, 1)."""
        like = self.like
        return like.new_full((*like.shape[:-2], 1, 1), value)

    def exact(self) -> "Kernels":
        """The same kernels, without sampling."""
        twin = Kernels(self.moments, self.widths)
        twin._products = self._products
        return twin

    def areas(self) -> Tensor:
        """wᵢwⱼ, of shape (m, m): a gradient divided by it is a partial DₖF."""
        size = self.like.shape[-1]
        widths = self.like.new_full((size,), 1 / size) if self.widths is None else self.widths
        return torch.outer(widths, widths)

    def integrate(self, kernel: Tensor) -> Tensor:
        """∫ kernel(x, y) dy, of shape (..., m, 1)."""
        if self.widths is None:
            return kernel.mean(-1, keepdim=True)
        return (kernel * self.widths).sum(-1, keepdim=True)

    def compose(self, left: Tensor, right: Tensor, symmetric: bool = False) -> Tensor:
        """∫ left(x, z) right(z, y) dz. Of a large ``symmetric`` one, half is computed."""
        size = left.shape[-1]
        if self.widths is not None:
            left = left * self.widths
        if symmetric and size >= STRIPS_FROM:
            product = left.new_empty(left.shape)
            for rows, columns in upper_strips(size):
                block = product[..., rows, columns] = left[..., rows, :] @ right[..., columns]
                product[..., columns, rows] = block.mT
        else:
            product = torch.matmul(left, right)
        return product.div_(size) if self.widths is None else product

    def mean(self, kernel: Tensor) -> Tensor:
        """∫∫ kernel, of shape (..., 1, 1). Rows go first, so threads do not change the sum."""
        return self.integrate(self.integrate(kernel).mT)


class Partials(dict[Feature, Tensor]):
    """The sums DₖF, each broadcastable to (..., m, m), while the terms add to them."""

    def add(self, feature: Feature, weight: Weight, kernel: Tensor) -> None:
        """DₖF += weight·kernel."""
        if feature not in self:
            self[feature] = kernel * weight
        elif isinstance(weight, Tensor):
            self[feature] = torch.addcmul(self[feature], weight, kernel)
        else:
            self[feature] = torch.add(self[feature], kernel, alpha=weight)

    def derivative(self, matrix: Tensor) -> Tensor:
        """DR(W) = Σₖ DₖF·φₖ′(W), broadcastable to the shape of W."""
        total = self[IDENTITY] if IDENTITY in self else matrix.new_zeros((1, 1))
        for feature, partial in self.items():
            if feature is not IDENTITY:
                total = torch.addcmul(total, partial, feature.slope(matrix))
        return total


class Entries(dict[Feature, Tensor]):
    """The feature kernels φ(W) of one matrix, each computed when it is first needed."""

    def __missing__(self, feature: Feature) -> Tensor:
        kernel = self[feature] = feature(self[IDENTITY])
        return kernel


def distinct(features: Iterable[Feature]) -> tuple[Feature, ...]:
    """Each feature once, in order; the identity if there is none."""
    return tuple(dict.fromkeys(features)) or (IDENTITY,)


@cache
def upper_strips(size: int) -> tuple[tuple[slice, slice], ...]:
    """(rows, columns) that cover the upper triangle, each wide enough to keep BLAS at speed."""
    width = 64 if size <= 512 else 128 * max(1, size // 1536)
    return tuple((slice(j + width), slice(j, j + width)) for j in range(0, size, width))
