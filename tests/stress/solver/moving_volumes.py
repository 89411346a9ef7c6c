"""Finite volumes that move with the mass, for small noise, and the ODE that they become at σ = 0.

The quantile zⱼ at a fixed level follows the ODE of the drift, corrected for the noise:

    dzⱼ/dt = b(zⱼ) - D·(pⱼ₊ - pⱼ₋)/mⱼ,

where mⱼ is its mass, and p± is the density in the gap on either side. A wall closes the last gap,
and D·p there is the rate of its local time. So a layer at a wall is resolved however thin it is.
D must not depend on the entry.
"""

import numpy as np
from numba import njit
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr, ndtri

from stress.solver.model import added_drift, smooth_slope


class MovingVolumes:
    """The positions of quantiles whose levels crowd towards 0 and 1."""

    sizes = 8, 16, 32, 64, 128, 256
    #: An atom starts this wide, as a share of the box, since a gap cannot be 0.
    floor = 3e-8

    def __init__(self, case, size):
        self.box, self.terms = tuple(map(float, case.box)), case.energy.smooth_terms()
        self.kink = tuple(map(float, case.energy.kink))
        levels = np.sin(np.linspace(0, np.pi / 2, 2 * size + 1)) ** 2
        self.levels, self.masses = levels[1::2], np.diff(levels[::2])
        self.between = np.diff(self.levels, prepend=0, append=1)

    def start(self, values):
        (lo, hi), half = self.box, self.floor * (self.box[1] - self.box[0]) / 2
        z = values.clip(lo + half, hi - half)[:, None] + half * (2 * self.levels - 1)
        return np.pad(z, ((0, 0), (0, 2)))

    def implicit(self, known, guess, force, diffusion, added, tau):
        model = self.masses, self.between, self.terms, self.kink, self.box
        return _implicit(known, guess, force, diffusion, added, tau, *model)

    def mean(self, state):
        return state[:, :-2] @ self.masses

    def expect(self, state, function):
        return function(state[:, :-2]) @ self.masses

    def distance(self, change):
        return np.abs(change[:, :-2]) @ self.masses

    def below(self, state, edges):
        """The probability below each of ``edges``, from normal scores that go on linearly."""
        scores, found = ndtri(self.levels), []
        for z in state[:, :-2]:
            slopes = np.diff(scores)[[0, -1]] / np.diff(z)[[0, -1]]
            within = edges.clip(z[0], z[-1])
            beyond = (edges - within) * np.where(edges < z[0], *slopes)
            is_near = (np.abs(beyond) < 9).any()  # Else the tails decide, and they are 0.
            found.append(ndtr(beyond + (PchipInterpolator(z, scores)(within) if is_near else 0)))
        return np.array(found)


class Points(MovingVolumes):
    """The projected ODE of each atom. A new size only tightens the time steps."""

    sizes = 1, 2, 3, 4
    floor = 1e-9

    def __init__(self, case, size):
        super().__init__(case, 1)

    def start(self, values):
        return np.pad(values[:, None], ((0, 0), (0, 2)))

    def implicit(self, known, guess, force, diffusion, added, tau):
        return _projected(known, guess, force, added, tau, self.terms, self.kink, self.box)


@njit(cache=True, error_model="numpy")
def _resistance(terms, added, box, z):
    """V′ - b without the jump, and its derivative."""
    (slope, curvature), (drift, change) = smooth_slope(terms, z), added_drift(added, box, z)
    return slope - drift, curvature - change


@njit(cache=True, error_model="numpy")
def _implicit(known, guess, force, diffusions, added, tau, masses, between, terms, kink, box):
    """Newton's method, damped so that no gap closes. A row that does not converge is NaN."""
    n, (lo, hi), (strength, corner) = len(masses), box, kink
    state, z, move = np.empty_like(known), np.empty(n + 2), np.zeros(n + 2)
    pressure, spring = np.empty(n + 1), np.empty(n + 1)
    residual, diagonal, ratio = np.empty(n), np.empty(n), np.empty(n)
    for row, diffusion in enumerate(diffusions):
        # A kink inside the box is rounded over a part of its layer that shrinks with the volumes.
        rounding = 2 * diffusion / (abs(strength) * n) if strength and lo < corner < hi else 0.0
        z[0], z[1:-1], z[-1] = lo, guess[row, :n], hi
        state[row], descent, length = np.nan, np.inf, 0.0
        for _ in range(200):
            for j in range(n + 1):
                inverse = 1 / (z[j + 1] - z[j])
                pressure[j] = diffusion * between[j] * inverse
                spring[j] = pressure[j] * inverse
            uphill = 0.0
            for j in range(n):
                slope, curvature = _resistance(terms, added[row], box, z[j + 1])
                if strength:
                    radius = np.sqrt((z[j + 1] - corner) ** 2 + rounding**2)
                    slope += strength * (z[j + 1] - corner) / radius
                    curvature += strength * rounding**2 / radius**3
                speed = (z[j + 1] - known[row, j]) / tau + force[row] + slope
                residual[j] = masses[j] * speed + pressure[j + 1] - pressure[j]
                diagonal[j] = masses[j] * max(1 / tau + curvature, 0.1 / tau)
                uphill += residual[j] * move[j + 1]
            if rounding and uphill > descent / 2 and length > 1e-6:  # It went past the minimum.
                length /= 2
                z -= length * move
                continue

            kept = 1.0
            for j in range(n):
                kept = diagonal[j] + spring[j] * kept
                inverse = 1 / (kept + spring[j + 1])
                move[j + 1] = (spring[j] * move[j] - residual[j]) * inverse
                kept, ratio[j] = kept * inverse, spring[j + 1] * inverse
            descent = 0.0
            for j in range(n - 1, -1, -1):
                move[j + 1] += ratio[j] * move[j + 2]
                descent -= residual[j] * move[j + 1]

            length, done = 1.0, True
            for j in range(n + 1):
                gap, opening = z[j + 1] - z[j], move[j + 1] - move[j]
                if opening < -0.9 * gap:
                    length = min(length, -0.9 * gap / opening)
                reach = min(1e-3 * (hi - lo), abs(z[j] - corner) + rounding if rounding else np.inf)
                done &= abs(opening) < 1e-3 * gap + 1e-15 and abs(move[j]) < 1e-3 * reach
            for j in range(1, n + 1):
                z[j] += length * move[j]
            if done and length == 1:
                state[row, :n] = z[1:-1]
                state[row, n] = known[row, n] + tau * (pressure[0] - spring[0] * move[1])
                state[row, n + 1] = known[row, n + 1] + tau * (pressure[n] + spring[n] * move[n])
                break
        if np.isnan(state[row, 0]):
            state[:] = np.nan
            break
    return state


@njit(cache=True, error_model="numpy")
def _projected(known, guess, force, added, tau, terms, kink, box):
    """Newton's method on the side of the kink where the root is, stopped at the walls.

    An atom that the last stage left on a wall or on the kink stays while the drift holds it there.
    Otherwise the method's negative weights would lift it off again.
    """
    state, (strength, corner) = known.copy(), kink
    for row in range(len(known)):
        (lo, hi), side, target = box, 1.0 if corner <= box[0] else -1.0, known[row, 0]
        z = guess[row, 0]
        if strength and lo < corner < hi:
            drift = -force[row] - _resistance(terms, added[row], box, corner)[0]
            pull = drift + (target - corner) / tau
            if abs(pull) <= strength or (z == corner and abs(drift) <= strength):
                state[row, 0] = corner
                continue
            lo, hi, side = (corner, hi, 1.0) if pull > 0 else (lo, corner, -1.0)
        z, state[row, 0] = min(max(z, lo), hi), np.nan
        for _ in range(50):
            slope, curvature = _resistance(terms, added[row], box, z)
            drift, before = -force[row] - slope - side * strength, z
            push = z - target - tau * drift
            if not ((z == box[0] and drift < 0) or (z == box[1] and drift > 0)):
                z = min(max(z - push / max(1 + tau * curvature, 0.1), lo), hi)
            if abs(z - before) < 1e-14 * (box[1] - box[0]):
                state[row, 0] = z
                state[row, 1] += push * (z == box[0])
                state[row, 2] -= push * (z == box[1])
                break
    return state
