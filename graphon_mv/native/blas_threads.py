"""Keeping OpenBLAS's own threads out of the way while ours call it."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import scipy.linalg  # noqa: F401  # Only a BLAS that is loaded can be found.
from threadpoolctl import ThreadpoolController


class _OneBlasThread:
    """Holds OpenBLAS's pools at one thread, for as long as any Python thread is inside.

    A BLAS that runs on OpenMP needs no telling: it shares our pool.
    """

    def __init__(self) -> None:
        found = ThreadpoolController().select(internal_api="openblas")
        self._pools = found.select(threading_layer="pthreads").lib_controllers
        self._setters = [_setter(pool) for pool in self._pools]
        self._empty()
        if sys.platform != "win32":  # The threads that were inside do not exist in a child.
            os.register_at_fork(after_in_child=self._empty)

    def _empty(self) -> None:
        self._lock, self._inside = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._sizes = [pool.get_num_threads() for pool in self._pools]
                for resize in self._setters:
                    resize(1)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                for resize, size in zip(self._setters, self._sizes, strict=True):
                    resize(size)


def _setter(pool: Any) -> Callable[[int], None]:
    """OpenBLAS's own setter. threadpoolctl's obeys only the first Python thread that calls it."""
    getter = next(name for name in pool.check_symbols if hasattr(pool.dynlib, name))
    return getattr(pool.dynlib, getter.replace("_get_", "_set_"))


one_blas_thread = _OneBlasThread()
