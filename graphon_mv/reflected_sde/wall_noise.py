"""What is known of g on the walls, which spares most calls of it there."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from graphon_mv.native.compiling import inlined
from graphon_mv.reflected_sde.state_dependent_noise import Coefficient
from graphon_mv.reflected_sde.walls import Box, rounding

#: On every wall g is 0; or it is close to g within a step's reach; or it has to be called.
SILENT, FLAT, UNKNOWN = range(3)
#: Flat noise changes by at most this share within three standard deviations of a step. On five
#: smooth g, freezing it then moved the mean at T = 1 by under 5e-4 from that with g(Y)·g(wall).
_FLATNESS = 0.125
#: A call on the walls costs about three steps, so one in this many adds 5%.
_STEPS_PER_CALL = 64
#: A probe moves about this many paths. All would be slow, as torch takes ten times as long for √0.
_PROBED = 1000


class WallNoise:
    """Tells from step to step whether g is `SILENT`, `FLAT` or `UNKNOWN` on the walls.

    A probe of every wall makes a guess, and the calls of g that steps make there must bear it out.
    Between calls the paths keep watch, by `is_noisy_on` and `is_faint`. A flat g is called again
    now and then, and if it reads the time, it is watched on a wall in each step. A silent one need
    not be, since paths land exactly on such a wall. After a wrong guess g is called in every step,
    until the next probe, for which the wait doubles.
    """

    def __init__(self, box: Box, longest_step: float, reads_time: Callable[[Tensor], bool]) -> None:
        self._reads_time, self._some = reads_time, slice(None)
        #: States with ``_some`` paths on the lower or on the upper walls, and how many had noise.
        self.watched: list[tuple[Tensor, int]] = []
        self._box, self._root = box, math.sqrt(longest_step)
        self._guess, self._trusted = UNKNOWN, range(0)
        self._next_probe, self._wait = 0, 4
        #: Half the least noise that the last probe found on a wall.
        self.floor = 0.0

    def kind(self, step: int) -> int:
        """What the step with this number may assume."""
        return self._guess if step in self._trusted else UNKNOWN

    def watch(self, g: Coefficient, step: int) -> None:
        """No path would show that a wall has begun to absorb while the noise beside it stays."""
        probe, noisy = self.watched[step % len(self.watched)]
        if g(probe)[self._some].count_nonzero().item() != noisy:
            self._guess, self._trusted, self.watched = UNKNOWN, range(0), []

    def lets_freeze(self, here: Tensor, step: int) -> bool:
        """Whether g of the entries beside a wall may stand for g on it."""
        return self.kind(step) == FLAT and not is_faint(here, self.floor).any()

    def call(self, g: Coefficient, moved: Tensor, diffusion: Tensor, step: int) -> Tensor:
        """g with some entries ``moved`` onto their walls, which was ``diffusion`` before."""
        level = g(moved)
        if step in self._trusted:  # Then the paths have spoken against the guess.
            self._guess = UNKNOWN
        with torch.no_grad():
            if self._guess == UNKNOWN and step >= self._next_probe:
                self._probe(g, moved)
                self._next_probe, self._wait = step + self._wait, 2 * self._wait
            if self._guess == SILENT and not (self._box.on_wall(moved) & (level != 0)).any():
                self._trusted = range(step + 1, 2**62)
            elif self._guess == FLAT and _keeps_half(level, diffusion):
                self._trusted = range(step + 1, step + _STEPS_PER_CALL)
            else:
                self._guess, self._trusted = UNKNOWN, range(0)
        return level

    def _probe(self, g: Coefficient, y: Tensor) -> None:
        """Guess from g on the lower and the upper walls, and a step's reach inside them."""
        self._some = some = slice(None, None, len(y) // _PROBED | 1)
        lo, hi, self.watched = self._box.lo[some], self._box.hi[some], []

        def moved_to(points: Tensor) -> Tensor:
            probe = y.detach().clone()
            probe[some] = torch.where(points.isfinite(), points.clamp(lo, hi), y[some])
            return probe

        def noise_at(points: Tensor) -> Tensor:
            return g(moved_to(points))[some].where(points.isfinite(), 0.0)

        there = torch.stack([noise_at(lo), noise_at(hi)])
        size = there.abs()
        # The last two terms leave a wall that has no noise, to see if there is any beside it.
        walls, eps = torch.stack([lo, hi]), torch.finfo(y.dtype).eps
        reach = 3 * size * self._root + 0.001 * self._root + rounding(walls, eps)
        beside = zip((lo + reach[0], hi - reach[1]), there, _FLATNESS * size, strict=True)
        if all(((noise_at(at) - wall).abs() <= most).all() for at, wall, most in beside):
            self._guess, self.floor = FLAT, float(size.where(size > 0, math.inf).min()) / 2
            if self._reads_time(y):
                probes = [moved_to(wall) for wall in walls if wall.isfinite().any()]
                self.watched = [(probe, int(g(probe)[some].count_nonzero())) for probe in probes]
        elif not size.any():
            self._guess = SILENT


def _keeps_half(level: Tensor, diffusion: Tensor) -> bool:
    if torch.equal(level, diffusion):  # Additive noise is spared the arithmetic.
        return True
    return bool(level.abs().sub_(diffusion.abs(), alpha=0.5).min() >= 0)


@inlined
def is_noisy_on(wall: Tensor, x: Tensor, here: Tensor) -> Tensor:
    """Whether ``x``, where g is ``here``, shows that its wall is not silent."""
    return (x == wall) & (here != 0)


@inlined
def is_faint(here: Tensor, floor: float) -> Tensor:
    """Whether g has fallen so far that, beside a wall, it may no longer be flat."""
    return (here != 0) & (abs(here) < floor)
