"""The upper triangle of A·Aᵀ by BLAS's ``syrk``, for half the cost of a product.

torch has no ``syrk``. SciPy's would start threads of its own, which fight torch's, so each of our
threads calls it for a band of rows.
"""

import math
import threading
from typing import Any

import llvmlite.binding
import numpy as np
import torch
from numba import types
from numba.extending import get_cython_function_address
from threadpoolctl import ThreadpoolController
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.compiling import inlined
from graphon_mv.threads import Kernel, threads_for

#: Bands start at multiples of this, which BLAS's own blocks divide.
_ROWS = 8


class Gram:
    """Adds to ``out``, a contiguous CPU tensor of shape (replicas, n, n)."""

    def __init__(self, out: Tensor) -> None:
        self._out = out.numpy()
        threads = threads_for(out.numel() // 2)
        bands = threads // math.gcd(threads, len(out))
        self._kernel = Kernel(_add_band, (_syrk, _gemm), out.dtype, threads, len(out) * bands)
        space = self._kernel.working_space
        self._rest = (
            _band_edges(out.shape[-1], bands),
            space(4, dtype=torch.int64),
            space(2, dtype=out.dtype),
        )

    def add(self, factor: Tensor, keep: float, weight: float) -> None:
        """out ← keep·out + weight·A·Aᵀ in the upper triangle. A has shape (replicas, n, k)."""
        with _one_blas_thread:
            self._kernel(self._out, factor.contiguous().numpy(), keep, weight, *self._rest)


class _OneBlasThread:
    """Holds BLAS's own pools at one thread, for as long as any Python thread is inside.

    A BLAS that runs on OpenMP needs no telling: it shares our pool.
    """

    def __init__(self) -> None:
        self._pools = ThreadpoolController().select(threading_layer="pthreads").lib_controllers
        self._lock, self._inside = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._sizes = [pool.get_num_threads() for pool in self._pools]
                for pool in self._pools:
                    pool.set_num_threads(1)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                for pool, size in zip(self._pools, self._sizes, strict=True):
                    pool.set_num_threads(size)


def _routine(name: str, arguments: int) -> Any:
    """A Fortran routine, which takes pointers. Cached code finds it by its name."""
    address = get_cython_function_address("scipy.linalg.cython_blas", name)
    llvmlite.binding.add_symbol(f"graphon_mv_{name}", address)
    return types.ExternalFunction(f"graphon_mv_{name}", types.void(*[types.voidptr] * arguments))


_SSYRK, _DSYRK = _routine("ssyrk", 10), _routine("dsyrk", 10)
_SGEMM, _DGEMM = _routine("sgemm", 13), _routine("dgemm", 13)
_LOWER, _TRANSPOSED, _PLAIN = (np.frombuffer(letter, np.uint8) for letter in (b"L", b"T", b"N"))
_one_blas_thread = _OneBlasThread()


@inlined
def _syrk(single: bool, arguments: tuple[Any, ...]) -> None:
    if single:
        _SSYRK(_LOWER.ctypes, _TRANSPOSED.ctypes, *arguments)
    else:
        _DSYRK(_LOWER.ctypes, _TRANSPOSED.ctypes, *arguments)


@inlined
def _gemm(single: bool, arguments: tuple[Any, ...]) -> None:
    if single:
        _SGEMM(_TRANSPOSED.ctypes, _PLAIN.ctypes, *arguments)
    else:
        _DGEMM(_TRANSPOSED.ctypes, _PLAIN.ctypes, *arguments)


@inlined
def _add_band(
    syrk: Any,
    gemm: Any,
    thread: int,
    part: int,
    out: Array,
    factor: Array,
    keep: float,
    weight: float,
    edges: Array,
    integers: Array,
    reals: Array,
) -> float:
    """A triangle on the diagonal, and the rectangle beside it. Fortran sees both transposed."""
    (_, size, depth), (replica, band) = factor.shape, divmod(part, len(edges) - 1)
    top, bottom, single = edges[band], edges[band + 1], out.itemsize == 4
    sizes, scalars = integers[thread], reals[thread]
    sizes[0], sizes[1], sizes[2], sizes[3] = size, depth, bottom - top, size - bottom
    scalars[0], scalars[1] = weight, keep
    n, k, height, width = sizes.ctypes, sizes[1:].ctypes, sizes[2:].ctypes, sizes[3:].ctypes
    alpha, beta = scalars.ctypes, scalars[1:].ctypes
    rows, later = factor[replica, top:].ctypes, factor[replica, bottom:].ctypes
    triangle, rectangle = out[replica, top, top:].ctypes, out[replica, top, bottom:].ctypes
    syrk(single, (height, k, alpha, rows, k, beta, triangle, n))
    gemm(single, (width, height, k, alpha, later, k, rows, k, beta, rectangle, n))
    return 0.0


def _band_edges(size: int, bands: int) -> Array:
    """The rows that cut an upper triangle into bands of about equal area."""
    tops = size * (1 - np.sqrt(1 - np.arange(bands) / bands))
    return np.append(tops.astype(np.int64) // _ROWS * _ROWS, size)
