"""One step W ← rule(W - τ·g + σ·√τ·Z) of symmetric matrices: compiled, or by torch anywhere."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.native.loops import Loop
from graphon_mv.native.random_bits import new_key
from graphon_mv.native.threads import threads_for
from graphon_mv.objectives.buffered.parts import Slope
from graphon_mv.stepping import devices
from graphon_mv.stepping.matrix_loop import (
    TILE,
    beside_nearest_wall,
    move_all,
    move_tile,
    tile_count,
    tile_draws,
)
from graphon_mv.stepping.noise.brownian import Increments
from graphon_mv.stepping.noise.draws import Draws, streams
from graphon_mv.stepping.noise.laws import (
    NOISE_LAWS,
    NoiseLaw,
    draw_uniforms,
    exponential,
    torch_generator,
)
from graphon_mv.stepping.walls import WALL_RULES, WallRule, inner_walls
from graphon_mv.tensors import widest_dtype


def pnsgd_step(
    w: Tensor,
    g: Tensor,
    z: Tensor,
    tau: float,
    scale: Tensor,
    box: tuple[float, float],
    rule: WallRule = WALL_RULES["projection"],
    spread: Tensor | None = None,
    on_wall: Tensor | None = None,
) -> Tensor:
    """The PNSGD update: W ← clip(W - τ·g + σ·√τ·Z), with ``scale`` = σ·√τ.

    g is DR(W) or an estimate of it, and Z has independent entries of variance 1. Only their upper
    triangles are read. Another ``rule`` reflects in place of clipping. If σ depends on the entry,
    that takes ``on_wall``, which is σ·√τ at each entry's nearest wall. On the CPU,
    `matrix_loop.move_tile` is the compiled twin of this function.
    """
    reach, increment = longest_increment(rule, box, w.dtype), scale * z - tau * g
    if on_wall is not None:
        w, increment = beside_nearest_wall(w, -tau * g, scale * z, scale, on_wall, *box)
    increment = increment.clamp(-reach, reach)
    end, _, _ = rule.step(w, increment, increment if spread is None else spread, *box)
    return end.triu() + end.triu(1).mT


def nearest_walls(w: Tensor, box: tuple[float, float]) -> Tensor:
    """The wall that each entry is nearer to."""
    return torch.full_like(w, box[0]).masked_fill_(w > sum(box) / 2, box[1])


def longest_increment(rule: WallRule, box: tuple[float, float], dtype: torch.dtype) -> float:
    """The bridge rule adds a push to the increment, and two huge numbers would cancel to noise.

    A longer increment than this ends at the wall all the same, so it is cut short.
    """
    return (box[1] - box[0]) / math.sqrt(torch.finfo(dtype).eps) if rule.uses_spread else math.inf


@dataclass(frozen=True)
class MatrixScheme:
    """How matrices step. ``increments``, if given, take the place of ``noise``."""

    rule: WallRule
    noise: NoiseLaw
    box: tuple[float, float]
    noisy: bool = True
    increments: Increments | None = None


def named_scheme(scheme: str, noise: str, box: tuple[float, float], noisy: bool) -> MatrixScheme:
    """The wall rule and the law of the noise that have these names."""
    rule = WALL_RULES[checks.choice("scheme", scheme, WALL_RULES)]
    law = NOISE_LAWS[checks.choice("noise", noise, NOISE_LAWS)]
    if rule.uses_spread and noise != "gaussian":
        raise ValueError(
            f"scheme={scheme!r} is Brownian, so noise={noise!r} cannot apply. Drop one of them."
        )
    return MatrixScheme(rule, law, box, noisy)


class Matrices(ABC):
    """Contiguous symmetric matrices ``w`` of shape (replicas, n, n), which move in place."""

    def __init__(self, w: Tensor, scheme: MatrixScheme) -> None:
        self.w, self._scheme = w, scheme
        self._walls = inner_walls(scheme.box, w.dtype)
        w.clamp_(*self._walls)

    @abstractmethod
    def advance(
        self, slope: Slope, scale: Tensor, t: float, tau: float, on_wall: Tensor | None = None
    ) -> None:
        """Step from t to t + τ. ``scale`` is σ·√τ: contiguous, (replicas, 1, 1) or like ``w``.

        ``on_wall``, like ``w``, is that of `pnsgd_step`.
        """

    @abstractmethod
    def seek(self, step: int) -> None:
        """Make the next step's noise a function of the seed and ``step`` alone."""

    @abstractmethod
    def stayed_finite(self) -> bool:
        """Whether every increment so far was finite. Clipping would hide an infinite one."""


def matrices_at(w: Tensor, scheme: MatrixScheme, rng: np.random.Generator) -> Matrices:
    """Matrices that start at ``w``, and move in it."""
    fused = devices.has_loops(w.device) and scheme.increments is None
    return (_Compiled if fused else _OnTensors)(w, scheme, rng)


class _Compiled(Matrices):
    def __init__(self, w: Tensor, scheme: MatrixScheme, rng: np.random.Generator) -> None:
        super().__init__(w, scheme)
        self._key, self._steps, self._total, self._w = new_key(rng), 0, 0.0, w.numpy()
        formulas = scheme.rule.step, scheme.noise.fill
        tiles = len(w) * tile_count(w.shape[1])
        wanted = streams(scheme.noisy, scheme.rule.uses_spread)
        draws = Draws(scheme.noise.fill, self._key, tiles, tile_draws(w.shape[1]), wanted)
        twin = partial(move_all, scheme.rule.step, draws)
        loss = 4e-4 + 3e-8 * w.numel()  # Measured.
        self._loop = Loop(move_tile, formulas, threads_for(w.numel() // 2), tiles, twin, loss)
        noise = self._loop.working_space(2, TILE**2, dtype=torch.float32)
        limits = *self._walls, longest_increment(scheme.rule, scheme.box, w.dtype)
        self._rest = self._key, *limits, scheme.noisy, scheme.rule.uses_spread, noise
        self._absent = np.empty((len(w), 0, 0), self._w.dtype)
        self._no_factors = self._absent, self._absent, self._absent.ravel()

    def advance(
        self, slope: Slope, scale: Tensor, t: float, tau: float, on_wall: Tensor | None = None
    ) -> None:
        upper = self._absent if slope.upper is None else slope.upper.numpy()
        factors = self._no_factors if slope.factors is None else map(Tensor.numpy, slope.factors)
        scales = scale.numpy(), self._absent if on_wall is None else on_wall.numpy()
        self._total += self._loop(
            self._w, upper, slope.constant, *factors, *scales, tau, self._steps, *self._rest
        )
        self._steps += 1

    def seek(self, step: int) -> None:
        self._steps = step

    def stayed_finite(self) -> bool:
        return math.isfinite(self._total)


class _OnTensors(Matrices):
    def __init__(self, w: Tensor, scheme: MatrixScheme, rng: np.random.Generator) -> None:
        super().__init__(w, scheme)
        self._generator = torch_generator(rng, w.device)
        self._seed = self._generator.initial_seed()
        self._total = w.new_zeros((), dtype=widest_dtype(w.device))

    def advance(
        self, slope: Slope, scale: Tensor, t: float, tau: float, on_wall: Tensor | None = None
    ) -> None:
        scheme, g, spread = self._scheme, slope.dense(), None
        if scheme.increments is not None:
            z = scheme.increments.between(t, t + tau) / math.sqrt(tau)
        else:
            z = scheme.noise.from_uniform(self._uniforms()) if scheme.noisy else scale * 0
        if scheme.rule.uses_spread:
            there = scale if on_wall is None else on_wall
            spread = 2 * scale * there * exponential(self._uniforms())
        self._total += (tau * g).triu().sum() + scale.sum()
        self.w.copy_(
            pnsgd_step(self.w, g, z, tau, scale, self._walls, scheme.rule, spread, on_wall)
        )

    def seek(self, step: int) -> None:
        self._generator.manual_seed(self._seed + step)

    def stayed_finite(self) -> bool:
        return bool(self._total.isfinite())

    def _uniforms(self) -> Tensor:
        return draw_uniforms(self.w.shape, self._generator)
