"""Cells that a symmetry keeps equal are solved once, so that rounding cannot part them."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.kinks import Kinks
from graphon_mv.limit.deterministic.quadrature import start_atoms
from graphon_mv.limit.mean_field import MeanField

#: Relative differences below this are rounding.
_SAME = 1e-13


class ClassesSplit(Exception):
    """Cells of one class felt different forces. They are apart now, and the run must restart."""


class CellClasses:
    """The mean field on classes of cells that start alike and feel the same drift and noise.

    Tensors have one entry for each class where those of `MeanField` have one for each cell.
    """

    def __init__(self, field: MeanField, accuracy: float) -> None:
        self.field, self.problem, self.cells = field, field.problem, field.cells
        self._assign(np.zeros(self.cells.count, dtype=np.int64))
        self._scales = torch.zeros(len(field.features), 1, dtype=torch.float64)
        #: The rough seconds of one call of `partials`, as timed on one core for triangles.
        self.cost = 5e-5 + 1e-8 * self.cells.count + 1e-10 * self.cells.size**3
        lo, hi = self.problem.box
        self._start = values, weights = start_atoms(
            field, np.arange(self.cells.count), 16, accuracy
        )
        # Laws that agree on three unrelated test functions are taken to be the same.
        shares = (values - lo) / self.problem.width
        for test in shares, np.cos(3 * shares), np.sin(17 * shares):
            if self.count < self.cells.count:
                self._split((test * weights).sum(axis=1), _SAME / 10)
        # Split by the forces at an arbitrary state that is constant on each class. That saves most
        # of the restarts that `ClassesSplit` would cause.
        while self.count < self.cells.count:
            generic = lo + (hi - lo) * (0.1 + 0.8 * self._pattern())
            moments = torch.stack([feature(generic) for feature in field.features])
            partials = field.partials(moments[:, self.of_cell]).nan_to_num(0, 0, 0)
            self._scales = partials.abs().amax(dim=1, keepdim=True)
            try:
                self._shared(partials, self._scales)
                break
            except ClassesSplit:
                continue
        self.shake(0)

    def shake(self, size: float) -> None:
        """From now on, misread Γ by ``size`` times the box's width, as rounding might."""
        self._offset = torch.zeros(len(self.field.features), self.count, dtype=torch.float64)
        self._offset[0] = size * self.problem.width * (self._pattern() + 0.5)
        self._offset[0, 1::2].neg_()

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

    def moments(self, values: Tensor, weights: Tensor) -> Tensor:
        """Mₖ = E φₖ(X) for weighted atoms, of shape (features, classes)."""
        return torch.stack([(phi(values) * weights).sum(dim=-1) for phi in self.field.features])

    def partials(self, moments: Tensor) -> Tensor:
        """DₖF(M), of shape (features, classes)."""
        shaken = moments + self._offset
        shaken[0].clamp_(*self.problem.box)
        return self._shared(self.field.partials(self.on_cells(shaken)), self._scales)

    def sigma(self, t: float, gamma: Tensor) -> Tensor:
        """σ in each class."""
        if (level := self.problem.diffusion.without_graphon(t)) is not None:
            return torch.full_like(gamma, level)
        levels = self.field.sigma(t, self.on_cells(gamma.clamp(*self.problem.box)))[None]
        return self._shared(levels, levels.new_zeros(1, 1))[0]

    def norm_from_squares(self, squares: Tensor) -> Tensor:
        """`Cells.norm_from_squares`, for a tensor with classes on its first axis."""
        return (self._measures @ squares).amax(dim=0).sqrt()

    def on_cells(self, values: Tensor) -> Tensor:
        """From classes to cells, along the last axis."""
        return values if self.count == self.cells.count else values[..., self.of_cell]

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
        order = np.lexsort((values, of_cell))
        cuts = (np.diff(of_cell[order]) != 0) | (np.diff(values[order]) > gap)
        finer = np.empty_like(of_cell)
        finer[order] = np.concatenate([[0], np.cumsum(cuts)])
        # Classes save no time once most cells are alone, but they still hold a symmetry.
        self._assign(finer if finer.max() + 1 < len(finer) else np.arange(len(finer)))

    def _assign(self, of_cell: Array) -> None:
        first = np.unique(of_cell, return_index=True)[1]
        self.count = len(first)
        self.of_cell, self.first = torch.from_numpy(of_cell), torch.from_numpy(first)
        self.area = torch.from_numpy(np.bincount(of_cell, self.cells.areas))
        measures = [np.bincount(of_cell, measure) for measure in self.cells.measures.T]
        self._measures = torch.from_numpy(np.stack(measures))

    def _pattern(self) -> Tensor:
        """A fixed number in (0, 1) for each class, with no structure."""
        return torch.from_numpy(np.random.default_rng(0).random(self.count))
