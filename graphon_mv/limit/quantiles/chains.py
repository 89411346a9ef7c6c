"""A law as a *chain*: quantiles in order, each with a mass, and the gaps between them."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from graphon_mv.checks import Array

#: An atom of the start is spread over this share of the box, and has at least this mass.
_FIRST_WIDTH, _LEAST_MASS = 1e-10, 1e-14


class Chains(NamedTuple):
    """The laws of all classes, each in a row."""

    places: Array
    #: They are kept beside the places, since a layer's gaps can be below the places' rounding.
    gaps: Array
    masses: Array
    gap_masses: Array


def spread(
    values: Array, weights: Array, count: int, tail: float, box: tuple[float, float]
) -> Chains:
    """Each of the sorted atoms as ``count`` quantiles that all but touch.

    Their normal scores are evenly spaced, and the outermost have the mass ``tail`` beyond them.
    """
    scores = np.linspace(ndtri(tail), -ndtri(tail), 2 * count - 1)
    own, between = (np.diff(ndtr(scores[k::2]), prepend=0, append=1) for k in (1, 0))
    weights, size = np.maximum(weights, _LEAST_MASS)[..., None], values.shape[1] * count
    masses = (weights * own).reshape(-1, size)
    gap_masses = np.pad((weights * between[1:]).reshape(-1, size), ((0, 0), (1, 0)))
    gap_masses[:, :-1:count] += weights[..., 0] * between[0]
    lo, hi = box
    gaps = np.diff(values.repeat(count, axis=1), prepend=lo, append=hi) * (1 - _FIRST_WIDTH)
    gaps += _FIRST_WIDTH * (hi - lo) / (size + 1)
    return Chains(lo + gaps[:, :-1].cumsum(axis=1), gaps, masses, gap_masses)


def masses_between(chains: Chains, edges: Array) -> Array:
    """The probabilities of bins that fill the box. Between quantiles the normal score is linear."""
    scores = ndtri(chains.gap_masses[:, :-1].cumsum(axis=1).clip(max=1 - 1e-16))
    rows = zip(chains.places, scores, strict=True)
    below = ndtr([np.interp(edges[1:-1], *row, left=-np.inf, right=np.inf) for row in rows])
    return np.diff(below, prepend=0, append=1)
