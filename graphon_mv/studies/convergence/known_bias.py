"""Biases that are known to vanish as n grows: from rounding, and from clipping.

Each is the difference between two limits whose problems tend to each other. So it owes nothing to
the claim under test, and subtracting it, however roughly it is known, cannot change a floor.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.errors import RefusalError
from graphon_mv.finite.pnsgd import pnsgd
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Tabulated
from graphon_mv.graphons.step import StepGraphon, block_of, block_widths, grid_labels, midpoints
from graphon_mv.limit.calls.solve import solve_block_model
from graphon_mv.problem import Problem
from graphon_mv.stepping.noise.laws import NOISE_LAWS
from graphon_mv.studies.common.algorithm import Algorithm, Pnsgd
from graphon_mv.studies.common.estimates import BLOCKS, block_means, small_floor
from graphon_mv.studies.common.reference import Reference, small_resolution

#: These limits are solved on at most this many cells a side: two for each block of a bias.
_RESOLUTION = 2 * BLOCKS
#: Noise that spreads an entry over less than this share of the box is slow to solve for, and
#: changes these biases little.
_FAINT = 0.05
#: Clipping's bias is measured on matrices of this size, in batches of so many pairs, until its
#: error is a sixth of `small_floor`. The most batches cost a few seconds.
_PAIR_SIZE, _PAIRS, _MOST_BATCHES = 32, 16, 12


def clipping_shifts(algorithm: Algorithm, sizes: list[int]) -> Array | None:
    """Block means of what clipping adds to Γ at each size, of shape (n, time, 8, 8).

    Clipping acts like reflection in a wider box. Where the widening is not known, it is that of
    Gaussian steps of 1/n, and `fitted_share` scales it. The shift is None if the step does not
    vanish, the noise is faint or depends on the entry, or no engine can solve in that box.
    """
    problem, times, widening = algorithm.problem, algorithm.times, algorithm.passing_widening
    n, roots = sizes[-1], np.sqrt(algorithm.relative_steps)[:, None, None, None]
    if problem is None or not algorithm.step_vanishes:
        return None
    if problem.diffusion.depends_on_entry and widening != 0:
        return None
    if np.isnan(widening):
        middle = torch.full(
            (1, BLOCKS, BLOCKS), sum(problem.box) / 2, dtype=torch.float64, device="cpu"
        )
        sigma = float(problem.diffusion(times[-1] / 2, middle).mean())
        widening = NOISE_LAWS["gaussian"].overshoot * sigma / np.sqrt(n)
    if not widening:
        return np.zeros((len(sizes), len(times), BLOCKS, BLOCKS))
    if _is_faint(problem, times):
        return None
    # The shift is about half the widening, so this gets it to a few percent.
    (lo, hi), tolerance = problem.box, max(widening / 50, 5e-5 * problem.width)
    try:
        wider = problem.replace(box=(lo - widening, hi + widening))
        (moved, widths), (true, _) = (_solve(p, times, tolerance) for p in (wider, problem))
    except RefusalError:
        return None
    return roots * block_means(moved - true, widths)


def measured_clipping(algorithm: Pnsgd) -> tuple[Array, float]:
    """`clipping_shifts` for noise that depends on the entry, and their largest standard error.

    Such noise widens each wall by its own amount, and where it vanishes clipping's bias can fall
    like any small power of τ. So the shift is measured: clipped less reflected runs on small
    matrices, with each size's steps and the same noise.
    """
    problem, widths = algorithm.problem, block_widths(None, _PAIR_SIZE)
    noise = algorithm.options.get("noise", "gaussian")
    goal = problem.width * small_floor(max(algorithm.steps)) / 6
    run = partial(pnsgd, problem, algorithm.times, n=_PAIR_SIZE, replicas=_PAIRS, noise=noise)
    shifts, errors = [], []
    for n, step in algorithm.steps.items():
        pairs: list[Array] = []
        for seed in range(n * _MOST_BATCHES, (n + 1) * _MOST_BATCHES):
            clipped, reflected = (
                run(step=step, scheme=scheme, rng=seed)["weights"].to_numpy()
                for scheme in ("projection", "mirror")
            )
            pairs.extend(block_means(clipped - reflected, widths))
            error = math.sqrt(np.var(pairs, axis=0, ddof=1).mean(axis=(1, 2)).max() / len(pairs))
            if error <= goal:
                break
        shifts.append(np.mean(pairs, axis=0))
        errors.append(error)
    return np.array(shifts), max(errors)


def fitted_share(runs: list[Array], shift: Array, sizes: Array, steps: Array) -> float:
    """The multiple of ``shift``·√``steps`` in the runs, fitted beside a floor and a term in 1/n.

    That fit is noisy, so it starts from a prior of 1 ± ½.
    """
    if len(runs[0]) == 1 or not shift.any():
        return 0.0
    along = [(own * shift).sum(axis=(1, 2, 3)) / (shift**2).sum() for own in runs]
    errors = np.array([max(a.std(ddof=1) / len(a) ** 0.5, 1e-3) for a in along] + [1 / 2])
    design = np.vstack([np.column_stack([steps**0.5, sizes**0, sizes[-1] / sizes]), [1, 0, 0]])
    seen = np.array([a.mean() for a in along] + [1])
    return float(np.linalg.lstsq(design / errors[:, None], seen / errors, rcond=None)[0][0])


def rounding_shifts(algorithm: Algorithm, sizes: list[int]) -> Array:
    """Block means of what rounding adds to Γ at the labels, of shape (n, time, 8, 8).

    W(t) dates from its last iterate, and on a grid a start's blocks have widths that are multiples
    of 1/n. Both biases are of order 1/n, but jump about with n, so no fit could follow them.
    """
    problem, times = algorithm.problem, algorithm.times
    shifts = np.zeros((len(sizes), len(times), BLOCKS, BLOCKS))
    if problem is None:
        return shifts
    problem = problem.replace(sigma=0) if _is_faint(problem, times) else problem
    start = problem.initial
    widths = start.widths if algorithm.on_grid else None
    tolerance = problem.width / (32 * sizes[-1])
    true = cache(lambda: _solve(problem, times, tolerance)[0])
    for k, n in enumerate(sizes):
        model, lags = problem, algorithm.passing_lags(n)
        kept: Array | slice = slice(None)
        if widths is not None and len(widths) <= _RESOLUTION:
            labels = grid_labels(n)
            kept, counts = np.unique(block_of(widths, labels), return_counts=True)
            if len(counts) < len(widths) or not np.allclose(counts / n, widths):
                cells, centres = Cells(counts / n), midpoints(widths)[kept]
                atoms = start.atoms(centres[cells.upper[0]], centres[cells.upper[1]], 16)
                model = problem.replace(initial=Tabulated(cells, *atoms))
        if model is not problem or lags.any():
            with suppress(RefusalError):  # A user's claim can be tested even so.
                moved, own = _solve(model, times - lags, tolerance)
                shifts[k] = block_means(moved - true()[:, kept][:, :, kept], own)
    return shifts


def rounding_bias(algorithm: Algorithm, reference: Reference, sizes: list[int]) -> float:
    """The bias at the largest size from the rounding of labels that `rounding_shifts` leaves in.

    The mass that the grid misplaces acts on all entries through the mean field. The worst size
    counts, scaled like 1/n, since one that happens to round well is compared with the others.
    """
    problem = algorithm.problem
    widths = None if problem is None else problem.initial.widths
    if not algorithm.on_grid or (widths is not None and len(widths) <= _RESOLUTION):
        return 0.0
    has_blocks = not reference.are_samples if problem is None else widths is not None
    blocks = _blocks(reference.kernels)
    misplaced = [
        n * np.abs(_blocks(reference.at_labels(n)) - blocks).mean(axis=(1, 2)).max()
        for n in sizes
        if has_blocks or n < reference.kernels[0].size
    ]
    return float(max(misplaced, default=0) / sizes[-1])


def _is_faint(problem: Problem, times: Array) -> bool:
    sigma = problem.diffusion.constant
    return sigma is not None and sigma * np.sqrt(times[-1]) <= _FAINT * problem.width


def _solve(problem: Problem, times: Array, tolerance: float) -> tuple[Array, Array]:
    """Γ on a few cells at ``times``, which may repeat, and the widths of those cells."""
    distinct, index = np.unique(times, return_inverse=True)
    resolution = small_resolution(problem, _RESOLUTION)
    limit = solve_block_model(problem, distinct, resolution=resolution, tolerance=tolerance, rng=0)
    return limit["gamma"].to_numpy()[index], limit["width"].to_numpy()


def _blocks(kernels: Iterable[StepGraphon]) -> Array:
    return np.array([block_means(kernel.values, kernel.widths) for kernel in kernels])
