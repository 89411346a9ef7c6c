"""Particles for the law of X(0)."""

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.limit.mean_field import MeanField


def stratified_start(
    field: MeanField, shape: tuple[int, int, int], rng: np.random.Generator
) -> Array:
    """P particles at the levels (k + u)/P of their cell's law, with u random for each row.

    They come in the golden ratio's order, so that the first few are spread over the law too.
    The result broadcasts to ``shape``, which is (replicas, cells, particles).
    """
    replicas, cells, particles = shape
    values = field.start.atoms(2)[0]
    if values.shape[1] == 1:
        return values[None]
    start = np.empty(shape)
    order = ((np.arange(particles) * (5**0.5 - 1) / 2 + 0.5) % 1).argsort().argsort()
    for replica in range(replicas):
        levels = (order + rng.random((cells, 1))) / particles
        start[replica] = field.start.quantiles(levels)
    return start


def enough_for_rare_values(field: MeanField, particles: int, allowed: float) -> int:
    """Double ``particles`` until those values that they may miss hardly move the start's spread.

    A value that no replica draws shows in no error bar, but it can be most of the variance.
    ``allowed`` is the error in the standard deviation.
    """
    # The rare values of an averaged cell are slivers of it, which its error from the labels covers.
    if field.start.is_continuous or field.start.is_averaged:
        return particles
    values, weights = field.start.atoms(1)
    order = values.argsort(axis=1)
    values, weights = (np.take_along_axis(x, order, axis=1) for x in (values, weights.clip(0)))
    parts = weights * (values - (weights * values).sum(axis=1, keepdims=True)) ** 2
    tails = np.minimum(weights.cumsum(axis=1), weights[:, ::-1].cumsum(axis=1)[:, ::-1])
    std = np.sqrt(parts.sum(axis=1))
    while field.cells.norm(std - np.sqrt((parts * (tails * particles >= 1)).sum(axis=1))) > allowed:
        particles *= 2
    return particles
