"""What a result records about how it was made."""

import contextlib
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from graphon_mv.graphons.functions import function_name
from graphon_mv.objectives.objective import Objective
from graphon_mv.problem import Problem

#: Raise this, and add a migration to `load`, whenever a stored name changes its meaning.
FORMAT_VERSION = 1


def provenance(
    engine: str, problem: Problem | None = None, *, seed: int | None = None, **settings: Any
) -> dict[str, Any]:
    """Attributes for a result, all of types that netCDF holds. None leaves a setting out."""
    recorded: dict[str, Any] = {"engine": engine}
    if problem is not None:
        recorded |= {
            "objective": problem.objective and str(problem.objective),
            "drift": problem.drift.given,
            "initial": repr(problem.initial),
            "sigma": problem.sigma if callable(problem.sigma) else problem.diffusion.constant,
            "box": problem.box,
        }
    # A seed may not fit in 64 bits, so it is text.
    recorded |= settings | {"seed": None if seed is None else str(seed)} | _versions()
    return {name: storable(value) for name, value in recorded.items() if value is not None}


@cache
def _versions() -> dict[str, Any]:
    packages = "graphon_mv", "numba", "numpy", "scipy", "torch", "torchsde", "xarray"
    return {"format_version": FORMAT_VERSION} | {f"{p}_version": version(p) for p in packages}


def storable(value: Any) -> Any:
    """``value`` as a type that netCDF holds."""
    if isinstance(value, bool | np.bool_):
        return int(value)
    if isinstance(value, int | float | str | np.number):
        return value
    if isinstance(value, tuple | list | range | np.ndarray):
        with contextlib.suppress(TypeError, ValueError):  # Its items may differ in length or kind.
            if (array := np.asarray(value)).dtype.kind in "biufU":
                return array
    is_function = callable(value) and not isinstance(value, Objective)
    return function_name(value) if is_function else str(value)
