"""Cells that a symmetry keeps equal are solved once, so that rounding cannot part them."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient
from graphon_mv.graphons.cells import norm_from_squares
from graphon_mv.graphons.step import equal_refinement
from graphon_mv.limit.deterministic.kinks import Kinks
from graphon_mv.limit.deterministic.quadrature import start_atoms
from graphon_mv.limit.mean_field import MeanField

#: Relative differences below this are rounding.
_SAME = 1e-13


class ClassesSplit(Exception):
    """Cells of one class felt different forces. They are apart now, and the run must restart."""


class Forces(NamedTuple):
    """All that the drift reads besides X."""

    time: float
    moments: Tensor
    partials: Tensor


class CellClasses:
    """The mean field on classes of cells that start alike and feel the same drift and noise.

    Tensors have one entry for each class where those of `MeanField` have one for each cell.
    Without ``merge``, each cell is a class of its own.
    """

    _at_start: tuple[Tensor, Tensor, Forces] | None

    def __init__(self, field: MeanField, accuracy: float, merge: bool = True) -> None:
        self.field, self.problem, self.cells = field, field.problem, field.cells
        self._accuracy, each = accuracy, np.arange(self.cells.count)
        may_merge = merge and not self._starts_apart()
        self._assign(0 * each if may_merge else each)
        self._scales = torch.zeros(len(field.features), 1, dtype=torch.float64)
        #: The rough seconds of one call of `partials`, as timed on one core for triangles.
        self.cost = 5e-5 + 1e-8 * self.cells.count + 1e-10 * self.cells.size**3
        if may_merge:
            self._tell_apart()
        self.shake(0)

    @cached_property
    def _start(self) -> tuple[Array, Array]:
        return start_atoms(self.field, np.arange(self.cells.count), 16, self._accuracy)

    def _starts_apart(self) -> bool:
        """Whether the diagonal rules out a symmetry, and too few cells start alike to save time."""
        means = np.einsum("ca,ca->c", *self._start)
        diagonal, all_cells = (
            np.diff(np.sort(some)) > _SAME * self.problem.width
            for some in (means[self.cells.index.diagonal()], means)
        )
        return bool(diagonal.all() and 2 * all_cells.sum() > len(means))

    def _tell_apart(self) -> None:
        field, (lo, hi), (values, weights) = self.field, self.problem.box, self._start
        # Laws that agree on three unrelated test functions are taken to be the same.
        shares = (values - lo) / self.problem.width
        for test in [shares] + [np.cos(3 * shares), np.sin(17 * shares)] * (values.shape[1] > 1):
            if self.count < self.cells.count:
                self._split((test * weights).sum(axis=1), _SAME / 10)
        # Split by the drift and σ at an arbitrary state that is constant on each class. That saves
        # most of the restarts that `ClassesSplit` would cause.
        while self.count < self.cells.count:
            generic = lo + (hi - lo) * (0.1 + 0.8 * torch.from_numpy(_pattern(self.count)))
            moments = torch.stack([feature(generic) for feature in field.features])
            partials = field.partials(moments[:, self.of_cell]).nan_to_num(0, 0, 0)
            self._scales = partials.abs().amax(dim=1, keepdim=True)
            self.shake(0)
            try:
                self._shared(partials, self._scales)
                if not field.drift.is_gradient:
                    self.added_drift(0.0, generic[:, None], generic)
                if self.problem.diffusion.depends_on_graphon:
                    self.sigma_at(0.0, generic[:, None], generic)
                break
            except ClassesSplit:
                continue

    def shake(self, size: float) -> None:
        """From now on, misread Γ by ``size`` times the box's width, as rounding might."""
        offset = np.zeros((len(self.field.features), self.count))
        offset[0] = size * self.problem.width * (_pattern(self.count) + 0.5)
        offset[0, 1::2] *= -1
        self.offset = torch.from_numpy(offset)

    @cached_property
    def kinks(self) -> Kinks:
        """Where the drift is not smooth in X."""
        return Kinks(self.problem, self.field.entrywise)

    def atoms(self, nodes: int, accuracy: float) -> tuple[Tensor, Tensor]:
        """The values and weights of the start, as in `start_atoms`."""
        first = self.first.numpy()
        if self.field.start.is_continuous:
            values, weights = start_atoms(self.field, first, nodes, accuracy)
        else:
            values, weights = (part[first] for part in self._start)
        return torch.from_numpy(values), torch.from_numpy(weights)

    def at_start(self) -> tuple[Tensor, Tensor, Forces]:
        """Rough `atoms`, and the forces on them at time 0. They are not to be changed."""
        if self._at_start is None:
            atoms = self.atoms(16, 1e-3)
            self._at_start = *atoms, self.forces(0.0, self.moments(*atoms))
        return self._at_start

    def moments(self, values: Tensor, weights: Tensor) -> Tensor:
        """Mₖ = E φₖ(X) for weighted atoms, of shape (features, classes)."""
        return torch.stack([(phi(values) * weights).sum(dim=-1) for phi in self.field.features])

    def partials(self, moments: Tensor) -> Tensor:
        """DₖF(M), of shape (features, classes) or (features, states, classes)."""
        is_one = moments.ndim == 2
        shaken = moments + (self.offset if is_one else self.offset[:, None])
        shaken[0].clamp_(*self.problem.box)
        partials = self.field.partials(self.on_cells(shaken))
        return self._shared(partials, self._scales) if is_one else partials[..., self.first]

    def forces(self, t: float, moments: Tensor) -> Forces:
        """The forces at one time."""
        return Forces(t, moments, self.partials(moments))

    def drift(self, forces: Forces, x: Tensor) -> Tensor:
        """The whole drift at ``x``, of shape (classes, k) or (k,). One column may stand for all."""
        drift = self.field.drift(forces.partials, x)
        if self.field.drift.is_gradient:
            return drift
        return drift + self.added_drift(forces.time, x, forces.moments[0])

    def mean_partials(self, t: float, x: Tensor, weights: Tensor, moments: Tensor) -> Tensor:
        """`partials`, with the mean of a user's drift over weighted atoms as a further force.

        Its derivative tells how stiff the mean field is.
        """
        partials = self.partials(moments)
        if not self.field.drift.is_gradient:
            partials[0] -= (self.added_drift(t, x, moments[0]) * weights).sum(dim=1)
        return partials

    def added_drift(self, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        """`MeanField.added_drift` in each class."""
        return self._at_entries(self.field.drift.function, self.field.added_drift, t, x, gamma)

    def cost_of(self, function: Coefficient | None, points: int) -> float:
        """The rough seconds for a user's function at ``points`` entries of each class."""
        if function is None or function.is_local:
            return 1e-4 * bool(function)
        # As timed on one core for a product of matrices and about ten entrywise operations.
        size = self._equal_size
        return 3e-4 + 2e-8 * max(points * self.cells.size**2, 2 * size**2) + 1e-10 * size**3

    @cached_property
    def _equal_size(self) -> int:
        return len(equal_refinement(self.cells.blocks.widths, "A function of gamma"))

    def sigma_at(self, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        """`MeanField.sigma_at` in each class."""
        if (function := self.problem.diffusion.function) is None:
            return self.sigma(t, gamma)[:, None].expand(-1, x.shape[-1])
        return self._at_entries(function, self.field.sigma_at, t, x, gamma)

    def sigma(self, t: float, gamma: Tensor) -> Tensor:
        """σ in each class, if it does not depend on the entry."""
        if (level := self.problem.diffusion.without_graphon(t)) is not None:
            return torch.full_like(gamma, level)
        levels = self.field.sigma(t, self.on_cells(gamma.clamp(*self.problem.box)))[None]
        return self._shared(levels, levels.new_zeros(1, 1))[0]

    def norm_from_squares(self, squares: Tensor) -> Array:
        """`Cells.norm_from_squares`, for a tensor with classes on its last axis."""
        return norm_from_squares(squares.numpy(), self.measures)

    def on_cells(self, values: Tensor, axis: int = -1) -> Tensor:
        """From classes to cells."""
        return values if self.count == self.cells.count else values.index_select(axis, self.of_cell)

    def _at_entries(
        self,
        function: Coefficient | None,
        on_cells: Callable[[float, Tensor, Tensor], Tensor],
        t: float,
        x: Tensor,
        gamma: Tensor,
    ) -> Tensor:
        assert function is not None
        if function.is_local:
            return on_cells(t, x, gamma)
        # A step that has blown up will be rejected, and the function is not to blame.
        shaken = (gamma + self.offset[0]).nan_to_num().clamp(*self.problem.box)
        values = on_cells(t, x if x.ndim == 1 else self.on_cells(x, 0), self.on_cells(shaken))
        return self._shared(values.T, values.new_full((1, 1), function.scale)).T

    def _shared(self, values: Tensor, scales: Tensor) -> Tensor:
        """The one value of each class, for rows of ``values`` on the cells."""
        if self.count == self.cells.count:
            return values
        shared = values[:, self.first]
        slack = _SAME * torch.maximum(scales, shared.abs().amax(dim=1, keepdim=True))
        if not ((shared[:, self.of_cell] - values).abs() > slack).any():
            return shared
        before = self.count
        for row, gap in zip(values.numpy(), slack.ravel().tolist(), strict=True):
            self._split(row, gap)
        if self.count == before:  # The values form a chain with no gap to cut at.
            self._assign(np.arange(self.cells.count))
        raise ClassesSplit

    def _split(self, values: Array, gap: float) -> None:
        of_cell = self.of_cell.numpy()
        order = values.argsort()
        order = order[of_cell[order].argsort(kind="stable")]
        cuts = (np.diff(of_cell[order]) != 0) | (np.diff(values[order]) > gap)
        finer = np.empty_like(of_cell)
        finer[order] = np.concatenate([[0], np.cumsum(cuts)])
        # Classes save no time once most cells are alone, but they still hold a symmetry.
        self._assign(finer if finer.max() + 1 < len(finer) else np.arange(len(finer)))

    def _assign(self, of_cell: Array) -> None:
        self.count = int(of_cell.max()) + 1
        self._at_start = None
        first = np.full(self.count, len(of_cell))
        np.minimum.at(first, of_cell, np.arange(len(of_cell)))
        self.of_cell, self.first = torch.from_numpy(of_cell), torch.from_numpy(first)
        self.area = torch.from_numpy(np.bincount(of_cell, self.cells.areas))
        self.measures = np.stack([np.bincount(of_cell, each) for each in self.cells.measures.T]).T


@lru_cache(maxsize=8)
def _pattern(count: int) -> Array:
    """A fixed number in (0, 1) for each class, with no structure."""
    return np.random.default_rng(0).random(count)
