"""Checks of arguments. Each returns a clean value, or raises an error that names the argument."""

import difflib
import math
import secrets
import sys
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphon_mv.memory import available_memory

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | np.integer | str | np.random.Generator | np.random.SeedSequence | None

#: Relative differences below this are rounding, since users often hold float32.
ROUNDING = 4 * float(np.finfo(np.float32).eps)
#: Smaller requests pass unchecked, since asking the system takes 0.1 ms.
_CHECKED_FROM = 2**24

#: What ``rng=None`` draws from. A task that a checkpoint may repeat sets it to its own stream.
task_stream: ContextVar[np.random.Generator | None] = ContextVar("task_stream", default=None)


def is_instance(value: Any, module: str, name: str) -> bool:
    """Test for the class ``module.name`` without paying for the module's import.

    A module that another thread is still importing is listed already, but may lack the class.
    """
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def brief(value: Any) -> str:
    """``value`` as an error shows it: short, and on one line."""
    return " ".join(repr(value)[:400].split())[:60]


def real_array(name: str, value: Any, *, decimal: bool = False) -> Array:
    """Copy numbers, a tensor, a DataArray or a sparse matrix into a float64 array.

    With ``decimal``, float32 values become the short decimals that they were rounded from.
    """
    if is_instance(value, "torch", "Tensor"):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.element_size() < 4 else value).numpy()
    elif isinstance(value, list | tuple) and _holds_tensor(value):
        value = [real_array(name, item, decimal=decimal) for item in value]
    elif hasattr(value, "toarray"):
        value = value.toarray()
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Fill them first.")
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biufO" or value is None:
            raise TypeError(f"its dtype is {array.dtype}")
        converted = np.array(array, dtype=np.float64, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must hold real numbers, got {brief(value)}.") from error
    if decimal and array.dtype == np.float32:
        short = np.char.mod("%.6g", converted).astype(np.float64)
        return np.where(np.isclose(short, converted, rtol=ROUNDING / 2, atol=0), short, converted)
    return converted


def require_finite(name: str, matrix: Array) -> None:
    """Refuse a matrix that holds NaN or infinity."""
    if not np.isfinite(matrix).all():
        i, j = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(f"{name}[{i}, {j}] is {matrix[i, j]}. Every entry must be finite.")


def _holds_tensor(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = {type(item): item for item in items}  # Long lists of numbers have one or two.
    if kinds.keys() & {list, tuple}:
        return any(_holds_tensor(item if type(item) in (list, tuple) else [item]) for item in items)
    return any(is_instance(item, "torch", "Tensor") for item in kinds.values())


def number(name: str, value: Any) -> float:
    """One finite real number."""
    array = real_array(name, value, decimal=True)
    if array.ndim or isinstance(value, bool):
        raise TypeError(f"{name} must be one number, got {brief(value)}.")
    if not math.isfinite(array):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(array)


def positive(name: str, value: Any) -> float:
    """One finite number above zero."""
    result = number(name, value)
    if result <= 0:
        raise ValueError(f"{name} must be positive, got {value}.")
    return result


def non_negative(name: str, value: Any) -> float:
    """One finite number of at least zero."""
    if (result := number(name, value)) < 0:
        raise ValueError(f"{name} must be at least 0, got {value}.")
    return result


def tolerance(value: Any, finest: float) -> float:
    """The argument ``tolerance``, where rounding allows none below ``finest``."""
    if (result := positive("tolerance", value)) < finest * (1 - 1e-5):  # As it is printed.
        raise ValueError(
            f"tolerance={result:g} is finer than rounding allows. Use at least {finest:g}."
        )
    return result


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number of at least ``minimum``; ``1e6`` counts as one."""
    result = number(name, value)
    if result < minimum or not result.is_integer():
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value}.")
    return int(result)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """One of the named ``options``."""
    if isinstance(value, str) and value in options:
        return value
    close = difflib.get_close_matches(str(value).lower(), options, n=1, cutoff=0.7)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}.{hint}")


def require_later_time(times: Array) -> Array:
    """Refuse saved ``times`` with none past the start."""
    if not times[-1]:
        raise ValueError("times holds only 0, where nothing has moved. Add a later time.")
    return times


def seed_from(rng: Seed) -> int:
    """The integer that replays a run. Results record it as text, which is accepted too."""
    rng = task_stream.get() if rng is None else rng
    if rng is None:
        return secrets.randbits(128)
    if isinstance(rng, np.random.Generator | np.random.SeedSequence):
        return int.from_bytes(np.random.default_rng(rng).bytes(16))
    if isinstance(rng, int | np.integer | str) and str(rng).isdecimal():
        return int(rng)
    raise TypeError(
        f"rng must be a non-negative integer, a numpy.random.Generator or None, got {rng!r}."
    )


def require_memory(size: float, request: str, remedy: str, available: int | None = None) -> None:
    """Refuse a ``request`` for ``size`` bytes that this process may not hold.

    ``available`` is the free memory of a device, if the request is for one.
    """
    if available is None and size < _CHECKED_FROM:
        return
    free, where = available_memory() if available is None else (available, "on the device")
    if size > free:
        raise MemoryError(
            f"{request} needs {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is available {where}. "
            f"{remedy}"
        )
