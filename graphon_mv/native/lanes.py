"""Lanes: a few numbers that a loop treats at once, with the arithmetic of a tensor.

Lanes are LLVM's vectors, which it maps to the registers of any processor. Here they are made,
converted and rearranged; `arithmetic` has their operators and torch functions. For a twin,
lanes are a whole array or tensor.
"""

from collections.abc import Iterable
from typing import Any

import llvmlite.binding
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from graphon_mv.native.twins import in_python

HAS_WIDE_REGISTERS = llvmlite.binding.get_host_cpu_features().get("avx512f", False)


class Lanes(types.Type):
    """The numba type of ``count`` numbers."""

    def __init__(self, dtype: types.Number, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"{dtype}x{count}")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def integers(values: Iterable[int]) -> ir.Constant:
    """A constant vector of int32."""
    listed = list(values)
    return ir.VectorType(ir.IntType(32), len(listed))(listed)


def repeat(builder: Any, scalar: ir.Value, count: int) -> ir.Value:
    """A vector with ``scalar`` in every lane."""
    empty = ir.VectorType(scalar.type, count)(None)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, integers([0] * count))


def call(builder: Any, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """A call to one of LLVM's own functions."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, values)


def _convert(x: Any, dtype: Any) -> Any:
    return torch.from_numpy(x.numpy().astype(dtype)) if torch.is_tensor(x) else x.astype(dtype)


@in_python(_convert)
@intrinsic
def convert(_: Any, x: Lanes, dtype: Any) -> Any:
    """The values of ``x`` in another type: floats as floats, or int32 as anything."""
    result = Lanes(dtype.dtype, x.count)
    if isinstance(x.dtype, types.Float):
        name = "fptrunc" if result.dtype < x.dtype else "fpext"
    else:
        name = "sitofp" if isinstance(result.dtype, types.Float) else "sext"
    return (
        result(x, dtype),
        lambda context, builder, _, values: (
            values[0]
            if result == x
            else getattr(builder, name)(values[0], context.get_value_type(result))
        ),
    )


@in_python(np.ndarray.view)
@intrinsic
def view(_: Any, x: Lanes, dtype: Any) -> Any:
    """The bits of ``x`` as lanes of another type."""
    result = Lanes(dtype.dtype, x.count * x.dtype.bitwidth // dtype.dtype.bitwidth)
    return result(x, dtype), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(result)
    )


@in_python(lambda count: np.arange(count, dtype=np.int32))
@intrinsic(prefer_literal=True)
def arange(_: Any, count: types.IntegerLiteral) -> Any:
    """0, 1, … in ``count`` lanes of int32."""
    size = count.literal_value
    return Lanes(types.int32, size)(count), lambda *_: integers(range(size))


@in_python(lambda _, dtype: torch.from_numpy(np.zeros(1, dtype)))
@intrinsic(prefer_literal=True)
def zeros(_: Any, count: types.IntegerLiteral, dtype: Any) -> Any:
    """``count`` lanes of 0."""
    result = Lanes(dtype.dtype, count.literal_value)
    return result(count, dtype), lambda context, *_: context.get_value_type(result)(None)


@in_python(lambda _: 1)
@intrinsic
def width(_: Any, x: Lanes) -> Any:
    """The number of lanes, as a constant."""
    return types.literal(x.count)(x), lambda context, *_: context.get_constant(types.intp, x.count)


@in_python(lambda x, _: x)
@intrinsic
def first(_: Any, x: Lanes, count: types.Integer) -> Any:
    """``x``, with zeros after its first ``count`` lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        mask = below(builder, range(x.count), values[1])
        return builder.select(mask, values[0], values[0].type(None))

    return x(x, types.int32), lower


def below(builder: Any, places: Iterable[int], bound: ir.Value) -> ir.Value:
    """A mask of the ``places`` that are less than an int32."""
    vector = integers(places)
    return builder.icmp_signed("<", vector, repeat(builder, bound, vector.type.count))


@in_python(torch.sum)
@intrinsic
def total(_: Any, x: Lanes) -> Any:
    """The sum of the lanes, by halves: the same on every processor."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        (vector,) = values
        while (half := vector.type.count // 2) > 0:
            low, high = (
                builder.shuffle_vector(vector, vector, integers(range(start, start + half)))
                for start in (0, half)
            )
            vector = builder.fadd(low, high)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return x.dtype(x), lower


def may_hold(mask: Any) -> bool:
    """Whether a bool or any lane is true. For an array it is True: a look would stall a GPU."""
    return True


type_callable(may_hold)(lambda _: lambda mask: types.boolean)
lower_builtin(may_hold, types.Boolean)(lambda context, builder, signature, values: values[0])


@lower_builtin(may_hold, Lanes)
def _any(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
    bits = builder.bitcast(values[0], ir.IntType(signature.args[0].count))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@intrinsic
def join(_: Any, x: Lanes, y: Lanes) -> Any:
    """The lanes of ``x``, then as many of ``y``."""
    return Lanes(x.dtype, 2 * x.count)(
        x, x
    ), lambda context, builder, _, values: builder.shuffle_vector(
        *values, integers(range(2 * x.count))
    )


def shuffle(places: Iterable[int]) -> Any:
    """A function of lanes, whose lane k is lane ``places[k]`` of its argument."""
    order = integers(places)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        return builder.shuffle_vector(values[0], values[0], order)

    return intrinsic(lambda _, x: (Lanes(x.dtype, order.type.count)(x), lower))
