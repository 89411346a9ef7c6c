"""The two coefficients of dX = b dt + σ dB + dL⁻ - dL⁺, each of which says what it depends on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.errors import UndefinedError
from graphon_mv.graphons.functions import FunctionGraphon, function_name
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.graphons.symmetry import worst_asymmetry
from graphon_mv.objectives import kinks
from graphon_mv.objectives.features import IDENTITY, Feature
from graphon_mv.objectives.objective import Objective
from graphon_mv.objectives.user_function import UserFunction


class Drift:
    """The gradient drift of an ``objective`` R = F(φ₁(W), …, φₖ(W)) on a ``box``.

    It does not depend on t. At a kink on a wall, every derivative here is the one from inside.

    Attributes
    ----------
    potential : Objective
        R, for the partials DₖF.
    entrywise : tuple of Feature
        The features through which the drift depends on the entry X itself.
    features : tuple of Feature
        The identity, and then those.
    """

    def __init__(self, objective: Objective, box: tuple[float, float]) -> None:
        if not isinstance(objective, Objective):
            raise TypeError(
                f"objective must be an Objective such as triangle() - edge(), got "
                f"{checks.brief(objective)}. Call it, with its parentheses, or wrap a torch "
                "function of the matrix in functional()."
            )
        objective.check_box(*box)
        self.objective, self.box = objective, box
        self.potential = kinks.objective_on_box(objective, box)
        self.entrywise = tuple(
            kinks.feature_on_box(f, box) for f in objective.features if f is not IDENTITY
        )
        self.features: tuple[Feature, ...] = (IDENTITY, *self.entrywise)
        every_feature = {feature for part in objective.walk() for feature in part.features}
        self._kinked = any(kinks.has_kink_on_wall(feature, box) for feature in every_feature)

    @property
    def depends_on_entry(self) -> bool:
        """Whether two particles of one cell can feel different drifts."""
        return bool(self.entrywise)

    def __call__(self, partials: Tensor, x: Tensor) -> Tensor:
        """b = -Σₖ DₖF(M)(x, y)·φₖ′(X), which is -DR(Γ)(x, y) if the identity is the one feature.

        ``partials`` has shape (features, ..., cells), and ``x`` (..., cells, values). The last
        axis of the result has length 1 unless the drift depends on the entry.
        """
        drift = partials[0].unsqueeze(-1).neg()
        for k, feature in enumerate(self.entrywise, start=1):
            # addcmul would not vectorise with two operands that broadcast.
            drift = (partials[k].unsqueeze(-1).neg() * feature.slope(x)).add_(drift)
        return drift

    def inside(self, w: Tensor) -> Tensor:
        """Where to take DR for the matrices ``w``: off the walls, if a feature has a kink there."""
        return kinks.just_inside(w, self.box) if self._kinked else w

    def of_matrices(self, w: Tensor) -> Tensor:
        """b = -DR(W), the drift of the finite system, for matrices of shape (..., n, n)."""
        return -self.potential.derivative(self.inside(w))

    def undefined(self, time: float) -> UndefinedError:
        """The error for a run in which the drift has stopped being a number."""
        return UndefinedError(
            f"The drift turned NaN or infinite by t = {time:.6g}.",
            f"Choose a box on which the objective {self.objective} is differentiable.",
        )


class Diffusion:
    """σ: a number, or a user's ``sigma(t, gamma)``. It does not depend on the entry X.

    Attributes
    ----------
    constant : float or None
        σ, if it is a number.
    depends_on_graphon : bool
        Whether the function has read ``gamma`` in any call so far.
    """

    def __init__(self, sigma: Any) -> None:
        self.given = _checked_sigma(sigma)
        self.constant: float | None = None if callable(self.given) else self.given
        self.function = UserFunction(
            self.given, "sigma", "a number or a function sigma(t, gamma) of torch tensors"
        )
        self.depends_on_graphon = False

    @property
    def depends_on_time(self) -> bool:
        """Whether σ may change by itself, so that a state at rest need not stay there."""
        return self.constant is None

    @property
    def is_zero(self) -> bool:
        """Whether there is known to be no noise."""
        return self.constant == 0

    def __repr__(self) -> str:
        return function_name(self.given) if self.constant is None else str(self.constant)

    def __call__(self, t: float, gamma: Tensor) -> Tensor:
        """σ for kernels of shape (replicas, m, m), with shape (replicas, 1, 1) or their own."""
        if (level := self.without_graphon(t)) is not None:
            return gamma.new_full((len(gamma), 1, 1), level)
        levels = torch.stack([self.unchecked(t, kernel) for kernel in gamma])
        if levels.is_cpu:
            _check_level(levels.numpy(), t)
            return levels
        # Reading a GPU's values would stall it. A NaN stops the run at its next check.
        return levels.where(levels >= 0, torch.nan)

    def unchecked(self, t: float, gamma: Tensor) -> Tensor:
        """σ for one kernel, with shape (1, 1) or its own, even if it is negative or not finite."""
        return _call_sigma(self.function, t, gamma)

    def without_graphon(self, t: float) -> float | None:
        """σ(t) if that is one number whatever the graphon is, and otherwise None.

        The function gets an object that supports nothing in place of ``gamma``. So a result
        proves that it was not read, and a schedule then works on cells of any widths.
        """
        if self.constant is not None or self.depends_on_graphon:
            return self.constant
        try:
            level = float(self.function.call(_as_time(t), object()))
        except Exception:  # If the function itself is at fault, a call with a graphon will say so.
            self.depends_on_graphon = True
            return None
        _check_level(np.array(level), t)
        return level


def _as_time(t: float) -> Tensor:
    return torch.scalar_tensor(t, dtype=torch.float64, device="cpu")


def _checked_sigma(sigma: Any) -> Any:
    # A graphon takes two arguments too, so it would quietly be read at (t, gamma).
    names = getattr(getattr(sigma, "__code__", None), "co_varnames", ())[:2]
    is_graphon = isinstance(sigma, StepGraphon | FunctionGraphon) or names == ("x", "y")
    if is_graphon or getattr(sigma, "ndim", 0) == 2:
        raise TypeError(
            f"sigma must be a number or a function sigma(t, gamma), got the graphon "
            f"{checks.brief(sigma)}. To vary it with the labels, return a matrix in gamma's shape."
        )
    if callable(sigma):
        return sigma
    level = checks.number("sigma", sigma)
    if level < 0:
        raise ValueError(f"sigma must be at least 0, got {sigma}.")
    return level


def _call_sigma(sigma: UserFunction, t: float, gamma: Tensor) -> Tensor:
    given = sigma.call(_as_time(t), gamma)
    if not isinstance(given, Tensor):
        given = checks.real_array("sigma's result", given)
    level = torch.as_tensor(given, dtype=gamma.dtype, device=gamma.device).detach()
    if level.numel() == 1:
        level = level.reshape(1, 1)
    elif level.shape != gamma.shape:
        raise ValueError(
            f"sigma gave shape {tuple(level.shape)} for a gamma of shape {tuple(gamma.shape)}. "
            "Return a number, or a symmetric matrix of gamma's shape."
        )
    return level


def _check_level(level: Array, t: float) -> None:
    lowest, highest = level.min(), level.max()
    if not 0 <= lowest <= highest < np.inf:
        raise UndefinedError(
            f"sigma gave {highest if lowest >= 0 else lowest:g} at t = {t:g}.",
            "It must stay finite and at least 0.",
        )
    if level.ndim and level.shape[-1] > 1 and worst_asymmetry(level):
        raise ValueError(f"sigma gave an asymmetric matrix at t = {t:g}. It must be symmetric.")
