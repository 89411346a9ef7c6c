"""A linearly implicit step, for equations that are stiff in each class or through the mean field.

The Jacobian is J = A + U·F″·V. A acts within each class, V reads the moments, F″ turns their
change into that of the forces DₖF, and U is the state's answer to the forces. Only I - hA is
factorised. Woodbury's identity leaves a system for the moments, solved in a Krylov space.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.limit.deterministic.stepper import Stepper, StepTooLong
from graphon_mv.limit.linearisation import Linearisation

# ROS34PW2 of Rang and Angermann: L-stable, stiffly accurate, and of order 3 for any matrix in
# place of J, so that walls and a σ that reads Γ need no derivative.
GAMMA = 0.435866521508459
_ALPHA = np.array(
    [
        [0, 0, 0, 0],
        [0.87173304301691801, 0, 0, 0],
        [0.84457060015369423, -0.11299064236484185, 0, 0],
        [0, 0, 1, 0],
    ]
)
_GAMMAS = np.array(
    [
        [GAMMA, 0, 0, 0],
        [-0.87173304301691801, GAMMA, 0, 0],
        [-0.90338057013044082, 0.054180672388095326, GAMMA, 0],
        [0.24212380706095346, -1.2232505839045147, 0.54526025533510214, GAMMA],
    ]
)
_THIRD_ORDER = _ALPHA[-1] + _GAMMAS[-1]
_SECOND_ORDER = np.array([0.37810903145369372, -0.096042292212423178, 0.5, GAMMA / 2])
# The same method in the unknowns that need no product with J.
_INVERSE = np.linalg.inv(_GAMMAS)
_TO_STAGE, _TO_SOURCE = torch.from_numpy(_ALPHA @ _INVERSE), torch.from_numpy(-GAMMA * _INVERSE)
_TO_RESULT = torch.from_numpy(np.stack([_THIRD_ORDER, _THIRD_ORDER - _SECOND_ORDER]) @ _INVERSE)

#: A step that needs a larger Krylov space is rejected. A shorter one needs a smaller space.
_MOST_DIRECTIONS = 100
#: Up to this many moments, all directions in one batch cost less than a few of them in turn.
_MOST_DENSE = 80


class Jacobian(NamedTuple):
    """The parts of J at a state of shape (classes, n), for one length h of the step."""

    moments: Tensor
    #: M ↦ DₖF(M), whose derivative is F″.
    partials: Callable[[Tensor], Tensor]
    #: r ↦ (I - γhA)⁻¹r, for r of shape (classes, columns, n).
    solve: Callable[[Tensor], Tensor]
    #: U, of shape (classes, features, n).
    answers: Tensor
    #: V, from shape (classes, columns, n) to (classes, columns, features).
    read: Callable[[Tensor], Tensor]
    #: A rate at which each class's Γ drives itself on, and which A leaves out.
    repulsion: Tensor | float = 0.0


def rosenbrock_step(
    stepper: Stepper,
    jacobian: Jacobian,
    u: Tensor,
    first: Tensor,
    rate: Callable[[float, Tensor], Tensor],
    h: float,
    time_slope: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The state after a step h of u′ = ``rate(share of the step, u)``, and its error estimate.

    The last rate taken is at the new state. ``first`` is the rate at the start, and
    ``time_slope`` its partial derivative in t.
    """
    classes, accuracy, level = stepper.classes, stepper.accuracy, stepper.level
    moments = jacobian.moments[:, None]
    is_dense = classes.field.has_cheap_batches and moments.numel() <= _MOST_DENSE

    def partials(states: Tensor) -> Tensor:
        return classes.partials(states) if is_dense else jacobian.partials(states[:, 0])[:, None]

    linearised = Linearisation(classes.problem, partials, moments, exact=True)

    def hessian(change: Tensor) -> Tensor:
        forces = linearised(change)
        forces[0] -= jacobian.repulsion * change[0]
        return forces

    answers = jacobian.solve(jacobian.answers) * (GAMMA * h)
    gains = jacobian.read(answers)
    system, stages = _MomentSystem(hessian, gains), u.new_zeros(4, *u.shape)
    if is_dense:
        system.add(torch.eye(moments.numel(), dtype=u.dtype))
    _refuse_to_damp_growth(system, jacobian, answers, gains, 4 * (level + 1))
    system.use(gains)

    def solve(source: Tensor) -> Tensor:
        """(I - γhJ)⁻¹·source."""
        alone = jacobian.solve(source[:, None])
        forces = system.forces(jacobian.read(alone)[:, 0], accuracy * classes.problem.width / 1000)
        return alone[:, 0] + (forces[:, :, None] * answers).sum(dim=1)

    for i, (share, weight) in enumerate(zip(_ALPHA.sum(axis=1), _GAMMAS.sum(axis=1), strict=True)):
        source = first
        if i:
            source = rate(float(share), u + torch.tensordot(_TO_STAGE[i], stages, 1))
        if time_slope is not None:
            source = source.add(time_slope, alpha=weight * h)
        stages[i] = solve(torch.tensordot(_TO_SOURCE[i], stages, 1).add_(source, alpha=GAMMA * h))
    move, gap = torch.tensordot(_TO_RESULT, stages, 1)
    new = u + move
    # In stiff components the gap is the embedded method's own error, and a solve removes them.
    # There the step is judged by where it lands: how far the state would still relax.
    relaxation = solve(GAMMA * (h * rate(1, new) - move))
    return new, solve(gap - relaxation / 2) + relaxation / 2


def _refuse_to_damp_growth(
    system: "_MomentSystem", jacobian: Jacobian, answers: Tensor, gains: Tensor, stretch: float
) -> None:
    """Refuse h unless a mode that grows at the rate λ has γhλ < 1/``stretch``.

    An implicit step with a large hλ damps that mode. While it is still small no error estimate
    notices, and the run would stay at an unstable state. At γhλ = 1 an eigenvalue of the system
    for the moments turns negative, so that system is examined for a step ``stretch`` times as long.
    """
    # A class's gain grows like h until the class relaxes. The share that a second solve leaves
    # tells how far that has gone.
    twice = jacobian.read(jacobian.solve(answers[:, :1]))[:, 0, 0]
    left = (twice / gains[:, 0, 0]).nan_to_num(0).clamp(0, 1)
    system.use(gains * (stretch / (left + stretch * (1 - left)))[:, None, None])
    probe = torch.from_numpy(np.random.default_rng(0).standard_normal(gains.shape[:2]))
    system.forces(probe, 0.01 / probe.numel() ** 0.5)
    if system.eigenvalues().real.min() <= 0:
        raise StepTooLong


class _MomentSystem:
    """δM - gains·F″·δM = b, by Arnoldi's method, whose directions serve every later b too."""

    def __init__(self, hessian: Callable[[Tensor], Tensor], gains: Tensor) -> None:
        self._hessian, self._gains, self._most = hessian, gains, _MOST_DIRECTIONS
        #: Rows of orthonormal directions, of their images under F″, and under the whole system.
        self._directions = self._forces = self._images = gains.new_zeros(0, gains[:, 0].numel())

    def use(self, gains: Tensor) -> None:
        """Take other gains. The directions so far are kept, since each cost two calls of DₖF."""
        self._gains, self._most = gains, len(self._directions) + _MOST_DIRECTIONS
        self._images = self._directions - self._answered(self._forces)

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
            self.add((residual / size)[None])

    def eigenvalues(self) -> Array:
        """The Ritz values of the system."""
        return torch.linalg.eigvals(self._directions @ self._images.T).numpy()

    def add(self, directions: Tensor) -> None:
        """Take further rows of ``directions``."""
        changes = directions.view(len(directions), *self._gains.shape[:2]).permute(2, 0, 1)
        forces = self._hessian(changes).permute(1, 2, 0).flatten(1)
        self._directions = torch.cat([self._directions, directions])
        self._forces = torch.cat([self._forces, forces])
        self._images = torch.cat([self._images, directions - self._answered(forces)])

    def _answered(self, forces: Tensor) -> Tensor:
        """The change of the moments that each row of ``forces`` makes."""
        by_class = forces.view(len(forces), *self._gains.shape[:2], 1)
        return (by_class * self._gains).sum(dim=2).view_as(forces)
