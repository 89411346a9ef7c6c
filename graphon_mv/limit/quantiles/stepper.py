"""Time steps for the quantiles of all classes, implicit in each law and in the mean field."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.deterministic.atoms import atom_fields
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.moment_system import MomentSystem
from graphon_mv.limit.deterministic.record import MeanOf
from graphon_mv.limit.deterministic.rosenbrock import GAMMA
from graphon_mv.limit.deterministic.stepper import Budget, Stepper, StepTooLong
from graphon_mv.limit.quantiles.chains import Chains, masses_between, spread
from graphon_mv.limit.quantiles.implicit_euler import Coefficients, implicit_euler
from graphon_mv.limit.quantiles.profile import Profile, repulsion
from graphon_mv.limit.request import Request
from graphon_mv.limit.schedule import Schedule
from graphon_mv.limit.solution import LOCAL_TIMES

# Kværnø's ESDIRK pair. Its last two stages both end the step, with orders 2 and 3. So each is a
# law in the box, and their gap is not inflated by stiffness. A row leaves out its own weight, γ.
_STAGES = (
    np.array([GAMMA]),
    np.array([-4 * GAMMA**2 + 6 * GAMMA - 1, 1 - 2 * GAMMA]) / (4 * GAMMA),
    np.array(
        [
            (6 * GAMMA - 1) / (12 * GAMMA),
            1 / (12 * GAMMA * (1 - 2 * GAMMA)),
            (6 * GAMMA**2 - 6 * GAMMA + 1) / (3 - 6 * GAMMA),
        ]
    ),
)
#: A stage's forces are iterated until they would move it by less than this share of the accuracy.
_CONSISTENT, _MOST_ITERATIONS = 0.1, 8
#: The largest γh·b′ in a first run. The stages are convex problems up to 1.
_MOST_REPULSION = 0.6
#: So many quantiles in all classes add about half to a step's overhead.
_FREE_QUANTILES = 2000
#: The mass beyond the outermost quantile, over the tolerance. It presses on a wall however far
#: that is, which over a long run would pass for a local time.
_TAIL = 1e-3
#: The most seconds that a first run is expected to take. The call then takes a few minutes.
_MOST_WORK = 20
#: So many attempts in a row fail only if the step's length is not the cause.
_MOST_FAILURES = 16


class _Stage(NamedTuple):
    """The laws at one time, with the forces that hold there."""

    chains: Chains
    #: The places and then the two local times, in a row for each class; and the rate of that.
    state: Array
    rate: Array
    moments: Tensor
    partials: Array
    coefficients: Coefficients
    #: The change of each mean for a further uniform drift of 1.
    gains: Array


class Quantiles(Stepper):
    """The chains of all classes."""

    order = 3
    reads_walls = False

    def __init__(
        self, classes: CellClasses, accuracy: float, level: int, request: Request, budget: Budget
    ) -> None:
        super().__init__(classes, accuracy, level, 0.0, budget)
        self._schedule = Schedule.of(classes.field, request)
        self._width, self._failures = classes.problem.width, 0
        values, weights, forces = classes.at_start()
        # The error falls like the square of the quantiles' spacing.
        fineness = min(max(_FREE_QUANTILES / values.numel() / 32, 0.5), 1.5)
        #: The quantiles for each atom of the start.
        self.count = max(math.ceil(fineness / request.tolerance**0.5), 16) * 2**level
        self._size = values.numel() * self.count
        self._points = 24 * self.count if classes.field.drift.depends_on_entry else 2
        # Few runs on drawn problems took fewer steps than this.
        work = 2 * accuracy ** (-1 / 3) * self.cost(False)
        budget.require(max(work, budget.finer_runs * budget.spent), 0)
        if work > _MOST_WORK and not level:
            raise EngineLimitError(f"{self.count:,} quantiles a cell would take too long.")
        checks.require_memory(200 * self._size, f"resolution={classes.cells.size}", "Lower it.")

        self._profile = Profile(classes, self.count, accuracy, request.times[-1])
        tail = _TAIL * request.tolerance / 4**level
        chains = spread(values.numpy(), weights.numpy(), self.count, tail, classes.problem.box)
        partials = forces.partials.numpy().copy()
        coefficients = self._profile(0.0, forces.moments[0], partials)
        drift = classes.drift(forces, torch.from_numpy(chains.places)).expand(chains.places.shape)
        state, rate = (np.pad(rows, ((0, 0), (0, 2))) for rows in (chains.places, drift.numpy()))
        gains = np.zeros(classes.count)
        self._now = _Stage(chains, state, rate, forces.moments, partials, coefficients, gains)
        self._repulsion, self._trend = repulsion(coefficients), 0 * partials
        self.rate = float(np.abs(rate).max()) / self._width
        self._first = (accuracy * self._width / 2) ** 2 / coefficients.diffusion.max()
        self.step = 0.1 * accuracy ** (1 / 3) / self.rate if self.rate else math.inf

    def law(self) -> tuple[Tensor, Tensor]:
        """The quantiles and their masses."""
        chains = self._now.chains
        places = chains.places.clip(*self.classes.problem.box)
        return torch.from_numpy(places), torch.from_numpy(chains.masses)

    def observed(self, bins: int) -> tuple[MeanOf, dict[str, Tensor]]:
        """The arguments of `Record.add` for the present time."""
        chains, state, rate = self._now[:3]
        mean_of, fields = atom_fields(self.classes, self.time, *self.law())
        found = dict(zip(LOCAL_TIMES, state[:, -2:].T, strict=True))
        found["wall_lo"], found["wall_hi"] = rate[:, -2:].T
        found["drift"] = (rate[:, :-2] * chains.masses).sum(axis=1) - rate[:, -2] + rate[:, -1]
        found["log_density"] = (chains.gap_masses * np.log(chains.gap_masses / chains.gaps)).sum(1)
        if bins:
            edges = np.linspace(*self.classes.problem.box, bins + 1)
            found["density"] = masses_between(chains, edges) * (bins / self._width)
        return mean_of, fields | {name: torch.from_numpy(rows) for name, rows in found.items()}

    def position(self) -> Tensor:
        return self.law()[0] / self._width

    def next_break(self) -> float:
        gamma = self.classes.on_cells(self._now.moments[0])
        return self._schedule.next_break(self.classes.field, self.time, gamma)

    def longest_step(self) -> float:
        # An atom spreads like √t, and a step that is long beside t misses a share of that.
        spreading = max(self._first, 3 * self.time)
        return min(spreading, _MOST_REPULSION / GAMMA / (self._repulsion or 1e-300))

    def attempt(self, step: float) -> float:
        self._failures += 1  # Unless this attempt gets to its end.
        if self._failures > _MOST_FAILURES:
            raise EngineLimitError(f"No step from t = {self.time:g} converges.")
        classes, now, tau = self.classes, self._now, GAMMA * step
        system = MomentSystem(classes, now.moments, classes.partials)
        stages, trend = [now], self._trend
        for weights in _STAGES:
            share, last = min(weights.sum() + GAMMA, 1), stages[-1]
            start = now.state + step * np.tensordot(weights, [each.rate for each in stages], 1)
            t = Schedule.within(self.time, self.time + step, share)
            stages.append(
                self._stage(t, start, tau, last, now.partials + share * step * trend, system)
            )
            trend = (stages[-1].partials - now.partials) / (share * step)
        rough, self._next = stages[-2:]
        gains = _as_matrices(-self._next.gains, len(now.partials))
        unrelaxed = torch.from_numpy(self._next.gains / tau)
        system.refuse_to_damp_growth(gains, unrelaxed, self.level)
        self._failures = 0

        gap = (self._next.state - rough.state) ** 2
        squares = (gap[:, :-2] * now.chains.masses).sum(axis=1)
        squares += (gap[:, -2:] / self._scales(now.state) ** 2).sum(axis=1)
        # A longer move may have passed a state at rest unseen.
        move = float((self._next.moments - now.moments)[0].abs().max()) / self._width
        return max(self._norm(squares**0.5), self.accuracy * (4 * (self.level + 1) * move) ** 3)

    def accept(self, step: float) -> bool:
        self._trend = (self._next.partials - self._now.partials) / step
        self._now, self._repulsion = self._next, repulsion(self._next.coefficients)
        return True

    def cost(self, implicit: bool) -> float:
        if implicit:  # There is only the one method.
            return math.inf
        # Fitted to timings on one core. Each stage reads the coefficients twice.
        classes = self.classes
        forces = len(classes.field.features) * classes.cost
        forces += classes.cost_of(classes.field.drift.function, self._points)
        return 2e-3 + 6 * forces + 7e-7 * self._size

    def _stage(
        self,
        t: float,
        start: Array,
        tau: float,
        last: _Stage,
        partials: Array,
        system: MomentSystem,
    ) -> _Stage:
        """The solution of u = ``start`` + τ·rate(t, u), from a guess of its ``partials``.

        Newton's method finds the force on Γ. Everything else that reads the laws is iterated.
        """
        classes, masses, allowed = self.classes, last.chains.masses, _CONSISTENT * self.accuracy
        chains = last.chains._replace(
            places=last.chains.places.copy(), gaps=last.chains.gaps.copy()
        )
        known = np.ascontiguousarray(start[:, :-2])
        guess = torch.from_numpy(((known + tau * last.rate[:, :-2]) * masses).sum(axis=1))
        used = self._profile(t, guess.clamp_(*classes.problem.box), partials)
        for _ in range(_MOST_ITERATIONS):
            found = tau * repulsion(used) < 1 and implicit_euler(known, tau, chains, used)
            if not found:
                break
            pressures, gains, wall_gains = found
            places = torch.from_numpy(chains.places.clip(*classes.problem.box))
            moments = classes.moments(places, torch.from_numpy(masses))
            state = np.hstack([chains.places, start[:, -2:] + tau * pressures])
            answers = gains + wall_gains / self._scales(state).min(axis=1)
            felt = classes.partials(moments).numpy()
            excess, partials = (felt - partials)[0], felt
            if self._norm(excess * answers) > allowed:
                system.use(_as_matrices(-gains, len(felt)))
                moved = _as_matrices(-gains * excess, len(felt))[:, 0]
                partials = felt + system.forces(moved, allowed * self._width / 100).numpy().T
            used, before = self._profile(t, moments[0], partials), used
            drifts = np.abs(used.uniform - before.uniform)
            drifts += np.abs(used.profile - before.profile).max(axis=1)
            spreads = np.abs(used.diffusion**0.5 - before.diffusion**0.5) * (2 * gains) ** 0.5
            if self._norm(drifts * answers + spreads) <= allowed:
                return _Stage(chains, state, (state - start) / tau, moments, partials, used, gains)
        raise StepTooLong

    def _scales(self, state: Array) -> Array:
        """A local time that is larger than the box errs relatively."""
        return np.maximum(state[:, -2:] / self._width, 1)

    def _norm(self, by_class: Array) -> float:
        return float(self.classes.norm_from_squares(torch.from_numpy(by_class**2))) / self._width


def _as_matrices(gains: Array, features: int) -> Tensor:
    """The gains of a `MomentSystem` in which only Γ answers, and only to its own force."""
    matrices = np.zeros((len(gains), features, features))
    matrices[:, 0, 0] = gains
    return torch.from_numpy(matrices)
