"""A solution and its errors, as the Dataset that a user gets."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_of
from graphon_mv.limit.calls.arguments import Call
from graphon_mv.limit.fingerprint import fingerprint
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.solution import Errors, Solution
from graphon_mv.results.datasets import limit_dataset
from graphon_mv.results.provenance import provenance


@dataclass(frozen=True)
class LabelErrors:
    """What is known of the error from the labels."""

    #: In Γ. None if it was not looked at.
    gamma: float | None = None
    #: Those that count in the result's errors, which are none for a block model that was asked for.
    counted: Errors = field(default_factory=dict)
    #: If the engine used a better rule than the result's cells: what integrating on those loses.
    grid: float | None = None


def as_dataset(
    call: Call, engine: str, solution: Solution, labels: LabelErrors, shown: Cells | None = None
) -> xr.Dataset:
    """The result on the solution's blocks, or on ``shown``, whose nodes are its first tracers."""
    problem, times, cells = call.problem, call.request.times, solution.mean_field.cells
    first, shown = (0, cells.blocks) if shown is None else (cells.blocks.size, shown)
    variables = {name: ("time", value) for name, value in solution.values.items()}
    if len(call.labels):
        variables |= _at_labels(call, solution)
        if problem.initial.label_error:
            within = _change_within_cells(solution, call.labels)
            gamma = np.hypot(labels.counted.get("gamma", 0), within)
            labels = LabelErrors(float(gamma.max()), labels.counted | {"gamma": gamma})
    estimated, value_errors = _total_errors(solution, labels.counted)
    variables |= {f"{name}_error": ("time", error) for name, error in value_errors.items()}
    observed = [
        f"{name}={term}" for name, term in call.request.observed.items() if name != "objective"
    ]
    settings: dict[str, Any] = {
        "resolution": shown.size,
        "averaged": solution.mean_field.start.is_averaged or problem.initial.is_averaged or None,
        "tolerance": call.request.tolerance * problem.width,
        "density": call.request.bins or None,
        "observe": ", ".join(observed) or None,
        "label_error": None
        if labels.gamma is None
        else max(labels.gamma, problem.initial.label_error),
        "grid_error": labels.grid,
        "start_error": problem.initial.error or None,
        "estimated_error": estimated,
    } | solution.attrs
    if "drift" in solution.fields:  # `velocity` and `free_energy` will want to know the problem.
        plain = MeanField(problem, shown) if cells.tracers else solution.mean_field
        settings["fingerprint"] = fingerprint(plain, times[-1])
    attrs = provenance(settings.pop("engine", engine), problem, **settings)

    kept: Any = shown.pack(cells.index[first:, first:]) if cells.tracers else slice(None)
    values, weights = (atoms[kept] if atoms.ndim == 2 else atoms for atoms in solution.law)
    fields = {name: packed[:, kept] for name, packed in solution.fields.items()}
    result = limit_dataset(
        shown, times, fields, variables | solution.variables, (values, weights), attrs
    )
    return result.set_coords(["tag_x", "tag_y"]) if "tag_x" in result else result


def _total_errors(solution: Solution, from_labels: Errors) -> tuple[float | None, Errors]:
    """The worst error, and each observed value's: the engine's, the labels' and the start's."""
    if solution.errors is None:
        return None, {}
    problem = solution.mean_field.problem
    inherited = problem.initial.error / problem.width
    errors = {
        name: np.hypot(np.hypot(own, from_labels.get(name, 0)), inherited * solution.scales[name])
        for name, own in solution.errors.items()
    }
    return solution.worst(errors) * problem.width, {name: errors[name] for name in solution.values}


def _at_labels(call: Call, solution: Solution) -> dict[str, Any]:
    """Γ at the last tracers, or else in the blocks that hold the labels."""
    cells = solution.mean_field.cells
    rows = np.arange(cells.size - len(call.labels), cells.size)
    if not cells.tracers:
        rows = block_of(cells.widths, call.labels)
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
    cells = solution.mean_field.cells.blocks
    gamma = solution.mean_field.cells.unpack(solution.fields["gamma"])[
        :, : cells.size, : cells.size
    ]
    rows = block_of(cells.widths, labels)
    towards = (rows + np.sign(labels - cells.nodes[rows]).astype(int)).clip(0, cells.size - 1)
    towards = np.where(towards == rows, np.abs(rows - 1), towards).clip(max=cells.size - 1)
    shares = np.abs(labels - cells.nodes[rows]) / cells.widths[rows]
    changes = np.abs(gamma[:, towards] - gamma[:, rows])[:, :, rows] * shares[:, None]
    return np.sqrt(np.square(changes + changes.swapaxes(1, 2)).mean(axis=(1, 2)))
