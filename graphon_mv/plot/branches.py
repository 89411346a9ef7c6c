"""Bifurcation diagrams."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.plot.canvas import axes
from graphon_mv.plot.frames import require_variable

_MARKERS = {
    "fold": ("o", "fold"),
    "branch_point": ("s", "branch point"),
    "hopf": ("^", "Hopf point"),
}
#: A state with more blocks than this is drawn by its lowest and highest value alone.
_MOST_BLOCKS = 4


def branches(
    *results: Any,
    variable: str | Callable[[xr.Dataset], Any] = "gamma",
    names: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A bifurcation diagram: stable parts solid, unstable parts dashed, and bifurcations marked.

    Parameters
    ----------
    results : results of `continuation`, or one list of them
        Each gets a colour.
    variable : str or callable
        What to draw against the parameter: a name, or a function from a result to values over
        ``point``. ``"gamma"`` gives a curve for each pair of blocks, or with many blocks, for the
        lowest and the highest value.
    names : list of str, optional
        One for each result, for the legend.
    """
    if len(results) == 1 and isinstance(results[0], list | tuple):
        results = tuple(results[0])
    for result in results or [None]:
        require_variable(result, "results", "fold", "Pass results of continuation.")
    labels = [None] * len(results) if names is None else np.atleast_1d(names).tolist()
    if len(labels) != len(results):
        raise ValueError(f"names must hold {len(results)} names, got {checks.brief(names)}.")
    curves = [_curves(result, variable) for result in results]

    (panel,) = axes(ax, 1, (4.6, 3.4))
    key: dict[str, dict[str, Any]] = {}
    for result, values, label in zip(results, curves, labels, strict=True):
        x, stable = result["parameter"].to_numpy(), result["stable"].to_numpy()
        colour = panel.plot([], [], label=label)[0].get_color()
        # A bifurcation is itself not stable, so a segment is stable if either of its ends is.
        for is_stable, run in groupby(range(len(x) - 1), (stable[:-1] | stable[1:]).__getitem__):
            segments = list(run)
            part = slice(segments[0], segments[-1] + 2)
            style = key["stable" if is_stable else "unstable"] = {"ls": "-" if is_stable else "--"}
            panel.plot(x[part], values[part], color=colour, **style)
        for event, (marker, name) in _MARKERS.items():
            if (at := result[event].to_numpy()).any():
                key[name] = {"marker": marker, "ls": "", "ms": 5, "mfc": "white", "zorder": 3}
                panel.plot(x[at], values[at], color=colour, **key[name])
    for name in sorted(key, key=lambda name: ("marker" in key[name], name)):
        panel.plot([], [], color="0.3", label=name, **key[name])
    title = variable.replace("_", " ") if isinstance(variable, str) else ""
    panel.set(xlabel="parameter", ylabel=r"$\Gamma$ at rest" if title == "gamma" else title)
    if key:
        panel.legend(frameon=False, fontsize="small")
    return panel


def _curves(result: xr.Dataset, variable: Any) -> Array:
    """The values to draw, of shape (points, curves). Curves that coincide would fill the dashes."""
    if "point" not in result.dims or result["parameter"].ndim != 1:
        raise ValueError(
            "results must each be one branch, over point. Select one, or pass it whole."
        )
    if callable(variable):
        values = checks.real_array("variable's result", variable(result))
    else:
        drawn = [str(name) for name in result.data_vars if result[name].dtype.kind == "f"]
        values = (
            result[checks.choice("variable", variable, drawn)].transpose("point", ...).to_numpy()
        )
    if values.shape[:1] != (result.sizes["point"],):
        raise ValueError(
            f"variable must give values for each of {result.sizes['point']} points, got shape "
            f"{values.shape}."
        )
    values = values.reshape(len(values), -1)
    curves = values[:, :1]
    for column in values.T:
        if np.abs(curves.T - column).max(axis=1).min() > 1e-4 * np.ptp(values):
            curves = np.column_stack([curves, column])
        if curves.shape[1] > _MOST_BLOCKS * (_MOST_BLOCKS + 1) // 2:
            return np.column_stack([values.min(axis=1), values.max(axis=1)])
    return curves
