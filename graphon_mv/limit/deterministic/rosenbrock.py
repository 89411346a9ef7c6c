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

from graphon_mv.limit.deterministic.moment_system import MomentSystem
from graphon_mv.limit.deterministic.stepper import Stepper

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
    classes, accuracy, stages = stepper.classes, stepper.accuracy, u.new_zeros(4, *u.shape)
    system = MomentSystem(classes, jacobian.moments, jacobian.partials, jacobian.repulsion)
    answers = jacobian.solve(jacobian.answers) * (GAMMA * h)
    gains = jacobian.read(answers)
    # The share that a second solve leaves tells how far a class has relaxed.
    twice = jacobian.read(jacobian.solve(answers[:, :1]))[:, 0, 0]
    system.refuse_to_damp_growth(gains, twice / gains[:, 0, 0], stepper.level)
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
