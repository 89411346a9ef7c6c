"""What the finite system leaves behind at the saved times."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.finite.callbacks import Observer, observed
from graphon_mv.graphons.step import block_widths
from graphon_mv.results.datasets import grid_coordinates

#: The names that a result uses itself.
NAMES = "weights", "objective", "replica", "time", "iteration", "x", "y", "width", "label"


class Record:
    """The observed scalars and, unless ``dtype`` is None, the matrices.

    ``shape`` is (replicas, times, n, n).
    """

    def __init__(
        self, observers: dict[str, Observer], shape: tuple[int, ...], dtype: torch.dtype | None
    ) -> None:
        self._observers, self._shape = observers, shape
        self._scalars = {name: np.empty(shape[:2]) for name in observers}
        self._weights = None if dtype is None else torch.empty(shape, dtype=dtype, device="cpu")

    def rehearse(self, w: Tensor, names: Iterable[str]) -> None:
        """Let a faulty observer fail before the long work."""
        observed({name: self._observers[name] for name in names}, w[:1])

    def take(self, replicas: slice, time: int, w: Tensor) -> None:
        """Note the matrices of some replicas, at the saved time with this index."""
        for name, values in observed(self._observers, w).items():
            self._scalars[name][replicas, time] = values
        if self._weights is not None:
            self._weights[replicas, time] = w

    def dataset(
        self, times: Array, iterations: Array, labels: Array, attrs: dict[str, Any]
    ) -> xr.Dataset:
        """The result, with a ``replica`` dimension."""
        kept = {} if self._weights is None else {"weights": self._weights.numpy()}
        dims = "replica", "time", "x", "y"
        variables = {name: (dims[: a.ndim], a) for name, a in (kept | self._scalars).items()}
        coordinates = {
            "replica": np.arange(self._shape[0]),
            "time": times,
            "iteration": ("time", iterations),
            **grid_coordinates(block_widths(None, self._shape[-1])),
            "label": (("replica", "x")[-labels.ndim :], labels),
        }
        return xr.Dataset(variables, coordinates, attrs)
