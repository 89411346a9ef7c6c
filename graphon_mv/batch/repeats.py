"""Which finished tasks a resumed call repeats, and whether a repeat agrees with what was stored.

What a user's function reads cannot be found by inspecting it, so it is run again.
"""

import math
from collections.abc import Collection
from itertools import zip_longest
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.checks import ROUNDING, Array

#: The relative difference that another processor or thread count may make in float64. Between AVX2
#: and AVX-512 the engines' results were seen to differ by up to 3e-15.
_SAME = 1e-9


def tasks_to_repeat(finished: list[str], whole_axes: Collection[int] = ()) -> list[str]:
    """At least k = ⌈√N⌉ + 1 of N tasks, the first and the last among them.

    A name is a place on a grid, with a hyphen between the axes, as in ``n64-replica2``. The chosen
    tasks take every value on every axis. On an axis of more than k values that is not one of
    ``whole_axes``, they take k evenly spread ones, both ends included.
    """
    count = math.ceil(math.sqrt(len(finished))) + 1
    if len(finished) <= count:
        return finished
    places = _places(finished)
    wanted = np.zeros(places.shape, dtype=bool)
    for axis, column in enumerate(places.T):
        spread = np.linspace(0, column.max(), count).round()
        wanted[:, axis] = axis in whole_axes or np.isin(column, spread)
    chosen = {0, len(finished) - 1}
    wanted &= (places != places[0]) & (places != places[-1])
    # In the tasks' own order, ties would all fall on the grid's diagonal.
    order = np.random.default_rng(0).permutation(len(finished))
    while wanted.any():
        best = order[wanted.sum(axis=1)[order].argmax()]
        chosen.add(best)
        wanted &= places != places[best]
    spare = [k for k in range(count) if k not in chosen][: max(count - len(chosen), 0)]
    return [finished[k] for k in sorted([*chosen, *spare])]


def _places(names: list[str]) -> Array:
    """Each name's rank on each axis. Padding puts ``n8`` before ``n16``."""
    columns = zip_longest(*(name.split("-") for name in names), fillvalue="")
    padded = ([word.rjust(32) for word in column] for column in columns)
    return np.column_stack([np.unique(column, return_inverse=True)[1] for column in padded])


def differences(first: xr.Dataset, second: xr.Dataset) -> list[str]:
    """The variables and attributes in which two results differ by more than rounding."""
    # In our own results, an error estimate or a local time may be nothing but rounding.
    scale = float(np.ptp(first.attrs.get("box", 0))) if "engine" in first.attrs else 0.0
    single = first.attrs.get("dtype") == "torch.float32"
    old, new = _contents(first), _contents(second)
    return [
        name
        for kind, name in old | new
        if not _agree(old.get((kind, name)), new.get((kind, name)), scale, single)
    ]


def _contents(result: xr.Dataset) -> dict[tuple[Any, str], Array]:
    attrs = {name: value for name, value in result.attrs.items() if not name.endswith("_version")}
    variables = {(v.dims, str(name)): v.to_numpy() for name, v in result.variables.items()}
    return variables | {(None, name): np.ravel(value) for name, value in attrs.items()}


def _agree(old: Array | None, new: Array | None, scale: float, single: bool) -> bool:
    if old is None or new is None or old.shape != new.shape:
        return False
    if old.dtype.kind not in "fc" or new.dtype.kind not in "fc":
        return xr.Variable("item", old.ravel()).equals(xr.Variable("item", new.ravel()))
    share = 10 * ROUNDING if single or np.finfo(old.dtype).bits < 64 else _SAME
    # An entry that is the difference of larger ones has their rounding.
    floor = max(scale, 1e-4 * float(np.abs(old[np.isfinite(old)]).max(initial=0)))
    return bool(np.allclose(new, old, rtol=share, atol=share * floor, equal_nan=True))
