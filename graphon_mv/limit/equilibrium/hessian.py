"""The curvature of the free energy F(M) + D·E log p among Gibbs laws, and stability.

A change δλ of the multipliers moves the moments by -C·δλ/D, where C holds each cell's covariances
of the features. So λ - DF(M) changes by (1 + F″·C/D)·δλ. That operator is symmetric in the inner
product ∬ δλ·C·δλ′, and a state at rest is stable if it is positive.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import CallError, UnsuitableCellsError
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import equal_refinement
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.equilibrium.gibbs import Gibbs
from graphon_mv.limit.linearisation import Linearisation
from graphon_mv.limit.mean_field import MeanField

#: Cells with less than this share of the others' area are lost in the rounding of an inner product.
#: They hardly act on the others either, so they are solved for afterwards.
_SLIGHT = 1e-8
_MOST_ITERATIONS = 2000


class Hessian:
    """The operator 1 + (F″ + friction)·C/D on tensors of shape (cells, features).

    Parameters
    ----------
    responses : tensor of shape (cells, features, features)
        C/D.
    friction
        It adds to the curvature in Γ, as an implicit time step of length 1/friction does.
    """

    def __init__(
        self, linearisation: Linearisation, responses: Tensor, areas: Tensor, friction: float = 0
    ) -> None:
        self._linearisation, self._responses = linearisation, responses
        self._areas, self._friction = areas, friction

    def __call__(self, change: Tensor) -> Tensor:
        shift = self._shift(change)
        image = change + self._linearisation(shift.T).T
        image[:, 0] += self._friction * shift[:, 0]
        return image

    def solve(self, residual: Tensor, reduction: float) -> Tensor | None:
        """The δλ whose image is ``residual``; None if a direction of negative curvature shows."""
        solution, left = torch.zeros_like(residual), self._areas
        while left.any():
            areas = left * (left > _SLIGHT * left.max())
            rest = residual - self(solution) if solution.any() else residual
            if (part := self._solve_on(areas, rest, reduction)) is None:
                return None
            solution, left = solution + part, left - areas
        return solution

    def is_positive(self) -> bool:
        """Conjugate gradients cannot remove a random residual unless every mode is stable."""
        residual = np.random.default_rng(0).standard_normal(self._responses.shape[:2])
        return self.solve(torch.from_numpy(residual), 1e-7) is not None

    def _solve_on(self, areas: Tensor, residual: Tensor, reduction: float) -> Tensor | None:
        own = (areas > 0)[:, None]
        return _conjugate_gradients(
            lambda change: self(change) * own,
            lambda a, b: float(areas @ (a * self._shift(b)).sum(dim=1)),
            residual * own,
            reduction,
        )

    def _shift(self, change: Tensor) -> Tensor:
        return (self._responses * change[:, None]).sum(dim=2)


def class_areas(classes: CellClasses) -> Tensor:
    """The area of each class, with every tracer taken as a block too thin to matter."""
    widths = classes.cells.widths
    thinnest = _SLIGHT / 100 * widths[widths > 0].min() ** 2
    areas = Cells(np.where(widths > 0, widths, thinnest)).areas
    return torch.from_numpy(np.bincount(classes.of_cell.numpy(), areas))


def is_stable(classes: CellClasses, law: Gibbs, diffusion: float) -> bool:
    """Whether a state at rest withstands every small perturbation, splitting included."""

    def when_split(parts: Cells, parent: Array) -> bool:
        partials, own = MeanField(classes.problem, parts).partials, classes.of_cell[parent]
        linearisation = Linearisation(classes.problem, partials, law.moments[own].T)
        responses = law.covariance[own] / diffusion
        return Hessian(linearisation, responses, torch.from_numpy(parts.areas)).is_positive()

    whole = classes.cells.blocks.widths
    try:
        return when_split(*split_blocks(classes.cells, whole / 2, whole / 2))
    except CallError:  # A function that works at one size only has no parts to be split into.
        return when_split(*split_blocks(classes.cells, whole, 0 * whole))
    except UnsuitableCellsError:  # Halves would need too fine a grid, so split on the present one.
        counts = np.bincount(equal_refinement(whole, "objective"))
        first, second = counts // 2 / counts.sum(), -(-counts // 2) / counts.sum()
        return when_split(*split_blocks(classes.cells, first, second))


def split_blocks(cells: Cells, first: Array, second: Array) -> tuple[Cells, Array]:
    """Each block in two parts of these widths, and the cell that each new cell is a part of.

    On such parts a perturbation can be constant on a block, or have mean 0 in one label or in
    both. Finer splits bring no other kind, unless a function reads the labels.
    """
    widths, block = np.column_stack([first, second]).ravel(), np.arange(len(first)).repeat(2)
    parts, block = Cells(widths[widths > 0]), block[widths > 0]
    return parts, cells.index[block[parts.upper[0]], block[parts.upper[1]]]


def _conjugate_gradients(
    operator: Callable[[Tensor], Tensor],
    inner: Callable[[Tensor, Tensor], float],
    residual: Tensor,
    reduction: float,
) -> Tensor | None:
    """SciPy's takes no inner product, and does not tell of negative curvature."""
    solution, direction = torch.zeros_like(residual), residual
    start = size = inner(residual, residual)
    for _ in range(_MOST_ITERATIONS):
        if size <= reduction**2 * abs(start):
            break
        image = operator(direction)
        curvature = inner(direction, image)
        if not curvature > 0:
            return None
        solution = solution + size / curvature * direction
        residual = residual - size / curvature * image
        previous, size = size, inner(residual, residual)
        direction = residual + size / previous * direction
    return solution
