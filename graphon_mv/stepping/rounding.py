"""When float32 is too coarse for a run of small steps."""

import math
from typing import Any

import torch

#: The share of the box that rounding may add up to. It is a bound that needs every error to have
#: one sign, and it lets 84,000 steps without noise pass in the box (0, 1).
_MOST_LOST = 0.005
#: The least noise that dithers, in epsilons of the state: ten times its largest rounding error.
DITHER = 5


def is_dithered(noise: Any, size: Any, dtype: torch.dtype) -> Any:
    """Whether a step's ``noise`` σ·√τ outweighs the rounding of a state of this ``size``.

    The rounding errors are then independent, with mean 0. Otherwise they can all add up.
    """
    return noise > DITHER * torch.finfo(dtype).eps * size


def loses_steps(
    dtype: torch.dtype, box: tuple[float, float], sigma: float, tau: float, steps: float
) -> bool:
    """Whether the rounding errors of so many ``steps`` of length τ could show in the result."""
    if dtype != torch.float32:
        return False
    lo, hi = map(float, box)
    size = max(abs(lo), abs(hi))
    rounding = torch.finfo(dtype).eps * size / 2
    dithered = is_dithered(sigma * math.sqrt(tau), size, dtype)
    return rounding * (math.sqrt(steps) if dithered else steps) > _MOST_LOST * (hi - lo)


def refuse_coarse_dtype(
    dtype: Any, box: tuple[float, float], sigma: float, tau: float, steps: int
) -> None:
    """Refuse a ``dtype`` in which a run cannot be made, or would lose steps."""
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float64 or torch.float32, got {dtype!r}.")
    if loses_steps(dtype, box, sigma, tau, steps):
        raise ValueError(
            f"dtype={dtype} is too coarse for {steps:,} steps of {tau:g} in box={box}: their "
            "rounding errors could add up. Use torch.float64."
        )
