"""Reading the argument ``box``, and telling whether values are in it."""

import math
from typing import Any

import numpy as np

from graphon_mv import checks
from graphon_mv.checks import ROUNDING, Array


def read_box(box: Any) -> tuple[Array, Array]:
    """``(lo, hi)`` as float64 arrays of one shape. None stands for no wall."""
    try:
        lo, hi = box
    except (TypeError, ValueError) as error:
        raise TypeError(f"box must be a pair (lo, hi), got {checks.brief(box)}.") from error
    if any(getattr(wall, "requires_grad", False) for wall in (lo, hi)):
        raise ValueError("box requires grad, but the walls are constants. Detach it.")
    lo, hi = (
        checks.real_array("box", _without_none(wall, default), decimal=True)
        for wall, default in ((lo, -math.inf), (hi, math.inf))
    )
    try:
        lo, hi = np.broadcast_arrays(lo, hi)
    except ValueError as error:
        raise ValueError(
            f"box has lo of shape {lo.shape} and hi of shape {hi.shape}. Give them one shape."
        ) from error
    if not (lo < hi).all():
        raise ValueError(f"box must be (lo, hi) with lo < hi, got {checks.brief(box)}.")
    return lo, hi


def finite_box(box: Any) -> tuple[float, float]:
    """The box of a matrix's entries: two finite numbers."""
    lo, hi = read_box(box)
    if lo.ndim or not np.isfinite(hi - lo):
        raise ValueError(f"box must be two finite numbers (lo, hi), got {checks.brief(box)}.")
    return float(lo), float(hi)


def furthest_outside(values: Array, lo: Any, hi: Any, scale: Any = None) -> tuple[int, ...] | None:
    """The index of a value that is not finite, or else of the one furthest outside the box.

    None if no value is outside by more than the rounding of numbers of size ``scale``, which is
    by default its own.
    """
    least, most = values.min(), values.max()
    if math.isfinite(least) and math.isfinite(most) and np.all((lo <= least) & (most <= hi)):
        return None  # The usual case needs no copies.
    scale = np.abs(values) if scale is None else scale
    with np.errstate(invalid="ignore"):
        slack = np.minimum(ROUNDING * scale, 1e-3 * (hi - lo))
        excess = np.maximum(lo - values, values - hi) - slack
    worst = np.unravel_index(excess.argmax(), excess.shape)  # argmax stops at a NaN.
    return None if excess[worst] <= 0 else tuple(map(int, worst))


def require_inside(name: str, values: Array, lo: Any, hi: Any) -> None:
    """Refuse ``values`` that are not finite, or are outside the box by more than rounding."""
    if (where := furthest_outside(values, lo, hi)) is not None:
        low, high = (np.broadcast_to(wall, values.shape)[where] for wall in (lo, hi))
        raise ValueError(
            f"{name} is {values[where]:g} at {where}, outside box=({low:g}, {high:g}). "
            "Widen the box, or start from finite values in it."
        )


def _without_none(wall: Any, default: float) -> Any:
    if isinstance(wall, list | tuple):
        return [_without_none(entry, default) for entry in wall]
    return default if wall is None else wall
