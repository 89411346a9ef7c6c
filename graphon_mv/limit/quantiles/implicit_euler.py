"""One implicit Euler step of the quantiles x₁ < … < xₙ of a law in a box.

With D = σ²/2, the quantile of mass mⱼ moves by

    mⱼ·dxⱼ/dt = mⱼ·b(xⱼ) + Pⱼ₋ - Pⱼ₊,        P = D·(the mass in a gap)/(the gap's length),

where the *pressure* P is D times the density. The walls close the outer gaps, whose pressures are
the rates of the local times. A step of length τ minimises a convex energy if τ·b′ < 1: it is the
scheme of Jordan, Kinderlehrer and Otto.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.limit.quantiles.chains import Chains
from graphon_mv.native.compiling import inlined, interpreted_at_first

#: A gap that opens from the thinnest layer doubles in each iteration, and each quantile that meets
#: a wall or a kink takes a few.
_MOST_ITERATIONS = 500
#: The last move changes no gap by more than this share, so it leaves about the square of that.
_SETTLED = 1e-4
#: The rows of the working space.
_SPRINGS, _FORCES, _STIFFNESS, _MOVES, _OPENINGS, _YIELDING = range(6)


class Coefficients(NamedTuple):
    """In each class, D, and b = ``uniform`` + the broken line through ``profile`` on ``grid``."""

    diffusion: Array
    uniform: Array
    #: A row for each class, or one for all.
    profile: Array
    grid: Array


def implicit_euler(
    start: Array, tau: float, chains: Chains, coefficients: Coefficients
) -> tuple[Array, Array, Array] | None:
    """Move ``chains``, which are the first guess, to where a step τ from ``start`` ends.

    It gives the pressures on the two walls, and how the mean and the local times answer a further
    uniform drift. It gives None if Newton's method fails.
    """
    found, space = np.empty((len(start), 4)), np.zeros((6, start.shape[1] + 1))
    if not _solve_all(start, tau, chains, coefficients, found, space):
        return None
    return found[:, :2], found[:, 2], found[:, 3]


@partial(interpreted_at_first, price=2.3, each=2.5e-5)  # Seconds, as measured.
def _solve_all(
    start: Array, tau: float, chains: Chains, coefficients: Coefficients, found: Array, space: Array
) -> bool:
    for row in range(len(start)):
        if not _solve(row, start[row], tau, chains, coefficients, space):
            return False
        gaps, masses, springs = chains.gaps[row], chains.masses[row], space[_SPRINGS]
        for wall in 0, -1:
            found[row, -wall] = (
                coefficients.diffusion[row] * chains.gap_masses[row, wall] / gaps[wall]
            )
        for j in range(len(masses)):
            space[_FORCES, j] = masses[j]
        _respond(space)
        found[row, 2] = _dot(masses, space[_MOVES])
        found[row, 3] = tau * (
            springs[0] * space[_OPENINGS, 0] - springs[-1] * space[_OPENINGS, -1]
        )
    return True


@inlined
def _solve(
    row: int, start: Array, tau: float, chains: Chains, coefficients: Coefficients, space: Array
) -> bool:
    """Newton's method. A move leaves a tenth of every gap, and is halved if it overshoots."""
    places, gaps = chains.places[row], chains.gaps[row]
    moves, openings = space[_MOVES], space[_OPENINGS]
    width, share, descent = coefficients.grid[-1] - coefficients.grid[0], 0.0, np.inf
    for _ in range(_MOST_ITERATIONS):
        _linearise(row, start, tau, chains, coefficients, space)
        if share > 1e-9 and _dot(space[_FORCES, :-1], moves) < -descent / 2:
            share /= 2
            _move(places, gaps, -share, space)
            continue
        _respond(space)
        share, descent, is_settled = 1.0, _dot(space[_FORCES, :-1], moves), True
        for j in range(len(gaps)):
            if share * openings[j] < -0.9 * gaps[j]:
                share = -0.9 * gaps[j] / openings[j]
            is_settled &= abs(openings[j]) < _SETTLED * gaps[j] and abs(moves[j]) < 1e-8 * width
        _move(places, gaps, share, space)
        if is_settled:
            return True
    return False


@inlined
def _linearise(
    row: int, start: Array, tau: float, chains: Chains, coefficients: Coefficients, space: Array
) -> None:
    """The net force on each quantile, its own stiffness, and the gaps' springs."""
    diffusion, uniform, profiles, grid = coefficients
    profile, k, behind = profiles[row % len(profiles)], 0, 0.0
    for j in range(len(start) + 1):
        ahead = diffusion[row] * chains.gap_masses[row, j] / chains.gaps[row, j]
        space[_SPRINGS, j] = ahead / chains.gaps[row, j]
        if j:
            x, mass = chains.places[row, j - 1], chains.masses[row, j - 1]
            k = _interval(grid, x, k)
            slope = (profile[k + 1] - profile[k]) / (grid[k + 1] - grid[k])
            drift = uniform[row] + profile[k] + slope * (x - grid[k])
            space[_FORCES, j - 1] = mass * (drift - (x - start[j - 1]) / tau) + (behind - ahead)
            space[_STIFFNESS, j - 1] = mass * (1 / tau - slope)
        behind = ahead


@inlined
def _respond(space: Array) -> None:
    """The moves and openings that balance the forces: a tridiagonal system.

    The springs span thirty orders of magnitude, so the elimination joins them in series, which
    subtracts nothing.
    """
    springs, moves, yielding = space[_SPRINGS], space[_MOVES], space[_YIELDING]
    count, to_wall, carried = len(springs) - 1, springs[0], 0.0
    for j in range(count):
        held = to_wall + space[_STIFFNESS, j]
        compliance = 1 / (held + springs[j + 1])
        moves[j], yielding[j] = (space[_FORCES, j] + carried) * compliance, held * compliance
        to_wall, carried = springs[j + 1] * yielding[j], springs[j + 1] * moves[j]
    for j in range(count - 1, -1, -1):
        space[_OPENINGS, j + 1] = yielding[j] * moves[j + 1] - moves[j]
        moves[j] += (1 - yielding[j]) * moves[j + 1]
    space[_OPENINGS, 0] = moves[0]


@inlined
def _move(places: Array, gaps: Array, share: float, space: Array) -> None:
    for j in range(len(places)):
        places[j] += share * space[_MOVES, j]
    for j in range(len(gaps)):
        gaps[j] += share * space[_OPENINGS, j]


@inlined
def _dot(shorter: Array, longer: Array) -> float:
    total = 0.0
    for j in range(len(shorter)):
        total += shorter[j] * longer[j]
    return total


@inlined
def _interval(grid: Array, x: float, first: int) -> int:
    """The interval of ``grid`` that holds x, from the ``first`` on, where it most often is."""
    if x < grid[first + 1]:
        return first
    return int(np.searchsorted(grid[1:-1], x, side="right"))
