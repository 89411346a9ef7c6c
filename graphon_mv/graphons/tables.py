"""What the names on a DataArray's or a DataFrame's axes say about its matrix."""

from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import Array


def own_cells(run: Any) -> Any:
    """One run of a sweep, without the cells that only other runs have. Other input is unchanged."""
    is_labelled = any(checks.is_instance(run, "xarray", kind) for kind in ("DataArray", "Dataset"))
    if not is_labelled or "width" not in run.coords or run["width"].dims != ("x",):
        return run
    kept = np.flatnonzero(np.isfinite(run["width"].to_numpy()))
    if len(kept) == run.sizes["x"] or not np.array_equal(run["x"], run.coords.get("y", ())):
        return run
    cells = slice(len(kept) * (len(kept) + 1) // 2)
    return run.isel(x=kept, y=kept, cell=cells, missing_dims="ignore")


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
        _require_one_order(kernel, name)
        return None
    if not np.array_equal(kernel.coords.get("x", ()), kernel.coords.get("y", ())):
        raise ValueError(f"{name} has other cells in x than in y. Select the same ones in both.")
    _require_one_order(kernel, name)
    widths = own_cells(kernel).coords["width"].to_numpy()
    if widths.ndim > 1:
        raise ValueError(f"{name} joins results whose widths differ. Select one of them.")
    return widths / widths.sum()  # A sub-block of a result is a graphon of its own.


def in_row_order(matrix: Any, name: str = "graphon") -> Any:
    """A DataFrame with its columns put in the order of its rows. A DataArray is only checked."""
    if checks.is_instance(matrix, "xarray", "DataArray"):
        _require_one_order(matrix, name)
        return own_cells(matrix)
    if not checks.is_instance(matrix, "pandas", "DataFrame"):
        return matrix
    order = _column_order(matrix.index, matrix.columns, name)
    return matrix.iloc[:, order] if order else matrix


def for_each_row(sizes: Any, matrix: Any, name: str) -> Any:
    """A Series of the blocks' sizes, in the order of a DataFrame's rows."""
    if not checks.is_instance(sizes, "pandas", "Series"):
        return sizes
    if not checks.is_instance(matrix, "pandas", "DataFrame"):
        return sizes
    rows = matrix.index
    if _only_counts(rows) and set(map(_as_name, rows)).isdisjoint(map(_as_name, matrix.columns)):
        rows = matrix.columns
    order = _column_order(rows, sizes.index, f"values, with {name} for its columns,")
    return sizes.iloc[order] if order else sizes


def _require_one_order(kernel: Any, name: str) -> None:
    vertices = [dim for dim in kernel.dims if dim not in ("replica", "time")][-2:]
    names = [kernel.indexes[dim] for dim in vertices if dim in kernel.indexes]
    if len(names) == 2 and _column_order(names[0], names[1], name):
        raise ValueError(
            f"{name} names its columns in another order than its rows. Sort both, with .sortby."
        )


def _column_order(rows: Any, columns: Any, name: str) -> list[int] | None:
    """The column of each row, or None if it is the one in the same place.

    Rows and columns must name the same vertices, unless one axis has no names at all.
    """
    if rows.equals(columns):
        return None
    down, across = list(map(_as_name, rows)), list(map(_as_name, columns))
    place = {column: k for k, column in enumerate(across)}
    is_unnamed = (_only_counts(rows) or _only_counts(columns)) and place.keys().isdisjoint(down)
    if down == across or is_unnamed:
        return None
    if len(place) < len(across) or sorted(down) != sorted(across):
        raise ValueError(
            f"{name} has the rows {checks.brief(rows.tolist())} but the columns "
            f"{checks.brief(columns.tolist())}. Both must name the same vertices, once each. For a "
            "list of edges use networkx.from_pandas_edgelist; to ignore the names, .to_numpy()."
        )
    return [place[row] for row in down]


def _as_name(label: Any) -> str:
    """Text, because a CSV file gives numbers for the rows' names and text for the columns'."""
    return str(label).strip().removesuffix(".0")


def _only_counts(axis: Any) -> bool:
    """Whether this is the numbering 0, 1, … that pandas gives to an axis without names."""
    is_range = checks.is_instance(axis, "pandas", "RangeIndex")
    return is_range and axis.name is None and (axis.start, axis.step) == (0, 1)
