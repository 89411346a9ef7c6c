"""Growth rates by brute force: every eigenvalue of finite volumes on a whole grid of labels."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment


def growth_rates(drift, sigma, gamma, box, volumes=16):
    """Γ at the rest nearest to the matrix ``gamma``, and the rates there by falling real part.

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
    rest = np.tensordot(weights, [each for each, _ in levels], 1)
    doubts, order = np.abs(rates - (16 * nearest[2] - 9 * nearest[1]) / 7), np.argsort(-rates.real)
    return rest, rates[order], doubts[order]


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

    def rate(below, is_held):
        masses = masses_of(below)

        def mean_of(f):
            is_gamma = torch.equal(f(centres), centres)
            return gamma if is_held and is_gamma else (f(centres) * masses).sum(dim=0)

        spread = (sigma(centres, mean_of) ** 2 / 2 * masses).diff(dim=0) / h
        flux = drift(edges[1:-1], mean_of) * (masses[1:] + masses[:-1]) / 2 - spread
        return (-flux / h)[:, rows, columns].flatten()

    below = torch.arange(1, volumes).double().repeat_interleave(len(rows)) / volumes
    for is_held in [True] * 4 + [False] * 30:  # First the laws at rest while Γ is held.
        jacobian = torch.func.jacrev(rate)(below, is_held)
        step = torch.linalg.solve(jacobian, rate(below, is_held))
        below = below - step
        if not is_held and step.abs().max() < 1e-9:
            break
    rates = torch.linalg.eigvals(jacobian).numpy()
    return (centres * masses_of(below)).sum(dim=0).numpy(), rates[np.argsort(-rates.real)]
