"""A user's function takes matrices on equal cells. Here it gets them from cells of any kind."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import equal_refinement

#: The most values in one call of the function: 32 MB for each of its intermediate results.
_MOST_VALUES = 2**22


def pack_kernels(kernels: Tensor, cells: Cells, upper: Tensor) -> Tensor:
    """Kernels on ``cells``, whose `Cells.flat` is ``upper``.

    Those that are given on the blocks alone are interpolated.
    """
    if kernels.shape[-1] < cells.size:
        spread = torch.tensor(cells.interpolation, dtype=kernels.dtype, device=upper.device)
        kernels = spread @ kernels @ spread.T
    return kernels.flatten(-2).gather(-1, upper.expand(*kernels.shape[:-2], -1))


class MatrixLayout:
    """The blocks of ``cells`` on the fewest equal cells, with the tracers interpolated.

    ``user`` names the function, for the error if no grid refines the blocks.
    """

    def __init__(self, cells: Cells, user: str, device: torch.device) -> None:
        self._cells, self._device = cells, device
        self._rows = rows = equal_refinement(cells.blocks.widths, user)
        #: The cell of each entry of the equal grid, and a row of that grid in each block.
        self.index = self._tensor(cells.index[np.ix_(rows, rows)])
        self.first = self._tensor(np.unique(rows, True)[1])
        self._upper = self._tensor(cells.flat)
        self._has_single_entry = np.bincount(rows).min() == 1
        self._stacks: dict[int, tuple[Tensor, Tensor]] = {}

    def packed(self, kernels: Tensor) -> Tensor:
        """Kernels of shape (..., blocks, blocks) on all cells."""
        return pack_kernels(kernels, self._cells, self._upper)

    def evaluate(self, function: Coefficient, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        """``function`` in each cell at ``x``, (..., cells, k) or a shared (k,), for a packed Γ.

        ``gamma`` has shape (cells,) or (runs, cells).
        """
        cells, runs, size = self._cells, gamma.shape[:-1], len(self._rows)
        if x.shape[-1] > (most := max(_MOST_VALUES // (runs.numel() * size**2), 1)):
            parts = [self.evaluate(function, t, part, gamma) for part in x.split(most, -1)]
            return torch.cat(parts, -1)
        matrix = _take(gamma, self.index)
        if x.ndim == 1 and self._has_single_entry:
            values = _call(function, t, x.view(-1, 1, 1).expand(*runs, -1, size, size), matrix)
            if size > cells.blocks.size:
                values = values.index_select(-2, self.first).index_select(-1, self.first)
            return self.packed(values).mT
        x = x.expand(*x.shape[:-2], cells.count, -1)  # Runs that share it still do.
        if not cells.tracers:
            return self._on_blocks(function, t, x, matrix)
        askers, answers, owners, weights = self._stencils
        values = self._on_blocks(function, t, x[..., askers, :].flatten(-2), matrix)
        terms = values.reshape(*runs, -1, x.shape[-1])[..., answers, :]
        totals = x.new_zeros(*gamma.shape, x.shape[-1])
        return totals.index_add(-2, owners, terms * weights[:, None].to(x.dtype))

    def _on_blocks(self, function: Coefficient, t: float, x: Tensor, matrix: Tensor) -> Tensor:
        if (k := x.shape[-1]) not in self._stacks:
            self._stacks[k] = self._stack(k)
        spread, pick = self._stacks[k]
        stack = _take(x.flatten(-2), spread).expand(*matrix.shape[:-2], *spread.shape)
        return _take(_call(function, t, stack, matrix).flatten(-3), pick)

    def _stack(self, k: int) -> tuple[Tensor, Tensor]:
        """Indices from k values in each cell to a stack of symmetric matrices, and back.

        A cell that covers several entries has a value in each, which keeps the stack low.
        """
        blocks, rows = self._cells.blocks, self._rows
        fine = Cells(np.full(len(rows), 1 / len(rows)))
        owner = blocks.index[rows[fine.upper[0]], rows[fine.upper[1]]]
        rank, counts = ranks(owner)
        layers = np.arange(-(-k // counts.min()))[:, None]
        spread = owner * k + np.minimum(layers * counts[owner] + rank, k - 1)
        pick = np.empty(blocks.count * k, dtype=np.int64)
        pick[spread] = layers * fine.size**2 + fine.flat
        return self._tensor(fine.unpack(spread)), self._tensor(pick.reshape(-1, k))

    @cached_property
    def _stencils(self) -> tuple[Tensor, ...]:
        """A tracer's cell asks the cells around it for the function at its own entries.

        This is who asks each cell of the blocks; and then, for each question, where its answer is,
        who asked, and its weight.
        """
        cells = self._cells
        node, near = np.nonzero(cells.interpolation)
        first, second = np.nonzero(node[:, None] <= node)
        owners, asked = (
            cells.index[node[first], node[second]],
            cells.blocks.index[near[first], near[second]],
        )
        weights = cells.interpolation[node, near]
        rank, counts = ranks(asked)
        askers = np.zeros((cells.blocks.count, counts.max()), dtype=np.int64)
        askers[asked, rank] = owners
        parts = askers, asked * counts.max() + rank, owners, weights[first] * weights[second]
        return tuple(map(self._tensor, parts))

    def _tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self._device).contiguous()


def _call(function: Coefficient, t: float, x: Tensor, matrix: Tensor) -> Tensor:
    if matrix.ndim == 3 and matrix.shape[0] > 1:
        return function.of_matrices(t, matrix, x)
    return function(t, x, matrix) if matrix.ndim == 2 else function(t, x[0], matrix[0])[None]


def _take(values: Tensor, index: Tensor) -> Tensor:
    """``values[..., index]``, several times faster."""
    if not (runs := values.shape[:-1]):
        return values.take(index)
    return values.gather(-1, index.view(-1).expand(*runs, -1)).view(*runs, *index.shape)


def ranks(groups: Array) -> tuple[Array, Array]:
    """The place of each item within its group, and the size of each group."""
    counts, order = np.bincount(groups), groups.argsort(kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(groups)) - np.repeat(counts.cumsum() - counts, counts)
    return rank, counts
