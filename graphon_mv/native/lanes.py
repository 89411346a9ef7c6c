"""Lanes: a few numbers that a loop treats at once, with the arithmetic of a tensor.

So one formula serves tensors and loops. Lanes are LLVM's vectors, which it maps to the registers
of any processor. A plain number beside them is cast to their type, and widens nothing. Both
operands that are lanes have one type; `convert` changes it.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

#: Products may fuse with sums. Nothing is reordered, and NaN and infinity keep their meaning.
_FLAGS = "contract", "nsz"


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


def _teach(function: Any, arity: int, emit: Callable[..., ir.Value]) -> None:
    """Compile ``function`` of lanes to ``emit(builder, lanes, *vectors)``."""

    def result(*arguments: types.Type) -> Lanes | None:
        kinds = {argument for argument in arguments if isinstance(argument, Lanes)}
        return kinds.pop() if len(kinds) == 1 else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        lanes = signature.return_type
        vectors = [
            value
            if kind == lanes
            else repeat(builder, context.cast(builder, value, kind, lanes.dtype), lanes.count)
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(builder, lanes, *vectors)

    typers = lambda x: result(x), lambda x, y: result(x, y), lambda x, y, z: result(x, y, z)
    type_callable(function)(lambda _: typers[arity - 1])
    lower_builtin(function, Lanes, *[types.Any] * (arity - 1))(lower)
    if arity == 2:
        lower_builtin(function, types.Number, Lanes)(lower)


def _instruction(signed: str, unsigned: str, real: str = "") -> Callable[..., ir.Value]:
    def emit(builder: Any, lanes: Lanes, *vectors: ir.Value) -> ir.Value:
        if isinstance(lanes.dtype, types.Float):
            return getattr(builder, real)(*vectors, flags=_FLAGS)
        return getattr(builder, signed if lanes.dtype.signed else unsigned)(*vectors)

    return emit


def _function(name: str) -> Callable[..., ir.Value]:
    return lambda builder, lanes, x, *others: call(
        builder, f"{name}.v{lanes.count}f{lanes.dtype.bitwidth}", x.type, x, *others
    )


def _bound(builder: Any, x: ir.Value, beyond: str, bound: ir.Value) -> ir.Value:
    """In this order a NaN passes through, as it does in torch."""
    return builder.select(builder.fcmp_ordered(beyond, x, bound), bound, x)


_teach(operator.add, 2, _instruction("add", "add", "fadd"))
_teach(operator.sub, 2, _instruction("sub", "sub", "fsub"))
_teach(operator.mul, 2, _instruction("mul", "mul", "fmul"))
_teach(operator.truediv, 2, lambda builder, _, x, y: builder.fdiv(x, y))
_teach(operator.and_, 2, _instruction("and_", "and_"))
_teach(operator.or_, 2, _instruction("or_", "or_"))
_teach(operator.xor, 2, _instruction("xor", "xor"))
_teach(operator.lshift, 2, _instruction("shl", "shl"))
_teach(operator.rshift, 2, _instruction("ashr", "lshr"))
_teach(operator.neg, 1, _instruction("neg", "neg", "fneg"))
_teach(abs, 1, _function("fabs"))
_teach(torch.sqrt, 1, _function("sqrt"))
_teach(torch.round, 1, _function("rint"))
_teach(torch.sign, 1, lambda b, lanes, x: _function("copysign")(b, lanes, x.type(1.0), x))
_teach(torch.relu, 1, lambda b, _, x: _bound(b, x, "<", x.type(None)))
_teach(torch.clamp_max, 2, lambda b, _, x, hi: _bound(b, x, ">", hi))
_teach(torch.clamp, 3, lambda b, _, x, lo, hi: _bound(b, _bound(b, x, "<", lo), ">", hi))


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


@intrinsic
def view(_: Any, x: Lanes, dtype: Any) -> Any:
    """The bits of ``x`` as lanes of another type."""
    result = Lanes(dtype.dtype, x.count * x.dtype.bitwidth // dtype.dtype.bitwidth)
    return result(x, dtype), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(result)
    )


@intrinsic(prefer_literal=True)
def arange(_: Any, count: types.IntegerLiteral) -> Any:
    """0, 1, … in ``count`` lanes of int32."""
    size = count.literal_value
    return Lanes(types.int32, size)(count), lambda *_: integers(range(size))


@intrinsic(prefer_literal=True)
def zeros(_: Any, count: types.IntegerLiteral, dtype: Any) -> Any:
    """``count`` lanes of 0."""
    result = Lanes(dtype.dtype, count.literal_value)
    return result(count, dtype), lambda context, *_: context.get_value_type(result)(None)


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
