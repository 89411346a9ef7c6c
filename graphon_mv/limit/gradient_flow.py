"""The limit without noise: the gradient flow of R, constrained to the box."""

import math
from functools import partial

import torch
from torch import Tensor

from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import (
    Stepper,
    non_finite,
    shaken,
    to_tolerance,
)
from graphon_mv.limit.deterministic.record import Record, atom_fields
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution


def solve(field: MeanField, request: Request) -> Solution:
    """The flow on the cells of ``field``, whose problem has σ = 0, to the request's tolerance."""
    classes, tolerance = CellClasses(field, request.tolerance / 10), request.tolerance
    run = partial(_run, classes, request)
    return to_tolerance(classes, run, tolerance, min(tolerance / 4, 1e-4)).fine


def solve_once(field: MeanField, request: Request) -> Solution:
    """One run that aims at the request's tolerance, with no check that it got there."""
    classes = CellClasses(field, request.tolerance / 10)
    return shaken(classes, 1, partial(_run, classes, request, request.tolerance, 0))


class Flow(Stepper):
    """Weighted atoms, moved by the Bogacki-Shampine pair of orders 3 and 2.

    Within a step an atom may pass a wall, but it feels the drift at the wall. Its overshoot is
    then the wall's push, so an arrival needs no short step.
    """

    order = 3

    def __init__(self, classes: CellClasses, accuracy: float, level: int) -> None:
        super().__init__(classes, accuracy, level)
        # The walls put kinks in a quantile function, which cost the square of the atoms' spacing.
        self.values, self.weights = classes.atoms(max(16, int(0.15 / accuracy**0.5)), accuracy)
        self._box, self._width = classes.problem.box, classes.problem.width
        self.drift = self._drift_at(self.values)
        #: E L⁻ and E L⁺, of shape (2, classes).
        self.local_times = self.values.new_zeros(2, classes.count)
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
        by_class = (error * self.weights.abs()).sum(dim=1)
        return float(self.classes.norm_from_squares(by_class.square())) / self._width

    def accept(self, step: float) -> None:
        self.values, self.drift, push = self._next
        self.local_times = self.local_times + (_by_wall(push) * self.weights).sum(dim=2)

    def coast(self, duration: float) -> None:
        self.local_times = self.local_times + duration * self.pushes

    def outline(self) -> Tensor:
        return self.values / self._width

    def _drift_at(self, values: Tensor) -> Tensor:
        partials = self.classes.partials(self.classes.moments(values, self.weights))
        return self.classes.field.drift(partials, values)


def _by_wall(push: Tensor) -> Tensor:
    """The parts of a push that come from the lower wall and from the upper."""
    return torch.stack([push, -push]).clamp_(min=0)


def _run(classes: CellClasses, request: Request, accuracy: float, level: int) -> Solution:
    record, flow = Record(classes, request), Flow(classes, accuracy, level)
    for _ in flow.visit(request.times, "Gradient flow"):
        mean_of, fields = atom_fields(classes, flow.values, flow.weights)
        fields["local_time_lo"], fields["local_time_hi"] = flow.local_times
        fields["wall_lo"], fields["wall_hi"] = flow.pushes
        record.add(mean_of, fields)
    values, order = flow.values.sort(dim=1)
    return record.solution((values, flow.weights.gather(1, order)), steps=flow.steps)
