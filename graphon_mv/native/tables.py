"""Piecewise polynomials on lanes. Their tables fit a vector register, so nothing is gathered."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

from graphon_mv.checks import Array
from graphon_mv.native.compiling import contracted, inlined
from graphon_mv.native.lanes import Lanes, call, integers, view
from graphon_mv.native.load_store import load

MOST_PIECES = 16


@intrinsic
def _pick(_: Any, table: Lanes, index: Lanes) -> Any:
    """``table[index]``, for 16 lanes of float32 and a multiple of 16 indices."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        return _permuted(builder, context.codegen().magic_tuple()[2].split(","), *values)

    return Lanes(table.dtype, index.count)(table, index), lower


def _permuted(builder: Any, features: list[str], table: ir.Value, index: ir.Value) -> ir.Value:
    """LLVM has no portable name for this permutation, so x86's own instructions are named."""
    count = index.type.count

    def halves(whole: ir.Value) -> list[ir.Value]:
        half = whole.type.count // 2
        return [
            builder.shuffle_vector(whole, whole, integers(range(k, k + half))) for k in (0, half)
        ]

    if count == 16 and "+avx512f" in features:
        return call(builder, "x86.avx512.permvar.sf.512", table.type, table, index)
    if count == 8 and "+avx2" in features:
        low, high = (call(builder, "x86.avx2.permps", t.type, t, index) for t in halves(table))
        return builder.select(builder.icmp_signed("<", index, integers([8] * 8)), low, high)
    if count == 1:
        zero = ir.IntType(32)(0)
        entry = builder.extract_element(table, builder.extract_element(index, zero))
        return builder.insert_element(ir.VectorType(entry.type, 1)(None), entry, zero)
    parts = (_permuted(builder, features, table, half) for half in halves(index))
    return builder.shuffle_vector(*parts, integers(range(count)))


@inlined
def _locate(pieces: Array, count: int, x: Any) -> tuple[Any, Any, Any]:
    """The piece of each float32 ``x``, its place t in that piece, and dt/dx.

    The rows of ``pieces`` hold their left ends, padded with ∞, and the origins and slopes of t.
    """
    index, half = view(x, np.int32) & 0, MOST_PIECES // 2
    while half >= count:
        half //= 2
    ends = load(pieces, 0, MOST_PIECES, MOST_PIECES)
    while half:
        index = torch.where(x >= _pick(ends, index + half), index + half, index)
        half //= 2
    origin = _pick(load(pieces, MOST_PIECES, MOST_PIECES, MOST_PIECES), index)
    slope = _pick(load(pieces, 2 * MOST_PIECES, MOST_PIECES, MOST_PIECES), index)
    return index, (x - origin) * slope, slope


@contracted
def evaluate(pieces: Array, series: Array, row: int, x: Any) -> tuple[Any, Any, Any]:
    """A function at ``x``, with two derivatives, which cost nothing unless they are read.

    ``series`` has shape (rows or 1, terms, pieces), and starts from the highest power of t.
    """
    rows, terms, count = series.shape
    start = min(row, rows - 1) * terms * count
    index, t, slope = _locate(pieces, count, x)
    value = _pick(load(series, start, MOST_PIECES, count), index)
    first = second = view(index & 0, np.float32)
    for k in range(1, terms):
        term = _pick(load(series, start + k * count, MOST_PIECES, count), index)
        value, first, second = value * t + term, first * t + value, second * t + first
    return value, first * slope, second * (2 * slope * slope)
