"""How every loop is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from graphon_mv.native import arithmetic  # noqa: F401  # It defines what formulas may use.
from graphon_mv.native.disk_cache import DiskCache

# Enough freedom to vectorise sums. NaN and infinity keep their meaning, so that they are noticed.
_FLAGS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True}
INLINE = _FLAGS | {"forceinline": True, "_nrt": False}

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Compiled(CPUDispatcher):
    """It compiles under ``NUMBA_DISABLE_JIT=1`` too: lanes mean nothing to the interpreter."""

    @global_compiler_lock
    def compile(self, signature: Any) -> Any:
        numba.config.reload_config()
        disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            return super().compile(signature)
        finally:
            numba.config.DISABLE_JIT = disabled


def compiled(function: Callable[..., Any]) -> Any:
    """Compile ``function`` on its first call, and keep the code on disk for later processes."""
    loop = _Compiled(function, targetoptions=_FLAGS | {"nopython": True})
    loop._cache = DiskCache(function)
    return loop


def inlined(function: _Function) -> _Function:
    """Let loops inline ``function``. Called from Python, it stays the plain function.

    It cannot allocate. In return, slices cost no reference counting, which threads contend for.
    """
    return numba.extending.register_jitable(**INLINE)(function)
