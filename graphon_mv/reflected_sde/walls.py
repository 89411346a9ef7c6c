"""Walls that differ by coordinate and may be infinite, and the wall rules between them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import ROUNDING, Array
from graphon_mv.stepping import walls
from graphon_mv.stepping.walls import Step, WallRule, inner_walls


def read_box(box: Any) -> tuple[Array, Array]:
    """``(lo, hi)`` as float64 arrays of one shape. None stands for no wall."""
    try:
        lo, hi = box
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"box must be a pair (lo, hi), each a number or one for each coordinate, "
            f"got {checks.brief(box)}."
        ) from error
    if any(isinstance(wall, Tensor) and wall.requires_grad for wall in (lo, hi)):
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
        raise ValueError(
            f"box must be (lo, hi) with lo < hi in each coordinate, got {checks.brief(box)}."
        )
    return lo, hi


def _without_none(wall: Any, default: float) -> Any:
    if isinstance(wall, list | tuple):
        return [_without_none(entry, default) for entry in wall]
    return default if wall is None else wall


def require_inside(name: str, values: Tensor, lo: Any, hi: Any) -> None:
    """Refuse ``values`` that are not finite, or are outside the box by more than rounding."""
    x = values.detach().cpu().numpy()
    slack = np.minimum(ROUNDING * np.abs(x), 1e-3 * (hi - lo))
    outside = ~(np.isfinite(x) & (x >= lo - np.nan_to_num(slack)) & (x <= hi + slack))
    if outside.any():
        where = tuple(map(int, np.argwhere(outside)[0]))
        low, high = (np.broadcast_to(wall, x.shape)[where] for wall in (lo, hi))
        raise ValueError(
            f"{name} is {x[where]:g} at {where}, outside box=({low:g}, {high:g}). "
            "Widen the box, or start from finite values in it."
        )


class Box:
    """A wall rule in a box that broadcasts to ``y0``, safe for autograd."""

    def __init__(self, box: Any, rule: WallRule, y0: Tensor) -> None:
        lo, hi = read_box(box)
        if lo.ndim > y0.ndim or any(
            mine not in (1, size)
            for mine, size in zip(lo.shape[::-1], y0.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"box has walls of shape {lo.shape}, which does not broadcast to y0's shape "
                f"{tuple(y0.shape)}. Give box=(lo, hi), each a number or one for each coordinate."
            )
        require_inside("y0", y0, lo, hi)
        self.rule = rule
        lower, upper = _rounded_inwards(lo, hi, y0)
        self._lo, self._hi = lower.expand_as(y0), upper.expand_as(y0)
        self._inverse_width, self._narrowest = 1 / (upper - lower), float((hi - lo).min())
        # Only two walls bound the bridge's step, which it squares and cancels against its push.
        self._needs_float64 = rule.uses_spread and bool(np.isinf(hi - lo).any())

    def admit(self, y0: Tensor) -> Tensor:
        """``y0`` with its rounding errors moved inside, and its gradient left whole."""
        return y0.detach().clamp(self._lo, self._hi) + (y0 - y0.detach())

    def pieces(self, drift: Tensor, diffusion: Tensor, dt: float) -> int:
        """How many parts of ``dt`` it takes for no noisy coordinate to feel both walls in one."""
        if math.isinf(self.rule.most_noise * self._narrowest):
            return 1
        drift, diffusion = drift.detach(), diffusion.detach()
        speed, sigma = _largest(drift), _largest(diffusion)
        if not math.isfinite(speed + sigma):  # The step itself reports this.
            return 1
        if dt <= self.rule.longest_step(sigma, self._narrowest, speed):
            return 1
        # The largest values need not belong to the narrowest coordinate.
        noise = diffusion * self._inverse_width
        speed = _largest(drift * self._inverse_width * (noise != 0))
        return self.rule.pieces(dt, _largest(noise), 1, speed)

    def near_walls(self, x: Tensor, increment: Tensor, spread: Tensor) -> tuple[Tensor, ...]:
        """The indices of the entries that may touch a wall. All others move freely."""
        x, increment = x.detach(), increment.detach()
        if self.rule.uses_spread:
            reach = increment.abs().add_(spread.detach().sqrt(), alpha=0.5)  # At least (r + |D|)/2.
            lowest, highest = x - reach, reach.add_(x)
        else:
            lowest = highest = x + increment
        return (lowest < self._lo).logical_or_(highest > self._hi).nonzero(as_tuple=True)

    def step(self, near: tuple[Tensor, ...], x: Tensor, increment: Tensor, spread: Tensor) -> Step:
        """The new position, ΔL⁻ and ΔL⁺ of the entries at the indices ``near``."""
        x, increment, lo, hi = x[near], increment[near], self._lo[near], self._hi[near]
        if self.rule.step is walls.mirror:
            return _mirror(x, increment, lo, hi)
        spread = spread[near]
        if self._needs_float64:
            increment = increment.double()
        if not self.rule.uses_spread or spread.all():
            return self.rule.step(x, increment, spread, lo, hi)
        # Without noise the bridge is the projection, which has no square root of 0 to derive.
        quiet = spread == 0
        clipped = walls.projection(x, increment, spread, lo, hi)
        bridged = self.rule.step(x, increment, spread + quiet, lo, hi)
        end, up, down = (torch.where(quiet, *pair) for pair in zip(clipped, bridged, strict=True))
        return end, up, down


def _largest(values: Tensor) -> float:
    return max(abs(float(end)) for end in values.aminmax())


def _mirror(x: Tensor, increment: Tensor, lo: Tensor, hi: Tensor) -> Step:
    """Folding measures from the walls, so far ones give way to near ones just out of reach."""
    here = x.detach()
    reach = 2 * increment.detach().abs() + here.abs()
    low, high = torch.maximum(lo, here - reach), torch.minimum(hi, here + reach)
    end, up, down = walls.mirror(x, increment, increment, low, high)
    return end, up * (low == lo), down


def _rounded_inwards(lo: Array, hi: Array, like: Tensor) -> tuple[Tensor, Tensor]:
    low, high = (like.new_tensor(wall) for wall in inner_walls((lo, hi), like.dtype))
    if (low >= high).any():
        raise ValueError(f"box is too narrow for y0's dtype {like.dtype}. Use torch.float64.")
    return low, high
