"""How every numba loop is compiled."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numba

# Enough freedom to vectorise sums. NaN and infinity keep their meaning, so that they are noticed.
_FLAGS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True}
INLINE = _FLAGS | {"forceinline": True, "_nrt": False}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: Callable[..., Any], *, parallel: bool = False) -> Any:
    """Compile ``function`` on its first call, and keep the code on disk for later processes."""
    loop = numba.njit(function, parallel=parallel, **_FLAGS)
    with contextlib.suppress(RuntimeError):  # A read-only install compiles in each process.
        loop.enable_caching()
    return loop


def inlined(function: _Function) -> _Function:
    """Let loops inline ``function``. Called from Python, it stays the plain function.

    It cannot allocate. In return, slices cost no reference counting, which threads contend for.
    """
    return numba.extending.register_jitable(**INLINE)(function)
