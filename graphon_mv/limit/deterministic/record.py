"""What a deterministic engine records at the saved times."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.objectives.features import IDENTITY, Feature

#: φ ↦ E φ(X) in each class.
MeanOf: TypeAlias = Callable[[Feature], Tensor]


class Record:
    """The fields and the observed values of one run, time by time."""

    def __init__(self, classes: CellClasses, request: Request) -> None:
        size, saves = classes.cells.size, len(request.times)
        checks.require_memory(
            8 * 3 * (8 + request.bins) * saves * size**2,
            f"Saving {saves} times at resolution={size}",
            "Save fewer times, or lower resolution.",
        )
        self._classes, self._request = classes, request
        self._fields: dict[str, list[Tensor]] = defaultdict(list)
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, mean_of: MeanOf, fields: Mapping[str, Tensor]) -> None:
        """Record the next time."""
        classes = self._classes
        gamma = mean_of(IDENTITY).clamp(*classes.problem.box)
        for name, packed in {"gamma": gamma, **fields}.items():
            self._fields[name].append(packed.clone())
        if self._request.keeps_moments:
            moments = [gamma, *map(mean_of, classes.field.entrywise)]
            self._fields["moments"].append(torch.stack(moments, dim=1))
        observed = classes.field.values(
            self._request.observed,
            lambda feature: classes.on_cells(gamma if feature is IDENTITY else mean_of(feature)),
        )
        for name, value in observed.items():
            self._values[name].append(float(value))

    def solution(self, law: tuple[Tensor, Tensor], **effort: Any) -> Solution:
        """The run on all cells, with its last ``law`` and what it needed."""
        of_cell = self._classes.of_cell.numpy()
        atoms, weights = (a.numpy()[of_cell] if a.ndim == 2 else a.numpy().copy() for a in law)
        return Solution(
            self._classes.field,
            self._request,
            {name: torch.stack(rows).numpy()[:, of_cell] for name, rows in self._fields.items()},
            {name: np.array(values) for name, values in self._values.items()},
            (atoms, weights),
            attrs=effort,
        )


def atom_fields(
    classes: CellClasses, t: float, values: Tensor, weights: Tensor
) -> tuple[MeanOf, dict[str, Tensor]]:
    """The arguments of `Record.add` for weighted atoms: their variance and their mean drift."""
    moments = classes.moments(values, weights)
    drift = classes.drift(classes.forces(t, moments), values)
    return lambda feature: (feature(values) * weights).sum(dim=1), {
        "variance": ((values - moments[0][:, None]).square() * weights).sum(dim=1),
        "drift": (drift * weights).sum(dim=1),
    }
