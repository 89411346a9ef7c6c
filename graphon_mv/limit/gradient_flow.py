"""The limit without noise: the gradient flow of R, constrained to the box."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import shaken, to_tolerance
from graphon_mv.limit.deterministic.flow import Flow
from graphon_mv.limit.deterministic.record import MeanOf, Record
from graphon_mv.limit.deterministic.stepper import Budget
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.schedule import GAUSS_SHARES, Schedule
from graphon_mv.limit.solution import Solution


def solve(field: MeanField, request: Request) -> Solution:
    """The flow on the cells of ``field``, whose problem has σ = 0, to the request's tolerance."""
    classes, tolerance = CellClasses(field, request.tolerance / 10), request.tolerance
    run = partial(_run, classes, request, Budget(request))
    return to_tolerance(classes, run, tolerance, min(tolerance / 4, 1e-4)).fine


def solve_once(field: MeanField, request: Request) -> Solution:
    """One run that aims at the request's tolerance, with no check that it got there.

    If the problem has noise, that does not move the atoms. It is added to them afterwards.
    """
    classes, budget = CellClasses(field, request.tolerance / 10), Budget(request)
    return shaken(classes, 1, partial(_run, classes, request, budget, request.tolerance, 0))


def _run(
    classes: CellClasses, request: Request, budget: Budget, accuracy: float, level: int
) -> Solution:
    record, schedule = Record(classes, request), Schedule.of(classes.field, request)
    diffusion = classes.problem.diffusion
    shows_noise = not diffusion.is_zero and (request.bins or diffusion.depends_on_graphon)
    flow_type = _WithNoise if shows_noise else Flow
    flow = flow_type(classes, accuracy, level, schedule=schedule, budget=budget)
    for _ in flow.visit(request.times, "Gradient flow"):
        mean_of, fields = flow.observed()
        if isinstance(flow, _WithNoise) and request.bins:
            fields["density"] = flow.density(request.bins)
        record.add(mean_of, fields)
    return record.solution(flow.law(), steps=flow.steps)


class _WithNoise(Flow):
    """Atoms that sum σ² along their paths. Their variance then shows how σ depends on the cells."""

    def __init__(self, *arguments: Any, schedule: Schedule, **keywords: Any) -> None:
        super().__init__(*arguments, schedule=schedule, **keywords)
        self._schedule, self._squares = schedule, torch.zeros_like(self.values)

    def accept(self, step: float) -> bool:
        x, gamma = self.values, self.forces.moments[0]
        super().accept(step)
        for share in GAUSS_SHARES:
            at = x.lerp(self.values, share), gamma.lerp(self.forces.moments[0], share)
            self._squares += step / 2 * self.classes.sigma_at(self.time + share * step, *at) ** 2
        return True

    def observed(self) -> tuple[MeanOf, dict[str, Tensor]]:
        mean_of, fields = super().observed()
        fields["variance"] += (self._squares * self.weights).sum(dim=1)
        return mean_of, fields

    def density(self, bins: int) -> Tensor:
        """That of a normal law about each atom. A narrow one magnifies an error in Γ."""
        problem, spreads = self.classes.problem, self._squares.sqrt() + 1e-300
        edges = [-np.inf, *np.linspace(*problem.box, bins + 1)[1:-1], np.inf]
        below = (torch.special.ndtr((edge - self.values) / spreads) for edge in edges)
        masses = torch.stack([(each * self.weights).sum(dim=1) for each in below], dim=1).diff()
        return masses * (bins / problem.width)
