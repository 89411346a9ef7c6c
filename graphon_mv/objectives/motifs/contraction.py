"""What is left of a motif when matrix products run out, such as K₄: a sliced contraction."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations
from typing import TypeAlias

import opt_einsum
import torch
from torch import Tensor

from graphon_mv.objectives.evaluation import Kernels, Node
from graphon_mv.objectives.motifs.canonical_form import Arcs, canonical_numbers
from graphon_mv.objectives.motifs.tiling import Work, tiling

#: (u, v, A) stands for A(u, v), and (u, u, a) for a column a(u).
Factor: TypeAlias = tuple[int, int, Node]
#: The places of the tensors to contract, their axes, and the axes of the result.
_Step: TypeAlias = tuple[tuple[int, ...], tuple[str, ...], str]

#: Z is the axis of the stack. The first two vertices are the labels x and y.
_AXES = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXY"


@dataclass(eq=False)
class Contraction(Node):
    """∫ Π A(u, v) over every vertex but x = 0 and y = 1."""

    factors: tuple[Factor, ...]

    def __post_init__(self) -> None:
        self.size = sum(node.size for _, _, node in self.factors)
        self.key = "{" + ",".join(f"{u}-{v}{node.key}" for u, v, node in self.factors) + "}"
        self.vertices = 1 + max(v for _, v, _ in self.factors)
        if self.vertices > len(_AXES):
            raise ValueError(
                f"The motif has {self.vertices} tightly linked vertices, but the limit is "
                f"{len(_AXES)}. Use a smaller motif."
            )
        self.axes = ["Z" + _AXES[u] + _AXES[v] * (u != v) for u, v, _ in self.factors]

    def _transposed(self) -> Node:
        return contraction(self.factors, (1, 0))

    @cached_property
    def steps(self) -> list[_Step]:
        """Integrate one vertex at a time. opt_einsum orders the factors that meet there."""
        axes, steps = list(self.axes), []
        waiting = list(range(len(axes)))
        for _ in range(2, self.vertices):
            vertex = _next_vertex([axes[k] for k in waiting])
            meeting = [k for k in waiting if vertex in axes[k]]
            waiting = [k for k in waiting if k not in meeting]
            kept = _in_order({axis for k in meeting for axis in axes[k]} - {vertex})
            for picked, inputs, output in _pairings(tuple(axes[k] for k in meeting), kept):
                steps.append((tuple(meeting.pop(k) for k in picked), inputs, output))
                meeting.append(len(axes))
                axes.append(output)
            waiting += meeting
        return steps

    @cached_property
    def work(self) -> Work:
        """What its cost depends on."""
        steps = tuple(("".join(inputs), output) for _, inputs, output in self.steps)
        return Work(steps, symmetric=self.T is self)

    def evaluate(self, kernels: Kernels) -> Tensor:
        *stack, size, _ = kernels.like.shape
        count, widths = math.prod(stack), kernels.widths
        operands, unweighted = [], set(range(2, self.vertices))
        for u, v, node in self.factors:
            operand = kernels[node].reshape(count, size, size if u != v else 1)
            for vertex in {u, v} & unweighted:
                weights = 1 / size if widths is None else widths[:, None] if vertex == u else widths
                operand = operand * weights
            unweighted -= {u, v}
            operands.append(operand if u != v else operand[..., 0])
        result = kernels.like.new_empty((count, size, size))
        for tile in self._tiles(count, size):
            block = result[tile["Z"], tile["a"], tile["b"]] = self._contract(operands, tile)
            if self.T is self and tile["b"].stop > tile["a"].stop:
                result[tile["Z"], tile["b"], tile["a"]] = block.mT
        return result.view(*stack, size, size)

    def _contract(self, operands: list[Tensor], tile: dict[str, slice]) -> Tensor:
        tensors = {
            k: operand[tuple(tile.get(axis, slice(None)) for axis in axes)]
            for k, (operand, axes) in enumerate(zip(operands, self.axes, strict=True))
        }
        for k, (places, inputs, output) in enumerate(self.steps, len(operands)):
            tensors[k] = torch.einsum(f"{','.join(inputs)}->{output}", *map(tensors.pop, places))
        return tensors.popitem()[1]

    def _tiles(self, count: int, size: int) -> Iterator[dict[str, slice]]:
        """Blocks that cover the result, or only its upper triangle if it is symmetric."""
        depth, rows, columns = tiling(self.work, count, size).shape
        for k in range(0, count, depth):
            for i in range(0, size, rows):
                for j in range(i if self.T is self else 0, size, columns):
                    x, y = slice(i, i + rows), slice(j, j + columns)
                    yield {"Z": slice(k, k + depth), "a": x, "b": y}


_contraction = cache(Contraction)


def contraction(factors: tuple[Factor, ...], roots: tuple[int, int]) -> Contraction:
    """The integral of ``factors`` over every vertex but the ``roots``."""
    arcs: Arcs = {}
    for u, v, node in factors:
        arcs.setdefault(v, {})[u] = node.T.key
        arcs.setdefault(u, {})[v] = node.key
    number = canonical_numbers(arcs, roots)
    renamed = [(number[u], number[v], node) for u, v, node in factors]
    ordered = [(u, v, node) if u <= v else (v, u, node.T) for u, v, node in renamed]
    return _contraction(tuple(sorted(ordered, key=lambda factor: factor[:2])))


def _in_order(axes: Iterable[str]) -> str:
    return "".join(sorted(axes, key=_AXES.find))


def _next_vertex(factors: list[str]) -> str:
    """The vertex whose integral links the fewest new pairs: the min-fill heuristic."""
    linked = {frozenset(pair) for axes in [*factors, "ab"] for pair in combinations(axes, 2)}

    def fill_in(vertex: str) -> tuple[int, int, int]:
        around = {axis for axes in factors if vertex in axes for axis in axes} - {"Z"}
        new = sum(frozenset(pair) not in linked for pair in combinations(around, 2))
        return new, len(around), -_AXES.find(vertex)

    return min(set("".join(factors)) - set("Zab"), key=fill_in)


def _pairings(inputs: tuple[str, ...], output: str) -> Iterator[_Step]:
    shapes = [[1 if axis == "Z" else 64 for axis in axes] for axes in inputs]
    method = "optimal" if len(inputs) <= 5 else "greedy"
    equation = f"{','.join(inputs)}->{output}"
    _, info = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=method)
    for picked, _, formula, _, _ in info.contraction_list:
        *operands, result = map(_in_order, formula.replace("->", ",").split(","))
        yield picked, tuple(operands), result
