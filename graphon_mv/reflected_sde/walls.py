"""Walls that differ by coordinate and may be infinite, and the wall rules between them."""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv.box import read_box, require_inside
from graphon_mv.checks import Array
from graphon_mv.native.compiling import inlined
from graphon_mv.stepping import walls
from graphon_mv.stepping.walls import Step, WallRule, inner_walls
from graphon_mv.tensors import widest_dtype

Index: TypeAlias = tuple[Tensor, ...]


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
        self.rule = rule
        self.wall_step = _mirror if rule.step is walls.mirror else rule.step
        self._walls = lower, upper = _rounded_inwards(lo, hi, y0)
        self.lo, self.hi = lower.expand_as(y0), upper.expand_as(y0)
        self._exact = lo, hi
        self._inverse_width, self._narrowest = 1 / (upper - lower), float((hi - lo).min())
        #: The largest finite size among the walls and the widths.
        self.scale = float(np.nan_to_num(np.abs([lo, hi, hi - lo]), posinf=0).max())
        # The bridge rule squares an increment and cancels it against its push, which loses digits
        # if it is long. Between two walls `pieces` keeps it short, but beside one nothing does.
        is_open = rule.uses_spread and np.isinf(hi - lo).any()
        self.rule_dtype = widest_dtype(y0.device) if is_open else y0.dtype

    def admit(self, y0: Tensor) -> Tensor:
        """``y0`` with its rounding errors moved inside, and its gradient left whole."""
        plain = y0.detach()
        inside = plain.clamp(*self._walls)
        if not (math.isfinite(plain.sum()) and torch.equal(inside, plain)):
            require_inside("y0", y0.numpy(force=True), *self._exact)  # It allows for rounding.
        return inside.add_(y0 - plain)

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

    def flat_walls(self, extra: int) -> Array:
        """Rows lo and hi along the flattened state: whole periods of them, and ``extra`` entries.

        Short periods are repeated, so that the loop's vectors never straddle two cache lines.
        """
        shape = self.lo.shape[self.lo.ndim - self._walls[0].ndim :]
        periods = torch.stack([wall.expand(shape).flatten() for wall in self._walls])
        period = periods.size(1)
        length = (math.lcm(period, 16) if 16 * period <= extra else period) + extra
        return periods.repeat(1, -(-length // period))[:, :length].contiguous().numpy()

    def on_wall(self, x: Tensor) -> Tensor:
        """Which entries are on a wall."""
        return (x == self.lo).logical_or_(x == self.hi)

    def just_inside(self, x: Tensor) -> Tensor:
        """``x``, with the entries on a wall moved off it by `rounding`."""
        inwards = (x == self.lo).to(x.dtype) - (x == self.hi).to(x.dtype)
        return (x + inwards * rounding(x, torch.finfo(x.dtype).eps)).clamp(self.lo, self.hi)

    def step(self, near: Index, x: Tensor, increment: Tensor, spread: Tensor) -> Step:
        """The new position, ΔL⁻ and ΔL⁺ of the entries ``near``, which the tensors hold."""
        lo, hi = self.lo[near], self.hi[near]
        increment = increment.to(self.rule_dtype)
        if not self.rule.uses_spread or spread.all():
            return self.wall_step(x, increment, spread, lo, hi)
        # Without noise the bridge is the projection, which has no square root of 0 to derive.
        quiet = spread == 0
        clipped = walls.projection(x, increment, spread, lo, hi)
        bridged = self.wall_step(x, increment, spread + quiet, lo, hi)
        end, up, down = (torch.where(quiet, *pair) for pair in zip(clipped, bridged, strict=True))
        return end, up, down


def _largest(values: Tensor) -> float:
    return max(abs(float(end)) for end in values.aminmax())


@inlined
def is_near(x: Tensor, reach: Tensor, spread: Any, lo: Tensor, hi: Tensor) -> Tensor:
    """Whether a wall is within ``reach`` + √``spread``/2 of ``x``, as far as a bridge can stray."""
    room = torch.clamp_max((x - reach) - lo, hi - (x + reach))
    return (room < 0) | (4 * room * room < spread)


@inlined
def nearer_wall(x: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """``lo`` or ``hi``."""
    return torch.where(x - lo < hi - x, lo, hi)


@inlined
def rounding(x: Tensor, eps: float) -> Tensor:
    """About eight units in the last place of ``x``, and never 0."""
    return 8 * eps * (abs(x) + eps * eps)


@inlined
def lost_to_rounding(x: Tensor, end: Tensor, increment: Tensor, push: Tensor) -> Tensor:
    """What a short step left out. A long one cancels against its push, and gives no such digits."""
    return torch.where(abs(increment) * 1000 < abs(x), (x - end) + increment + push, 0.0)


@inlined
def _mirror(x: Tensor, increment: Tensor, spread: Tensor, lo: Tensor, hi: Tensor) -> Step:
    """`walls.mirror` measures from the walls, so a distant one would cost digits.

    It is replaced by one just out of the step's reach, which is positive in float32 too.
    """
    reach = 2 * abs(increment) + abs(x) + 1e-37
    low, high = torch.maximum(lo, x - reach), torch.minimum(hi, x + reach)
    end, up, down = walls.mirror(x, increment, spread, low, high)
    return end, torch.where(low == lo, up, 0.0), down


def _rounded_inwards(lo: Array, hi: Array, like: Tensor) -> tuple[Tensor, Tensor]:
    low, high = (like.new_tensor(wall) for wall in inner_walls((lo, hi), like.dtype))
    if (low >= high).any():
        raise ValueError(f"box is too narrow for y0's dtype {like.dtype}. Use torch.float64.")
    return low, high
