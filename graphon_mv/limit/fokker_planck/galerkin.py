"""The Fokker-Planck equation of each cell, by Legendre-Galerkin with as many modes as it needs.

On z = (x - centre)/radius ∈ [-1, 1], with drift b and diffusion D = σ²/(2·radius²),

    d/dt E ψ(Z) = E[b·ψ′(Z)] - D·∫p′ψ′        for each ψ of the basis.

The walls appear nowhere in this form, because no flux crosses them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.rosenbrock import GAMMA, Jacobian, rosenbrock_step
from graphon_mv.limit.deterministic.stepper import Budget, Stepper
from graphon_mv.limit.fokker_planck.boundary_layers import (
    modes_to_leave_walls,
    refuse_thin_layers,
    speed_of,
    squeeze_of,
    without_ringing,
)
from graphon_mv.limit.fokker_planck.etdrk4 import exponential_step
from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.fokker_planck.modes import Modes
from graphon_mv.limit.fokker_planck.transport import Transport
from graphon_mv.limit.schedule import Schedule
from graphon_mv.objectives.features import Feature

#: The entries of all classes' matrices, past which implicit steps are not taken: 400 MB.
_MOST_ENTRIES = 5e7


class _Point(NamedTuple):
    """A state, and what the equation makes of it."""

    state: Tensor
    partials: Tensor
    #: D: a column, or one number for all classes.
    diffusion: Tensor
    #: The rate of the state but for its decay.
    rate: Tensor


class Galerkin(Stepper):
    """The densities of all classes.

    A row of ``state`` holds E ψₖ(Z), and then ∫E b dt and ∫(2·E[Z·b] + 2D) dt: what E Z and E Z²
    would have gained without walls. The local times make up the difference.

    Parameters
    ----------
    times
        When the density will be read.
    sharp
        Whether the density itself must be resolved, at any cost.
    start, time
        Values and weights of atoms at that time, in place of the problem's start.
    schedule
        What σ does in time, unless it is a number.
    """

    order = 4
    _now: _Point
    _next: _Point

    def __init__(
        self,
        classes: CellClasses,
        accuracy: float,
        level: int,
        times: Array | float,
        *,
        tolerance: float = math.inf,
        sharp: bool = False,
        start: tuple[Tensor, Tensor] | None = None,
        time: float = 0.0,
        schedule: Schedule | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(classes, accuracy, level, time, budget)
        problem, times = classes.problem, np.atleast_1d(times)
        self.centre, self.radius = sum(problem.box) / 2, problem.width / 2
        self._schedule = schedule
        #: Whether D may change before the next break, and else its value.
        self._varies, self._steady = schedule is not None, torch.zeros(1, 1, dtype=torch.float64)
        if (sigma := problem.diffusion.constant) is not None:
            self._steady += (sigma / self.radius) ** 2 / 2

        values, weights = start or classes.atoms(16, 1e-3)
        moments, speed = classes.moments(values, weights), speed_of(classes, values, weights, time)
        # The modes must serve at the first reading, or once the drift has crossed a quarter box.
        delays = times[times > time] - time
        first = min(delays.min(initial=math.inf), 0.5 / speed if speed else math.inf)
        early = [time + first * share for share in (0.1, 0.5, 0.9)] if self._varies else [time]
        diffusion = float(np.mean([float(self._diffusion(t, moments[0]).min()) for t in early]))
        refuse_thin_layers(classes, speed, diffusion, time, times[-1])
        fewest = modes_to_leave_walls(classes, values, weights, diffusion, delays, tolerance)
        squeeze = squeeze_of(classes, classes.partials(moments))
        peclet = squeeze / diffusion if diffusion else 0
        self._modes = Modes(classes, accuracy, level, diffusion * first, peclet, fewest, sharp)
        self.rate = speed + diffusion
        self.step = min(first, accuracy**0.4 / 2 / self.rate) if self.rate else first

        self.values, self.weights = start or classes.atoms(2 * self.basis.modes, accuracy)
        z = (self.values - self.centre) / self.radius
        project = without_ringing if self._modes.falls_short else Basis.project
        density = project(self.basis, z, self.weights) @ self.basis.to_legendre.T
        self._load(density, density.new_zeros(classes.count, 2))
        self._start_powers = self.position()
        # A run takes 20 steps or more, and is checked by a finer one.
        self.budget.require(20 * self.cost(False), time)

    @property
    def basis(self) -> Basis:
        """The present basis."""
        return self._modes.basis

    @property
    def most_modes(self) -> int:
        """The modes of the largest basis so far."""
        return self._modes.most

    @property
    def density(self) -> Tensor:
        """The coefficients in `basis`, of shape (classes, modes)."""
        return self._now.state[:, :-2]

    @property
    def diffusion(self) -> Tensor:
        """D: a column, or one number for all classes."""
        return self._now.diffusion

    @property
    def moments(self) -> Tensor:
        """Mₖ = E φₖ(X), of shape (features, classes)."""
        return (self._now.state @ self._transport.moments).T

    def mean_of(self, feature: Feature) -> Tensor:
        """E φ(X) in each class, for any feature."""
        return self.density @ self._transport.to_mean_of(feature)

    @property
    def drift(self) -> Tensor:
        """The mean of the drift of X."""
        return self.radius * self._now.rate[:, -2]

    @property
    def local_times(self) -> tuple[Tensor, Tensor]:
        """E L⁻ and E L⁺, from Itô's formula for Z and Z²."""
        net, total = (self.position() - self._start_powers - self._now.state[:, -2:]).T
        return self.radius * (net - total / 2) / 2, self.radius * (-net - total / 2) / 2

    def position(self) -> Tensor:
        return self.density @ self.basis.powers

    def next_break(self) -> float:
        if self._schedule is None:
            return math.inf
        gamma = self.moments[0].clamp(*self.classes.problem.box)
        end = self._schedule.next_break(self.classes.field, self.time, self.classes.on_cells(gamma))
        ahead = self.time, min(end, self.horizon)
        self._steady = self._diffusion_of_sigma(Schedule.within(*ahead, 0), gamma)
        self._varies = not self._schedule.is_constant(*ahead)
        # σ may have jumped. Of the rate, only the last integral's holds D.
        rate = self._now.rate.clone()
        rate[:, -1:].add_(self._steady - self.diffusion, alpha=2)
        self._now = self._now._replace(diffusion=self._steady, rate=rate)
        return end

    def attempt(self, step: float) -> float:
        gap, error = (self._implicit_step if self.implicit else self._explicit_step)(step)
        tails = torch.stack([gap, self._next.state]).matmul(self._modes.to_tails).square_()
        squares = tails.view(2, len(gap), 2, -1).sum(dim=3)
        squares[0, :, 1] = gap.square_() @ self._norm
        sizes = self.classes.norm_from_squares(squares.transpose(0, 1).reshape(-1, 4))
        ripples, size, tail, lower_tail = sizes.tolist()
        self._next_tails = ripples, tail, lower_tail
        # Errors in the last modes hardly count in that norm, so they have a limit of their own.
        ripples *= 4 * self.accuracy / max(self._modes.allowed_tail, 2e-5)
        return max(size, ripples) + error

    def accept(self, step: float) -> bool:
        ripples, tail, _ = self._next_tails
        # A step that lands far outside the basis is tried again in a larger one.
        is_kept = tail <= 30 * (self._modes.allowed_tail + ripples)
        change = 1
        if is_kept:
            smoothing = step * float(self.diffusion.min())
            self._now, change = self._next, self._modes.change_after(smoothing, *self._next_tails)
        if change:
            time = self.time + step * is_kept
            self._load(self._modes.move(change, self.density, time), self._now.state[:, -2:], False)
        if self.steps % 50 == 49:
            self._look_ahead()
        return is_kept

    def cost(self, implicit: bool) -> float:
        # Fitted to timings on one core: overheads, passes over the state, and matrix products.
        rows, size = self._now.state.shape
        features, forces = len(self._transport.rates), self.classes.cost
        explicit = 5e-4 + 4 * features * forces + rows * size * (3e-8 + 4e-10 * features * size)
        if not implicit:
            return explicit
        if rows * size**2 > _MOST_ENTRIES:
            return math.inf
        solves = rows * size**2 * (1.6e-8 + 2e-11 * size)
        return explicit + 1e-3 + 4 * min(2 * rows * features, 20) * forces + solves

    def _explicit_step(self, step: float) -> tuple[Tensor, float]:
        """ETDRK4, in which the decay by one D is exact. It gives its gap, and any further error."""
        now, start, end, seen = self._now, self.time, self.time + step, []
        exact, first = now.diffusion, now.rate
        if self._varies:
            exact = self._diffusion((start + end) / 2, self.moments[0])
            first = first - (now.diffusion - exact) * self._decay * now.state

        def rate(share: float, state: Tensor) -> Tensor:
            self._next = point = self._point(Schedule.within(start, end, share), state)
            if not self._varies:
                return point.rate
            seen.append(point.diffusion)
            return point.rate - (point.diffusion - exact) * self._decay * state

        _, gap = exponential_step(now.state, first, rate, -exact * self._decay, step)
        if not self._varies:
            return gap, 0.0
        # The gap compares two states at one time, so it is blind to an error in ∫D dt.
        assert self._schedule is not None
        if self._schedule.is_tabulated:
            mean = self._schedule.tabulated_mean_square(start, end) / (2 * self.radius**2)
            missed = ((now.diffusion + 4 * exact + seen[3]) / 6 - mean).abs()
        else:  # A jump that Γ sets off shows as a bend as large as the change.
            bend, change = now.diffusion + seen[3] - seen[0] - seen[1], seen[3] - now.diffusion
            missed = (bend.abs() - change.abs() / 8).clamp_(min=0)
        answer = step * missed * self._decay * now.state / (1 + step * exact * self._decay)
        size = float(self.classes.norm_from_squares(answer.square_() @ self._norm))
        return gap, size + step * float(missed.max())

    def _implicit_step(self, step: float) -> tuple[Tensor, float]:
        now, transport, start, end = self._now, self._transport, self.time, self.time + step
        rates, scale = torch.stack(transport.rates), GAMMA * step
        # A acts on rows, so each of these matrices is the transpose of I - γhA.
        matrices = torch.tensordot(now.partials.T * -scale, rates, 1)
        matrices.diagonal(dim1=1, dim2=2).add_(1 + scale * now.diffusion * self._decay)
        lu, pivots, _ = torch.linalg.lu_factor_ex(matrices.mT)

        def solve(rows: Tensor) -> Tensor:
            solved = torch.linalg.lu_solve(lu, pivots, rows.mT).mT
            solved[..., 0] = 0  # No rounding in the total mass.
            return solved

        def rate(share: float, state: Tensor) -> Tensor:
            self._next = point = self._point(Schedule.within(start, end, share), state)
            return point.rate - point.diffusion * self._decay * state

        moments, time_slope = self.moments, None
        if self._varies:
            later = self._diffusion(Schedule.within(start, end, 0.01), moments[0])
            slope = (later - now.diffusion) / (0.01 * step)
            time_slope = -slope * self._decay * now.state
            time_slope[:, -1:] += 2 * slope
        answers = (now.state @ rates).transpose(0, 1)
        jacobian = Jacobian(moments, solve, answers, lambda rows: rows @ transport.moments)
        first = now.rate - now.diffusion * self._decay * now.state
        new, gap = rosenbrock_step(self, jacobian, now.state, first, rate, step, time_slope)
        gap[:, -2:] /= new[:, -2:].abs().clamp_(min=1)  # A large local time errs relatively.
        return gap, 0.0

    def _point(self, t: float, state: Tensor, diffusion: Tensor | None = None) -> _Point:
        moments = (state @ self._transport.moments).T
        partials = self.classes.partials(moments)
        forces, matrices = partials.unsqueeze(2).unbind(), self._transport.rates
        rate = (state @ matrices[0]).mul_(forces[0])
        for matrix, force in zip(matrices[1:], forces[1:], strict=True):
            rate.addcmul_(state @ matrix, force)
        diffusion = self._diffusion(t, moments[0]) if diffusion is None else diffusion
        rate[:, -1:].add_(diffusion, alpha=2)
        return _Point(state, partials, diffusion, rate)

    def _diffusion(self, t: float, gamma: Tensor) -> Tensor:
        return self._diffusion_of_sigma(t, gamma) if self._varies else self._steady

    def _diffusion_of_sigma(self, t: float, gamma: Tensor) -> Tensor:
        if (sigma := self.classes.problem.diffusion.without_graphon(t)) is not None:
            return gamma.new_full((1, 1), (sigma / self.radius) ** 2 / 2)
        if not gamma.isfinite().all():  # The step will be rejected, and σ is not to blame.
            return self._steady
        diffusion = (self.classes.sigma(t, gamma)[:, None] / self.radius) ** 2 / 2
        return diffusion[:1] if (diffusion == diffusion[0]).all() else diffusion

    def _look_ahead(self) -> None:
        """Give up early if half the present push on a wall would be too much for later noise."""
        push = (self.diffusion * (self.density @ self.basis.at_walls)).amax(dim=1)
        speed, gamma = float(push.minimum(self._now.rate[:, -2].abs()).max()) / 2, self.moments[0]
        times = np.linspace(self.time, self.horizon, 34)[1:-1].reshape(8, 4).tolist()
        for stretch in times:  # The largest of four, so that a passing lull does not count.
            diffusion = max(float(self._diffusion_of_sigma(t, gamma).min()) for t in stretch)
            refuse_thin_layers(self.classes, speed, diffusion, stretch[0], self.horizon)

    def _load(self, density: Tensor, integrals: Tensor, is_first: bool = True) -> None:
        """Take up a new basis."""
        self._transport = Transport(self.classes, self.basis, self.accuracy)
        self._decay = torch.cat([self.basis.decay, self.basis.decay.new_zeros(2)])
        # Errors are measured as in the distribution function, where fine ripples count for little.
        self._norm = 1 / (1 + self._decay)
        state = torch.column_stack([density, integrals])
        self._now = self._point(self.time, state, self._steady if is_first else self.diffusion)
