"""Statistics over independent replicas: slopes with intervals, and the size of a bias."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from graphon_mv.checks import Array
from graphon_mv.graphons.convert import block_averages
from graphon_mv.graphons.step import block_widths

#: The level of every interval.
CONFIDENCE = 0.95

#: A bias is measured on this many blocks a side, where the entries' own noise has averaged out.
BLOCKS = 8


class Rate(NamedTuple):
    """A slope, with its confidence interval."""

    rate: float = np.nan
    rate_ci_low: float = np.nan
    rate_ci_high: float = np.nan

    @classmethod
    def around(cls, slope: float, variance: float, freedom: float) -> "Rate":
        """Student's interval, for a ``variance`` with so many degrees of ``freedom``."""
        margin = float(stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(variance))
        return cls(slope, slope - margin, slope + margin)


def fitted_rate(x: Array, means: Array, variances: Array, replicas: int) -> Rate:
    """The least-squares slope of ``means`` on ``x``, with Welch's interval.

    ``variances`` are those of the means, each estimated from ``replicas`` runs. The interval is
    for the mean of this slope over seeds, so it holds even where the points are not on a line.
    Without any variance there is nothing to be confident about, and it is NaN.
    """
    if len(x) < 2:
        return Rate()
    weights = (x - x.mean()) / ((x - x.mean()) ** 2).sum()
    slope, shares = float(weights @ means), weights**2 * variances
    if shares.sum() == 0:
        return Rate(slope)
    freedom = (replicas - 1) / ((shares / shares.sum()) ** 2).sum()
    return Rate.around(slope, shares.sum(), freedom)


def small_floor(n: int) -> float:
    """The share of the box that a study up to size ``n`` resolves, for most problems.

    It is 0.01 up to n = 128, and 0.004 at 512.
    """
    return 0.01 * min(128 / n, 1) ** (2 / 3)


def block_means(values: Array, widths: Array) -> Array:
    """The averages of kernels of shape (..., m, m) over `BLOCKS` equal blocks a side."""
    return block_averages(values, widths, block_widths(None, BLOCKS))


def squared_bias(samples: Array) -> Array:
    """An unbiased estimate of the mean square of E D, from the products of distinct replicas.

    ``samples`` of D have shape (replica, ..., rows, columns), and the result has shape (...).
    """
    noise = samples.var(axis=0, ddof=1) / len(samples)
    return (samples.mean(axis=0) ** 2 - noise).mean(axis=(-2, -1))


def jackknife_variance(statistic: Callable[..., Any], *samples: Array) -> Any:
    """The variance of a statistic of independent samples, leaving out one replica at a time."""
    variance = 0.0
    for k, sample in enumerate(samples):
        without = np.array([
            statistic(*samples[:k], np.delete(sample, replica, axis=0), *samples[k + 1 :])
            for replica in range(len(sample))
        ])  # fmt: skip
        variance += (len(sample) - 1) * (without - without[0]).var(axis=0)
    return variance
