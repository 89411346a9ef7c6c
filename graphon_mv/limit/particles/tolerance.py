"""Choosing the particles and the steps that reach a tolerance, from the errors that runs show."""

import math

import numpy as np

from graphon_mv.errors import EngineLimitError, UnstableStateError
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.particles.estimate import Estimate, noise_in_size, step_errors
from graphon_mv.limit.particles.record import LOCAL_TIMES
from graphon_mv.limit.particles.run import PILOTS_IN_ALL, Run, Runner
from graphon_mv.limit.particles.start import enough_for_rare_values
from graphon_mv.limit.particles.step_control import MOST_CHOSEN_STEPS, TimeGrid
from graphon_mv.limit.particles.system import Setup
from graphon_mv.limit.refinement import Refined, refine
from graphon_mv.limit.solution import Errors

#: The sampling error is aimed at this share of the tolerance, which leaves 0.8 for the steps.
_AIM = 0.6
#: The first run gets particles that add this share to a step's overhead, and up to so many a cell.
_PILOT_SHARE, _MOST_PILOT_PARTICLES = 1 / 2, 2048
#: Beside a wall that pushes, a path strays from its chord by σ√dt. If the drift or σ reads the
#: entry, the local time then converges at this order. On the entropy, 1.1 to 1.4 was measured.
_LOCAL_TIME_ORDER = 3 / 2
#: With fewer particles in a cell, the lattice gains little and the error is hard to extrapolate.
_FEWEST = 32
#: Steps start short and grow by half, so a run that finds its own takes at least this many.
_FEWEST_STEPS = 8
#: Replicas that split get four times the particles, this many times, before the run is refused.
_RETRIES_AFTER_A_SPLIT = 3


def default_replicas(cells: Cells) -> int:
    """Few cells need more replicas for a steady error bar."""
    return 16 if cells.count < 16 else 8 if cells.count < 128 else 4


class Search:
    """Runs with the given ``particles`` and ``dt``, which choose whichever of them is None.

    If the budget ends it, a later call goes on from the runs that it has made.
    """

    def __init__(self, runner: Runner, particles: int | None, dt: float | None) -> None:
        self._runner, self._tolerance, self._dt = runner, runner.request.tolerance, dt
        setup, self._is_given = runner.setup, particles is not None
        self.replicas = setup.replicas
        self._fewest = particles or _pilot_particles(setup, self._tolerance)
        self._retries = 0 if self._is_given else _RETRIES_AFTER_A_SPLIT
        #: The latest run at each length of step, from the longest.
        self._levels: list[Run] = []

    def __call__(self, most_work: float) -> Estimate:
        """The last run, after at most ``most_work`` more."""
        runner, dt = self._runner, self._dt
        runner.work_left = most_work
        if dt is None:
            return self._choose_steps()
        if not self._is_given:
            return self._choose_particles(dt)
        run = runner(self._fewest, dt)
        return Estimate(run, run.sampling_errors if runner.setup.replicas > 1 else None, None)

    def _choose_particles(self, dt: float) -> Estimate:
        def finer(state: Refined[Run]) -> Run | None:
            enough = self._sampling(state.fine) <= self._tolerance / math.sqrt(2)
            return None if enough else self._run(self._enough_particles(state.fine), dt)

        run = refine(self._run(self._fewest, dt), finer, lambda *_: math.inf, 0).fine
        return Estimate(run, run.sampling_errors, None)

    def _choose_steps(self) -> Estimate:
        self._levels = self._levels or [
            self._run(self._fewest, None, PILOTS_IN_ALL * _FEWEST_STEPS)
        ]
        if len(self._levels) == 1:
            enough = self._enough_particles(pilot := self._levels[0])
            self._runner.require_budget(enough, (PILOTS_IN_ALL - 1) * pilot.steps)
            # The longest steps only have to show the order, and a quarter of the particles will do.
            if enough // 4 > 2 * pilot.particles:
                self._levels = [self._run(enough // 4, pilot.grid, pilot.steps)]
        refine(self._levels[-1], self._finer, lambda *_: self._error(), self._tolerance)
        return self._estimate()

    def _finer(self, state: Refined[Run]) -> Run:
        """The next run has half the steps' length, unless only particles are lacking."""
        last, levels = state.fine, self._levels
        particles = max(self._enough_particles(last), last.particles)
        if len(levels) == 1:
            particles = max(particles // 2, last.particles)
        elif len(levels) == 3:
            stepping = last.solution.worst(self._estimate().stepping or {})
            if not self._is_given and stepping < self._sampling(last):
                levels[-1] = self._run(
                    max(particles, last.particles * 5 // 4), last.grid, last.steps
                )
                return levels[-1]
            halvings = math.log2(stepping / self._goal()) / self._runner.setup.rule.order
            self._refuse_endless(particles, last.steps * 2**halvings)
        self._levels = [*levels[-2:], self._run(particles, last.grid.halved(), 2 * last.steps)]
        return self._levels[-1]

    def _estimate(self) -> Estimate:
        run, setup = self._levels[-1], self._runner.setup
        order = min(setup.rule.order, 1 if setup.is_rough else 2)
        orders = dict.fromkeys(run.solution.quantities, order)
        if setup.table is not None:
            orders |= dict.fromkeys(orders.keys() & LOCAL_TIMES, min(order, _LOCAL_TIME_ORDER))
        return Estimate(run, run.sampling_errors, step_errors(self._levels, orders))

    def _goal(self) -> float:
        """The tolerance, or what given particles allow: shorter steps cannot cure their noise."""
        if not self._is_given:
            return self._tolerance
        return max(self._tolerance, math.sqrt(2) * self._sampling(self._levels[-1]))

    def _error(self) -> float:
        """The last run's error, with the sampling error's margin, on the tolerance's scale."""
        # The error of crossing a kink depends on where in a step that falls, so one gap misleads.
        if len(self._levels) < 3 and (
            self._runner.setup.is_rough or self._levels[-1].grid.is_rough
        ):
            return math.inf
        run, stepping = self._levels[-1], self._estimate().stepping or {}
        errors = {name: np.hypot(e, stepping[name]) for name, e in _with_margin(run).items()}
        return run.solution.worst(errors) * self._tolerance / self._goal()

    def _sampling(self, run: Run) -> float:
        return run.solution.worst(_with_margin(run))

    def _enough_particles(self, run: Run) -> int:
        if self._is_given:
            return run.particles
        # The power of the particles at which the error falls. Theory allows the lattice 1.
        rate = 0.85 if self._runner.setup.lattice else 0.5
        wanted = run.particles * (self._sampling(run) / (_AIM * self._tolerance)) ** (1 / rate)
        particles = max(_FEWEST * math.ceil(wanted / _FEWEST), self._fewest)
        self._refuse_endless(particles, run.steps)
        return particles

    def _run(self, particles: int, steps: float | TimeGrid | None, count: int = 0) -> Run:
        """A run that is expected to take ``count`` steps."""
        while True:
            self._refuse_endless(particles, count)
            self._runner.require_budget(particles, count)
            try:
                return self._runner(particles, steps)
            except UnstableStateError:
                if not self._retries:
                    raise
                self._retries -= 1
                self._fewest = particles = 4 * particles

    def _refuse_endless(self, particles: int, steps: float) -> None:
        work = self._runner.setup.cost * self._runner.setup.rows * particles * steps
        if steps > MOST_CHOSEN_STEPS or (
            work > self._runner.system.most_particle_steps and not self._is_given
        ):
            tolerance = self._tolerance * self._runner.setup.field.problem.width
            raise EngineLimitError(
                f"tolerance={tolerance:g} needs about {particles:,} particles a cell and "
                f"{steps:,.0f} steps, which is past the engine's limit.",
                "Raise tolerance, insist by passing particles and dt, or use solve_limit, which "
                "avoids sampling where it can.",
            )


def _with_margin(run: Run) -> Errors:
    """Sampling errors that a run seldom exceeds.

    They are 2.5 standard errors for one number, and about 1 for a norm over many cells, which
    fluctuates far less.
    """
    margins = {name: noise_in_size(run.solution, v) ** 2 for name, v in run.variances.items()}
    return {n: e + 1.5 * margins[n] / (e + 1e-300) for n, e in run.sampling_errors.items()}


def _pilot_particles(setup: Setup, tolerance: float) -> int:
    """As many as come almost free, and enough to hold the start's rare values."""
    field, rows = setup.field, setup.rows
    # Without noise, particles that start together stay together.
    most = _FEWEST if field.problem.diffusion.is_zero else _MOST_PILOT_PARTICLES
    overhead, each = setup.seconds
    particles = int(np.clip(_PILOT_SHARE * overhead / (each * rows), _FEWEST, most))
    return enough_for_rare_values(field, particles, _AIM * tolerance * field.problem.width)
