"""The iteration W ← clip(W - τ·g + σ·√τ·Z), for a stack of matrices.

One step is `graphon_mv.stepping.matrix_step.pnsgd_step`.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from graphon_mv.errors import UndefinedError
from graphon_mv.objectives.buffered.parts import Slope
from graphon_mv.problem import Problem
from graphon_mv.stepping import devices
from graphon_mv.stepping.matrix_step import Matrices
from graphon_mv.stepping.walls import WallRule
from graphon_mv.tensors import in_float64

#: Updating the progress bar after every iteration would slow a small matrix down.
_ITERATIONS_PER_REPORT = 16


class Iteration:
    """Matrices, the function that gives their gradients g, and the count of steps so far."""

    def __init__(
        self,
        problem: Problem,
        matrices: Matrices,
        gradient: Callable[[Tensor], Slope],
        rule: WallRule,
        tau: float,
    ) -> None:
        self.w, self.done = matrices.w, 0
        self._problem, self._matrices, self._gradient = problem, matrices, gradient
        self._rule, self._tau = rule, tau
        self._noise = self._noise_at(0)

    def run_to(self, iteration: int, bar: Any) -> None:
        """Step until ``iteration`` steps are done."""
        varying = self._problem.diffusion.depends_on_time
        inside = self._problem.drift.inside
        period = devices.steps_between_checks(self.w.device)
        while self.done < iteration:
            stop = min(iteration, self.done + _ITERATIONS_PER_REPORT)
            for k in range(self.done, stop):
                t = k * self._tau
                pieces, scale = self._noise_at(t) if varying else self._noise
                dt = self._tau / pieces
                for piece in range(pieces):
                    self._matrices.advance(
                        self._gradient(inside(self.w)), scale, t + piece * dt, dt
                    )
                if (k % period == 0 or k + 1 == iteration) and not self._matrices.stayed_finite():
                    raise self._undefined(k, t)
            bar.update(stop - self.done)
            self.done = stop

    def _undefined(self, iteration: int, t: float) -> UndefinedError:
        fault = f"The gradient turned NaN or infinite by iteration {iteration} (t = {t:g})"
        if self._problem.diffusion.depends_on_graphon and not self.w.is_cpu:
            fault += ", or sigma did not stay finite and at least 0"
        remedy = "Choose a box on which the objective, and any gradient=, is differentiable."
        return UndefinedError(f"{fault}.", remedy)

    def _noise_at(self, t: float) -> tuple[int, Tensor]:
        """The pieces into which the wall rule splits a step, and σ·√dt for each."""
        problem, pieces = self._problem, 1
        w = in_float64(self.w) if problem.diffusion.depends_on_time else self.w
        sigma = problem.diffusion(t, w)
        if math.isfinite(self._rule.most_noise):
            pieces = self._rule.pieces(self._tau, float(sigma.max()), problem.width)
        return pieces, (sigma * math.sqrt(self._tau / pieces)).to(self.w).contiguous()
