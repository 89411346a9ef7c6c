"""Watching a particle run: how long a step may be, and whether the result still means anything."""

import math

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import ROUNDING
from graphon_mv.errors import EngineLimitError, UnstableStateError
from graphon_mv.limit.particles.system import ParticleSystem
from graphon_mv.stepping import devices
from graphon_mv.stepping.clock import steps_between
from graphon_mv.stepping.particle_loop import VARIANCE

#: Extrapolating the mean field is stable while its stiffness times dt is under 1.
_STABLE = 0.8
#: The finite difference that measures stiffness, as a share of the box's width.
_NUDGE = 1e-3
#: Particles in each cell at which an entrywise drift is examined.
_WITNESSES = 8
#: The distances over which it is examined, as shares of the box's width.
_REACHES = 4.0 ** -np.arange(6)
#: Stiffness is measured again after four of the longest stable steps, or this many short ones.
_STEPS_BETWEEN_REVIEWS = 32
#: The most steps that a run takes of its own accord.
MOST_CHOSEN_STEPS = 2_000_000


class Pacer:
    """Keeps steps stable, and short enough for the wall rule, up to the time ``horizon``."""

    def __init__(self, system: ParticleSystem, horizon: float) -> None:
        self._system, self._horizon = system, horizon
        self._steps, self._last = 0, system.partials
        self._period = devices.steps_between_checks(system.moments.device)
        direction = np.random.default_rng(0).uniform(0, 1, (system.shape[1], 1))
        self._direction = torch.tensor(direction, device=system.moments.device)
        self.require_finite()
        self._review(iterations=3)
        self._hear_sigma(0)

    @property
    def longest(self) -> float:
        """The longest step for now."""
        return min(self._stable, self._quiet)

    def next_time(self, stop: float, wanted: float) -> float:
        """The end of the first of equal steps to ``stop``, each no longer than ``wanted``."""
        now, dt = self._system.time, min(wanted, self._stable)
        if self._system.field.problem.diffusion.depends_on_time and self._steps % self._period == 0:
            dt = min(dt, stop - now)
            while dt > self._hear_sigma(now + dt / 2) * (1 + ROUNDING):
                dt = max(self._quiet, dt / 2)
        dt = min(dt, self._quiet)
        if self.longest < wanted and self._horizon - now > MOST_CHOSEN_STEPS * self.longest:
            raise EngineLimitError(
                f"At t = {now:g} the objective's stiffness, or sigma against the box's width, "
                f"allows steps of only {self.longest:.2g}, so times up to {self._horizon:g} take "
                f"more than {MOST_CHOSEN_STEPS:,} steps. Use solve_fokker_planck or stationary, "
                "or earlier times."
            )
        remaining = steps_between(now, stop, dt)
        return stop if remaining == 1 else now + (stop - now) / remaining

    def after_step(self, dt: float) -> None:
        """Measure the stiffness again now and then, and at once if the mean field jumps."""
        system, self._steps = self._system, self._steps + 1
        if self._steps % self._period:
            return
        change, self._last = float(system.partials.dist(self._last, math.inf)), system.partials
        jumped = not change * dt < 0.02 * system.field.problem.width
        if jumped or system.time >= self._due or self._steps % _STEPS_BETWEEN_REVIEWS == 0:
            self.require_sound()
            self._review(iterations=1)

    def require_finite(self) -> None:
        """Stop a run that has turned NaN or infinite."""
        system = self._system
        if not math.isfinite(system.partials.sum() + system.particles.summary.sum()):
            raise ValueError(
                f"The drift turned NaN or infinite by t = {system.time:g}. Choose a box on which "
                f"the objective {system.field.problem.objective} is differentiable."
            )

    def require_sound(self) -> None:
        """Stop, too, if replicas are much further apart than their sampling noise explains."""
        self.require_finite()
        system = self._system
        replicas, _, particles = system.shape
        if replicas == 1:
            return
        gamma = system.moments[0]
        spread = float((gamma - gamma.mean(0)).square_().sum(0).max() / (replicas - 1)) ** 0.5
        if spread < 0.05 * system.field.problem.width:
            return
        within = float(system.statistic(VARIANCE).max())
        # Too few particles cannot show their own variance, so theirs is noise by any measure.
        if particles >= 16 and spread > 6 * math.sqrt(within / particles):
            raise UnstableStateError(
                f"The replicas split by t = {system.time:g}, {spread:.2g} apart with {particles:,} "
                "particles: Γ is near an unstable state, where sampling noise picks the branch, so "
                "their mean is not Γ. Use solve_fokker_planck, ask for earlier times, or break the "
                "start's symmetry. A block start stays symmetric if you leave out resolution."
            )

    def _review(self, iterations: int) -> None:
        system, field = self._system, self._system.field
        lo, hi = field.problem.box
        nudge = _NUDGE * (hi - lo)
        witnesses = system.particles.x[: system.shape[1], :: -(-system.shape[2] // _WITNESSES)]
        values = system.to_box(witnesses) if field.entrywise else self._direction
        moments = system.moments[:, 0].clone()
        moments[0].clamp_(lo + nudge, hi - nudge)
        for _ in range(iterations):
            stiffness = self._field_stiffness(moments, values, nudge)
        self._stable = _STABLE / stiffness if stiffness > 0 else math.inf
        self._due = system.time + 4 * self._stable
        if field.entrywise:
            entrywise = self._entrywise_step(values)
            self._stable = min(self._stable, entrywise)
            self._due = min(self._due, system.time + entrywise / 4)

    def _entrywise_step(self, values: Tensor) -> float:
        """The longest step within whose own reach the drift's slope in X times dt is under 1.

        The slope at X alone will not do: it is 0 on the way into a steep well, and huge beside
        the entropy's wall, where the drift itself is modest.
        """
        system, problem = self._system, self._system.field.problem
        reaches = problem.width * _REACHES
        moves = values.new_tensor([0, *reaches, *-reaches])[:, None, None]
        drifts = system.field.drift(system.partials[:, 0], (values + moves).clamp_(*problem.box))
        changes = (drifts[1:] - drifts[0]).abs_().view(2, len(reaches), -1).amax(dim=(0, 2))
        speed, sigma = float(drifts[0].abs().max()), float(system.sigma_at(system.time).max())
        with np.errstate(divide="ignore", over="ignore"):
            stable = reaches / changes.cpu().numpy()
            crossing = np.minimum(reaches / speed, (reaches / (2 * sigma)) ** 2)
        return float(np.fmax.reduce([stable[0], *np.minimum(stable, crossing)]))

    def _hear_sigma(self, time: float) -> float:
        """Note the longest step that the wall rule allows at ``time``."""
        system = self._system
        sigma = float(system.sigma_at(time).max())
        self._quiet = system.rule.longest_step(sigma, system.field.problem.width)
        return self._quiet

    def _field_stiffness(self, moments: Tensor, values: Tensor, nudge: float) -> float:
        """One power iteration for how fast the drift answers a move of the particles."""
        field, move = self._system.field, self._direction * (nudge / self._direction.abs().max())
        moved = [move.mean(-1), *((f.slope(values) * move).mean(-1) for f in field.entrywise)]
        partials = field.partials(torch.stack([moments, moments + torch.stack(moved)], dim=1))
        answer = field.drift(partials[:, 1] - partials[:, 0], values)
        rate = float((answer.square().mean() / move.square().mean()).sqrt())
        if not 0 < rate < math.inf:
            return 0.0
        self._direction = answer
        return rate
