"""One run of the particle system."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import OverBudgetError
from graphon_mv.limit.particles.record import Record, last_law
from graphon_mv.limit.particles.step_control import StepController, TimeGrid
from graphon_mv.limit.particles.system import ParticleSystem, Setup
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Errors, Solution
from graphon_mv.native.twins import job_of
from graphon_mv.progress import progress
from graphon_mv.stepping import devices
from graphon_mv.stepping.rounding import is_dithered

#: Runs that choose their own steps were seen to take 60 to 150 in one call, on easy problems.
_USUAL_STEPS = 100
#: A run that finds its own steps is followed by one with twice as many, and often by one with four
#: times as many. So a call takes about this many times its steps.
PILOTS_IN_ALL = 5


@dataclass(frozen=True, eq=False)
class Run:
    """A solution, with the effort that it took and the errors that it shows by itself."""

    solution: Solution
    particles: int
    steps: int
    grid: TimeGrid
    #: The sampling variance of every entry of `Solution.quantities`.
    variances: dict[str, Array]
    #: What the time skipped at rest may have cost by each time, as a share of the box's width.
    rest_error: Array

    @cached_property
    def sampling_errors(self) -> Errors:
        """The standard error of each quantity."""
        return {name: self.solution.size(squares) for name, squares in self.variances.items()}


class Runner:
    """Runs of one problem, with any numbers of particles and steps."""

    def __init__(
        self, system: type[ParticleSystem], setup: Setup, request: Request, rng: np.random.Generator
    ) -> None:
        self.system, self.setup, self.request, self._rng = system, setup, request, rng
        #: In the seconds of `Request.most_work`.
        self.work_left = math.inf
        #: That of the latest run's grid.
        self._step_cost = 1.0

    def __call__(self, particles: int, steps: float | TimeGrid | None) -> Run:
        """Run with a longest step, or on a grid, or (None) on a coarse grid of its own."""
        self._require_memory(particles)
        system = self.system(self._setup_for(steps), particles, self._rng.spawn(1)[0])
        controller = StepController(system, self.request, steps)
        record, rest_error, times = Record(self.request), [], self.request.times.tolist()
        count = max(self._step_count(steps), 0 if isinstance(steps, float) else _USUAL_STEPS)
        repeats = PILOTS_IN_ALL if steps is None else 1
        with progress(f"{particles:,} particles", times[-1], unit="t") as bar, job_of(count):
            for end in times:
                while (start := system.time) < end:
                    controller.advance(end)
                    bar.update(system.time - start)
                    self._step_cost = controller.grid.step_cost
                    self.require_budget(particles, controller.taken * repeats)
                record.add(system)
                rest_error.append(controller.rest_error)
        fields, values, paths, variances = (
            {name: np.stack(arrays) for name, arrays in lists.items()}
            for lists in (record.fields, record.values, record.paths, record.variances)
        )
        solution = Solution(system.field, self.request, fields, values, last_law(system))
        solution.variables = {name: (("time", "tag"), path) for name, path in paths.items()}
        self.work_left -= self._work(particles, controller.taken)
        effort = particles, controller.taken, controller.grid
        return Run(solution, *effort, variances, np.array(rest_error))

    def require_budget(self, particles: int, steps: float) -> None:
        """Give up if these steps take more work than is left."""
        if self.work_left < math.inf and self._work(particles, steps) > self.work_left:
            raise OverBudgetError(f"Particles would take over {self.work_left:g} seconds of work.")

    def _work(self, particles: int, steps: float) -> float:
        overhead, each = self.setup.seconds
        return steps * self._step_cost * (overhead + each * self.setup.rows * particles)

    def _step_count(self, steps: float | TimeGrid | None) -> float:
        """The steps that a run will take at least, or 0 if it finds its own."""
        horizon = self.request.times[-1]
        return steps.count if isinstance(steps, TimeGrid) else horizon / (steps or math.inf)

    def _setup_for(self, steps: float | TimeGrid | None) -> Setup:
        """float64 in place of float32 if noise may fade, and leave its rounding to add up."""
        setup, horizon = self.setup, self.request.times[-1]
        count = self._step_count(steps)
        is_short = count * 2.0**-25 < self.request.tolerance / 4
        if is_short or not setup.field.problem.diffusion.depends_on_time:
            return setup
        least = setup.table and setup.table.least_sigma
        least = steps.least_sigma if isinstance(steps, TimeGrid) else least or 0
        noise = least * math.sqrt(horizon / count)
        is_noisy = is_dithered(noise, setup.field.problem.width, torch.float32)
        return setup if is_noisy else replace(setup, dtype=torch.float64)

    def _require_memory(self, particles: int) -> None:
        setup, field, bins = self.setup, self.setup.field, self.request.bins
        cells, rows = field.cells, setup.rows
        fused = devices.has_loops(field.device) and self.system is ParticleSystem
        # Arrays of the particles' size that are alive at once, counted generously.
        copies = 6 + 9 * len(field.entrywise) + (0 if fused else 12)
        copies += 0 if setup.has_tables else 40 * len(field.problem.coefficients)
        working = rows * (particles * setup.dtype.itemsize * copies + 200 + 24 * bins)
        # A scan of a user's function holds 129 float64 for each cell, about twelve times over.
        working += 12_000 * cells.count * sum(not f.is_local for f in field.problem.coefficients)
        kept = 32 * len(self.request.times) * (cells.size**2 * (5 + bins) + 2 * len(setup.tags))
        request = (
            f"resolution={cells.size} with particles={particles:,}, replicas={setup.replicas} "
            f"and {len(self.request.times):,} times"
        )
        remedy = "Lower one of them, or raise tolerance."
        devices.require_memory(field.device, working, request, remedy)
        checks.require_memory(kept + working * (field.device.type == "cpu"), request, remedy)
