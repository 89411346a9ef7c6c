"""Wall rules: one step of dX = b dt + σ dB + dL⁻ - dL⁺ in [lo, hi].

Each takes the position ``x``, the free ``increment`` D = b·dt + σ·ΔB, and ``spread`` = 2σ²·dt·E
for a unit exponential E. Each returns the new position x + D + ΔL⁻ - ΔL⁺, then ΔL⁻ and ΔL⁺.
If σ depends on X, then σ(X)·σ(wall) stands for σ² in the spread: in units of the noise, the wall
is ∫dx/σ ≈ distance/√(σ(X)·σ(wall)) away.
The same code runs on tensors and, on lanes, inside the compiled loops.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv.errors import RefusalError
from graphon_mv.native.compiling import inlined

Step: TypeAlias = tuple[Tensor, Tensor, Tensor]

#: A step that needs more pieces than this comes from a mistake of scale, and would seem to hang.
MOST_PIECES = 10**5
#: σ vanishes on a wall if it is under this share of σ inside: √sin(πx) is 10⁻⁸ at x = 1.
VANISHING = 1e-6


@inlined
def projection(x: Tensor, increment: Tensor, spread: Tensor, lo: Any, hi: Any) -> Step:
    """Clip ``x + increment`` to the box, as PNSGD does."""
    free = x + increment
    return torch.clamp(free, lo, hi), torch.relu(lo - free), torch.relu(free - hi)


@inlined
def mirror(x: Tensor, increment: Tensor, spread: Tensor, lo: Any, hi: Any) -> Step:
    """Fold ``x + increment`` back into the box, however many times it crosses."""
    height, width = x + increment - lo, hi - lo
    # Unfolded, the walls repeat along the line. This counts the copies of hi that are passed.
    laps = torch.round(height / (2 * width))
    signed = height - laps * (2 * width)
    folded, push_down = abs(signed), laps * (height + signed)
    return torch.clamp_max(lo + folded, hi), folded - height + push_down, push_down


@inlined
def bridge(x: Tensor, increment: Tensor, spread: Tensor, lo: Any, hi: Any) -> Step:
    """Lépingle's rule: push by how far the Brownian bridge's extremes go past the walls.

    With r = √(D² + 2σ²·dt·E), the free path's minimum is x - (r - D)/2 in law, and its maximum
    x + (r + D)/2. The step is exact for a frozen drift, unless it feels both walls.
    """
    middle, reach = x + increment * 0.5, torch.sqrt(increment * increment + spread) * 0.5
    push_up = torch.relu(lo - (middle - reach))
    raised = x + increment + push_up
    # A step that does feel both walls can still end outside, and then L⁺ takes up the rest.
    end = torch.clamp(raised - torch.relu(middle + reach - hi), lo, hi)
    return end, push_up, torch.relu(raised - end)


@inlined
def mean_preserving_step(
    x: Tensor, pull: Tensor, noise: Tensor, wall: Any, inwards: Any
) -> tuple[Tensor, Tensor]:
    """The start and the increment to give a wall rule, beside a ``wall`` on which σ = 0.

    The ``noise`` σ·ΔB is cut, on both sides, to the distance that ``pull`` = b·dt leaves to the
    wall, from which the box lies in the direction ``inwards`` = ±1. Such a wall has no local time
    unless the drift points out of the box. Clipping or folding would add some, and with it a bias
    of order less than 1 in dt, whereas the cut keeps the step's mean.
    """
    room = torch.clamp_min(inwards * (x - wall + pull), 0.0)
    # A step that ends on the wall is put exactly there, with the derivative 0.
    lands = (room > 0) & (inwards * noise <= -room)
    increment = pull + torch.clamp(noise, -room, room)
    return torch.where(lands, wall, x), torch.where(lands, 0.0, increment)


@dataclass(frozen=True)
class WallRule:
    """A wall rule, and what an engine must know about it."""

    step: Callable[[Tensor, Tensor, Tensor, Any, Any], Step]
    #: The weak order in dt of the limit engine with this rule, for a drift that depends on Γ.
    order: float
    #: Whether ``step`` reads ``spread``; if not, no exponential is drawn.
    uses_spread: bool = False
    #: The share of the box's width that σ·√dt, or the drift times dt, may cover in one step.
    most_noise: float = math.inf

    def longest_step(self, sigma: float, width: float, speed: float = 0.0) -> float:
        """The dt past which a step could feel both walls. ``speed`` is the drift's size."""
        reach = self.most_noise * width
        root = reach / sigma if sigma else math.inf
        return min(root * root, reach / speed if speed else math.inf)

    def pieces(self, dt: float, sigma: float, width: float, speed: float = 0.0) -> int:
        """The fewest equal pieces of a step ``dt`` that are no longer than `longest_step`."""
        longest = self.longest_step(sigma, width, speed)
        if dt > MOST_PIECES * longest:
            raise RefusalError(
                f"A step of {dt:g} crosses the box so often that the wall rule would split it "
                f"into more than {MOST_PIECES:,} pieces, each of {longest:.2g}.",
                "Shorten the step, widen the box, or use scheme='mirror'.",
            )
        return math.ceil(dt / longest) if dt > longest else 1


# To feel both walls, a bridge step at its longest has to span four standard deviations.
WALL_RULES = {
    "bridge": WallRule(bridge, order=2, uses_spread=True, most_noise=1 / 4),
    "mirror": WallRule(mirror, order=1),
    "projection": WallRule(projection, order=1 / 2),
}


def inner_walls(box: tuple[Any, Any], dtype: torch.dtype) -> tuple[Any, Any]:
    """Walls, or arrays of them, rounded inwards to ``dtype``: no value leaves the true box."""
    exact = torch.from_numpy(np.array(box, dtype=np.float64))
    walls = exact.to(dtype)
    outside = torch.stack([walls[0] < exact[0], walls[1] > exact[1]])
    lo, hi = torch.where(outside, walls.nextafter(walls.flip(0)), walls).tolist()
    return lo, hi
