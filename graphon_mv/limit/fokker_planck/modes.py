"""How many polynomials a density gets as a run goes on."""

import math

import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.fokker_planck.boundary_layers import MOST_FIRST_MODES, too_little_noise
from graphon_mv.limit.fokker_planck.legendre import basis_of
from graphon_mv.limit.fokker_planck.nodal import NodalValues, nodes_on_box, vanishes_at_walls

#: The numbers of modes on offer. They are few, so that their bases can be kept between calls.
_SIZES = (8, 12, 16, 20, 26, 32, 40, 50, 64, 80, 100, 128, 160, 200, 256, 320, 400, 512, 640)
#: Moments converge long before a sharp density does, so past this many modes its tail may be
#: larger, unless the density itself was asked for.
_AMPLE = 160
#: More elements than this make the matrices too large, and so many kinks are nearly smooth.
_MOST_CUTS = 12
#: A shorter element, on [-1, 1], would cost more digits in the basis than it gains.
_SHORTEST = 2e-4


class Modes:
    """The basis of a run. It follows the *tail*: each element's last two Legendre coefficients.

    Where D vanishes at a wall, or jumps, the density is singular. Its moments still converge, but
    not its coefficients, so then only the gap between runs with more and more modes tells.

    Parameters
    ----------
    spread
        ∫D dt up to the first time at which the density matters.
    peclet
        |b|/D for the part of the drift that depends on X.
    fewest
        A floor on the first modes.
    bins
        If there are any, the density itself must be resolved, at any cost.
    at
        The time and Γ at the start.
    """

    def __init__(
        self,
        classes: CellClasses,
        accuracy: float,
        level: int,
        spread: float,
        peclet: float,
        fewest: float,
        bins: int,
        at: tuple[float, Tensor],
    ) -> None:
        self._classes, self._level, self._sharp = classes, level, bins > 0
        self._cuts = element_cuts(classes)
        # Γ's error is far below the tail, which is that of the density.
        self._limit, self.most = 10 * accuracy, 0
        #: ∫D dt in the quietest class, and the tail that the start's atoms may leave after it.
        self._smoothing, self._roughness, self._ripples = 0.0, math.inf, 0.0
        #: Whether D has vanished at a wall, or jumps.
        self.is_singular = False
        if classes.problem.diffusion.depends_on_entry:
            x = nodes_on_box(classes, torch.tensor([-0.4, 0.3, -1, 1], dtype=torch.float64))
            levels = classes.sigma_at(at[0], x, at[1]).square()
            self.is_singular = bool(vanishes_at_walls(levels).any()) or classes.kinks.noise_jumps
            if not self.is_singular:  # The layers are as thin as D is small at the walls.
                peclet *= float((levels.mean(dim=1) / levels.amin(dim=1)).max().clamp(max=30))
        # Mode k of an atom falls like exp(-k²·spread). What the first basis misses never shows
        # in a tail, so a finer run starts with more.
        digits = -math.log(accuracy)
        wanted = math.sqrt(digits / spread) if spread > 0 else math.inf
        # A steep well carries the ringing of an atom's series to the local times. On a quartic well
        # that error fell like exp(-3.7·modes/√peclet).
        wanted = max(wanted, digits * max(min(len(classes.field.features), 2), peclet**0.5 / 3.7))
        if self.is_singular:  # As measured on Beta laws, for moments and for the first bin's edge.
            wanted = max(wanted, digits * max(1.6, 0.8 * bins**0.5))
        wanted *= 1 + level / 4
        affordable = MOST_FIRST_MODES if bins else _AMPLE if classes.count < 10_000 else 32
        # From the third on, runs share the largest size, so they would agree on a wrong density.
        # Up to this shortfall their gap was measured to match the error; at twice it, not a tenth.
        if bins and level > 1 and wanted > 3 * _SIZES[-1]:
            raise too_little_noise(f"the first density needs about {wanted:.0f} modes")
        modes = max(min(wanted, affordable * 1.6**level), fewest * 1.6**level)
        index = sum(size < modes for size in _SIZES[:-1])
        # Only the gap between runs tells the error there, so no rounding may narrow it.
        self._stretch = min(modes / _SIZES[index], 1 + level / 4) if self.is_singular else None
        self._use(index, at[0])
        #: Whether the start's atoms will still be too sharp for the basis when they are read.
        self.falls_short = self.basis.modes < wanted

    @property
    def allowed_tail(self) -> float:
        """The tail past which the basis must grow."""
        if self.is_singular:  # Twice the tail of an atom on a wall, which no law exceeds.
            return 2 * float((self.basis.at_walls.T @ self.to_tails[:-2]).norm())
        is_ample = self.basis.modes >= _AMPLE and not self._sharp
        return (math.sqrt(self._limit) / 10 if is_ample else self._limit) + self._roughness

    def change_after(self, smoothing: float, ripples: float, tail: float, lower_tail: float) -> int:
        """1, 0 or -1 sizes, after a step that adds ``smoothing`` and leaves these tails.

        ``ripples`` is the tail of the step's own error, which more modes would not remove.
        """
        self._smoothing += smoothing
        modes = self.basis.modes
        fading = 3 * modes**0.5 * math.exp(-0.5 * modes**2 * self._smoothing)
        self._roughness = min(self._roughness, fading, math.inf if self.falls_short else 30 * tail)
        self._ripples = max(ripples, self._ripples / 2)
        if tail > self.allowed_tail + 8 * self._ripples:
            return 1
        has_spare = lower_tail < self._limit / 3 and not self.is_singular
        return -1 if self._index and has_spare else 0

    def note_walls(self, values: NodalValues | None) -> None:
        """Notice if D has come to vanish at a wall."""
        self.is_singular |= values is not None and values.holds is not None

    def move(self, change: int, time: float) -> Tensor:
        """Go up or down by one size, and give the matrix that takes a state there."""
        old = self.basis
        self._use(self._index + change, time)
        return self.basis.from_basis(old)

    def _use(self, index: int, time: float) -> None:
        if index == len(_SIZES):
            raise too_little_noise(f"{self.most} modes are too few at t = {time:.3g}")
        # A finer run has a few more modes at each size, so that no two runs share a basis.
        sizes = _SIZES[index], _SIZES[max(index - 1, 0)]
        modes, lower = (size + self._level * max(2, size // 10) for size in sizes)
        if self._stretch:
            modes = lower = math.ceil(sizes[0] * self._stretch)
        if modes > self.most:
            # A whole call was measured to peak at 55 numbers for each mode of each cell.
            checks.require_memory(
                8 * 55 * self._classes.count * modes * (1 + len(self._cuts) / 2),
                f"resolution={self._classes.cells.size}, with {modes} modes in each cell,",
                "Lower it, or loosen tolerance.",
            )
        self._index, self.most = index, max(self.most, modes)
        self.basis = basis_of(modes, self._cuts)
        #: From a row of a state to its tail, and then to that of the next smaller size.
        self.to_tails = self.basis.to_tails(lower)


def element_cuts(classes: CellClasses) -> tuple[float, ...]:
    """The ends of elements: where the drift is rough, which leaves a kink in the density."""
    problem, kinks, cuts = classes.problem, classes.kinks, [-1.0, 1.0]
    for x in *kinks.jumps, *kinks.rough:
        z = float(2 * (x - problem.box[0]) / problem.width - 1)
        if min(abs(z - cut) for cut in cuts) > _SHORTEST and len(cuts) < _MOST_CUTS + 2:
            cuts.append(z)
    return tuple(sorted(cuts[2:]))
