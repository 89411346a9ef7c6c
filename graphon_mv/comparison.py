"""The gaps between two trajectories of graphons."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.checks import Array, brief
from graphon_mv.graphons.step import StepGraphon, difference
from graphon_mv.metrics.cut_norm import cut_bracket
from graphon_mv.metrics.distances import cut_distance, delta2
from graphon_mv.metrics.norms import l2_norm
from graphon_mv.objectives.motifs.named import edge, triangle
from graphon_mv.objectives.objective import Objective
from graphon_mv.progress import progress
from graphon_mv.results.provenance import provenance
from graphon_mv.results.trajectories import Trajectory, as_trajectory, shared_times
from graphon_mv.tensors import plain_torch


@plain_torch()
def compare(
    a: Any,
    b: Any,
    *,
    align: bool | None = None,
    motifs: Mapping[str, Objective] | Sequence[Objective] | None = None,
) -> xr.Dataset:
    """‖a(t) - b(t)‖□ and ‖a(t) - b(t)‖₂ at each time that ``a`` and ``b`` share.

    Each kernel is a step graphon, and different grids meet on their common refinement.

    Parameters
    ----------
    a, b
        A result or its DataArray; a pair ``(times, kernels)``, with a list of graphons or an
        array of shape (time, n, n) or (replica, time, n, n); or one graphon with no time, which
        is held fixed. If both have replicas, they are paired in order.
    align : bool, optional
        False takes the vertices in their order. True searches the relabellings, and gives δ□ and
        δ₂ in place of the norms. Plain matrices and graphs carry no labels, so they must say.
    motifs : dict or list of objectives, optional
        The densities to report. By default ``{"edge": edge(), "triangle": triangle()}``.

    Returns
    -------
    xarray.Dataset
        Over ``replica`` and ``time``, where the inputs have them: ``cut_lower``, ``cut_upper``,
        ``l2``, and each motif's density on each side, as in ``edge_a`` and ``edge_b``. With
        ``align=True``, δ₂ lies between ``l2_lower`` and ``l2``.
    """
    if not isinstance(align, bool | np.bool_ | None):
        raise TypeError(f"align must be True or False, got {align!r}.")
    objectives = _named(motifs)
    first, second = as_trajectory(a, "a"), as_trajectory(b, "b")
    times, *steps = shared_times(first, second)
    replicas = _shared_replicas(first, second)
    shape = 1 if replicas is None else len(replicas), len(steps[0])
    # Every kernel is checked before any long work, and none is kept, so memory stays flat.
    for left, right in _pairs(first, second, shape[0], steps):
        if align is None and not (first.labelled and second.labelled):
            _require_constant(left, right, "b" if first.labelled else "a")

    columns = defaultdict(list)
    with progress("compare", shape[0] * shape[1], "pair") as bar:
        for left, right in _pairs(first, second, shape[0], steps):
            for name, gap in gaps(left, right, align=bool(align)).items():
                columns[name].append(gap)
            for name, objective in objectives.items():
                columns[f"{name}_a"].append(float(objective(left)))
                columns[f"{name}_b"].append(float(objective(right)))
            bar.update()

    axes = {"replica": replicas, "time": times}
    result = xr.Dataset(
        {name: (list(axes), np.reshape(column, shape)) for name, column in columns.items()},
        {name: axis for name, axis in axes.items() if axis is not None},
        provenance("compare", align=bool(align), **_origins(a=a, b=b)),
    )
    result = result.squeeze("replica") if replicas is None else result
    return result if first.has_time_axis or second.has_time_axis else result.squeeze("time")


def gaps(first: StepGraphon, second: StepGraphon, *, align: bool = False) -> dict[str, float]:
    """The distances that `compare` reports for one pair of kernels."""
    if align:
        cut, l2 = cut_distance(first, second), delta2(first, second)
        squares = {"l2_lower": l2.lower, "l2": l2.upper}
        return {"cut_lower": cut.lower, "cut_upper": cut.upper} | squares
    values, widths = difference(first, second)
    norm = cut_bracket(values, widths)
    return {"cut_lower": norm.lower, "cut_upper": norm.upper, "l2": l2_norm(values, widths)}


def _pairs(
    first: Trajectory, second: Trajectory, replicas: int, steps: list[Array]
) -> Iterator[tuple[StepGraphon, StepGraphon]]:
    for replica in range(replicas):
        r, s = replica % len(first.kernels), replica % len(second.kernels)
        for i, j in zip(*steps, strict=True):
            if first.is_function:
                right = second.kernel(s, j)
                yield first.kernel(r, i, beside=right.size), right
            else:
                left = first.kernel(r, i)
                yield left, second.kernel(s, j, beside=left.size)


def _shared_replicas(first: Trajectory, second: Trajectory) -> Array | None:
    counts = len(first.kernels), len(second.kernels)
    if 1 < min(counts) < max(counts):
        raise ValueError(
            f"a has {counts[0]} replicas and b has {counts[1]}, so they cannot be paired. "
            "Select as many from each, or one, as in b.isel(replica=0)."
        )
    return second.replicas if first.replicas is None or counts[0] < counts[1] else first.replicas


def _require_constant(left: StepGraphon, right: StepGraphon, unlabelled: str) -> None:
    """The order of the vertices matters unless one side is constant."""
    if np.ptp(left.values) and np.ptp(right.values):
        raise ValueError(
            f"{unlabelled} has no labels, so align is required. Pass align=False if its vertices "
            "are in the order of their labels, or align=True to search the relabellings."
        )


def _named(motifs: Any) -> Mapping[str, Objective]:
    if motifs is None:
        return {"edge": edge(), "triangle": triangle()}
    named = motifs
    if isinstance(motifs, list | tuple):
        named = {re.sub(r"\W+", "_", str(motif)).strip("_"): motif for motif in motifs}
        if len(named) < len(motifs):
            raise ValueError(f"motifs={motifs} would share a name. Name them in a dict.")
    if not isinstance(named, Mapping) or not all(isinstance(m, Objective) for m in named.values()):
        raise TypeError(
            'motifs must be a dict or a list of objectives, such as {"square": cycle(4)}, '
            f"got {brief(motifs)}."
        )
    return named


def _origins(**sides: Any) -> dict[str, Any]:
    """The settings of each side that is a result, as in ``a_seed``."""
    return {
        f"{side}_{key}": value
        for side, data in sides.items()
        if isinstance(data, xr.Dataset)
        for key, value in data.attrs.items()
        if not str(key).endswith("_version")
    }
