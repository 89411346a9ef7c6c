"""A branch of states at rest as a parameter changes, with its stability and its bifurcations."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.calls.arguments import FINE_TOLERANCE, Call
from graphon_mv.limit.calls.engines import solve_fokker_planck, stationary
from graphon_mv.limit.probe.refusals import refuse_along_path
from graphon_mv.objectives.objective import Objective
from graphon_mv.problem import Problem
from graphon_mv.progress import progress
from graphon_mv.response.arclength import Point, Stop, follow
from graphon_mv.response.family import Family
from graphon_mv.response.newton import refine_levels
from graphon_mv.response.parts import on_true_parts
from graphon_mv.response.rest import (
    FINEST_TOLERANCE,
    NEAR,
    Given,
    Rest,
    cells_for_labels,
    tells_labels_apart,
)
from graphon_mv.response.states import GibbsState, kind_for
from graphon_mv.results.datasets import grid_coordinates
from graphon_mv.results.observers import checked_observers
from graphon_mv.results.provenance import provenance
from graphon_mv.tensors import plain_torch

EVENTS = "fold", "branch_point", "hopf"
_NAMES = "point", "parameter", "growth_rate", "frequency", "free_energy"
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
    family = Family(make_problem, interval)
    first = family.problem(0)
    call = Call(
        first, 1, FINE_TOLERANCE, resolution=resolution, tolerance=tolerance, observe=observe
    )
    observed = checked_observers(observe, [*_NAMES, *EVENTS, *(f"{n}_error" for n in _NAMES)])
    checks.tolerance(call.request.tolerance * first.width, FINEST_TOLERANCE * first.width)
    result, given, rest = _first_state(family, call, observed)
    if resolution is None:  # The second level has the widths to about 10⁻⁵.
        for better in islice(on_true_parts(first, given, rest), 2):
            if polished := better.polished(call.request.tolerance):
                given, rest = better, polished
    family.hold(given.cells.widths, rest.block, resolution is None)

    with progress("Following the branch", 0, "point") as bar:
        table = _Table(family, observed, bar)
        try:
            follow(Point(family.classes, rest.state, 0), table.settle)
        except EngineLimitError as error:
            reached = table.rows[-1]["parameter"] if table.rows else family.start
            fault = f"At the parameter {reached:.6g}, continuation had to stop. {error.fault}"
            raise type(error)(fault, error.remedy) from error
    columns = {name: np.array([row[name] for row in table.rows]) for name in table.rows[0]}
    for problem in first, family.problem(1):
        order = np.linspace(0, 1, len(table.rows))
        refuse_along_path(problem, rest.state.cells, order, columns["gamma"], observed.values())

    attrs = provenance(
        "continuation",
        family.given(family.start),
        interval=(family.start, family.end),
        resolution=len(rest.block),
        tolerance=call.request.tolerance * first.width,
        observe=result.attrs.get("observe"),
        estimated_error=columns.pop("gamma_error").max(),
        label_error=result.attrs["label_error"],
    )
    widths, columns["gamma"] = columns.pop("width"), rest.unpack(columns["gamma"])
    coordinates = grid_coordinates(widths[0])
    if np.ptp(widths, axis=0).any():
        coordinates["width"] = ("point", "x"), widths
    variables = {name: (("point", "x", "y")[: each.ndim], each) for name, each in columns.items()}
    return xr.Dataset(variables, coordinates, attrs)


def _first_state(
    family: Family, call: Call, observed: dict[str, Objective]
) -> tuple[xr.Dataset, Given, Rest]:
    """A result near the state that the first problem leads to, its moments, and that state."""
    problem, given, resolution = call.problem, family.given(family.start), call.resolution
    is_labelled = any(tells_labels_apart(family.problem(s), observed) for s in (0.5, 1))
    if is_labelled and not tells_labels_apart(given, observed):  # That term sets in only later.
        resolution = resolution or cells_for_labels(given)
    options: dict[str, Any] = {"resolution": resolution, "observe": observed}

    def near(result: xr.Dataset) -> tuple[xr.Dataset, Given, Rest] | None:
        found = Given.of(problem.replace(initial=result), None, is_labelled)
        return (rest := found.polished(call.request.tolerance)) and (result, found, rest)

    if kind_for(problem) is GibbsState:
        if state := near(stationary(given, **options)):
            return state
    else:
        if resolution or not (is_labelled or given.initial.widths is None):
            options["tolerance"] = NEAR / 20 * given.width  # The path only chooses the state.
        for time in 4.0 ** np.arange(12):
            result = solve_fokker_planck(given, [time / 4, time / 2, time], **options)
            earlier, later = np.abs(np.diff(result["gamma"] / given.width, axis=0)).max(axis=(1, 2))
            if later <= min(earlier / 2 + NEAR / 200, 5 * NEAR) and (state := near(result)):
                return state
            if result.attrs["steps"] > _MOST_STEPS:
                break
    raise EngineLimitError(
        f"make_problem({family.start:g}) does not come to rest: its limit may oscillate.",
        "Begin interval at a parameter where it settles.",
    )


class _Table:
    """The values along a branch, each within the tolerance."""

    def __init__(self, family: Family, observed: dict[str, Objective], bar: Any) -> None:
        self.rows: list[dict[str, Any]] = []
        self._family, self._observed, self._bar = family, observed, bar
        self._values = lru_cache(2)(self._values_at)

    def settle(self, stop: Stop) -> Point:
        """Add a row, and give the point at the level before the one that was taken."""
        goal = stop.point.tolerance
        coarse, fine, *_ = refine_levels(stop, lambda last: last.finer(), self._worst, goal)
        point, gaps = fine.point, self._gaps(coarse, fine)
        self.rows.append(
            self._values(point)
            | {name: name == stop.event for name in EVENTS}
            | {"stable": not (stop.event or point.spectrum.unstable)}
            | {"width": self._family.widths(point.share)}
            | {f"{name}_error": gap for name, gap in gaps.items() if name != "frequency"}
        )
        self._bar.update()
        return coarse.point

    def _gaps(self, coarse: Stop, fine: Stop) -> dict[str, float]:
        old, new = self._values(coarse.point), self._values(fine.point)
        return {name: float(np.abs(value - old[name]).max()) for name, value in new.items()}

    def _worst(self, coarse: Stop, fine: Stop) -> float:
        scales = {
            name: np.abs(each).max(initial=1) for name, each in self._values(fine.point).items()
        }
        scales |= {"gamma": fine.point.state.problem.width, "parameter": self._family.range}
        return max(gap / scales[name] for name, gap in self._gaps(coarse, fine).items())

    def _values_at(self, point: Point) -> dict[str, Any]:
        state, rate = point.state, point.spectrum.leading().values[0]
        observed = state.classes.field.values(
            state.problem.observed | self._observed, state.mean_of
        )
        values = {
            "parameter": self._family.parameter(point.share),
            "gamma": state.moments[0].numpy(),
            "growth_rate": rate.real,
            "frequency": rate.imag,
        } | {name: float(value) for name, value in observed.items()}
        if isinstance(state, GibbsState):
            negentropy = float(state.classes.area @ state.law.log_density)
            values["free_energy"] = values.get("objective", 0) + state.diffusion * negentropy
        return values
