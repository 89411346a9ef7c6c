"""Solving the limit on one grid after another, each to a tolerance in the cut norm.

Particles' sampling errors are nearly independent between cells, so on m×m cells their cut norm is
about m^(-½) of their RMS. A tolerance for the RMS would ask for far more than a study needs.
"""

import math
from dataclasses import dataclass

import numpy as np
import xarray as xr

from graphon_mv.checks import Array
from graphon_mv.limit.calls.engines import simulate_limit
from graphon_mv.limit.calls.solve import solve_block_model
from graphon_mv.limit.refinement import Refined, refine
from graphon_mv.problem import Problem
from graphon_mv.studies.common.arguments import kernels_at
from graphon_mv.studies.common.reference import cut_gap

#: On fewer cells a side, one difference of two runs is too unsteady an estimate of their error.
_MANY_CELLS = 16
#: A grid and a share of the box on which every engine is quick.
_TRIAL_CELLS, _TRIAL_TOLERANCE = 4, 3e-3
_REPLICAS, _FEWEST_PARTICLES, _FEWEST_STEPS = 2, 16, 16
#: The lattice's sampling error falls like this power of the particles. It only guides their number.
_LATTICE_RATE = 0.85
#: After this many runs on one grid the error stands as it is, and the study counts it.
_MOST_RUNS = 8
#: Past this many modes, and modes × steps × cells, Fokker-Planck takes seconds on one core.
_MANY_MODES, _MOST_WORK = 48, 10**7


@dataclass
class CutSolver:
    """`solve_block_model` for a tolerance in the cut norm. Each grid guides the next."""

    problem: Problem
    times: Array
    rng: np.random.Generator
    #: For each cell of the last solution: modes × steps, 0 if it was cheap, and ∞ for particles.
    _work: float | None = None
    _steps: int = _FEWEST_STEPS
    #: The RMS sampling error that one particle in a cell would have.
    _noise: float = 0

    def __call__(self, resolution: int | None, tolerance: float) -> xr.Dataset:
        """The limit. Its error is in the attribute ``cut_error``, or else ``estimated_error``."""
        cells = self.problem.cells(resolution)
        cut_per_rms = math.sqrt(cells.widths @ cells.widths)
        if cut_per_rms**2 * _MANY_CELLS < 1.001:
            if self._work is None:  # A rough solution shows whether it takes particles.
                self._solve(_TRIAL_CELLS, _TRIAL_TOLERANCE * self.problem.width)
            if (self._work or 0) * cells.count > _MOST_WORK:
                return self._by_halving(resolution, tolerance, cut_per_rms)
        return self._solve(resolution, tolerance)

    def _solve(self, resolution: int | None, tolerance: float) -> xr.Dataset:
        limit = solve_block_model(
            self.problem, self.times, resolution=resolution, tolerance=tolerance, rng=self.rng
        )
        modes = limit.attrs.get("modes", 0)
        self._work = modes * limit.attrs["steps"] if modes >= _MANY_MODES else 0
        if limit.attrs["engine"] in ("simulate_limit", "quantiles"):
            self._work = math.inf
        return limit

    def _by_halving(
        self, resolution: int | None, tolerance: float, cut_per_rms: float
    ) -> xr.Dataset:
        """Halve the step until two independent runs agree. Their gap holds both kinds of error."""

        def finer(state: Refined[xr.Dataset]) -> xr.Dataset | None:
            if (done := len(state.errors)) == _MOST_RUNS:
                return None
            self._steps = max(self._steps * 2 ** bool(done), state.fine.attrs["steps"])
            # If gaps stay, the cells' errors may be moving together, so trust their sum less.
            share = min(cut_per_rms * 2 ** max(done - 2, 0), 1)
            return self._run(resolution, 2 * self._steps, tolerance / share)

        def error(*pair: xr.Dataset) -> float:
            # The gap is √2 times a sampling error, and more than that times a bias of order 1.5.
            # With an entrywise term the order may be only 1.
            excess = 1 if self.problem.drift.depends_on_entry else math.sqrt(2)
            return (
                max(map(cut_gap, *(kernels_at(run, self.times, "limit") for run in pair))) / excess
            )

        first = self._run(resolution, self._steps, tolerance / cut_per_rms)
        refined = refine(first, finer, error, tolerance)
        return refined.fine.assign_attrs(cut_error=refined.errors[-1])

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
