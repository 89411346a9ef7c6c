"""How every numba kernel is compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba

# Enough freedom to vectorise sums. NaN and infinity keep their meaning, so that they are noticed.
_FLAGS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True}


def compiled(function: Callable[..., Any], *, parallel: bool = False) -> Any:
    """Compile ``function`` on its first call, and keep the code on disk for later processes."""
    kernel = numba.njit(function, parallel=parallel, **_FLAGS)
    with contextlib.suppress(RuntimeError):  # A read-only install compiles in each process.
        kernel.enable_caching()
    return kernel


def inlined(function: Callable[..., Any]) -> Any:
    """Let kernels inline ``function``. Called from Python, it stays the plain function."""
    return numba.extending.register_jitable(forceinline=True, **_FLAGS)(function)
