"""Finite volumes on a fixed grid, for noise that is not small beside the drift.

Each discretisation holds one row for each atom of the start. The last two columns are the local
times. ``implicit`` solves state = known + τ·rate(state), and ``distance`` is Wasserstein's.
"""

from itertools import pairwise

import numpy as np
from numba import njit
from scipy.interpolate import CubicSpline

from stress.solver.model import added_drift


class FixedVolumes:
    """The mass around each node of a grid that crowds towards the walls and a kink."""

    sizes = 32, 64, 128, 256, 512, 1024
    floor = 1e-10

    def __init__(self, case, size):
        lo, hi = self.box = tuple(map(float, case.box))
        cuts = [lo, case.corner, hi] if lo < case.corner < hi else [lo, hi]
        crowded = np.sin(np.linspace(0, np.pi / 2, size + 1)[1:]) ** 2
        self.nodes = np.concatenate([[lo], *(a + (b - a) * crowded for a, b in pairwise(cuts))])
        self.faces = np.concatenate([[lo], (self.nodes[1:] + self.nodes[:-1]) / 2, [hi]])
        self.gaps, self.volumes = np.diff(self.nodes), np.diff(self.faces)
        self.cuts = np.arange(len(cuts)) * size
        self.profile = np.ones(len(self.nodes))
        self.profile *= case.profile(np.append((self.nodes[:-1] - lo) / (hi - lo), 1)) ** 2
        self.slopes = case.energy.slope(self.faces)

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

    def implicit(self, known, guess, force, diffusion, added, tau):
        grid = self.slopes, self.profile, self.faces, self.gaps, self.volumes, self.box
        return _implicit(known, force, diffusion, added, tau, *grid)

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
def _implicit(known, force, diffusion, added, tau, slopes, profile, faces, gaps, volumes, box):
    """The flux from node j to j + 1 is b·(pⱼ + pⱼ₊₁)/2 - ((Dp)ⱼ₊₁ - (Dp)ⱼ)/gap. Thomas's algorithm.

    Read backwards this is a central difference for E φ(X), which stays smooth where D vanishes on
    a wall. So moments converge at order 2 even if the density is singular there, or has an atom.
    Such a wall's node moves by the drift alone, or is held by the local time.
    """
    rows, n = len(known), len(volumes)
    state, ratio, drift = np.empty_like(known), np.empty(n), np.empty(n + 1)
    conductance, is_gradient = tau / gaps, not added.any()
    for row in range(rows):
        for j in range(n + 1):
            b = 0.0 if is_gradient else added_drift(added[row], box, faces[j])[0]
            drift[j] = tau * (b - force[row] - slopes[j]) / 2
        p, rightward, leftward, previous, kept = state[row], 0.0, 0.0, 0.0, 0.0
        for j in range(n):
            # What the elimination leaves on the diagonal, written so that nothing cancels.
            kept = volumes[j] + leftward * kept
            previous = known[row, j] + rightward * previous
            rightward = leftward = 0.0
            if j < n - 1:
                rightward = conductance[j] * diffusion[row] * profile[j] + drift[j + 1]
                leftward = conductance[j] * diffusion[row] * profile[j + 1] - drift[j + 1]
                if j == 0 and not profile[0]:
                    rightward = max(drift[0], 0)
                if j == n - 2 and not profile[-1]:
                    leftward = max(-drift[n], 0)
            inverse = 1 / (kept + rightward)
            kept, previous = kept * inverse, previous * inverse
            p[j], ratio[j] = previous, leftward * inverse
        for j in range(n - 2, -1, -1):
            p[j] += ratio[j] * p[j + 1]
        for column, wall, outwards in (n, 0, -drift[0]), (n + 1, n - 1, drift[n]):
            push = tau * diffusion[row] * profile[wall]
            push = push if profile[wall] else 2 * max(outwards, 0) * volumes[wall]
            p[column] = known[row, column] + push * p[wall]
        for j in range(n):
            p[j] *= volumes[j]
    return state
