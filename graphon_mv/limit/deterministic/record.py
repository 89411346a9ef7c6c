"""What a deterministic engine records at the saved times."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import DIAGNOSTICS, LOCAL_TIMES, Solution
from graphon_mv.objectives.evaluation import distinct
from graphon_mv.objectives.features import IDENTITY, Feature

#: φ ↦ E φ(X) in each class.
MeanOf: TypeAlias = Callable[[Feature], Tensor]
#: Objectives are evaluated at this many times at once, if the kernels have at most this size.
_BATCH, _LARGEST_IN_BATCH = 8, 128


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
        self._values: dict[str, list[Tensor]] = defaultdict(list)
        #: The observed objectives' moments, at the times whose values are still to be computed.
        self._waiting: list[dict[Feature, Tensor]] = []
        self._features = distinct(f for each in request.observed.values() for f in each.features)

    def add(self, mean_of: MeanOf, fields: Mapping[str, Tensor]) -> None:
        """Record the next time. The ``fields`` are kept, and must not change later."""
        classes = self._classes
        gamma = (mean := mean_of(IDENTITY)).clamp(*classes.problem.box)
        for name, packed in {"gamma": mean.clone(), **fields}.items():
            if self._request.diagnostics or name not in DIAGNOSTICS:
                self._fields[name].append(packed)
        if self._request.keeps_moments:
            moments = [gamma, *map(mean_of, classes.field.entrywise)]
            self._fields["moments"].append(torch.stack(moments, dim=1))
        self._waiting.append({f: gamma if f is IDENTITY else mean_of(f) for f in self._features})
        if len(self._waiting) == _BATCH or classes.cells.size > _LARGEST_IN_BATCH:
            self._observe()

    def solution(self, law: tuple[Tensor, Tensor], **effort: Any) -> Solution:
        """The run on all cells, with its last ``law`` and what it needed."""
        self._observe()
        on_cells = self._classes.on_cells
        atoms, weights = (on_cells(a, 0).numpy() if a.ndim == 2 else a.numpy().copy() for a in law)
        fields = {
            name: on_cells(torch.stack(rows), 1).numpy() for name, rows in self._fields.items()
        }
        clipped = _clipped(fields, self._classes.problem.box)
        return Solution(
            self._classes.field,
            self._request,
            fields | clipped,
            {name: torch.cat(values).numpy() for name, values in self._values.items()},
            (atoms, weights),
            attrs=effort,
            unclipped={name: fields[name] for name in clipped},
        )

    def _observe(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            observed = self._classes.field.values(
                self._request.observed,
                lambda f: self._classes.on_cells(torch.stack([each[f] for each in waiting])),
            )
            for name, values in observed.items():
                self._values[name].append(values.expand(len(waiting)))


def _clipped(fields: dict[str, Array], box: tuple[float, float]) -> dict[str, Array]:
    """The fields that an error could take out of their ranges, put back within them."""
    found = {"gamma": fields["gamma"].clip(*box), "variance": fields["variance"].clip(min=0)}
    for name in fields.keys() & LOCAL_TIMES:
        found[name], highest = np.empty_like(fields[name]), 0
        # np.maximum.accumulate is many times slower on this axis.
        for row, out in zip(fields[name], found[name], strict=True):
            highest = np.maximum(row, highest, out=out)
    if "density" in fields:
        found["density"] = density = fields["density"].clip(min=0)
        density /= density.mean(axis=2, keepdims=True) * (box[1] - box[0])
    return found
