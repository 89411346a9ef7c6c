"""What the coordinates of a DataArray or a DataFrame say about its matrix."""

from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array


def widths_of(kernel: Any, name: str = "graphon") -> Array | None:
    """The widths that a kernel from one of our results carries; None means equal blocks."""
    if not checks.is_instance(kernel, "xarray", "DataArray"):
        return None
    if "width" not in kernel.coords or not kernel.size:
        # Arithmetic on two grids keeps only the midpoints that they share, and drops the widths.
        if "label" in kernel.coords and np.array_equal(kernel["label"], kernel.coords.get("x", ())):
            raise ValueError(
                f"{name} has lost its width coordinate, as when results on different grids are "
                "subtracted. Use compare(), or pass its .values if the cells are equal."
            )
        if _column_order(*map(kernel.get_index, _vertices(kernel))):
            raise ValueError(
                f"{name} names its columns in another order than its rows. Sort both, with .sortby."
            )
        return None
    if not np.array_equal(kernel.coords.get("x", ()), kernel.coords.get("y", ())):
        raise ValueError(f"{name} has other cells in x than in y. Select the same ones in both.")
    widths = kernel.coords["width"].to_numpy()
    return widths / widths.sum()  # A sub-block of a result is a graphon of its own.


def in_row_order(matrix: Any) -> Any:
    """A DataFrame with its columns put in the order of its rows. Anything else is unchanged."""
    if not checks.is_instance(matrix, "pandas", "DataFrame"):
        return matrix
    order = _column_order(matrix.index, matrix.columns)
    return matrix.iloc[:, order] if order else matrix


def _vertices(kernel: Any) -> list[str]:
    return [dim for dim in kernel.dims if dim not in ("replica", "time")][-2:]


def _column_order(rows: Any = (), columns: Any = ()) -> list[int] | None:
    """The column of each row, if they have the same names in different orders."""
    # As text, because a CSV file gives numbers for the rows' names and text for the columns'.
    rows, columns = list(map(str, rows)), list(map(str, columns))
    place = {column: k for k, column in enumerate(columns)}
    if rows == columns or len(place) < len(columns) or sorted(rows) != sorted(columns):
        return None
    return [place[row] for row in rows]
