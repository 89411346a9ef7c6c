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
from graphon_mv.objectives.kernels import Entries, Kernels, Partials, upper_strips
from graphon_mv.objectives.nodes import MatrixProduct
from graphon_mv.objectives.sampling import Vertices, sampled_factors

#: With fewer terms than this in each entry of a product, strips cost more than they save.
_SHALLOW = 64


class Gradient:
    """W ↦ the upper triangle of DR(W), as `Objective.gradient_function` describes.

    A term that ends in a matrix product is added to the buffer by that product, scaled, and with
    the constant terms as the start of the sum. The others go through `Objective.add_partials`.
    """

    def __init__(
        self, objective: Objective, like: Tensor, batch: int | None, rng: np.random.Generator
    ) -> None:
        if batch is not None:
            _require_sampler(objective, batch)
        self._vertices = None if batch is None else Vertices(like, batch, rng)
        self._out = torch.zeros_like(like, memory_format=torch.contiguous_format)
        self._constant = like.new_zeros(())
        self._products: list[tuple[float, plan.Orbit]] = []
        self._others: list[tuple[float, Callable[[Kernels, float, Partials], None]]] = []
        self._sort(objective, 1.0)
        # Long products go first, as they may compute the short ones on their way.
        self._products.sort(key=lambda product: -product[1].node.size)
        self._strips = upper_strips(like.shape[-1])

    def __call__(self, matrix: Tensor) -> Tensor:
        kernels = Kernels(Entries({IDENTITY: matrix}), None, self._vertices)
        total = self._constant
        if self._others:
            partials = Partials()
            for weight, add_partials in self._others:
                add_partials(kernels, weight, partials)
            others = partials.derivative(matrix).expand_as(matrix)
            total = torch.add(others, total, out=self._out)
        for weight, orbit in self._products:
            total = self._add_product(total, weight, orbit, kernels)
        return total if total is self._out else self._out.copy_(total)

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

    def _add_product(
        self, total: Tensor, weight: float, orbit: plan.Orbit, kernels: Kernels
    ) -> Tensor:
        out, node = self._out, orbit.node
        if self._vertices is not None:
            left, right = sampled_factors(orbit, kernels, self._vertices)
            left = left.mT
        elif isinstance(node, MatrixProduct) and node not in kernels:
            left, right = node.factors(kernels)
        else:
            return torch.add(total, kernels[node], alpha=weight, out=out)
        depth = left.size(2)
        if len(self._strips) == 1 or depth < _SHALLOW:
            return torch.baddbmm(total, left, right, alpha=weight / depth, out=out)
        for rows, columns in self._strips:
            block = out[:, rows, columns]
            start = block if total is out else total
            torch.baddbmm(
                start, left[:, rows], right[..., columns], alpha=weight / depth, out=block
            )
        return out


def _require_sampler(objective: Objective, batch: int) -> None:
    kinds = {type(part) for part in objective.walk()}
    if Functional in kinds and HomDensity not in kinds:
        raise ValueError(
            f"batch={batch} samples the vertices of motifs, but {objective} has none. Pass "
            "gradient= with your own estimate of DR, or leave batch out."
        )
