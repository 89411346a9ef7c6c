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
    atoms = max(run.sizes.get("atom", 0) for run in runs)
    runs = _aligned([_pad_law(run, atoms) for run in runs])
    indexes = {dim: run.variables[dim] for run in runs for dim in run.indexes}
    result = xr.Dataset(coords=dict(labels) | indexes)
    for name in _names(run.variables for run in runs):
        if name in indexes:
            continue
        stacked = _stack(name, [run.variables.get(name) for run in runs], labels)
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


def _aligned(runs: list[xr.Dataset]) -> list[xr.Dataset]:
    """The runs on the union of their labels, which may be far larger than all of them together."""
    lengths = {}
    for dim in _names(run.indexes for run in runs):
        own: list[Any] = [run.indexes.get(dim) for run in runs if dim in run.dims]
        if any(i is None or not (i.is_unique or i.equals(own[0])) for i in own):
            raise ValueError(
                f"function's results differ in {dim!r}. Label it in all of them, without repeats."
            )
        lengths[dim] = len(set().union(*own))
    sizes = (v.sizes for run in runs for v in run.variables.values())
    entries = sum(math.prod(lengths.get(dim, n) for dim, n in own.items()) for own in sizes)
    grows = any(run.sizes.get(dim, n) < n for run in runs for dim, n in lengths.items())
    checks.require_memory(
        8 * entries * (1 + grows),
        f"Stacking {len(runs)} runs on the labels {lengths}",
        "Let function return less, or put its results on one grid.",
    )
    unlabelled = {dim for run in runs for dim in run.dims if dim not in run.indexes}
    text = {name: "" for run in runs for name, v in run.variables.items() if _is_text(v)}
    return list(xr.align(*runs, join="outer", copy=False, fill_value=text, exclude=unlabelled))


def _is_text(variable: xr.Variable) -> bool:
    kind = variable.dtype.kind
    return kind == "U" or (kind == "O" and any(isinstance(v, str) for v in variable.values.flat))


def _pad_law(run: xr.Dataset, atoms: int) -> xr.Dataset:
    """More atoms, of weight 0, leave a last law fit to start another run."""
    if "law_weight" not in run or "law_value" not in run or run.sizes["atom"] == atoms:
        return run
    padded = run.isel(atom=np.arange(atoms).clip(max=run.sizes["atom"] - 1))
    weights = padded["law_weight"]
    return padded.assign(
        law_weight=weights.copy(data=weights.data * (np.arange(atoms) < run.sizes["atom"]))
    )


def _stack(name: Any, parts: list[xr.Variable | None], labels: Mapping[str, Array]) -> xr.Variable:
    """One variable of aligned runs. `xarray.concat` is slower, and pads no ragged dimension."""
    present = [part for part in parts if part is not None]
    dims = max((part.dims for part in present), key=len)
    # Labels that all replicas share, or atoms that all cells share, are repeated.
    repeated = {"replica"} if name == "label" else {"cell"}
    if any({*dims}.symmetric_difference(part.dims) - repeated for part in present):
        raise ValueError(
            f"function's results give {name!r} the dimensions {dims} in only some runs. "
            "Give it the same ones in all."
        )
    shape = [max(part.sizes.get(dim, 0) for part in present) for dim in dims]
    whole = all(part is not None and part.size == math.prod(shape) for part in parts)
    text = any(map(_is_text, present))
    kinds = {float if part.dtype == object else part.dtype for part in present}
    dtype = object if text else np.result_type(*kinds, *[float] * (not whole))
    values = np.full((len(parts), *shape), "" if text else 0 if whole else np.nan, dtype)
    for k, part in enumerate(parts):
        if part is not None:
            corner = [slice(part.sizes.get(dim)) for dim in dims]
            values[k, *corner] = part.set_dims(dims).to_numpy()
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
    stacked = _stack(name, parts, labels)
    return stacked.squeeze(item) if stacked.sizes.get(item) == 1 else stacked
