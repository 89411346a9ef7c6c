"""DR for every step of the finite system: the plan of an objective, written into one buffer."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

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
from graphon_mv.objectives.nodes import Chain, MatrixProduct
from graphon_mv.objectives.sampling import Vertices, sampled_factors
from graphon_mv.objectives.slope import Factors, Slope

if TYPE_CHECKING:
    from graphon_mv.objectives.gram import Gram

#: With fewer terms than this in each entry of a product, halving it costs more than it saves.
_SHALLOW = 64
#: `Gram` beats a whole product from rows of this many bytes, and from this many in all × size.
_GRAM_ROW, _GRAM_WORK = 320, 2**24
#: Samples of up to this rank in all are left as factors, for the step to multiply.
_MOST_FACTORS = 16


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
        size = like.size(1)
        self._halves = like.is_cpu and size >= STRIPS_FROM
        self._grams = (
            like.is_cpu and size * like.itemsize >= _GRAM_ROW and like.nbytes * size >= _GRAM_WORK
        )
        self._constant = 0.0
        self._products: list[tuple[float, plan.Orbit]] = []
        self._others: list[tuple[float, Callable[[Kernels, float, Partials], None]]] = []
        self._sort(objective, 1.0)
        # Long products go first, as they may compute the short ones on their way.
        self._products.sort(key=lambda product: -product[1].node.size)
        self._thin: list[plan.Orbit] = []
        if batch is not None:
            ranks = [batch * len(set(orbit.sides)) for _, orbit in self._products]
            if sum(ranks) <= _MOST_FACTORS:
                weights = np.divide([weight for weight, _ in self._products], ranks)
                self._weights = torch.tensor(weights.repeat(ranks)).to(like)
                self._thin, self._products = [orbit for _, orbit in self._products], []

    def __call__(self, matrix: Tensor) -> Slope:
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
        if self._vertices is None or not self._thin:
            return Slope(self._out, self._constant)
        pairs = [sampled_factors(orbit, kernels, self._vertices) for orbit in self._thin]
        left, right = (
            pairs[0] if len(pairs) == 1 else (torch.cat(s, 1) for s in zip(*pairs, strict=True))
        )
        factors = Factors(left, right, self._weights)
        return Slope(self._out if keep else None, self._constant, factors)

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
        elif not isinstance(node, MatrixProduct) or node in kernels:
            (out if keep else out.zero_()).add_(kernels[node], alpha=weight)
            return
        elif self._grams and isinstance(node, Chain) and node.root is not None:
            self._gram.add(kernels[node.root], keep, weight / out.size(1))
            return
        else:
            left, right = node.factors(kernels)
        depth = left.size(2)
        if self._halves and depth >= _SHALLOW:
            for rows, columns in upper_strips(out.size(1)):
                strip = left[:, rows], right[..., columns]
                out[:, rows, columns].baddbmm_(*strip, beta=keep, alpha=weight / depth)
        else:
            out.baddbmm_(left, right, beta=keep, alpha=weight / depth)

    @cached_property
    def _gram(self) -> "Gram":
        from graphon_mv.objectives.gram import Gram  # It loads numba and BLAS.

        return Gram(self._out)


def _require_sampler(objective: Objective, batch: int) -> None:
    kinds = {type(part) for part in objective.walk()}
    if Functional in kinds and HomDensity not in kinds:
        raise ValueError(
            f"batch={batch} samples the vertices of motifs, but {objective} has none. Pass "
            "gradient= with your own estimate of DR, or leave batch out."
        )
