"""From a call's arguments, through an engine, to a Dataset."""

from collections.abc import Callable
from typing import Any

import torch
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.limit.fingerprint import fingerprint
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.problem import Problem
from graphon_mv.results.datasets import density_bins, limit_dataset
from graphon_mv.results.provenance import provenance
from graphon_mv.stepping import devices

#: A share of the box's width.
_FINEST_TOLERANCE = 1e-11


def limit_result(
    name: str,
    engine: Callable[[MeanField, Request], Solution],
    problem: Problem,
    times: Array,
    resolution: int | None,
    tolerance: float | None,
    default: float,
    density: bool | int,
    labels: Any,
    observe: Any,
    device: torch.device | str = "cpu",
) -> xr.Dataset:
    """Run ``engine`` on the problem's cells."""
    share = default if tolerance is None else relative_tolerance(problem, tolerance)
    observed = {"objective": problem.objective} | dict(observe or {})
    request = Request(times, share, density_bins(density), observed)
    field = MeanField(problem, problem.cells(resolution), devices.as_device(device))
    solution = engine(field, request)
    errors = solution.errors
    attrs = provenance(
        name,
        problem,
        resolution=field.cells.size,
        tolerance=share * problem.width,
        density=request.bins or None,
        estimated_error=None if errors is None else solution.worst(errors) * problem.width,
        **solution.attrs,
    )
    if name != "simulate_limit":
        attrs["fingerprint"] = fingerprint(field, times[-1])
    result = limit_dataset(
        field.cells,
        times,
        solution.fields,
        objective=solution.values["objective"],
        law=solution.law,
        attrs=attrs,
    )
    result = result.assign(
        {name: ("time", value) for name, value in solution.values.items()} | solution.variables
    )
    if errors is not None:
        result = result.assign({f"{name}_error": ("time", errors[name]) for name in observed})
    return result.set_coords([name for name in ("tag_x", "tag_y") if name in result])


def relative_tolerance(problem: Problem, tolerance: Any) -> float:
    """``tolerance`` as a share of the box's width."""
    share = checks.positive("tolerance", tolerance) / problem.width
    finest = _FINEST_TOLERANCE * max(1, max(map(abs, problem.box)) / problem.width / 100)
    if share < finest * (1 - 1e-9):
        raise ValueError(
            f"tolerance={tolerance} is finer than rounding allows. "
            f"Use at least {finest * problem.width:.1g}."
        )
    return share
