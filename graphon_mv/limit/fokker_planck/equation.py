"""The Fokker-Planck equation of each class, on a basis of piecewise polynomials.

On z = (x - centre)/radius ∈ [-1, 1], with drift b and diffusion D = σ²/(2·radius²),

    d/dt E ψ(Z) = E[b·ψ′(Z)] - D·∫p′ψ′        for each ψ of the basis.

The walls appear nowhere in this form, because no flux crosses them. A row of a *state* holds
E ψₖ(Z), and then ∫E b dt and ∫(2·E[Z·b] + 2D) dt: what E Z and E Z² would have gained without
walls. The local times make up the difference.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.fokker_planck.transport import Transport


class Point(NamedTuple):
    """A state of shape (classes, modes + 2), and what the equation makes of it."""

    state: Tensor
    moments: Tensor
    partials: Tensor
    #: D: a column, or one number for all classes.
    diffusion: Tensor
    #: The rate of the state but for its decay, which is D·`Equation.decay`·state.
    rate: Tensor


class Equation:
    """The equation on one ``basis``."""

    def __init__(self, classes: CellClasses, basis: Basis, accuracy: float) -> None:
        self.classes, self.transport = classes, Transport(classes, basis, accuracy)
        self.decay = torch.cat([basis.decay, basis.decay.new_zeros(2)])
        #: Errors are measured as in the distribution function, where fine ripples count for little.
        self.error_weights = 1 / (1 + self.decay)

    def at(self, t: float, state: Tensor, diffusion: Tensor | None) -> Point:
        """The point of a state. σ is called unless its ``diffusion`` is known."""
        moments = (state @ self.transport.moments).T
        partials = self.classes.partials(moments)
        forces, matrices = partials.unsqueeze(2).unbind(), self.transport.rates
        rate = (state @ matrices[0]).mul_(forces[0])
        for matrix, force in zip(matrices[1:], forces[1:], strict=True):
            rate.addcmul_(state @ matrix, force)
        if diffusion is None:
            diffusion = diffusion_at(self.classes, t, moments[0])
        rate[:, -1:].add_(diffusion, alpha=2)
        return Point(state, moments, partials, diffusion, rate)

    def full_rate(self, point: Point, exact: Tensor | float = 0.0) -> Tensor:
        """The rate of a state, less the decay by a diffusion that is taken as ``exact``."""
        return point.rate - (point.diffusion - exact) * self.decay * point.state


def diffusion_at(classes: CellClasses, t: float, gamma: Tensor) -> Tensor:
    """D(t, Γ): a column, or one number for all classes."""
    scale = 2 / classes.problem.width**2
    if (sigma := classes.problem.diffusion.without_graphon(t)) is not None:
        return gamma.new_full((1, 1), scale * sigma**2)
    if not gamma.isfinite().all():  # The step will be rejected, and σ is not to blame.
        return gamma.new_zeros(1, 1)
    diffusion = scale * classes.sigma(t, gamma)[:, None] ** 2
    return diffusion[:1] if (diffusion == diffusion[0]).all() else diffusion
