"""The homomorphism density of one motif, as an objective."""

from typing import Any

import torch
from torch import Tensor

from graphon_mv.objectives.evaluation import Kernels, Node, Partials, Weight, distinct
from graphon_mv.objectives.features import IDENTITY, power
from graphon_mv.objectives.motifs import plan, six_vertices
from graphon_mv.objectives.motifs.minibatch import sampled_factors
from graphon_mv.objectives.motifs.tiling import Work, require_feasible
from graphon_mv.objectives.objective import Objective


class HomDensity(Objective):
    """``copies`` times t(H, W) = ∫ Π W(xᵤ, xᵥ), the product over the edges of H.

    An edge taken k times has the feature Wᵏ, and a non-edge gives the factor 1 - W.
    """

    def __init__(self, edges: plan.Edges, formula: str, copies: int = 1) -> None:
        self.edges, self.copies, self._formula = edges, copies, formula
        self.features = distinct(map(power, sorted(abs(times) for _, _, times in edges)))

    def complement(self) -> Objective:
        if len(self.edges) < 2 or self.features != (IDENTITY,):
            return super().complement()
        # As a motif of its own it shares products and buffers with the other terms.
        flipped = tuple((u, v, -times) for u, v, times in self.edges)
        return HomDensity(flipped, f"{self}.complement()", self.copies)

    def evaluate(self, kernels: Kernels) -> Tensor:
        density = self._density(kernels)
        return density if self.copies == 1 else density * self.copies

    def _density(self, kernels: Kernels) -> Tensor:
        if kernels.vertices is not None and len(self.edges) > 1:
            orbit = plan.orbits(self.edges)[0]
            left, right = sampled_factors(orbit, kernels, kernels.vertices)
            return kernels.mean(kernels.compose(left, kernels[orbit.edge]) * right)
        node, works = plan.density(self.edges)
        if works:
            self._require_feasible(works, kernels.like)
            moments = [kernels.moments[feature] for feature in self.features]
            follows_widths = kernels.widths is not None and kernels.widths.requires_grad
            if any(moment.requires_grad for moment in moments) and not follows_widths:
                return _ClosedFormGradient.apply(self, kernels.widths, *moments)
        return kernels[self.node(kernels.like) if works else node]

    def node(self, like: Tensor) -> Node:
        """The plan of t(H, W) for kernels ``like`` these."""
        if six_vertices.applies(self.edges, like):
            return six_vertices.density(self.edges)
        return plan.density(self.edges)[0]

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        for orbit in self.orbits(kernels.like, sampled=kernels.vertices is not None):
            add_orbit(orbit, kernels, weight, partials)

    def orbits(self, like: Tensor, sampled: bool) -> tuple[plan.Orbit, ...]:
        """The terms of the derivative, refused if they are hopeless for kernels ``like`` these."""
        if not sampled and (works := plan.density(self.edges)[1]):
            self._require_feasible(works, like)  # This is much quicker to plan than the orbits.
            if six_vertices.applies(self.edges, like):
                return (six_vertices.orbit(self.edges, self.copies),)
            works = tuple(w for orbit in plan.orbits(self.edges, self.copies) for w in orbit.works)
            self._require_feasible(works, like)
        return plan.orbits(self.edges, self.copies)

    def _require_feasible(self, works: tuple[Work, ...], like: Tensor) -> None:
        require_feasible(works, like.shape[:-2].numel(), like.shape[-1], self._formula)

    def __repr__(self) -> str:
        return self._formula


def add_orbit(orbit: plan.Orbit, kernels: Kernels, weight: Weight, partials: Partials) -> None:
    """Add one orbit's share of the derivative."""
    if kernels.vertices is not None and orbit.rest:
        left, right = sampled_factors(orbit, kernels, kernels.vertices)
        partials.add(orbit.feature, weight * orbit.count / left.shape[1], left.mT @ right)
    elif orbit.symmetric:
        partials.add(orbit.feature, weight * orbit.count, kernels[orbit.node])
    else:
        kernel = kernels[orbit.node]
        partials.add(orbit.feature, weight * orbit.count / 2, kernel + kernel.mT)


class _ClosedFormGradient(torch.autograd.Function):
    """Give autograd our derivative, since its own would keep every slice of a contraction."""

    @staticmethod
    def forward(density: HomDensity, widths: Tensor | None, *moments: Tensor) -> Tensor:
        kernels = Kernels(dict(zip(density.features, moments, strict=True)), widths)
        return kernels[density.node(kernels.like)]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.density, ctx.widths, *moments = inputs
        ctx.save_for_backward(*moments)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        moments = dict(zip(ctx.density.features, ctx.saved_tensors, strict=True))
        kernels = Kernels(moments, ctx.widths)
        partials = ctx.density.partials_at(moments, ctx.widths)
        weight = weight / ctx.density.copies * kernels.areas()
        return None, None, *(partials[feature] * weight for feature in moments)
