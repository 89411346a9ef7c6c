"""Keeping BLAS's own threads out of the way while ours call it."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import scipy.linalg  # noqa: F401  # Only a BLAS that is loaded can be found.
from numba import types
from threadpoolctl import ThreadpoolController

from graphon_mv.native.compiling import inlined
from graphon_mv.native.twins import in_python

#: SciPy's OpenBLAS has working memory for this many callers at once, and may crash on more.
MOST_CALLERS = 64

_loaded = ThreadpoolController()


class _OneBlasThread:
    """Holds OpenBLAS's pools at one thread, for as long as any Python thread is inside.

    An OpenBLAS that runs on OpenMP needs no telling: it sees that it is inside our team.
    """

    def __init__(self) -> None:
        found = _loaded.select(internal_api="openblas")
        self._pools = found.select(threading_layer="pthreads").lib_controllers
        self._setters = [_setter(pool) for pool in self._pools]
        self._lock, self._inside = threading.Lock(), 0
        if sys.platform != "win32":  # The threads that were inside do not exist in a child.
            os.register_at_fork(after_in_child=self._leave_all)

    def _leave_all(self) -> None:
        if self._inside:
            self._restore()
        self._lock, self._inside = threading.Lock(), 0

    def _restore(self) -> None:
        for resize, size in zip(self._setters, self._sizes, strict=True):
            resize(size)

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
                self._restore()


def _setter(pool: Any) -> Callable[[int], None]:
    """OpenBLAS's own setter. threadpoolctl's obeys only the first Python thread that calls it."""
    getter = next(name for name in pool.check_symbols if hasattr(pool.dynlib, name))
    return getattr(pool.dynlib, getter.replace("_get_", "_set_"))


one_blas_thread = _OneBlasThread()

_SET_LOCAL = types.ExternalFunction("graphon_mv_mkl_set_local", types.intc(types.intc))
_HAS_MKL = False
for _mkl in _loaded.select(internal_api="mkl").lib_controllers:
    _address = ctypes.cast(_mkl.dynlib.MKL_Set_Num_Threads_Local, ctypes.c_void_p).value
    llvmlite.binding.add_symbol(_SET_LOCAL.symbol, _address)
    _HAS_MKL, _set_local = True, _mkl.dynlib.MKL_Set_Num_Threads_Local


@in_python(lambda count: _set_local(count) if _HAS_MKL else count)
@inlined
def set_mkl_threads(count: int) -> int:
    """In a loop, set MKL's count for the calling thread alone, and give what it was.

    MKL would start a team inside each of our threads, and torch's count for a thread overrules
    any that is set for the whole process.
    """
    return _SET_LOCAL(count) if _HAS_MKL else count
