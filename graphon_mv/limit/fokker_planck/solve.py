"""The limit without sampling."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.limit.deterministic.atoms import density_fields_of_atoms
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import shaken, to_tolerance, with_density_error
from graphon_mv.limit.deterministic.flow import Flow, atoms_for
from graphon_mv.limit.deterministic.record import Record
from graphon_mv.limit.deterministic.stepper import Budget
from graphon_mv.limit.fokker_planck.boundary_layers import too_little_noise
from graphon_mv.limit.fokker_planck.fields import density_fields, law_of
from graphon_mv.limit.fokker_planck.galerkin import Galerkin
from graphon_mv.limit.fokker_planck.phases import Phases, cross_transient
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import LOCAL_TIMES, Solution

#: Gauss rules with more nodes than this take seconds to make.
_MOST_ATOMS = 4000


def solve(field: MeanField, request: Request) -> Solution:
    """The densities on the cells of ``field``, to the request's tolerance."""
    classes, run = prepared(field, request)
    return with_density_error(
        to_tolerance(classes, run, request.tolerance, first_accuracy(request))
    )


def solve_once(field: MeanField, request: Request) -> Solution:
    """One run that aims at the request's tolerance, with no check that it got there."""
    classes, run = prepared(field, request)
    return shaken(classes, 1, partial(run, first_accuracy(request), 0))


def first_accuracy(request: Request) -> float:
    """The error allowed to a step. A step's estimate is that of a method of lower order.

    The constants were fitted on triangle - edge from `ripple`, so that the first run is just
    within tolerances from 10⁻³ to 10⁻⁹.
    """
    return float(min(40 * request.tolerance**1.15, 1e-2))


def prepared(
    field: MeanField, request: Request, galerkin: Callable[..., Galerkin] = Galerkin
) -> tuple[CellClasses, Callable[[float, int], Solution]]:
    """The classes, and ``run(accuracy, level)``, whose stepper ``galerkin`` makes."""
    if field.problem.diffusion.is_zero:
        raise too_little_noise("it is 0, so there is no density", "gradient_flow")
    classes = CellClasses(field, request.tolerance / 10)
    return classes, partial(
        _run, classes, request, Phases(classes, request), Budget(request), galerkin
    )


def _run(
    classes: CellClasses,
    request: Request,
    phases: Phases,
    budget: Budget,
    galerkin: Callable[..., Galerkin],
    accuracy: float,
    level: int,
) -> Solution:
    """One run through all phases. Each hands its law on to the next as weighted atoms."""
    record, times, bins = Record(classes, request), request.times, request.bins
    law: tuple[Tensor, Tensor] | None = None
    pushed: dict[str, Tensor] = {}
    steps, modes, intervals = 0, 0, phases.at(level)
    if (transient := phases.transient(level)) is not None:
        law, local_times, steps = cross_transient(classes, transient, accuracy, level, budget)
        pushed = dict(zip(LOCAL_TIMES, local_times, strict=True))
        if not times[0]:
            start_atoms = classes.atoms(atoms_for(accuracy), accuracy)
            record.add(*density_fields_of_atoms(classes, 0, *start_atoms, bins))
    for start, end, is_silent in intervals:
        saved = times[((times > start) | (start == 0)) & (times <= end)]
        stops = np.union1d(saved, [end])
        solver: Flow | Galerkin
        if is_silent:
            solver = Flow(
                classes,
                accuracy / 10,
                level,
                start=law,
                time=start,
                schedule=phases.schedule,
                budget=budget,
            )
        else:
            solver = galerkin(
                classes,
                accuracy,
                level,
                stops,
                tolerance=request.tolerance,
                bins=bins,
                reads_walls=request.diagnostics,
                start=law,
                time=start,
                schedule=phases.schedule,
                budget=budget,
            )
        for t in solver.visit(stops, "Fokker-Planck"):
            if isinstance(solver, Galerkin) and t:
                mean_of, fields = density_fields(solver, bins)
            else:
                atoms = solver.values, solver.weights
                mean_of, fields = density_fields_of_atoms(classes, t, *atoms, bins)
                fields |= solver.observed()[1] if isinstance(solver, Flow) and t else {}
            fields |= {name: fields[name] + earlier for name, earlier in pushed.items()}
            if t < end or end in saved:
                record.add(mean_of, fields)
        pushed, steps = {name: fields[name] for name in LOCAL_TIMES}, steps + solver.steps
        if isinstance(solver, Flow):
            law = solver.law()
            continue
        modes = max(modes, solver.most_modes)
        if end == times[-1]:  # The first run is only ever compared with, so its law is not read.
            nodes = 128 if classes.cells.size <= 64 else 64
            law = law_of(solver, nodes) if level else (torch.empty(0), torch.empty(0))
        else:
            values, weights = law_of(solver, min(20 * atoms_for(accuracy), _MOST_ATOMS))
            law = values.expand_as(weights).contiguous(), weights
    assert law is not None
    return record.solution(law, steps=steps, modes=modes)
