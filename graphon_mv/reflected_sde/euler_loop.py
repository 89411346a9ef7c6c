"""The compiled twin of `ReflectedEuler`'s step: noise, wall rule and checks in one pass.

Tensors come as addresses. Each task takes one block of the flat state, and ends with a `Layout`.
A block's noise depends only on the key, the block and the step, so both tasks see the same.
Called from Python, with `Draws` for ``fill``, a task is its own twin, and takes the whole state.
"""

from typing import Any, TypeAlias

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.native.addresses import array_at
from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import convert, first, may_hold, total, zeros
from graphon_mv.native.load_store import load, store
from graphon_mv.native.twins import in_python
from graphon_mv.reflected_sde.state_dependent_noise import may_be_rounding, step_beside_wall
from graphon_mv.reflected_sde.wall_noise import FLAT, SILENT, UNKNOWN, assumed_noise, is_faint
from graphon_mv.reflected_sde.walls import is_near, lost_to_rounding, nearer_wall
from graphon_mv.stepping.noise.draws import Draws
from graphon_mv.stepping.noise.laws import fill_exponential
from graphon_mv.stepping.rounding import DITHER

#: Entries that move together: few enough that their noise never leaves the L1 cache.
BLOCK = 2048
_LANES = 32

#: Beside the kinds of `WallNoise`: g has been called on the walls.
GIVEN = UNKNOWN + 1

#: The number of entries, the noise's key, whether the rule reads a spread, the walls, and working
#: space for the noise. The walls are those of `Box.flat_walls`, in the state's dtype.
Layout: TypeAlias = tuple[int, int, bool, Array, Array]


@inlined
def draw(
    _: Any, fill: Any, thread: int, part: int, z: int, e: int, step: int, layout: Layout
) -> float:
    """Write the step's normals to ``z``, and its exponentials to ``e``, in the state's dtype."""
    span, _, _, normal, exponential = _block(fill, thread, part, step, True, layout)
    normals, exponentials = _pair((z, e), span, layout[3].dtype)
    _copy(normal, normals)
    _copy(exponential, exponentials)
    return 0.0


@inlined
def move(
    rule: Any,
    fill: Any,
    thread: int,
    part: int,
    kind: int,
    at_walls: int,
    y: int,
    f: int,
    g: int,
    new_y: int,
    dt: float,
    step: int,
    most_noise: float,
    floor: float,
    remainders: int,
    local_times: int,
    scale: float,
    precision: Any,
    layout: Layout,
) -> float:
    """One step. It gives 0 if all is well, NaN if the step is not finite, and ∞ if it is in doubt.

    Then it may have to be split, or need a remainder, or g on a wall may be mere rounding. Any
    other number counts the entries that need g called on their wall: those that speak against the
    ``kind`` of noise or, if that is `UNKNOWN`, all that could feel a wall. In that case
    ``at_walls`` gets y with them moved onto their walls. For the kind `GIVEN`, it holds g of that.

    The float32 ``remainders`` and the float64 ``local_times``, unless 0, have a leading axis of
    length 2. Steps read one side and write the other in turn, so that they can be discarded.
    ``most_noise`` is the rule's, ``floor`` that of `WallNoise`, and ``scale`` the box's. The rule
    runs in the type of the number ``precision``.
    """
    block, dtype = _block(fill, thread, part, step, kind != SILENT, layout), layout[3].dtype
    span, size, old, new = block[0], layout[0], step % 2, 1 - step % 2
    tensors = _pair((y, f), span, dtype) + _pair((g, at_walls), span, dtype)
    out = _pair((new_y, 0), span, dtype)[0]
    kept = _rows(remainders, (old, new), size, span, dtype)
    totals = (
        _rows(local_times, (2 * old, 2 * new), size, span, np.float64),
        _rows(local_times, (2 * old + 1, 2 * new + 1), size, span, np.float64),
    )
    limits = most_noise, floor, scale, float(np.finfo(dtype).eps)
    given = rule, tensors, block, out, kept, totals, kind, dt, limits, precision, layout[2]
    count, doubts = len(out), zeros(_LANES, out.dtype.type)
    whole = _in_whole_lanes(count)
    for k in range(0, whole, _LANES):
        doubts = doubts + _move_lanes(*given, k, _LANES)
    if whole < count:
        doubts = doubts + _move_lanes(*given, whole, count - whole)
    return total(doubts)


#: The twin runs on the CPU alone, where a look costs less than the work that it spares.
_any = in_python(torch.any)(may_hold)


@in_python(lambda _: 0)
@inlined
def _in_whole_lanes(count: int) -> int:
    return count // _LANES * _LANES


@in_python(lambda source, out: np.copyto(out, source))
@inlined
def _copy(source: Array, out: Array) -> None:
    for k in range(len(out)):
        out[k] = source[k]


def _whole_state(
    draws: Draws, _: int, __: int, step: int, ___: bool, layout: Layout
) -> tuple[Any, ...]:
    size, walls = layout[0], layout[3][:, :-BLOCK]
    walls = np.tile(walls, -(-size // walls.shape[1]))[:, :size]
    return (0, size), *walls, *draws.at(step).reshape(2, -1)[:, :size]


@in_python(_whole_state)
@inlined
def _block(
    fill: Any, thread: int, part: int, step: int, bridges: bool, layout: Layout
) -> tuple[Any, ...]:
    """A block's span, its walls lo and hi, its normals, and exponentials if it has ``bridges``."""
    size, key, uses_spread, walls, noise = layout
    count, phase = min(BLOCK, size - part * BLOCK), part * BLOCK % (walls.shape[1] - BLOCK)
    fill(noise[thread, 0], count, key, part, step, 0)
    if uses_spread and bridges:
        fill_exponential(noise[thread, 1], count, key, part, step, 1)
    span = part * BLOCK, part * BLOCK + count
    return span, walls[0, phase:], walls[1, phase:], noise[thread, 0], noise[thread, 1]


@inlined
def _pair(addresses: tuple[int, int], span: tuple[int, int], dtype: Any) -> tuple[Array, Array]:
    """A block of each of two tensors."""
    begin, end = span
    return array_at(addresses[0], end, dtype)[begin:], array_at(addresses[1], end, dtype)[begin:]


@inlined
def _rows(
    address: int, rows: tuple[int, int], size: int, span: tuple[int, int], dtype: Any
) -> tuple[Array, Array]:
    """A block of each of two rows of one tensor."""
    (begin, end), one, other = span, rows[0] * size, rows[1] * size
    flat = array_at(address, max(one, other) + end, dtype)
    return flat[one + begin : one + end], flat[other + begin : other + end]


@inlined
def _move_lanes(
    rule: Any,
    tensors: tuple[Array, ...],
    block: tuple[Any, ...],
    out: Array,
    remainders: tuple[Array, Array],
    totals: tuple[tuple[Array, Array], tuple[Array, Array]],
    kind: int,
    dt: float,
    limits: tuple[float, ...],
    precision: Any,
    uses_spread: bool,
    k: int,
    present: int,
) -> Any:
    (y, f, g, at_walls), (_, lower, upper, normal, exponential) = tensors, block
    real, wide, (most_noise, floor, scale, eps) = out.dtype.type, type(precision), limits
    x, here = load(y, k, _LANES, present), load(g, k, _LANES, present)
    lo, hi = load(lower, k, _LANES, _LANES), load(upper, k, _LANES, _LANES)
    pull = load(f, k, _LANES, present) * dt
    noise = here * (convert(load(normal, k, _LANES, _LANES), real) * np.sqrt(dt))
    increment, deviation = pull + noise, abs(here) * np.sqrt(dt)
    if len(remainders[0]):
        increment = increment + load(remainders[0], k, _LANES, present)
    is_long = (here != 0) & (torch.clamp_min(abs(pull), deviation) > (hi - lo) * most_noise)
    doubts = (x + increment) * 0  # NaN unless the step is finite.
    doubts = torch.where(is_long, doubts + np.inf, doubts)

    spread = extremes = zeros(_LANES, real)
    if kind != SILENT:
        extremes = convert(load(exponential, k, _LANES, _LANES), real) * (2 * dt)
        spread = here * here * extremes
    start = x
    if kind != FLAT or _any(is_faint(here, floor)):
        near = is_near(x, abs(noise) + abs(pull), spread, lo, hi)
        spread = zeros(_LANES, real)  # Only an entry that is near needs one.
        if kind == UNKNOWN:
            wall = nearer_wall(x + pull, lo, hi)
            store(at_walls, k, torch.where(near, wall, x), present)
            doubts = torch.where(near, doubts + 1, doubts)
        elif _any(near):
            wall = nearer_wall(x + pull, lo, hi)
            if kind == GIVEN:
                there = load(at_walls, k, _LANES, present)
                there = torch.where(abs(there) < np.inf, there, here)
                is_small = may_be_rounding(there, wall, dt, scale, eps)
                doubts = torch.where(near & is_small, doubts + np.inf, doubts)
            else:
                there, is_wrong = assumed_noise(kind, x, here, wall, lo, floor)
                doubts = torch.where(near & is_wrong, doubts + 1, doubts)
            given = x, increment, pull, noise, here, torch.where(near, there, here), wall, lo
            start, increment, variance = step_beside_wall(*given)
            spread = variance * extremes

    free, up, down = start + increment, zeros(_LANES, wide), zeros(_LANES, wide)
    end = torch.clamp(free, lo, hi)
    needs_rule = (end != free) | (spread != 0)
    if _any(needs_rule):
        a, b, c = convert(start, wide), convert(increment, wide), convert(spread, wide)
        ruled, up, down = rule(a, b, c, convert(lo, wide), convert(hi, wide))
        up, down = torch.where(needs_rule, up, 0.0), torch.where(needs_rule, down, 0.0)
        pushes = convert(up + down, real)
        # As in `Box.step`, an entry that is not pushed or has no noise escapes the rule's rounding.
        is_plain = (pushes == 0) | (spread == 0) if uses_spread else pushes == 0
        end, doubts = torch.where(is_plain, end, convert(ruled, real)), doubts + pushes * 0
    store(out, k, end, present)
    if out.itemsize == 4:
        is_exposed = deviation < DITHER * eps * abs(x)
        if len(remainders[0]) or _any(is_exposed):
            lost = lost_to_rounding(start, end, increment, convert(up - down, real))
            if len(remainders[0]):
                store(remainders[1], k, lost, present)
            else:  # An entry that leaves a wall rounds only once, and may find noise beside it.
                leaves = ((x == lo) | (x == hi)) & (end != x)
                doubts = torch.where(is_exposed & ~leaves & (lost != 0), doubts + np.inf, doubts)
    if len(totals[0][0]):
        _add(totals[0], up, k, present)
        _add(totals[1], down, k, present)
    return first(doubts, present)


@inlined
def _add(sides: tuple[Array, Array], push: Any, k: int, present: int) -> None:
    store(sides[1], k, load(sides[0], k, _LANES, present) + convert(push, np.float64), present)
