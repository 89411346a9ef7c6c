"""Reading results, users' arrays and single graphons as kernels over replicas and times."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import ROUNDING, Array
from graphon_mv.graphons.convert import FUNCTION_RESOLUTION, as_graphon, as_step_graphon
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.graphons.tables import own_cells, widths_of
from graphon_mv.stepping.clock import as_times


@dataclass(frozen=True)
class Trajectory:
    """Graphons in any form, as ``kernels[replica][time]``.

    ``times`` and ``replicas`` are None where the data has none, and that axis has length 1.
    ``labelled`` says whether the order of the vertices is known to be that of their labels.
    """

    name: str
    kernels: Any
    labelled: bool
    times: Array | None = None
    replicas: Array | None = None
    widths: Array | None = None
    has_time_axis: bool = False

    @property
    def is_function(self) -> bool:
        """Whether the kernels have no grid of their own."""
        given = self.kernels[0][0]
        return callable(given) and not isinstance(given, StepGraphon)

    def kernel(self, replica: int, time: int, beside: int = 1) -> StepGraphon:
        """One checked kernel. A function gets a fine grid that refines ``beside`` equal cells."""
        name = self.name if self.times is None else f"{self.name}(t={self.times[time]:g})"
        given = self.kernels[replica][time]
        if self.widths is not None:
            return StepGraphon(given, self.widths, name=name)
        graphon = as_graphon(given, name)
        if isinstance(graphon, StepGraphon):
            return graphon
        return as_step_graphon(graphon, beside * -(-FUNCTION_RESOLUTION // beside), name=name)


def as_trajectory(data: Any, name: str) -> Trajectory:
    """Read a result, a DataArray, a pair ``(times, kernels)`` or one graphon."""
    if isinstance(data, xr.Dataset):
        variables = [variable for variable in ("gamma", "weights") if variable in data]
        if len(variables) != 1:
            raise ValueError(
                f"{name} must hold either gamma or weights, but it has {list(data)}. "
                "Pass the variable that you mean, or run pnsgd with keep_weights=True."
            )
        data = data[variables[0]]
    if isinstance(data, xr.DataArray):
        return _from_data_array(own_cells(data), name)
    if _is_pair(data):
        return _from_pair(data[0], data[1], name)
    if _depth(data) > 2:
        raise ValueError(f"{name} holds several kernels but no times. Pass (times, kernels).")
    graphon = as_graphon(data, name)
    return Trajectory(name, [[graphon]], _has_labels(data))


def shared_times(first: Trajectory, second: Trajectory) -> tuple[Array | None, Array, Array]:
    """The times at which both have a kernel, up to float32 rounding, and their indices in each."""
    if first.times is None or second.times is None:
        times = second.times if first.times is None else first.times
        steps = np.arange(1 if times is None else len(times))
        return times, steps * (first.times is not None), steps * (second.times is not None)
    nearest = _nearest(first.times, second.times)
    mutual = _nearest(second.times, first.times)[nearest] == np.arange(len(nearest))
    kept = np.flatnonzero(mutual & np.isclose(first.times, second.times[nearest], ROUNDING, 0))
    if not kept.size:
        raise ValueError(
            f"{first.name} and {second.name} share no time: {first.times} against {second.times}. "
            'Save both at the same times, or hold one kernel fixed with .drop_vars("time").'
        )
    return first.times[kept], kept, nearest[kept]


def saved_index(times: Array, time: Any, name: str, owner: str) -> int:
    """The place of the argument ``name=time`` among the ``times`` of ``owner``, up to rounding."""
    wanted = checks.number(name, time)
    nearest = int(np.abs(times - wanted).argmin())
    if not np.isclose(times[nearest], wanted, ROUNDING, 0):
        raise ValueError(
            f"{name}={wanted:g} was not saved in {owner}, which has {listed(times)}. "
            f"The nearest is {times[nearest]:.7g}."
        )
    return nearest


def listed(values: Any) -> str:
    """Numbers as an error shows them: only the first and last, if there are many."""
    return np.array2string(np.asarray(values), 200, 4, separator=", ", threshold=8)


def _nearest(queries: Array, times: Array) -> Array:
    order = np.argsort(times)
    return order[np.searchsorted((times[order][:-1] + times[order][1:]) / 2, queries)]


def _from_data_array(data: xr.DataArray, name: str) -> Trajectory:
    vertices = [dim for dim in data.dims if dim not in ("replica", "time")]
    if data.ndim and (len(vertices) != 2 or not data.size):
        raise ValueError(
            f"{name} has sizes {dict(data.sizes)}. It needs two dimensions of vertices, and "
            "besides them only replica and time, none empty. Select from or rename the others."
        )
    if "time" in data.dims and "time" not in data.coords:
        raise ValueError(f"{name} has no times. Add them with .assign_coords(time=times).")
    times = None
    if "time" in data.coords:
        times = checks.real_array(f"{name}.time", data["time"], decimal=True).reshape(-1)
        if len(np.unique(times)) < len(times) or not np.isfinite(times).all():
            raise ValueError(
                f"{name} has the times {checks.brief(times.tolist())}, which must be distinct "
                "numbers. A continued run starts at 0 again: shift its times to join it on."
            )
    replicas = data["replica"].to_numpy() if "replica" in data.dims else None
    widths = widths_of(data, name)
    labelled = "label" in data.coords and bool((data[vertices[0]].diff(vertices[0]) > 0).all())
    missing = [dim for dim in ("replica", "time") if dim not in data.dims]
    kernels = data.expand_dims(missing).transpose("replica", "time", *vertices).to_numpy()
    return Trajectory(name, kernels, labelled, times, replicas, widths, "time" in data.dims)


def _is_pair(data: Any) -> bool:
    """A tuple of two is ``(times, kernels)``, unless it is a matrix written wholly in tuples."""
    if not isinstance(data, tuple) or len(data) != 2:
        return False
    return not all(isinstance(row, tuple) and len(row) == 2 and _depth(row) == 1 for row in data)


def _from_pair(times: Any, kernels: Any, name: str) -> Trajectory:
    saved, depth = as_times(times, f"{name}'s times"), _depth(kernels)
    depth += 2 * (depth < 2)  # A number is a constant kernel.
    runs = [[kernels]] if depth == 2 else [kernels] if depth == 3 else kernels
    if depth > 4 or any(len(run) != len(saved) for run in runs):
        raise ValueError(
            f"{name} must pair its {len(saved)} times with as many kernels: a list of graphons, or "
            "an array of shape (time, n, n) or (replica, time, n, n)."
        )
    labelled = all(_has_labels(kernel) for run in runs for kernel in run)
    replicas = np.arange(len(runs)) if depth == 4 else None
    return Trajectory(name, runs, labelled, saved, replicas, has_time_axis=True)


def _has_labels(graphon: Any) -> bool:
    """Whether this is a function of labels, rather than a matrix or a graph in some order."""
    if isinstance(graphon, xr.DataArray):
        return _from_data_array(graphon, "kernel").labelled
    return callable(graphon) or not _depth(graphon)


def _depth(data: Any) -> int:
    """The number of dimensions, where any graphon but a number counts as two."""
    if isinstance(data, list | tuple):
        # A list may mix numbers with other graphons.
        return 1 + max((_depth(x) for x in data if not isinstance(x, float | int)), default=0)
    if callable(data) or checks.is_instance(data, "networkx", "Graph"):
        return 2
    return getattr(data, "ndim", 0)
