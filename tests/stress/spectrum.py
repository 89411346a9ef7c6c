"""Growth rates by brute force: every eigenvalue of finite volumes on a whole grid of labels."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment


def growth_rates(drift, sigma, gamma, box, volumes=16):
    """The push that holds each cell at the matrix ``gamma``, and the rates by falling real part.

    The push is 0 at rest. With it a coarse grid has that state too, even at a fold.
    ``drift(x, mean_of)`` and ``sigma(x, mean_of)`` get x of shape (k, 1, 1), and ``mean_of(f)``
    gives the matrix of E f(X). Three grids are extrapolated. Last comes each rate's gap from the
    extrapolation of two, which is large where two rates collide.
    """
    levels = [_solve(drift, sigma, gamma, box, volumes * k // 2) for k in (2, 3, 4)]
    weights = np.linalg.inv(np.vander(np.array([2.0, 3, 4]) ** -2))[-1]
    finest = levels[-1][1][: 4 * np.size(gamma)]
    gaps = [np.abs(finest[:, None] - rates[: len(finest) + 4]) ** 2 for _, rates in levels]
    nearest = [
        each[1][linear_sum_assignment(gap)[1]] for each, gap in zip(levels, gaps, strict=True)
    ]
    rates = weights @ np.array(nearest)
    push = np.tensordot(weights, [each for each, _ in levels], 1)
    doubts, order = np.abs(rates - (16 * nearest[2] - 9 * nearest[1]) / 7), np.argsort(-rates.real)
    return push, rates[order], doubts[order]


def _solve(drift, sigma, gamma, box, volumes):
    gamma = torch.tensor(np.array(gamma))
    rows, columns = np.triu_indices(len(gamma))
    index = np.empty(gamma.shape, dtype=int)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    edges = torch.linspace(*box, volumes + 1, dtype=torch.float64)[:, None, None]
    centres, h = (edges[1:] + edges[:-1]) / 2, (box[1] - box[0]) / volumes

    def masses_of(below):
        """The unknowns are the distribution function at the inner edges, so mass is conserved."""
        below = below.view(volumes - 1, -1)[:, index]
        return below.diff(dim=0, prepend=0 * below[:1], append=0 * below[:1] + 1)

    def equations(unknowns):
        below, push = unknowns.split([size, len(rows)])
        masses = masses_of(below)

        def mean_of(f):
            return (f(centres) * masses).sum(dim=0)

        spread = (sigma(centres, mean_of) ** 2 / 2 * masses).diff(dim=0) / h
        flux = (drift(edges[1:-1], mean_of) + push[index]) * (masses[1:] + masses[:-1]) / 2 - spread
        misses = mean_of(lambda x: x) - gamma
        return torch.cat([(-flux / h)[:, rows, columns].flatten(), misses[rows, columns]])

    size, uniform = (volumes - 1) * len(rows), torch.arange(1, volumes).double() / volumes
    unknowns = torch.cat([uniform.repeat_interleave(len(rows)), gamma.new_zeros(len(rows))])
    for _ in range(30):
        jacobian = torch.func.jacrev(equations)(unknowns)
        step = torch.linalg.solve(jacobian, equations(unknowns))
        unknowns = unknowns - step
        if step.abs().max() < 1e-9:
            break
    rates = torch.linalg.eigvals(jacobian[:size, :size]).numpy()
    return unknowns[size:].numpy(), rates[np.argsort(-rates.real)]
