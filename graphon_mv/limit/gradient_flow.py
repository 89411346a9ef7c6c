"""The limit without noise: the gradient flow of R, constrained to the box."""

from functools import partial

from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import shaken, to_tolerance
from graphon_mv.limit.deterministic.flow import Flow
from graphon_mv.limit.deterministic.record import Record
from graphon_mv.limit.deterministic.stepper import Budget
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.schedule import Schedule
from graphon_mv.limit.solution import Solution


def solve(field: MeanField, request: Request) -> Solution:
    """The flow on the cells of ``field``, whose problem has σ = 0, to the request's tolerance."""
    classes, tolerance = CellClasses(field, request.tolerance / 10), request.tolerance
    run = partial(_run, classes, request, Budget(request))
    return to_tolerance(classes, run, tolerance, min(tolerance / 4, 1e-4)).fine


def solve_once(field: MeanField, request: Request) -> Solution:
    """One run that aims at the request's tolerance, with no check that it got there."""
    classes, budget = CellClasses(field, request.tolerance / 10), Budget(request)
    return shaken(classes, 1, partial(_run, classes, request, budget, request.tolerance, 0))


def _run(
    classes: CellClasses, request: Request, budget: Budget, accuracy: float, level: int
) -> Solution:
    record, schedule = Record(classes, request), Schedule.of(classes.field, request)
    flow = Flow(classes, accuracy, level, schedule=schedule, budget=budget)
    for _ in flow.visit(request.times, "Gradient flow"):
        record.add(*flow.observed())
    return record.solution(flow.law(), steps=flow.steps)
