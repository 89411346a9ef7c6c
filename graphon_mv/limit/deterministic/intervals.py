"""Where the atoms of a gradient flow can go in one step: up to a wall, or to a kink and on."""

import numpy as np
import torch
from torch import Tensor

from graphon_mv.limit.deterministic.cell_classes import CellClasses, Forces
from graphon_mv.limit.deterministic.kinks import SIDE


class WholeBox:
    """The walls alone. A step moves each atom freely, and the walls take back its overshoot."""

    def __init__(self, classes: CellClasses) -> None:
        self._classes = classes
        #: The ends of each atom's interval.
        self.ends: tuple[float, float] | tuple[Tensor, Tensor] = classes.problem.box

    def clamp(self, free: Tensor) -> Tensor:
        """The nearest point of each atom's interval."""
        return torch.clamp(free, *self.ends)

    def carry(self, free: Tensor) -> Tensor:
        """Where atoms that moved freely to ``free`` get to, if there are no walls."""
        return free

    def inside(self, values: Tensor) -> Tensor:
        """Where to read the drift that moves these atoms through the step."""
        return values

    def drift(self, forces: Forces, values: Tensor) -> Tensor:
        """That drift."""
        return self._classes.drift(forces, values)

    def carry_error(
        self, free: Tensor, forces: Forces, drift: Tensor, step: float
    ) -> Tensor | float:
        """How far `carry` may be off, given the forces and the `drift` at the step's end."""
        return 0.0


class Intervals(WholeBox):
    """The box cut at the points where the drift jumps, with each atom in one of the intervals.

    Through a step an atom feels the smooth drift of its own interval. If it overshoots a kink
    beyond which the drift points back, it sticks there, which is Filippov's solution. Otherwise it
    goes on, with its overshoot scaled by the ratio of the speeds on the two sides.
    """

    def __init__(self, classes: CellClasses, forces: Forces, values: Tensor) -> None:
        super().__init__(classes)
        lo, hi = box = classes.problem.box
        self._side = SIDE * max(hi - lo, abs(lo), abs(hi))
        edges = torch.from_numpy(np.concatenate([[lo], classes.kinks.jumps, [hi]]))
        sides = torch.cat([edges - self._side, edges + self._side]).clamp_(*box)
        below, above = classes.drift(forces, sides).split(len(edges), dim=1)
        index = torch.searchsorted(edges[1:-1], values + self._side)
        # An atom on a kink takes the side that it leaves by, or will sooner leave by.
        on_kink = (index > 0) & (values - edges[index] < self._side)
        lean = (below + above).gather(1, index)
        # Where the drift points away equally on both sides it stays, as gradient descent does.
        self._moves = ~(on_kink & (lean == 0) & (above.gather(1, index) > 0))
        index = index - (on_kink & (lean < 0)).long()
        self.ends = self._lo, self._hi = edges[index], edges[index + 1]
        upward = torch.where((below > 0) & (above > 0), above / below, 0)
        downward = torch.where((below < 0) & (above < 0), below / above, 0)
        upward[:, -1] = downward[:, 0] = 1
        self._ratios = upward.gather(1, index + 1), downward.gather(1, index)

    def carry(self, free: Tensor) -> Tensor:
        stopped = self.clamp(free)
        return stopped + (free - stopped) * torch.where(free > stopped, *self._ratios)

    def inside(self, values: Tensor) -> Tensor:
        return values.clamp(self._lo + self._side, self._hi - self._side)

    def drift(self, forces: Forces, values: Tensor) -> Tensor:
        return super().drift(forces, self.inside(values)) * self._moves

    def carry_error(self, free: Tensor, forces: Forces, drift: Tensor, step: float) -> Tensor:
        lo, hi = box = self._classes.problem.box
        stopped = self.clamp(free)
        overshoot = (free - stopped) * ((lo < stopped) & (stopped < hi))
        if not overshoot.any():
            return overshoot
        way = overshoot.sign()
        beyond = super().drift(forces, (self.carry(free) + self._side * way).clamp_(*box))
        assumed = drift * torch.where(overshoot > 0, *self._ratios)
        duration = (overshoot / drift).nan_to_num(0).abs().clamp_(max=step)
        return duration * ((beyond * way).clamp_(min=0) - (assumed * way).clamp_(min=0)).abs()
