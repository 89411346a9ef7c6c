"""A solution and its errors, as the Dataset that a user gets."""

from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_of
from graphon_mv.limit.call import Call
from graphon_mv.limit.fingerprint import fingerprint
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.solution import Errors, Solution
from graphon_mv.results.datasets import limit_dataset
from graphon_mv.results.provenance import provenance


def as_dataset(
    call: Call, engine: str, solution: Solution, label_error: float | None, from_labels: Errors
) -> xr.Dataset:
    """The result. The errors ``from_labels`` are added to the engine's own, in quadrature."""
    problem, times, field = call.problem, call.request.times, solution.mean_field
    cells, blocks = field.cells, field.cells.blocks
    variables = {name: ("time", value) for name, value in solution.values.items()}
    if len(call.labels):
        variables |= _at_labels(call, solution)
        if problem.initial.stands_for_function:
            within = _change_within_cells(solution, call.labels)
            from_labels = from_labels | {"gamma": np.hypot(from_labels.get("gamma", 0), within)}
            label_error = max(label_error or 0, within.max())
    estimated = None
    if solution.errors is not None:
        errors = {k: np.hypot(own, from_labels.get(k, 0)) for k, own in solution.errors.items()}
        for name in solution.values:
            inherited = problem.initial.error / problem.width * solution.scales[name]
            variables[f"{name}_error"] = "time", np.hypot(errors[name], inherited)
        estimated = float(np.hypot(solution.worst(errors) * problem.width, problem.initial.error))

    settings: dict[str, Any] = {
        "resolution": blocks.size,
        "averaged": field.start.is_averaged or None,
        "tolerance": call.request.tolerance * problem.width,
        "density": call.request.bins or None,
        "observe": ", ".join(f"{k}={v}" for k, v in list(call.request.observed.items())[1:])
        or None,
        "label_error": label_error and float(label_error),
        "start_error": problem.initial.error or None,
        "estimated_error": estimated,
    } | solution.attrs
    if "drift" in solution.fields:  # `velocity` and `free_energy` will want to know the problem.
        plain = MeanField(problem, blocks) if cells.tracers else field
        settings["fingerprint"] = fingerprint(plain, times[-1])
    attrs = provenance(settings.pop("engine", engine), problem, **settings)

    kept: Any = blocks.pack(cells.index) if cells.tracers else slice(None)
    values, weights = (atoms[kept] if atoms.ndim == 2 else atoms for atoms in solution.law)
    fields = {name: packed[:, kept] for name, packed in solution.fields.items()}
    result = limit_dataset(
        blocks, times, fields, variables | solution.variables, (values, weights), attrs
    )
    return result.set_coords([name for name in ("tag_x", "tag_y") if name in result])


def _at_labels(call: Call, solution: Solution) -> dict[str, Any]:
    """Γ at the tracers, or else in the blocks that hold the labels."""
    cells = solution.mean_field.cells
    rows = (
        np.arange(cells.blocks.size, cells.size)
        if cells.tracers
        else block_of(cells.widths, call.labels)
    )
    pairs, dims = cells.index[np.ix_(rows, rows)], ("time", "label_x", "label_y")
    names = {"gamma": "gamma_at", "gamma_stderr": "gamma_at_stderr"}
    found = {
        new: (dims, solution.fields[old][:, pairs])
        for old, new in names.items()
        if old in solution.fields
    }
    return found | {dim: (dim, call.labels) for dim in dims[1:]}


def _change_within_cells(solution: Solution, labels: Array) -> Array:
    """An earlier result holds Γ only at its nodes. This is how far that may be from Γ at labels."""
    cells: Cells = solution.mean_field.cells.blocks
    gamma = solution.mean_field.cells.unpack(solution.fields["gamma"])[
        :, : cells.size, : cells.size
    ]
    rows = block_of(cells.widths, labels)
    towards = (rows + np.sign(labels - cells.nodes[rows]).astype(int)).clip(0, cells.size - 1)
    towards = np.where(towards == rows, np.abs(rows - 1), towards).clip(max=cells.size - 1)
    shares = np.abs(labels - cells.nodes[rows]) / cells.widths[rows]
    changes = np.abs(gamma[:, towards] - gamma[:, rows])[:, :, rows] * shares[:, None]
    return np.sqrt(np.square(changes + changes.swapaxes(1, 2)).mean(axis=(1, 2)))
