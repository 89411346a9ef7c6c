"""The modes by which a Gibbs law relaxes: the free energy's Hessian, resolved in time.

Write a change of the density as √p·g. With the multipliers fixed, g decays by the symmetric form
D·∫(g′ - b·g/2D)², for the drift b. If its modes gₙ have the rates μₙ, and cₙₖ = ∫φₖ·√p·gₙ, then

    dv/dt = -μ·v - U·δλ,        δM = Uᵀ·v,        Uₙₖ = √(μₙ/D)·cₙₖ.

At rest that gives δM = -C·δλ/D, as in `Hessian`. The Fokker-Planck engine's matrices have the same
rates, but with a condition number of exp(Péclet), which leaves them no digit at a small σ.
"""

import math

import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.limit.equilibrium.gibbs import Gibbs, GibbsFamily
from graphon_mv.limit.fokker_planck.legendre import Basis


def modes_for(family: GibbsFamily) -> float:
    """The polynomials for about seven digits. Those of √p fall like exp(-n²/Péclet)."""
    return 10 + 3 * math.sqrt(family.peclet)


def relaxation(family: GibbsFamily, law: Gibbs, basis: Basis, kept: int) -> tuple[Tensor, Tensor]:
    """μ as matrices of shape (classes, n, n), and U of shape (classes, n, features).

    The ``kept`` slowest modes are whole. As many for each feature stand for all the faster ones.
    """
    problem, size = family.classes.problem, len(basis.decay)
    checks.require_memory(
        48 * family.classes.count * size**2, f"sigma={problem.sigma}", "Use fewer blocks."
    )
    z, weights = basis.rule(3 * basis.modes)
    radius, diffusion = problem.width / 2, family.diffusion
    x, values = sum(problem.box) / 2 + radius * z, basis.at(z) * weights.sqrt()
    # g′ - b·g/2D is linear in the multipliers, so all classes share its terms.
    slopes = [torch.ones_like(x), *(feature.slope(x) for feature in problem.drift.entrywise)]
    terms = [basis.slopes_at(z) * weights.sqrt() / radius, *(slope * values for slope in slopes)]
    factors = torch.nn.functional.pad(law.multipliers / (2 * diffusion), (1, 0), value=1)
    products = torch.stack([first @ second.T for first in terms for second in terms])
    form = diffusion * torch.tensordot(
        (factors[:, :, None] * factors[:, None]).flatten(1), products, 1
    )

    root = (family.log_density(law, x) / 2).exp() * (radius * weights).sqrt()
    # Mass is conserved, so g is orthogonal to √p itself.
    others = torch.linalg.qr((root @ values.T)[:, :, None], mode="complete").Q[:, :, 1:]
    rates, modes = torch.linalg.eigh(others.mT @ form @ others)
    overlaps = values @ (root[:, :, None] * (family.features(x) - law.moments[:, None]))
    rates = rates.clamp(min=0)[:, :, None]
    gains = (rates / diffusion).sqrt() * (modes.mT @ (others.mT @ overlaps))
    span = _slow_span(rates, gains, kept)
    return span.mT @ (rates * span), span.mT @ gains


def _slow_span(rates: Tensor, gains: Tensor, kept: int) -> Tensor:
    """Orthonormal columns: the slowest modes, and the answers to forces of ever faster growth."""
    above = rates - rates[:, :1]
    shifts = above[:, kept] * torch.logspace(-1, 3, kept, dtype=rates.dtype)
    answers = (gains[..., None] / (above + shifts[:, None])[:, :, None]).flatten(2)
    slowest = torch.eye(rates.shape[1], kept, dtype=rates.dtype).expand(len(rates), -1, -1)
    return torch.linalg.qr(torch.cat([slowest, answers], dim=2)).Q
