"""The laws that can be at rest: p(x) ∝ exp(-Σₖ λₖ·φₖ(x)/D) in each cell, where D = σ²/2.

Such a law is at rest if its multipliers are the forces that it causes: λₖ = DₖF(M).
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.quadrature import panel_rule

#: A change of the multipliers moves log p by at most this many of its standard deviations. Below
#: 1, the old and the new law overlap enough for the old one's covariances to describe the change.
TRUST = 0.7
#: Enough such changes to cross the box from a layer that is 10⁻¹⁵ of it.
_MOST_CHANGES = 500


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
    """The laws of that form, on a quadrature rule that resolves the drifts of ``forces``."""

    def __init__(self, classes: CellClasses, diffusion: float, forces: Tensor, level: int) -> None:
        self.classes, self.diffusion = classes, diffusion
        self.peclet = peclet(classes, forces, diffusion)
        self.nodes, self.weights = _rule(classes, 4 * self.peclet, level)
        checks.require_memory(
            8 * 6 * classes.count * len(self.nodes),
            f"resolution={classes.cells.size}, with {len(self.nodes)} nodes in each cell,",
            "Lower it.",
        )
        self.origin = self.features(self.nodes).mean(dim=0)
        self._values = self.features(self.nodes) - self.origin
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

    def log_density(self, law: Gibbs, x: Tensor) -> Tensor:
        """log p at the points x, of shape (classes, points)."""
        energy = law.multipliers @ (self.features(x) - self.origin).T / self.diffusion
        return -energy - law.log_partition[:, None]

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
        for _ in range(_MOST_CHANGES):
            deviation = law.covariance[:, 0, 0].clamp(min=1e-300).sqrt()
            move = ((law.moments[:, 0] - target) / deviation).clamp(-TRUST, TRUST)
            multipliers[:, 0] += move * self.diffusion / deviation
            law = self.law(multipliers)
            if move.abs().max() < 1e-6:
                break
        return law

    def features(self, x: Tensor) -> Tensor:
        """φₖ(x), of shape (points, features)."""
        return torch.stack([feature(x) for feature in self.classes.field.features], dim=1)


def peclet(classes: CellClasses, forces: Tensor, diffusion: float) -> float:
    """The largest |drift|·(hi - lo)/σ² anywhere in the box, for the ``forces`` DₖF."""
    x = torch.linspace(*classes.problem.box, 9, dtype=torch.float64)
    speed = float(classes.field.drift(forces, x).abs().max())
    return speed * classes.problem.width / (2 * diffusion)


def _rule(classes: CellClasses, steepness: float, level: int) -> tuple[Tensor, Tensor]:
    """Gauss panels that halve towards each wall and each kink, down to the layer there."""
    (lo, hi), width, kinks = classes.problem.box, classes.problem.width, classes.kinks
    panels = 4 * (level + 1)
    if classes.field.entrywise:
        # The density may now peak anywhere, over about 1/√steepness of the box.
        panels = max(panels, math.ceil((2 + math.sqrt(steepness) / 3) * 1.5**level))
    halves = width * 0.5 ** np.arange(1, max(math.log2(1 + steepness), 1) + level + 1)
    graded = np.concatenate([[lo, hi], kinks.jumps])[:, None] + np.append(halves, -halves)
    edges = np.concatenate([np.linspace(lo, hi, panels + 1), kinks.edges, graded.ravel()])
    cuts = np.unique(((edges - lo) / width).clip(0, 1).round(15))
    nodes, weights = panel_rule(cuts[:-1], np.diff(cuts))
    return torch.from_numpy(lo + width * nodes), torch.from_numpy(width * weights)
