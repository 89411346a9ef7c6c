"""Kinks of the potential inside the box, where the drift jumps, and the particles that they catch.

Where the drift points at a kink from both sides, with speeds u from below and v from above, X
settles in a time σ²/min(u, v)² into the density ∝ exp(-2u(a - x)/σ²) below the kink a and
exp(-2v(x - a)/σ²) above it. With little noise that time is far too short to step through, and a
longer step would only throw the particles from side to side. So they are drawn from that law.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.pieces import singular_points
from graphon_mv.stepping.particle_schemes import BLUR

#: A step catches particles if it is this many settling times long. The law is then within e⁻² of
#: settled after one step, and particles that are already caught keep it exactly.
_SETTLING_TIMES = 4
#: Each kink costs about a fifth of a step. Further ones are resolved by short steps.
_MOST_KINKS = 8
#: A jump is measured between the two points that are this share of the box's width from it.
_SIDE = 1e-9


def thin_layers(kinks: Sequence[float], frozen: Frozen, pull_at: Callable[[Array], Array]) -> Array:
    """The layers that `additive_step` takes, of shape (kinks that catch, 3, rows).

    ``pull_at`` gives b·dt at some points, with a row for each row of particles.
    """
    if not kinks:
        return np.empty((0, 3, 0))
    pulls = pull_at(np.add.outer(kinks, [-BLUR, BLUR]).ravel())
    inwards = pulls.T.reshape(len(kinks), 2, -1) * [[1], [-1]]
    level = frozen.level().cpu().numpy()[:, 0]
    is_thin = inwards.min(axis=1, keepdims=True) > level * _SETTLING_TIMES**0.5
    layers = np.empty((len(kinks), 3, len(level)))
    layers[:, 0].T[:], layers[:, 1:] = kinks, level**2 / 2 / np.where(is_thin, inwards, np.nan)
    return layers[is_thin.any(axis=(1, 2))]


def find_kinks(start: Frozen, slopes: Array) -> list[float]:
    """The places in (0, 1) of the largest kinks at the ``start``, given φₖ′ on an even grid."""
    field, kinks = start.field, dict[float, float]()
    functions = [partial(start.slope, feature) for feature in field.entrywise]
    values = list(slopes[1:])
    if not field.drift.is_gradient:
        functions.append(partial(start.profile, "drift"))
        values.append(functions[-1](start.grid("drift")))
    for function, slope in zip(functions, values, strict=True):
        # Changes over two parts of the grid hold a whole jump, even one that lies on a node.
        changes, grid = np.abs(slope[2:] - slope[:-2]), np.linspace(0, 1, len(slope))
        own, around = changes[3:-3], changes[:-6] + changes[6:] + 1e-9 * np.abs(slope).max()
        candidates = np.flatnonzero(own > 4 * around)
        k = candidates[np.argsort(-own[candidates])][: 3 * _MOST_KINKS]
        if len(k):
            places = singular_points(function, grid[k + 2], grid[k + 6])
            jumps = np.abs(function(places + _SIDE) - function(places - _SIDE))
            # Other places are merely steep.
            kinks |= {round(place, 7): place for place in places[jumps > own[k] / 4].tolist()}
    return list(kinks.values())[:_MOST_KINKS]
