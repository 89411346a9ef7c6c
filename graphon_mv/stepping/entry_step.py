"""One step X ← rule(X - τ·g + σ·√τ·Z) of an array of any shape, whose entries are all free."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import convert, total
from graphon_mv.native.load_store import load, store
from graphon_mv.native.loops import Loop
from graphon_mv.native.random_bits import new_key
from graphon_mv.native.threads import threads_for
from graphon_mv.stepping import devices
from graphon_mv.stepping.matrix_step import MatrixScheme, longest_increment
from graphon_mv.stepping.noise.draws import Draws, streams
from graphon_mv.stepping.noise.laws import (
    draw_uniforms,
    exponential,
    fill_exponential,
    torch_generator,
)
from graphon_mv.stepping.walls import inner_walls

#: The entries whose noise is drawn at once, and stays in the L1 cache; and those moved at once.
_RUN, _LANES = 2048, 64


@inlined
def entry_step(rule: Any, x: Any, g: Any, z: Any, e: Any, numbers: tuple[Any, ...]) -> Any:
    """The new X, and the free increment -rate·g - decay·X + scale·Z. For tensors or lanes.

    ``scale`` is σ·√τ. ``e`` holds the unit exponentials of a rule that reads a spread.
    """
    rate, decay, scale, lo, hi, reach = numbers
    increment = z * scale - g * rate - x * decay
    bounded = torch.clamp(increment, -reach, reach)
    return rule(x, bounded, e * (2 * scale * scale), lo, hi)[0], increment


class Entries:
    """A contiguous tensor ``x`` that moves in place. Its noise depends on the step's number."""

    def __init__(self, x: Tensor, scheme: MatrixScheme, rng: np.random.Generator) -> None:
        self.x, self._scheme, self._total = x, scheme, 0.0
        walls = inner_walls(scheme.box, x.dtype)
        x.clamp_(*walls)
        self._limits = *walls, longest_increment(scheme.rule, scheme.box, x.dtype)
        self._loop = None
        if devices.has_loops(x.device):
            formulas, runs = (scheme.rule.step, scheme.noise.fill), -(-x.numel() // _RUN)
            key, wanted = new_key(rng), (scheme.noisy, scheme.rule.uses_spread)
            draws = Draws(scheme.noise.fill, key, runs, min(x.numel(), _RUN), streams(*wanted))
            twin = partial(_move_all, scheme.rule.step, draws)
            loss = 3e-4 + 3e-8 * x.numel()  # Measured.
            self._loop = Loop(_move_run, formulas, threads_for(x.numel()), runs, twin, loss)
            noise = self._loop.working_space(2, _RUN, dtype=torch.float32)
            self._flat = x.view(-1).numpy()
            self._rest = key, *wanted, noise
        else:
            self._generator = torch_generator(rng, x.device)
            self._seed = self._generator.initial_seed()

    def advance(self, g: Tensor, step: int, rate: float, scale: float, decay: float = 0.0) -> None:
        """Take `entry_step`. ``g`` broadcasts to ``x``, and has its size, dtype and device."""
        numbers, scheme = (rate, decay, scale, *self._limits), self._scheme
        if self._loop is not None:
            flat = g.numpy().ravel()
            self._total += self._loop(self._flat, flat, numbers, step, *self._rest)
            return
        self._generator.manual_seed(self._seed + step)
        z = scheme.noise.from_uniform(self._uniforms()) if scheme.noisy else 0.0
        e = exponential(self._uniforms()) if scheme.rule.uses_spread else 0.0
        end, increment = entry_step(scheme.rule.step, self.x, g, z, e, numbers)
        self._total += increment.sum()
        self.x.copy_(end)

    def stayed_finite(self) -> bool:
        """Whether every increment so far was finite. Clipping would hide an infinite one."""
        return math.isfinite(self._total)

    def _uniforms(self) -> Tensor:
        return draw_uniforms(self.x.shape, self._generator)


def _move_all(
    rule: Any, draws: Draws, x: Array, g: Array, numbers: Any, step: int, *_: Any
) -> float:
    """The twin of `_move_run`."""
    return _move_lanes(rule, x, g, draws.at(step).reshape(2, -1)[:, : len(x)], numbers, 0, 0, 0)


@inlined
def _move_run(
    rule: Any,
    fill: Any,
    thread: int,
    part: int,
    x: Array,
    g: Array,
    numbers: tuple[float, ...],
    step: int,
    key: int,
    noisy: bool,
    uses_spread: bool,
    noise: Array,
) -> float:
    """Step one run of the flat array ``x``, and sum its increments."""
    first, draws = part * _RUN, (noise[thread, 0], noise[thread, 1])
    size = min(_RUN, len(x) - first)
    if noisy:
        fill(draws[0], size, key, part, step, 0)
        if uses_spread:
            fill_exponential(draws[1], size, key, part, step, 1)
    increments = 0.0
    for k in range(0, size, _LANES):
        if k + _LANES <= size:
            increments += _move_lanes(rule, x, g, draws, numbers, first, k, _LANES)
        else:
            increments += _move_lanes(rule, x, g, draws, numbers, first, k, size - k)
    return increments


@inlined
def _move_lanes(
    rule: Any, x: Array, g: Array, draws: Any, numbers: Any, first: int, k: int, present: int
) -> float:
    real, at = x.dtype.type, first + k
    z = convert(load(draws[0], k, _LANES, _LANES), real)
    e = convert(load(draws[1], k, _LANES, _LANES), real)
    here, slope = load(x, at, _LANES, present), load(g, at, _LANES, present)
    end, increment = entry_step(rule, here, slope, z, e, numbers)
    store(x, at, end, present)
    return total(increment)
