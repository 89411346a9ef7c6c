"""The iteration W ← clip(W + τ·(b - g) + σ·√τ·Z), for a stack of matrices.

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
from graphon_mv.stepping.clock import Clock
from graphon_mv.stepping.matrix_step import Matrices, nearest_walls
from graphon_mv.stepping.walls import WALL_RULES, WallRule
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
        clock: Clock,
    ) -> None:
        self.w, self.done = matrices.w, 0
        self._problem, self._matrices, self._gradient = problem, matrices, gradient
        self._rule, self._clock = rule, clock
        self._noise = self._noise_at(0, clock(0))

    def run_to(self, iteration: int, bar: Any) -> None:
        """Step until ``iteration`` steps are done."""
        diffusion = self._problem.diffusion
        varying = diffusion.depends_on_time or self._clock.constant is None
        period = devices.steps_between_checks(self.w.device)
        while self.done < iteration:
            stop = min(iteration, self.done + _ITERATIONS_PER_REPORT)
            for k, (t, tau) in enumerate(self._clock.steps(self.done, stop), self.done):
                pieces, scale, on_wall = self._noise_at(t, tau) if varying else self._noise
                dt = tau / pieces
                for piece in range(pieces):
                    now = t + piece * dt
                    if piece and diffusion.depends_on_entry:
                        _, scale, on_wall = self._noise_at(now, tau, pieces)
                    self._matrices.advance(self._slope(now), scale, now, dt, on_wall)
                if (k % period == 0 or k + 1 == iteration) and not self._matrices.stayed_finite():
                    raise self._undefined(k, t)
            bar.update(stop - self.done)
            self.done = stop

    def _slope(self, t: float) -> Slope:
        """g - b(t, W, W)."""
        drift = self._problem.drift
        slope = self._gradient(drift.inside(self.w))
        if drift.function is None:
            return slope
        added = drift.function.of_matrices(t, in_float64(self.w)).to(self.w)
        upper = -added if slope.upper is None else slope.upper - added
        return slope._replace(upper=upper.contiguous())

    def _undefined(self, iteration: int, t: float) -> UndefinedError:
        fault = f"The gradient turned NaN or infinite by iteration {iteration} (t = {t:g})"
        if self._problem.diffusion.constant is None and not self.w.is_cpu:
            fault += ", or sigma did not stay finite and at least 0"
        if not (self._problem.drift.is_gradient or self.w.is_cpu):
            fault += ", or drift did not stay finite"
        remedy = "Choose a box on which the objective, and any gradient=, is differentiable."
        return UndefinedError(f"{fault}.", remedy)

    def _noise_at(self, t: float, tau: float, pieces: int = 0) -> tuple[int, Tensor, Tensor | None]:
        """The pieces into which the wall rule splits a step, unless given, and σ·√dt for each.

        To reflect noise that depends on the entry also takes σ·√dt at each entry's nearest wall.
        """
        problem = self._problem
        w = in_float64(self.w) if problem.diffusion.depends_on_time else self.w
        sigmas = [problem.diffusion(t, w)]
        if problem.diffusion.function and self._rule is not WALL_RULES["projection"]:
            walls = nearest_walls(w, problem.box)
            sigmas.append(problem.diffusion.function.of_matrices(t, w, walls))
        if not pieces and math.isfinite(self._rule.most_noise):
            pieces = self._rule.pieces(tau, max(float(s.max()) for s in sigmas), problem.width)
        root = math.sqrt(tau / (pieces or 1))
        scale, *on_wall = ((sigma * root).to(self.w).contiguous() for sigma in sigmas)
        return pieces or 1, scale, on_wall[0] if on_wall else None
