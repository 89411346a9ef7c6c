"""The cut norm of a step kernel, or of any matrix."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.convert import GraphonLike, as_step_graphon
from graphon_mv.graphons.step import merge_twins, require_dense
from graphon_mv.graphons.symmetry import worst_asymmetry
from graphon_mv.graphons.tables import in_row_order
from graphon_mv.metrics.bracket import Bracket
from graphon_mv.metrics.relaxation import Relaxation
from graphon_mv.tensors import plain_torch

#: Up to this many distinct blocks, every set is tried: about a million of them.
EXACT_SIZE = 20
#: In a rectangle, the sets of its short side times its long side: under a second's work.
_MOST_EXACT_WORK = 2**26

#: The upper bound costs the cube of the size: some minutes here.
MOST_BLOCKS = 16384


class Sets(NamedTuple):
    """S and T, as indices of blocks."""

    rows: Array
    columns: Array


def cut_norm(kernel: GraphonLike) -> Bracket[Sets]:
    """‖A‖□ = max ``|∫∫ A over S × T|``, over sets S and T of labels.

    For an m × n matrix that is the largest absolute sum over a submatrix, divided by mn.

    Parameters
    ----------
    kernel
        A graphon in any form, with values of any sign, such as the difference of two; or a
        rectangular or directed matrix, or a directed graph. A function must be symmetric, and is
        replaced by its values on 256 cells a side.

    Returns
    -------
    Bracket
        The sets ``witness.rows`` and ``witness.columns`` attain ``lower``, and ``upper`` is proved
        by semidefinite duality. They are equal for up to 20 distinct blocks, and for a kernel of
        one sign. The same input always gives the same bracket.
    """
    matrix = _plain_matrix(kernel)
    if matrix is not None and (len(matrix) != len(matrix.T) or worst_asymmetry(matrix)):
        return matrix_bracket(matrix)
    graphon = as_step_graphon(kernel if matrix is None else matrix, name="kernel")
    return cut_bracket(graphon.values, graphon.widths)


def _plain_matrix(kernel: Any) -> Array | None:
    """The finite entries of a matrix whose blocks are equal. None for any other kind of kernel."""
    if checks.is_instance(kernel, "networkx", "DiGraph") and len(kernel):
        import networkx

        require_dense("kernel", len(kernel) ** 2)
        kernel = networkx.to_numpy_array(kernel)
    elif checks.is_instance(kernel, "pandas", "DataFrame"):
        are_vertices = set(map(str, kernel.index)) == set(map(str, kernel.columns))
        kernel = in_row_order(kernel, "kernel") if are_vertices else kernel
    elif isinstance(kernel, list | tuple):
        kernel = checks.real_array("kernel", kernel)
    shape = getattr(kernel, "shape", ())
    is_labelled = checks.is_instance(kernel, "xarray", "DataArray")
    if len(shape) != 2 or 0 in shape or (is_labelled and {"width", "label"} & set(kernel.coords)):
        return None
    require_dense("kernel", math.prod(shape))
    matrix = checks.real_array("kernel", kernel)
    checks.require_finite("kernel", matrix)
    return matrix


@plain_torch()
def cut_bracket(values: Array, widths: Array, *, tight: bool = True) -> Bracket[Sets]:
    """`cut_norm` of a finite symmetric float64 array, which is not checked.

    With ``tight=False`` the cost is quadratic in the size, not cubic. ``lower`` is the same, and
    ``upper`` is the larger of ∫∫A⁺ and ∫∫A⁻ unless the norm is known exactly.
    """
    values, widths, block = merge_twins(values, widths)
    require_size(len(widths), "kernel")
    masses = torch.from_numpy(values * widths).mul_(torch.tensor(widths)[:, None])
    return _bracket(masses, masses, (block, block), tight)


@plain_torch()
def matrix_bracket(values: Array, *, tight: bool = True) -> Bracket[Sets]:
    """`cut_bracket` for an m × n matrix of any shape, on equal blocks."""
    if len(values) > len(values.T):
        norm = matrix_bracket(values.T, tight=tight)
        return Bracket(norm.lower, norm.upper, Sets(*norm.witness[::-1]))
    (rows, heights, row_block), (columns, widths, column_block) = map(_twins, (values, values.T))
    require_size(math.isqrt(len(rows) * len(columns)), "kernel")
    masses = torch.from_numpy(values[np.ix_(rows, columns)] * widths * heights[:, None])
    return _bracket(masses, masses.T, (row_block, column_block), tight)


def _twins(values: Array) -> tuple[Array, Array, Array]:
    """One of each set of equal rows, the share of the rows in that set, and each row's set."""
    distinct = len(np.unique(values[:, 0])) == len(values)
    _, first, block, counts = np.unique(values[:, :1] if distinct else values, True, True, True, 0)
    return first, counts / len(values), block.ravel()


def _bracket(
    masses: Tensor, transposed: Tensor, blocks: tuple[Array, Array], tight: bool
) -> Bracket[Sets]:
    """``transposed`` is a view of ``masses``, or itself if symmetric. Both are rescaled in place.

    ``blocks`` give the place in ``masses`` of each of the caller's rows and columns.
    """
    least, most = map(float, torch.aminmax(masses))
    if least >= 0 or most <= 0:
        total = abs(float(masses.sum()))
        return Bracket(total, total, Sets(*(np.arange(len(block)) for block in blocks)))
    scale = max(most, -least)
    masses /= scale
    if len(masses) <= EXACT_SIZE and 2 ** len(masses) * len(transposed) <= _MOST_EXACT_WORK:
        lower, *sets = _improve(masses, transposed, _best_set(masses))
        upper = lower
    else:
        relaxation = Relaxation(masses, is_symmetric=transposed is masses)
        lower, *sets = _improve(masses, transposed, relaxation.rounded_set())
        upper = float(masses.abs().sum() + masses.sum().abs()) / 2
        upper = max(lower, min(upper, relaxation.upper_bound()) if tight else upper)
    witness = Sets(*(np.flatnonzero(s[block]) for s, block in zip(sets, blocks, strict=True)))
    return Bracket(lower * scale, upper * scale, witness)


def require_size(blocks: int, name: str) -> None:
    """Refuse a kernel whose cut norm would take too long or too much memory."""
    remedy = "Average it over fewer cells with coarsen()."
    if blocks > MOST_BLOCKS:
        raise ValueError(f"{name} has {blocks} blocks, past the limit of {MOST_BLOCKS}. {remedy}")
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


def _improve(masses: Tensor, transposed: Tensor, rows: Tensor) -> tuple[float, Array, Array]:
    """Choose the best T for S, and the best S for T, until that gains nothing."""
    rows = rows.double()
    sums = transposed @ rows
    sign = 1 if sums.sum() >= 0 else -1
    value = -1.0
    while True:
        columns = (sign * sums > 0).double()
        reached = sign * float(sums @ columns)
        if reached <= value:
            return abs(reached), rows.numpy(), columns.numpy()
        value, rows = reached, (sign * (masses @ columns) > 0).double()
        sums = transposed @ rows
