"""The two processes that PNSGD tends to, on a given Brownian path B and from a given start.

    dS = b(t, S, S) dt + σ(t, S, S) dB + dL⁻ - dL⁺     the reflected SDE of n×n matrices (τ → 0),
    dX = b(t, X, Γ) dt + σ(t, X, Γ) dB + dL⁻ - dL⁺     the limit's particles (then n → ∞).

Here b includes -DR. Both take Heun's step in the drift, with the bridge rule, on the same extremes
of B within each step. σ is taken where the step starts, as Itô's integral requires.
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
from graphon_mv.stepping.matrix_loop import beside_nearest_wall
from graphon_mv.stepping.matrix_step import nearest_walls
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
        dt, middle, x, box = end - start, (start + end) / 2, self._state, self._problem.box
        sigma = on_wall = self._sigma(middle, x)
        if (pieces := _RULE.pieces(dt, float(sigma.max()), self._problem.width)) > 1:
            for piece in pairwise(np.linspace(start, end, pieces + 1).tolist()):
                self._step(*piece)
            return
        brownian = self._packed(self._increments.between(start, end))
        noise, reads_entry = sigma * brownian, self._problem.diffusion.depends_on_entry
        if reads_entry:
            on_wall = self._sigma(middle, nearest_walls(x, box))
            # Milstein's term, σσ′(ΔB² - dt)/2. Without it a path would err as much as PNSGD's.
            up, down = (self._sigma(middle, (x + k * dt**0.5 * sigma).clamp(*box)) for k in (1, -1))
            noise += (up - down) * (brownian**2 - dt) / (4 * dt**0.5)
        spread = 2 * dt * sigma * on_wall * exponential(draw_uniforms(x.shape[1:], self._generator))

        def moved(pull: Tensor) -> Tensor:
            if not math.isfinite(pull.sum()):
                raise self._problem.drift.undefined(end)
            if not reads_entry:
                return _RULE.step(x, pull + noise, spread, *box)[0]
            step = beside_nearest_wall(x, pull, noise, sigma, on_wall, *box)
            return _RULE.step(*step, spread, *box)[0]

        early = self._drift(start, x)
        self._partials = self._limit.partials(end)
        self._state = moved((early + self._drift(end, moved(early * dt))) * (dt / 2))

    def _drift(self, t: float, state: Tensor) -> Tensor:
        finite = self._packed(self._problem.drift.of_matrices(state[0][:, self._index], t))
        return torch.stack([finite, self._limit.drift(t, self._partials, state[1])])

    def _sigma(self, t: float, x: Tensor) -> Tensor:
        """σ at the entries ``x``, for the present S and for Γ(t)."""
        diffusion = self._problem.diffusion
        if not diffusion.depends_on_time:
            return x.new_tensor(diffusion.constant)
        matrices = self._state[0][:, self._index]
        if diffusion.function is None:
            finite = diffusion(t, matrices).expand_as(matrices)
        else:
            finite = diffusion.function.of_matrices(t, matrices, x[0][:, self._index])
        return torch.stack([self._packed(finite), self._limit.sigma(t, x[1])])

    def _packed(self, matrices: Tensor) -> Tensor:
        return matrices.flatten(-2).index_select(-1, self._upper)
