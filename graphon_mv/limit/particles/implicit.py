"""The forces DₖF of a step that is far longer than a stiff mean field's time to relax.

A strong penalty, such as 10⁶(edge - ½)², makes extrapolated forces unstable. Instead the step's
forces p solve p = w·DF(M(p)) + (1 - w)·p₀, where M(p) are the moments at which p lands the
particles, on the step's own noise, and p₀ moved them in the step before. With w such that this
interpolates to mid-step, it is the backward differentiation formula of second order (BDF2).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from graphon_mv.limit.mean_field import MeanField

#: Newton's method converges in two or three. A step that needs more is better made shorter.
_NEWTON_ITERATIONS = 6
#: The linear solver needs one iteration for each penalty, and a few for the rest of the objective.
_KRYLOV_ITERATIONS = 10
#: The steps of finite differences, as shares of the box's width: about the root of the rounding in
#: a mean of float32 or float64 particles, or somewhat less so as to stay within a wall's layer.
_NUDGES = {torch.float32: 1e-5, torch.float64: 1e-7}


def solve_forces(
    field: MeanField,
    landing: Callable[[Tensor], Tensor],
    previous: Tensor,
    weight: float,
    dt: float,
    dtype: torch.dtype,
) -> tuple[Tensor, bool]:
    """The forces p for M = ``landing``, by Newton's method, and whether it converged.

    Forces and moments have shape (features, replicas, cells). The particles have ``dtype``.
    """
    nudge = _NUDGES[dtype] * field.problem.width / dt
    # Newton's last correction may be this large, since it leaves a far smaller error behind.
    allowed, forces = 1e-4 * field.problem.width / dt, previous
    units = torch.eye(len(previous), dtype=previous.dtype, device=previous.device)[..., None, None]
    for _ in range(_NEWTON_ITERATIONS):
        moments = landing(forces)
        partials = field.partials(moments)
        # Given the forces, cells are independent, so one trial shows how each answers its own.
        answers = torch.stack([landing(forces + nudge * unit) - moments for unit in units]) / nudge
        jacobian = _jacobian(field, moments, partials, weight * answers)
        residual = previous.lerp(partials, weight) - forces
        correction, left = _solve(jacobian, residual, nudge * 1e-4)
        forces = forces + correction
        if not float(correction.abs().max()) + left > allowed:
            return forces, True
    return forces, False


def _jacobian(
    field: MeanField, moments: Tensor, partials: Tensor, answers: Tensor
) -> Callable[[Tensor], Tensor]:
    """δp ↦ δp - F″(M)·δM, for δM = Σₖ ``answers[k]``·δpₖ."""

    def apply(change: Tensor) -> Tensor:
        moved = (answers * change[:, None]).sum(0)
        step = _NUDGES[torch.float64] * field.problem.width / _norm(moved)
        return change - (field.partials(moments + step * moved) - partials) / step

    return apply


def _solve(
    matrix: Callable[[Tensor], Tensor], residual: Tensor, allowed: float
) -> tuple[Tensor, float]:
    """The generalised conjugate residual method in each replica, and the residual it leaves."""
    solution, pairs = torch.zeros_like(residual), list[tuple[Tensor, Tensor]]()
    while (left := float(residual.abs().max())) > allowed and len(pairs) < _KRYLOV_ITERATIONS:
        direction, image = residual, matrix(residual)
        for earlier, its_image in pairs:
            overlap = _dot(image, its_image)
            direction, image = direction - overlap * earlier, image - overlap * its_image
        size = _norm(image)
        pairs.append((direction / size, image / size))
        share = _dot(residual, image) / size**2
        solution, residual = solution + share * direction, residual - share * image
    return solution, left


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(dim=(0, 2), keepdim=True)


def _norm(x: Tensor) -> Tensor:
    return _dot(x, x).sqrt_().clamp_min_(1e-100)
