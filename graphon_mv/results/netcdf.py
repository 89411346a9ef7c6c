"""Between a Dataset and what netCDF holds unchanged.

Most results need no translation. What netCDF would refuse or alter, such as the name ``L/n``, the
attribute ``True`` or text with gaps, is written as JSON, and one attribute says how to restore it.
"""

import json
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.checks import Array, brief

_RECORD = "graphon_mv_restore"
#: HDF5 reads a slash as a path and a dot as a group, and its text is UTF-8 that ends at a zero.
_UNFIT_NAME = re.compile(r"[/\0\ud800-\udfff]|^\.?$|^_nc4")
_UNFIT_TEXT = re.compile(r"[\0\ud800-\udfff]")
#: Attributes that HDF5 keeps for itself, or by which xarray would change the values that it reads.
_RESERVED = re.compile(
    rf"_.*|CLASS|NAME|\w+_LIST|add_offset|scale_factor|missing_value|coordinates|dtype|{_RECORD}"
)
_TIME_UNITS = re.compile(r"since|days|hours|minutes|seconds")


def to_stored(result: xr.Dataset) -> xr.Dataset:
    """``result`` as it is written. Encodings are dropped: they describe the file it came from."""
    names = _stored_names(result)
    record: dict[str, Any] = {"names": {new: old for old, new in names.items()}}
    record |= {"attrs": {}, "objects": []}

    def attributes(owner: str, attrs: Mapping[Any, Any]) -> dict[str, Any]:
        odd = {name: value for name, value in attrs.items() if not _is_plain(name, value)}
        if odd:
            record["attrs"][owner] = [_packed(name, value) for name, value in odd.items()]
        return {name: value for name, value in attrs.items() if name not in odd}

    def variable(name: Any, values: Array, attrs: Mapping[Any, Any]) -> tuple[Array, Any]:
        if values.dtype.kind in "OUT":
            items = values.ravel().tolist()
            if not all(map(_is_text, items)):
                items = [json.dumps(_scalar(f"variable {name!r}", item)) for item in items]
                record["objects"].append(names.get(name, name))
            values = np.array(items, dtype=object if items else str).reshape(values.shape)
        return values, attributes(names.get(name, name), attrs)

    stored = _rebuilt(result, names, variable, attributes("", result.attrs))
    if any(record.values()):
        stored.attrs[_RECORD] = json.dumps(record)
    return stored


def from_stored(stored: xr.Dataset) -> xr.Dataset:
    """The inverse of `to_stored`."""
    record = json.loads(stored.attrs.pop(_RECORD, '{"names": {}, "attrs": {}, "objects": []}'))

    def attributes(owner: str, attrs: Mapping[Any, Any]) -> dict[Any, Any]:
        return dict(attrs) | {
            name: value if dtype is None else np.array(value, dtype)[()]
            for name, value, dtype in record["attrs"].get(owner, [])
        }

    def variable(name: Any, values: Array, attrs: Mapping[Any, Any]) -> tuple[Array, Any]:
        if name in record["objects"]:
            values = np.array([*map(json.loads, values.flat)], dtype=object).reshape(values.shape)
        return values, attributes(name, attrs)

    return _rebuilt(stored, record["names"], variable, attributes("", stored.attrs))


def _rebuilt(
    result: xr.Dataset,
    names: Mapping[Any, Any],
    convert: Callable[[Any, Array, Mapping[Any, Any]], tuple[Array, Any]],
    attrs: dict[Any, Any],
) -> xr.Dataset:
    """New names, values and attributes, with no encodings. No array is copied."""
    variables = {
        names.get(name, name): (
            [names.get(dim, dim) for dim in variable.dims],
            *convert(name, variable.to_numpy(), variable.attrs),
        )
        for name, variable in result.variables.items()
    }
    coordinates = [names.get(name, name) for name in result.coords]
    return xr.Dataset(variables, attrs=attrs).set_coords(coordinates)


def _stored_names(result: xr.Dataset) -> dict[Hashable, str]:
    """A new name for each variable or dimension whose own cannot be stored."""
    names: dict[Hashable, str] = {}
    for name in dict.fromkeys([*result.variables, *result.dims]):
        # Coordinates are listed in one attribute, with spaces between them.
        listed = name in result.coords and re.search(r"\s", str(name))
        if not isinstance(_scalar("name", name), str) or _UNFIT_NAME.search(str(name)) or listed:
            new = re.sub(r"\W", "_", str(name)).strip("_") or "unnamed"
            while new in result.variables or new in result.dims or new in names.values():
                new += "_"
            names[name] = new
    return names


def _is_plain(name: Any, value: Any) -> bool:
    """Whether an attribute comes back from netCDF as it went in."""
    if not isinstance(name, str) or _UNFIT_NAME.search(name) or _RESERVED.fullmatch(name):
        return False
    if isinstance(value, str):
        is_time = name == "units" and _TIME_UNITS.search(value)
        return type(value) is str and _is_text(value) and not is_time
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iufc" and value.ndim == 1 and value.size > 1
    if isinstance(value, list | tuple):
        return len(value) > 1 and len({*map(type, value)}) == 1 and all(map(_is_number, value))
    return _is_number(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not _UNFIT_TEXT.search(value)


def _is_number(value: Any) -> bool:
    return (
        abs(value) < 2**63 if type(value) is int else isinstance(value, float | complex | np.number)
    )


def _packed(name: Any, value: Any) -> list[Any]:
    """An attribute's name, its value as JSON holds it, and its dtype if it is NumPy's."""

    def nested(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return nested(item.tolist())
        if isinstance(item, list | tuple | range):
            return [*map(nested, item)]
        return _scalar(f"attribute {name!r}", item)

    dtype = value.dtype.str if isinstance(value, np.ndarray | np.generic) else None
    return [_scalar("name", name), nested(value), dtype]


def _scalar(owner: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"result's {owner} holds {brief(value)}, but a file holds only numbers and text. "
        "Convert it with str, or drop it. For a stacked dimension, use reset_index."
    )
