"""States as the compiled loops hold them, and the arithmetic that those loops share.

A *tile* holds `LANES` classes, one mode after another.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.compiling import contracted
from graphon_mv.native.lanes import zeros
from graphon_mv.native.load_store import load, store

#: Eight registers, which keep the multipliers busy.
LANES = 64


def aligned(*shape: int) -> Array:
    """An empty array, which torch aligns with the cache's lines."""
    return torch.empty(shape, dtype=torch.float64).numpy()


def to_tiles(states: Tensor, tiles: Array) -> None:
    """From the shape (..., classes, modes) into (..., tiles, modes, lanes). Idle lanes get 0."""
    rows, lanes = states.numpy(), tiles.swapaxes(-1, -2)
    whole, rest = divmod(rows.shape[-2], LANES)
    full, last = lanes[..., :whole, :, :], lanes[..., whole:, :, :]
    full[:] = rows[..., : whole * LANES, :].reshape(full.shape)
    last[..., :rest, :], last[..., rest:, :] = rows[..., None, whole * LANES :, :], 0


def from_tiles(tiles: Array, count: int) -> Tensor:
    """The way back, for ``count`` classes."""
    columns = tiles.swapaxes(-2, -3).copy()
    return torch.from_numpy(columns.reshape(*columns.shape[:-2], -1)[..., :count].swapaxes(-1, -2))


@contracted
def product(column: Array, rows: Array) -> Any:
    """Each class's row times a ``column``, of which symmetry makes half 0."""
    result = zeros(LANES, np.float64)
    for k in range(len(column)):
        if column[k]:
            result = result + column[k] * load(rows, k * LANES, LANES, LANES)
    return result


@contracted
def transported(
    product: Any, rates: Array, k: int, partials: Array, tile: int, state: Array
) -> Any:
    """`Equation._transported` for the mode k of one tile, by transposed ``rates``."""
    count, rate = partials.shape[1], zeros(LANES, np.float64)
    present = min(count - tile * LANES, LANES)
    for feature in range(len(rates)):
        force = load(partials, feature * count + tile * LANES, LANES, present)
        rate = rate + force * product(rates[feature, k], state)
    return rate


@contracted
def read_moments(product: Any, to_moments: Array, state: Array, tile: int, moments: Array) -> None:
    """Write one tile's part of ``moments``, which has the shape (features, classes)."""
    count = moments.shape[1]
    present = min(count - tile * LANES, LANES)
    for feature in range(len(to_moments)):
        store(moments, feature * count + tile * LANES, product(to_moments[feature], state), present)


@contracted
def horner(product: Any, polynomial: Array, widths: Array, gamma: Array, out: Array) -> None:
    """A `Gradient.polynomial` but for its constant, on matrices of shape (size, lanes).

    It goes from ``gamma[0]`` to ``out[0]``. If there is a change ``gamma[1]``, ``out[1]`` gets the
    derivative along it.
    """
    size, has_change = gamma.shape[1], len(gamma) > 1
    weights = load(widths, 0, LANES, size)
    for i in range(size):
        own, moved = load(gamma, i * LANES, LANES, LANES), load(gamma[-1], i * LANES, LANES, LANES)
        row, slope = polynomial[-1] * own, polynomial[-1] * moved
        for coefficient in polynomial[-2:0:-1]:
            store(out, i * LANES, row * weights, LANES)
            row = product(out[0, i, :size], gamma) + coefficient * own
            if has_change:
                store(out[1], i * LANES, slope * weights, LANES)
                slope = product(out[1, i, :size], gamma) + product(out[0, i, :size], gamma[1])
                slope = slope + coefficient * moved
        store(out, i * LANES, row, LANES)
        if has_change:
            store(out[1], i * LANES, slope, LANES)
