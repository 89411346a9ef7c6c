"""Homomorphism densities."""

from torch import Tensor

from graphon_mv.objectives import nodes
from graphon_mv.objectives.base import Objective
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.kernels import Kernels, Partials, Weight


class HomDensity(Objective):
    def __init__(self, edges: int, formula: str) -> None:
        self._edges, self._formula = edges, formula

    def _rest(self) -> nodes.Node:
        return nodes.ONE if self._edges == 1 else nodes.chain(*[nodes.edge(1)] * (self._edges - 1))

    def evaluate(self, kernels: Kernels) -> Tensor:
        return kernels.mean(kernels[nodes.pointwise(nodes.edge(1), self._rest())])

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        partials.add(IDENTITY, weight * self._edges, kernels[self._rest()])

    def __repr__(self) -> str:
        return self._formula


def edge() -> Objective:
    """∫∫ W."""
    return HomDensity(1, "edge()")


def triangle() -> Objective:
    """tr(W³)/n³."""
    return HomDensity(3, "triangle()")
