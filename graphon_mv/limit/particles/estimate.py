"""The errors of a run, in every quantity and at every time.

Replicas show the sampling error. They all share the bias of the time steps, so that shows only
against runs with longer steps: one for its size, and another for its order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.limit.particles.run import Run
from graphon_mv.limit.refinement import richardson_factor
from graphon_mv.limit.solution import Errors, Solution


@dataclass(frozen=True)
class Estimate:
    """A run with its two kinds of error. None is not estimated."""

    run: Run
    sampling: Errors | None
    stepping: Errors | None

    @property
    def total(self) -> Errors | None:
        """The two errors together."""
        if self.sampling is None or self.stepping is None:
            return None
        return {name: np.hypot(e, self.stepping[name]) for name, e in self.sampling.items()}


def noise_in_size(solution: Solution, variances: Array) -> Array:
    """The size of an error that could hide, at each time, in noise of these ``variances``.

    Its square is how far the noise's own squared size strays from its mean. So it is the whole
    standard error of one number, and a small share of that of a norm over many cells.
    """
    if variances.ndim == 1:
        return np.sqrt(variances)
    # Neighbouring bins trade their particles, so only half of them count as independent.
    fourth = variances**2
    if variances.ndim == 3:
        fourth = fourth.mean(axis=2) * min(2 / variances.shape[2], 1)
    weights = solution.mean_field.cells.measures
    return np.einsum("tc,cm->tm", fourth, weights**2).max(axis=1) ** 0.25


def step_errors(levels: Sequence[Run], order: float) -> Errors:
    """Richardson's estimate for the last of three runs, each with half the steps' length.

    ``order`` is the best that the method can have. The order is measured for each quantity.
    """
    coarse, middle, fine = levels
    errors, best_ratio = {}, 2**order
    for name in fine.solution.quantities:
        scale = fine.solution.scales[name]
        earlier, _ = _gap(coarse, middle, name)
        later, hidden = _gap(middle, fine, name)
        # A gap that shrank faster than the order allows did so by luck, as when a bias turns.
        gap = np.maximum(later, earlier / best_ratio)
        gaps = [float((g / scale).max()) for g in (earlier, np.hypot(gap, hidden))]
        factor = richardson_factor(gaps, best_ratio)
        # A gap that is mostly noise shows no order, and is taken whole at most.
        factors = np.where(later > 2 * hidden, factor, min(factor, 1))
        errors[name] = np.hypot(factors * gap, hidden / 2) + fine.rest_error * scale
    return errors


def _gap(first: Run, second: Run, name: str) -> tuple[Array, Array]:
    """The part of two runs' difference that is not noise, and the size that noise could hide."""
    size, noise = second.solution.size, first.variances[name] + second.variances[name]
    difference = second.solution.quantities[name] - first.solution.quantities[name]
    return size(difference**2 - noise), noise_in_size(second.solution, noise)
