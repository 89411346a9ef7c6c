"""An observed value in time: its limit, and how far a finite system is expected to stray."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from scipy.special import ndtri

from graphon_mv import checks
from graphon_mv.plot.canvas import axes
from graphon_mv.plot.frames import require_variable
from graphon_mv.response.fluctuations import predicted_variance


def band(
    result: xr.Dataset,
    n: int | None = None,
    *,
    run: xr.Dataset | None = None,
    observable: str | None = None,
    labels: str | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The limit's curve, in the band that should hold F(W⁽ⁿ⁾(t)) at each time.

    The band is centred on the limit. It leaves out the bias of order 1/n, and that of the step.

    Parameters
    ----------
    result : result of `fluctuations` or `fluctuation_study`, with many times
    n : int, optional
        By default that of ``run``.
    run : result of `pnsgd`, optional
        Its replicas are drawn too. It must have observed the same name.
    observable : str, optional
        Needed if there are several.
    labels : {"grid", "random"}, optional
        By default those of ``run``, and otherwise ``"grid"``.
    level : float
        The share of runs that the band should hold.
    """
    require_variable(result, "result", "entry_variance", "Pass the result of fluctuations.")
    if result.sizes.get("time", 1) < 2:
        raise ValueError("result has one time, and a curve needs more. Save many times.")
    names = np.ravel(result["observable"]).tolist()
    is_clear = observable is None and len(names) == 1
    name = names[0] if is_clear else checks.choice("observable", observable, names)
    known: dict[str, Any] = {}
    if run is not None:
        known = require_variable(run, "run", name, f"Run pnsgd with {name!r} in observe.").attrs
    if n is None and "n" not in known:
        raise TypeError("band needs n, as in band(result, 128), or a run of pnsgd.")
    size = checks.count("n", known["n"] if n is None else n)
    if size != known.get("n", size):
        raise ValueError(f"n={n}, but run has {known['n']} vertices. Leave n out.")
    if not 0 < checks.number("level", level) < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, as 0.95 does, got {level}.")
    labels = labels or ("random" if known.get("labels") == "random" else "grid")
    own = result.sel(observable=name) if "observable" in result.dims else result
    reach = ndtri((1 + level) / 2) * predicted_variance(own, size, labels) ** 0.5

    (panel,) = axes(ax, 1, (4.4, 3.1))
    times, mean = own["time"], own["mean"]
    (line,) = panel.plot(times, mean, label="limit", zorder=3)
    style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
    key = f"{100 * level:g}% of runs, $n$ = {size}"
    panel.fill_between(times, mean - reach, mean + reach, label=key, **style)
    if run is not None:
        paths = panel.plot(run["time"], run[name].transpose("time", ...), color="0.3", lw=0.5)
        paths[0].set_label("PNSGD")
    panel.set(xlabel="$t$", ylabel=name)
    panel.legend(frameon=False)
    return panel
