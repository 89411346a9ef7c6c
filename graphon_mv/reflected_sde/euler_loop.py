"""The compiled twin of `ReflectedEuler`'s step: noise, wall rule and checks in one pass.

Tensors come as addresses. Each task takes one block of the flat state, and ends with a `Layout`.
A block's noise depends only on the key, the block and the step, so all three tasks see the same.
Called from Python, with `Draws` for ``fill``, a task is its own twin, and takes the whole state.
"""

from typing import Any, TypeAlias

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.native.addresses import array_at
from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import convert, first, total, zeros
from graphon_mv.native.load_store import load, store
from graphon_mv.native.twins import in_python
from graphon_mv.reflected_sde.state_dependent_noise import may_be_rounding, step_beside_wall
from graphon_mv.reflected_sde.walls import is_near, lost_to_rounding, nearer_wall
from graphon_mv.stepping.noise.draws import Draws
from graphon_mv.stepping.noise.laws import fill_exponential

#: Entries that move together: few enough that their noise never leaves the L1 cache.
BLOCK = 1024
_LANES = 16

#: The number of entries, the noise's key, whether the rule reads a spread, the walls, and working
#: space for the noise. The walls are those of `Box.flat_walls`, in the state's dtype.
Layout: TypeAlias = tuple[int, int, bool, Array, Array]


@inlined
def draw(
    _: Any, fill: Any, thread: int, part: int, z: int, e: int, step: int, layout: Layout
) -> float:
    """Write the step's normals to ``z``, and its exponentials to ``e``, in the state's dtype."""
    span, _, _, normal, exponential = _block(fill, thread, part, step, layout)
    normals, exponentials = _pair((z, e), span, layout[3].dtype)
    _copy(normal, normals)
    _copy(exponential, exponentials)
    return 0.0


@inlined
def locate(
    _: Any,
    fill: Any,
    thread: int,
    part: int,
    y: int,
    f: int,
    g: int,
    moved: int,
    dt: float,
    step: int,
    layout: Layout,
) -> float:
    """Count the entries whose step could feel a wall. ``moved`` is ``y`` with those on it."""
    block, dtype = _block(fill, thread, part, step, layout), layout[3].dtype
    x, out = _pair((y, moved), block[0], dtype)
    given = x, _pair((f, g), block[0], dtype), block, dt
    count, found = len(x), zeros(_LANES, out.dtype.type)
    whole = _in_whole_lanes(count)
    for k in range(0, whole, _LANES):
        found = found + _locate_lanes(given, out, k, _LANES)
    if whole < count:
        found = found + _locate_lanes(given, out, whole, count - whole)
    return total(found)


@inlined
def move(
    rule: Any,
    fill: Any,
    thread: int,
    part: int,
    y: int,
    f: int,
    g: int,
    g_on_wall: int,
    new_y: int,
    dt: float,
    step: int,
    side: int,
    remainders: tuple[int, int],
    local_times: tuple[tuple[int, int], tuple[int, int]],
    limits: tuple[float, float, float],
    precision: Any,
    layout: Layout,
) -> float:
    """One step. It gives NaN if that is not finite, 0 if all is well, and else a positive number.

    That means that the step may have to be split, or that ``g_on_wall`` may be mere rounding.
    ``g_on_wall`` is g at the ``moved`` of `locate`, or 0 for additive noise. The float32
    ``remainders`` and the float64 ``local_times``, or 0s, are read on one ``side`` and written on
    the other, so that a step can be discarded. ``limits`` are the rule's ``most_noise``, the box's
    scale and the dtype's epsilon. The rule runs in the type of the number ``precision``.
    """
    block, dtype = _block(fill, thread, part, step, layout), layout[3].dtype
    (x, out), (there, _) = (
        _pair((y, new_y), block[0], dtype),
        _pair((g_on_wall, 0), block[0], dtype),
    )
    given = x, _pair((f, g), block[0], dtype), block, dt
    kept = _pair((remainders[side], remainders[1 - side]), block[0], dtype)
    old, new = local_times[side], local_times[1 - side]
    totals = _pair(old, block[0], np.float64) + _pair(new, block[0], np.float64)
    rest = there, out, kept, totals, limits, precision, layout[2]
    count, doubts = len(x), zeros(_LANES, out.dtype.type)
    whole = _in_whole_lanes(count)
    for k in range(0, whole, _LANES):
        doubts = doubts + _move_lanes(rule, given, *rest, k, _LANES)
    if whole < count:
        doubts = doubts + _move_lanes(rule, given, *rest, whole, count - whole)
    return total(doubts)


@in_python(lambda _: 0)
@inlined
def _in_whole_lanes(count: int) -> int:
    return count // _LANES * _LANES


@in_python(lambda source, out: np.copyto(out, source))
@inlined
def _copy(source: Array, out: Array) -> None:
    for k in range(len(out)):
        out[k] = source[k]


def _whole_state(draws: Draws, _: int, __: int, step: int, layout: Layout) -> tuple[Any, ...]:
    size, walls = layout[0], layout[3][:, :-BLOCK]
    walls = np.tile(walls, size // walls.shape[1])
    return (0, size), *walls, *draws.at(step).reshape(2, -1)[:, :size]


@in_python(_whole_state)
@inlined
def _block(fill: Any, thread: int, part: int, step: int, layout: Layout) -> tuple[Any, ...]:
    """A block's span, its walls lo and hi, its normals, and its exponentials or else zeros."""
    size, key, uses_spread, walls, noise = layout
    count, phase = min(BLOCK, size - part * BLOCK), part * BLOCK % (walls.shape[1] - BLOCK)
    fill(noise[thread, 0], count, key, part, step, 0)
    if uses_spread:
        fill_exponential(noise[thread, 1], count, key, part, step, 1)
    span = part * BLOCK, part * BLOCK + count
    return span, walls[0, phase:], walls[1, phase:], noise[thread, 0], noise[thread, 1]


@inlined
def _pair(addresses: tuple[int, int], span: tuple[int, int], dtype: Any) -> tuple[Array, Array]:
    """A block of each of two tensors."""
    begin, end = span
    return array_at(addresses[0], end, dtype)[begin:], array_at(addresses[1], end, dtype)[begin:]


@inlined
def _read(given: tuple[Any, ...], k: int, present: int) -> tuple[Any, ...]:
    """Y, g, f·dt, g·ΔB, 2·dt·E and the walls."""
    y, (f, g), (_, lo, hi, normal, exponential), dt = given
    real, here = y.dtype.type, load(g, k, _LANES, present)
    noise = here * (convert(load(normal, k, _LANES, _LANES), real) * np.sqrt(dt))
    extremes = convert(load(exponential, k, _LANES, _LANES), real) * (2 * dt)
    x, pull = load(y, k, _LANES, present), load(f, k, _LANES, present) * dt
    return x, here, pull, noise, extremes, load(lo, k, _LANES, _LANES), load(hi, k, _LANES, _LANES)


@inlined
def _locate_lanes(given: tuple[Any, ...], moved: Array, k: int, present: int) -> Any:
    x, here, pull, noise, extremes, lo, hi = _read(given, k, present)
    near = is_near(x, abs(noise) + abs(pull), here * here * extremes, lo, hi)
    store(moved, k, torch.where(near, nearer_wall(x + pull, lo, hi), x), present)
    return first(torch.where(near, 1.0, zeros(_LANES, moved.dtype.type)), present)


@inlined
def _move_lanes(
    rule: Any,
    given: tuple[Any, ...],
    g_on_wall: Array,
    out: Array,
    remainders: tuple[Array, Array],
    totals: tuple[Array, ...],
    limits: tuple[float, float, float],
    precision: Any,
    uses_spread: bool,
    k: int,
    present: int,
) -> Any:
    x, here, pull, noise, extremes, lo, hi = _read(given, k, present)
    real, wide, dt, (most_noise, scale, eps) = out.dtype.type, type(precision), given[3], limits
    start, increment, spread = x, pull + noise, here * here * extremes
    if len(remainders[0]):
        increment = increment + load(remainders[0], k, _LANES, present)
    length = torch.where(here == 0, 0.0, torch.clamp_min(abs(pull), abs(here) * np.sqrt(dt)))
    doubts = torch.relu(length - (hi - lo) * most_noise) + (x + increment) * 0
    if len(g_on_wall):
        near = is_near(x, abs(noise) + abs(pull), spread, lo, hi)
        there, wall = load(g_on_wall, k, _LANES, present), nearer_wall(x + pull, lo, hi)
        there = torch.where(near & (abs(there) < np.inf), there, here)
        doubts = doubts + torch.where(
            near & may_be_rounding(there, wall, dt, scale, eps), 1.0, x * 0
        )
        beside = step_beside_wall(x, increment, pull, noise, here, there, wall, lo)
        start, increment = torch.where(near, beside[0], x), torch.where(near, beside[1], increment)
        spread = beside[2] * extremes
    a, b = convert(start, wide), convert(increment, wide)
    end, up, down = rule(a, b, convert(spread, wide), convert(lo, wide), convert(hi, wide))
    pushes = convert(up + down, real)
    # As in `Box.step`, an entry that is not pushed or has no noise escapes the rule's rounding.
    is_plain = (pushes == 0) | (spread == 0) if uses_spread else pushes == 0
    end = torch.where(is_plain, torch.clamp(start + increment, lo, hi), convert(end, real))
    store(out, k, end, present)
    if len(remainders[0]):
        lost = lost_to_rounding(start, end, increment, convert(up - down, real))
        store(remainders[1], k, lost, present)
    if len(totals[0]):
        store(totals[2], k, load(totals[0], k, _LANES, present) + convert(up, np.float64), present)
        store(
            totals[3], k, load(totals[1], k, _LANES, present) + convert(down, np.float64), present
        )
    return first(doubts + pushes * 0, present)
