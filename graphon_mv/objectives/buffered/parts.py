"""A gradient in the form in which it is cheapest to hand to a step."""

from typing import NamedTuple

from torch import Tensor


class Factors(NamedTuple):
    """Σₖ weightₖ·leftₖ(x)·rightₖ(y), for a few vectors of shape (replicas, k, n)."""

    left: Tensor
    right: Tensor
    weights: Tensor


class Slope(NamedTuple):
    """g = ``upper`` + ``constant`` + ``factors``, of which only the upper triangle counts.

    A step adds the parts as it goes, which spares a pass over the matrix for each. All tensors
    are contiguous, and finite below the diagonal. ``upper`` has shape (replicas, n, n).
    """

    upper: Tensor | None
    constant: float = 0.0
    factors: Factors | None = None

    def dense(self) -> Tensor:
        """g as one new tensor."""
        parts = [] if self.upper is None else [self.upper]
        if self.factors is not None:
            left, right, weights = self.factors
            parts.append(left.mT * weights @ right)
        return sum(parts[1:], parts[0] + self.constant)
