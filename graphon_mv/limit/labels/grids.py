"""The grids that suit a problem: which rules its functions allow, and where its start breaks."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.errors import CALL_FAILURES, CallError, UnsuitableCellsError
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import equal_refinement
from graphon_mv.limit.labels.averaging import average_function
from graphon_mv.limit.labels.rules import (
    CHEBYSHEV_NODES,
    Rule,
    chebyshev,
    composite,
    gauss,
    midpoint,
)
from graphon_mv.limit.labels.survey import Survey
from graphon_mv.limit.mean_field import holds_users_function
from graphon_mv.limit.probe.subjects import Function
from graphon_mv.limit.request import Request
from graphon_mv.limit.schedule import Schedule
from graphon_mv.limit.start import Start
from graphon_mv.limit.time_scan import SCAN, TimeScan
from graphon_mv.objectives.motifs import plan
from graphon_mv.objectives.motifs.density import HomDensity
from graphon_mv.objectives.motifs.tiling import tiling
from graphon_mv.problem import Problem

#: The most equal cells that are spent on putting an edge on each jump of a function: where unequal
#: cells would do, and where they would not.
_FEW_TO_ALIGN, _MOST_TO_ALIGN = 50, 128
#: The most operations for one value of an objective: about a twentieth of a second.
_MOST_OPERATIONS = 2e9
#: Relative changes below this may be float32's rounding.
_SAME = 1e-5


class Grid(NamedTuple):
    """A rule, and its cells."""

    rule: Rule
    cells: Cells


class Grids:
    """The grids for one call, which asks for Γ at ``labels`` and for a label error of ``goal``."""

    def __init__(self, problem: Problem, request: Request, labels: Array, goal: float) -> None:
        self.problem, self.request, self.labels, self.goal = problem, request, labels, goal
        self.survey = survey = Survey(problem, labels, goal)
        self._needs_equal_cells = needs_equal_cells(problem, request)
        #: The size of the jumps that cross cells, which are then averaged. 0 if none does.
        self.crossing_jump = survey.curve_jump
        self._jumps, self._multiple = survey.jumps, 1
        if len(survey.jumps):
            self._align()

    def _align(self) -> None:
        """Find the sizes at which equal cells have an edge on every jump, if a few cells do."""
        survey, has_blocks = self.survey, self.problem.initial.widths is not None
        most = _MOST_TO_ALIGN if self._needs_equal_cells else _FEW_TO_ALIGN
        try:
            self._multiple = len(
                equal_refinement(np.diff(survey.jumps, prepend=0, append=1), "objective", most)
            )
        except UnsuitableCellsError:
            if has_blocks:
                raise
            if self._needs_equal_cells:  # Then the jumps have to cross cells.
                self._jumps, self.crossing_jump = (
                    np.empty(0),
                    min(survey.curve_jump or 1, survey.axis_jump),
                )

    @cached_property
    def best_rule(self) -> Rule:
        """The rule of the highest order that the problem can use."""
        if self.crossing_jump or reads_labels(self.problem, self.request):
            return midpoint
        return chebyshev if self._needs_equal_cells else gauss

    def grid(self, rule: Rule, size: int) -> Grid:
        """``rule`` with about ``size`` cells a side, and an edge on each jump along an axis."""
        multiple = (
            1 if rule is gauss else self._multiple * (CHEBYSHEV_NODES if rule is chebyshev else 1)
        )
        breaks = np.union1d(self._jumps, self.survey.kinks) if rule is gauss else self._jumps
        cells = composite(rule, multiple * -(-size // multiple), breaks)
        return Grid(rule, Cells(cells.widths, cells.nodes, np.union1d(breaks, self.survey.jumps)))

    def start(self, cells: Cells) -> Start:
        """The start on ``cells``."""
        if self.crossing_jump:
            return average_function(self.problem, cells, self.crossing_jump, self.goal)
        return Start(self.problem, cells)

    def start_error(self, grid: Grid) -> float:
        """How badly a grid integrates the start. Forces are of this size, and so errors are."""
        if self.crossing_jump:
            return self.survey.lost_covariance(grid.cells)
        return max(self.survey.quadrature_error(grid.cells) - self.survey.noise, 0)

    def first_within(self, error: float, options: Iterable[Grid]) -> Grid:
        """The first of ``options`` whose `start_error` is at most ``error``, or else the best."""
        tried = []
        for grid in options:
            tried.append((self.start_error(grid), grid))
            if tried[-1][0] <= error:
                break
        return min(tried, key=lambda pair: pair[0])[1]

    def can_afford(self, size: int) -> bool:
        """Whether the objectives stay quick on this many cells a side. Only dense motifs do not."""
        terms = (term for objective in self.request.observed.values() for term in objective.walk())
        works = (
            w for term in terms if isinstance(term, HomDensity) for w in plan.density(term.edges)[1]
        )
        return sum(tiling(work, 1, size).operations for work in works) <= _MOST_OPERATIONS


def needs_equal_cells(problem: Problem, request: Request) -> bool:
    """Whether a user's function is handed the graphon as a plain matrix."""
    users = any(map(holds_users_function, request.observed.values()))
    takes_matrix = not all(function.is_local for function in problem.coefficients)
    return users or takes_matrix or problem.diffusion.depends_on_graphon


def reads_labels(problem: Problem, request: Request) -> bool:
    """Whether a user's function notices the order of the vertices, as a regression on them does."""
    if not needs_equal_cells(problem, request):
        return False
    matrix, order = _shuffle(problem, 32)

    def kernels(gamma: torch.Tensor) -> Iterator[torch.Tensor]:
        for objective in filter(holds_users_function, request.observed.values()):
            moments = {feature: feature(gamma) for feature in objective.features}
            yield from objective.partials_at(moments, None).values()

    schedule, diffusion = Schedule(request.times, request.schedules), problem.diffusion
    scans: list[tuple[Function, Array]] = []
    for coefficient in problem.coefficients:
        ends = np.array(schedule.ends_for(coefficient))
        scans.append((coefficient, ends - 0.4 * np.diff(ends, prepend=0)))
    if diffusion.depends_on_graphon and not diffusion.depends_on_entry:
        scans.append((diffusion, request.times[-1] * SCAN))
    if any(_function_reads_labels(problem, *scan) for scan in scans):
        return True
    try:
        pairs = list(zip(kernels(matrix), kernels(matrix[order][:, order]), strict=True))
    except CallError:  # With at_mean(), it may work at one size only: its labels are those rows.
        return False
    return not all(
        (plain.expand_as(matrix)[order][:, order] - shuffled).abs().max()
        <= _SAME * plain.abs().max()
        for plain, shuffled in pairs
    )


def _function_reads_labels(problem: Problem, function: Function, times: Array) -> bool:
    """Whether, at any of ``times``, it fails to follow the vertices into another order."""
    matrix, order = _shuffle(problem, 16)
    shuffled = TimeScan(function, matrix, order=order)
    try:
        _, plain, other = TimeScan(function, matrix).beside(shuffled, times)
    except CALL_FAILURES:  # It cannot be told, and midpoints suit every function.
        return True
    return bool((np.abs(plain - other) > _SAME * np.abs(plain)).any())


def _shuffle(problem: Problem, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A graphon with no symmetry, and another order for its vertices."""
    rng = np.random.default_rng(0)
    shares = rng.uniform(0.15, 0.35, (size, size))
    matrix = problem.box[0] + problem.width * (shares + shares.T)
    return torch.from_numpy(matrix), torch.from_numpy(rng.permutation(size))
