"""A user's drift or σ at thousands of times, as cheaply as the function allows."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient, Unreadable
from graphon_mv.dynamics import Diffusion
from graphon_mv.limit.memoised import Memoised

#: When a function is read, as shares of the horizon. Every pulse of 1/4096 of the horizon holds one
#: of the first kind, and every pulse that lasts 3% of the time of its start one of the second.
SCAN = np.union1d(np.linspace(0, 1, 4201), np.geomspace(1e-7, 1e-2, 412))
#: The most values that one operation gives for all times of a batch: 8 MB.
_MOST_VALUES = 2**20
_as_tensor = partial(torch.as_tensor, dtype=torch.float64)


class TimeScan:
    """t ↦ σ(t, ``gamma``)² with σ's sign, or b(t, ``gamma``), as a weighted mean of the entries.

    A drift is not squared, since each change of its sign would become a kink.

    Parameters
    ----------
    gamma
        With None the scan fails if σ reads it.
    entries
        For a function of (t, x, gamma): a stack of x, and the weight of each value. By default
        `Coefficient.sample`.
    order
        The function gets the vertices in this order. That changes nothing unless it reads labels.
    """

    def __init__(
        self,
        function: Coefficient | Diffusion,
        gamma: Tensor | None,
        entries: tuple[Tensor, Tensor] | None = None,
        order: Tensor | None = None,
    ) -> None:
        self._function, self._is_drift = function.user_function, False
        self._tensors: tuple[Tensor, ...] = ()
        self._over_x: Tensor | None = None
        if gamma is not None:
            # Unequal weights keep changes in two entries from cancelling.
            weights = 1.5 + torch.arange(gamma.numel()).to(gamma).square().sin().view(gamma.shape)
            if order is not None:
                gamma, weights = gamma[order][:, order], weights[order][:, order]
            self._tensors, self._over_cells = (gamma,), weights / weights.sum()
            if isinstance(function, Coefficient):
                x, self._over_x = entries or function.sample(gamma)
                self._tensors, self._is_drift = (x, gamma), function.signed
        self._batch = _MOST_VALUES // (self._tensors[0].numel() if self._tensors else 1) + 1
        # A function that branches on t cannot be batched, and one that calls torch on t needs a
        # tensor. Only the last way is promised to work.
        self._ways: list[Callable[[TimeScan, Tensor], Tensor]] = [
            TimeScan._batched,
            partial(TimeScan._memoised, each_of=Tensor.tolist),
            partial(TimeScan._memoised, each_of=Tensor.unbind),
            TimeScan._one_by_one,
        ]
        self._stand_ins: list[Any] = []
        #: The times at which the stand-ins have served, their results, and what was read of them.
        self._times: list[float] = []
        self._results: list[Any] = []
        self._reads: list[Any] = []
        #: The times at which the function has only repeated an earlier time's operations.
        self._repeats: list[float] = []
        #: Whether the stand-ins have served at all times so far.
        self._is_complete = False

    @torch.no_grad()
    def __call__(self, times: Array) -> Array:
        batches = torch.from_numpy(times.flatten()).split(self._batch)
        found = torch.cat([self._first_way(batch) for batch in batches if len(batch)] or batches)
        return found.to("cpu", torch.float64).numpy().reshape(times.shape)

    def beside(self, other: "TimeScan", times: Array) -> tuple[Array, Array, Array]:
        """The ``times`` at which the function does something new, and both scans' values there."""
        self._repeats.clear()
        values = self(times)
        is_new = ~np.isin(times, [] if self._reads else self._repeats)
        return times[is_new], values[is_new], other(times[is_new])

    def is_batched(self) -> bool:
        """Whether the function takes all times in one call."""
        with suppress(Exception):
            self(np.zeros(2))
        return self._ways[0] is TimeScan._batched

    def is_steady(self, starts: Array, ends: Array) -> Array:
        """For each interval, whether the function did the same at all times read inside it.

        It then did so whatever the entries and the graphon are.
        """
        if self._reads or not self._is_complete:
            return np.zeros(len(starts), dtype=bool)
        order = np.argsort(self._times)
        times, results = np.array(self._times)[order], np.array([*map(id, self._results)])[order]
        changes = np.append(0, np.cumsum(results[1:] != results[:-1]))
        first, last = np.searchsorted(times, starts, "right"), np.searchsorted(times, ends) - 1
        return (first < last) & (changes[np.minimum(first, last)] == changes[last])

    def _first_way(self, times: Tensor) -> Tensor:
        while len(self._ways) > 1:
            with suppress(Exception):
                return self._ways[0](self, times)
            del self._ways[0]
            self._is_complete, self._times, self._repeats = False, [], []
        return self._ways[0](self, times)

    def _batched(self, times: Tensor) -> Tensor:
        return self._means(torch.vmap(lambda t: _as_tensor(self._call(t)))(times))

    def _one_by_one(self, times: Tensor) -> Tensor:
        return self._means(self._stacked([self._call(t) for t in times.unbind()]))

    def _memoised(self, times: Tensor, each_of: Callable[[Tensor], Any]) -> Tensor:
        if is_new := not self._times or len(self._times) >= self._batch:
            # Their results are kept, so they are renewed to bound the memory.
            self._is_complete, self._times, self._results = not self._times, [], []
            self._stand_ins = [Memoised(each.clone(), self._reads) for each in self._tensors]
        function, arguments = self._function.function, self._stand_ins or [Unreadable()]
        results = [function(t, *arguments) for t in each_of(times)]
        self._times += times.tolist()
        self._results += results
        _, first, which = np.unique([*map(id, results)], return_index=True, return_inverse=True)
        self._repeats += np.delete(times.numpy(), first).tolist()
        distinct = [r.value if type(r := results[k]) is Memoised else r for k in first.tolist()]
        found = self._means(self._stacked(distinct))[which]
        if is_new and not torch.allclose(found[-1], self._one_by_one(times[-1:])[0], 1e-12, 0):
            raise TypeError("The function tells the stand-ins from tensors.")
        return found

    def _call(self, t: Tensor) -> Any:
        return self._function.call(t, *self._tensors or [Unreadable()])

    def _stacked(self, results: list[Any]) -> Tensor:
        if all(isinstance(each, float | int) for each in results):
            return _as_tensor(results)
        like = self._tensors[-1] if self._tensors else _as_tensor(0)
        tensors = [r if isinstance(r, Tensor) else like.new_tensor(r) for r in results]
        return torch.stack(torch.broadcast_tensors(*tensors)).double()

    def _means(self, values: Tensor) -> Tensor:
        """One number for each time. Every time's sum is taken alike, so equal values stay equal."""
        if values.numel() == len(values):
            values = values.flatten()
        elif self._over_x is not None and values.ndim == 4:
            values = (values * self._over_x).sum(dim=1)
        values = values if self._is_drift else values * values.abs()
        return values if values.ndim == 1 else (values * self._over_cells).sum(dim=(1, 2))
