"""Single entries: their paths, and their law."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.step import block_of, check_labels
from graphon_mv.plot.canvas import axes
from graphon_mv.plot.frames import frames_of, require_variable

_NAMED_PATHS = 6


def paths(result: xr.Dataset, *, ax: Any = None) -> Array:
    """X(t) of each tagged particle between the walls, and on a second axes its L⁻ and L⁺.

    ``result`` is from ``simulate_limit(..., paths=...)``. Lines join the saved times, so save
    many. To draw only some particles, pass ``result.isel(tag=[0, 3])``.
    """
    remedy = "Run simulate_limit with paths=, as in paths=[(0.1, 0.7)], and many times."
    result = require_variable(result, "result", "path", remedy)
    if result.sizes.get("time", 1) < 2:
        raise ValueError(f"result has one time, and a path needs more. {remedy}")
    times, x, y = result["time"].to_numpy(), np.ravel(result["tag_x"]), np.ravel(result["tag_y"])
    values, lower, upper = (
        result[name].transpose("time", ...).to_numpy().reshape(len(times), -1)
        for name in ("path", "path_local_time_lo", "path_local_time_hi")
    )
    top, bottom = panels = axes(ax, 2, (6.0, 4.4), stacked=True)
    few = len(x) <= _NAMED_PATHS
    style = {"linewidth": 1.0, "alpha": 1 if few else 0.4}
    for tag in range(len(x)):
        name = f"({x[tag]:.2g}, {y[tag]:.2g})"
        (line,) = top.plot(times, values[:, tag], label=name, **style)
        bottom.plot(times, upper[:, tag], color=line.get_color(), **style)
        bottom.plot(times, lower[:, tag], color=line.get_color(), linestyle="--", **style)
    for wall in result.attrs["box"]:
        top.axhline(wall, color="0.3", linewidth=0.8, zorder=1)
    if few:
        top.legend(title="$(x, y)$", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    keys = [Line2D([], [], color="0.3", linestyle=dashes, linewidth=1) for dashes in ("-", "--")]
    bottom.legend(keys, ["$L^+$", "$L^-$"], loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    top.set(xlim=times[[0, -1]], ylabel="$X(t)$")
    bottom.set(xlim=times[[0, -1]], xlabel="$t$", ylabel="local time")
    return panels


def histogram(
    limit: xr.Dataset,
    run: xr.Dataset,
    *,
    at: Any,
    time: float | None = None,
    bins: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The law of the entry W⁽ⁿ⁾(x, y), over the limit's density of X at the same labels.

    The sample is every replica's entries on or above the diagonal whose labels lie in the limit's
    cell at (x, y). With ``resolution=n`` that is one entry a replica. If the cell is too small to
    hold any, the nearest entry and its cell are taken, and the title gives their labels.

    Parameters
    ----------
    limit : result of a limit engine, with ``density=True``
    run : result of `pnsgd`
    at : (float, float)
        The labels (x, y).
    time : float, optional
        By default the last time that both saved.
    bins : int, optional
        Equal bins over the box. By default they follow the size of the sample.
    """
    require_variable(limit, "limit", "density", "Pass a limit engine's result, with density=True.")
    require_variable(run, "run", "weights", "Pass pnsgd's result, with keep_weights=True.")
    point = check_labels("at", at)
    if point.shape != (2,):
        raise ValueError(
            f"at must be one pair of labels, as in (0.1, 0.7), got {checks.brief(at)}."
        )
    left, right = frames_of(limit, "limit", None), frames_of(run, "run", None)
    i, j = left.matched(right, time)
    matrices, widths = right.trajectory.kernels[:, j], left[i].widths
    labels = np.broadcast_to(run["label"].to_numpy(), matrices.shape[:2])
    sample = _entries_in_cell(matrices, labels, widths, point)
    if not sample.size and run["label"].ndim == 1:
        point = labels[0, np.abs(labels[0] - point[:, None]).argmin(axis=1)]
        sample = _entries_in_cell(matrices, labels, widths, point)
    if not sample.size:
        raise ValueError(
            f"run has no labels in the limit's cell at={at}. Add replicas, or use labels='grid'."
        )
    row, column = block_of(widths, point)
    density = limit["density"].isel(x=row, y=column, time=i, missing_dims="ignore").to_numpy()
    count = (
        int(np.clip(np.sqrt(sample.size), 5, 40)) if bins is None else checks.count("bins", bins)
    )
    own, box = run.attrs["box"], limit.attrs["box"]
    # float32 can round an entry to just past a wall, where no bin would count it.
    heights = np.histogram(sample.astype(float).clip(*own), count, tuple(own), density=True)

    (panel,) = axes(ax, 1, (4.4, 3.1))
    name = f"$W^{{({matrices.shape[-1]})}}$, {sample.size:,} entries"
    panel.stairs(*heights, fill=True, alpha=0.5, label=name)
    edges = np.linspace(box[0], box[1], len(density) + 1)
    panel.stairs(density, edges, baseline=None, color="black", label="limit")
    when = right.trajectory.times
    title = f"$(x, y)$ = ({point[0]:.3g}, {point[1]:.3g})"
    panel.set(xlim=(min(*own, *box), max(*own, *box)), xlabel="value", ylabel="density")
    panel.set_title(title if when is None else f"{title},  $t$ = {when[j]:.4g}")
    panel.set_ylim(0, 1.2 * max(heights[0].max(), density.max()))  # Room for the legend.
    panel.legend(frameon=False, loc="upper center", ncols=2)
    return panel


def _entries_in_cell(matrices: Array, labels: Array, widths: Array, point: Array) -> Array:
    first, second = np.sort(block_of(widths, point))
    sample = []
    for matrix, blocks in zip(matrices, block_of(widths, labels), strict=True):
        cell = matrix[np.ix_(blocks == first, blocks == second)]
        sample.append(cell[np.triu_indices(len(cell))] if first == second else cell.ravel())
    return np.concatenate(sample)
