"""Reading any form of start, an earlier result included, as a law."""

from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Dirac, Law, Replicas, Tabulated


def as_law(initial: Any) -> Law:
    """A law is itself, a result is its last law or matrix, and a graphon is a point mass."""
    if isinstance(initial, Law):
        return initial
    if not checks.is_instance(initial, "xarray", "Dataset"):
        return Dirac(initial, "initial")
    if "weights" in initial:
        weights = initial["weights"]
        last = weights.isel(time=-1) if "time" in weights.dims else weights
        if "replica" in last.dims and last.sizes["replica"] > 1:
            return Replicas(last.transpose("replica", "x", "y").to_numpy())
        return Dirac(last.squeeze("replica") if "replica" in last.dims else last, "initial")
    if "law_value" not in initial or "law_weight" not in initial:
        raise ValueError(
            "initial is a Dataset with no last law or matrix. Pass the whole result of a limit "
            "engine, or of pnsgd with keep_weights=True."
        )
    return _last_law(initial)


def _last_law(result: Any) -> Tabulated:
    values, weights = result["law_value"], result["law_weight"]
    if "time" in result.coords:
        last, stored = np.ravel(result["time"])[-1], values.attrs["time"]
        if last != stored:
            raise ValueError(
                f"initial ends at t = {last:g}, but the result keeps its law only at its own last "
                f"time, {stored:g}. Run again with times that end at {last:g}."
            )
    cells, x = Cells(np.atleast_1d(result["width"])), np.atleast_1d(result["x"])
    in_order = np.array_equal(x, result["y"]) and (np.diff(x) > 0).all()
    if cells.count != result.sizes["cell"] or not in_order:
        raise ValueError("initial is a result sliced or reordered in x or y. Pass it whole.")
    return Tabulated(cells, values.to_numpy().copy(), weights.to_numpy().copy())
