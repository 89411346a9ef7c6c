"""Tensors by their addresses, for a loop so short that making arrays of them would cost more."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from graphon_mv.native.twins import in_python


def _array_at(address: int, size: int, dtype: np.dtype) -> np.ndarray:
    memory = ctypes.c_char * (size * np.dtype(dtype).itemsize)
    return np.frombuffer(
        memoryview(memory.from_address(address) if address else bytearray()), dtype
    )


@in_python(_array_at)
@intrinsic
def array_at(_: Any, address: Any, size: Any, dtype: Any) -> Any:
    """The flat array at a contiguous CPU tensor's ``data_ptr()``, or an empty one at 0.

    Nothing is checked, and the caller keeps the tensor alive.
    """
    kind = types.Array(dtype.dtype, 1, "C")

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        array, zero = context.make_array(kind)(context, builder), values[0].type(0)
        length = builder.select(builder.icmp_signed("==", values[0], zero), zero, values[1])
        data, step = builder.inttoptr(values[0], array.data.type), kind.dtype.bitwidth // 8
        populate_array(array, data, [length], [zero.type(step)], step, meminfo=None)
        return array._getvalue()

    return kind(types.intp, types.intp, dtype), lower
