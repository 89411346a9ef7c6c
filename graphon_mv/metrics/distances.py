"""Distances between graphons, over all relabellings."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.convert import GraphonLike, as_step_graphon
from graphon_mv.graphons.step import StepGraphon, merge_twins
from graphon_mv.metrics import lower_bounds
from graphon_mv.metrics.alignment import Alignment, monotone_coupling, split_rows
from graphon_mv.metrics.bracket import Bracket
from graphon_mv.metrics.cut_norm import MOST_BLOCKS, cut_bracket
from graphon_mv.metrics.isomorphism import find_isomorphism
from graphon_mv.metrics.norms import l2_norm
from graphon_mv.metrics.search import best_permutations, good_couplings
from graphon_mv.tensors import plain_torch

LowerBounds: TypeAlias = Sequence[Callable[[StepGraphon, StepGraphon], float]]

#: The most pairs of blocks that the search takes on.
MOST_PAIRS = 4096**2


@plain_torch()
def cut_distance(a: GraphonLike, b: GraphonLike) -> Bracket[Alignment]:
    """δ□(A, B) = inf ‖A^φ - B^ψ‖□, over measure-preserving relabellings φ and ψ.

    Parameters
    ----------
    a, b
        Graphons in any form and of any two sizes. A function is replaced by its values on 256
        cells a side.

    Returns
    -------
    Bracket
        ``upper`` bounds the cut norm of the difference under the alignment ``witness``, the best
        that a search found. ``lower`` is a theorem, from degrees, cycle densities and cut norms.
        The same input always gives the same bracket.
    """
    bounds = lower_bounds.degree_bound, lower_bounds.norm_bound, lower_bounds.counting_bound
    return _distance(a, b, _aligned_cut_norm, bounds)


@plain_torch()
def delta2(a: GraphonLike, b: GraphonLike) -> Bracket[Alignment]:
    """δ₂(A, B) = inf ‖A^φ - B^ψ‖₂, over measure-preserving relabellings. It is not squared.

    The arguments are those of `cut_distance`.

    Returns
    -------
    Bracket
        The alignment ``witness`` attains ``upper``. ``lower`` is a theorem, from the spectra and
        from the laws of the values, overall and in each row.
    """
    bounds = lower_bounds.value_bound, lower_bounds.spectral_bound, lower_bounds.profile_bound
    return _distance(a, b, _aligned_l2_norm, bounds)


def _distance(
    a: GraphonLike,
    b: GraphonLike,
    norm: Callable[[StepGraphon, StepGraphon, Alignment, float], float],
    bounds: LowerBounds,
) -> Bracket[Alignment]:
    """``norm`` is an upper bound under one alignment, and may be loose if it is not the best."""
    first, second = as_step_graphon(a, name="a"), as_step_graphon(b, name="b")
    _require_size(first.size, second.size)
    first, second, scale = _standardised(first, second)
    # Searching in a fixed order gives (a, b) and (b, a) the same alignments.
    if _sort_key(first) <= _sort_key(second):
        couplings, lower = _search(first, second, bounds)
    else:
        couplings, lower = _search(second, first, bounds)
        couplings = [coupling.T for coupling in couplings]
    upper, best = np.inf, couplings[0]
    for k, coupling in enumerate(couplings):
        if upper > lower and not any(np.array_equal(coupling, seen) for seen in couplings[:k]):
            value = norm(first, second, Alignment.of(coupling), upper)
            upper, best = (value, coupling) if value < upper else (upper, best)
    return Bracket(min(lower, upper) * scale, upper * scale, Alignment.of(best))


def _search(a: StepGraphon, b: StepGraphon, bounds: LowerBounds) -> tuple[list[Array], float]:
    """Couplings worth trying, and the best lower bound. Blocks with equal rows count as one."""
    (small_a, group_a), (small_b, group_b) = _merged(a), _merged(b)

    def on_blocks(coupling: Array) -> Array:
        return split_rows(split_rows(coupling.T, b.widths, group_b).T, a.widths, group_a)

    as_given = monotone_coupling(a.widths, b.widths)
    order = find_isomorphism(small_a, small_b)
    if order is not None:
        copy = monotone_coupling(small_a.widths, small_b.widths[order])[:, np.argsort(order)]
        return [on_blocks(copy), as_given], 0.0
    found = [*map(on_blocks, good_couplings(small_a, small_b)), *best_permutations(a, b), as_given]
    return found, max(bound(small_a, small_b) for bound in bounds)


def _aligned_cut_norm(a: StepGraphon, b: StepGraphon, pieces: Alignment, to_beat: float) -> float:
    if not _is_sparse(pieces, a, b):
        return _aligned_l2_norm(a, b, pieces, to_beat)  # ‖·‖□ ≤ ‖·‖₂
    gap = _difference(a, b, pieces)
    rough = cut_bracket(gap, pieces.widths, tight=False)
    if rough.lower == rough.upper or rough.lower >= to_beat:
        return rough.upper
    return cut_bracket(gap, pieces.widths).upper


def _aligned_l2_norm(a: StepGraphon, b: StepGraphon, pieces: Alignment, to_beat: float) -> float:
    if _is_sparse(pieces, a, b):
        return l2_norm(_difference(a, b, pieces), pieces.widths)
    coupling = torch.zeros(a.size, b.size, dtype=torch.float64)
    coupling[pieces.first, pieces.second] = torch.from_numpy(pieces.widths)
    overlap = float((torch.tensor(a.values) @ coupling @ torch.tensor(b.values) * coupling).sum())
    squares = l2_norm(a.values, a.widths) ** 2 + l2_norm(b.values, b.widths) ** 2
    # The allowance covers the cancellation, so that this stays an upper bound near 0.
    return max(squares * (1 + 1e-13) - 2 * overlap, 0) ** 0.5


def _difference(a: StepGraphon, b: StepGraphon, pieces: Alignment) -> Array:
    i, j = pieces.first, pieces.second
    return a.values[i][:, i] - b.values[j][:, j]


def _is_sparse(pieces: Alignment, a: StepGraphon, b: StepGraphon) -> bool:
    """Whether the difference under this alignment is small enough to write out."""
    return len(pieces.widths) <= a.size + b.size + 256


def _standardised(a: StepGraphon, b: StepGraphon) -> tuple[StepGraphon, StepGraphon, float]:
    """The pair shifted and scaled, without rounding, to values of order 1; and the scale."""
    low, high = min(a.values.min(), b.values.min()), max(a.values.max(), b.values.max())
    shift = low if abs(low) > 16 * (high - low) else 0
    scale = float(np.ldexp(1.0, np.frexp(max(high - shift, shift - low))[1] - 1))
    first, second = (StepGraphon((side.values - shift) / scale, side.widths) for side in (a, b))
    return first, second, scale


def _merged(kernel: StepGraphon) -> tuple[StepGraphon, Array]:
    values, widths, group = merge_twins(kernel.values, kernel.widths)
    return StepGraphon(values, widths), group


def _sort_key(kernel: StepGraphon) -> tuple[int, bytes, bytes]:
    return kernel.size, kernel.values.tobytes(), kernel.widths.tobytes()


def _require_size(m: int, n: int) -> None:
    remedy = "Order the larger by vertex_order() and average it with coarsen()."
    if m * n > MOST_PAIRS or m + n > MOST_BLOCKS:
        raise ValueError(
            f"a and b have {m} and {n} blocks, past the limits of 4096² pairs and "
            f"{MOST_BLOCKS} in all. {remedy}"
        )
    checks.require_memory(80 * (m + n) ** 2, f"aligning a and b, of {m} and {n} blocks,", remedy)
