"""The two processes that PNSGD tends to, on a given Brownian path B and from a given start.

    dS = -DR(S) dt + σ(t, S) dB + dL⁻ - dL⁺            the reflected SDE of n×n matrices (τ → 0),
    dX = b(t, x, y, X) dt + σ(t, Γ) dB + dL⁻ - dL⁺     the limit's particles (then n → ∞).

Both take Heun's step with the bridge rule, on the same extremes of B within each step.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import block_widths
from graphon_mv.limit.fokker_planck.dense_output import DenseOutput
from graphon_mv.problem import Problem
from graphon_mv.progress import progress
from graphon_mv.stepping.clock import steps_between
from graphon_mv.stepping.noise.brownian import Increments
from graphon_mv.stepping.noise.laws import draw_uniforms, exponential, torch_generator
from graphon_mv.stepping.walls import WALL_RULES

_RULE = WALL_RULES["bridge"]


class ContinuousLimits:
    """S and X, from symmetric matrices ``start`` of shape (replicas, n, n)."""

    def __init__(
        self, problem: Problem, start: Tensor, bm: Any, horizon: float, rng: np.random.Generator
    ) -> None:
        n = start.shape[-1]
        cells = Cells(block_widths(None, n))
        self._problem, self._limit = problem, DenseOutput(problem, cells, horizon)
        self._increments = Increments(bm, start, 0, horizon)
        self._generator = torch_generator(rng, start.device)
        self._index = torch.from_numpy(cells.index)
        self._upper = torch.from_numpy(cells.flat)
        self._state = self._packed(start).expand(2, -1, -1)
        self._partials = self._limit.partials(0)

    def paths(self, times: Array, dt: float) -> Array:
        """S and X, of shape (2, replicas, time, n, n), by steps of at most ``dt``."""
        spans = list(pairwise([0.0, *times.tolist()]))
        counts = [steps_between(*span, dt, "step") for span in spans]
        saved = []
        with progress("coupling", sum(counts)) as bar:
            for span, count in zip(spans, counts, strict=True):
                for start, end in pairwise(np.linspace(*span, count + 1).tolist()):
                    self._step(start, end)
                    bar.update()
                saved.append(self._state)
        return torch.stack(saved, dim=2)[..., self._index].numpy()

    def _step(self, start: float, end: float) -> None:
        dt, x = end - start, self._state
        sigma = self._sigma(start + dt / 2)
        if (pieces := _RULE.pieces(dt, float(sigma.max()), self._problem.width)) > 1:
            for piece in pairwise(np.linspace(start, end, pieces + 1).tolist()):
                self._step(*piece)
            return
        noise = sigma * self._packed(self._increments.between(start, end))
        spread = 2 * dt * sigma**2 * exponential(draw_uniforms(x.shape[1:], self._generator))
        early = self._drift(x)
        guess = _RULE.step(x, noise.add(early, alpha=dt), spread, *self._problem.box)[0]
        self._partials = self._limit.partials(end)
        increment = noise.add(early + self._drift(guess), alpha=dt / 2)
        if not math.isfinite(increment.sum()):
            raise self._problem.drift.undefined(end)
        self._state = _RULE.step(x, increment, spread, *self._problem.box)[0]

    def _drift(self, state: Tensor) -> Tensor:
        finite = self._packed(self._problem.drift.of_matrices(state[0][:, self._index]))
        return torch.stack([finite, self._limit.drift(self._partials, state[1])])

    def _sigma(self, t: float) -> Tensor:
        if not self._problem.diffusion.depends_on_time:
            return self._state.new_tensor(self._problem.sigma)
        matrices = self._state[0][:, self._index]
        finite = self._packed(self._problem.diffusion(t, matrices).expand_as(matrices))
        return torch.stack([finite, self._limit.sigma(t).expand_as(finite)])

    def _packed(self, matrices: Tensor) -> Tensor:
        return matrices.flatten(-2).index_select(-1, self._upper)
