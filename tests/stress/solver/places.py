"""Where the answer is read: each place is a mixture of atoms, with a weight in the error's norm."""

from dataclasses import dataclass, field

import numpy as np

from stress.solver.labels import branches, mixture

#: A Fibonacci lattice on the unit square, by which a cell that a jump crosses is divided.
_LATTICE = (np.arange(10946) * np.array([[1], [6765]]) % 10946 + 0.5) / 10946


@dataclass(frozen=True)
class Places:
    """The entries ``[rows, columns]`` of a result.

    Attributes
    ----------
    mixing : array of shape (places, atoms)
    measures : array of shape (measures, places)
        The norm is the largest of the RMS values with these weights.
    tracers : (x, y, branch), each of shape (atoms,)
        The atoms, for a function start.
    """

    rows: np.ndarray
    columns: np.ndarray
    mixing: np.ndarray
    measures: np.ndarray
    tracers: tuple = field(default_factory=lambda: (np.zeros(0), np.zeros(0), np.zeros(0, int)))

    def norm(self, errors):
        """The size of errors of shape (time, places) or (time, places, bins), at each time."""
        squares = errors**2 if errors.ndim == 2 else (errors**2).mean(axis=2)
        return np.sqrt((squares @ self.measures.T).max(axis=1))


def on_blocks(start):
    """Every pair of a block start's own blocks."""
    i, j = np.triu_indices(len(start.widths))
    shares = mixture(np.array(start.values, dtype=float)[i, j], start.bernoulli)[1]
    return Places(i, j, np.hstack(list(map(np.diag, shares))), _measures(start.widths, i, j))


def at_labels(start, labels, widths=None, *, averaged=False):
    """Pairs of ``labels``, or of a few that are drawn evenly from them, for a function start.

    With ``widths`` the labels stand for cells. If those are ``averaged``, each holds the law over
    the whole cell, by four points in each of the parts into which the start's jumps cut it.
    """
    labels, size = np.asarray(labels, dtype=float), len(labels)
    strata = np.array_split(np.arange(size), min(10 if averaged else 16, size))
    rng = np.random.default_rng(size)
    chosen = np.array([rng.choice(stratum) for stratum in strata])
    stands_for = np.array([len(stratum) for stratum in strata])
    a, b = np.triu_indices(len(chosen))
    rows, columns = chosen[a], chosen[b]

    atoms = []
    for place, (i, j) in enumerate(zip(rows, columns, strict=True)):
        points = [(labels[i], labels[j], 1)]
        if averaged:
            edges = np.concatenate([[0], np.cumsum(widths)])
            points = _quadrature(start, edges[i : i + 2], edges[j : j + 2])
        for x, y, weight, *side in points:
            shares = branches(start, start.fold(x), start.fold(y))[1]
            shares = np.eye(2)[side[0]] if side and start.region else shares
            atoms += [(place, x, y, k, weight * share) for k, share in enumerate(shares) if share]
    place, x, y, branch, share = map(np.array, zip(*atoms, strict=True))
    mixing = np.zeros((len(rows), len(atoms)))
    mixing[place, np.arange(len(atoms))] = share

    measures = _measures(np.ones(size) if widths is None else widths, rows, columns)
    measures *= stands_for[a] * np.where(a == b, 1, stands_for[b])
    return Places(rows, columns, mixing, measures / measures.sum(1, keepdims=True), (x, y, branch))


def _measures(widths, i, j):
    """By area, and with all blocks counted alike."""
    sides = np.stack([widths, np.full(len(widths), 1 / len(widths))])
    return sides[:, i] * sides[:, j] * (2 - (i == j))


def _quadrature(start, across, down):
    """Points (x, y, weight, side of the curve) with the mean and the covariance of each part."""
    x, y = (a + (b - a) * u for (a, b), u in zip((across, down), _LATTICE, strict=True))
    inside = start.region(x, y) if start.region else np.zeros(len(x), dtype=bool)
    row, column = np.searchsorted(start.jumps, x), np.searchsorted(start.jumps, y)
    part = 2 * (row * (len(start.jumps) + 1) + column) + inside
    for key in np.flatnonzero(np.bincount(part)):
        own = part == key
        centre = np.array([x[own].mean(), y[own].mean()])
        covariance = np.cov(x[own], y[own], bias=True) + 1e-18 * np.eye(2)
        if own.all():  # Gauss's rule, whose labels the cells of a row share.
            centre, covariance = (
                np.mean([across, down], 1),
                np.diag(np.ptp([across, down], 1)) ** 2 / 12,
            )
        for corner in (-1, -1), (-1, 1), (1, -1), (1, 1):
            point = (centre + np.linalg.cholesky(covariance) @ corner).clip(0, 1)
            yield *point, own.mean() / 4, key % 2
