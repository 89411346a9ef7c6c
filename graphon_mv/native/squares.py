"""Squares: 8×8 entries of a matrix, row by row, as 64 lanes."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import Lanes, integers, shuffle
from graphon_mv.native.load_store import read, write

SIDE = 8
AREA = SIDE * SIDE
_PLACES = [divmod(lane, SIDE) for lane in range(AREA)]


def _rows(context: Any, builder: Any, matrix: types.Array, values: Any) -> Any:
    """The flat index at which each row of a square starts, and how many of its entries exist."""
    array, (top, left, height, width) = values[0], values[1:5]
    size = builder.extract_value(context.make_array(matrix)(context, builder, array).shape, 1)
    for row in range(SIDE):
        start = builder.add(builder.mul(builder.add(top, top.type(row)), size), left)
        exists = builder.icmp_signed("<", height.type(row), height)
        yield start, builder.select(exists, width, width.type(0))


_PLACE = types.intp, types.intp, types.int32, types.int32


@intrinsic
def load_square(_: Any, matrix: types.Array, top: Any, left: Any, height: Any, width: Any) -> Any:
    """The square with this corner. Past its ``height`` and ``width`` it is 0."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        row = Lanes(matrix.dtype, SIDE)
        parts = [
            read(context, builder, matrix, values[0], start, row, present)
            for start, present in _rows(context, builder, matrix, values)
        ]
        while len(parts) > 1:
            both = integers(range(2 * parts[0].type.count))
            parts = [
                builder.shuffle_vector(*parts[k : k + 2], both) for k in range(0, len(parts), 2)
            ]
        return parts[0]

    return Lanes(matrix.dtype, AREA)(matrix, *_PLACE), lower


@intrinsic
def store_square(
    _: Any, matrix: types.Array, top: Any, left: Any, height: Any, width: Any, square: Lanes
) -> Any:
    """Write the first ``height`` rows and ``width`` columns of a square, from this corner."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for row, (start, present) in enumerate(_rows(context, builder, matrix, values)):
            lanes = integers(range(row * SIDE, (row + 1) * SIDE))
            vector = builder.shuffle_vector(values[-1], values[-1], lanes)
            write(context, builder, matrix, values[0], start, vector, present)

    return types.void(matrix, *_PLACE, square), lower


transpose = shuffle(j * SIDE + i for i, j in _PLACES)
#: The symmetric square with the same upper triangle.
from_upper = shuffle(min(i, j) * SIDE + max(i, j) for i, j in _PLACES)
_down = shuffle(i for i, _ in _PLACES)
_across = shuffle(j for _, j in _PLACES)


@inlined
def outer(column: Any, row: Any) -> Any:
    """The square of products of two sets of 8 lanes."""
    return _down(column) * _across(row)
