"""The error from the labels on cells that a user fixed, estimated with no further solving.

The forces are integrals along the rows of Γ, so they err as much as the cells misjudge such
integrals: at the start, where the truth is known, and later, where the rows' own roughness tells.
"""

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_of, common_refinement, midpoints
from graphon_mv.limit.labels.fronts import ROUNDED_BY, find_fronts
from graphon_mv.limit.labels.survey import Survey, powers
from graphon_mv.limit.solution import Solution
from graphon_mv.limit.start import on_own_blocks
from graphon_mv.problem import Problem

#: Γ's error over the defect: about 1.5 for the triangle at t = 1, and doubled to be safe.
RESPONSE = 3
#: The most rows, and saved times, that are examined.
_ROWS, _TIMES = 256, 16


def estimate_label_error(solution: Solution, survey: Survey | None = None) -> float:
    """The RMS error of Γ on equal cells, as a share of the box. ``survey`` saves making one."""
    problem, cells = solution.mean_field.problem, solution.mean_field.cells
    survey = survey or Survey(problem, np.empty(0))
    if problem.initial.widths is None:
        at_start = survey.quadrature_error(cells.blocks)
    else:
        at_start = _blocks_defect(problem, cells.blocks, solution.mean_field.start.is_averaged)
    size, gamma = cells.blocks.size, solution.fields["gamma"]
    examined = np.unique(np.linspace(0, len(gamma) - 1, _TIMES).astype(int))
    rows = gamma[examined][:, cells.index[: size : size // _ROWS + 1, :size]]
    later = _rows_defect((rows - problem.box[0]) / problem.width)
    # In the rows' alternating sum, two fronts can cancel.
    fronts = find_fronts(gamma[examined] / problem.width, cells, survey.jumps).formed
    at_fronts = ROUNDED_BY * float(np.linalg.norm(fronts)) / size
    return min(RESPONSE * max(at_start, later, at_fronts), 0.5)


def _blocks_defect(problem: Problem, cells: Cells, is_averaged: bool) -> float:
    """The moments that sampling misjudges, or the covariance that averaging loses."""
    start = on_own_blocks(problem)
    own, (values, weights) = start.cells, start.atoms(1)
    means = ((values * weights).sum(axis=1) - problem.box[0]) / problem.width
    rows = means[own.index[block_of(own.widths, midpoints(np.full(_ROWS, 1 / _ROWS)))]]
    if not is_averaged:
        seen = np.bincount(block_of(own.widths, cells.nodes), cells.widths, own.size)
        return float(np.sqrt(np.square(powers(rows) @ (seen - own.widths)).mean(axis=1).max()))
    lengths, old, new = common_refinement(own.widths, cells.widths)
    firsts = np.searchsorted(new, np.arange(cells.size))
    averages = np.add.reduceat(rows[:, old] * lengths, firsts, axis=1) / cells.widths
    deviations = rows[:, old] - averages[:, new]
    return float(np.sqrt(np.square(deviations * lengths @ deviations.T).mean()))


def _rows_defect(rows: Array) -> float:
    """The midpoint rule's error on rows of shape (time, rows, size), from their values alone.

    The ends give Euler and Maclaurin's term. A kink or a front inside shows in the alternating
    sum, which is the gap between the rules on every other node.
    """
    size = rows.shape[-1]
    if size < 4:
        return 0.0
    ends, centres = np.zeros(size), (np.arange(size) + 0.5) / size
    ends[:3] += np.array([2, -3, 1]) / 24
    ends[-3:] += np.array([1, -3, 2]) / 24
    alternating = (-1.0) ** np.arange(size) * np.sin(np.pi * centres) ** 2 / 8
    defects = np.einsum("ktrz,wz->wktr", powers(rows), np.stack([ends, alternating]) / size)
    return float(np.sqrt(np.square(defects).sum(axis=0).mean(axis=-1).max()))
