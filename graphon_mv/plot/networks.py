"""Trained networks beside their limit: the loss at several widths, and each layer's kernel."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.nn.results import parameters
from graphon_mv.plot.canvas import SMOOTH, add_colorbar, axes
from graphon_mv.plot.frames import require_variable

_REMEDY = "Pass a result of nn.limit or nn.train."


def losses(
    limit: xr.Dataset, runs: Any = (), *, name: str = "loss", ax: Axes | None = None
) -> Axes:
    """The loss against time for networks of several widths, and for their limit.

    A band covers a run's replicas, and its line is their mean.

    Parameters
    ----------
    limit : result of `nn.limit`
        Or one of `nn.convergence_study`, which brings its own runs.
    runs : result of `nn.train`, or a list of them
    name : str
        An observed number to draw in place of the loss.
    """
    claimed, curves = require_variable(limit, "limit", name, _REMEDY)[name], []
    if f"limit_{name}" in limit:
        curves = [(f"$n$ = {n}", claimed.sel(n=n)) for n in limit["n"].to_numpy()]
        claimed = limit[f"limit_{name}"]
    given = [runs] if isinstance(runs, xr.Dataset) else runs
    for run in sorted((require_variable(r, "runs", name, _REMEDY) for r in given), key=_widths):
        curves.append((", ".join(map(str, _widths(run))), run[name]))
    for _, curve in ("limit", claimed), *curves:
        if set(curve.dims) - {"replica"} != {"time"}:
            raise ValueError(f"{name} is over {curve.dims}, but a curve has one number a time.")

    (panel,) = axes(ax, 1, (4.2, 3.2))
    colours = colormaps["viridis"](np.linspace(0.85, 0.25, len(curves)))
    for (label, curve), colour in zip(curves, colours, strict=True):
        values, times = curve.transpose(..., "time").to_numpy(), curve["time"].to_numpy()
        values, marker = values.reshape(-1, len(times)), "o" * (len(times) == 1)
        panel.fill_between(times, values.min(0), values.max(0), color=colour, alpha=0.25, lw=0)
        panel.plot(times, values.mean(0), color=colour, linewidth=1, marker=marker, label=label)
    marker = "x" * (claimed.size == 1)
    panel.plot(claimed["time"], claimed, "k--", linewidth=1.2, marker=marker, label="limit")
    panel.set(xlabel="$t$", ylabel=name)
    panel.legend(title="widths" if curves else None, frameon=False, fontsize="small")
    return panel


def layers(
    limit: xr.Dataset,
    run: xr.Dataset,
    *,
    time: float | None = None,
    replica: int = 0,
    cmap: Colormap | str = "RdBu_r",
    ax: Any = None,
) -> Array:
    """Each kernel's limit Γ beside the trained matrix, on the colour scale of its box.

    Neurons are sorted by their labels' first coordinate. Of a kernel with further axes, the first
    slice is drawn. The axes have shape (kernels, 2).

    Parameters
    ----------
    limit, run : results of `nn.limit` and `nn.train`
    time : float, optional
        By default the last that ``run`` saved.
    """
    for argument, result in ("limit", limit), ("run", run):
        require_variable(result, argument, "loss", _REMEDY)
    names = [str(name) for name in limit if limit[name].attrs.get("kind") == "Edges"]
    if not names:
        raise ValueError("limit has no Edges to draw.")
    for name in names:
        require_variable(run, "run", name, "Train the same network, and keep its weights.")
    if checks.count("replica", replica, 0) >= run.sizes.get("replica", 1):
        raise ValueError(f"replica must be below {run.sizes.get('replica', 1)}, got {replica}.")
    run = run.isel(replica=replica, missing_dims="ignore")
    time = float(run["time"].max()) if time is None else time
    sides = [(result, parameters(result, time)) for result in (limit, run)]

    grid = axes(ax, 2 * len(names), (5.4, 2.5 * len(names)), rows=len(names)).reshape(-1, 2)
    for name, row in zip(names, grid, strict=True):
        norm = Normalize(*limit[name].attrs["box"])
        for (result, p), panel, title in zip(sides, row, ("limit", "trained"), strict=True):
            dims = [str(dim) for dim in result[name].dims if dim != "time"][:2]
            order = np.ix_(*(_order(result, dim) for dim in dims))
            values = p[name].reshape(*p[name].shape[:2], -1)[..., 0].numpy()[order]
            image = panel.imshow(values, cmap, norm, extent=(0, 1, 0, 1), **SMOOTH)
            size = " × ".join(map(str, values.shape))
            panel.set(title=f"{name}, {title}: {size}", xticks=[], yticks=[], xlabel=dims[1])
        row[0].set_ylabel(dims[0])
        add_colorbar(row[1], image)
    return grid


def _widths(run: xr.Dataset) -> list[int]:
    return [run.sizes[f"layer{k}"] for k in range(np.size(run.attrs["widths"]))]


def _order(result: xr.Dataset, dim: str) -> Array:
    labels = result[dim.removesuffix("_in").replace("layer", "labels")]
    return np.argsort(labels[:, 0].to_numpy(), kind="stable")
