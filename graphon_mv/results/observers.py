"""The argument ``observe``: names for further scalars that a result records."""

from collections.abc import Collection, Mapping
from typing import Any

from graphon_mv import checks


def checked_observers(observe: Mapping[str, Any] | None, taken: Collection[str]) -> dict[str, Any]:
    """``observe`` as a dictionary of callables, whose names can stand beside those ``taken``."""
    if observe is None:
        return {}
    if not isinstance(observe, Mapping) or not all(map(callable, observe.values())):
        raise TypeError(
            "observe must map names to objectives or functions of W, as in "
            f"{{'triangles': triangle()}}, got {checks.brief(observe)}."
        )
    for name in observe:
        if not isinstance(name, str) or not name or "/" in name or name in taken:
            raise ValueError(
                f"observe cannot use the name {name!r}. Choose text without '/', other than "
                f"{', '.join(taken)}."
            )
    return dict(observe)
