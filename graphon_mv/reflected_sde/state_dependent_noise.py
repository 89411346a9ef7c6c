"""Noise that depends on the state near a wall, and above all noise that vanishes there."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphon_mv.reflected_sde.walls import Box, Index

#: g(t, ·) or f(t, ·) at one time.
Coefficient = Callable[[Tensor], Tensor]


class AdditiveNoiseTest:
    """Tells from step to step whether g ignores the state, which spares calls of g on the walls.

    It does if it is the same on both walls as at the state. That answer stands while g stays as it
    is. Unless g had a zero, it also stands while g is the same for the first and the last path.
    """

    def __init__(self, box: Box) -> None:
        self._box = box
        self._last: Tensor | None = None
        self._answer: bool | None = None
        self._had_zero = False

    def __call__(self, g: Coefficient, y: Tensor, diffusion: Tensor) -> bool:
        level = diffusion.detach()
        last, self._last = self._last, level
        is_shared = len(level) > 1 and torch.equal(level[0], level[-1])
        stands = (is_shared and not self._had_zero) or (
            last is not None and torch.equal(level, last)
        )
        if not stands:
            self._answer = None
        if self._answer is None and (stands or is_shared):
            with torch.no_grad():
                walls = self._box.on_each_wall(y)
                self._answer = all(torch.equal(g(wall), level) for wall in walls)
            self._had_zero = self._answer and not level.all()
        return bool(self._answer)


def mean_preserving_step(
    x: Tensor, pull: Tensor, noise: Tensor, wall: Tensor, inwards: Tensor
) -> tuple[Tensor, Tensor]:
    """The start and the increment of a step beside a ``wall`` on which g = 0.

    The ``noise`` g·ΔB is cut, on both sides, to the distance that ``pull`` = f·dt leaves to the
    wall. Such a wall has no local time unless the drift points out of the box. Clipping would add
    some, and with it a bias of order less than 1 in dt, whereas the cut keeps the step's mean.
    """
    room = (inwards * (x - wall + pull)).clamp_min(0)
    # A step that ends on the wall is put exactly there, with the derivative 0.
    lands = (room > 0) & (inwards * noise <= -room)
    return torch.where(lands, wall, x), (pull + noise.clamp(-room, room)) * ~lands


def noise_at_walls(
    g: Coefficient, box: Box, y: Tensor, near: Index, wall: Tensor, here: Tensor, dt: float
) -> Tensor:
    """g with the entries ``near`` moved onto their ``wall``, at those entries.

    ``here`` is g at the entries themselves, and stands in where g is undefined on the wall.
    """
    moved = y.index_put(near, wall)
    level = g(moved)
    there = level.detach()[near]
    if not there.any():
        return there
    level = with_finite_slope(g, box, moved, level)
    level = torch.where(there.isfinite(), level[near], here)
    # Rounding leaves √sin(πy) at 1e-8 on the wall y = 1, and float32 cannot stand on y = 0.7.
    # Such a value is told from a true one by how it grows over a few units in the last place.
    gap = box.rounding(wall)
    if ((there != 0) & (there.square() * dt < gap * box.scale)).any():
        with torch.no_grad():
            further = g(box.just_inside(moved))[near]
        level = level * ~(there.abs() < 0.7 * further.abs())
    return level


def with_finite_slope(coefficient: Coefficient, box: Box, y: Tensor, value: Tensor) -> Tensor:
    """``value`` = ``coefficient(y)``, with a finite gradient even for √y on the wall y = 0.

    There autograd would meet 0·∞. So an entry on a wall at which the slope is not finite counts as
    a constant just inside it. An entry that a wall has stopped has the derivative 0 in any case.
    """
    if not value.requires_grad or not (on_wall := box.on_wall(y.detach())).any():
        return value
    leaf = y.detach().requires_grad_()
    total = coefficient(leaf).sum()
    if not total.requires_grad:
        return value
    (slope,) = torch.autograd.grad(total, leaf, allow_unused=True, retain_graph=True)
    if slope is None or not (singular := on_wall & ~slope.isfinite()).any():
        return value
    beside = coefficient(torch.where(singular, box.just_inside(y.detach()), y))
    return value.detach() + (beside - beside.detach())
