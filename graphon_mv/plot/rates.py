"""The gaps of a convergence study against n."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from graphon_mv.checks import ROUNDING, Array
from graphon_mv.plot.canvas import axes
from graphon_mv.plot.frames import require_variable


def gaps(study: xr.Dataset, *, l2: bool = True, ax: Axes | None = None) -> Axes:
    """maxₜ ‖W⁽ⁿ⁾(t) - Γ(t)‖□ against n on log axes, with the fitted rate and its interval.

    Each dot is one replica's lower bound, to which the rate is fitted. The band runs from the
    lower to the upper bound, in geometric means over replicas. Gaps of zero are left out.

    Parameters
    ----------
    study : result of `convergence_study`
        Or of `nn.convergence_study`, which gives dots and a rate for each quantity.
    l2 : bool
        Also draw the L² gap, and the level that the limit's variance predicts for it.
    """
    if isinstance(study, xr.Dataset) and "quantity" in study.dims:
        return _quantities(study, ax)
    for variable in "gap", "cut_upper", "rate":
        require_variable(study, "study", variable, "Pass the result of convergence_study.")
    if study["gap"].dims != ("n", "replica"):
        raise ValueError(
            f"study has gaps over {study['gap'].dims}, not (n, replica). Pass one whole result of "
            "convergence_study."
        )
    width = np.ptp(study.attrs["box"]) if "box" in study.attrs else float(study["l2"].max()) or 1.0
    zero = ROUNDING * width
    sizes, lower = study["n"].to_numpy(), study["gap"].where(study["gap"] > zero).to_numpy()
    worst = study[["cut_upper", "l2"]].max("time")
    upper, squares = (_centre(worst[name].where(worst[name] > zero)) for name in worst)

    panel = _log_axes(ax, sizes)
    if np.isnan(lower).all():
        panel.set(xlim=sizes[[0, -1]], ylim=(zero, width))
        panel.text(0.5, 0.5, "every gap is zero", ha="center", transform=panel.transAxes)
        return panel
    colour = _draw_dots(panel, sizes, lower, "cut norm")
    band: dict[str, Any] = {"alpha": 0.2, "linewidth": 0, "label": "its bracket"}
    panel.fill_between(sizes, _centre(lower), upper, color=colour, **band)
    _draw_fit(panel, study, _centre(lower), colour)
    if l2:
        _draw_l2(panel, sizes, squares, study["l2_predicted"].to_numpy().max(), zero)
    _add_legend(panel, room=0.45)
    return panel


def _quantities(study: xr.Dataset, ax: Axes | None) -> Axes:
    panel = _log_axes(ax, study["n"].to_numpy())
    for name in study["quantity"].to_numpy():
        own = study.sel(quantity=name)
        gap = own["gap"].where(own["gap"] > 0).to_numpy()
        if not np.isnan(gap).all():
            colour = _draw_dots(panel, own["n"].to_numpy(), gap, "_dots")
            _draw_fit(panel, own, _centre(gap), colour, f"{name}: ")
    if panel.lines:
        _add_legend(panel, room=0.12 * study.sizes["quantity"])
    return panel


def _add_legend(panel: Axes, room: float) -> None:
    # Room for the legend below the lines, and for the name of the L² gap above them.
    lowest, highest = panel.dataLim.intervaly
    span = max(highest / lowest, 2)
    panel.set_ylim(lowest / span**room, highest * span**0.2)
    panel.legend(
        loc="lower left",
        frameon=False,
        borderpad=0.1,
        fontsize="small",
        handlelength=1.4,
        labelspacing=0.3,
    )


def _log_axes(ax: Axes | None, sizes: Array) -> Axes:
    (panel,) = axes(ax, 1, (4.2, 3.4))
    panel.set(xscale="log", yscale="log", xlabel="$n$", ylabel="largest gap over time")
    panel.set_xticks(sizes, [str(n) for n in sizes])
    panel.set_xticks([], minor=True)
    return panel


def _draw_dots(ax: Axes, sizes: Array, gaps: Array, label: str) -> Any:
    """One for each replica. It gives their colour."""
    (line,) = ax.plot(np.repeat(sizes, gaps.shape[1]), gaps.ravel(), "o", ms=3, label=label)
    return line.get_color()


def _centre(gaps: Array | xr.DataArray) -> Array:
    """The geometric mean over replicas, which is what a fit on log axes sees."""
    return np.exp(np.log(np.asarray(gaps)).mean(axis=1))


def _draw_fit(ax: Axes, study: xr.Dataset, centres: Array, colour: Any, name: str = "") -> None:
    rate, low, high = (float(study[name]) for name in ("rate", "rate_ci_low", "rate_ci_high"))
    if np.isnan(rate):
        return
    sizes = study["n"].to_numpy()[np.isfinite(centres)].astype(float)
    scale = np.exp(np.nanmean(np.log(centres)) - rate * np.log(sizes).mean())
    interval = f" [${low:.2f}$, ${high:.2f}$]" if low < high else ""
    label = f"{name}$n^{{{rate:.2f}}}${interval}"
    ax.plot(sizes, scale * sizes**rate, color=colour, linewidth=1, label=label)


def _draw_l2(ax: Axes, sizes: Array, gaps: Array, level: float, zero: float) -> None:
    """Named in place, since a longer legend would cover the lines."""
    style: dict[str, Any] = {"color": "0.35", "linewidth": 1}
    ax.plot(sizes, gaps, marker="s", markersize=3, label="_l2", **style)
    name, top = "$L^2$", np.fmax.reduce(gaps)
    if level > zero:
        ax.axhline(level, linestyle=":", label="_l2_predicted", **style)
        name, top = f"{name}, and its predicted level", np.fmax(top, level)
    ax.annotate(name, (sizes[0], top), (0, 4), textcoords="offset points", fontsize="small")
