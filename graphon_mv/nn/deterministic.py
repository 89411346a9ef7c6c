"""Fokker-Planck and the flow on a network's mean field, of which they record only the moments.

The graphon engines' own runs would give every free entry a density, and record every law.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import shaken, to_tolerance
from graphon_mv.limit.deterministic.flow import Flow
from graphon_mv.limit.deterministic.stepper import Budget
from graphon_mv.limit.fokker_planck.equation import Equation, Point
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.fokker_planck.solve import first_accuracy
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.nn.mean_field import NetworkField, OutOfRoom

#: Past this tolerance, a step may err by all of it. The engines' usual cap would cost too much
#: where the gradient jumps, since the number of steps then grows like 1/accuracy.
_LOOSE = 2e-3


def solve(field: MeanField, request: Request) -> Solution:
    """By Fokker-Planck, or without noise by the flow, to the request's tolerance."""
    classes, run, accuracy = _prepared(field, request)
    coarse, fine, *_ = to_tolerance(classes, run, request.tolerance, accuracy)
    fine.attrs["coarse"] = coarse
    return fine


def solve_once(field: MeanField, request: Request) -> Solution:
    """One run that aims at the request's tolerance, with no check that it got there."""
    classes, run, accuracy = _prepared(field, request)
    return shaken(classes, 1, partial(run, accuracy, 0))


def engine_name(field: MeanField) -> str:
    """That of the engine which `solve` uses."""
    return "gradient_flow" if field.problem.diffusion.is_zero else "solve_fokker_planck"


def _prepared(
    field: MeanField, request: Request
) -> tuple[CellClasses, Callable[[float, int], Solution], float]:
    classes = _Classes(cast(NetworkField, field), request.tolerance / 10)
    is_flow = field.problem.diffusion.is_zero
    accuracy = min(request.tolerance / 4, 1e-4) if is_flow else first_accuracy(request)
    if request.tolerance > _LOOSE:
        accuracy = request.tolerance
    return classes, partial(_run, classes, request, Budget(request)), accuracy


def _run(
    classes: CellClasses, request: Request, budget: Budget, accuracy: float, level: int
) -> Solution:
    field, times = classes.field, request.times
    solver: Flow | Galerkin
    if field.problem.diffusion.is_zero or not times[-1]:
        solver = _Flow(classes, accuracy, level, budget=budget)
    else:
        solver = _Galerkin(
            classes, accuracy, level, times, tolerance=request.tolerance, budget=budget
        )
    moments = torch.empty(len(times), len(field.features), classes.count, dtype=torch.float64)
    for k, t in enumerate(solver.visit(times, "Limit")):
        if isinstance(solver, Galerkin) and t:
            moments[k] = solver.moments
        else:
            moments[k] = classes.moments(solver.values, solver.weights)
    values = field.values(request.observed, lambda f: moments[:, field.features.index(f)])
    return _Means(
        field,
        request,
        {"gamma": moments[:, 0].numpy(), "moments": moments.mT.numpy()},
        {name: value.numpy() for name, value in values.items()},
        (np.empty(0), np.empty(0)),
        attrs={"engine": engine_name(field), "steps": solver.steps, "work": budget.spent},
    )


class _Means(Solution):
    """A run that keeps only the moments."""

    @cached_property
    def quantities(self) -> dict[str, Array]:
        return {"gamma": self.fields["gamma"]} | self.values


class _Classes(CellClasses):
    field: NetworkField

    def __init__(self, field: NetworkField, accuracy: float) -> None:
        super().__init__(field, accuracy, merge=False)
        # Fitted to one core: autograd's overhead, and a pass of the data through every entry.
        rows = field.network.rows or 100
        self.cost = 4e-4 + 4e-10 * rows * self.count

    def sigma(self, t: float, gamma: Tensor) -> Tensor:
        """A free cell has no use for its density, which borrows a kernel's σ."""
        sigmas = self.field.sigmas.clone()
        sigmas[self.field.free] = sigmas[0]
        return sigmas

    def require_room(self, moments: Tensor) -> None:
        """For the states that a run accepts. One that it only tries may be anywhere."""
        if (moments[0, self.field.free].abs() > 0.9).any():
            raise OutOfRoom


class _Flow(Flow):
    classes: _Classes

    def accept(self, step: float) -> bool:
        is_kept = super().accept(step)
        self.classes.require_room(self.forces.moments)
        return is_kept


class _WithFreeCells(Equation):
    """A free cell's z is its integral ∫E b dt, and its density is held uniform."""

    classes: _Classes

    def at(
        self, t: float, state: Tensor, diffusion: Tensor | None, frozen: Tensor | None = None
    ) -> Point:
        free = self.classes.field.free
        state[free, 1:-2] = 0
        moments = (state @ self.transport.moments).T
        moments[0, free] = state[free, -2]
        point = super().at(t, state, diffusion, moments)
        point.rate[free, :-2] = 0
        return point


class _Galerkin(Galerkin):
    classes: _Classes
    equation_type = _WithFreeCells

    def accept(self, step: float) -> bool:
        is_kept = super().accept(step)
        self.classes.require_room(self.moments)
        return is_kept

    def cost(self, implicit: bool) -> float:
        # No implicit steps: a loss too stiff for explicit ones is too stiff for SGD itself.
        return math.inf if implicit else super().cost(implicit)
