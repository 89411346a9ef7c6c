"""How fast small perturbations of a state at rest grow, and what they look like."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import CallError, RefusalError
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_widths
from graphon_mv.limit.calls.arguments import FINE_TOLERANCE
from graphon_mv.limit.labels.averaging import start_on
from graphon_mv.limit.labels.grids import reads_labels
from graphon_mv.limit.probe.refusals import refuse_along_path, refuse_hidden_entrywise_terms
from graphon_mv.limit.request import Request
from graphon_mv.problem import DEFAULT_RESOLUTION, Problem
from graphon_mv.response.rest import (
    FINEST,
    NEAR,
    Rest,
    moments_of,
    newton,
    polish,
    require_steady,
    to_tolerance,
)
from graphon_mv.response.spectrum import KINDS, NEUTRAL, Spectrum
from graphon_mv.results.datasets import grid_coordinates
from graphon_mv.results.provenance import provenance
from graphon_mv.tensors import plain_torch


@plain_torch()
def stability(
    problem: Problem,
    rest: Any,
    *,
    count: int = 3,
    resolution: int | None = None,
    tolerance: float = FINE_TOLERANCE,
) -> xr.Dataset:
    """The leading growth rates λ of a state at rest: a small δΓ = ``mode`` grows like exp(λt).

    They are the eigenvalues of the linearised Fokker-Planck equation over all perturbations of
    the laws, those that split a block included.

    Parameters
    ----------
    problem : Problem
        Its drift and its σ > 0 must not depend on the time. Its start is not used.
    rest
        A result of `stationary`, a limit that has come to rest, a point of `continuation`, or Γ as
        a graphon in any form. It must be within 0.002 of the box, beyond its own error, of a state
        at rest, which Newton's method then finds.
    count : int
        How many rates to give.
    resolution : int, optional
        Equal cells a side, in place of the blocks of ``rest``. A function gets 32.
    tolerance : float
        The error allowed in a rate, relative to it where it is above 1.

    Returns
    -------
    xarray.Dataset
        Over ``rank``, from the fastest growth down: ``growth_rate``, its ``growth_rate_error``,
        ``frequency``, and the ``kind`` of mode. ``mode`` and the polished ``gamma`` are kernels on
        the blocks of ``rest``, each cut in two. An oscillation goes as exp(λt)·(``mode``·cos ωt +
        ``mode_sine``·sin ωt). ``stable`` says that no mode grows.
    """
    require_steady(problem, "stability")
    count = checks.count("count", count)
    if checks.positive("tolerance", tolerance) < FINEST:
        raise ValueError(f"tolerance={tolerance} is finer than rounding allows. Use {FINEST:g}.")
    refuse_hidden_entrywise_terms(problem, horizon=1)
    is_labelled = reads_labels(problem, Request(np.ones(1), tolerance, 0, problem.observed))
    try:
        at_rest = problem.replace(initial=_without_extras(rest))
        own = at_rest.cells().size
        is_result = isinstance(rest, xr.Dataset)
        if resolution is None and is_labelled and not is_result and own < DEFAULT_RESOLUTION:
            resolution = own * -(-DEFAULT_RESOLUTION // own)
        start = start_on(at_rest, resolution)
        cells, law, moments = start.cells, at_rest.initial, moments_of(problem, start)
    except (TypeError, ValueError) as error:
        error.add_note("Here, initial is the argument rest.")
        raise
    refuse_along_path(at_rest, cells, np.ones(1), moments[:1].numpy())

    reach = NEAR + 4 * (law.error + law.label_error * is_labelled) / problem.width
    if (found := polish(problem, cells, moments, tolerance, reach, not is_labelled)) is None:
        raise ValueError(
            f"rest is not at rest: {problem} has no state at rest within "
            f"{reach * problem.width:.2g} of it. Pass stationary(problem), or a later limit."
        )

    def finer(coarse: Spectrum) -> Spectrum | None:
        state = newton(coarse.state.with_unknowns(coarse.state.unknowns, 1))
        return state and Spectrum(state, count)

    def gap(coarse: Spectrum, fine: Spectrum) -> float:
        return float((fine.gaps(coarse, count) / np.abs(fine.leading(count).values).clip(1)).max())

    coarse, fine, *_ = to_tolerance(Spectrum(found.state, count), finer, gap, tolerance)
    errors = fine.gaps(coarse, count)
    is_grid = is_labelled or law.label_error or law.widths is None
    attrs = provenance(
        "stability",
        problem,
        count=count,
        tolerance=tolerance,
        estimated_error=errors.max(),
        label_error=_label_error(fine, cells, moments, not is_labelled, count) if is_grid else 0.0,
    )
    return _dataset(fine, Rest(fine.state, found.block), cells, errors, attrs)


def _without_extras(rest: Any) -> Any:
    """Γ of a Dataset that has no law, such as a point of a branch."""
    has_only_gamma = isinstance(rest, xr.Dataset) and "gamma" in rest and "law_value" not in rest
    return rest["gamma"] if has_only_gamma else rest


def _label_error(fine: Spectrum, cells: Cells, moments: Tensor, merge: bool, count: int) -> float:
    """How far the rates move on two grids of about half the size, which put the edges elsewhere."""
    state, gaps = fine.state, []
    for size in {max(cells.size // 2, 1), cells.size // 2 + 1} - {cells.size}:
        fewer = Cells(block_widths(None, size))
        gaps.append(math.inf)
        with suppress(RefusalError, CallError):
            sampled = moments[:, cells.at(*fewer.labels)]
            if other := polish(state.problem, fewer, sampled, state.tolerance, 1, merge):
                gaps[-1] = fine.gaps(Spectrum(other.state, count), count).max()
    return float(max(gaps, default=math.inf))


def _dataset(
    spectrum: Spectrum, rest: Rest, cells: Cells, errors: Array, attrs: dict[str, Any]
) -> xr.Dataset:
    rates = spectrum.leading(len(errors))
    halves, widths = Rest(rest.state, rest.block.repeat(2)), cells.widths.repeat(2) / 2
    modes = np.stack([_mode(spectrum, halves, widths, *each) for each in zip(*rates, strict=True)])
    frequencies, kernels = rates.values.imag * (rates.values.imag > NEUTRAL), ("rank", "x", "y")
    variables = {
        "growth_rate": ("rank", rates.values.real),
        "growth_rate_error": ("rank", errors),
        "frequency": ("rank", frequencies),
        "kind": ("rank", np.array(KINDS)[rates.kinds]),
        "mode": (kernels, modes.real),
        "mode_sine": (kernels, -modes.imag * (frequencies > 0)[:, None, None]),
        "gamma": (kernels[1:], halves.unpack(rest.state.moments[0].numpy())),
        "stable": ((), not spectrum.unstable),
    }
    return xr.Dataset(
        variables, {"rank": np.arange(len(errors)), **grid_coordinates(widths)}, attrs
    )


def _mode(
    spectrum: Spectrum, halves: Rest, widths: Array, rate: complex, kind: int, system: int
) -> Array:
    """A complex kernel with a mean square of 1, whose largest value is positive."""
    values, block = spectrum.mode(rate, kind, system), halves.block

    def sides(which: int) -> Array:
        """A function with mean 0 on one block: positive on its first part, and negative after."""
        f = np.zeros(len(block))
        for sign, part in zip((1, -1), np.split(np.flatnonzero(block == which), 2), strict=True):
            f[part] = sign / widths[part].sum()
        return f

    if KINDS[kind] == "blocks":
        mode = halves.unpack(values)
    elif KINDS[kind] == "split":
        mode = np.outer(sides(system), values[block])
    else:
        mode = values * np.outer(*(sides(each[system]) for each in halves.state.cells.upper))
    mode = mode + mode.T
    if not mode.any():
        return mode
    mode = mode / mode.flat[np.abs(mode / np.abs(mode).max()).round(6).argmax()]
    return mode / np.sqrt(widths @ np.abs(mode) ** 2 @ widths)
