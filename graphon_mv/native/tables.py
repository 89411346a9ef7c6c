"""Piecewise polynomials on lanes. Their tables fit a vector register, so nothing is gathered."""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

from graphon_mv.checks import Array
from graphon_mv.native.arithmetic import fma
from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import HAS_WIDE_REGISTERS, Lanes, call, integers, width, zeros
from graphon_mv.native.load_store import load
from graphon_mv.native.twins import in_python

MOST_PIECES = 16
#: So many fit one register of AVX2, where a lookup among more takes three instructions.
_FEW_PIECES = 8


class Table(NamedTuple):
    """Float32 functions on [0, 1]: one for each row of lanes, or one for all.

    On each piece they are polynomials in a t that runs from 0 to 1. A single piece has t = x.
    Otherwise the outer pieces have t = 0 on the ends of [0, 1].
    """

    #: Shape (1, 3, MOST_PIECES): the left ends, padded with ∞, and the origins and slopes of t.
    pieces: Array
    #: Shape (rows or 1, terms, pieces), from the highest power of t.
    series: Array


@intrinsic
def _pick(_: Any, table: Lanes, index: Lanes) -> Any:
    """``table[index]``, for 8 or 16 lanes of float32 and a multiple of 16 indices."""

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

    if count == table.type.count == 16 and "+avx512f" in features:
        return call(builder, "x86.avx512.permvar.sf.512", table.type, table, index)
    if count == 8 and "+avx2" in features:
        if table.type.count == 8:
            return call(builder, "x86.avx2.permps", table.type, table, index)
        low, high = (_permuted(builder, features, half, index) for half in halves(table))
        return builder.select(builder.icmp_signed("<", index, integers([8] * 8)), low, high)
    if count == 1:
        zero = ir.IntType(32)(0)
        entry = builder.extract_element(table, builder.extract_element(index, zero))
        return builder.insert_element(ir.VectorType(entry.type, 1)(None), entry, zero)
    parts = (_permuted(builder, features, table, half) for half in halves(index))
    return builder.shuffle_vector(*parts, integers(range(count)))


def _lookup(most: int) -> Any:
    """The function that gives ``array[row, k, piece]``, for lanes of ``piece`` below ``most``."""

    @in_python(lambda array, row, k, piece: torch.from_numpy(array)[row, k, piece])
    @inlined
    def of_piece(array: Array, row: Any, k: int, piece: Any) -> Any:
        _, terms, count = array.shape
        return _pick(load(array, (row * terms + k) * count, most, count), piece)

    return of_piece


_of_piece, _of_few_pieces = _lookup(MOST_PIECES), _lookup(_FEW_PIECES)


@in_python(lambda value, _: torch.from_numpy(value))
@inlined
def repeated(value: Any, like: Any) -> Any:
    """A row's ``value`` in each of float32 lanes ``like`` these."""
    return zeros(width(like), np.float32) + value


@inlined
def _of_only_piece(array: Array, row: Any, k: int, like: Any) -> Any:
    return repeated(array[row, k, 0], like)


@inlined
def _horner(term: Any, series: Array, row: Any, piece: Any, t: Any) -> tuple[Any, Any, Any]:
    """A polynomial of three terms or more, its derivative, and half of its second one."""
    second = term(series, row, 0, piece)
    value = fma(second, t, term(series, row, 1, piece))
    value, first = fma(value, t, term(series, row, 2, piece)), fma(second, t, value)
    for k in range(3, series.shape[1]):
        second, first = fma(second, t, first), fma(first, t, value)
        value = fma(value, t, term(series, row, k, piece))
    return value, first, second


@inlined
def evaluate(table: Table, row: Any, x: Any) -> tuple[Any, Any, Any]:
    """A function at ``x``, with two derivatives, which cost nothing unless they are read."""
    pieces, series = table
    own, count = row * (len(series) > 1), series.shape[2]
    if count == 1:
        value, first, second = _horner(_of_only_piece, series, own, x, x)
        return value, first, 2 * second
    if not HAS_WIDE_REGISTERS and count <= _FEW_PIECES:
        return _on_pieces(_of_few_pieces, pieces, series, own, x)
    return _on_pieces(_of_piece, pieces, series, own, x)


@inlined
def _on_pieces(term: Any, pieces: Array, series: Array, row: Any, x: Any) -> tuple[Any, Any, Any]:
    half, piece = MOST_PIECES // 2, zeros(width(x), np.int32)
    while half >= series.shape[2]:
        half //= 2
    while half:
        piece = torch.where(x >= term(pieces, 0, 0, piece + half), piece + half, piece)
        half //= 2
    slope = term(pieces, 0, 2, piece)
    t = (x - term(pieces, 0, 1, piece)) * slope
    value, first, second = _horner(term, series, row, piece, t)
    return value, first * slope, second * (2 * slope * slope)


@inlined
def at_ends(table: Table, row: Any) -> tuple[Any, Any]:
    """A function at 0 and at 1."""
    series = table.series
    own = row * (len(series) > 1)
    last = series[own, -1, -1]
    for k in range(series.shape[1] - 1 if series.shape[2] == 1 else 0):
        last = last + series[own, k, 0]
    return series[own, -1, 0], last


def values_at(table: Table, x: Array) -> Array:
    """The functions at a few points, for Python: of shape (rows or 1, points)."""
    left, origins, slopes = table.pieces[0]
    piece = left.searchsorted(x, "right") - 1
    powers = np.vander((x - origins[piece]) * slopes[piece], table.series.shape[1])
    return (table.series[:, :, piece] * powers.T).sum(axis=1)


def vanishes_at_ends(table: Table) -> bool:
    """Whether every function is exactly 0 at 0 and at 1. A single piece cannot promise that."""
    last = table.series.shape[2] - 1
    return last > 0 and not np.count_nonzero(table.series[:, -1, ::last])
