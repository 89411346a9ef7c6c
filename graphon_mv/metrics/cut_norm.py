"""The cut norm of a step kernel."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.convert import GraphonLike, as_step_graphon
from graphon_mv.graphons.step import merge_twins
from graphon_mv.metrics.bracket import Bracket
from graphon_mv.metrics.relaxation import Relaxation
from graphon_mv.tensors import plain_torch

#: Up to this many distinct blocks, every set is tried: about a million of them.
EXACT_SIZE = 20

#: The upper bound costs the cube of the size: some minutes here.
MOST_BLOCKS = 16384


class Sets(NamedTuple):
    """S and T, as indices of blocks."""

    rows: Array
    columns: Array


def cut_norm(kernel: GraphonLike) -> Bracket[Sets]:
    """‖A‖□ = max ``|∫∫ A over S × T|``, over sets S and T of labels.

    For an n × n matrix that is the largest absolute sum over a submatrix, divided by n².

    Parameters
    ----------
    kernel
        A graphon in any form, with values of any sign, such as the difference of two.
        A function is replaced by its values on 256 cells a side.

    Returns
    -------
    Bracket
        The sets ``witness.rows`` and ``witness.columns`` attain ``lower``, and ``upper`` is proved
        by semidefinite duality. They are equal for up to 20 distinct blocks, and for a kernel of
        one sign. The same input always gives the same bracket.
    """
    graphon = as_step_graphon(kernel, name="kernel")
    return cut_bracket(graphon.values, graphon.widths)


@plain_torch()
def cut_bracket(values: Array, widths: Array, *, tight: bool = True) -> Bracket[Sets]:
    """`cut_norm` of a finite symmetric float64 array, which is not checked.

    With ``tight=False`` the cost is quadratic in the size, not cubic. ``lower`` is the same, and
    ``upper`` is the larger of ∫∫A⁺ and ∫∫A⁻ unless the norm is known exactly.
    """
    values, widths, block = merge_twins(values, widths)
    require_size(len(widths), "kernel")
    masses = torch.from_numpy(values * widths).mul_(torch.tensor(widths)[:, None])
    least, most = map(float, torch.aminmax(masses))
    if least >= 0 or most <= 0:
        total, everything = abs(float(masses.sum())), np.arange(len(block))
        return Bracket(total, total, Sets(everything, everything))
    scale = max(most, -least)
    masses /= scale
    if len(masses) <= EXACT_SIZE:
        lower, rows, columns = _improve(masses, _best_set(masses))
        upper = lower
    else:
        relaxation = Relaxation(masses)
        lower, rows, columns = _improve(masses, relaxation.rounded_set())
        upper = float(masses.abs().sum() + masses.sum().abs()) / 2
        upper = max(lower, min(upper, relaxation.upper_bound()) if tight else upper)
    witness = Sets(np.flatnonzero(rows[block]), np.flatnonzero(columns[block]))
    return Bracket(lower * scale, upper * scale, witness)


def require_size(blocks: int, name: str) -> None:
    """Refuse a kernel whose cut norm would take too long or too much memory."""
    remedy = "Average it over fewer cells with coarsen()."
    if blocks > MOST_BLOCKS:
        raise ValueError(f"{name} has {blocks} blocks, past the limit of {MOST_BLOCKS}. {remedy}")
    if blocks > 1024:
        checks.require_memory(48 * blocks**2, f"{name}, with {blocks} blocks,", remedy)


def _best_set(masses: Tensor) -> Tensor:
    """The indicator of the best S, by trying all.

    With c the column sums over S, the best T gives (‖c‖₁ + |Σc|)/2. Split S in two halves, and
    that is half an ℓ¹ distance between two short lists of partial sums.
    """
    size, half = len(masses), len(masses) // 2
    extended = torch.cat([masses, masses.sum(dim=1, keepdim=True)], dim=1)
    subsets = (torch.arange(2 ** (size - half))[:, None] >> torch.arange(size - half)) & 1
    first, second = subsets[: 2**half, :half].double(), subsets.double()
    scores = torch.cdist(first @ extended[:half], -second @ extended[half:], p=1)
    i, j = divmod(int(scores.numpy().argmax()), len(second))
    return torch.cat([first[i], second[j]])


def _improve(masses: Tensor, rows: Tensor) -> tuple[float, Array, Array]:
    """Choose the best T for S, and the best S for T, until that gains nothing."""
    rows = rows.double()
    sums = masses @ rows
    sign = 1 if sums.sum() >= 0 else -1
    value = -1.0
    while True:
        columns = (sign * sums > 0).double()
        reached = sign * float(sums @ columns)
        if reached <= value:
            return abs(reached), rows.numpy(), columns.numpy()
        value, rows, sums = reached, columns, masses @ columns
