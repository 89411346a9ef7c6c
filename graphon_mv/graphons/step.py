"""Step graphons: symmetric kernels that are constant on blocks."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from graphon_mv import parameters
from graphon_mv.checks import ROUNDING, Array, real_array, require_finite, require_memory
from graphon_mv.errors import UnsuitableCellsError
from graphon_mv.graphons.symmetry import worst_asymmetry
from graphon_mv.graphons.tables import for_each_row, in_row_order, widths_of

if TYPE_CHECKING:
    from torch import Tensor

#: Block boundaries closer than this are the same boundary.
_SAME_EDGE = 1e-12


@dataclass(frozen=True, eq=False, init=False, repr=False)
class StepGraphon:
    """The kernel W(x, y) = ``values[i, j]`` for x in block i and y in block j.

    Parameters
    ----------
    values : array of shape (m, m)
        Symmetric and finite. The diagonal counts.
    widths : array of shape (m,), optional
        Positive lengths of the blocks, with sum 1. By default equal, or those that a kernel
        from a result carries.
    name : str
        What to call ``values`` in an error.

    Notes
    -----
    Autograd reaches tensors among ``values`` and ``widths`` from an objective's value, and from
    `differentiable_limit`. A `Problem` that starts here reads their present values.
    """

    values: Array
    widths: Array
    #: If it depends on parameters: the values and sizes as given, or the function that lost them.
    sources: tuple[Any, Any] | str | None = None

    def __init__(self, values: Any, widths: Any = None, *, name: str = "values") -> None:
        widths = widths_of(values, name) if widths is None else widths
        widths = for_each_row(widths, values, "widths")
        matrix = symmetric_matrix(name, values)
        for field, array in ("values", matrix), ("widths", block_widths(widths, len(matrix))):
            array.flags.writeable = False
            object.__setattr__(self, field, array)
        self.made_from(values, widths)

    def made_from(self, values: Any, sizes: Any) -> "StepGraphon":
        """Itself, with its values and the proportions of its widths kept if they are parameters."""
        if any(held := [parameters.held_by(part) for part in (values, sizes)]):
            sources = values if held[0] else self.values, sizes if held[1] else self.widths
            object.__setattr__(self, "sources", sources)
        return self

    def derived_from(self, graphon: Any, function: str) -> "StepGraphon":
        """Itself, `cut_off_by` ``function`` if ``graphon`` holds parameters."""
        return self.cut_off_by(function) if getattr(graphon, "sources", None) else self

    def cut_off_by(self, function: str) -> "StepGraphon":
        """Itself, with a note that autograd cannot pass ``function``."""
        object.__setattr__(self, "sources", function)
        return self

    def present(self) -> "StepGraphon":
        """The graphon for the values that its parameters have now."""
        if not isinstance(self.sources, tuple):
            return self
        values, sizes = self.sources[0], real_array("widths", self.sources[1], decimal=True)
        return StepGraphon(values, sizes / sizes.sum(), name="initial").made_from(*self.sources)

    def tensors(self) -> tuple["Tensor", "Tensor"]:
        """The values and the widths, which autograd follows to the parameters."""
        if isinstance(self.sources, str):
            raise ValueError(
                f"A graphon that requires grad went through {self.sources}(), which autograd "
                "cannot follow. Compute its values with torch, or detach them first."
            )
        values, sizes = map(parameters.as_tensor, self.sources or (self.values, self.widths))
        parts = (self.values, (values + values.T) / 2), (self.widths, sizes / sizes.sum())
        values, widths = (parameters.as_tensor(own) + (new - new.detach()) for own, new in parts)
        return values, widths

    @property
    def size(self) -> int:
        """The number of blocks."""
        return len(self.widths)

    @property
    def edges(self) -> Array:
        """The m + 1 boundaries of the blocks, from 0 to 1."""
        return block_edges(self.widths)

    @property
    def has_equal_blocks(self) -> bool:
        """Whether this is the step kernel of a plain matrix."""
        return are_equal(self.widths)

    def __call__(self, x: Any, y: Any) -> Array:
        """W at labels in [0, 1], which broadcast together."""
        x, y = check_labels("x", x), check_labels("y", y)
        return self.values[block_of(self.widths, x), block_of(self.widths, y)]

    def __repr__(self) -> str:
        if self.size > 4:
            return f"StepGraphon(<{self.size} blocks, mean {self.mean():.6g}>)"
        widths = "" if self.has_equal_blocks else f", widths={self.widths.tolist()}"
        return f"StepGraphon({self.values.tolist()}{widths})"

    def mean(self) -> float:
        """∫∫W, the edge density."""
        return float(self.degrees() @ self.widths)

    def degrees(self) -> Array:
        """∫W(x, y) dy for x in each block."""
        return np.einsum("ij,j->i", self.values, self.widths)  # Not BLAS, whose threads would wake.

    def permuted(self, order: Any) -> "StepGraphon":
        """The same unlabelled graphon, with block ``order[k]`` in place k."""
        order = np.asarray(order)
        if order.dtype.kind not in "iu" or not np.array_equal(np.sort(order), range(self.size)):
            raise ValueError(f"order must be a permutation of 0, …, {self.size - 1}, got {order}.")
        moved = StepGraphon(self.values[np.ix_(order, order)], self.widths[order])
        return moved.derived_from(self, "permuted")


def symmetric_matrix(name: str, value: Any) -> Array:
    """A finite symmetric float64 copy of ``value``. Asymmetry at rounding level is averaged out."""
    if len(getattr(value, "shape", ())) == 2:  # A sparse matrix may be too large to make dense.
        require_dense(name, math.prod(value.shape))
    matrix = real_array(name, in_row_order(value, name))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        remedy = " Pick one of the stack, such as its last." if matrix.ndim > 2 else ""
        raise ValueError(f"{name} must be a square matrix, got shape {matrix.shape}.{remedy}")
    require_finite(name, matrix)
    if np.array_equal(matrix, matrix.T):
        return matrix
    if where := worst_asymmetry(matrix):
        i, j = where
        raise ValueError(
            f"{name} is not symmetric: [{i}, {j}] is {matrix[i, j]:.9g} but [{j}, {i}] is "
            f"{matrix[j, i]:.9g}. Pass (A + A.T) / 2 if that is what you mean."
        )
    return (matrix + matrix.T) / 2


def require_dense(name: str, entries: int) -> None:
    """Refuse a matrix that memory cannot hold, with the copies that checking it takes."""
    request = f"{name}, as a dense array of {entries:,} entries,"
    require_memory(32 * entries, request, "Use fewer vertices.")


def block_widths(widths: Any, size: int) -> Array:
    """``size`` positive lengths with sum 1; equal ones if ``widths`` is None."""
    if widths is None:
        return np.full(size, 1 / size)
    lengths = real_array("widths", widths, decimal=True)
    if lengths.shape != (size,):
        raise ValueError(f"widths must have one length for each of {size} blocks, got {lengths}.")
    if not (lengths > 0).all() or abs(lengths.sum() - 1) > 2 * ROUNDING:
        raise ValueError(
            f"widths must be positive with sum 1, got {lengths} with sum {lengths.sum():.9g}. "
            "Drop empty blocks, and divide sizes by their sum."
        )
    return np.full(size, 1 / size) if are_equal(lengths) else lengths / lengths.sum()


def are_equal(widths: Array) -> bool:
    """Whether all blocks have the same width."""
    return bool(np.ptp(widths) < _SAME_EDGE)


def block_edges(widths: Array) -> Array:
    """The boundaries of consecutive blocks, from 0 to 1."""
    if are_equal(widths):
        return np.arange(len(widths) + 1) / len(widths)
    return np.concatenate([[0], np.cumsum(widths[:-1]), [1]])


def midpoints(widths: Array) -> Array:
    """The centre of each block."""
    edges = block_edges(widths)
    return (edges[:-1] + edges[1:]) / 2


def grid_labels(size: int) -> Array:
    """The midpoints (i + ½)/n of ``size`` equal blocks."""
    return midpoints(block_widths(None, size))


def check_labels(name: str, labels: Any) -> Array:
    """Labels as an array, refused if they leave [0, 1] by more than rounding."""
    places = real_array(name, labels)
    if places.size and not -ROUNDING <= places.min() <= places.max() <= 1 + ROUNDING:
        raise ValueError(
            f"{name} must lie in [0, 1], got values from {places.min():g} to {places.max():g}. "
            "Vertex i of n has the label (i + 0.5) / n."
        )
    return places


def block_of(widths: Array, labels: Any) -> Array:
    """The block that holds each label. A boundary belongs to the block on its right."""
    slack = np.minimum(_SAME_EDGE, widths[:-1] / 4)  # It must not swallow a thin block.
    return np.searchsorted(block_edges(widths)[1:-1] - slack, labels, side="right")


def common_refinement(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """The widths of the coarsest partition that refines two, and each piece's block in both."""
    edges = np.union1d(block_edges(first), block_edges(second))
    widths = np.diff(edges[np.diff(edges, prepend=-1) > _SAME_EDGE])
    centres = midpoints(widths)
    return widths, block_of(first, centres), block_of(second, centres)


def difference(first: StepGraphon, second: StepGraphon) -> tuple[Array, Array]:
    """The values and widths of ``first - second``, on the common refinement of their blocks."""
    if np.array_equal(first.widths, second.widths):
        return first.values - second.values, first.widths
    widths, i, j = common_refinement(first.widths, second.widths)
    return first.values[i][:, i] - second.values[j][:, j], widths


def merge_twins(values: Array, widths: Array) -> tuple[Array, Array, Array]:
    """Join blocks with equal rows: the new values and widths, and where each old block went."""
    if len(np.unique(values[0])) == len(values):
        return values, widths, np.arange(len(values))
    seen: dict[bytes, int] = {}
    # Adding 0.0 gives -0.0 the bytes of 0.0.
    block = np.array([seen.setdefault((row + 0.0).tobytes(), len(seen)) for row in values])
    if len(seen) == len(values):
        return values, widths, block
    kept = np.unique(block, return_index=True)[1]
    return values[np.ix_(kept, kept)], np.bincount(block, widths), block


def equal_refinement(widths: Array, user: str, most: int = 1024) -> Array:
    """The block of each of the fewest equal cells that refine ``widths`` exactly.

    ``user`` names the function that needs equal cells, for the error when ``most`` are too few.
    """
    if are_equal(widths):
        return np.arange(len(widths))
    shares = np.arange(1, most + 1)[:, None] * widths
    exact = (np.abs(shares - shares.round()) < 1e-9).all(axis=1) & (shares > 0.5).all(axis=1)
    if not exact.any():
        raise UnsuitableCellsError(
            f"{user} needs equal cells, and no grid of up to {most} refines widths={widths}.",
            "Pass resolution= to work on an equal grid.",
        )
    return np.repeat(np.arange(len(widths)), shares[exact.argmax()].round().astype(int))
