"""The one gate through which every form of graphon enters."""

import os
from numbers import Number
from typing import Any, TypeAlias

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.functions import FunctionGraphon
from graphon_mv.graphons.step import (
    StepGraphon,
    block_widths,
    common_refinement,
    grid_labels,
)

Graphon: TypeAlias = StepGraphon | FunctionGraphon

#: A number, ``f(x, y)``, a square array, tensor, DataArray or sparse matrix, a networkx graph,
#: or a `StepGraphon`.
GraphonLike: TypeAlias = Any

#: Cells a side on which a function is evaluated by a routine that takes no ``resolution``.
FUNCTION_RESOLUTION = 256


def as_graphon(graphon: GraphonLike, name: str = "graphon") -> Graphon:
    """Read any form of graphon. ``name`` is what errors call it."""
    if isinstance(graphon, StepGraphon | FunctionGraphon):
        return graphon
    if checks.is_instance(graphon, "networkx", "Graph"):
        from graphon_mv.graphons.networks import from_networkx

        return from_networkx(graphon, name=name)
    if checks.is_instance(graphon, "xarray", "Dataset"):
        raise TypeError(
            f"{name} is a whole result, not one graphon. "
            "Pick a kernel from it, as in result.gamma.sel(time=1)."
        )
    if isinstance(graphon, str | os.PathLike):
        raise TypeError(
            f"{name} must be a graphon, got the text {checks.brief(str(graphon))}. "
            "Read a saved result with load(path) first."
        )
    if callable(graphon):
        return FunctionGraphon(graphon, name)
    if isinstance(graphon, Number) or getattr(graphon, "ndim", None) == 0:
        return StepGraphon([[checks.number(name, graphon)]], name=name).made_from([[graphon]], None)
    return StepGraphon(graphon, name=name)


def as_step_graphon(
    graphon: GraphonLike, resolution: int | None = None, *, name: str = "graphon"
) -> StepGraphon:
    """Any form of graphon as a `StepGraphon`.

    With ``resolution``, it is evaluated at the midpoints of that many equal cells a side.
    Without, a step graphon keeps its own blocks and a function gets 256 cells a side.
    """
    kernel = as_graphon(graphon, name)
    if resolution is None and isinstance(kernel, StepGraphon):
        return kernel
    size = FUNCTION_RESOLUTION if resolution is None else checks.count("resolution", resolution)
    checks.require_memory(64 * size**2, f"resolution={size}", "Lower it.")
    labels = grid_labels(size)
    step = StepGraphon(kernel(labels[:, None], labels), name=name)
    if isinstance(kernel, FunctionGraphon) and kernel.holds_parameters(labels[:: size // 8 + 1]):
        return step.cut_off_by("as_step_graphon")
    return step.derived_from(kernel, "as_step_graphon")


def coarsen(graphon: GraphonLike, resolution: int) -> StepGraphon:
    """The averages of a graphon over ``resolution`` equal cells a side.

    They are exact for a step graphon. A function is averaged over 256 or more midpoints a side.
    """
    size = checks.count("resolution", resolution)
    kernel = as_graphon(graphon)
    if not isinstance(kernel, StepGraphon):
        kernel = as_step_graphon(kernel, size * -(-FUNCTION_RESOLUTION // size))
    checks.require_memory(32 * size * max(size, kernel.size), f"resolution={size}", "Lower it.")
    means = block_averages(kernel.values, kernel.widths, block_widths(None, size))
    return StepGraphon((means + means.T) / 2).derived_from(kernel, "coarsen")


def block_averages(values: Array, widths: Array, target: Array) -> Array:
    """Average kernels of shape (..., m, m) on blocks ``widths`` over the blocks ``target``."""
    pieces, old, new = common_refinement(widths, target)
    firsts = np.searchsorted(new, np.arange(len(target)))
    shares = pieces / np.add.reduceat(pieces, firsts)[new]
    for _ in "xy":
        values = np.add.reduceat(values.take(old, axis=-1) * shares, firsts, -1).swapaxes(-1, -2)
    return values
