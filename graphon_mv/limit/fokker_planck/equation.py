"""The Fokker-Planck equation of each class, on a basis of piecewise polynomials.

On z = (x - centre)/radius ∈ [-1, 1], with drift b and diffusion D = σ²/(2·radius²),

    d/dt E ψ(Z) = E[b·ψ′(Z)] - D·∫p′ψ′        for each ψ of the basis.

The walls appear nowhere in this form, because no flux crosses them. A row of a *state* holds
E ψₖ(Z), and then ∫E b dt and ∫(2·E[Z·b] + 2D) dt: what E Z and E Z² would have gained without
walls. The local times make up the difference. `nodal` adds a user's drift, and a D that varies
with z.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.fokker_planck.etdrk4 import exponential_step
from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.fokker_planck.nodal import NodalValues, Nodes, nodes_on_box
from graphon_mv.limit.fokker_planck.splitting import Splitting
from graphon_mv.limit.fokker_planck.transport import Transport

#: (share of a step, state) ↦ the rate.
Rate: TypeAlias = Callable[[float, Tensor], Tensor]
#: Where a D that depends on z is read for its mean.
_ACROSS = torch.linspace(-8 / 9, 8 / 9, 9, dtype=torch.float64, device="cpu")


@dataclass(eq=False)
class Point:
    """A state of shape (classes, modes + 2), and what the equation makes of it."""

    state: Tensor
    moments: Tensor
    partials: Tensor
    #: D: a column, or one number for all classes. A D that varies with z is in ``values`` instead.
    diffusion: Tensor
    #: The rate of the state but for its decay, which is D·`Equation.decay`·state.
    rate: Tensor
    time: float
    #: A user's coefficients, if there are any.
    values: NodalValues | None

    def read(self, matrix: Tensor) -> Tensor:
        """The state times a ``matrix``, with classes on the last axis."""
        return matrix.T @ self.state.T


class Equation:
    """The equation on one ``basis``."""

    def __init__(self, classes: CellClasses, basis: Basis, accuracy: float) -> None:
        self.classes, self.transport = classes, Transport(classes, basis, accuracy)
        self.nodes = Nodes(classes, basis, accuracy) if classes.problem.coefficients else None
        self._basis = basis
        self._lacks_objective = bool(self.nodes) and classes.problem.objective is None
        self._splitting: Splitting | None = None
        self.decay, self.error_weights = basis.state_decay, basis.error_weights

    def at(
        self, t: float, state: Tensor, diffusion: Tensor | None, frozen: Tensor | None = None
    ) -> Point:
        """The point of a state. An additive σ is called unless its ``diffusion`` is known.

        With ``frozen`` moments in place of the state's own, the rate is linear in the state.
        """
        moments = (state @ self.transport.moments).T if frozen is None else frozen
        values = self.nodes.values(t, moments[0]) if self.nodes else None
        inner, masses = self.split(state, values)
        if masses is not None and len(moments) > 1 and frozen is None:
            moments = (inner @ self.transport.moments + masses @ self.transport.wall_moments).T
        partials = 0 * moments if self._lacks_objective else self.classes.partials(moments)
        rate = self._transported(inner, masses, partials, values)
        if values is not None and values.diffusion is not None:
            diffusion = rate.new_zeros(1, 1)
        elif diffusion is None:
            diffusion = diffusion_at(self.classes, t, moments[0])
        rate[:, -1:].add_(diffusion, alpha=2)
        return Point(state, moments, partials, diffusion, rate, t, values)

    def step(
        self, now: Point, exact: Tensor, first: Tensor, rate: Rate, h: float
    ) -> tuple[Tensor, Callable[[], Tensor], Tensor]:
        """An `exponential_step`, where ``first`` and ``rate`` leave out the decay by ``exact``.

        It gives the new state; a function for its gap from a step of third order, which takes the
        rate there; and the rates of decay that were taken exactly.
        """
        if now.values is None or now.values.diffusion is None:
            decay = exact * self.decay
            return *exponential_step(now.state, first, rate, -decay, h), decay
        assert self.nodes
        diffusion, rests = now.values.diffusion, self.nodes.rests(now.values, now.partials)
        if not (self._splitting and self._splitting.fits(diffusion)):
            self._splitting = Splitting(self._basis, self.nodes, diffusion)
        to, back, decay = self._splitting.coordinates(diffusion, rests)

        def rest(share: float, u: Tensor) -> Tensor:
            return torch.addcmul(to(rate(share, back(u))), decay, u)

        start = to(now.state)
        first = torch.addcmul(to(first), decay, start)
        new, gap = exponential_step(start, first, rest, -decay, h)
        return back(new), lambda: back(gap()), 0 * self.decay

    def split(self, rows: Tensor, values: NodalValues | None) -> tuple[Tensor, Tensor | None]:
        """`Nodes.split`, for any problem."""
        return self.nodes.split(rows, values) if self.nodes and values else (rows, None)

    def _transported(
        self, inner: Tensor, masses: Tensor | None, partials: Tensor, values: NodalValues | None
    ) -> Tensor:
        """The rate of `split` rows at fixed coefficients, but for a D that is constant in z."""
        if self.nodes and values and self._lacks_objective:
            return self.nodes.rate(inner, masses, values, partials)
        forces, matrices = partials.unsqueeze(2).unbind(), self.transport.rates
        rate = (inner @ matrices[0]).mul_(forces[0])
        for matrix, force in zip(matrices[1:], forces[1:], strict=True):
            rate.addcmul_(inner @ matrix, force)
        if self.nodes and values:
            return rate + self.nodes.rate(inner, masses, values, partials)
        return rate

    def matrices(self, point: Point) -> Tensor:
        """For each class, the matrix from its row to its whole rate, at fixed coefficients."""
        matrices = None
        if not self._lacks_objective:
            matrices = torch.tensordot(point.partials.T, torch.stack(self.transport.rates), 1)
        if self.nodes and point.values:
            matrices = self.nodes.matrices(matrices, point.values, point.partials)
        assert matrices is not None
        matrices.diagonal(dim1=1, dim2=2).sub_(point.diffusion * self.decay)
        return matrices

    def rates_at(self, point: Point, times: list[float]) -> Tensor:
        """The part of a point's rate that a user's coefficients change: now, and at ``times``."""
        assert self.nodes
        assert point.values
        later = (self.nodes.values(t, point.moments[0]) for t in times)
        drifts, diffusions, _ = zip(point.values, *later, strict=True)
        drift, diffusion = (None if v[0] is None else torch.stack(v) for v in (drifts, diffusions))
        values = point.values._replace(drift=drift, diffusion=diffusion)
        return self.nodes.rate(*self.split(point.state, values), values, point.partials)

    def full_rate(self, point: Point, exact: Tensor | float = 0.0) -> Tensor:
        """The rate of a state, less the decay by a diffusion that is taken as ``exact``."""
        return point.rate - (point.diffusion - exact) * self.decay * point.state


def diffusion_at(classes: CellClasses, t: float, gamma: Tensor) -> Tensor:
    """D(t, Γ): a column, or one number for all classes. It is averaged across the box."""
    scale = 2 / classes.problem.width**2
    if classes.problem.diffusion.depends_on_entry:
        levels = classes.sigma_at(t, nodes_on_box(classes, _ACROSS), gamma)
        return scale * levels.square().mean(dim=1, keepdim=True)
    if (sigma := classes.problem.diffusion.without_graphon(t)) is not None:
        return gamma.new_full((1, 1), scale * sigma**2)
    if not gamma.isfinite().all():  # The step will be rejected, and σ is not to blame.
        return gamma.new_zeros(1, 1)
    diffusion = scale * classes.sigma(t, gamma)[:, None] ** 2
    return diffusion[:1] if (diffusion == diffusion[0]).all() else diffusion
