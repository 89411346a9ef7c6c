"""The state of one evaluation: the feature kernels, their measure, and the shared products."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from graphon_mv.objectives.features import IDENTITY, Feature

if TYPE_CHECKING:
    from graphon_mv.objectives.nodes import Node
    from graphon_mv.objectives.sampling import Vertices

#: A coefficient: one number, or one for each kernel, of shape (..., 1, 1).
Weight: TypeAlias = float | Tensor


class Kernels:
    """Feature kernels Mₖ of shape (..., m, m) on blocks ``widths``, which are equal if None.

    With ``vertices`` to draw from, each value and partial is a fresh unbiased estimate.
    """

    __slots__ = ("_products", "moments", "vertices", "widths")

    def __init__(
        self,
        moments: Mapping[Feature, Tensor],
        widths: Tensor | None = None,
        vertices: "Vertices | None" = None,
    ) -> None:
        self.moments, self.widths, self.vertices = moments, widths, vertices
        self._products: dict[Node, Tensor] = {}

    def __getitem__(self, node: "Node") -> Tensor:
        """The value of ``node``, computed once for all the terms that need it."""
        known = self._products
        if node not in known:
            known[node] = known[node.T].mT if node.T in known else node.evaluate(self)
        return known[node]

    @property
    def like(self) -> Tensor:
        """One of the kernels, for its shape, dtype and device."""
        return next(iter(self.moments.values()))

    def exact(self) -> "Kernels":
        """The same kernels, without sampling."""
        twin = Kernels(self.moments, self.widths)
        twin._products = self._products
        return twin

    def integrate(self, kernel: Tensor) -> Tensor:
        """∫ kernel(x, y) dy, of shape (..., m, 1)."""
        if self.widths is None:
            return kernel.mean(-1, keepdim=True)
        return (kernel * self.widths).sum(-1, keepdim=True)

    def compose(self, left: Tensor, right: Tensor) -> Tensor:
        """∫ left(x, z) right(z, y) dz."""
        if self.widths is None:
            return torch.matmul(left, right).div_(left.shape[-1])
        return torch.matmul(left, right * self.widths[:, None])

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
