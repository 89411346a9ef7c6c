"""Statistics of a matrix's entries over replicas: their law, and their correlations."""

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.studies.common.estimates import jackknife_variance

#: Samples from the limit's own law, enough to give a mean distance to a few percent.
_NULL_DRAWS = 256


def law_distances(samples: Array, density: Array, box: tuple[float, float]) -> dict[str, Array]:
    """W₁ = ∫|F - G| and the Kolmogorov distance max|F - G|, with both laws on the same bins.

    ``samples`` have shape (replica, time), and ``density`` has shape (time, bins). Each ``_noise``
    is the mean distance of as many draws from ``density`` itself.
    """
    bins, (lo, hi) = density.shape[1], box
    masses = density.clip(min=0) / density.clip(min=0).sum(axis=1, keepdims=True)
    index = ((samples.T - lo) * (bins / (hi - lo))).astype(int).clip(0, bins - 1)
    counts = np.array([np.bincount(row, minlength=bins) for row in index])
    null = np.random.default_rng(0).multinomial(len(samples), masses, (_NULL_DRAWS, len(masses)))
    columns = {}
    for suffix, drawn in ("", counts[None]), ("_noise", null):
        gaps = np.abs(np.cumsum(drawn / len(samples) - masses, axis=-1))
        columns["wasserstein" + suffix] = (hi - lo) * gaps.mean(axis=(0, 2))
        columns["kolmogorov" + suffix] = gaps.max(axis=2).mean(axis=0)
    return columns


def pooled_covariances(weights: Array) -> Array:
    """The mean covariance of two entries off the diagonal that share 2, 1 or 0 vertices.

    ``weights`` have shape (replica, time, n, n), and the unbiased result has shape (3, time). The
    sums over all pairs come from the squares of the entries, of the rows' sums and of the total.
    """
    replicas, n = len(weights), weights.shape[-1]
    residuals = weights - weights[:1]  # Equal replicas then give exactly 0.
    residuals -= residuals.mean(axis=0)
    residuals[..., range(n), range(n)] = 0
    rows = residuals.sum(axis=-1)
    same = np.einsum("rtij,rtij->t", residuals, residuals)
    adjacent = (rows**2).sum(axis=(0, 2)) - same
    disjoint = (rows.sum(axis=-1) ** 2).sum(axis=0) - 4 * adjacent - 2 * same
    pairs = np.cumprod([n * (n - 1), n - 2, n - 3])
    return np.array([same, adjacent, disjoint]) / pairs[:, None] / (replicas - 1)


def pooled_correlations(covariances: Array) -> dict[str, Array]:
    """Correlations with standard errors, from the `pooled_covariances` of independent groups.

    They are NaN at a time when no entry is random yet.
    """

    def ratios(groups: Array) -> Array:
        means = groups.mean(axis=0)
        return means[1:] / np.where(means[0] > 0, means[0], np.nan)

    values, errors = ratios(covariances), np.sqrt(jackknife_variance(ratios, covariances))
    return {
        name + suffix: column[k]
        for k, name in enumerate(["correlation", "disjoint_correlation"])
        for suffix, column in [("", values), ("_stderr", errors)]
    }
