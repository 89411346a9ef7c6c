"""How every loop is compiled."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from graphon_mv.native import arithmetic  # noqa: F401  # It defines what formulas may use.
from graphon_mv.native.disk_cache import DiskCache
from graphon_mv.native.twins import is_due, run_twin

# Each operation rounds as it is written, so that a twin can give the same bits. NaN and infinity
# keep their meaning, so that they are noticed.
_FLAGS = {"fastmath": {"nsz"}, "error_model": "numpy", "nogil": True}
INLINE = _FLAGS | {"forceinline": True, "_nrt": False}

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _UncompiledError(Exception):
    """There is no code in this process for the types of a call's arguments."""


class _Deferred(CPUDispatcher):
    """It compiles only when told, and then under ``NUMBA_DISABLE_JIT=1`` too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, targetoptions=_FLAGS | {"nopython": True})
        self._cache = DiskCache(function)

    @global_compiler_lock
    def compile(self, signature: Any) -> Any:
        numba.config.reload_config()
        disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            return super().compile(signature)
        finally:
            numba.config.DISABLE_JIT = disabled

    def _compile_for_args(self, *arguments: Any) -> Any:
        raise _UncompiledError


def deferred(function: Callable[..., Any], price: float) -> Any:
    """``(loss, *arguments)`` ↦ ``function(*arguments)``, or None while a twin should stand in.

    Code on disk is used at once. Otherwise it is compiled when the twin's losses, of ``loss``
    seconds a call, reach the ``price`` in seconds.
    """
    loop = _Deferred(function)
    lost: dict[object, float] = {}

    def kinds(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(loop.typeof_pyval, arguments))

    @wraps(function)
    def attempt(loss: float, *arguments: Any) -> Any:
        try:
            return loop(*arguments)
        except _UncompiledError:
            key = _outline(arguments)
        is_stored = key not in lost and loop._cache.holds(kinds(arguments), loop.targetctx)
        lost[key] = lost.get(key, 0) + loss
        if is_stored or is_due(price, lost[key], loss):
            return loop.compile(kinds(arguments))(*arguments)
        return None

    return attempt


def _outline(value: Any) -> object:
    """What tells numba's types apart, in a small part of the time that finding them takes."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.carray
    return tuple(map(_outline, value)) if isinstance(value, tuple) else type(value)


def interpreted_at_first(function: _Function, price: float = 0.5, each: float = 2e-6) -> _Function:
    """A loop over the entries of its first argument, with Python itself as its twin.

    That takes ``each`` seconds an entry. The defaults were measured on loops of a few lines.
    """
    attempt = deferred(function, price)

    @wraps(function)
    def run(*arguments: Any) -> Any:
        result = attempt(each * arguments[0].size, *arguments)
        return run_twin(function, *arguments) if result is None else result

    return run  # type: ignore[return-value]


def inlined(function: _Function) -> _Function:
    """Let loops inline ``function``. Called from Python, it stays the plain function.

    It cannot allocate. In return, slices cost no reference counting, which threads contend for.
    """
    return numba.extending.register_jitable(**INLINE)(function)


def contracted(function: _Function) -> _Function:
    """`inlined`, with products free to fuse with sums. That is faster, but can have no twin."""
    return numba.extending.register_jitable(**INLINE | {"fastmath": {"nsz", "contract"}})(function)
