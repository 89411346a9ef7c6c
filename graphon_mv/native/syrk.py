"""The upper triangle of A·Bᵀ by BLAS, for half the cost of a product.

torch has no ``syrk``, and its products leave AMD's widest registers idle. SciPy's BLAS would start
threads of its own, which fight torch's, so each of our threads calls it for a band of rows.
"""

import ctypes
import math
from functools import partial
from typing import Any

import llvmlite.binding
import numpy as np
import torch
from numba import types
from numba.extending import get_cython_function_address
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.blas_threads import MOST_CALLERS, one_blas_thread, set_mkl_threads
from graphon_mv.native.compiling import inlined
from graphon_mv.native.loops import Loop
from graphon_mv.native.threads import threads_for
from graphon_mv.native.twins import in_python

#: Bands start at multiples of this, which BLAS's own blocks divide.
_ROWS = 8
#: Unless A is B, the diagonal is covered by whole squares of this side.
_SQUARE = 32


class UpperProduct:
    """Writes to ``out``, a contiguous CPU tensor of shape (replicas, n, n).

    Below the diagonal it may write numbers without meaning, or, if ``mirrored``, the mirror image.
    """

    def __init__(self, out: Tensor, mirrored: bool = False) -> None:
        self.out, self._out = out, out.numpy()
        threads = min(threads_for(out.numel() // 2), MOST_CALLERS)
        bands = threads // math.gcd(threads, len(out))
        parts, n = len(out) * bands, out.shape[-1]
        # Measured: Python's calls for each part, and the other threads' share of the work.
        loss = 4e-7 * n * parts + 2.5e-11 * n * out.numel() * (1 - 1 / threads)
        self._loop = Loop(
            _add_band, (_syrk, _gemm), threads, parts, partial(_add_bands, parts), loss
        )
        space = self._loop.working_space
        self._rest = (
            mirrored,
            _band_edges(out.shape[-1], bands),
            space(4, dtype=torch.int64),
            space(2, dtype=out.dtype),
        )

    def add(self, left: Tensor, right: Tensor, keep: float, weight: float) -> None:
        """out ← keep·out + weight·A·Bᵀ/k, for A and B of shape (replicas, n, k)."""
        first = left.contiguous().numpy()
        second = first if right is left else right.contiguous().numpy()
        if first.shape != second.shape or first.shape[:2] != self._out.shape[:2]:
            raise ValueError(f"{first.shape} and {second.shape} do not fit {self._out.shape}.")
        scalars = keep, weight / first.shape[2]
        with one_blas_thread:
            self._loop(self._out, first, second, right is left, *scalars, *self._rest)


def _add_bands(parts: int, *arguments: Any) -> float:
    """The twin makes the same calls of BLAS, on one thread."""
    return sum(_add_band(_syrk, _gemm, 0, part, *arguments) for part in range(parts))


def _routine(name: str, arguments: int) -> Any:
    """A Fortran routine, which takes pointers. Cached code finds it by its name."""
    address = get_cython_function_address("scipy.linalg.cython_blas", name)
    llvmlite.binding.add_symbol(f"graphon_mv_{name}", address)
    in_loops = types.ExternalFunction(
        f"graphon_mv_{name}", types.void(*[types.voidptr] * arguments)
    )
    return in_python(ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address))(in_loops)


_SSYRK, _DSYRK = _routine("ssyrk", 10), _routine("dsyrk", 10)
_SGEMM, _DGEMM = _routine("sgemm", 13), _routine("dgemm", 13)
_LOWER, _TRANSPOSED, _PLAIN = (np.frombuffer(letter, np.uint8) for letter in (b"L", b"T", b"N"))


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
    left: Array,
    right: Array,
    same: bool,
    keep: float,
    weight: float,
    mirrored: bool,
    edges: Array,
    integers: Array,
    reals: Array,
) -> float:
    """A triangle on the diagonal, and the rectangle beside it."""
    replica, band = divmod(part, len(edges) - 1)
    top, bottom, sizes, scalars = edges[band], edges[band + 1], integers[thread], reals[thread]
    sizes[0], sizes[1] = left.shape[1:]
    scalars[0], scalars[1] = weight, keep
    given = syrk, gemm, out[replica], left[replica], right[replica], sizes, scalars
    mkl_threads = set_mkl_threads(1)
    if same:
        _add_block(*given, top, bottom, top, bottom, True)
    else:
        # Halving the triangle again and again gives the largest blocks, which BLAS does best.
        for count, row in enumerate(range(top, bottom, _SQUARE)):
            end, side = min(row + _SQUARE, bottom), (count & -count) * _SQUARE
            _add_block(*given, row, end, row, end, False)
            _add_block(*given, row - side, row, row, min(row + side, bottom), False)
    _add_block(*given, top, bottom, bottom, edges[-1], False)
    set_mkl_threads(mkl_threads)
    if mirrored:
        _mirror(out[replica], top, bottom)
    return 0.0


@inlined
def _add_block(
    syrk: Any,
    gemm: Any,
    out: Array,
    left: Array,
    right: Array,
    sizes: Array,
    scalars: Array,
    top: int,
    bottom: int,
    first: int,
    last: int,
    triangle: bool,
) -> None:
    """Rows ``top:bottom`` and columns ``first:last``. Fortran sees every matrix transposed."""
    sizes[2], sizes[3] = bottom - top, last - first
    n, k, height, width = sizes.ctypes, sizes[1:].ctypes, sizes[2:].ctypes, sizes[3:].ctypes
    alpha, beta, single = scalars.ctypes, scalars[1:].ctypes, out.itemsize == 4
    rows, columns, block = left[top:].ctypes, right[first:].ctypes, out[top, first:].ctypes
    if triangle:
        syrk(single, (height, k, alpha, rows, k, beta, block, n))
    else:
        gemm(single, (width, height, k, alpha, columns, k, rows, k, beta, block, n))


def _mirror_at_once(out: Array, top: int, bottom: int) -> None:
    is_below = np.tri(len(out) - top, bottom - top, -1, dtype=bool)
    np.copyto(out[top:, top:bottom], out[top:bottom, top:].T, where=is_below)


@in_python(_mirror_at_once)
@inlined
def _mirror(out: Array, top: int, bottom: int) -> None:
    """Copy rows to columns, a few at a time so that both stay in the cache."""
    for start in range(top, bottom, _ROWS):
        for j in range(start + 1, len(out)):
            for i in range(start, min(start + _ROWS, j)):
                out[np.uint64(j), np.uint64(i)] = out[np.uint64(i), np.uint64(j)]


def _band_edges(size: int, bands: int) -> Array:
    """The rows that cut an upper triangle into bands of about equal area."""
    tops = size * (1 - np.sqrt(1 - np.arange(bands) / bands))
    return np.append(tops.astype(np.int64) // _ROWS * _ROWS, size)
