"""The limit by quantiles, to a tolerance."""

from functools import partial

from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.deterministic.atoms import density_fields_of_atoms
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import to_tolerance, with_density_error
from graphon_mv.limit.deterministic.record import Record
from graphon_mv.limit.deterministic.stepper import Budget
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.quantiles.stepper import Quantiles
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.native.twins import job_of

#: A budget is for the first run. Finer ones seldom fail, and to cut one off would lose them all.
_AFTER_THE_FIRST = 16
#: A finer run takes about so many times the work before it: twice the quantiles, and more steps.
_NEXT_RUN = 5
#: Where two runs agreed by luck on drawn problems, the error was up to so many steps' allowances.
_LUCK = 3
#: The implicit solves in a call, on the median drawn problem.
_USUAL_SOLVES = 300


def solve(field: MeanField, request: Request) -> Solution:
    """The laws on the cells of ``field``."""
    if field.problem.diffusion.depends_on_entry or not field.start.is_atomic:
        raise EngineLimitError("It takes only a start of atoms, and a sigma that does not read x.")
    classes, budget = CellClasses(field, request.tolerance / 10), Budget(request)
    budget.finer_runs = _NEXT_RUN
    run = partial(_run, classes, request, budget)
    tolerance = request.tolerance
    return with_density_error(to_tolerance(classes, run, tolerance, tolerance, _LUCK))


def _run(
    classes: CellClasses, request: Request, budget: Budget, accuracy: float, level: int
) -> Solution:
    record, solver = Record(classes, request), Quantiles(classes, accuracy, level, request, budget)
    with job_of(_USUAL_SOLVES):
        for t in solver.visit(request.times, "Quantiles"):
            if t:
                record.add(*solver.observed(request.bins))
            else:
                atoms = classes.at_start()[:2]
                record.add(*density_fields_of_atoms(classes, t, *atoms, request.bins))
    if not level:
        budget.most *= _AFTER_THE_FIRST
    return record.solution(solver.law(), steps=solver.steps, quantiles=solver.count)
