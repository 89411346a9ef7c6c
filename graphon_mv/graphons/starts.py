"""Reading any form of start, an earlier result included, as a law."""

from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Dirac, Law, Replicas, Tabulated
from graphon_mv.graphons.step import block_widths, grid_labels
from graphon_mv.graphons.tables import own_cells

#: How far the mean of a stored law may be from Γ, as a share of the law's range.
_MEAN_ERROR = 1e-3


def as_law(initial: Any) -> Law:
    """A law is itself, a result is its last law or matrix, and a graphon is a point mass."""
    if isinstance(initial, Law):
        return initial
    if not checks.is_instance(initial, "xarray", "Dataset"):
        return Dirac(initial, "initial")
    initial = own_cells(initial)
    if "weights" in initial:
        return _last_matrices(initial["weights"])
    if not {"gamma", "law_value", "law_weight"} <= set(initial):
        raise ValueError(
            "initial is a Dataset with no last law or matrix. Pass the whole result of a limit "
            "engine, or of pnsgd with keep_weights=True."
        )
    return _last_law(initial)


def _last_matrices(weights: Any) -> Law:
    last = _at_last_time(weights)
    if last.sizes.get("replica") == 1:
        last = last.squeeze("replica")
    last = last.transpose(..., *(dim for dim in last.dims if dim != "replica"))
    law = Replicas(last) if "replica" in last.dims else Dirac(last, "initial")
    grid = grid_labels(last.shape[-1])
    law.run_labels = np.array(last.coords.get("label", grid))
    return law


def _last_law(result: Any) -> Tabulated:
    gamma, stored = _at_last_time(result["gamma"]), result["law_value"].attrs.get("time", 0)
    if "time" in gamma.coords and (last := float(gamma["time"])) != stored:
        raise ValueError(
            f"initial ends at t = {last:g}, but the result keeps its law only at its own last "
            f"time, {stored:g}. Run again with times that end at {last:g}."
        )
    if "time" not in gamma.coords and stored:  # A state at rest has no time, and stores 0.
        raise ValueError(
            f"initial has lost its times, and its law is still that of t = {stored:g}. "
            "Pass the whole result."
        )
    atoms = result[["law_value", "law_weight"]]
    if gamma.ndim > 2 or not set(atoms.dims) <= {"cell", "atom"}:
        raise ValueError(
            f"initial holds several results, of sizes {dict(gamma.sizes)}. Select one of them."
        )
    atoms = atoms.expand_dims([dim for dim in ("cell", "atom") if dim not in atoms.dims])
    values, weights = (
        checks.real_array("initial", table.transpose(..., "atom")) for table in atoms.values()
    )
    widths, x = checks.real_array("initial", result["width"]).ravel(), np.ravel(result["x"])
    in_order = np.array_equal(x, np.ravel(result["y"])) and (np.diff(x) >= 0).all()
    if Cells(widths).count != atoms.sizes["cell"] or not in_order:
        raise ValueError("initial is a result sliced or reordered in x or y. Pass it whole.")
    law = Tabulated(Cells(block_widths(widths, len(x))), values, weights)
    # In a sweep, attributes that differ between runs have become variables.
    known = result.attrs | dict(result.data_vars)
    names = "estimated_error", "sampling_error", "grid_error", "label_error", "averaged"
    total, sampling, grid, labels, averaged = np.nan_to_num([float(known.get(n, 0)) for n in names])
    law.error = float(np.hypot(total or sampling, grid))  # A run with a given dt has no total.
    law.label_error, law.is_averaged = float(labels), bool(averaged)
    _refuse_edits(
        law, law.cells.pack(gamma.to_numpy().reshape(len(x), -1)), result.attrs.get("box", 1)
    )
    return law


def _refuse_edits(law: Tabulated, gamma: checks.Array, box: Any) -> None:
    """A run goes on from the law, so it would ignore a change to Γ."""
    gap = np.abs((law.values * law.weights).sum(axis=1) - gamma).max()
    if not gap <= _MEAN_ERROR * np.ptp(law.values) + checks.ROUNDING * np.abs(box).max():
        raise ValueError(
            f"initial has been changed: its gamma is {gap:.2g} from the mean of its law. Pass the "
            "result as it was, or to start from a kernel alone, result.gamma.isel(time=-1)."
        )


def _at_last_time(data: Any) -> Any:
    return data.isel(time=data.get_index("time").argmax()) if "time" in data.dims else data
