"""Finite volumes on a fixed grid, for noise that is not small beside the drift.

Each discretisation holds one row for each atom of the start. The last two columns are the local
times. ``implicit`` solves state = known + τ·rate(state), and ``distance`` is Wasserstein's.
"""

from itertools import pairwise

import numpy as np
from numba import njit
from scipy.interpolate import CubicSpline


class FixedVolumes:
    """The mass around each node of a grid that crowds towards the walls and a kink."""

    sizes = 32, 64, 128, 256, 512, 1024
    floor = 1e-10

    def __init__(self, case, size):
        (lo, hi), (strength, kink) = case.box, case.energy.kink
        cuts = [lo, kink, hi] if strength and lo < kink < hi else [lo, hi]
        crowded = np.sin(np.linspace(0, np.pi / 2, size + 1)[1:]) ** 2
        self.nodes = np.concatenate([[lo], *(a + (b - a) * crowded for a, b in pairwise(cuts))])
        self.faces = np.concatenate([[lo], (self.nodes[1:] + self.nodes[:-1]) / 2, [hi]])
        self.gaps, self.volumes = np.diff(self.nodes), np.diff(self.faces)
        self.slopes, self.cuts = case.energy.slope(self.faces[1:-1]), np.arange(len(cuts)) * size

    def start(self, values):
        """Each atom is shared among four nodes on its side of a kink, which keeps three moments."""
        state = np.zeros((len(values), len(self.nodes) + 2))
        left = (np.searchsorted(self.nodes, values) - 1).clip(0, len(self.nodes) - 2)
        side = left // self.cuts[1]
        near = (left - 1).clip(self.cuts[side], self.cuts[side + 1] - 3)[:, None] + np.arange(4)
        z = self.nodes[near]
        for k in range(4):
            others = np.delete(z, k, axis=1)
            weight = ((values[:, None] - others) / (z[:, [k]] - others)).prod(axis=1)
            state[np.arange(len(values)), near[:, k]] = weight
        return state

    def implicit(self, known, guess, force, diffusion, tau):
        return _implicit(known, force, diffusion, tau, self.slopes, self.gaps, self.volumes)

    def mean(self, state):
        return state[:, :-2] @ self.nodes

    def expect(self, state, function):
        return (state[:, :-2] * function(self.nodes[None])).sum(axis=1)

    def distance(self, change):
        return np.abs(change[:, :-3].cumsum(axis=1)) @ self.gaps

    def below(self, state, edges):
        """The probability below each of ``edges``."""
        masses = state[:, :-2]
        # The trapezoid rule's sums at the nodes have an error that is smooth between the cuts.
        density = masses / self.volumes
        steps = (density[:, 1:] + density[:, :-1]) / 2 * self.gaps
        totals = np.pad(steps.cumsum(axis=1), ((0, 0), (1, 0)))
        return sum(
            CubicSpline(self.nodes[a : b + 1], totals[:, a : b + 1] - totals[:, [a]], axis=1)(
                edges.clip(self.nodes[a], self.nodes[b])
            )
            for a, b in pairwise(self.cuts)
        )


@njit(cache=True, error_model="numpy")
def _implicit(known, force, diffusion, tau, slopes, gaps, volumes):
    """The flux from node j to j + 1 is b·(pⱼ + pⱼ₊₁)/2 - D·(pⱼ₊₁ - pⱼ)/gap. Thomas's algorithm."""
    rows, n = len(known), len(volumes)
    state, ratio = np.empty_like(known), np.empty(n)
    conductance = tau * diffusion / gaps
    for row in range(rows):
        p, rightward, leftward, previous, kept = state[row], 0.0, 0.0, 0.0, 0.0
        for j in range(n):
            # What the elimination leaves on the diagonal, written so that nothing cancels.
            kept = volumes[j] + leftward * kept
            previous = known[row, j] + rightward * previous
            rightward = leftward = 0.0
            if j < n - 1:
                carried = -tau * (force[row] + slopes[j]) / 2
                rightward, leftward = conductance[j] + carried, conductance[j] - carried
            inverse = 1 / (kept + rightward)
            kept, previous = kept * inverse, previous * inverse
            p[j], ratio[j] = previous, leftward * inverse
        for j in range(n - 2, -1, -1):
            p[j] += ratio[j] * p[j + 1]
        p[n] = known[row, n] + tau * diffusion * p[0]
        p[n + 1] = known[row, n + 1] + tau * diffusion * p[n - 1]
        for j in range(n):
            p[j] *= volumes[j]
    return state
