"""The two coefficients of dX = b dt + σ dB + dL⁻ - dL⁺, each of which says what it depends on."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks, parameters
from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient, OverRuns, Unreadable, as_time, fails, takes_entry
from graphon_mv.errors import UndefinedError
from graphon_mv.graphons.functions import FunctionGraphon, function_name
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.graphons.symmetry import worst_asymmetry
from graphon_mv.objectives import kinks
from graphon_mv.objectives.features import IDENTITY, Feature
from graphon_mv.objectives.objective import Objective, Sum
from graphon_mv.objectives.user_function import UserFunction


class Drift:
    """-DR + b on a ``box``, for an ``objective`` R = F(φ₁(W), …, φₖ(W)) and a ``function`` b.

    Either may be None. At a kink on a wall, every derivative here is the one from inside.

    Attributes
    ----------
    potential : Objective
        R, or else 0, for the partials DₖF.
    function : Coefficient or None
        b(t, X, Γ).
    entrywise : tuple of Feature
        The features through which DR depends on the entry X itself.
    features : tuple of Feature
        The identity, and then those.
    """

    def __init__(
        self, objective: Objective | None, box: tuple[float, float], function: Any = None
    ) -> None:
        self.objective, self.box, self.given = objective, box, function
        if function is not None and (not callable(function) or isinstance(function, Objective)):
            raise TypeError(
                f"drift must be a function drift(t, x, gamma), got {checks.brief(function)}."
            )
        self.function = None if function is None else Coefficient(function, "drift", box, True)
        objective = Sum((), 0) if objective is None else objective
        if not isinstance(objective, Objective):
            raise TypeError(
                f"objective must be an Objective such as triangle() - edge(), got "
                f"{checks.brief(objective)}. Call it, with its parentheses, or wrap a torch "
                "function of the matrix in functional()."
            )
        objective.check_box(*box)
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
        return bool(self.entrywise) or not self.is_gradient

    @property
    def depends_on_time(self) -> bool:
        """Whether the drift may change by itself, so that a state at rest need not stay there."""
        return self.function is not None and self.function.reads_time

    @property
    def is_gradient(self) -> bool:
        """Whether -DR is all of it."""
        return self.function is None

    def __call__(self, partials: Tensor, x: Tensor) -> Tensor:
        """The gradient part, -Σₖ DₖF(M)(x, y)·φₖ′(X): -DR(Γ)(x, y) if φ is just the identity.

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

    def of_matrices(self, w: Tensor, t: float = 0.0) -> Tensor:
        """-DR(W) + b(t, W, W), the finite system's drift, for matrices of shape (..., n, n)."""
        drift = -self.potential.derivative(self.inside(w))
        if self.function is None:
            return drift
        return drift + self.function.of_matrices(t, w.reshape(-1, *w.shape[-2:])).reshape(w.shape)

    def undefined(self, time: float) -> UndefinedError:
        """The error for a run in which the drift has stopped being a number."""
        return UndefinedError(
            f"The drift turned NaN or infinite by t = {time:.6g}.",
            f"Choose a box on which the objective {self.objective} is differentiable."
            if self.is_gradient
            else "Choose a box on which drift and sigma are bounded.",
        )


class Diffusion:
    """σ on a ``box``: a number, or a user's ``sigma(t, gamma)`` or ``sigma(t, x, gamma)``.

    Attributes
    ----------
    function : Coefficient or None
        σ(t, X, Γ), if it takes the entry.
    depends_on_graphon : bool
        Whether a function has needed a matrix in any call so far.
    """

    def __init__(self, sigma: Any, box: tuple[float, float]) -> None:
        self.given = _checked_sigma(sigma)
        self.function = Coefficient(sigma, "sigma", box, False) if takes_entry(sigma) else None
        self.user_function = UserFunction(
            self.given,
            "sigma",
            "a number, or a function sigma(t, gamma) or sigma(t, x, gamma) of torch tensors",
        )
        self._over_runs = OverRuns()
        self.depends_on_graphon = self.function is not None and not self.function.is_local

    @property
    def constant(self) -> float | None:
        """σ, if it is a number, or the present value of a tensor that requires grad."""
        if isinstance(self.given, Tensor):
            return checks.non_negative("sigma", parameters.reader().read(self.given))
        return None if callable(self.given) else self.given

    @property
    def depends_on_entry(self) -> bool:
        """Whether two particles of one cell can feel different σ."""
        return self.function is not None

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
        """σ for kernels of shape (replicas, m, m), with shape (replicas, 1, 1) or their own.

        Their entries stand for X too, as in the finite system.
        """
        if self.function is not None:
            return self.function.of_matrices(t, gamma)
        if (level := self.without_graphon(t)) is not None:
            return gamma.new_full((len(gamma), 1, 1), level)
        levels = self._over_runs(partial(self.unchecked, t), gamma)
        if levels.is_cpu:
            _check_level(levels.detach().numpy(), t)
            return levels
        # Reading a GPU's values would stall it. A NaN stops the run at its next check.
        return levels.where(levels >= 0, torch.nan)

    def unchecked(self, t: float, gamma: Tensor) -> Tensor:
        """σ for one kernel, with shape (1, 1) or its own, even if it is negative or not finite."""
        if self.function is not None:
            return self.function.unchecked(t, gamma, gamma)
        return _call_sigma(self.user_function, t, gamma)

    def sampled(self, t: Any, gamma: Any) -> Any:
        """What ``sigma(t, gamma)`` gives, whatever that is."""
        return self.user_function.call(t, gamma)

    def reads_time(self, gamma: Tensor) -> bool:
        """Whether ``sigma(t, gamma)`` reads t at this graphon."""
        return fails(self.sampled, Unreadable(), gamma)

    def without_graphon(self, t: float) -> float | None:
        """σ(t) if that is one number whatever the graphon is, and otherwise None.

        The function gets an object that supports nothing in place of ``gamma``. So a result
        proves that it was not read, and a schedule then works on cells of any widths.
        """
        if not callable(self.given) or self.depends_on_graphon or self.depends_on_entry:
            return self.constant
        try:
            given = self.user_function.call(as_time(t), Unreadable())
            level = float(given.detach() if isinstance(given, Tensor) else given)
        except Exception:  # If the function itself is at fault, a call with a graphon will say so.
            self.depends_on_graphon = True
            return None
        _check_level(np.array(level), t)
        return level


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
    level = checks.non_negative("sigma", sigma)
    return sigma if parameters.held_by(sigma) else level


def _call_sigma(sigma: UserFunction, t: float, gamma: Tensor) -> Tensor:
    given = sigma.call(as_time(t), gamma)
    if not isinstance(given, Tensor):
        given = checks.real_array("sigma's result", given)
    level = torch.as_tensor(given, dtype=gamma.dtype, device=gamma.device)
    level = level if parameters.reader().follows else level.detach()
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
