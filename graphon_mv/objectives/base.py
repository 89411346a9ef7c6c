"""What every objective is: Rₙ(W) = F(φ₁(W), …, φₖ(W)), with its derivative."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from graphon_mv.graphons.convert import GraphonLike
from graphon_mv.objectives.arguments import as_tensors, require_defined
from graphon_mv.objectives.features import IDENTITY, Feature
from graphon_mv.objectives.kernels import Entries, Kernels, Partials, Weight
from graphon_mv.objectives.slope import Slope


class Objective(ABC):
    """A function R(W) = F(φ₁(W), …, φₖ(W)) of a graphon, each feature φ applied entrywise.

    Objectives combine with ``+ - * / **``, among themselves and with numbers. A subclass gives
    `features`, `evaluate`, `add_partials` and a ``repr``.
    """

    #: The distinct features φₖ.
    features: tuple[Feature, ...] = (IDENTITY,)
    #: The objectives that this one is built from.
    parts: tuple["Objective", ...] = ()
    #: How tightly the printed formula binds: 0 for a sum, 1 a product, 2 a power, 3 a call.
    precedence = 3

    __array_ufunc__ = None  # NumPy scalars on the left then defer to our operators.

    @abstractmethod
    def evaluate(self, kernels: Kernels) -> Tensor:
        """F(M), of shape (..., 1, 1)."""

    @abstractmethod
    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        """Add ``weight`` times each symmetric DₖF(M) to ``partials``."""

    def __call__(self, graphon: GraphonLike) -> Tensor:
        """R(W) in float64, for any form of graphon or a stack of shape (..., n, n).

        A tensor keeps its device, and autograd follows it.
        """
        matrix, widths = as_tensors(graphon)
        value = self.value_at(Entries({IDENTITY: matrix}), widths)
        if matrix.requires_grad and not value.requires_grad:  # As for 0 * triangle().
            value = value + 0 * matrix[..., 0, 0]
        return require_defined(value, self, matrix)

    def derivative(self, graphon: GraphonLike) -> Tensor:
        """DR(W) = n²·∇Rₙ(W), symmetrised, as a float64 tensor in the shape of W.

        On unequal blocks the gradient is divided by wᵢwⱼ instead.
        """
        matrix, widths = as_tensors(graphon)
        partials = self.partials_at(Entries({IDENTITY: matrix}), widths)
        slopes = partials.derivative(matrix).expand_as(matrix)
        return require_defined(slopes.add(slopes.mT).mul_(0.5).contiguous(), self, matrix)

    def at_mean(self) -> "Objective":
        """The same R, which the limit engines evaluate at Γ: the drift is -DR(Γ).

        That is the poster's equation, but for an entrywise term it is not the limit of PNSGD.
        """
        return _algebra().AtMean(self)

    def value_at(self, moments: Mapping[Feature, Tensor], widths: Tensor | None) -> Tensor:
        """F(M) for feature kernels of shape (..., m, m) on ``widths``, equal if None."""
        return self.evaluate(Kernels(moments, widths))[..., 0, 0]

    def partials_at(self, moments: Mapping[Feature, Tensor], widths: Tensor | None) -> Partials:
        """The symmetric DₖF(M) by feature, each broadcastable to (..., m, m)."""
        kernels, partials = Kernels(moments, widths), Partials()
        self.add_partials(kernels, 1.0, partials)
        for feature in self.features:
            if feature not in partials:
                partials[feature] = kernels.like.new_zeros((1, 1))
        return partials

    def gradient_function(
        self, like: Tensor, batch: int | None, rng: np.random.Generator | None
    ) -> Callable[[Tensor], Slope]:
        """A fast W ↦ DR(W), or with ``batch`` an unbiased estimate that samples from ``rng``.

        Every W is contiguous and symmetric, with the shape (replicas, n, n), dtype and device of
        ``like``. Each result holds only until the next call.
        """
        from graphon_mv.objectives.gradient import Gradient

        return Gradient(self, like, batch, rng)

    def check_box(self, lo: float, hi: float) -> None:
        """Refuse a box on which a feature or its slope is not finite."""
        for feature in dict.fromkeys(f for node in self.walk() for f in node.features):
            if feature is not IDENTITY:
                feature.check_box(lo, hi)

    def walk(self) -> Iterator["Objective"]:
        """This objective and all that it is built from."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def __add__(self, other: Any) -> "Objective":
        return _algebra().add(self, other)

    def __radd__(self, other: Any) -> "Objective":
        return _algebra().add(other, self)

    def __sub__(self, other: Any) -> "Objective":
        return self + -_algebra().as_objective(other)

    def __rsub__(self, other: Any) -> "Objective":
        return _algebra().add(other, -self)

    def __mul__(self, other: Any) -> "Objective":
        return _algebra().multiply(self, other)

    def __rmul__(self, other: Any) -> "Objective":
        return _algebra().multiply(other, self)

    def __truediv__(self, other: Any) -> "Objective":
        return self * _algebra().raise_to(other, -1)

    def __rtruediv__(self, other: Any) -> "Objective":
        return _algebra().multiply(other, self**-1)

    def __pow__(self, other: Any) -> "Objective":
        return _algebra().raise_to(self, other)

    def __rpow__(self, other: Any) -> "Objective":
        return _algebra().raise_to(other, self)

    def __neg__(self) -> "Objective":
        return self * -1

    def __pos__(self) -> "Objective":
        return self


def _algebra() -> ModuleType:
    """Sums and products are objectives themselves, so their module loads after this one."""
    from graphon_mv.objectives import algebra

    return algebra
