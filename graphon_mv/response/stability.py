"""How fast small perturbations of a state at rest grow, and what they look like."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import CallError, EngineLimitError, RefusalError, warn_of_accuracy
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Dirac
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.limit.calls.arguments import FINE_TOLERANCE, ROUGH_TOLERANCE
from graphon_mv.limit.labels.grids import Grids
from graphon_mv.limit.labels.rules import composite, midpoint
from graphon_mv.limit.probe.refusals import refuse_along_path
from graphon_mv.limit.refinement import refine
from graphon_mv.limit.request import Request
from graphon_mv.problem import Problem
from graphon_mv.response.newton import newton, refine_levels
from graphon_mv.response.parts import on_true_parts
from graphon_mv.response.rest import (
    FINEST_TOLERANCE,
    MOST_UNKNOWNS,
    MOVED,
    NEAR,
    Given,
    Rest,
    cells_for_labels,
    require_steady,
    tells_labels_apart,
)
from graphon_mv.response.spectrum import KINDS, Spectrum
from graphon_mv.results.datasets import grid_coordinates
from graphon_mv.results.provenance import provenance
from graphon_mv.tensors import plain_torch

#: Two levels can agree by luck. On six starts, the finer still erred by less than this of the goal.
_LUCK = 0.1
#: A function whose integrals are this close to those of its blocks is constant on them.
_CONSTANT = 1e-9


@plain_torch()
def stability(
    problem: Problem,
    rest: Any,
    *,
    count: int = 3,
    resolution: int | None = None,
    tolerance: float | None = None,
) -> xr.Dataset:
    """The leading growth rates λ of a state at rest: a small δΓ = ``mode`` grows like exp(λt).

    They are the eigenvalues of the linearised Fokker-Planck equation over all perturbations of
    the laws, those that split a block included.

    Parameters
    ----------
    problem : Problem
        Its drift and its σ > 0 must not depend on the time. If its start is a function that leads
        to ``rest``, it gives the widths of the parts that form, which a grid only rounds.
    rest
        A result of `stationary`, a limit that has come to rest, a point of `continuation`, or Γ as
        a graphon in any form. It must be within 0.002 of the box, beyond its own error, of a state
        at rest, which Newton's method then finds.
    count : int
        How many rates to give.
    resolution : int, optional
        Equal cells a side, in place of the blocks of ``rest``, and with no refinement.
    tolerance : float, optional
        The error allowed in a rate, relative to it where it is above 1. By default 10⁻⁶, and 10⁻³
        for the error from the labels, which counts unless a ``resolution`` chose the cells.

    Returns
    -------
    xarray.Dataset
        Over ``rank``, from the fastest growth down: ``growth_rate``, its ``growth_rate_error``,
        ``frequency``, and the ``kind`` of mode. ``mode`` and the polished ``gamma`` are kernels on
        the blocks of ``rest`` or on better cells, each cut in two. An oscillation goes as
        exp(λt)·(``mode``·cos ωt + ``mode_sine``·sin ωt). ``stable`` says that no mode grows.
    """
    require_steady(problem, "stability")
    count, insists = checks.count("count", count), tolerance is not None
    tolerance = checks.tolerance(tolerance, FINEST_TOLERANCE) if insists else FINE_TOLERANCE
    given = _read(problem, rest, resolution)
    if (found := _answer(given, count, tolerance)) is None:
        raise ValueError(
            f"rest is not at rest: {problem} has no state at rest within "
            f"{given.reach * problem.width:.2g} of it. Pass stationary(problem), or a later limit."
        )
    # A result leaves its labels out of its own error if a resolution chose them.
    law, goal = given.problem.initial, tolerance if insists else ROUGH_TOLERANCE
    if resolution is not None or law.label_error > law.error:
        errors, from_labels = found.errors, _label_errors(found)
    else:
        found, from_labels = _on_true_parts(problem, found, goal) or _on_finer_cells(found, goal)
        errors, size = np.hypot(found.errors, from_labels), found.given.cells.size
        if found.spectrum.worst(from_labels) > goal:
            account = f"{size} cells a side leave an error of {errors.max():.2g} in a rate."
            if insists:
                raise EngineLimitError(
                    f"tolerance={tolerance:g} is out of reach: {account}",
                    "Loosen it, leave it out, or pass resolution to take one block model.",
                )
            warn_of_accuracy(f"estimated_error is larger than usual: {account}")
    attrs = provenance(
        "stability",
        problem,
        count=count,
        tolerance=tolerance,
        estimated_error=errors.max(),
        label_error=from_labels.max(),
    )
    return _dataset(found.spectrum, found.rest, found.given.cells, errors, attrs)


class _Answer(NamedTuple):
    """The rates of the block model on the cells of ``given``, and the leading ones' errors."""

    given: Given
    rest: Rest
    spectrum: Spectrum
    errors: Array

    def on(self, given: Given) -> "_Answer | None":
        """The same question on other cells."""
        return _answer(given, self.spectrum.count, self.rest.state.tolerance)


def _answer(given: Given, count: int, tolerance: float) -> _Answer | None:
    """None if no state at rest is within reach."""
    if (rest := given.polished(tolerance)) is None:
        return None

    def finer(coarse: Spectrum) -> Spectrum | None:
        state = newton(coarse.state.with_unknowns(coarse.state.unknowns, 1))
        return Spectrum(state, count) if state else None

    def gap(coarse: Spectrum, fine: Spectrum) -> float:
        return fine.worst(fine.gaps(coarse))

    coarse, fine, *_ = refine_levels(Spectrum(rest.state, count), finer, gap, tolerance)
    return _Answer(given, Rest(fine.state, rest.block), fine, fine.gaps(coarse))


def _on_true_parts(problem: Problem, first: _Answer, goal: float) -> tuple[_Answer, Array] | None:
    """If parts formed from the start of ``problem``, the answer at their true widths."""
    answers = map(first.on, on_true_parts(problem, first.given, first.rest))

    def gap(coarse: _Answer, fine: _Answer) -> float:
        return fine.spectrum.worst(fine.spectrum.gaps(coarse.spectrum))

    if (rough := next(answers, None)) is None:
        return None
    coarse, fine, gaps, _ = refine(rough, lambda _: next(answers, None), gap, goal)
    return (fine, fine.spectrum.gaps(coarse.spectrum).clip(_LUCK * goal)) if gaps else None


def _on_finer_cells(found: _Answer, goal: float) -> tuple[_Answer, Array]:
    """The answer on enough cells, if finer ones tell more and are not too many."""
    errors = _label_errors(found)
    while (excess := found.spectrum.worst(errors) / goal) > 1:
        given = found.given
        size = 1.1 * given.cells.size * excess**0.5  # At best the error falls like 1/m².
        can_refine = given.is_labelled or given.problem.initial.widths is None
        if not (can_refine and size**2 / 2 * len(given.moments) < MOST_UNKNOWNS - size):
            break
        if (finer := found.on(given.resampled(math.ceil(size), MOVED))) is None:
            break
        found, errors = finer, _label_errors(finer)
    return found, errors


def _read(problem: Problem, rest: Any, resolution: int | None) -> Given:
    is_labelled, is_result = tells_labels_apart(problem, {}), isinstance(rest, xr.Dataset)
    if is_result and "gamma" in rest and "law_value" not in rest:  # A point of a branch.
        rest = rest["gamma"]
    try:
        problem = problem.replace(
            initial=rest if isinstance(rest, xr.Dataset) else Dirac(rest, "rest")
        )
        if resolution is None and is_labelled and not is_result:
            resolution = cells_for_labels(problem)
        elif resolution is None and problem.initial.widths is None:
            problem = _as_blocks(problem)
        given = Given.of(problem, resolution, is_labelled)
    except (TypeError, ValueError) as error:
        error.add_note("Here, initial is the argument rest.")
        raise
    refuse_along_path(problem, given.cells, np.ones(1), given.moments[:1].numpy())
    return given


def _as_blocks(problem: Problem) -> Problem:
    """A start that is a function, as a step graphon if it is constant between its jumps."""
    request = Request(np.ones(1), NEAR, observed=problem.observed)
    grids = Grids(problem, request, np.empty(0), FINE_TOLERANCE)
    cells = composite(midpoint, 1, grids.survey.jumps)
    if grids.crossing_jump or grids.survey.quadrature_error(cells) > _CONSTANT:
        return problem
    values = cells.unpack(problem.initial.means(*cells.labels))
    return problem.replace(initial=StepGraphon(values, cells.widths))


def _label_errors(found: _Answer) -> Array:
    """From how far the rates move on two grids of about half the size, whose edges differ."""
    given, fine, gaps = found.given, found.spectrum, []
    law, own, unknown = given.problem.initial, given.cells.size, np.full_like(found.errors, np.inf)
    if not (given.is_labelled or law.label_error or law.widths is None):
        return np.zeros_like(unknown)
    for size in {max(own // 2, 1), own // 2 + 1} - {own}:
        gaps.append(unknown)
        with suppress(RefusalError, CallError):
            if other := given.resampled(size, 1).polished(fine.state.tolerance):
                gaps[-1] = fine.gaps(Spectrum(other.state, fine.count))
    # The gap is the error if that falls like 1/m. Twice the gap allows for about 1/√m.
    return 2 * np.max(gaps or [unknown], axis=0)


def _dataset(
    spectrum: Spectrum, rest: Rest, cells: Cells, errors: Array, attrs: dict[str, Any]
) -> xr.Dataset:
    rates = spectrum.leading()
    halves, widths = Rest(rest.state, rest.block.repeat(2)), cells.widths.repeat(2) / 2
    modes = np.stack([_mode(spectrum, halves, widths, *each) for each in zip(*rates, strict=True)])
    frequencies, kernels = rates.values.imag, ("rank", "x", "y")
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
