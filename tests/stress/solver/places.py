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


def at_labels(start, labels, widths=None, most=16):
    """Pairs of ``labels``, or of ``most`` of them drawn evenly, for a function start.

    With ``widths`` the labels stand for cells, and one that a jump crosses is averaged.
    """
    labels, size = np.asarray(labels, dtype=float), len(labels)
    strata = np.array_split(np.arange(size), min(most, size))
    rng = np.random.default_rng(size)
    chosen = np.array([rng.choice(stratum) for stratum in strata])
    stands_for = np.array([len(stratum) for stratum in strata])
    a, b = np.triu_indices(len(chosen))
    rows, columns = chosen[a], chosen[b]

    atoms = []
    edges = None if widths is None else np.concatenate([[0], np.cumsum(widths)])
    for place, (i, j) in enumerate(zip(rows, columns, strict=True)):
        parts = [] if edges is None else _parts(start, edges[i : i + 2], edges[j : j + 2])
        if len(parts) < 2:
            x, y = labels[[i]], labels[[j]]
            shares = branches(start, start.fold(x), start.fold(y))[1][:, 0]
            parts = [(x[0], y[0], branch, share) for branch, share in enumerate(shares) if share]
        atoms += [(place, *part) for part in parts]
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


def _parts(start, across, down):
    """The centroid, branch and share of each part into which the start's jumps cut a cell."""
    if start.region is None and not start.jumps:
        return []
    x, y = (a + (b - a) * u for (a, b), u in zip((across, down), _LATTICE, strict=True))
    inside = start.region(x, y) if start.region else np.zeros(len(x), dtype=bool)
    row, column = np.searchsorted(start.jumps, x), np.searchsorted(start.jumps, y)
    part = 2 * (row * (len(start.jumps) + 1) + column) + inside
    masks = [part == key for key in np.flatnonzero(np.bincount(part))]
    return [(x[m].mean(), y[m].mean(), int(inside[m][0]), m.mean()) for m in masks]
