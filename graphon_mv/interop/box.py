"""Walls that differ by coordinate and may be infinite, and the wall rules between them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import ROUNDING, Array
from graphon_mv.stepping import walls
from graphon_mv.stepping.matrices import inner_walls
from graphon_mv.stepping.walls import Step, WallRule

#: A step that has to be split into more pieces than this is a mistake.
MOST_PIECES = 10**5


def read_box(box: Any) -> tuple[Array, Array]:
    """``(lo, hi)`` as float64 arrays of one shape. None stands for no wall."""
    try:
        lo, hi = box
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"box must be a pair (lo, hi), each a number or one for each coordinate, "
            f"got {box!r:.60}."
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
        raise ValueError(f"box must be (lo, hi) with lo < hi in each coordinate, got {box!r:.60}.")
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
        self._lo, self._hi = _rounded_inwards(lo, hi, y0)
        self._splits = math.isfinite(rule.most_noise) and bool(np.isfinite(hi - lo).any())
        self._inverse_width = 1 / (self._hi - self._lo)

    def admit(self, y0: Tensor) -> Tensor:
        """``y0`` with its rounding errors moved inside, and its gradient left whole."""
        return y0.detach().clamp(self._lo, self._hi) + (y0 - y0.detach())

    def longest_step(self, drift: Tensor, diffusion: Tensor) -> float:
        """The dt past which noise, or drift with noise, could carry a step from wall to wall."""
        if not self._splits:
            return math.inf
        noise = diffusion.detach().abs() * self._inverse_width
        speed = drift.detach().abs() * self._inverse_width * noise.sign()
        fastest, loudest = float(speed.max()), float(noise.max())
        if not math.isfinite(fastest + loudest):  # The step itself reports this.
            return math.inf
        by_drift = self.rule.most_noise / fastest if fastest else math.inf
        return min(by_drift, self.rule.longest_step(max(loudest, 1e-100), 1))

    def step(self, x: Tensor, increment: Tensor, spread: Tensor) -> Step:
        """The new position, ΔL⁻ and ΔL⁺."""
        if self.rule.step is walls.mirror:
            return self._mirror(x, increment)
        if not self.rule.uses_spread or spread.min() > 0:
            return self.rule.step(x, increment, spread, self._lo, self._hi)
        # Without noise the bridge is the projection, which has no square root of 0 to derive.
        quiet = spread == 0
        clipped = walls.projection(x, increment, spread, self._lo, self._hi)
        bridged = self.rule.step(x, increment, spread + quiet, self._lo, self._hi)
        end, up, down = (torch.where(quiet, *pair) for pair in zip(clipped, bridged, strict=True))
        return end, up, down

    def _mirror(self, x: Tensor, increment: Tensor) -> Step:
        """Folding measures from the walls, so far ones give way to near ones just out of reach."""
        here = x.detach()
        reach = 2 * increment.detach().abs() + here.abs() + torch.finfo(x.dtype).tiny
        lo, hi = torch.maximum(self._lo, here - reach), torch.minimum(self._hi, here + reach)
        folded, up, down = walls.mirror(x, increment, increment, lo, hi)
        free = x + increment
        crossed = (free < lo) | (free > hi)
        return torch.where(crossed, folded, free), up * (crossed & (lo == self._lo)), down * crossed


def _rounded_inwards(lo: Array, hi: Array, like: Tensor) -> tuple[Tensor, Tensor]:
    low, high = (like.new_tensor(wall) for wall in inner_walls((lo, hi), like.dtype))
    if (low >= high).any():
        raise ValueError(f"box is too narrow for y0's dtype {like.dtype}. Use torch.float64.")
    return low, high
