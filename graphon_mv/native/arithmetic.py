"""The operators and torch functions that work on lanes, so that one formula serves tensors too.

Each gives what torch gives, to the precision of its type. A plain number beside lanes is cast to
their type, and widens nothing. Operands that are lanes have one type.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, register_jitable, type_callable

from graphon_mv.native.lanes import Lanes, call, repeat
from graphon_mv.native.twins import in_python

_Emit = Callable[..., ir.Value]


def _common(*operands: types.Type) -> Lanes | None:
    kinds = {operand for operand in operands if isinstance(operand, Lanes)}
    return kinds.pop() if len(kinds) == 1 else None


def _vectors(context: Any, builder: Any, lanes: Any, values: Any, kinds: Any) -> list[ir.Value]:
    return [
        value
        if isinstance(kind, Lanes)
        else repeat(builder, context.cast(builder, value, kind, lanes.dtype), lanes.count)
        for value, kind in zip(values, kinds, strict=True)
    ]


def _teach(function: Any, arity: int, emit: _Emit, dtype: types.Type | None = None) -> None:
    """Compile ``function`` of lanes to ``emit(builder, lanes, *vectors)``, which has ``dtype``."""

    def result(*operands: types.Type) -> Lanes | None:
        lanes = _common(*operands)
        return None if lanes is None else Lanes(dtype or lanes.dtype, lanes.count)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        lanes = _common(*signature.args)
        return emit(builder, lanes, *_vectors(context, builder, lanes, values, signature.args))

    typers = lambda x: result(x), lambda x, y: result(x, y), lambda x, y, z: result(x, y, z)
    type_callable(function)(lambda _: typers[arity - 1])
    lower_builtin(function, Lanes, *[types.Any] * (arity - 1))(lower)
    if arity == 2:
        lower_builtin(function, types.Number, Lanes)(lower)


def _instruction(signed: str, unsigned: str, real: str = "") -> _Emit:
    def emit(builder: Any, lanes: Lanes, *vectors: ir.Value) -> ir.Value:
        if isinstance(lanes.dtype, types.Float):
            return getattr(builder, real)(*vectors)
        is_signed = lanes.dtype in types.signed_domain
        return getattr(builder, signed if is_signed else unsigned)(*vectors)

    return emit


def _function(name: str) -> _Emit:
    return lambda builder, lanes, x, *others: call(
        builder, f"{name}.v{lanes.count}f{lanes.dtype.bitwidth}", x.type, x, *others
    )


def _bound(builder: Any, x: ir.Value, beyond: str, bound: ir.Value) -> ir.Value:
    """In this order a NaN in ``x`` passes through, as it does in torch."""
    return builder.select(builder.fcmp_ordered(beyond, x, bound), bound, x)


def _extreme(beyond: str) -> _Emit:
    return lambda b, _, x, y: b.select(b.fcmp_unordered("uno", y, y), y, _bound(b, x, beyond, y))


def _comparison(sign: str) -> _Emit:
    return lambda b, _, x, y: (b.fcmp_unordered if sign == "!=" else b.fcmp_ordered)(sign, x, y)


def _sign(builder: Any, lanes: Lanes, x: ir.Value) -> ir.Value:
    zero, unit = x.type(None), _function("copysign")(builder, lanes, x.type(1.0), x)
    return builder.select(builder.fcmp_ordered("!=", x, zero), unit, zero)


_teach(operator.add, 2, _instruction("add", "add", "fadd"))
_teach(operator.sub, 2, _instruction("sub", "sub", "fsub"))
_teach(operator.mul, 2, _instruction("mul", "mul", "fmul"))
_teach(operator.truediv, 2, lambda builder, _, x, y: builder.fdiv(x, y))
_teach(operator.pow, 2, _function("pow"))
_teach(operator.and_, 2, _instruction("and_", "and_"))
_teach(operator.or_, 2, _instruction("or_", "or_"))
_teach(operator.xor, 2, _instruction("xor", "xor"))
_teach(operator.invert, 1, _instruction("not_", "not_"))
_teach(operator.lshift, 2, _instruction("shl", "shl"))
_teach(operator.rshift, 2, _instruction("ashr", "lshr"))
_teach(operator.neg, 1, _instruction("neg", "neg", "fneg"))
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _teach(getattr(operator, _name), 2, _comparison(_symbol), types.boolean)
_teach(abs, 1, _function("fabs"))
_teach(torch.abs, 1, _function("fabs"))
_teach(torch.round, 1, _function("rint"))
for _name in "sqrt", "floor", "ceil":
    _teach(getattr(torch, _name), 1, _function(_name))
_teach(torch.sign, 1, _sign)
_teach(torch.relu, 1, lambda b, _, x: _bound(b, x, "<", x.type(None)))
_teach(torch.clamp_min, 2, lambda b, _, x, lo: _bound(b, x, "<", lo))
_teach(torch.clamp_max, 2, lambda b, _, x, hi: _bound(b, x, ">", hi))
_teach(torch.clamp, 3, lambda b, _, x, lo, hi: _bound(b, _bound(b, x, "<", lo), ">", hi))
_teach(torch.maximum, 2, _extreme("<"))
_teach(torch.minimum, 2, _extreme(">"))


def fma(x: Any, y: Any, z: Any) -> Any:
    """x·y + z in float32, rounded once. It is a tensor if ``x`` is."""
    a, b, c = (np.asarray(each, np.float32) for each in (x, y, z))
    product = a.astype(np.float64) * b  # It is exact.
    total = product + c
    # A sum that was rounded to halfway between two float32 must leave that tie on its true side.
    if (is_tie := total.view(np.int64) & 2**29 - 1 == 2**28).any():
        share = total - product
        lost = (product - (total - share)) + (c - share)  # Knuth's two-sum.
        total = total + is_tie * np.sign(lost) * np.abs(total) * 2.0**-40
    total = total.astype(np.float32)
    return torch.from_numpy(total) if torch.is_tensor(x) else total


_teach(fma, 3, _function("fma"))
#: For formulas whose twins run on NumPy's arrays.
sqrt, sign = in_python(np.sqrt)(torch.sqrt), in_python(np.sign)(torch.sign)

type_callable(torch.where)(lambda _: lambda condition, x, y: _common(x, y))


@lower_builtin(torch.where, Lanes, types.Any, types.Any)
def _where(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
    choices = _vectors(context, builder, signature.return_type, values[1:], signature.args[1:])
    return builder.select(values[0], *choices)


def _teach_lane_by_lane(function: Any, scalar: Callable[[float], float]) -> None:
    """Compile ``function`` to one call of ``scalar`` for each lane, in float64."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        (vector,), lanes, double = values, signature.return_type, types.float64
        for lane in map(ir.IntType(32), range(lanes.count)):
            x = context.cast(builder, builder.extract_element(vector, lane), lanes.dtype, double)
            y = context.compile_internal(builder, lambda x: scalar(x), double(double), [x])
            y = context.cast(builder, y, double, lanes.dtype)
            vector = builder.insert_element(vector, y, lane)
        return vector

    type_callable(function)(lambda _: lambda x: _common(x))
    lower_builtin(function, Lanes)(lower)


for _name in "log", "log1p", "exp", "expm1", "sin", "cos", "tan", "atan", "tanh", "erf", "erfc":
    _teach_lane_by_lane(getattr(torch, _name), getattr(math, _name))


@register_jitable(error_model="numpy")
def _erfinv(v: float) -> float:
    """Halley's method, from Winitzki's approximation, which is within 0.2%."""
    size = abs(v)
    if not size < 1:
        return v * math.inf if size == 1 else math.nan
    log = math.log1p(-size) + math.log1p(size)
    middle = 2 / (math.pi * 0.147) + log / 2
    y = math.sqrt(max(math.sqrt(middle * middle - log / 0.147) - middle, 0.0))
    for _ in range(3):
        excess = math.erf(y) - size if size < 0.5 else (1 - size) - math.erfc(y)
        y -= excess / (2 / math.sqrt(math.pi) * math.exp(-y * y) + y * excess)
    return math.copysign(y, v)


_teach_lane_by_lane(torch.erfinv, _erfinv)
