"""Stacking the results of a sweep, so that no number lands under another run's labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array

#: Attributes that describe one run, even where all runs happen to agree.
_PER_RUN = "seed", "verdict", "reason"


def stack_runs(runs: list[xr.Dataset], labels: Mapping[str, Array]) -> xr.Dataset:
    """One Dataset from ``runs``, which are in the row-major order of the grid ``labels``.

    Labelled dimensions meet on the union of their labels, and others are padded at the end. A run
    is NaN, or empty text, wherever it had nothing.
    """
    indexes = {dim: _union(dim, runs) for dim in _names(run.indexes for run in runs)}
    lengths = {dim: max(run.sizes.get(dim, 0) for run in runs) for run in runs for dim in run.dims}
    lengths |= {dim: len(index) for dim, index in indexes.items()}
    runs = [_pad_law(run, lengths.get("atom", 0)) for run in runs]
    places = [_places(run, indexes) for run in runs]
    result = xr.Dataset(coords=dict(labels) | indexes)
    for name in _names(run.variables for run in runs):
        if name in indexes:
            continue
        parts = [run.variables.get(name) for run in runs]
        stacked = _stack(name, parts, places, lengths, labels)
        if all(name not in run.data_vars for run in runs):
            first = stacked[(0,) * len(labels)]
            result.coords[name] = first if stacked.broadcast_equals(first) else stacked
        else:
            result[name] = stacked
    if "law_value" in result:  # Runs that end at different times have no one last law.
        result["law_value"].attrs.setdefault("time", np.nan)
    return _with_attributes(result, runs, labels)


def _names(groups: Any) -> list[Any]:
    return list(dict.fromkeys(name for group in groups for name in group))


def _union(dim: Any, runs: list[xr.Dataset]) -> Array:
    if any(dim in run.dims and dim not in run.indexes for run in runs):
        raise ValueError(f"Only some of function's results label {dim!r}. Label it in all or none.")
    own = [run[dim].to_numpy() for run in runs if dim in run.indexes]
    own = [index.astype(str) if index.dtype == object else index for index in own]
    if all(np.array_equal(index, own[0]) for index in own):
        return own[0]
    if any(len(np.unique(index)) < len(index) for index in own):
        raise ValueError(f"function's results differ in {dim!r} and repeat labels. Drop repeats.")
    return np.unique(np.concatenate(own))


def _places(run: xr.Dataset, indexes: Mapping[Any, Array]) -> dict[Any, Array]:
    """Where each of a run's positions goes."""
    places = {dim: np.arange(length) for dim, length in run.sizes.items()}
    for dim, own in run.indexes.items():
        if not np.array_equal(own, indexes[dim]):
            places[dim] = np.searchsorted(indexes[dim], own)
    return places


def _pad_law(run: xr.Dataset, atoms: int) -> xr.Dataset:
    """More atoms, of weight 0, leave a last law fit to start another run."""
    if "law_weight" not in run or "law_value" not in run or run.sizes["atom"] == atoms:
        return run
    padded = run.isel(atom=np.arange(atoms).clip(max=run.sizes["atom"] - 1))
    weights = padded["law_weight"]
    return padded.assign(
        law_weight=weights.copy(data=weights.data * (np.arange(atoms) < run.sizes["atom"]))
    )


def _stack(
    name: Any,
    parts: list[xr.Variable | None],
    places: list[dict[Any, Array]],
    lengths: Mapping[Any, int],
    labels: Mapping[str, Array],
) -> xr.Variable:
    present = [part for part in parts if part is not None]
    dims = _names(part.dims for part in sorted(present, key=lambda part: -part.ndim))
    shape = tuple(lengths[dim] for dim in dims)
    if any(set(dims) - set(part.dims) - {"cell"} for part in present) and name != "label":
        raise ValueError(
            f"function's results give {name!r} the dimensions {dims} in only some runs. "
            "Give it the same ones in all."
        )
    checks.require_memory(
        8 * len(parts) * math.prod(shape),
        f"Stacking {name} of shape {shape} from {len(parts)} runs",
        "Let function return less, or put its results on one grid.",
    )
    whole = all(part is not None and part.size == math.prod(shape) for part in parts)
    text = any(part.dtype.kind in "OU" for part in present)
    dtype = np.result_type(*{part.dtype for part in present}, *([] if whole else [float]))
    values = np.full(
        (len(parts), *shape), "" if text else 0 if whole else np.nan, object if text else dtype
    )
    for k, (part, place) in enumerate(zip(parts, places, strict=True)):
        if part is not None:
            # Labels that all replicas share, or atoms that all cells share, are repeated.
            where = [place.get(dim, np.arange(lengths[dim])) for dim in dims]
            target: Any = (k, *np.ix_(*where))
            values[target] = part.set_dims(dims).to_numpy()
    values = (values.astype(str) if text else values).reshape(*map(len, labels.values()), *shape)
    return xr.Variable([*labels, *dims], values, _common([part.attrs for part in present]))


def _common(attributes: list[dict[Any, Any]]) -> dict[Any, Any]:
    """Those that all share."""
    return {
        name: value
        for name, value in attributes[0].items()
        if all(np.array_equal(np.ravel(value), np.ravel(own.get(name, ()))) for own in attributes)
    }


def _with_attributes(
    result: xr.Dataset, runs: list[xr.Dataset], labels: Mapping[str, Array]
) -> xr.Dataset:
    """Shared attributes stay attributes, and the others become variables."""
    common = _common([run.attrs for run in runs])
    for name in _names(run.attrs for run in runs):
        if name in common and name not in _PER_RUN:
            result.attrs["run_engine" if name == "engine" else name] = common[name]
            continue
        stacked = _stack_attribute(name, runs, labels)
        if name not in labels or not stacked.broadcast_equals(result[name].variable):
            taken = name == "engine" or name in result.variables or name in result.dims
            result[f"run_{name}" if taken else name] = stacked
    return result


def _stack_attribute(name: str, runs: list[xr.Dataset], labels: Mapping[str, Array]) -> xr.Variable:
    item = f"{name}_item"
    values = [np.ravel(run.attrs.get(name, ())) for run in runs]
    parts = [xr.Variable(item, value) if value.size else None for value in values]
    places = [{item: np.arange(value.size)} for value in values]
    stacked = _stack(name, parts, places, {item: max(map(len, values))}, labels)
    return stacked.squeeze(item) if stacked.sizes.get(item) == 1 else stacked
