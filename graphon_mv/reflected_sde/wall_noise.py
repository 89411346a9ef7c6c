"""What is known of g on the walls, which spares most calls of it there."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from graphon_mv.native.compiling import inlined
from graphon_mv.reflected_sde.state_dependent_noise import Coefficient
from graphon_mv.reflected_sde.walls import Box, rounding

#: A wall is *silent* if g is 0 on it, and *flat* if g is close to its value there within a step's
#: reach. The first bit of a kind is for silent lower walls, and the second for upper ones. Other
#: walls are flat, unless g has to be called on them.
FLAT, SILENT_BELOW, SILENT_ABOVE, SILENT, UNKNOWN = range(5)
#: Flat noise changes by at most this share within three standard deviations of a step. On five
#: smooth g, freezing it then moved the mean at T = 1 by under 5e-4 from that with g(Y)·g(wall).
_FLATNESS = 0.125
#: A call on the walls costs about three steps, so one in this many adds 5%.
_STEPS_PER_CALL = 64
#: A probe moves about this many paths. All would be slow, as torch takes ten times as long for √0.
_PROBED = 1000


class WallNoise:
    """Tells from step to step the kind of noise on the walls.

    A probe of every wall makes a guess, and the calls of g that steps make there must bear it out.
    Between calls the paths keep watch, by `assumed_noise`. On flat walls g is called again now
    and then, and if it reads the time, it is watched on one in each step. Silent walls need not
    be, since paths land exactly on them. After a wrong guess g is called in every step, until the
    next probe, for which the wait doubles.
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
            if self._guess != UNKNOWN and self._is_borne_out(moved, level, diffusion):
                last = 2**62 if self._guess == SILENT else step + _STEPS_PER_CALL
                self._trusted = range(step + 1, last)
            else:
                self._guess, self._trusted = UNKNOWN, range(0)
        return level

    def _is_borne_out(self, moved: Tensor, level: Tensor, diffusion: Tensor) -> bool:
        """Whether g is 0 on the silent walls, and has kept half its size on the flat ones."""
        for side, wall in (SILENT_BELOW, self._box.lo), (SILENT_ABOVE, self._box.hi):
            if self._guess & side:
                on_wall = moved == wall
                if (on_wall & level.bool()).any():
                    return False
                diffusion = diffusion.masked_fill(on_wall, 0)
        if self._guess == SILENT or torch.equal(level, diffusion):  # That spares the arithmetic.
            return True
        return bool(level.abs().sub_(diffusion.abs(), alpha=0.5).min() >= 0)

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
        flat = [bool(((noise_at(at) - wall).abs() <= most).all()) for at, wall, most in beside]
        silent = [not all(flat) and not side.any() for side in size]
        if not all(map(max, flat, silent)):
            return
        self._guess = silent[0] * SILENT_BELOW + silent[1] * SILENT_ABOVE
        self.floor = float(size.where(size > 0, math.inf).min()) / 2
        if self._guess != SILENT and self._reads_time(y):
            finite = [w for w, s in zip(walls, silent, strict=True) if w.isfinite().any() and not s]
            self.watched = [(at, int(g(at)[some].count_nonzero())) for at in map(moved_to, finite)]


@inlined
def assumed_noise(
    kind: int, x: Tensor, here: Tensor, wall: Tensor, lo: Tensor, floor: float
) -> tuple[Tensor, Tensor]:
    """What stands for g on the ``wall`` of ``x``, where g is ``here``, and if that belies it."""
    is_silent = torch.where(wall == lo, x * 0 + (kind & SILENT_BELOW), kind & SILENT_ABOVE) > 0
    is_wrong = (is_silent & (x == wall) & (here != 0)) | (~is_silent & is_faint(here, floor))
    return torch.where(is_silent, 0.0, here), is_wrong


@inlined
def is_faint(here: Tensor, floor: float) -> Tensor:
    """Whether g has fallen so far that, beside a wall, it may no longer be flat."""
    return (here != 0) & (abs(here) < floor)
