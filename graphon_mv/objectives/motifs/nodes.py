"""The operations of a contraction plan.

A node stands for a kernel of shape (..., m, m), a column, a row or a number (an axis of length
1). The constructors return one object for equal expressions, which is how terms share products.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from graphon_mv.objectives.evaluation import STRIPS_FROM, Kernels, Node
from graphon_mv.objectives.features import power

#: The multiplicity that stands for a pair which must not be joined.
NON_EDGE = -1


@dataclass(eq=False)
class Edge(Node):
    """W(x, y) ** multiplicity, or 1 - W(x, y) for a `NON_EDGE`."""

    multiplicity: int

    def __post_init__(self) -> None:
        self.feature = power(abs(self.multiplicity))
        self.size, self.key = 1, f"W{self.multiplicity}"

    def evaluate(self, kernels: Kernels) -> Tensor:
        kernel = kernels.moments[self.feature]
        return 1 - kernel if self.multiplicity == NON_EDGE else kernel


@dataclass(eq=False)
class Pointwise(Node):
    """The product of the factors, entry by entry. Without factors it is 1."""

    factors: tuple[Node, ...]

    def __post_init__(self) -> None:
        self.size = sum(factor.size for factor in self.factors)
        self.key = f"({'*'.join(factor.key for factor in self.factors)})"

    def evaluate(self, kernels: Kernels) -> Tensor:
        if not self.factors:
            return kernels.constant(1.0)
        result = kernels[self.factors[0]]
        for factor in self.factors[1:]:
            result = result * kernels[factor]
        return result

    def _transposed(self) -> Node:
        return pointwise(*(factor.T for factor in self.factors))


class MatrixProduct(Node):
    """A node whose last operation is one matrix product, which a caller may do itself."""

    @abstractmethod
    def factors(self, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """A of shape (..., m, k) and B, such that the node is AB/k on equal blocks."""


@dataclass(eq=False)
class Outer(MatrixProduct):
    """(a(x)·b(y) + b(x)·a(y))/2 for two columns, as a product of rank 2."""

    first: Node
    second: Node

    def __post_init__(self) -> None:
        self.size = self.first.size + self.second.size
        self.key = f"({self.first.key}|{self.second.key})"

    def factors(self, kernels: Kernels) -> tuple[Tensor, Tensor]:
        first, second = torch.broadcast_tensors(kernels[self.first], kernels[self.second])
        return torch.cat([first, second], -1), torch.cat([second.mT, first.mT], -2)

    def evaluate(self, kernels: Kernels) -> Tensor:
        left, right = self.factors(kernels)
        return left / 2 @ right


@dataclass(eq=False)
class Chain(MatrixProduct):
    """The operator product ∫ A(x, z) B(z, y) dz of two or more links."""

    links: tuple[Node, ...]

    def __post_init__(self) -> None:
        self.size = sum(link.size for link in self.links)
        self.key = f"({'@'.join(link.key for link in self.links)})"

    @cached_property
    def halves(self) -> tuple[Node, Node]:
        """A and B. Cutting in the middle makes a long cycle a few squarings."""
        middle = len(self.links) // 2
        return chain(*self.links[:middle]), chain(*self.links[middle:])

    def rows(self, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """A and Bᵀ, which are one object if they are equal."""
        left, right = self.halves
        return kernels[left], kernels[right.T]

    def factors(self, kernels: Kernels) -> tuple[Tensor, Tensor]:
        left, right = self.halves
        second = kernels[right]
        # A symmetric factor may be read by rows, which BLAS does up to twice as fast for a strip.
        by_rows = right.T is right and second.size(-1) >= STRIPS_FROM
        return kernels[left], second.mT if by_rows else second

    def evaluate(self, kernels: Kernels) -> Tensor:
        return kernels.compose(*self.factors(kernels), symmetric=self.T is self)

    def _transposed(self) -> Node:
        return chain(*(link.T for link in reversed(self.links)))


@dataclass(eq=False)
class Marginal(Node):
    """The column ∫ A(x, z) v(z) dz."""

    kernel: Node
    column: Node

    def __post_init__(self) -> None:
        self.size = self.kernel.size + self.column.size
        self.key = f"[{self.kernel.key}{self.column.key}]"

    def evaluate(self, kernels: Kernels) -> Tensor:
        if self.column is ONE:
            return kernels.integrate(kernels[self.kernel])
        return kernels.compose(kernels[self.kernel], kernels[self.column])

    def _transposed(self) -> Node:
        return Transposed(self)


@dataclass(eq=False)
class Total(Node):
    """The number ∫ v(z) dz."""

    column: Node

    def __post_init__(self) -> None:
        self.size, self.key = self.column.size, f"<{self.column.key}>"

    def evaluate(self, kernels: Kernels) -> Tensor:
        return kernels.integrate(kernels[self.column].mT)


@dataclass(eq=False)
class Transposed(Node):
    """A(y, x)."""

    node: Node

    def __post_init__(self) -> None:
        self.size, self.key = self.node.size, f"{self.node.key}'"

    def evaluate(self, kernels: Kernels) -> Tensor:
        return kernels[self.node].mT

    def _transposed(self) -> Node:
        return self.node


edge = cache(Edge)
marginal = cache(Marginal)
outer = cache(Outer)
total = cache(Total)
_pointwise = cache(Pointwise)
_chain = cache(Chain)

ONE: Node = _pointwise(())


def pointwise(*nodes: Node) -> Node:
    """The entrywise product of ``nodes``."""
    flat = [f for node in nodes for f in (node.factors if isinstance(node, Pointwise) else [node])]
    return flat[0] if len(flat) == 1 else _pointwise(tuple(sorted(flat, key=lambda f: f.key)))


def chain(*nodes: Node) -> Node:
    """The operator product of ``nodes``."""
    flat = [link for node in nodes for link in (node.links if isinstance(node, Chain) else [node])]
    return flat[0] if len(flat) == 1 else _chain(tuple(flat))
