"""Objectives that average a function of the entry: R(W) = ∫∫ φ(W)."""

import math
from collections.abc import Callable

from torch import Tensor

from graphon_mv import checks
from graphon_mv.objectives.evaluation import Kernels, Partials, Weight
from graphon_mv.objectives.features import Entropy, Feature, RelativeEntropy, as_feature
from graphon_mv.objectives.objective import Objective


class Entrywise(Objective):
    """F(M) = ∫∫ M for the kernel M of one feature, so that DF = 1."""

    def __init__(self, feature: Feature, formula: str) -> None:
        self.features, self._formula = (feature,), formula

    def evaluate(self, kernels: Kernels) -> Tensor:
        return kernels.mean(kernels.moments[self.features[0]])

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        partials.add(self.features[0], weight, kernels.like.new_ones((1, 1)))

    def __repr__(self) -> str:
        return self._formula


def entropy() -> Objective:
    """R(W) = ∫∫ h(W), with h(p) = p log p + (1 - p) log(1 - p).

    Its slope is infinite at 0 and 1, so a `Problem` needs a box strictly between them.
    """
    return Entrywise(Entropy(), "entropy()")


def relative_entropy(p: float) -> Objective:
    """R(W) = ∫∫ W log(W/p) + (1 - W) log((1 - W)/(1 - p)), for 0 < p < 1.

    The random graph G(n, p) looks like W with a chance of about exp(-n²·R(W)/2). As for `entropy`,
    a `Problem` needs a box strictly between 0 and 1.
    """
    if getattr(p, "requires_grad", False):
        raise ValueError(
            "p requires grad, but it is a constant here. Detach it, or write "
            "entropy() - p.logit() * edge() - (1 - p).log()."
        )
    chance = checks.number("p", p)
    if not 0 < chance < 1:
        raise ValueError(f"p must lie strictly between 0 and 1, got {p}. It is an edge's chance.")
    feature = RelativeEntropy((math.log(chance), math.log1p(-chance)))
    return Entrywise(feature, repr(feature))


def entrywise(f: Callable[[Tensor], Tensor] | int) -> Objective:
    """R(W) = ∫∫ f(W), with DR = f′(W) by autograd.

    In the limit the drift is -f′(X), at the entry itself and not at its mean Γ.

    Parameters
    ----------
    f : callable or int
        A torch function that acts on each entry of a tensor of any shape, such as `torch.exp`,
        or a whole number k for Wᵏ.
    """
    feature = as_feature(f, "f")
    return Entrywise(feature, f"entrywise({feature!r})")
