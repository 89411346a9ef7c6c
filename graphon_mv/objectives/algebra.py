"""Sums, products and powers of objectives, with the chain rule."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.objectives.base import Objective
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.kernels import Entries, Kernels, Partials, Weight, distinct

#: A product of more independent estimates than this is too noisy, so the exact value is used.
_MOST_ESTIMATES = 4


class _Combination(Objective):
    def __init__(self, *parts: Objective) -> None:
        self.parts = parts
        self.features = distinct(feature for part in parts for feature in part.features)


class Sum(_Combination):
    """c + Σᵢ aᵢ·Rᵢ. Without terms, it is a number."""

    def __init__(self, terms: Iterable[tuple[float, Objective]], constant: float) -> None:
        self.terms = tuple((scale, term) for scale, term in terms if scale)
        self.constant = constant
        super().__init__(*(term for _, term in self.terms))
        self.precedence = 0 if len(self.terms) + bool(constant) > 1 else 1
        if not self.terms and constant >= 0:
            self.precedence = 3

    def evaluate(self, kernels: Kernels) -> Tensor:
        total = kernels.constant(self.constant)
        for scale, term in self.terms:
            total = torch.add(total, term.evaluate(kernels), alpha=scale)
        return total

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        for scale, term in self.terms:
            term.add_partials(kernels, weight if scale == 1 else weight * scale, partials)

    def __repr__(self) -> str:
        pieces = [
            (scale, f"{_digits(abs(scale))}*{_bracket(term, 1)}".removeprefix("1*"))
            for scale, term in self.terms
        ]
        if self.constant or not pieces:
            pieces.append((self.constant, _digits(abs(self.constant))))
        text = "".join(f" {'-' if sign < 0 else '+'} {piece}" for sign, piece in pieces)
        return ("-" if pieces[0][0] < 0 else "") + text[3:]


class Product(_Combination):
    """R·S. Sampled factors are independent, so the product stays unbiased."""

    precedence = 1

    def evaluate(self, kernels: Kernels) -> Tensor:
        return self.parts[0].evaluate(kernels) * self.parts[1].evaluate(kernels)

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        for factor, other in self.parts, self.parts[::-1]:
            factor.add_partials(kernels, other.evaluate(kernels) * weight, partials)

    def __repr__(self) -> str:
        left, right = self.parts
        if isinstance(right, Power) and right.exponent == -1:
            return f"{_bracket(left, 1)}/{_bracket(right.parts[0], 2)}"
        return f"{_bracket(left, 1)}*{_bracket(right, 2)}"


class Power(_Combination):
    """R ** p, for a number p."""

    precedence = 2

    def __init__(self, base: Objective, exponent: float) -> None:
        super().__init__(base)
        self.exponent = exponent

    def evaluate(self, kernels: Kernels) -> Tensor:
        return self._power(kernels, self.exponent)

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        slope = self._power(kernels, self.exponent - 1) * (weight * self.exponent)
        self.parts[0].add_partials(kernels, slope, partials)

    def _power(self, kernels: Kernels, exponent: float) -> Tensor:
        """The power of an estimate is biased, but a product of independent estimates is not."""
        base = self.parts[0]
        if exponent == 1:
            return base.evaluate(kernels)
        if kernels.vertices is not None and exponent in range(2, _MOST_ESTIMATES + 1):
            return base.evaluate(kernels) * self._power(kernels, exponent - 1)
        return base.evaluate(kernels.exact()) ** exponent

    def __repr__(self) -> str:
        return f"{_bracket(self.parts[0], 3)}**{_digits(self.exponent)}"


class Exponential(_Combination):
    """R ** S for a positive R, with exact values as the chain rule's coefficients."""

    precedence = 2

    def evaluate(self, kernels: Kernels) -> Tensor:
        base, exponent = (part.evaluate(kernels.exact()) for part in self.parts)
        return base**exponent

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        base, exponent = (part.evaluate(kernels.exact()) for part in self.parts)
        self.parts[0].add_partials(kernels, exponent * base ** (exponent - 1) * weight, partials)
        self.parts[1].add_partials(kernels, torch.xlogy(base**exponent, base) * weight, partials)

    def __repr__(self) -> str:
        return "**".join(_bracket(part, 3) for part in self.parts)


class AtMean(Objective):
    """R(Γ): all of R counts as a function of the identity's kernel."""

    def __init__(self, objective: Objective) -> None:
        self.parts = (objective,)

    def evaluate(self, kernels: Kernels) -> Tensor:
        return self.parts[0].evaluate(self._at_mean(kernels))

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        inner = Partials()
        self.parts[0].add_partials(self._at_mean(kernels), 1.0, inner)
        partials.add(IDENTITY, weight, inner.derivative(kernels.moments[IDENTITY]))

    def _at_mean(self, kernels: Kernels) -> Kernels:
        entries = Entries({IDENTITY: kernels.moments[IDENTITY]})
        return Kernels(entries, kernels.widths, kernels.vertices)

    def __repr__(self) -> str:
        return f"{_bracket(self.parts[0], 3)}.at_mean()"


def as_objective(value: Any) -> Objective:
    """An objective as it is, or a number as a constant one."""
    if isinstance(value, Objective):
        return value
    if callable(value):
        raise TypeError(
            f"An objective combines with objectives and numbers, got {checks.brief(value)}. "
            "Call it, as in edge(), or wrap a function of the matrix in functional()."
        )
    if getattr(value, "requires_grad", False):
        raise ValueError(
            "A coefficient of an objective is a constant, but this one requires grad. Detach it, "
            "or to train it, multiply the value, as in beta * triangle()(W)."
        )
    return Sum([], checks.number("A coefficient of an objective", value))


def as_sum(value: Any) -> Sum:
    """Any objective or number, as a sum of terms that are not sums."""
    objective = as_objective(value)
    return objective if isinstance(objective, Sum) else Sum([(1.0, objective)], 0.0)


def add(left: Any, right: Any) -> Objective:
    """left + right."""
    left, right = as_sum(left), as_sum(right)
    return _simplest(Sum(left.terms + right.terms, left.constant + right.constant))


def multiply(left: Any, right: Any) -> Objective:
    """left·right."""
    for number, other in (as_sum(left), as_sum(right)), (as_sum(right), as_sum(left)):
        if not number.terms:
            terms = [(number.constant * scale, term) for scale, term in other.terms]
            return _simplest(Sum(terms, number.constant * other.constant))
    return Product(left, right)


def raise_to(base: Any, exponent: Any) -> Objective:
    """base ** exponent."""
    base, exponent = as_objective(base), as_objective(exponent)
    number, order = as_sum(base), as_sum(exponent)
    if order.terms:
        if not number.terms and number.constant <= 0:
            raise ValueError(f"The base of {base}**({exponent}) must be positive.")
        return Exponential(base, exponent)
    if number.terms and order.constant:
        return base if order.constant == 1 else Power(base, order.constant)
    if not number.constant and order.constant < 0:
        raise ValueError("An objective cannot be divided by 0.")
    return Sum([], math.pow(number.constant, order.constant))


def _simplest(total: Sum) -> Objective:
    is_one_term = [scale for scale, _ in total.terms] == [1] and not total.constant
    return total.parts[0] if is_one_term else total


def _bracket(objective: Objective, precedence: int) -> str:
    return repr(objective) if objective.precedence >= precedence else f"({objective!r})"


def _digits(number: float) -> str:
    return f"{number:.15g}"
