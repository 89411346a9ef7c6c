"""Biases of order 1/n that come from rounding: of labels to a grid, and of times to iterates.

Their shape and sign jump about with n, so a test for a floor must not mistake them for one.
"""

from contextlib import suppress
from functools import cache, partial

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.convert import as_step_graphon
from graphon_mv.graphons.laws import Law, Tabulated
from graphon_mv.graphons.step import StepGraphon, block_of, block_widths, midpoints
from graphon_mv.studies.common.algorithm import Pnsgd, UserAlgorithm
from graphon_mv.studies.common.estimates import BLOCKS, block_means
from graphon_mv.studies.common.interpolation import resampled
from graphon_mv.studies.common.reference import Reference, mean_start, roughly, solve_limit

#: A start with more blocks costs too much to solve again for each size.
_FEW_BLOCKS = 16


def at_grid_labels(kernel: StepGraphon, n: int, start: Law) -> StepGraphon:
    """Γ((i + ½)/n, (j + ½)/n), whose blocks end where those of an n×n matrix do."""
    if start.widths is None and kernel.has_equal_blocks and kernel.size > n:
        return resampled(kernel, n)  # Its cells stand for a function, so a label lies between them.
    return as_step_graphon(kernel, n)


def rounding_shifts(algorithm: Pnsgd | UserAlgorithm, sizes: list[int]) -> Array:
    """Block means of what rounding adds to Γ at the labels, of shape (n, time, 8, 8).

    On a grid, a start's blocks have widths that are multiples of 1/n. The limit with those widths,
    at the times of the iterates, is compared with the true one. That owes nothing to the claim
    under test. The shifts are left at 0 unless the start has a few blocks.
    """
    problem, times = roughly(algorithm.problem, algorithm.times), algorithm.times
    shifts, widths = np.zeros((len(sizes), len(times), BLOCKS, BLOCKS)), problem.initial.widths
    if widths is None or len(widths) > _FEW_BLOCKS or not algorithm.on_grid:
        return shifts

    def solve(start: Law, at: Array) -> Array:
        model = problem.replace(initial=start)
        distinct, index = np.unique(at, return_inverse=True)
        tolerance = problem.width / (8 * sizes[-1])
        limit = solve_limit(model, distinct, resolution=None, tolerance=tolerance, rng=0)
        return limit["gamma"].to_numpy()[index]

    true = cache(partial(solve, problem.initial, times))
    for k, n in enumerate(sizes):
        labels, lags = midpoints(block_widths(None, n)), algorithm.passing_lags(n)
        kept, counts = np.unique(block_of(widths, labels), return_counts=True)
        if len(kept) == len(widths) and np.allclose(counts / n, widths) and not lags.any():
            continue
        cells, centres = Cells(counts / n), midpoints(widths)[kept]
        atoms = problem.initial.atoms(centres[cells.upper[0]], centres[cells.upper[1]], 1)
        with suppress(ValueError):  # Where no engine can, `rounding_bias` still allows for it.
            shift = solve(Tabulated(cells, *atoms), times - lags) - true()[:, kept][:, :, kept]
            shifts[k] = block_means(shift, cells.widths)
    return shifts


def rounding_bias(
    algorithm: Pnsgd | UserAlgorithm, reference: Reference, sizes: list[int]
) -> Array:
    """The size of the bias that rounding may leave at each n, even against `at_grid_labels`.

    The mass that the grid misplaces still acts on all entries through the mean field. And W(t)
    stands still from its last iterate, while Γ moves on.
    """
    start, first = algorithm.problem.initial, reference.kernels[0]
    initial = mean_start(start, first.widths if start.widths is None else start.widths)
    kernels = [initial, *reference.kernels]
    blocks = np.array([_blocks(kernel) for kernel in kernels])
    spans = np.diff(algorithm.times, prepend=0)
    moves = np.sqrt((np.diff(blocks, axis=0) ** 2).mean(axis=(1, 2)))
    speeds = moves / np.where(spans > 0, spans, np.inf)
    biases = np.array([(speeds * algorithm.passing_lags(n)).max() for n in sizes])
    for k, n in enumerate(sizes if algorithm.on_grid else []):
        if start.widths is not None or n < first.size:
            seen = np.array([_blocks(at_grid_labels(kernel, n, start)) for kernel in kernels])
            biases[k] += np.abs(seen - blocks).mean(axis=(1, 2)).max()
    return biases


def _blocks(kernel: StepGraphon) -> Array:
    return block_means(kernel.values, kernel.widths)
