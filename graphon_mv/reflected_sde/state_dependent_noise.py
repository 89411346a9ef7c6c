"""Noise that depends on the state near a wall, and above all noise that vanishes there."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphon_mv.native.compiling import inlined
from graphon_mv.reflected_sde.walls import Box, Index, rounding
from graphon_mv.stepping.walls import mean_preserving_step

#: g(t, ·) or f(t, ·) at one time.
Coefficient = Callable[[Tensor], Tensor]
#: Up to this many entries, comparing all of g costs less than slicing out two paths.
_FEW = 4096
#: To deny additive noise is always safe, so a denial stands for this many steps.
_PAUSE = 15


class AdditiveNoiseTest:
    """Tells from step to step whether g ignores the state, which spares calls of g on the walls.

    It does if it is the same on both walls as at the state. That answer stands while g stays as it
    is. Unless g had a zero, it also stands while g is the same for the first and the last path.
    """

    def __init__(self, box: Box) -> None:
        self._box = box
        self._last: Tensor | None = None
        self._answer: bool | None = None
        self._had_zero, self._pause = False, 0

    def __call__(self, g: Coefficient, y: Tensor, diffusion: Tensor) -> bool:
        level = diffusion.detach() if diffusion.requires_grad else diffusion
        last, self._last = self._last, level
        if self._pause:
            self._pause -= 1
            return False
        if self._answer and level.numel() <= _FEW and last is not None and torch.equal(level, last):
            return True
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
        self._pause = 0 if self._answer or last is None else _PAUSE
        return bool(self._answer)


@inlined
def step_beside_wall(
    x: Tensor,
    increment: Tensor,
    pull: Tensor,
    noise: Tensor,
    here: Tensor,
    there: Tensor,
    wall: Tensor,
    lo: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The start, the increment and σ² to give a wall rule, if g is ``there`` on the ``wall``.

    The ``increment`` is ``pull`` = f·dt and ``noise`` = g·ΔB, where g is ``here``.
    """
    inwards = torch.where(wall == lo, 1.0, here * 0 - 1)
    start, cut = mean_preserving_step(x, pull, noise, wall, inwards)
    is_silent = there == 0
    variance = torch.relu(here * there)
    return torch.where(is_silent, start, x), torch.where(is_silent, cut, increment), variance


@inlined
def may_be_rounding(there: Tensor, wall: Tensor, dt: float, scale: float, eps: float) -> Tensor:
    """Whether g on a ``wall`` is so small, in a box of this ``scale``, that it may stand for 0."""
    return (there != 0) & (there * there * dt < rounding(wall, eps) * scale)


def without_rounding(g: Coefficient, box: Box, moved: Tensor, level: Tensor) -> Tensor:
    """``level`` = g(``moved``), with 0 where it is only rounding.

    Rounding leaves √sin(πy) at 1e-8 on the wall y = 1, and float32 cannot stand on y = 0.7. Such a
    value is told from a true one by how it grows over a few units in the last place.
    """
    with torch.no_grad():
        is_rounding = level.abs() < 0.7 * g(box.just_inside(moved)).abs()
    return torch.where(is_rounding, 0.0, level)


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
    if may_be_rounding(there, wall, dt, box.scale, torch.finfo(y.dtype).eps).any():
        level = without_rounding(g, box, moved, level)
    return torch.where(there.isfinite(), level[near], here)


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
