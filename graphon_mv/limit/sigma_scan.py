"""σ² at thousands of times, as cheaply as the user's function allows."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.pieces import Function


def squares_of(sigma: Callable[[Any, Any], Any], gamma: Any, rooted: bool = False) -> Function:
    """t ↦ σ(t, ``gamma``)², with σ's sign. A matrix counts by a weighted mean of its entries.

    ``rooted`` leaves out the square, for a drift, whose every change of sign it would make a kink.
    """
    is_matrix = isinstance(gamma, Tensor)
    # Unequal weights keep changes in two entries from cancelling.
    weights = 1.5 + torch.arange(gamma.numel()).to(gamma).square().sin() if is_matrix else None

    def square(t: Any) -> Any:
        level = sigma(t, gamma)
        if weights is not None and getattr(level, "ndim", 0) == 2 and len(level) > 1:
            level = torch.as_tensor(level).to(weights).flatten()
            return (level if rooted else level * level.abs()) @ weights / weights.sum()
        return level if rooted else level * abs(level)

    def batched(times: Tensor) -> Array:
        chunk = 2**20 // gamma.numel() + 1 if is_matrix else None
        found = torch.vmap(lambda t: torch.as_tensor(square(t)), chunk_size=chunk)(times)
        return found.to("cpu", torch.float64).numpy().reshape(len(times))

    # For 5,000 times these take about 0.3, 1 and 40 ms. A function that branches on t cannot be
    # batched, and one that calls torch on t needs a tensor. Only the last way is promised to work.
    ways: list[Callable[[Tensor], Array]] = [
        batched,
        lambda times: np.array([float(square(t)) for t in times.tolist()]),
        lambda times: np.array([float(square(t)) for t in times.unbind()]),
    ]

    @torch.no_grad()
    def squares(times: Array) -> Array:
        flat = torch.from_numpy(times.flatten())
        while len(ways) > 1:
            with suppress(Exception):
                return ways[0](flat).reshape(times.shape)
            del ways[0]
        return ways[0](flat).reshape(times.shape)

    return squares
