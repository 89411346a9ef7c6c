"""How the mean field answers within an implicit step: a linear system for the moments."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.stepper import StepTooLong
from graphon_mv.limit.linearisation import Linearisation

#: A step that needs a larger Krylov space is rejected. A shorter one needs a smaller space.
_MOST_DIRECTIONS = 100
#: Up to this many moments, all directions in one batch cost less than a few of them in turn.
_MOST_DENSE = 80


class MomentSystem:
    """δM - gains·F″·δM = b, by Arnoldi's method, whose directions serve every later b too.

    F″ is the derivative of ``partials`` at ``moments``. The *gains*, of shape (classes, features,
    features), are how each class's moments answer its forces within the step. ``repulsion`` is a
    rate at which each class's Γ drives itself on, and which the gains leave out.
    """

    def __init__(
        self,
        classes: CellClasses,
        moments: Tensor,
        partials: Callable[[Tensor], Tensor],
        repulsion: Tensor | float = 0.0,
    ) -> None:
        is_dense = classes.field.has_cheap_batches and moments.numel() <= _MOST_DENSE

        def of_states(states: Tensor) -> Tensor:
            return classes.partials(states) if is_dense else partials(states[:, 0])[:, None]

        self._linearised = Linearisation(classes.problem, of_states, moments[:, None], exact=True)
        self._repulsion, self._most = repulsion, _MOST_DIRECTIONS
        self._gains = moments.new_zeros(classes.count, len(moments), len(moments))
        #: Rows of orthonormal directions, of their images under F″, and under the whole system.
        self._directions = self._forces = self._images = moments.new_zeros(0, moments.numel())
        if is_dense:
            self._add(torch.eye(moments.numel(), dtype=moments.dtype))

    def use(self, gains: Tensor) -> None:
        """Take these gains. The directions so far are kept, since each cost two calls of DₖF."""
        self._gains, self._most = gains, len(self._directions) + _MOST_DIRECTIONS
        self._images = self._directions - self._answered(self._forces)

    def refuse_to_damp_growth(self, gains: Tensor, unrelaxed: Tensor, level: int) -> None:
        """Refuse the step h unless any mode that grows at a rate λ has γhλ < 1/4, or less if finer.

        An implicit step with a large hλ damps that mode. While it is still small no error estimate
        notices, and the run would stay at an unstable state. At γhλ = 1 an eigenvalue of the system
        turns negative, so the system is examined for a longer step. A class's gain grows like h
        until the class relaxes, and ``unrelaxed`` is the share of it that still grows.
        """
        stretch, left = 4 * (level + 1), unrelaxed.nan_to_num(0).clamp(0, 1)
        self.use(gains * (stretch / (left + stretch * (1 - left)))[:, None, None])
        probe = torch.from_numpy(np.random.default_rng(0).standard_normal(gains.shape[:2]))
        self.forces(probe, 0.01 / probe.numel() ** 0.5)
        if self._eigenvalues().real.min() <= 0:
            raise StepTooLong

    def forces(self, b: Tensor, accuracy: float) -> Tensor:
        """F″·δM, in b's shape (classes, features), with an RMS residual within ``accuracy``."""
        shape, b = b.shape, b.flatten()
        floor = 1e-14 * float(b.norm())
        while True:
            square = self._directions @ self._images.T
            weights = torch.linalg.solve_ex(square, self._directions @ b).result
            residual = b - weights @ self._images
            for _ in range(2):  # Twice keeps it orthogonal.
                residual = residual - (self._directions @ residual) @ self._directions
            size = float(residual.norm())
            if size <= min(accuracy * len(b) ** 0.5, 0.01 * float(weights.norm())) + floor:
                return (weights @ self._forces).view(shape)
            if len(weights) == self._most or not np.isfinite(size):
                raise StepTooLong
            self._add((residual / size)[None])

    def _eigenvalues(self) -> Array:
        """The Ritz values of the system."""
        return torch.linalg.eigvals(self._directions @ self._images.T).numpy()

    def _add(self, directions: Tensor) -> None:
        """Take further rows of ``directions``."""
        changes = directions.view(len(directions), *self._gains.shape[:2]).permute(2, 0, 1)
        forces = self._linearised(changes)
        forces[0] -= self._repulsion * changes[0]
        forces = forces.permute(1, 2, 0).flatten(1)
        self._directions = torch.cat([self._directions, directions])
        self._forces = torch.cat([self._forces, forces])
        self._images = torch.cat([self._images, directions - self._answered(forces)])

    def _answered(self, forces: Tensor) -> Tensor:
        """The change of the moments that each row of ``forces`` makes."""
        by_class = forces.view(len(forces), *self._gains.shape[:2], 1)
        return (by_class * self._gains).sum(dim=2).view_as(forces)
