"""The errors of a run, in every quantity and at every time.

Replicas show the sampling error. They all share the bias of the time steps, so that shows only
against runs with longer steps: one for its size, and another for its order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.limit.particles.run import Run
from graphon_mv.limit.refinement import richardson_factor
from graphon_mv.limit.solution import Errors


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


def unsteadiness(run: Run, name: str) -> float:
    """About how far the size of a sampling error strays from its mean, as a share of that.

    It is 1 for a single number, and small for a norm over many cells.
    """
    if name in run.solution.values:
        return 1.0
    return math.sqrt((run.solution.mean_field.cells.measures**2).sum(axis=0).max())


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
    return size(difference**2 - noise), size(noise * unsteadiness(second, name))
