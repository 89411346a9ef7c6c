"""DR for every step of the finite system: the plan of an objective, written into one buffer."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.objectives.buffered.parts import Factors, Slope
from graphon_mv.objectives.buffered.symmetric_products import (
    BufferedKernels,
    ProductBuffers,
    worth_halving,
)
from graphon_mv.objectives.evaluation import Entries, Kernels, Partials, Vertices
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.functional import Functional
from graphon_mv.objectives.motifs import plan
from graphon_mv.objectives.motifs.density import HomDensity, add_orbit
from graphon_mv.objectives.motifs.minibatch import sampled_factors
from graphon_mv.objectives.motifs.nodes import Chain, MatrixProduct, edge
from graphon_mv.objectives.objective import AtMean, Objective, Scaled, as_sum

#: Samples of up to this rank in all are left as factors, for the step to multiply.
_MOST_FACTORS = 16
#: Below this size, transposing a sample costs more than halving its product saves.
_HALVED_SAMPLES_FROM = 256


class Gradient:
    """W ↦ the upper triangle of DR(W), or with ``batch`` an unbiased estimate drawn from ``rng``.

    Every W is contiguous and symmetric, with the shape (replicas, n, n), dtype and device of
    ``like``. Each result holds only until the next call. Without a batch, the rows may be blocks
    of unequal ``widths``.

    A term that ends in a matrix product is added to the buffer by that product, scaled, unless
    it is a sample so thin that it is left as `Factors`. The others go through
    `Objective.add_partials`.
    """

    def __init__(
        self,
        objective: Objective,
        like: Tensor,
        batch: int | None,
        rng: np.random.Generator | None,
        widths: Tensor | None = None,
    ) -> None:
        if batch is not None:
            _require_sampler(objective, batch)
        self._vertices = (
            None if batch is None else Vertices(like, batch, np.random.default_rng(rng))
        )
        self._out = torch.zeros_like(like, memory_format=torch.contiguous_format)
        self._widths, halves = widths, widths is None and worth_halving(like)
        self._buffers = ProductBuffers(self._out) if halves else None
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
        entries = Entries({IDENTITY: matrix})
        if self._buffers is None:
            kernels = Kernels(entries, self._widths, self._vertices)
        else:
            kernels = BufferedKernels(entries, self._vertices, self._buffers)
        if self._others:
            partials = Partials()
            for weight, add_partials in self._others:
                add_partials(kernels, weight, partials)
            slope = partials.derivative(matrix)
            if not (self._products or self._thin) and slope.shape == matrix.shape:
                return Slope(slope.contiguous(), self._constant)
            self._out.copy_(slope)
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

    def polynomial(self) -> Array | None:
        """c₀, c₁, … if the exact DR(W) is Σ cₖ·Wᵏ in operator powers, as it is for cycles."""
        coefficients = {0: self._constant}
        for weight, orbit in self._products:
            node = orbit.node
            if not (isinstance(node, Chain) and set(node.links) == {edge(1)}):
                return None
            coefficients[node.size] = coefficients.get(node.size, 0) + weight
        if self._others or self._vertices is not None:
            return None
        return np.bincount(list(coefficients), list(coefficients.values()), minlength=2)

    def _sort(self, objective: Objective, weight: float) -> None:
        for scale, term in as_sum(objective).terms:
            if isinstance(term, AtMean):
                self._sort(term.parts[0], weight * scale)
            elif isinstance(term, Scaled):
                self._sort(term.parts[0], weight * scale * term.scale)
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
        out, node, buffers = self._out, orbit.node, self._buffers
        if self._vertices is not None:
            left, right = sampled_factors(orbit, kernels, self._vertices)
            if buffers is not None and out.size(1) >= _HALVED_SAMPLES_FROM:
                rows = left.mT
                buffers[None].add(rows, rows if right is left else right.mT, keep, weight)
            else:
                out.baddbmm_(left.mT, right, beta=keep, alpha=weight / right.size(1))
        elif not isinstance(node, MatrixProduct) or node in kernels:
            (out if keep else out.zero_()).add_(kernels[node], alpha=weight)
        elif buffers is not None and isinstance(node, Chain):
            buffers[None].add(*node.rows(kernels), keep, weight)
        else:
            left, right = node.factors(kernels)
            if self._widths is not None and isinstance(node, Chain):
                out.baddbmm_(left * self._widths, right, beta=keep, alpha=weight)
            else:
                out.baddbmm_(left, right, beta=keep, alpha=weight / right.size(1))


def _require_sampler(objective: Objective, batch: int) -> None:
    kinds = {type(part) for part in objective.walk()}
    if Functional in kinds and HomDensity not in kinds:
        raise ValueError(
            f"batch={batch} samples the vertices of motifs, but {objective} has none. Pass "
            "gradient= with your own estimate of DR, or leave batch out."
        )
