"""A branch of states at rest as a parameter changes, with its stability and its bifurcations."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.calls.arguments import FINE_TOLERANCE, Call
from graphon_mv.limit.calls.engines import solve_fokker_planck, stationary
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.labels.grids import reads_labels
from graphon_mv.limit.probe.refusals import refuse_along_path, refuse_hidden_entrywise_terms
from graphon_mv.limit.start import on_own_blocks
from graphon_mv.objectives.objective import Objective
from graphon_mv.problem import DEFAULT_RESOLUTION, Problem
from graphon_mv.progress import progress
from graphon_mv.response.arclength import Point, Stop, follow
from graphon_mv.response.rest import (
    FINEST,
    NEAR,
    Rest,
    moments_of,
    polish,
    require_steady,
    to_tolerance,
)
from graphon_mv.response.spectrum import NEUTRAL
from graphon_mv.response.states import GibbsState, classes_on, kind_for
from graphon_mv.results.datasets import grid_coordinates
from graphon_mv.results.observers import checked_observers
from graphon_mv.results.provenance import provenance
from graphon_mv.tensors import plain_torch

EVENTS = "fold", "branch_point", "hopf"
_NAMES = "point", "parameter", "growth_rate", "frequency", "free_energy"
#: The ends are taken this far inside the range, since a term with the coefficient 0 is dropped.
_INSIDE = 1e-14
#: A limit that takes more steps than this, and has not come to rest, is taken never to do so.
_MOST_STEPS = 1500


@plain_torch()
def continuation(
    make_problem: Callable[[float], Problem],
    interval: tuple[float, float],
    *,
    observe: Mapping[str, Objective] | None = None,
    resolution: int | None = None,
    tolerance: float | None = None,
) -> xr.Dataset:
    """Follow a state at rest as a parameter changes, round folds and along unstable parts.

    Parameters
    ----------
    make_problem : callable
        From the parameter to a `Problem`, as in `stability`. It may set σ, coefficients, the box
        and the widths of the start's blocks. It is called only within ``interval``.
    interval : (float, float)
        ``(a, b)``, in either order. The branch begins at the state that ``make_problem(a)`` leads
        to, and ends when the parameter leaves the interval, at either end.
    observe, resolution, tolerance
        As in `stationary`. The tolerance's share of the box also holds for the parameter, as a
        share of the interval, and for the other values, relative to those above 1.

    Returns
    -------
    xarray.Dataset
        Over ``point``, along the branch: ``parameter``, ``gamma``, ``stable``, the leading
        ``growth_rate`` with its ``frequency``, ``objective``, the observed values, and for a
        gradient drift with a constant σ, ``free_energy``. ``fold``, ``branch_point`` and ``hopf``
        mark the bifurcations, which are points of their own and do not count as stable.
    """
    family = _Family(make_problem, interval)
    ends = [family.problem(0), family.problem(1)]
    call = Call(
        ends[0], 1, FINE_TOLERANCE, resolution=resolution, tolerance=tolerance, observe=observe
    )
    checked_observers(observe, [*_NAMES, *EVENTS, *(f"{name}_error" for name in _NAMES)])
    if (goal := call.request.tolerance) < FINEST * (1 - 1e-9):
        raise ValueError(
            f"tolerance={tolerance} is finer than rounding allows. Use {FINEST * ends[0].width:g}."
        )
    is_labelled = family.admit(ends, call)
    first, rest = _first_state(family, call, observe, is_labelled)
    family.hold(Cells(first["width"].to_numpy()), rest.block, resolution is None)

    rows, errors = list[dict[str, Any]](), list[dict[str, Any]]()
    bar = progress("Following the branch", 0, "point")

    def settle(stop: Stop) -> Point:
        values = lru_cache(lambda point: _values(family, point, observe or {}))

        def gaps(coarse: Point, fine: Point) -> dict[str, Any]:
            found = {k: np.abs(value - values(coarse)[k]) for k, value in values(fine).items()}
            return found | {"gamma": found["gamma"].max()}

        def worst(coarse: Stop, fine: Stop) -> float:
            scales = {
                name: max(1, np.abs(value).max()) for name, value in values(fine.point).items()
            }
            scales |= {"gamma": fine.point.state.problem.width, "parameter": family.range}
            return max(gap / scales[k] for k, gap in gaps(coarse.point, fine.point).items())

        coarse, fine, *_ = to_tolerance(stop, lambda stop: stop.finer(), worst, goal)
        flags = {name: name == stop.event for name in EVENTS}
        flags["stable"] = not (stop.event or fine.point.spectrum.unstable)
        rows.append(values(fine.point) | flags | {"width": family.widths(fine.point.share)})
        errors.append(gaps(coarse.point, fine.point))
        bar.update()
        return coarse.point

    with bar:
        try:
            last = follow(Point(family.classes, rest.state, 0), settle)
        except EngineLimitError as error:
            if rows:
                error.add_note(f"The branch had reached the parameter {rows[-1]['parameter']:.6g}.")
            raise
    if last:
        raise EngineLimitError(
            f"The branch cannot be followed past the parameter {family.parameter(last.share):.8g}, "
            "where it has a corner, or where make_problem jumps.",
            "End interval before that.",
        )
    table = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    for problem in ends:
        steps = np.linspace(0, 1, len(rows))
        refuse_along_path(
            problem, rest.state.cells, steps, table["gamma"], (observe or {}).values()
        )
    gaps = {name: np.array([row[name] for row in errors]) for name in errors[0]}
    attrs = provenance(
        "continuation",
        family.given(family.start),
        interval=(family.start, family.end),
        resolution=len(rest.block),
        tolerance=goal * ends[0].width,
        observe=first.attrs.get("observe"),
        estimated_error=gaps.pop("gamma").max(),
        label_error=first.attrs["label_error"],
    )
    return _dataset(table | {"gamma": rest.unpack(table["gamma"])}, gaps, attrs)


class _Family:
    """The problems of ``make_problem``, by the share of the way from a to b."""

    def __init__(self, make_problem: Any, interval: Any) -> None:
        if not callable(make_problem):
            raise TypeError(
                f"make_problem must be a function from the parameter to a Problem, as in lambda s: "
                f"Problem(..., sigma=s, ...), got {checks.brief(make_problem)}."
            )
        ends = checks.real_array("interval", interval, decimal=True)
        if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] == ends[1]:
            raise ValueError(
                f"interval must be two different numbers (a, b), got {checks.brief(interval)}."
            )
        self._make, (self.start, self.end) = make_problem, ends.tolist()
        self.range = abs(self.end - self.start)
        self.classes = lru_cache(8)(self._classes)

    def parameter(self, share: float) -> float:
        return (1 - share) * self.start + share * self.end

    def given(self, parameter: float) -> Problem:
        if not isinstance(problem := self._make(parameter), Problem):
            raise TypeError(f"make_problem must return a Problem, got {checks.brief(problem)}.")
        return problem

    def problem(self, share: float) -> Problem:
        return self.given(self.parameter(min(max(share, _INSIDE), 1 - _INSIDE)))

    def admit(self, ends: list[Problem], call: Call) -> bool:
        """Refuse what is not covered, and tell whether a function reads the labels."""
        for parameter in self.start, self.end:
            require_steady(self.given(parameter), "continuation")
        self._form = _form(ends[0])
        is_labelled = False
        for problem in self.problem(0.5), ends[1]:
            self._require_form(problem)
            observed = call.request.observed | problem.observed
            refuse_hidden_entrywise_terms(problem, observed=observed.values(), horizon=1)
            is_labelled |= reads_labels(problem, replace(call.request, observed=observed))
        return is_labelled

    def hold(self, cells: Cells, block: Array, is_default: bool) -> None:
        """Work on ``cells``, joined by ``block``. A start's own follow the parameter."""
        self._cells, self._block, self._own = cells, block, self.problem(0).initial.widths
        self._follows = is_default and np.array_equal(self._own, cells.widths)

    def widths(self, share: float) -> Array:
        return self._widths(self.classes(share).problem)

    def _widths(self, problem: Problem) -> Array:
        own = problem.initial.widths
        if np.shape(own) == np.shape(self._own) and self._follows:
            return own
        if not np.array_equal(own, self._own):
            raise ValueError(
                "make_problem changes the start's blocks, which only their widths may do, and only "
                "without resolution. Keep the start fixed."
            )
        return self._cells.widths

    def _classes(self, share: float) -> CellClasses:
        problem = self._require_form(self.problem(share))
        return classes_on(problem, Cells(np.bincount(self._block, self._widths(problem))))

    def _require_form(self, problem: Problem) -> Problem:
        if _form(problem) != self._form:
            raise ValueError(
                "make_problem must give problems of one form, with the same entrywise terms and "
                f"the same kinds of drift and sigma, but gave {self.problem(0)} and {problem}."
            )
        return problem


def _form(problem: Problem) -> tuple[type, int]:
    return kind_for(problem), len(problem.drift.features)


def _first_state(
    family: _Family, call: Call, observe: Any, is_labelled: bool
) -> tuple[xr.Dataset, Rest]:
    """A result near the state that the first problem leads to, and that state."""
    problem, options = call.problem, {"resolution": call.resolution, "observe": observe}
    if is_labelled and call.resolution is None and problem.cells().size < DEFAULT_RESOLUTION:
        options["resolution"] = problem.cells().size * -(
            -DEFAULT_RESOLUTION // problem.cells().size
        )

    def near(result: xr.Dataset) -> Rest | None:
        start = on_own_blocks(ended := problem.replace(initial=result))
        reach = NEAR + 4 * (ended.initial.error + ended.initial.label_error) / problem.width
        moments, tolerance = moments_of(problem, start), call.request.tolerance
        return polish(problem, start.cells, moments, tolerance, reach, not is_labelled)

    given = family.given(family.start)
    if kind_for(problem) is GibbsState:
        if rest := near(result := stationary(given, **options)):
            return result, rest
    else:
        for time in 4.0 ** np.arange(12):
            result = solve_fokker_planck(given, [time / 4, time / 2, time], **options)
            earlier, later = np.abs(np.diff(result["gamma"], axis=0)).max(axis=(1, 2))
            is_closing = later <= min(earlier / 2 + 1e-5 * given.width, 5 * NEAR * given.width)
            if is_closing and (rest := near(result)):
                return result, rest
            if result.attrs["steps"] > _MOST_STEPS:
                break
    raise EngineLimitError(
        f"make_problem({family.start:g}) does not come to rest: its limit may oscillate.",
        "Begin interval at a parameter where it settles.",
    )


def _values(family: _Family, point: Point, observe: Mapping[str, Objective]) -> dict[str, Any]:
    state, rate = point.state, point.spectrum.leading(1).values[0]
    observed = state.classes.field.values(state.problem.observed | dict(observe), state.mean_of)
    values = {
        "parameter": family.parameter(point.share),
        "gamma": state.moments[0].numpy(),
        "growth_rate": rate.real,
        "frequency": rate.imag * (rate.imag > NEUTRAL),
    } | {name: float(value) for name, value in observed.items()}
    if isinstance(state, GibbsState):
        entropy = state.diffusion * float(state.classes.area @ state.law.log_density)
        values["free_energy"] = values.get("objective", 0) + entropy
    return values


def _dataset(
    table: dict[str, Array], errors: dict[str, Array], attrs: dict[str, Any]
) -> xr.Dataset:
    widths = table.pop("width")
    coordinates = grid_coordinates(widths[0])
    if np.ptp(widths, axis=0).any():
        coordinates["width"] = ("point", "x"), widths
    table |= {f"{name}_error": error for name, error in errors.items() if name != "frequency"}
    variables = {name: (("point", "x", "y")[: each.ndim], each) for name, each in table.items()}
    return xr.Dataset(variables, coordinates, attrs)
