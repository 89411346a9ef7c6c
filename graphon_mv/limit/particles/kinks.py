"""Kinks of the potential inside the box, where the drift jumps, and the particles that they catch.

Where the drift points at a kink from both sides, with speeds u from below and v from above, X
settles in a time σ²/min(u, v)² into the density ∝ exp(-2u(a - x)/σ²) below the kink a and
exp(-2v(x - a)/σ²) above it. With little noise that time is far too short to step through, and a
longer step would only throw the particles from side to side. So they are drawn from that law.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.particles.entrywise import SlopeTable
from graphon_mv.limit.particles.frozen import Frozen
from graphon_mv.limit.pieces import singular_points

#: A step catches particles if it is this many settling times long. The law is then within e⁻² of
#: settled after one step, and particles that are already caught keep it exactly.
_SETTLING_TIMES = 4
#: Each kink costs about a fifth of a step. Further ones are resolved by short steps.
_MOST_KINKS = 8
#: Within this share of the box's width, float32 cannot tell on which side of a kink X lies.
_BLUR = 1e-6
#: The slopes on the two sides of a kink are read this share of the box's width away from it.
_SIDE = 1e-9


@dataclass(frozen=True)
class Kink:
    """A ``place`` in [0, 1] where the drift jumps."""

    place: float

    def has_layer(self, frozen: Frozen, table: SlopeTable) -> bool:
        """Whether a row on the CPU has a thin layer. ``table`` can often rule that out cheaply."""
        speeds = table.inward_speeds(frozen.partials.numpy()[:, 0], self.place)
        is_possible = speeds * frozen.dt**0.5 > frozen.sigma.numpy()[0] * _SETTLING_TIMES**0.5 / 2
        return bool(is_possible.any()) and self._layer(frozen) is not None

    def _layer(self, frozen: Frozen) -> tuple[Tensor, Tensor, Tensor] | None:
        """b·dt towards the kink from below and from above, and which rows have a thin layer."""
        pulls = frozen.pull(frozen.gamma.new_tensor([self.place - _SIDE, self.place + _SIDE]))
        below, above = pulls[:, :1], -pulls[:, 1:]
        is_thin = torch.minimum(below, above) > frozen.level() * _SETTLING_TIMES**0.5
        return (below, above, is_thin) if is_thin.any() else None

    def catch(
        self, frozen: Frozen, x: Tensor, drifted: Tensor, ahead: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Which particles end the step in the kink's layer, and where. None if no row has one.

        Euler's step takes ``x`` to ``drifted`` without its noise, and to ``ahead`` with it.
        """
        if (layer := self._layer(frozen)) is None:
            return None
        below, above, level = (part.to(x.dtype) for part in (*layer[:2], frozen.level()))
        place, is_thin = self.place, layer[2]
        lowest, highest = torch.minimum(drifted, ahead), torch.maximum(drifted, ahead)
        caught = is_thin & (torch.minimum(lowest, x) <= place + _BLUR)
        caught &= torch.maximum(highest, x) >= place - _BLUR
        # Near a wall ``ahead`` no longer shows the noise.
        caught &= (lowest > place / 2) & (highest < (1 + place) / 2)
        # The step's own normal gives the quantile, which keeps the lattice's evenness.
        normal = ((ahead - drifted) / level).nan_to_num_().clamp_(-5, 5)
        rank, share = torch.special.ndtr(normal), above / (below + above)
        offset = torch.where(
            rank < share, (rank / share).log() / below, ((1 - share) / (1 - rank)).log() / above
        )
        return caught, offset * (level**2 / 2) + place


def find_kinks(start: Frozen, slopes: Array) -> list[Kink]:
    """The largest kinks inside the box at the ``start``, given every φₖ′ on an even grid of it."""
    field, kinks = start.field, dict[float, Kink]()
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
            kinks |= {round(place, 7): Kink(place) for place in places[jumps > own[k] / 4].tolist()}
    return list(kinks.values())[:_MOST_KINKS]
