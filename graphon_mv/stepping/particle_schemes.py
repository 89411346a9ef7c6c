"""One step in [0, 1] of dX = b(X) dt + σ(X) dB + dL⁻ - dL⁺, in Itô's sense, on tensors or lanes.

``pull_at(given, x)`` is b(x)·dt, and ``variance_at(given, x)`` is σ²(x)·dt with its first two
derivatives. Away from reflecting walls both steps have weak order 2.

Each also gives the particles' *way*, for judging the step: the start, the end that Euler's drift
predicts, the change of b·dt between those two, σ·√dt, and the true end.
"""

from typing import Any

import torch
from torch import Tensor

from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import may_hold
from graphon_mv.stepping.walls import Step, mean_preserving_step

#: Ratios of a step's variance to the square of its room. Up to the first, Milstein's noise passes
#: the room about once in 4,000 steps, and then by little. Past the second, no noise that stays
#: within the room has much of the variance, so the particle may as well land on the wall.
_NEAR, _VERY_NEAR = 1 / 4, 16

#: More than float32's rounding in a step, as a share of the box's width.
BLUR = 1e-6

#: The parts of a way.
WAY_PARTS = 5


@inlined
def trapezoid_shift(change: Tensor, move: Tensor) -> Tensor:
    """What the implicit trapezoidal rule adds to Euler's step: ``change``/(2 + λ·dt).

    b·dt has that ``change`` over Euler's ``move``, on the step's own noise, and is taken as linear,
    with slope -λ·dt. Heun's method leaves out λ·dt. It is unstable in a steep well, and it stalls
    wherever the move reverses b, as beside a kink or a wall.
    """
    # A negative λ is left out too, since 2 + λ·dt could vanish. The order stays 2.
    return change * torch.where(change * move < 0, move / (2 * move - change), 0.5)


@inlined
def _ruled(rule: Any, x: Tensor, increment: Tensor, spread: Tensor) -> Step:
    """The wall ``rule``'s step, which lanes far from the walls can do without.

    A bridge between points at the distances a and b from a wall passes it if 4ab < ``spread``.
    """
    free = x + increment
    if may_hold(torch.clamp_max(x * free, (1 - x) * (1 - free)) < spread * 0.25 + BLUR):
        return rule(x, increment, spread, 0.0, 1.0)
    none = x * 0
    return free, none, none


@inlined
def additive_step(
    rule: Any,
    pull_at: Any,
    layer_at: Any,
    layers: int,
    given: Any,
    x: Tensor,
    level: Tensor,
    normal: Tensor,
    exponential: Tensor,
) -> tuple[Step, tuple[Tensor, ...]]:
    """The step and its way, if σ·√dt is ``level`` whatever X is.

    ``layer_at(given, k)`` is one of so many ``layers`` that catch particles, as `_settle` takes it.
    """
    pull, spread = pull_at(given, x), 2 * level * level * exponential
    increment = pull + level * normal
    ahead = _ruled(rule, x, increment, spread)[0]
    change = pull_at(given, ahead) - pull
    end, up, down = _ruled(rule, x, increment + trapezoid_shift(change, ahead - x), spread)
    drifted = x + pull
    for k in range(layers):
        caught, there = _settle(layer_at(given, k), x, drifted, ahead, level, normal, exponential)
        # Its way now ends here, so only a nearer kink can take it over.
        drifted, ahead = torch.where(caught, there, drifted), torch.where(caught, there, ahead)
        end, change = torch.where(caught, there, end), torch.where(caught, 0.0, change)
        up, down = torch.where(caught, 0.0, up), torch.where(caught, 0.0, down)
    return (end, up, down), (x, ahead, change, level, end)


@inlined
def _settle(
    layer: Any,
    x: Tensor,
    drifted: Tensor,
    ahead: Tensor,
    level: Tensor,
    normal: Tensor,
    exponential: Tensor,
) -> tuple[Tensor, Tensor]:
    """Which particles end in the layer at a kink, and where.

    Euler's step takes ``x`` to ``drifted`` without its noise, and to ``ahead`` with it. ``layer``
    holds the kink's place, and σ²/2|b| below and above it, or NaN in a row that catches nothing.
    The law there is an asymmetric Laplace law, which is a normal of exponential variance.
    """
    place, below, above = layer
    lowest, highest = torch.clamp_max(drifted, ahead), torch.clamp_min(drifted, ahead)
    caught = (below >= 0) & (torch.clamp_max(lowest, x) <= place + BLUR)
    caught = caught & (torch.clamp_min(highest, x) >= place - BLUR)
    # The way from x to the kink then touches a wall with a probability under e⁻⁸.
    caught = caught & (torch.clamp_max(x * place, (1 - x) * (1 - place)) >= 4 * level * level)
    offset = (above - below) * exponential + torch.sqrt(2 * above * below * exponential) * normal
    return caught, torch.clamp(place + offset, 0.0, 1.0)


@inlined
def _nearest_zero(
    x: Tensor, here: Tensor, slope: Tensor, wall: Tensor, there: Tensor
) -> tuple[Tensor, Tensor]:
    """Where σ² would vanish, from its values ``here`` and on the ``wall``, and the way back, ±1.

    Its chord gives the wall itself if that has no noise. Its tangent finds a zero inside the box.
    """
    beyond = wall - there * (x - wall) / torch.clamp_min(here - there, 1e-30)
    is_inside = torch.relu(here) < 0.75 * abs(slope * (x - beyond))
    zero = torch.where(is_inside, x - here / slope, beyond)
    return zero, torch.where(is_inside, torch.sign(slope), 1 - 2 * wall)


@inlined
def general_step(
    rule: Any,
    pull_at: Any,
    variance_at: Any,
    given: Any,
    x: Tensor,
    on_walls: tuple[Tensor, Tensor],
    normal: Tensor,
    exponential: Tensor,
) -> tuple[Step, tuple[Tensor, ...]]:
    """The step and its way, if σ depends on X. ``on_walls`` is σ·√dt at 0 and at 1.

    The noise is c·Z + k·(Z² - 1), whose mean is 0 as Itô's integral has. Its variance is the mean
    of σ²·dt over the step, and Milstein's k = (σ²)′·dt/4 gives it the right skew. Near a zero of σ,
    k is instead the one for which the noise just reaches that zero, as in Andersen's QE scheme.
    """
    pull = pull_at(given, x)
    # A path that starts on a reflecting wall spends the step about σ·√dt/2 away from it.
    lo, hi = torch.clamp_max(on_walls[0] * 0.5, 0.5), 1 - torch.clamp_max(on_walls[1] * 0.5, 0.5)
    middle = torch.clamp(x + pull * 0.5, lo, hi)
    local, slope, curvature = variance_at(given, middle)
    variance = torch.relu(local) * torch.clamp(1 + curvature * 0.25, 0.5, 2.0)

    wall, level = torch.round(middle), torch.sqrt(variance)
    on_wall = torch.where(wall > 0, on_walls[1], on_walls[0])
    # A slope that would need more than the whole variance comes from a σ that is not smooth.
    skew = torch.where(slope * slope < 8 * variance, slope * 0.25, 0.0)
    # Most steps cannot be near a zero of σ², by its tangent or by its chord, and skip that work.
    there, reach = on_wall * on_wall, level * _NEAR**-0.5 + abs(x + pull - middle)
    by_chord = reach * (local - there) - local * abs(middle - wall)
    nearness = torch.clamp_min(reach * abs(slope) - local, by_chord)
    is_near = nearness > 0
    # The noise is cut where ``cut_room`` > 0. A mask would leave the branch lane by lane, on AVX2.
    zero, inwards, kept, cut_room = wall, wall, variance, nearness
    if may_hold(is_near):
        zero, inwards = _nearest_zero(middle, local, slope, wall, there)
        room = torch.relu(inwards * (x - zero + pull))
        square = room * room
        is_near = is_near & (variance > _NEAR * square)
        cut_room = torch.where(is_near & (variance > _VERY_NEAR * square), room, 0.0)
        bound = inwards * (room - torch.sqrt(torch.relu(square - variance * 0.5)))
        skew = torch.where(is_near, bound, skew)
        kept = torch.where(is_near, torch.minimum(variance, 2 * square), variance)
    noise = torch.sqrt(torch.relu(kept - 2 * skew * skew)) * normal + skew * (normal * normal - 1)
    spread = 2 * level * on_wall * exponential

    ahead = _ruled(rule, x, pull + noise, spread)[0]
    change = pull_at(given, ahead) - pull
    start, increment = x, pull + noise + trapezoid_shift(change, ahead - x)
    is_cut = cut_room > 0
    if may_hold(is_cut):
        cut = mean_preserving_step(x, pull, level * normal, zero, inwards)
        start, increment = torch.where(is_cut, cut[0], x), torch.where(is_cut, cut[1], increment)
    step = _ruled(rule, start, increment, spread)
    return step, (x, ahead, change, level, step[0])
