"""Noise that depends on the state near a wall, and above all noise that vanishes there."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphon_mv.native.compiling import inlined
from graphon_mv.reflected_sde.walls import Box, Index, rounding
from graphon_mv.stepping.walls import mean_preserving_step

#: g(t, ·) or f(t, ·) at one time.
Coefficient = Callable[[Tensor], Tensor]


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
    is_cut = (there == 0) & (cut != pull + noise)
    variance = torch.relu(here * there)
    return torch.where(is_cut, start, x), torch.where(is_cut, cut, increment), variance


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
    g: Coefficient, box: Box, moved: Tensor, level: Tensor, near: Index, here: Tensor, dt: float
) -> Tensor:
    """``level`` = g(``moved``) at the entries ``near``, which were moved onto their walls.

    ``here`` is g at the entries themselves, and stands in where g is undefined on the wall.
    """
    there = level.detach()[near]
    if not there.any():
        return there
    level = with_finite_slope(g, box, moved, level)
    if may_be_rounding(there, moved[near], dt, box.scale, torch.finfo(moved.dtype).eps).any():
        level = without_rounding(g, box, moved, level)
    return torch.where(there.isfinite(), level[near], here)


def with_finite_slope(coefficient: Coefficient, box: Box, y: Tensor, value: Tensor) -> Tensor:
    """``value`` = ``coefficient(y)``, with a finite gradient even for √y on the wall y = 0.

    There autograd would meet 0·∞. So an entry on a wall at which the slope is not finite counts as
    a constant just inside it. An entry that a wall has stopped has the derivative 0 in any case.
    """
    if not value.requires_grad:
        return value
    leaf = y.detach().requires_grad_()
    total = coefficient(leaf).sum()
    if not total.requires_grad:
        return value
    (slope,) = torch.autograd.grad(total, leaf, allow_unused=True, retain_graph=True)
    if slope is None or not (singular := box.on_wall(y.detach()) & ~slope.isfinite()).any():
        return value
    beside = coefficient(torch.where(singular, box.just_inside(y.detach()), y))
    return value.detach() + (beside - beside.detach())
