"""The floor: what stays of the bias E W⁽ⁿ⁾ - Γ as n → ∞, from the block means of runs.

At one time, the mean difference at size n is modelled as

    floor + a·√h + b·h + c·h^(3/2) + jitter/n + noise,     h = 1/n, or τ if that falls more slowly,

in which a, b, c and each size's jitter are random kernels. The differences between sizes do not
depend on the floor, and show how large those terms may be. The floor is then estimated by the
weighted mean over sizes with the least expected error (kriging, with a restricted likelihood).
"""

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np

from graphon_mv.checks import Array

_POWERS = 1 / 2, 1, 3 / 2
#: The prior: each term has one of these sizes, as a share of the differences between sizes.
_SHARES = np.array([*itertools.product(2.5 ** np.arange(1.0, -7, -1), repeat=len(_POWERS) + 1)])
#: The terms are smooth kernels, so their blocks count as only this many independent draws.
_FREEDOM = 4
#: How much smaller the term in √h is taken to be after its correction. This and the number above
#: were set on the seeds below 2000 of tests/stress/verdicts.py.
_LEFT_BY_CORRECTION = 0.1
#: A free term may be this many times the bias at the largest size, which is as good as unbounded.
_FREE = 30
#: A size is left out only if that divides the expected square error by more than noise would.
_DROP = 3


class Floor(NamedTuple):
    """The estimate at one time. Sizes of kernels are RMS over blocks."""

    #: An estimate of the floor's mean square that noise does not bias.
    square: float
    #: For a true mean square s, the variance of `square` is ``variance + 4·noise_along·s``.
    variance: float
    noise_along: float
    #: The expected size of what the estimate keeps of the vanishing terms.
    model_error: float
    #: The covariance of the vanishing terms between sizes, and the variance of one run at each.
    terms: Array
    run_variances: Array

    def upper(self, z: float) -> float:
        """The largest floor from which `square` is at most ``z`` standard errors away."""
        square, slope = max(self.square, 0), 2 * z**2 * self.noise_along
        spread = math.sqrt(slope**2 + 2 * slope * square + z**2 * self.variance)
        return math.sqrt(square + slope + spread)

    def z_score(self, size: float) -> float:
        """The standard errors by which the floor exceeds ``size``; ±∞ without noise."""
        excess = self.square - size**2
        error = math.sqrt(self.variance + 4 * self.noise_along * size**2)
        return excess / error if error else math.inf if excess > 0 else -math.inf

    def expected_error(self, counts: Array) -> float:
        """The mean square error that the estimate would have with so many runs at each size."""
        covariance = self.terms + np.diag(self.run_variances / counts)
        weights = _weights(covariance)
        return float(weights @ covariance @ weights)


def extrapolate(
    sizes: Array, h: Array, differences: list[Array], correction: Literal["known", "fitted", "none"]
) -> tuple[Floor, Floor]:
    """The best and a cautious estimate, from ``differences`` of shape (run, ...) at each size.

    ``correction`` says how clipping's term in √h has been subtracted. Unless it was known, it may
    cancel the term in h and look like a floor. So the cautious estimate then leaves both free, at
    the price of more noise. A size with one run has no noise.
    """
    runs = [own.reshape(len(own), -1) / math.sqrt(own[0].size) for own in differences]
    means, counts = np.array([r.mean(axis=0) for r in runs]), np.array([len(r) for r in runs])
    centred = [r - r[0] - (r - r[0]).mean(axis=0) for r in runs]  # Equal runs give exactly 0.
    scatters = np.array([np.einsum("ri,rj->ij", r, r) for r in centred])
    freedoms, totals = np.maximum(counts - 1, 1), np.einsum("kii->k", scatters)
    variances = totals / freedoms

    # Few runs cannot show how the blocks move together, so all sizes share one such pattern.
    pattern = np.einsum("kij,k->ij", scatters, freedoms / np.where(totals > 0, totals, np.inf))
    pattern /= max(np.trace(pattern), 1)
    concentration = (pattern**2).sum()

    def estimate(terms: Array) -> Floor:
        weights = _weights(terms + np.diag(variances / counts))
        floor, noises = weights @ means, weights**2 * variances / counts
        along, noise = floor @ pattern @ floor / max(floor @ floor, 1e-300), noises.sum()
        return Floor(
            float(floor @ floor - noise),
            float(2 * concentration * (noise**2 + (noises**2 / freedoms).sum())),
            float(max(along, concentration) * noise),
            math.sqrt(max(weights @ terms @ weights, 0)),
            terms,
            variances,
        )

    def without(dropped: int) -> Floor:
        """The estimate if the smallest sizes do not follow the model. They get no weight."""
        kept, terms = slice(dropped, None), np.diag(np.full(len(h), 1e4 * (means**2).sum()))
        noises, corrected = (variances / counts)[kept], correction != "none"
        terms[kept, kept] = _vanishing_terms(sizes[kept], h[kept], means[kept], noises, corrected)
        return estimate(terms)

    # Small systems can be in another regime, as when they alone leave an unstable state.
    options = [without(dropped) for dropped in range(max(len(h) - 2, 1))]
    best = options[np.argmin([o.expected_error(counts) * _DROP**k for k, o in enumerate(options)])]
    if correction == "known":
        return best, best
    free = np.array([(h / h[-1]) ** p for p in _POWERS[: min(len(h) - 1, 2)]])
    cautious = estimate(best.terms + _FREE**2 * (means[-1] @ means[-1]) * free.T @ free)
    if correction == "fitted":  # That fit has the cautious estimate's noise, in one direction.
        best = best._replace(model_error=math.sqrt(best.model_error**2 + cautious.noise_along))
    return best, cautious


def _vanishing_terms(sizes: Array, h: Array, means: Array, noises: Array, corrected: bool) -> Array:
    """The posterior mean of their covariance between sizes, given the sizes' differences."""
    shapes = np.array([*(np.outer(h**p, h**p) for p in _POWERS), np.diag(sizes**-2.0)])
    contrasts = np.diff(np.eye(len(sizes)), axis=0)
    seen = contrasts @ means @ (contrasts @ means).T
    noise, unit = contrasts * noises @ contrasts.T, contrasts @ shapes @ contrasts.T
    total = max(np.trace(seen), np.trace(noise))
    if not total:
        return np.zeros(shapes.shape[1:])
    squares = _SHARES**2 * total / np.einsum("pii->p", unit)
    squares[:, 0] *= _LEFT_BY_CORRECTION**2 if corrected else 1
    models = np.einsum("gp,pij->gij", squares, unit) + noise
    misfit = np.einsum("gij,ji->g", np.linalg.inv(models), seen) + np.linalg.slogdet(models)[1]
    posterior = np.exp(-_FREEDOM / 2 * (misfit - misfit.min()))
    return np.einsum("g,gp,pij->ij", posterior / posterior.sum(), squares, shapes)


def _weights(covariance: Array) -> Array:
    """The weights of sum 1 that minimise wᵀ·covariance·w."""
    ones = np.ones(len(covariance))
    ridge = 1e-13 * np.trace(covariance) or 1  # Runs without noise can make it singular.
    weights = np.linalg.solve(covariance + ridge * np.diag(ones), ones)
    return weights / weights.sum()
