"""Choosing the particles and the steps that reach a tolerance, from the errors that runs show.

Replicas show the sampling error. They all share the bias of the time steps, so that shows only
against a second run with every step halved.
"""

import math
from dataclasses import dataclass

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError, UnstableStateError
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.particles.run import Run, Runner
from graphon_mv.limit.particles.step_control import MOST_CHOSEN_STEPS

#: Each of the two errors may take this share of the tolerance, and is aimed lower than that.
_SHARE, _AIM = math.sqrt(0.5), 0.6
#: Below this many particles in all, a step's time is all overhead.
_PILOT_PARTICLES = 2**16
_RETRIES_AFTER_A_SPLIT = 2


@dataclass(frozen=True)
class Estimate:
    """A run, and the RMS errors of its Γ over cells at the worst time. None is not estimated."""

    run: Run
    sampling_error: float | None
    step_error: float | None

    @property
    def total_error(self) -> float | None:
        """The two errors together."""
        if self.sampling_error is None or self.step_error is None:
            return None
        return math.hypot(self.sampling_error, self.step_error)


def default_replicas(cells: Cells) -> int:
    """Few cells need more replicas for a steady error bar."""
    return 16 if cells.count < 16 else 8 if cells.count < 128 else 4


def reach_tolerance(
    runner: Runner, tolerance: float, particles: int | None, dt: float | None
) -> Estimate:
    """Run with the given ``particles`` and ``dt``, choosing whichever of them is None."""
    return _Search(runner, tolerance, particles).run(dt)


class _Search:
    def __init__(self, runner: Runner, tolerance: float, particles: int | None) -> None:
        self.runner, self.tolerance, self.fixed = runner, tolerance, particles is not None
        sampling = runner.sampling
        cells = sampling.field.cells
        self.rows = sampling.replicas * cells.count
        self.shares = cells.measures[:, 1]
        self.particles = particles or int(np.clip(_PILOT_PARTICLES // self.rows, 32, 1024))
        self.retries = 0 if self.fixed else _RETRIES_AFTER_A_SPLIT
        # Walls and kinks can take the order below the nominal one, so the estimate assumes less.
        self.order = min(sampling.rule.order, 1 if sampling.field.entrywise else 1.5)
        # The error of few cells is a draw that can land well above its RMS, so it gets a margin.
        self.margin = 1 + 1.5 * math.sqrt(float((self.shares**2).sum()))

    def run(self, dt: float | None) -> Estimate:
        coarse = self._with_enough_particles(self._run(dt), dt)
        while coarse.grid is not None:
            fine = self._run(_subdivided(coarse.grid, 2))
            sampling, stepping = self._sampling_error(fine), self._step_error(fine, coarse)
            goal = max(self.tolerance, sampling / _SHARE) if self.fixed else self.tolerance
            if math.hypot(sampling * (1 if self.fixed else self.margin), stepping) <= goal:
                return Estimate(fine, sampling, stepping)
            parts = math.ceil((stepping / (_AIM * goal)) ** (1 / self.order) / 2 - 0.5)
            if parts > 1 and fine.grid is not None:
                self._refuse_endless(2 * parts * fine.steps)
                fine = self._run(_subdivided(fine.grid, min(parts, 8)))
            coarse = self._with_enough_particles(fine, fine.grid)
        known = self.runner.sampling.replicas > 1
        return Estimate(coarse, self._sampling_error(coarse) if known else None, None)

    def _with_enough_particles(self, run: Run, steps: float | Array | None) -> Run:
        rate = 0.85 if self.runner.sampling.lattice else 0.5
        while not self.fixed:
            error = self.margin * self._sampling_error(run)
            if error <= _SHARE * self.tolerance:
                break
            wanted = run.particles * (error / (_AIM * self.tolerance)) ** (1 / rate)
            self.particles = 32 * math.ceil(wanted / 32)
            self._refuse_endless(run.steps)
            run = self._run(steps)
        return run

    def _run(self, steps: float | Array | None) -> Run:
        if isinstance(steps, np.ndarray):
            self._refuse_endless(len(steps))
        while True:
            try:
                return self.runner(self.particles, steps)
            except UnstableStateError:
                if not self.retries:
                    raise
                self.retries, self.particles = self.retries - 1, 4 * self.particles

    def _sampling_error(self, run: Run) -> float:
        return math.sqrt((run.fields["gamma_stderr"] ** 2 @ self.shares).max())

    def _step_error(self, fine: Run, coarse: Run) -> float:
        """Richardson's estimate, from the part of the runs' difference that is not noise."""
        noise = fine.fields["gamma_stderr"] ** 2 + coarse.fields["gamma_stderr"] ** 2
        excess = ((fine.fields["gamma"] - coarse.fields["gamma"]) ** 2 - noise) @ self.shares
        return math.sqrt(max(excess.max(), 0)) / (2**self.order - 1)

    def _refuse_endless(self, steps: int) -> None:
        work = self.rows * self.particles * steps
        if steps > MOST_CHOSEN_STEPS or (work > self.runner.system.most_work and not self.fixed):
            raise EngineLimitError(
                f"tolerance={self.tolerance:g} needs about {self.particles:,} particles a cell and "
                f"{steps:,} steps, which is past the engine's limit.",
                "Raise tolerance, use solve_fokker_planck, or insist by passing particles and dt.",
            )


def _subdivided(grid: Array, parts: int) -> Array:
    """``grid`` with each step cut into equal ``parts``. Its own times are kept exactly."""
    inner = grid[:-1, None] + np.diff(grid)[:, None] * np.arange(parts) / parts
    return np.unique(np.append(inner, grid[-1]))
