"""States at rest: p(x) ∝ exp(-Σₖ λₖ·φₖ(x)/D) in each cell, where D = σ²/2 and λₖ = DₖF(M).

They are the critical points of the free energy F(M) + D·E log p, so one is found by descending it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.quadrature import PANEL_NODES, adaptive_rule, panel_rule

_MOST_ITERATIONS = 500
#: A step changes log p by at most this many of its standard deviations.
_TRUST = 0.7


@dataclass(frozen=True)
class Gibbs:
    """A law in each class. The tensors have classes on their first axis."""

    multipliers: Tensor
    masses: Tensor
    moments: Tensor
    covariance: Tensor
    #: E log p.
    log_density: Tensor
    #: log ∫exp(-Σₖ λₖ·φₖ/D), for features measured from their `GibbsFamily.origin`.
    log_partition: Tensor


class GibbsFamily:
    """The laws of that form, on a quadrature rule that resolves the drifts at ``moments``."""

    def __init__(self, classes: CellClasses, diffusion: float, moments: Tensor, level: int) -> None:
        self.classes, self.diffusion = classes, diffusion
        self.nodes, self.weights = _rule(classes, 4 * peclet(classes, moments, diffusion), level)
        checks.require_memory(
            8 * 6 * classes.count * len(self.nodes),
            f"resolution={classes.cells.size}, with {len(self.nodes)} nodes in each cell,",
            "Lower it.",
        )
        self.origin = self._features(self.nodes).mean(dim=0)
        self._values = self._features(self.nodes) - self.origin
        self._products = (self._values[:, :, None] * self._values[:, None]).flatten(1)

    def law(self, multipliers: Tensor) -> Gibbs:
        """The law for λ of shape (classes, features)."""
        masses = torch.addmm(self.weights.log(), multipliers, self._values.T / -self.diffusion)
        top = masses.amax(dim=1, keepdim=True)
        total = masses.sub_(top).clamp_(min=-200).exp_().sum(dim=1, keepdim=True)
        means, log_partition = masses.div_(total) @ self._values, (top + total.log())[:, 0]
        outer = means[:, :, None] * means[:, None]
        covariance = (masses @ self._products).view_as(outer) - outer
        log_density = -(multipliers * means).sum(dim=1) / self.diffusion - log_partition
        return Gibbs(
            multipliers, masses, means + self.origin, covariance, log_density, log_partition
        )

    def density(self, law: Gibbs, x: Tensor) -> Tensor:
        """p at the points x, of shape (classes, points)."""
        energy = law.multipliers @ (self._features(x) - self.origin).T / self.diffusion
        return (-energy - law.log_partition[:, None]).exp()

    def nearest(self, moments: Tensor) -> Gibbs:
        """The law with the Γ of ``moments``, and with their forces on the other features."""
        multipliers = self.classes.partials(moments).T.clone()
        law = self.law(multipliers)
        # A Γ on a wall has no such law, and stands for the layer that its drift would hold there.
        lo, hi = self.classes.problem.box
        layer = min(
            self.diffusion / max(float(multipliers[:, 0].abs().max()), 1e-300), (hi - lo) / 20
        )
        mean = law.moments[:, 0]
        target = moments[0].clamp(mean.clamp(max=lo + layer), mean.clamp(min=hi - layer))
        for _ in range(_MOST_ITERATIONS):
            deviation = law.covariance[:, 0, 0].clamp(min=1e-300).sqrt()
            move = ((law.moments[:, 0] - target) / deviation).clamp(-_TRUST, _TRUST)
            if move.abs().max() < 1e-6:
                break
            multipliers[:, 0] += move * self.diffusion / deviation
            law = self.law(multipliers)
        return law

    def descend(self, law: Gibbs, *, cautious: bool) -> Gibbs | None:
        """The local minimum of the free energy below ``law``, by Newton's method.

        Where the free energy is not convex, a ``cautious`` descent gives up. Another takes
        implicit steps of length 1/``friction`` along the gradient flow in Γ.
        """
        friction, width = 0.0, self.classes.problem.width
        probe = torch.from_numpy(np.random.default_rng(0).standard_normal(law.moments.shape))
        for _ in range(_MOST_ITERATIONS // 10 if cautious else 4 * _MOST_ITERATIONS):
            residual = self.classes.partials(law.moments.T).T - law.multipliers
            step = self._newton_step(law, residual, friction, 1e-3)
            if step is not None:
                size = float(self._spread(law, step).max())
                law = self.law(law.multipliers + step * (_TRUST / max(size, _TRUST)))
                if size > 1e-7 or friction:
                    friction = friction / 2 if friction * width**2 > self.diffusion / 100 else 0
                    continue
                if self._newton_step(law, probe, 0, 1e-6) is not None:
                    return law
            if cautious:
                break
            friction = max(4 * friction, self.diffusion / width**2)
        return None

    def _spread(self, law: Gibbs, step: Tensor) -> Tensor:
        """The standard deviation of the change in log p."""
        return (step * _times(law.covariance, step)).sum(dim=1).abs().sqrt() / self.diffusion

    def _newton_step(
        self, law: Gibbs, residual: Tensor, friction: float, reduction: float
    ) -> Tensor | None:
        """Solve (1 + (F″ + friction)·C/D)·δλ = residual, where C holds the covariances.

        Gives None where the curvature is negative.
        """

        def inner(a: Tensor, b: Tensor) -> float:
            return float(self.classes.area @ (a * _times(law.covariance, b)).sum(dim=1))

        def jacobian(direction: Tensor) -> Tensor:
            shift = _times(law.covariance, direction) / self.diffusion
            scale = 1e-4 / float(self._spread(law, direction).max())
            ahead, behind = (
                self.classes.partials((law.moments + s * shift).T) for s in (scale, -scale)
            )
            image = direction + (ahead - behind).T / (2 * scale)
            image[:, 0] += friction * shift[:, 0]
            return image

        return _conjugate_gradients(jacobian, inner, residual, reduction)

    def _features(self, x: Tensor) -> Tensor:
        return torch.stack([feature(x) for feature in self.classes.field.features], dim=1)


def peclet(classes: CellClasses, moments: Tensor, diffusion: float) -> float:
    """The largest |drift|·(hi - lo)/σ² anywhere in the box."""
    x = torch.linspace(*classes.problem.box, 9, dtype=torch.float64)
    speed = float(classes.field.drift(classes.partials(moments), x).abs().max())
    return speed * classes.problem.width / (2 * diffusion)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[:, None]).sum(dim=2)


def _conjugate_gradients(
    operator: Callable[[Tensor], Tensor],
    inner: Callable[[Tensor, Tensor], float],
    residual: Tensor,
    reduction: float,
) -> Tensor | None:
    """SciPy's takes no inner product, and does not tell of negative curvature."""
    solution, direction = torch.zeros_like(residual), residual
    start = size = inner(residual, residual)
    for _ in range(4 * _MOST_ITERATIONS):
        if size <= reduction**2 * abs(start):
            break
        image = operator(direction)
        curvature = inner(direction, image)
        if not curvature > 0:
            return None
        solution, residual = (
            solution + size / curvature * direction,
            residual - size / curvature * image,
        )
        previous, size = size, inner(residual, residual)
        direction = residual + size / previous * direction
    return solution


def _rule(classes: CellClasses, steepness: float, level: int) -> tuple[Tensor, Tensor]:
    """Gauss panels that halve towards each wall, down to the layer there."""
    lo, hi = classes.problem.box
    near_wall = 0.5 ** np.arange(1, max(math.log2(1 + steepness), 1) + level + 1)
    edges = [np.linspace(0, 1, 4 * (level + 1) + 1), near_wall, 1 - near_wall]
    for feature in classes.field.entrywise:
        # The density may now peak anywhere, and has a kink wherever the slope jumps.
        def slope(u: np.ndarray, feature: Callable[[Tensor], Tensor] = feature.slope) -> np.ndarray:
            return feature(torch.from_numpy(lo + (hi - lo) * u)).numpy()

        size = np.abs(slope(np.linspace(0, 1, 66)[1:-1])).mean()
        panels = math.ceil((2 + math.sqrt(steepness) / 3) * 1.5**level)
        nodes, weights = adaptive_rule(slope, 1, panels, 1e-6 * size / 10**level, str(feature))
        lengths = weights.reshape(-1, PANEL_NODES).sum(axis=1)
        edges.append(nodes.reshape(-1, PANEL_NODES).mean(axis=1) - lengths / 2)
    cuts = np.unique(np.concatenate(edges).round(15))
    nodes, weights = panel_rule(cuts[:-1], np.diff(cuts))
    return torch.from_numpy(lo + (hi - lo) * nodes), torch.from_numpy((hi - lo) * weights)
