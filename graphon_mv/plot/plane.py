"""The plane of edge and triangle densities."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from graphon_mv import checks
from graphon_mv.checks import ROUNDING, Array
from graphon_mv.objectives.motifs.named import edge, triangle
from graphon_mv.plot.canvas import axes
from graphon_mv.results.trajectories import as_trajectory

_REGION = "feasible densities"


def triangle_bounds(edge_density: Any) -> tuple[Array, Array]:
    """The least and the most triangle density of a graphon in [0, 1] with edge density e.

    The most is e^(3/2) (Kruskal-Katona). The least (Razborov) is that of the complete multipartite
    graphon with k = ⌊1/(1 - e)⌋ equal parts and one smaller.
    """
    e = checks.real_array("edge_density", edge_density)
    if not ((e >= 0) & (e <= 1)).all():
        raise ValueError(f"edge_density must lie in [0, 1], got {checks.brief(edge_density)}.")
    k = np.floor(1 / np.maximum(1 - e, 1e-16))
    part = (1 + np.sqrt(np.maximum(1 - e - e / k, 0))) / (k + 1)
    least = k * (k - 1) * part**2 * ((k - 2) * part + 3 * (1 - k * part))
    return least, e**1.5


def edge_triangle(
    result: Any, *, bounds: bool = True, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """t ↦ (edge density, triangle density), from a hollow dot to a full one, for each replica.

    Parameters
    ----------
    result
        Anything that `kernel` takes, or a run without weights that has
        ``observe={"edge": edge(), "triangle": triangle()}``.
    bounds : bool
        Shade the region between the `triangle_bounds`. They hold for values in [0, 1]. The curve
        t = e³ of the constant graphons runs between them.
    label : str, optional
        The path's name in the legend. Call again with the same ``ax`` to add another path.
    """
    points, (lo, hi) = _densities(result)
    if bounds and (lo < -ROUNDING or hi > 1 + ROUNDING):
        raise ValueError(
            f"result's values range over [{lo:g}, {hi:g}], and the bounds on the triangle density "
            "hold only in [0, 1]. Pass bounds=False."
        )
    (panel,) = axes(ax, 1, (4.0, 3.8))
    if bounds and not panel.findobj(lambda artist: artist.get_gid() == _REGION):
        _draw_bounds(panel)
    colour = None
    for path in points:
        (line,) = panel.plot(*path.T, color=colour, label=None if colour else label)
        colour = line.get_color()
    dots = {"color": colour, "marker": "o", "markersize": 4.5, "linestyle": "", "zorder": 3}
    panel.plot(*points[:, 0].T, markerfacecolor="white", **dots)
    panel.plot(*points[:, -1].T, **dots)
    panel.set(xlabel="edge density", ylabel="triangle density")
    if panel.get_legend_handles_labels()[0]:
        panel.legend(frameon=False, loc="upper left")
    return panel


def _densities(result: Any) -> tuple[Array, Array]:
    """Points of shape (replica, time, 2), and the range of the values that they come from."""
    if isinstance(result, xr.Dataset) and "weights" not in result and "gamma" not in result:
        if "edge" not in result or "triangle" not in result:
            raise ValueError(
                "result has neither kernels nor densities to draw. Run pnsgd with "
                'keep_weights=True, or observe={"edge": edge(), "triangle": triangle()}.'
            )
        seen = result[["edge", "triangle"]].to_dataarray("motif").transpose(..., "motif")
        points = seen.to_numpy().reshape(-1, result.sizes.get("time", 1), 2)
        return points, result.attrs["box"]
    trajectory, motifs = as_trajectory(result, "result"), (edge(), triangle())
    shape = len(trajectory.kernels), len(trajectory.kernels[0])
    points, ranges = np.empty((2, *shape, 2))
    for index in np.ndindex(shape):
        kernel = trajectory.kernel(*index)
        points[index] = [float(motif(kernel)) for motif in motifs]
        ranges[index] = kernel.values.min(), kernel.values.max()
    return points, np.array([ranges.min(), ranges.max()])


def _draw_bounds(ax: Axes) -> None:
    corners = 1 - 1 / np.arange(1, 30)
    e = np.union1d(np.linspace(0, 1, 801), corners)
    least, most = triangle_bounds(e)
    ax.fill_between(e, least, most, color="0.93", linewidth=0, zorder=0, gid=_REGION)
    ax.plot(e, most, color="0.4", linewidth=0.9, linestyle="--", label="Kruskal–Katona")
    ax.plot(e, least, color="0.4", linewidth=0.9, label="Razborov")
    ax.plot(e, e**3, color="0.4", linewidth=0.9, linestyle=":", label="Erdős–Rényi")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
