"""Features: the functions φ that an objective applies to every entry."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.errors import UndefinedError
from graphon_mv.graphons.functions import function_name
from graphon_mv.objectives.user_derivative import DifferentiableFunction
from graphon_mv.tensors import plain_torch


class Feature(ABC):
    """A function φ of one entry. Equal features share one moment E[φ(X) | x, y]."""

    _remedy = "Choose a box that leaves that value out."

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """φ(x), entry by entry."""

    @abstractmethod
    def slope(self, x: Tensor) -> Tensor:
        """φ′(x), entry by entry."""

    def reflected(self) -> "Feature":
        """x ↦ φ(1 - x)."""
        return _Reflected(self)

    @plain_torch()
    def check_box(self, lo: float, hi: float, *, with_slope: bool = True) -> None:
        """Refuse a box on which φ or φ′ is not finite, as far as a fine grid shows."""
        grid = torch.linspace(lo, hi, 1025, dtype=torch.float64)
        usual_poles = grid.new_tensor([0, 1, -1, 0.5])
        x = torch.cat([grid, usual_poles.clamp(lo, hi)])
        finite = self(x).isfinite() & (self.slope(x).isfinite() if with_slope else True)
        if not finite.all():
            raise UndefinedError(
                f"box=({lo:g}, {hi:g}) holds {x[~finite][0]:g}, where the objective's entrywise "
                f"term {self!r}{' or its slope' * with_slope} is not finite.",
                self._remedy if with_slope else Feature._remedy,
            )


@dataclass(frozen=True, repr=False)
class _Reflected(Feature):
    feature: Feature

    def __call__(self, x: Tensor) -> Tensor:
        return self.feature(1 - x)

    def slope(self, x: Tensor) -> Tensor:
        return -self.feature.slope(1 - x)

    def reflected(self) -> Feature:
        return self.feature

    def __repr__(self) -> str:
        return f"{self.feature!r} of 1 - W"


@dataclass(frozen=True, eq=False, repr=False)
class _Power(Feature):
    exponent: int

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.exponent == 1 else x**self.exponent

    def slope(self, x: Tensor) -> Tensor:
        return self.exponent * x ** (self.exponent - 1)

    def __repr__(self) -> str:
        return str(self.exponent)

    def __reduce__(self) -> tuple[Callable[..., Feature], tuple[Any, ...]]:
        return power, (self.exponent,)


@cache
def power(exponent: int, /) -> Feature:
    """φ(x) = x ** exponent. There is one object for each exponent."""
    return _Power(exponent)


IDENTITY = power(1)


@dataclass(frozen=True, repr=False)
class Entropy(Feature):
    """h(p) = p log p + (1 - p) log(1 - p)."""

    _remedy = "Keep the walls strictly inside (0, 1), as in box=(0.01, 0.99)."

    def __call__(self, x: Tensor) -> Tensor:
        rest = 1 - x
        # The tiny shift makes 0·log 0 = 0, several times faster than xlogy does.
        tiny = torch.finfo(x.dtype).tiny
        return (x + tiny).log_().mul_(x).addcmul_(rest, (rest + tiny).log_())

    def slope(self, x: Tensor) -> Tensor:
        return torch.logit(x)

    def reflected(self) -> Feature:
        return self

    def __repr__(self) -> str:
        return "entropy"


@dataclass(frozen=True, repr=False)
class RelativeEntropy(Entropy):
    """x log(x/p) + (1 - x) log((1 - x)/(1 - p)), which is h(x) less its tangent at p."""

    #: log p and log(1 - p). Neither is computed from the other, since p may be tiny.
    logs: tuple[float, float]

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x) - x * self.logs[0] - (1 - x) * self.logs[1]

    def slope(self, x: Tensor) -> Tensor:
        return super().slope(x) - (self.logs[0] - self.logs[1])

    def reflected(self) -> Feature:
        return RelativeEntropy(self.logs[::-1])

    def __repr__(self) -> str:
        return f"relative_entropy({math.exp(self.logs[0]):.12g})"


class UserFeature(Feature):
    """A user's φ, with its slope by autograd. The same function makes the same feature."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._user = DifferentiableFunction(function, f"{name}={function_name(function)}")
        self._is_reflected = False

    def __call__(self, x: Tensor) -> Tensor:
        result = self._user(1 - x if self._is_reflected else x)
        if result.shape != x.shape:
            raise ValueError(
                f"{self._user.name} gave shape {tuple(result.shape)} for shape {tuple(x.shape)}. "
                "It must act on each entry: leave out .mean() and .sum()."
            )
        return result

    def slope(self, x: Tensor) -> Tensor:
        return self._user.gradients(self, [x])[0]

    def reflected(self) -> Feature:
        twin = copy.copy(self)  # It stays a `UserFeature`, in which the engines look for kinks.
        twin._is_reflected = not self._is_reflected
        return twin

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, UserFeature):
            return NotImplemented
        same = self._user.function is other._user.function
        return same and self._is_reflected == other._is_reflected

    def __hash__(self) -> int:
        return id(self._user.function)

    def __repr__(self) -> str:
        return function_name(self._user.function) + " of 1 - W" * self._is_reflected

    @plain_torch()
    def require_entrywise(self) -> None:
        """Refuse a function that autograd cannot follow, or in which entries feel one another."""
        x = torch.linspace(0.05, 0.95, 6, dtype=torch.float64)
        self.slope(x)
        if not torch.allclose(self(x)[[3, 1]], self(x[[3, 1]]), atol=1e-12, equal_nan=True):
            raise ValueError(
                f"{self._user.name} must act on each entry alone, but its result depends on the "
                "others or on chance. Use functional() for a function of the whole matrix."
            )


def as_feature(value: Any, name: str) -> Feature:
    """A torch function of an entry, or a whole number k for xᵏ."""
    if isinstance(value, Feature):
        return value
    if isinstance(value, Integral):
        return power(checks.count(name, value))
    if value is torch.square:
        return power(2)
    if not callable(value):
        raise TypeError(
            f"{name} must be a torch function of an entry, such as torch.exp, or a whole power, "
            f"got {checks.brief(value)}."
        )
    feature = UserFeature(value, name)
    feature.require_entrywise()
    return feature
