"""A claimed limit of a network, and how far a run with cloned neurons is from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.metrics.cut_norm import matrix_bracket
from graphon_mv.nn.network import Network, Start
from graphon_mv.nn.results import Observers, parameters

#: A larger difference is summed with random signs into this many numbers, which keeps its RMS to
#: about 3% and bounds the memory of a study.
_MOST_NUMBERS = 512


@dataclass(frozen=True)
class Quantity:
    """The loss, an observed value or a kernel, as claimed."""

    #: Of shape (time, ...).
    values: Array
    #: A kernel's box's width, or else the range of 0 and the values, the start's included.
    scale: float
    #: The solver's error in it.
    error: float
    is_kernel: bool

    def sketch(self, difference: Array) -> Array:
        """One time's ``difference`` as a column of few numbers, with about the same RMS."""
        if difference.size <= _MOST_NUMBERS:
            return difference.reshape(-1, 1)
        signs = np.random.default_rng(0).choice([-1, 1], difference.size)
        sums = np.bincount(np.arange(difference.size) % _MOST_NUMBERS, signs * difference.ravel())
        return sums[:, None] * math.sqrt(_MOST_NUMBERS / difference.size)


class Claim:
    """A result of `limit`, at ``times``. Its labels are those of the study's ``start``."""

    def __init__(
        self, network: Network, limit: Any, times: Array, observe: Mapping[str, Any] | None
    ) -> None:
        self.times, self.start = times, _start_of(network, limit)
        self._observers = Observers(network, observe)
        first, claimed = self.values(self.start.tensors()), [parameters(limit, t) for t in times]
        rows, error = [self.values(p) for p in claimed], limit.attrs.get("estimated_error", 0.0)
        self.quantities: dict[str, Quantity] = {}
        for name, at_start in first.items():
            values, kernel = np.array([row[name] for row in rows]), self.start.edges.get(name)
            ends = np.r_[0, values.ravel(), at_start.ravel()] if kernel is None else kernel.box
            scale, known = float(np.ptp(ends) or 1), f"{name}_error"
            own = float(limit[known].max()) if known in limit else error * scale / 2
            self.quantities[name] = Quantity(values, scale, own, kernel is not None)

    def values(self, p: Mapping[str, Tensor], data: Any = None) -> dict[str, Array]:
        """Each quantity, for the parameters ``p``."""
        kernels = {name: checks.real_array(name, p[name]) for name in self.start.edges}
        return self._observers(p, data) | kernels

    def measure(
        self, p: Mapping[str, Tensor], data: Any, time: int, clones: int, with_gaps: bool
    ) -> dict[str, Array]:
        """For each quantity its difference, over the clones' means, and maybe bounds on its gap.

        ``time`` is the place in `times`. A kernel's gap is a cut norm, and any other an RMS.
        """
        found, bounds, values = {}, [], self.values(p, data)
        for k, (name, value) in enumerate(values.items()):
            quantity = self.quantities[name]
            claimed = quantity.values[time]
            if quantity.is_kernel:
                blocks = value.reshape(len(claimed), clones, -1, clones, *claimed.shape[2:])
                gap = blocks - claimed[:, None, :, None]
                found[f"difference{k}"] = quantity.sketch(gap.mean(axis=(1, 3)))
                bounds += [_cut_norm(gap.reshape(*value.shape[:2], -1))] if with_gaps else []
            elif value.shape == claimed.shape:
                found[f"difference{k}"] = quantity.sketch(value - claimed)
                bounds.append(2 * [np.sqrt(np.mean((value - claimed) ** 2))])
            else:
                raise ValueError(
                    f"observe[{name!r}] has shape {claimed.shape} in the limit but {value.shape} "
                    "in a wider network, so they cannot be compared. Average over the wide axes."
                )
        gaps = {"bounds": np.array(bounds), "loss": values["loss"].reshape(1, 1)}
        return found | gaps if with_gaps else found


def _cut_norm(kernels: Array) -> list[float]:
    """Bounds on the largest cut norm among kernels of shape (m, n, channels)."""
    norms = [matrix_bracket(kernel) for kernel in np.moveaxis(kernels, -1, 0)]
    return [max(norm.lower for norm in norms), max(norm.upper for norm in norms)]


def _start_of(network: Network, limit: Any) -> Start:
    names = [f"labels{k}" for k in range(len(network.label_dims))]
    is_result = isinstance(limit, xr.Dataset) and {*names, *network.axes} <= {*limit.variables}
    if not is_result or tuple(limit[name].shape[1] for name in names) != network.label_dims:
        raise ValueError(
            f"limit must be a result of nn.limit for {network!r}, got {checks.brief(limit)}."
        )
    return network.start_at([torch.tensor(limit[name].values) for name in names])
