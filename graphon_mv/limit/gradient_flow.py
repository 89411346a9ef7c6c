"""The limit without noise: the gradient flow of R, constrained to the box."""

import math
from functools import partial
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.cell_classes import Lumps
from graphon_mv.limit.deterministic.error_control import (
    Stepper,
    non_finite,
    refine,
    relative_tolerance,
)
from graphon_mv.limit.deterministic.record import Snapshots, atom_fields
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.provenance import provenance
from graphon_mv.stepping.clock import as_times


def gradient_flow(
    problem: Problem, times: Any, *, resolution: int | None = None, tolerance: float | None = None
) -> xr.Dataset:
    """Solve dX = -DR(Γ(t))(x, y) dt + dL⁻ - dL⁺: the limit with σ set to 0.

    Every atom of the start's law moves, and stays on a wall while the drift presses it there.
    So a `Bernoulli` start and its graphon have different flows.

    Parameters
    ----------
    problem : Problem
        Its ``sigma`` is ignored.
    times : float or increasing sequence
        When to save. The run starts at 0.
    resolution : int, optional
        Cells a side. By default the start's own blocks, or 32 for a function.
    tolerance : float, optional
        For the error of Γ: its RMS over cells at the worst time. By default 10⁻⁶·(hi - lo).

    Returns
    -------
    xarray.Dataset
        The variables of `solve_fokker_planck`, but for those of a density. The local times are
        the push of the walls. ``attrs["estimated_error"]`` is in the units of ``tolerance``.
    """
    problem, saved = without_noise(require_problem(problem)), as_times(times)
    share = relative_tolerance(problem, tolerance)
    lumps = Lumps(MeanField(problem, problem.cells(resolution)), share / 10)

    def gap(coarse: Snapshots, fine: Snapshots) -> float:
        return fine.gaps(coarse, "gamma").max() / problem.width

    run, error = refine(lumps, partial(_run, lumps, saved), gap, share, min(share / 4, 1e-4))
    attrs = provenance(
        "gradient_flow",
        problem,
        resolution=lumps.cells.size,
        tolerance=share * problem.width,
        estimated_error=error * problem.width,
    )
    return run.dataset(attrs)


def without_noise(problem: Problem) -> Problem:
    """The same problem with σ = 0."""
    return Problem(problem.objective, problem.initial, sigma=0, box=problem.box)


class Flow(Stepper):
    """Weighted atoms, moved by the Bogacki-Shampine pair of orders 3 and 2.

    Within a step an atom may pass a wall, but it feels the drift at the wall. Its overshoot is
    then the wall's push, so an arrival needs no short step.
    """

    order = 3

    def __init__(self, lumps: Lumps, accuracy: float, level: int) -> None:
        super().__init__(lumps, accuracy, level)
        # The walls put kinks in a quantile function, which cost the square of the atoms' spacing.
        self.values, self.weights = lumps.atoms(max(16, int(0.15 / accuracy**0.5)), accuracy)
        self._box, self._width = lumps.problem.box, lumps.problem.width
        self.drift = self._drift_at(self.values)
        #: E L⁻ and E L⁺, of shape (2, lumps).
        self.local_times = self.values.new_zeros(2, lumps.count)
        self.pace = float(self.drift.abs().max()) / self._width
        if not math.isfinite(self.pace):
            raise non_finite(0)
        self.step = 0.01 / self.pace if self.pace else math.inf

    @property
    def pushes(self) -> Tensor:
        """The rates of `local_times`."""
        on_walls = torch.stack([self.values == wall for wall in self._box])
        return (_by_wall(-self.drift.expand_as(self.values)) * on_walls * self.weights).sum(dim=2)

    def attempt(self, step: float) -> float:
        x, first = self.values, self.drift
        second = self._drift_at(x.add(first, alpha=step / 2).clamp_(*self._box))
        third = self._drift_at(x.add(second, alpha=3 * step / 4).clamp_(*self._box))
        free = x + step * (2 / 9 * first + second / 3 + 4 / 9 * third)
        new = free.clamp(*self._box)
        last = self._drift_at(new)
        gap = step * (-5 / 72 * first + second / 12 + third / 9 - last / 8)
        error = gap.abs()
        # Where the drift turns within the step, the furthest point may lie beyond a wall.
        turning = first * last < 0
        if turning.any():
            back = torch.where(turning, step / 2 * last**2 / (last - first), 0)
            furthest = free - back
            missed = (furthest.clamp(*self._box) - furthest) * (back * (new - furthest) > 0)
            error = error + missed.abs()
        self._next = new, last, new - free
        by_lump = (error * self.weights.abs()).sum(dim=1)
        return math.sqrt(self.lumps.care @ by_lump.square()) / self._width

    def accept(self, step: float) -> None:
        self.values, self.drift, push = self._next
        self.local_times = self.local_times + (_by_wall(push) * self.weights).sum(dim=2)

    def coast(self, duration: float) -> None:
        self.local_times = self.local_times + duration * self.pushes

    def outline(self) -> Tensor:
        return self.values / self._width

    def _drift_at(self, values: Tensor) -> Tensor:
        partials = self.lumps.partials(self.lumps.moments(values, self.weights))
        return self.lumps.field.drift(partials, values)


def _by_wall(push: Tensor) -> Tensor:
    """The parts of a push that come from the lower wall and from the upper."""
    return torch.stack([push, -push]).clamp_(min=0)


def _run(lumps: Lumps, times: Array, accuracy: float, level: int) -> Snapshots:
    run, flow = Snapshots(lumps, times), Flow(lumps, accuracy, level)
    for _ in flow.visit(times, "Gradient flow"):
        moments, fields = atom_fields(lumps, flow.values, flow.weights)
        fields["local_time_lo"], fields["local_time_hi"] = flow.local_times
        fields["wall_lo"], fields["wall_hi"] = flow.pushes
        run.add(moments, fields)
    values, order = flow.values.sort(dim=1)
    run.law, run.effort = (values, flow.weights.gather(1, order)), {"steps": flow.steps}
    return run
