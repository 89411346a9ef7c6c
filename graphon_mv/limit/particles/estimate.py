"""The errors of a run, in every quantity and at every time.

Replicas show the sampling error. They all share the bias of the time steps, so that shows only
against runs with longer steps: one for its size, and another for its order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.limit.particles.run import Run
from graphon_mv.limit.refinement import richardson_factor
from graphon_mv.limit.solution import Errors, Solution

#: Two runs show no order, so they are held to the lowest of any wall rule.
_LOWEST_ORDER = 1 / 2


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


def step_errors(levels: Sequence[Run], orders: Mapping[str, float]) -> Errors:
    """Richardson's estimate for the last of two or three runs, each with steps of half the length.

    ``orders`` has the best that the method can have in each quantity. Three runs measure it.
    """
    *_, middle, fine = levels
    errors = {}
    for name, order in orders.items():
        scale, best_ratio = fine.solution.scales[name], 2**order
        later, hidden = _gap(middle, fine, name)
        if len(levels) == 2:
            error = np.hypot(later, hidden) / (2**_LOWEST_ORDER - 1)
        else:
            earlier, _ = _gap(levels[0], middle, name)
            # A gap that shrank faster than the order allows did so by luck, as when a bias turns.
            gap = np.maximum(later, earlier / best_ratio)
            # Noise may have hidden part of the later gap, which would flatter the order.
            gaps = [float((g / scale).max()) for g in (earlier, np.maximum(gap, later + hidden))]
            factor = richardson_factor(gaps, best_ratio)
            # A gap that is mostly noise shows no order, and is taken whole at most.
            error = np.hypot(np.where(later > 2 * hidden, factor, min(factor, 1)) * gap, hidden / 2)
        errors[name] = error + fine.rest_error * scale
    return errors


def _gap(first: Run, second: Run, name: str) -> tuple[Array, Array]:
    """The part of two runs' difference that is not noise, and the size that noise could hide."""
    size, noise = second.solution.size, first.variances[name] + second.variances[name]
    difference = second.solution.quantities[name] - first.solution.quantities[name]
    return size(difference**2 - noise), noise_in_size(second.solution, noise)
