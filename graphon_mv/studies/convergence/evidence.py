"""What the runs of a convergence study have shown so far."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.checks import ROUNDING, Array
from graphon_mv.graphons.convert import block_averages
from graphon_mv.graphons.step import block_widths
from graphon_mv.studies.common.algorithm import Algorithm, Pnsgd
from graphon_mv.studies.common.estimates import BLOCKS, Rate, fitted_rate, squared_bias
from graphon_mv.studies.common.reference import Reference
from graphon_mv.studies.convergence.detail import DETAIL_RUNS, detail_blocks, detail_floor
from graphon_mv.studies.convergence.extrapolation import Floor, extrapolate
from graphon_mv.studies.convergence.known_bias import (
    clipping_shifts,
    fitted_share,
    measured_clipping,
    rounding_bias,
    rounding_shifts,
)


@dataclass(eq=False)
class Evidence:
    """The runs' differences from a claimed limit, for any quantity. `judge` reads only this."""

    sizes: list[int]
    #: The replicas' gaps, of shape (n, replica).
    gaps: Array
    #: Every run's difference from the claim, of shape (run, time, rows, columns) at each size.
    differences: list[Array]
    #: The size against which a floor is small, such as the box's width.
    scale: float
    #: How far the claim's own solver may be off, in the norm of the gaps.
    error: float
    #: τ at each size, over τ at the largest.
    relative_steps: Array
    deterministic: bool
    #: What clipping adds to each wall at the largest size, if the step does not tend to 0.
    lasting_widening: float = 0.0
    rounding_bias: float = 0.0

    @property
    def rounding(self) -> float:
        """A gap of at most this is zero."""
        return ROUNDING * self.scale

    @property
    def excused(self) -> float:
        """The floor that could come from the study's own corrections."""
        return self.rounding_bias

    @property
    def is_random(self) -> bool:
        """Whether runs differ, or may: one run of a user's algorithm does not tell."""
        if len(self.differences[0]) == 1:
            return not self.deterministic
        return any((runs != runs[0]).any() for runs in self.differences)

    @cached_property
    def rate(self) -> Rate:
        """The slope of the gap on log axes, without the sizes at which it is zero."""
        replicas, visible = self.gaps.shape[1], (self.gaps > self.rounding).all(axis=1)
        logs = np.log(self.gaps[visible])
        spread = (logs - logs[:, :1]).var(axis=1, ddof=1) if replicas > 1 else 0 * logs[:, 0]
        x = np.log(self.sizes)[visible]
        return fitted_rate(x, logs.mean(axis=1), spread / replicas, replicas)

    @property
    def spread_rate(self) -> float:
        """The slope on log axes of the runs' spread about their mean; -∞ if they have none."""
        spreads = np.array([runs.var(axis=0).mean() ** 0.5 for runs in self.differences])
        if spreads.min() <= self.rounding:
            return -np.inf
        weights = np.sqrt([len(runs) for runs in self.differences])
        return float(np.polyfit(np.log(self.sizes), np.log(spreads), 1, w=weights)[0])

    @property
    def bias(self) -> Array:
        """The RMS over blocks of the mean difference at each size, at the worst time."""
        if len(self.differences[0]) > 1:
            squares = np.array([squared_bias(runs) for runs in self.differences])
        else:
            squares = np.square(self.differences).mean(axis=(1, 3, 4))
            squares += np.nan if self.is_random else 0
        return np.sqrt(np.maximum(squares.max(axis=1), 0))

    def floors(self) -> tuple[list[Floor], list[Floor]]:
        """The floor at each time: the best estimate, and a cautious one to reject a claim by."""
        sizes, steps = np.array(self.sizes, float), self.relative_steps
        # A step that falls more slowly than 1/n sets the size of the vanishing terms.
        h = steps if 1 < steps[0] < sizes[-1] / sizes[0] else sizes[-1] / sizes
        runs, correction = self.without_clipping()
        by_time = [[own[:, t] for own in runs] for t in range(runs[0].shape[1])]
        pairs = [extrapolate(sizes, h, own, correction) for own in by_time]
        return [best for best, _ in pairs], [cautious for _, cautious in pairs]

    def without_clipping(self) -> tuple[list[Array], Any]:
        """The differences less clipping's term in √τ, and `extrapolate`'s ``correction``."""
        return self.differences, "none"

    def detail_floors(self) -> Array:
        """At each time, a bias in finer detail than the differences have."""
        return np.zeros(self.differences[0].shape[1])


class MatrixEvidence(Evidence):
    """That of an ``algorithm`` on symmetric matrices, from the block means of every run.

    ``looks_at_detail`` is for a claim or an algorithm of the user's, which may err at any scale.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        reference: Reference,
        sizes: list[int],
        gaps: Array,
        *,
        looks_at_detail: bool,
    ) -> None:
        super().__init__(
            sizes,
            gaps,
            [np.empty((0, len(algorithm.times), BLOCKS, BLOCKS)) for _ in sizes],
            algorithm.width,
            reference.error,
            algorithm.relative_steps,
            algorithm.deterministic,
            algorithm.lasting_widening,
            rounding_bias(algorithm, reference, sizes),
        )
        self.algorithm, self.reference = algorithm, reference
        self._claimed = rounding_shifts(algorithm, sizes) + [self._claim(n, BLOCKS) for n in sizes]
        detailed = sizes[-2:] if looks_at_detail and algorithm.on_grid else []
        self._details: dict[int, list[Array]] = {n: [] for n in detailed}

    @property
    def excused(self) -> float:
        return self.rounding_bias + 2 * (self._clipping[1] or 0)

    def add(self, summaries: list[xr.Dataset]) -> None:
        """Take in the results of tasks."""
        for k, n in enumerate(self.sizes):
            own = [summary for summary in summaries if summary.attrs["n"] == n]
            new = [summary["blocks"].to_numpy() - self._claimed[k] for summary in own]
            self.differences[k] = np.concatenate([self.differences[k], *new])
            if n in self._details:
                self._details[n] += [run for summary in own for run in summary["detail"].to_numpy()]
                del self._details[n][DETAIL_RUNS:]

    def without_clipping(self) -> tuple[list[Array], Any]:
        sizes, steps = np.array(self.sizes, float), self.relative_steps
        runs, (shifts, error) = self.differences, self._clipping
        if shifts is not None:
            share = 1 if error is not None else fitted_share(runs, shifts[-1], sizes, steps)
            runs = [own - share * shift for own, shift in zip(runs, shifts, strict=True)]
        # Random labels blur a jump over a width of order n^(-½), which nothing subtracts.
        is_corrected = shifts is not None and self.algorithm.on_grid
        return runs, "none" if not is_corrected else "fitted" if error is None else "known"

    def detail_floors(self) -> Array:
        """`detail_floor` at each time."""
        if not self._details:
            return super().detail_floors()
        pair = [
            (runs - self._claim(n, detail_blocks(n))).swapaxes(0, 1)
            for n, runs in self._details.items()
        ]
        growth = self.sizes[-1] / self.sizes[-2]
        return np.array([detail_floor(a, b, growth) for a, b in zip(*pair, strict=True)])

    @cached_property
    def _clipping(self) -> tuple[Array | None, float | None]:
        """Its shifts, and their standard error, which is None if only their shape is known."""
        algorithm, is_known = self.algorithm, not np.isnan(self.algorithm.passing_widening)
        is_open = algorithm.step_vanishes and not is_known
        if is_open and isinstance(algorithm, Pnsgd) and algorithm.problem.diffusion.function:
            return measured_clipping(algorithm)
        return clipping_shifts(algorithm, self.sizes), 0.0 if is_known else None

    def _claim(self, n: int, blocks: int) -> Array:
        """The reference as a matrix of size ``n`` should see it, on so many blocks a side."""
        seen = self.reference.at_labels(n) if self.algorithm.on_grid else self.reference.beside(n)
        target = block_widths(None, blocks)
        pairs = ((self.algorithm.judged(kernel.values), kernel.widths) for kernel in seen)
        return np.array([block_averages(*pair, target) for pair in pairs])
