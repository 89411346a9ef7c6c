"""The modes by which a law at rest relaxes, where the noise does not vanish.

A reflected diffusion on an interval is reversible. So if a change of its density p is written as
√p·g, then g decays by the symmetric form ∫D·(g′ - g·p′/2p)², with modes gₙ and rates μₙ. When the
mean field moves the law at rest by δ log p, the amplitudes v of the modes follow it:

    dvₙ/dt = -μₙ·vₙ + √μₙ·∫gₙ·√p·δ log p,        δMₖ = Σₙ vₙ·√μₙ·∫gₙ·√p·φₖ.

The Fokker-Planck engine's matrices have the same rates, but with a condition number of about
exp(Péclet), which leaves them no digit at a small σ.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.limit.fokker_planck.legendre import Basis


class Laws(NamedTuple):
    """A, U and V in dv/dt = A·v + U·δf and δM = V·v, each with the cells on its first axis."""

    decay: Tensor
    drive: Tensor
    read: Tensor


def modes_for(peclet: float) -> float:
    """The polynomials for about seven digits. Those of √p fall like exp(-n²/Péclet)."""
    return 10 + 3 * math.sqrt(peclet)


class Relaxation:
    """A basis on a box: its ``values`` and ``slopes`` at nodes ``x``, and their ``weights``."""

    def __init__(self, basis: Basis, box: tuple[float, float]) -> None:
        (z, weights), radius = basis.rule(3 * basis.modes), (box[1] - box[0]) / 2
        self.x, self.weights = sum(box) / 2 + radius * z, radius * weights
        self.values, self.slopes = basis.at(z) / radius**0.5, basis.slopes_at(z) / radius**1.5
        self._decay = basis.decay / radius**2

    def log_density(self, drift: Tensor, diffusion: Tensor) -> Tensor:
        """The coefficients of log p = ∫b/D - log D, but for the constant, from nodal b and D."""
        integral = (drift / diffusion * self.weights) @ self.slopes[1:].T / self._decay[1:]
        return integral - (diffusion.log() * self.weights) @ self.values[1:].T

    def laws(
        self,
        log_p: Tensor,
        slope: Tensor,
        diffusion: Tensor | float,
        features: Tensor,
        changes: Tensor,
        kept: int,
    ) -> Laws:
        """The linearised laws, from log p, its ``slope`` and D, of shape (cells, nodes).

        ``features`` are the φₖ, and ``changes`` the δ log p of each force, as columns. The ``kept``
        slowest modes are whole, and as many for each feature stand for all the faster ones.
        """
        checks.require_memory(
            32 * len(log_p) * self.values.numel(), f"A state of {len(log_p)} cells", "Use fewer."
        )
        root = (log_p / 2).exp() * self.weights
        # Mass is conserved, so g is orthogonal to √p itself.
        others = torch.linalg.qr((root @ self.values.T)[:, :, None], mode="complete").Q[:, :, 1:]
        fluxes = self.slopes - slope[:, None] / 2 * self.values
        fluxes = others.mT @ fluxes.mul_((diffusion * self.weights).sqrt()[..., None, :])
        rates, modes = torch.linalg.eigh(fluxes @ fluxes.mT)
        rates = rates.clamp(min=0)[:, :, None]
        overlaps = rates.sqrt() * (others @ modes).mT @ self.values * root[:, None]
        masses = (log_p.exp() * self.weights)[:, None]
        read, drive = (overlaps @ (each - masses @ each) for each in (features, changes))
        span = _slow_span(rates, read, kept)
        return Laws(-span.mT @ (rates * span), span.mT @ drive, read.mT @ span)


relaxation_on = lru_cache(maxsize=8)(Relaxation)


def _slow_span(rates: Tensor, read: Tensor, kept: int) -> Tensor:
    """Orthonormal columns: the slowest modes, and what the moments read at ever faster growth."""
    above = rates - rates[:, :1]
    shifts = above[:, kept] * torch.logspace(-1, 3, kept, dtype=rates.dtype)
    answers = (read[..., None] / (above + shifts[:, None])[:, :, None]).flatten(2)
    slowest = torch.eye(rates.shape[1], kept, dtype=rates.dtype).expand(len(rates), -1, -1)
    return torch.linalg.qr(torch.cat([slowest, answers], dim=2)).Q
