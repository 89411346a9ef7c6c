"""The step controller of a particle run: how long each step is, and whether it stands."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.particles.landing import Landing
from graphon_mv.limit.particles.rest import RestWatch
from graphon_mv.limit.particles.stability import StableStep, refuse_split_replicas
from graphon_mv.limit.particles.system import ParticleSystem
from graphon_mv.limit.request import Request
from graphon_mv.stepping.clock import MOST_STEPS, steps_between
from graphon_mv.stepping.particle_loop import LOCAL_TIME_LO

#: The usual constants of a step controller: it aims below the limit, and changes dt by degrees.
_SAFETY, _MOST_GROWTH, _MOST_SHRINKING = 0.8, 1.5, 0.2
#: The most steps between two saved states, and between two reviews of stability. A save costs
#: up to half a step and a review about five, so each adds a few percent to a run.
_STEPS_BETWEEN_SAVES, _STEPS_BETWEEN_REVIEWS = 32, 128
#: The fewest reviews in a run whose drift or σ(t, X, Γ) changes by itself.
_SCANS = 16
#: Steps between two looks for rest or a layer. It is odd: particles beside a kink go to and fro.
_STEPS_BETWEEN_LOOKS = 3
#: An implicit step was measured to cost 9 to 24 others.
_IMPLICIT_COST = 14
#: A run needs 50 to 100 of them. So it pays only if it may be this many times as long, and if this
#: many explicit steps would be left.
_GAIN, _MOST_EXPLICIT_STEPS = 16, 600
#: Finer runs halve every step, so a short pulse with few steps would hold them all back. The
#: interval after the k-th break therefore gets at least this share of the steps so far, over k.
_SHARE_AFTER_A_BREAK = 1 / 8
#: The most steps that a run takes of its own accord: a few minutes even with few particles.
MOST_CHOSEN_STEPS = 2_000_000
#: Steps that a run is given to come to rest, before it is refused for those that lie ahead.
_PATIENCE = 2**15


@dataclass
class TimeGrid:
    """Stretches of time, by their ``ends``, and the longest step in each."""

    ends: list[float] = field(default_factory=list)
    lengths: list[float] = field(default_factory=list)
    #: The time from which steps are implicit in the mean field.
    implicit_from: float = math.inf
    #: Whether some step ran into a feature of the drift that was far narrower than itself.
    is_rough: bool = False
    #: The least σ that was seen off the walls.
    least_sigma: float = math.inf

    @property
    def count(self) -> float:
        """The fewest steps that cover it."""
        return float((np.diff(self.ends, prepend=0) / self.lengths).sum())

    @property
    def step_cost(self) -> float:
        """The mean cost of its steps, over that of an explicit one."""
        implicit = len(self.ends) - bisect_right(self.ends, self.implicit_from)
        return 1 + (_IMPLICIT_COST - 1) * implicit / max(len(self.ends), 1)

    def halved(self) -> "TimeGrid":
        """The same stretches, with steps of half the length."""
        return replace(self, lengths=[length / 2 for length in self.lengths])


class StepController:
    """Steps ``system`` by at most ``steps``: a length, a `TimeGrid`, or (None) its own choice.

    A step is shorter where stability or the wall rule requires it, and crosses no break of the
    schedule. If it fails where it lands, the run goes back to a saved state for shorter steps.

    Attributes
    ----------
    grid : TimeGrid
        The steps so far, unless their length was given.
    rest_error : float
        What the time skipped at rest may have cost so far, as a share of the box's width.
    """

    def __init__(
        self, system: ParticleSystem, request: Request, steps: float | TimeGrid | None
    ) -> None:
        if not math.isfinite(system.partials.sum()):
            raise system.field.drift.undefined(0)
        self._system, self._table, self._steps = system, system.setup.table, steps
        self._horizon, self._tolerance = float(request.times[-1]), request.tolerance
        self._width = system.field.problem.width
        problem = system.field.problem
        self._sigma_varies = problem.diffusion.depends_on_time
        self._reads_time = any(function.reads_time for function in problem.coefficients)
        self._additive_varies = self._sigma_varies and not problem.diffusion.depends_on_entry
        self._break = system.schedule.next_break(system.field, 0.0, system.moments[0])
        self._landing, self._stable_step = Landing(system), StableStep(system)
        self._may_rest = not isinstance(steps, float) and system.tagged is None
        self._rest: RestWatch | None = None
        self.grid, self.taken, self.rest_error = TimeGrid(), 0, 0.0
        if isinstance(steps, TimeGrid):
            self.grid = replace(steps, ends=[], lengths=[])
        # The longest steps that the last landing, stability, the wall rule and its layer allow.
        self._accurate = self._stable = self._quiet = self._layer = math.inf
        # The breaks that were passed, and the step that gives the present interval its share.
        self._breaks, self._fair = 0, self._horizon / 4
        # Up to this time the state is saved before every step.
        self._careful_until = 0.0
        # The numbers of steps and of the grid's stretches at the last save.
        self._saved = 0, 0
        self._undefined_steps = 0
        #: How far Γ has moved since that last called for a scan.
        self._unscanned = 0.0
        self._note_sigma(system.field.sigma(0, system.moments[0, 0]))
        self._review(iterations=3)
        self._first = min(self._stable, self._quiet, self._horizon / 4) / 8

    def advance(self, end: float) -> None:
        """Go towards the saved time ``end``: by one step, one failed step, or one skip at rest."""
        system = self._system
        has_breaks = self._reads_time or self._additive_varies
        start, stop = system.time, self._next_break(end) if has_breaks else end
        if self._rest is not None and self._rest.error is not None:
            self._rest.skip_to(stop)
            self._record(max(self.grid.lengths[-2:]))
            self._careful_until = max(self._careful_until, stop)
            return
        # Implicit steps, and those that call the drift at each particle, cost far more than saving.
        is_dear = self._table is not None and not system.setup.has_tables
        is_dear |= start >= self.grid.implicit_from
        is_due = self.taken >= self._saved[0] + _STEPS_BETWEEN_SAVES
        if is_dear or is_due or start <= self._careful_until:
            system.save()
            self._saved = self.taken, len(self.grid.ends)
        if self._stands(self._next_time(start, stop)):
            self.taken += 1
            self._record(system.time - start)
            self._watch(end)

    def _next_break(self, end: float) -> float:
        """The next break of the schedule, or ``end`` if there is none before it."""
        system, passed = self._system, self._break
        self._break = system.schedule.next_break(system.field, system.time, system.moments[0])
        if self._reads_time and self._break != passed:
            system.needs_scan = True
            self._review(iterations=1)
        if self._break != passed and self._steps is None:
            self._breaks += 1
            fewest = _SHARE_AFTER_A_BREAK * (self.taken + 1) / self._breaks
            length = min(self._break, self._horizon) - system.time
            self._fair = min(length / fewest, self._horizon / 4)
        if self._rest is not None and self._rest.until != min(self._break, self._horizon):
            self._rest = None
        return self._break if self._break < end * (1 - 1e-12) else end

    def _next_time(self, now: float, stop: float) -> float:
        """The end of the first of equal steps to ``stop``, or to the end of the grid's stretch."""
        if isinstance(steps := self._steps, float):
            wanted = steps
        elif steps is None:  # Steps start short, since laws change fastest at first.
            wanted = min(self._first + now / 2, self._fair)
        else:
            k = bisect_right(steps.ends, now)
            stop, wanted = min(stop, steps.ends[k]), steps.lengths[k]
        dt = min(wanted, self._accurate, self._stable, self._quiet, self._layer)
        if stop - now > MOST_STEPS * dt:  # Steps may lengthen yet, or the run may come to rest.
            return now + dt
        remaining = steps_between(now, stop, dt)
        return stop if remaining == 1 else now + (stop - now) / remaining

    def _stands(self, end: float) -> bool:
        """Take a step to ``end`` and judge it. If it fails, go back."""
        system = self._system
        dt = end - system.time
        step = system.step_to(end, implicit=system.time >= self.grid.implicit_from)
        if self._sigma_varies:
            self._note_sigma(step.assumed.sigma)
        ratio = self._landing.error_ratio(step, self._sigma)
        # Errors grow with dt to a power between 1, at a kink, and 3.
        factor = _SAFETY / math.sqrt(ratio + 1e-12) if ratio < math.inf else 0
        # A step that was cut short to meet a stop must not hold the later ones back.
        proposal = min(dt * max(factor, _MOST_SHRINKING), self._accurate * _MOST_GROWTH)
        self._accurate = proposal if factor < 1 else max(self._accurate, proposal)
        if ratio <= 1 and _SAFETY * dt <= self._quiet:
            return True
        # A step that has merely grown too far fails by less.
        self.grid.is_rough |= self.taken > 0 and not ratio < _SAFETY**2 * _MOST_GROWTH**3
        # Shorter steps get round a region where the drift is undefined, unless the path enters it.
        self._undefined_steps += not math.isfinite(ratio)
        if self._undefined_steps > 20 or dt < 1e-13 * end:
            raise system.field.drift.undefined(end)
        system.restore()
        (self.taken, stretches), self._careful_until = self._saved, max(end, self._careful_until)
        del self.grid.ends[stretches:], self.grid.lengths[stretches:]
        return False

    def _record(self, length: float) -> None:
        if not isinstance(self._steps, float):
            self.grid.ends.append(self._system.time)
            self.grid.lengths.append(length)

    def _note_sigma(self, sigma: Tensor) -> None:
        scanned = None if self._table is None else self._table.largest_sigma
        self._sigma = float(sigma.max()) if scanned is None else scanned
        least = None if self._table is None else self._table.least_sigma
        least = float(sigma.min()) if least is None else least
        self.grid.least_sigma = min(self.grid.least_sigma, least)
        self._quiet = self._system.rule.longest_step(self._sigma, self._width)

    def _watch(self, end: float) -> None:
        """What follows a step that stands."""
        system = self._system
        self._moved += self._landing.move
        self._unscanned += self._landing.move
        if self._unscanned > self._width / 8:
            system.needs_scan, self._unscanned = True, 0.0
        if system.time == end:  # It is about to be recorded, so no later failure may undo it.
            self._careful_until = max(self._careful_until, end)
            refuse_split_replicas(system)
        is_stale = system.time >= self._review_time or self._moved > self._width / 8
        if is_stale or self.taken % _STEPS_BETWEEN_REVIEWS == 0:
            refuse_split_replicas(system)
            self._review(iterations=1)
        is_looking = self.taken % _STEPS_BETWEEN_LOOKS == 0
        # Finer runs inherit these steps.
        if self._steps is None and self._table is not None and (is_looking or self.taken < 32):
            so_far = system.particles.summary[LOCAL_TIME_LO:].view(2, *system.shape[:2]).mean(1)
            pushes = so_far.cpu().numpy() * (self._horizon / system.time)
            partials = system.partials[:, 0].cpu().numpy()
            self._layer = self._table.layer_step(partials, self._sigma, pushes, self._tolerance)
        if self._may_rest and is_looking:
            self._look_for_rest()
        if self.taken % _PATIENCE == 0:
            self._refuse_endless()

    def _review(self, iterations: int) -> None:
        now = self._system.time
        if isinstance(self._steps, TimeGrid):
            pass  # It comes from a run that kept its steps stable.
        elif now >= self.grid.implicit_from:
            self._stable = self._stable_step.implicit()
        else:
            stable = self._stable = self._stable_step.explicit(iterations)
            if (
                self._is_stiff()
                and (longest := self._stable_step.implicit(stable)) > _GAIN * stable
            ):
                self.grid.implicit_from, self._stable, self._accurate = now, longest, 2 * stable
        wait, is_changing = 8 * self._stable, self._is_changing()
        self._system.needs_scan |= is_changing
        self._moved = 0.0
        self._review_time = now + (min(wait, self._horizon / _SCANS) if is_changing else wait)

    def _is_changing(self) -> bool:
        """Whether a user's function of the entry changes by itself before the next break."""
        system = self._system
        return not system.schedule.is_steady(
            system.field, system.time, min(self._break, self._horizon)
        )

    def _is_stiff(self) -> bool:
        """Whether stability alone holds the steps far back, for long enough to go implicit."""
        steps, stable = self._steps, self._stable
        others = min(steps if isinstance(steps, float) else math.inf, self._quiet)
        return (
            self._system.has_implicit_steps
            and self.taken >= 32  # The stiff part of the start has relaxed by then.
            and self._horizon - self._system.time > _MOST_EXPLICIT_STEPS * stable
            and self._accurate > stable
            and others > _GAIN * stable
        )

    def _look_for_rest(self) -> None:
        system, until = self._system, min(self._break, self._horizon)
        if system.time >= until * (1 - 1e-12) or self._is_changing():
            return
        if self._rest is not None:
            self._rest.look(self._sigma)
            self.rest_error += self._rest.error or 0
        elif not self._additive_varies or system.schedule.is_constant(system.time, until):
            self._rest = RestWatch(system, self._table, until, self._tolerance)

    def _refuse_endless(self) -> None:
        now, steps, last = self._system.time, self._steps, self._system.last
        assert last is not None
        dt = max(now / self.taken, last.assumed.dt)
        is_given = isinstance(steps, float) and dt > steps / 2
        if not is_given and self._horizon - now > MOST_CHOSEN_STEPS * dt:
            raise EngineLimitError(
                f"By t = {now:g} the drift's stiffness, or sigma against the box's width, has "
                f"allowed steps of only {dt:.2g}, so times up to {self._horizon:g} take more than "
                f"{MOST_CHOSEN_STEPS:,} steps.",
                "Ask for earlier times, or soften the penalties. Stiff ones go in the objective.",
            )
