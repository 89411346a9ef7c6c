"""One call for the limit: its cells, an engine on them, and the errors of both."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.errors import CallError, EngineLimitError, warn_of_accuracy
from graphon_mv.graphons.step import are_equal, common_refinement
from graphon_mv.limit.calls.arguments import Call
from graphon_mv.limit.calls.dataset import LabelErrors, as_dataset
from graphon_mv.limit.labels.averaging import start_on
from graphon_mv.limit.labels.choice import choose, excess, first_grid, plain_grid
from graphon_mv.limit.labels.defect import RESPONSE, estimate_label_error
from graphon_mv.limit.labels.grids import Grids, reads_labels
from graphon_mv.limit.labels.measurement import Measurement
from graphon_mv.limit.labels.rules import midpoint
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.probe.refusals import refuse_along_path, refuse_hidden_entrywise_terms
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.limit.start import Start
from graphon_mv.problem import DEFAULT_RESOLUTION, Problem

Solver: TypeAlias = Callable[[MeanField, Request], Solution]

#: The most cells a side that are chosen by default, and for a given tolerance: a few seconds' work,
#: and about a minute's.
_LARGEST, _LARGEST_ON_DEMAND = 128, 256
#: A surrogate's tolerance over the goal for the labels. Its error mostly cancels between two grids.
_SURROGATE_SHARE = 0.1


@dataclass(frozen=True)
class Engine:
    """A way to solve on given cells."""

    name: str
    solve: Solver
    #: The least memory that it takes for each cell.
    bytes_per_cell: float
    #: Quick solvers that show how the answer depends on the cells. The first that can is used.
    surrogates: Sequence[Solver]
    #: Whether the user has set its effort, which further solving should then not outweigh.
    is_fixed: bool = False


def run(call: Call, engine: Engine) -> xr.Dataset:
    """The result of ``call``, on cells that are given, the start's own, or chosen."""
    problem, own = call.problem, call.problem.initial.widths
    size = call.resolution or (DEFAULT_RESOLUTION if own is None else len(own))
    _admit(call, engine, size)
    # With blocks, the limit keeps them, unless a function tells the labels within them apart.
    keeps_blocks = own is not None and not reads_labels(problem, call.request)
    is_matrix = own is not None and size >= DEFAULT_RESOLUTION and are_equal(own)
    if call.resolution is None and not (keeps_blocks or is_matrix):
        with suppress(CallError):  # With at_mean(), a function need work at one size only.
            return _on_chosen_cells(call, engine)
    is_exact = keeps_blocks and (call.resolution is None or _refines(problem, call.resolution))
    start = start_on(problem, call.resolution, None if is_exact else call.labels)
    solution = _solve(call, engine, start)
    error = 0.0 if is_exact else estimate_label_error(solution) * problem.width
    counted = {"gamma": np.array(error)} if call.resolution is None else {}
    return as_dataset(call, engine.name, solution, LabelErrors(error, counted))


def run_block_model(call: Call, engine: Engine) -> xr.Dataset:
    """The result on ``problem.cells(resolution)``, with no word on the labels."""
    problem = call.problem
    _admit(call, engine, problem.cells(call.resolution).size)
    solution = _solve(call, engine, start_on(problem, call.resolution))
    return as_dataset(call, engine.name, solution, LabelErrors())


def _on_chosen_cells(call: Call, engine: Engine) -> xr.Dataset:
    largest, goal = _LARGEST_ON_DEMAND if call.insists else _LARGEST, call.label_goal
    grids, width = Grids(call.problem, call.request, call.labels, goal), call.problem.width
    if engine.is_fixed and not (grids.crossing_jump or len(grids.survey.jumps)):
        cells = first_grid(grids, largest).cells.with_tracers(call.labels)
        solution = _solve(call, engine, grids.start(cells))
        if (error := estimate_label_error(solution, grids.survey)) <= goal:
            return as_dataset(call, engine.name, solution, LabelErrors(error * width))
    found = _measured_choice(call, engine, grids, largest)
    falls_short = excess(found, goal, call.insists) > 1
    if falls_short and call.insists:
        raise EngineLimitError(
            f"tolerance={goal * width:g} is out of reach: {_account(call, found)}",
            "Loosen it, leave it out, or pass resolution to solve one block model that accurately.",
        )
    start, shown, errors = found.start, None, LabelErrors(found.errors["gamma"].max(), found.errors)
    if found.grid.rule is not midpoint:  # Results stay on plain cells, where they can be compared.
        shown = plain_grid(grids, _LARGEST).cells
        start = grids.start(found.grid.cells.with_tracers(shown.nodes).with_tracers(call.labels))
        errors = replace(errors, grid=RESPONSE * grids.survey.quadrature_error(shown) * width)
    _require_memory(call, engine, start.cells.size - len(call.labels))
    # If the labels and the engine share one tolerance, their errors add in quadrature.
    taken = min(found.error / goal, 0.9) if found.error <= goal == call.request.tolerance else 0
    solution = _solve(call, engine, start, math.sqrt(1 - taken**2))
    if falls_short:
        warn_of_accuracy(f"estimated_error is larger than usual: {_account(call, found)}")
    return as_dataset(call, engine.name, solution, errors, shown)


def _measured_choice(call: Call, engine: Engine, grids: Grids, largest: int) -> Measurement:
    request = replace(call.request, tolerance=_SURROGATE_SHARE * call.label_goal, diagnostics=False)

    def choose_by(solver: Solver) -> Measurement:
        return choose(grids, lambda field: solver(field, request), largest, call.insists)

    for solver in engine.surrogates[:-1]:
        with suppress(EngineLimitError):
            return choose_by(solver)
    return choose_by(engine.surrogates[-1])


def _account(call: Call, found: Measurement) -> str:
    cause = "parts have separated" if found.has_front else "the start or the limit is rough"
    error, size = found.error * call.problem.width, found.grid.cells.size
    return f"{cause} in the labels, and {size} cells a side leave an error of {error:.2g}."


def _solve(call: Call, engine: Engine, start: Start, share: float = 1) -> Solution:
    request = replace(call.request, tolerance=share * call.request.tolerance)
    solution = engine.solve(MeanField(call.problem, start.cells, call.device, start), request)
    blocks, observed = start.cells.blocks, request.observed.values()
    gamma = solution.fields["gamma"][:, blocks.pack(start.cells.index)]
    refuse_along_path(call.problem, blocks, request.times, gamma, observed, call.device)
    return solution


def _refines(problem: Problem, resolution: int) -> bool:
    own, equal = problem.cells().widths, problem.cells(resolution).widths
    return own.min() > 0.5 / resolution and len(common_refinement(equal, own)[0]) == resolution


def _admit(call: Call, engine: Engine, size: int) -> None:
    """Refuse what cannot fit, or has no limit, before any long work."""
    _require_memory(call, engine, size)
    observed, horizon = call.request.observed.values(), call.request.times[-1]
    refuse_hidden_entrywise_terms(
        call.problem, None, call.device, observed=observed, horizon=horizon
    )


def _require_memory(call: Call, engine: Engine, size: int) -> None:
    labels = f" with {len(call.labels):,} labels" * bool(len(call.labels))
    cells = (size + len(call.labels)) ** 2 / 2
    checks.require_memory(engine.bytes_per_cell * cells, f"resolution={size}{labels}", "Lower it.")
