"""Moving lanes to and from contiguous arrays, by flat indices that nothing checks."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.errors import TypingError
from numba.extending import intrinsic

from graphon_mv.native.lanes import Lanes, below, call
from graphon_mv.native.twins import in_python

_UNALIGNED = ir.IntType(32)(1)


def _access(
    context: Any, builder: Any, kind: Any, array: Any, start: Any, vector: Any, present: Any
) -> tuple[str, ir.Value, ir.Value]:
    """LLVM's name for the types of a masked access, then its address and its mask."""
    if kind.layout != "C" or vector.element != context.get_value_type(kind.dtype):
        raise TypingError(f"Lanes of {vector.element} do not fit {kind}.")
    data = context.make_array(kind)(context, builder, array).data
    address = builder.bitcast(builder.gep(data, [start]), vector.as_pointer())
    name = f"v{vector.count}{vector.element.intrinsic_name}.p0"
    return name, address, below(builder, range(vector.count), present)


def read(
    context: Any, builder: Any, kind: Any, array: Any, start: Any, lanes: Lanes, present: Any
) -> ir.Value:
    """The code of `load`."""
    vector = context.get_value_type(lanes)
    name, address, mask = _access(context, builder, kind, array, start, vector, present)
    return call(builder, f"masked.load.{name}", vector, address, _UNALIGNED, mask, vector(None))


def write(
    context: Any, builder: Any, kind: Any, array: Any, start: Any, x: ir.Value, present: Any
) -> None:
    """The code of `store`."""
    name, address, mask = _access(context, builder, kind, array, start, x.type, present)
    call(builder, f"masked.store.{name}", ir.VoidType(), x, address, _UNALIGNED, mask)


@in_python(lambda array, start, *_: torch.from_numpy(array[start:]))
@intrinsic(prefer_literal=True)
def load(_: Any, array: types.Array, start: Any, count: types.IntegerLiteral, present: Any) -> Any:
    """``count`` lanes from ``start`` on. Past the first ``present``, they are 0 and not read.

    That costs nothing where ``present`` is a constant, so a loop takes its remainder apart.
    """
    lanes = Lanes(array.dtype, count.literal_value)
    return lanes(array, types.intp, count, types.int32), lambda context, builder, _, values: read(
        context, builder, array, values[0], values[1], lanes, values[3]
    )


@in_python(lambda array, start, x, _: np.copyto(array[start:], x.numpy()))
@intrinsic
def store(_: Any, array: types.Array, start: Any, x: Lanes, present: Any) -> Any:
    """Write the first ``present`` lanes of ``x``, from ``start`` on."""
    return types.void(array, types.intp, x, types.int32), lambda context, builder, _, values: write(
        context, builder, array, *values
    )
