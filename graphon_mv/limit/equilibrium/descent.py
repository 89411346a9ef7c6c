"""Newton's method for λ = DF(M), kept going down the free energy."""

import torch
from torch import Tensor

from graphon_mv.errors import UnstableStateError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.equilibrium.gibbs import TRUST, Gibbs, GibbsFamily
from graphon_mv.limit.equilibrium.hessian import Hessian, class_areas
from graphon_mv.limit.linearisation import Linearisation


def minimum_below(
    classes: CellClasses, diffusion: float, moments: Tensor, level: int
) -> tuple[GibbsFamily, Gibbs]:
    """The state at rest below ``moments``, and the quadrature that it is held on."""
    for _ in range(2):  # The second time, the quadrature suits the drift at rest.
        family = GibbsFamily(classes, diffusion, classes.partials(moments), level)
        if (law := descend(family, family.nearest(moments), cautious=False)) is None:
            raise UnstableStateError(
                "initial leads to no stable state at rest: it stays at an unstable one, or the "
                "objective is not smooth there.",
                "Perturb initial, or follow it by solve_limit.",
            )
        moments = law.moments.T
    assert law is not None
    return family, law


def descend(family: GibbsFamily, law: Gibbs, *, cautious: bool) -> Gibbs | None:
    """The local minimum of the free energy below ``law``.

    Where the free energy is not convex, a ``cautious`` descent gives up. Another takes implicit
    steps of length 1/friction along the gradient flow in Γ.
    """
    classes, areas = family.classes, class_areas(family.classes)
    friction, least_friction = 0.0, family.diffusion / classes.problem.width**2
    for _ in range(50 if cautious else 2000):
        linearisation = Linearisation(classes.problem, classes.partials, law.moments.T)
        hessian = Hessian(linearisation, law.covariance / family.diffusion, areas, friction)
        step = hessian.solve(classes.partials(law.moments.T).T - law.multipliers, 1e-3)
        if step is not None:
            # The largest standard deviation of the change in log p.
            variances = torch.einsum("ck,ckl,cl->c", step, law.covariance, step)
            size = float(variances.abs().max().sqrt()) / family.diffusion
            law = family.law(law.multipliers + step * (TRUST / max(size, TRUST)))
            if size > 1e-7 or friction:
                friction = friction / 2 if friction > least_friction / 100 else 0
                continue
            if hessian.is_positive():
                return law
        if cautious:
            break
        friction = max(4 * friction, least_friction)
    return None
