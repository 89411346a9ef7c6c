"""Solving the limit on one grid after another, each to a tolerance in the cut norm.

The cells' sampling errors are nearly independent, so on m×m cells their cut norm is about m^(-½)
of their RMS. A tolerance for the RMS would ask for far more particles than a study needs.
"""

import math
from dataclasses import dataclass

import numpy as np
import xarray as xr

from graphon_mv.checks import Array
from graphon_mv.errors import TooLittleNoiseError
from graphon_mv.limit.engines import simulate_limit
from graphon_mv.problem import Problem
from graphon_mv.studies.common.arguments import kernels_at
from graphon_mv.studies.common.reference import cut_gap, solve_without_sampling

#: On fewer cells a side, one difference of two runs is too unsteady an estimate of their error.
_MANY_CELLS = 16
_REPLICAS, _FEWEST_PARTICLES, _FEWEST_STEPS = 2, 16, 16
#: The sampling error falls like this power of the particles.
_LATTICE_RATE = 0.85
#: After this many runs on one grid the error stands as it is, and the study counts it.
_MOST_RUNS = 8
#: With this many modes, and past this much work over all cells, particles are faster.
_MANY_MODES, _MOST_WORK = 48, 10**7


@dataclass
class CutSolver:
    """`solve_limit` for a tolerance in the cut norm. What one grid shows is kept for the next."""

    problem: Problem
    times: Array
    rng: np.random.Generator
    _needs_particles: bool = False
    #: Modes times steps in the last Fokker-Planck solution, if its density was sharp.
    _work: int = 0
    _steps: int = _FEWEST_STEPS
    #: The RMS sampling error that one particle in a cell would have.
    _noise: float = 0

    def __call__(self, resolution: int | None, tolerance: float) -> xr.Dataset:
        """The limit. Its error is in the attribute ``cut_error``, or else ``estimated_error``."""
        problem, times = self.problem, self.times
        cells = problem.cells(resolution)
        if not self._needs_particles and self._work * cells.count <= _MOST_WORK:
            try:
                limit = solve_without_sampling(problem, times, resolution, tolerance)
                modes = limit.attrs.get("modes", 0)
                self._work = modes * limit.attrs["steps"] * (modes >= _MANY_MODES)
                return limit
            except TooLittleNoiseError:
                self._needs_particles = True
        share = math.sqrt(cells.widths @ cells.widths)
        if share**2 * _MANY_CELLS > 1.001:
            return simulate_limit(
                problem, times, resolution=resolution, tolerance=tolerance, rng=self.rng
            )
        return self._by_halving(resolution, tolerance, share)

    def _by_halving(self, resolution: int | None, tolerance: float, share: float) -> xr.Dataset:
        """Halve the step until two independent runs agree. Their gap holds both kinds of error."""
        # The gap is √2 times a sampling error, and more than that times a bias of order 1.5.
        # With an entrywise term the order may be only 1.
        excess = 1 if self.problem.drift.depends_on_entry else math.sqrt(2)
        fine = self._run(resolution, self._steps, tolerance / share)
        for run in range(_MOST_RUNS):
            coarse, self._steps = fine, int(self._steps * 2 ** bool(run))
            # If gaps stay, the cells' errors may be moving together, so trust their sum less.
            allowed = tolerance / min(share * 2 ** max(run - 2, 0), 1)
            fine = self._run(resolution, 2 * max(self._steps, coarse.attrs["steps"]), allowed)
            pair = (kernels_at(limit, self.times, "limit") for limit in (coarse, fine))
            error = max(map(cut_gap, *pair)) / excess
            if error <= tolerance:
                break
        return fine.assign_attrs(cut_error=error)

    def _run(self, resolution: int | None, steps: int, sampling_error: float) -> xr.Dataset:
        particles = max(_FEWEST_PARTICLES, (self._noise / sampling_error) ** (1 / _LATTICE_RATE))
        limit = simulate_limit(
            self.problem,
            self.times,
            resolution=resolution,
            particles=_FEWEST_PARTICLES * math.ceil(particles / _FEWEST_PARTICLES),
            replicas=_REPLICAS,
            dt=self.times[-1] / steps,
            rng=self.rng,
        )
        self._noise = limit.attrs["sampling_error"] * limit.attrs["particles"] ** _LATTICE_RATE
        return limit
