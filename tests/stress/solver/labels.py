"""The integrals over labels: which atoms are followed, and the force on each.

A start is a mixture of *branches*: the 0 and the 1 of a Bernoulli start, or the two sides of a
jump along a curve. Each branch is followed at every pair of nodes, whatever its share is there.
Its mean is then continuous in the labels, so it can be interpolated, and the jump integrated
exactly. *Tracers* are further atoms that feel the force and do not act on it.
"""

from itertools import pairwise

import numpy as np
from scipy.interpolate import BarycentricInterpolator
from scipy.special import roots_legendre

from stress.solver.model import Blocks


class Labels:
    """Atoms at pairs of nodes, branch by branch, and then one for each of ``tracers``.

    Parameters
    ----------
    size : int
        About how many nodes a function start gets.
    tracers : (x, y, branch), each of shape (tracers,)
    """

    def __init__(self, case, size, tracers):
        start, self.case = case.start, case
        if isinstance(start, Blocks):
            self.weights = self.fine_weights = np.array(start.widths)
            self.to_rows = self.to_fine = np.eye(len(self.weights))
            values, self.shares = mixture(np.array(start.values, dtype=float), start.bernoulli)
            where, branch = np.zeros((2, 0), dtype=int), np.zeros(0, dtype=int)
        else:
            cuts = np.unique([0, 1, *start.jumps, *start.panels])
            counts = [round(size * max(length, 0.2)) for length in np.diff(cuts)]
            nodes, self.weights = _gauss(cuts, counts)
            extra, where = np.unique(start.fold(np.concatenate(tracers[:2])), return_inverse=True)
            where, branch = len(nodes) + where.reshape(2, -1), tracers[2]
            rows, fine, self.fine_weights = np.concatenate([nodes, extra]), nodes, self.weights
            if start.region:
                ends = np.unique(np.concatenate([cuts, np.ravel(start.crossings(rows)).clip(0, 1)]))
                ends = np.union1d(ends, nodes)
                fine, self.fine_weights = _gauss(ends, [2] * (len(ends) - 1))
            self.to_rows, self.to_fine = (_interpolation(cuts, nodes, z) for z in (rows, fine))
            values = branches(start, rows[:, None], rows)[0]
            self.shares = branches(start, rows[:, None], fine)[1]

        self.size = m = len(self.weights)
        (i, j), count = np.triu_indices(m), len(values)
        self.index = np.empty((count, m, m), dtype=int)
        self.index[:, i, j] = self.index[:, j, i] = np.arange(count * len(i)).reshape(count, -1)
        self.i, self.j = np.hstack([np.tile([i, j], count), where])
        self.values = values[np.append(np.arange(count).repeat(len(i)), branch), self.i, self.j]
        self.first_tracer = count * len(i)

    def kernel(self, means):
        """From the atoms' (..., atoms) to the mixture's (..., rows, fine nodes)."""
        each = self.to_rows @ means[..., self.index] @ self.to_fine.T
        return (self.shares * each).sum(axis=-3)

    def integral(self, kernel):
        return kernel[..., : self.size, :] @ self.fine_weights @ self.weights

    def fields(self, means):
        """What each atom feels of Γ, of shape (..., fields, atoms).

        That is the derivative of the motifs' part of R, and in a general case also G and d.
        """
        (e, _, t, _), degrees, square, cube = self.contractions(means)
        i, j = self.i, self.j
        pairs = degrees[..., i] + degrees[..., j], square[..., i, j], cube[..., i, j]
        fields = [self.case.energy.force(e[..., None], t[..., None], *pairs)]
        if self.case.is_general:
            lo, width, (degrees, square, _) = self.case.box[0], self.case.width, pairs
            fields += [(square - lo * degrees + lo**2) / width**2, (degrees / 2 - lo) / width]
        return np.stack(fields, axis=-2)

    def contractions(self, means):
        """The densities of edges, 2-stars, triangles and 4-cycles; the degrees; Γ∘Γ and Γ∘Γ∘Γ."""
        gamma, m, w = self.kernel(means), self.size, self.weights
        weighted = gamma * self.fine_weights
        degrees, square = weighted.sum(axis=-1), weighted @ gamma.mT
        # Γ∘Γ is continuous, so its values at the nodes stand for it.
        cube = weighted @ self.to_fine @ square[..., :m, :]
        d = degrees[..., :m]
        triangles = cube.diagonal(0, -2, -1)[..., :m] @ w
        densities = d @ w, d**2 @ w, triangles, square[..., :m, :m] ** 2 @ w @ w
        return densities, degrees, square, (cube + cube.mT) / 2


def mixture(values, bernoulli):
    """The value and the share of each branch."""
    if bernoulli:
        return np.stack([0 * values, 0 * values + 1]), np.stack([1 - values, values])
    return values[None], np.ones_like(values)[None]


def branches(start, x, y):
    """`mixture` for a function start, at folded labels."""
    x, y = np.broadcast_arrays(x, y)
    if start.region is None:
        return mixture(start.value(x, y), start.bernoulli)
    inside = start.region(x, y)
    return np.stack([start.value(x, y), start.inside(x, y)]), np.stack([~inside, inside]) * 1.0


def _gauss(cuts, counts):
    rules = [
        (a + (b - a) * (z + 1) / 2, (b - a) * w / 2)
        for (a, b), (z, w) in zip(pairwise(cuts), map(roots_legendre, counts), strict=True)
    ]
    return tuple(map(np.concatenate, zip(*rules, strict=True)))


def _interpolation(cuts, nodes, labels):
    """The matrix that takes values at the nodes to ``labels``, by a polynomial on each panel."""
    matrix = np.zeros((len(labels), len(nodes)))
    of_node, of_label = (np.searchsorted(cuts[1:-1], z, side="right") for z in (nodes, labels))
    for panel in np.unique(of_label):
        own, asked = of_node == panel, of_label == panel
        basis = BarycentricInterpolator(nodes[own], np.eye(own.sum()), rng=0)
        matrix[np.ix_(asked, own)] = basis(labels[asked])
    return matrix
