"""What a deterministic engine records at the saved times, and the Dataset made from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.cell_classes import Lumps
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.results.datasets import limit_dataset

_LONG_NAMES = {
    "drift": "conditional mean of the drift",
    "wall_lo": "rate of the conditional mean of L⁻",
    "wall_hi": "rate of the conditional mean of L⁺",
    "log_density": "conditional mean of log p(X)",
}


class Snapshots:
    """The fields of one run, each of shape (time, lumps, ...), and its last law."""

    law: tuple[Tensor, Tensor]

    def __init__(self, lumps: Lumps, times: Array, bins: int = 0) -> None:
        size = lumps.cells.size
        checks.require_memory(
            8 * 3 * (8 + bins) * len(times) * size**2,
            f"Saving {len(times)} times at resolution={size}",
            "Save fewer times, or lower resolution.",
        )
        self.lumps, self.times = lumps, times
        self.fields: dict[str, Tensor] = {}
        self.objective: list[float] = []
        #: What the run needed, for the result's attributes.
        self.effort: dict[str, int] = {}
        self._of_cell, self._area = lumps.of_cell, lumps.area

    def add(self, moments: Tensor, fields: Mapping[str, Tensor]) -> None:
        """Record the next time."""
        gamma = moments[0].clamp(*self.lumps.problem.box)
        for name, values in {"gamma": gamma, **fields}.items():
            if name not in self.fields:
                self.fields[name] = values.new_empty(len(self.times), *values.shape)
            self.fields[name][len(self.objective)] = values
        self.objective.append(self.lumps.value(torch.cat([gamma[None], moments[1:]])))

    def gaps(self, other: "Snapshots", name: str) -> Array:
        """The RMS difference of a field from that of an earlier run, at each time."""
        mine, theirs = self.fields[name], other.fields[name]
        if mine.shape != theirs.shape:  # Lumps have parted since.
            theirs = theirs[:, other._of_cell[self.lumps.first]]
        same = (mine == theirs) | (mine.isnan() & theirs.isnan())
        squares = torch.where(same, 0, mine - theirs).square_().view(*mine.shape[:2], -1)
        return (squares.mean(dim=2) @ self._area).sqrt().numpy()

    def dataset(self, attrs: dict[str, Any]) -> xr.Dataset:
        """The result, on all cells."""
        lump, field = self._of_cell.numpy(), self.lumps.field
        values, weights = (a.numpy()[lump] if a.ndim == 2 else a.numpy().copy() for a in self.law)
        result = limit_dataset(
            self.lumps.cells,
            self.times,
            {name: packed.numpy()[:, lump] for name, packed in self.fields.items()},
            objective=np.array(self.objective),
            law=(values, weights),
            attrs=attrs | self.effort | {"fingerprint": fingerprint(field, self.times[-1])},
        )
        for name in _LONG_NAMES.keys() & self.fields.keys():
            result[name].attrs["long_name"] = _LONG_NAMES[name]
        return result


def fingerprint(field: MeanField, horizon: float) -> Array:
    """The horizon, then F, its partials and σ on fixed inputs: lambdas all print alike."""
    lo, hi = field.problem.box
    shares = torch.from_numpy(np.random.default_rng(0).uniform(0.1, 0.9, field.cells.count))
    gamma = lo + (hi - lo) * shares
    with torch.no_grad():
        moments = torch.stack([feature(gamma) for feature in field.features])
        marks = [field.value(moments), field.partials(moments).square().mean()]
        marks += [field.sigma(share * horizon, gamma).mean() for share in np.linspace(0, 1, 9)]
    return np.array([horizon, *map(float, marks)])


def atom_fields(lumps: Lumps, values: Tensor, weights: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The moments of weighted atoms, their variance and their mean drift."""
    moments = lumps.moments(values, weights)
    drift = lumps.field.drift(lumps.partials(moments), values)
    return moments, {
        "variance": ((values - moments[0][:, None]).square() * weights).sum(dim=1),
        "drift": (drift * weights).sum(dim=1),
    }
