"""The limit without noise: the gradient flow of R, constrained to the box."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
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


def solve_once(field: MeanField, request: Request, spreads: Array | None = None) -> Solution:
    """One run that aims at the request's tolerance, with no check that it got there.

    With ``spreads``, one for each time, it gives the density of its atoms plus that much noise.
    """
    classes, budget = CellClasses(field, request.tolerance / 10), Budget(request)
    return shaken(
        classes, 1, partial(_run, classes, request, budget, request.tolerance, 0, spreads)
    )


def _run(
    classes: CellClasses,
    request: Request,
    budget: Budget,
    accuracy: float,
    level: int,
    spreads: Array | None = None,
) -> Solution:
    record, schedule = Record(classes, request), Schedule.of(classes.field, request)
    flow = Flow(classes, accuracy, level, schedule=schedule, budget=budget)
    for k, _ in enumerate(flow.visit(request.times, "Gradient flow")):
        mean_of, fields = flow.observed()
        if spreads is not None:
            fields["density"] = _blurred(flow, request.bins, spreads[k])
        record.add(mean_of, fields)
    return record.solution(flow.law(), steps=flow.steps)


def _blurred(flow: Flow, bins: int, spread: float) -> Tensor:
    problem = flow.classes.problem
    edges = [-np.inf, *np.linspace(*problem.box, bins + 1)[1:-1], np.inf]
    below = (torch.special.ndtr((edge - flow.values) / (spread + 1e-300)) for edge in edges)
    masses = torch.stack([(each * flow.weights).sum(dim=1) for each in below], dim=1).diff()
    return masses * (bins / problem.width)
