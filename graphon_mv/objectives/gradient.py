"""DR for every step of the finite system: the plan of an objective, written into one buffer."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.objectives import plan
from graphon_mv.objectives.algebra import AtMean, as_sum
from graphon_mv.objectives.base import Objective
from graphon_mv.objectives.density import HomDensity, add_orbit
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.functional import Functional
from graphon_mv.objectives.kernels import STRIPS_FROM, Entries, Kernels, Partials, upper_strips
from graphon_mv.objectives.nodes import MatrixProduct
from graphon_mv.objectives.sampling import Vertices, sampled_factors

#: With fewer terms than this in each entry of a product, strips cost more than they save.
_SHALLOW = 64


class Gradient:
    """W ↦ the upper triangle of DR(W), as `Objective.gradient_function` describes.

    A term that ends in a matrix product is added to the buffer by that product, scaled. The
    others go through `Objective.add_partials`.
    """

    def __init__(
        self, objective: Objective, like: Tensor, batch: int | None, rng: np.random.Generator | None
    ) -> None:
        if batch is not None:
            _require_sampler(objective, batch)
        self._vertices = (
            None if batch is None else Vertices(like, batch, np.random.default_rng(rng))
        )
        self._out = torch.zeros_like(like, memory_format=torch.contiguous_format)
        self._constant = 0.0
        self._products: list[tuple[float, plan.Orbit]] = []
        self._others: list[tuple[float, Callable[[Kernels, float, Partials], None]]] = []
        self._sort(objective, 1.0)
        # Long products go first, as they may compute the short ones on their way.
        self._products.sort(key=lambda product: -product[1].node.size)
        self._last_factors: tuple[Tensor, Tensor, list[tuple[Tensor, ...]]] | None = None

    def __call__(self, matrix: Tensor) -> tuple[Tensor, float]:
        kernels = Kernels(Entries({IDENTITY: matrix}), None, self._vertices)
        if self._others:
            partials = Partials()
            for weight, add_partials in self._others:
                add_partials(kernels, weight, partials)
            self._out.copy_(partials.derivative(matrix))
        keep = int(bool(self._others))
        for weight, orbit in self._products:
            self._add_product(keep, weight, orbit, kernels)
            keep = 1
        return self._out, self._constant

    def _sort(self, objective: Objective, weight: float) -> None:
        for scale, term in as_sum(objective).terms:
            if isinstance(term, AtMean):
                self._sort(term.parts[0], weight * scale)
            elif isinstance(term, HomDensity):
                for orbit in term.orbits(self._out, sampled=self._vertices is not None):
                    self._sort_orbit(orbit, weight * scale)
            else:
                self._others.append((weight * scale, term.add_partials))

    def _sort_orbit(self, orbit: plan.Orbit, weight: float) -> None:
        is_product = orbit.symmetric and isinstance(orbit.node, MatrixProduct)
        if orbit.feature is IDENTITY and not orbit.rest:
            self._constant += weight
        elif orbit.feature is IDENTITY and (is_product or self._vertices is not None):
            self._products.append((weight * orbit.count, orbit))
        else:
            self._others.append((weight, partial(add_orbit, orbit)))

    def _add_product(self, keep: int, weight: float, orbit: plan.Orbit, kernels: Kernels) -> None:
        """out ← keep·out + weight·(the orbit's kernel)."""
        out, node = self._out, orbit.node
        if self._vertices is not None:
            left, right = sampled_factors(orbit, kernels, self._vertices)
            left = left.mT
        elif isinstance(node, MatrixProduct) and node not in kernels:
            left, right = node.factors(kernels)
        else:
            (out if keep else out.zero_()).add_(kernels[node], alpha=weight)
            return
        for block, rows, columns in self._strips(left, right):
            block.baddbmm_(rows, columns, beta=keep, alpha=weight / left.size(2))

    def _strips(self, left: Tensor, right: Tensor) -> list[tuple[Tensor, ...]]:
        """Blocks of the buffer with their factors. Slices of W itself last from call to call."""
        if left.size(2) < _SHALLOW or left.size(1) < STRIPS_FROM:
            return [(self._out, left, right)]
        last = self._last_factors
        if last is None or not (last[0].is_set_to(left) and last[1].is_set_to(right)):
            strips: list[tuple[Tensor, ...]] = [
                (self._out[:, rows, columns], left[:, rows], right[..., columns])
                for rows, columns in upper_strips(left.size(1))
            ]
            last = self._last_factors = left, right, strips
        return last[2]


def _require_sampler(objective: Objective, batch: int) -> None:
    kinds = {type(part) for part in objective.walk()}
    if Functional in kinds and HomDensity not in kinds:
        raise ValueError(
            f"batch={batch} samples the vertices of motifs, but {objective} has none. Pass "
            "gradient= with your own estimate of DR, or leave batch out."
        )
