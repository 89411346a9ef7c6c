"""The names, dimensions and coordinates that results share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import midpoints

_DEFAULT_BINS = 64
_LONG_NAMES = {
    "gamma": "Γ, the conditional mean of X",
    "gamma_stderr": "standard error of Γ",
    "variance": "conditional variance of X",
    "local_time_lo": "conditional mean of L⁻",
    "local_time_hi": "conditional mean of L⁺",
    "density": "conditional density of X, averaged over each bin",
    "drift": "conditional mean of the drift",
    "wall_lo": "rate of the conditional mean of L⁻",
    "wall_hi": "rate of the conditional mean of L⁺",
    "log_density": "conditional mean of log p(X)",
}
#: What the result of a limit engine may hold.
LIMIT_NAMES = (
    *_LONG_NAMES, "objective", "objective_error", "std", "density_error", "gamma_at",
    "gamma_at_stderr", "label_x", "label_y", "law_value", "law_weight", "stable", "relaxation_time",
    "path", "path_local_time_lo", "path_local_time_hi", "tag", "tag_x", "tag_y", "time", "x", "y",
    "width", "label", "cell", "atom", "value", "gamma_metastable",
)  # fmt: skip


def grid_coordinates(widths: Array) -> dict[str, Any]:
    """``x`` and ``y`` at the cells' midpoints, with each cell's ``width`` and ``label``."""
    centres = midpoints(widths)
    return {"x": centres, "y": centres, "width": ("x", widths.copy()), "label": ("x", centres)}


def density_bins(density: bool | int | None) -> int:
    """The number of equal bins over the box that ``density=`` asks for; 0 for none."""
    if density is None or isinstance(density, bool | np.bool_):
        return _DEFAULT_BINS if density else 0
    return checks.count("density", density)


def limit_dataset(
    cells: Cells,
    times: Array,
    fields: Mapping[str, Array],
    others: Mapping[str, Any],
    law: tuple[Array, Array],
    attrs: dict[str, Any],
) -> xr.Dataset:
    """The result of a limit engine.

    Parameters
    ----------
    fields
        Packed arrays of shape (time, cells); ``"density"`` has shape (time, cells, bins).
    others
        Further variables, as `xarray.Dataset` takes them.
    law
        Values and weights of atoms at the last time, each of shape (cells, atoms) or (atoms,).
        A later run starts from them.
    """
    variables: dict[str, Any] = {}
    for name, packed in fields.items():
        dims, meaning = ("time", "x", "y", "value")[: packed.ndim + 1], _LONG_NAMES.get(name, name)
        variables[name] = dims, cells.unpack(packed, axis=1), {"long_name": meaning}
    variables |= others
    for name, atoms in zip(("law_value", "law_weight"), law, strict=True):
        variables[name] = ("cell", "atom")[-atoms.ndim :], atoms, {"time": float(times[-1])}
    coordinates = {"time": times, **grid_coordinates(cells.widths)}
    if "density" in fields:
        lo, hi = attrs["box"]
        edges = np.linspace(lo, hi, fields["density"].shape[-1] + 1)
        coordinates["value"] = (edges[:-1] + edges[1:]) / 2
    return xr.Dataset(variables, coordinates, attrs)
