"""What an engine finds on its cells, and the one measure of how wrong that may be."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request

#: The size of the error at each time, for each of `Solution.quantities`, in its own units.
Errors: TypeAlias = dict[str, Array]

LOCAL_TIMES = "local_time_lo", "local_time_hi"
#: The fields that only `Request.diagnostics` asks for.
DIAGNOSTICS = "drift", "wall_lo", "wall_hi", "log_density"


@dataclass(eq=False)
class Solution:
    """One run of an engine.

    Attributes
    ----------
    fields
        Packed arrays of shape (time, cells). ``"density"`` has shape (time, cells, bins).
    values
        The value of each observed objective, of shape (time,).
    law
        Values and weights of atoms at the last time, each of shape (cells, atoms) or (atoms,).
    errors
        None while they are not known.
    attrs, variables
        Whatever else the engine adds to the Dataset: its settings and effort, or paths.
    unclipped
        Fields as they were before being held to their ranges.
    """

    mean_field: MeanField
    request: Request
    fields: dict[str, Array]
    values: dict[str, Array]
    law: tuple[Array, Array]
    errors: Errors | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)
    unclipped: dict[str, Array] = field(default_factory=dict)

    @cached_property
    def quantities(self) -> dict[str, Array]:
        """Everything that a tolerance governs. A density counts by the probability of each bin."""
        fields, width = self.fields, self.mean_field.problem.width
        std = np.copysign(np.sqrt(np.abs(fields["variance"])), fields["variance"])
        found = {"gamma": fields["gamma"], "std": std}
        found |= {name: fields[name] for name in LOCAL_TIMES if name in fields}
        if "density" in fields:
            found["density"] = fields["density"] * (width / self.request.bins)
        return found | self.values

    def size(self, squares: Array, cells: Cells | None = None) -> Array:
        """The size at each time of an error in a quantity, from estimates of its squares."""
        if squares.ndim == 1:
            return np.sqrt(np.maximum(squares, 0))
        over_cells = squares.mean(axis=2) if squares.ndim == 3 else squares
        return (cells or self.mean_field.cells).norm_from_squares(over_cells)

    def gaps(self, other: "Solution") -> Errors:
        """How far this run is from another on the same cells."""
        theirs = other.quantities
        return {name: self.size((q - theirs[name]) ** 2) for name, q in self.quantities.items()}

    def worst(self, errors: Mapping[str, Array]) -> float:
        """The largest of ``errors`` as a share of the box's width, to compare with a tolerance."""
        return float(np.max([(error / self.scales[name]).max() for name, error in errors.items()]))

    @cached_property
    def scales(self) -> dict[str, Any]:
        """The error in each quantity that counts as much as the whole box does in Γ.

        A local time grows without bound, so past the box's width its error is relative. So is that
        of a large value, and a steep objective may err by as much as Γ's error makes it.
        """
        width, gamma = self.mean_field.problem.width, self.fields["gamma"]
        scales: dict[str, Any] = {"gamma": width, "std": width, "density": 1.0}
        for name in self.fields.keys() & LOCAL_TIMES:
            scales[name] = np.maximum(width, self.size(self.fields[name] ** 2))
        for name, value in self.values.items():
            slope = self.mean_field.slope(self.request.observed[name], gamma[[0, -1]])
            scales[name] = np.maximum(width * max(slope, 1), np.abs(value))
        return scales
