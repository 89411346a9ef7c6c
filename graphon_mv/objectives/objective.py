"""What every objective is: Rₙ(W) = F(φ₁(W), …, φₖ(W)), and the algebra of such functions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from graphon_mv import checks, parameters
from graphon_mv.graphons.convert import GraphonLike
from graphon_mv.objectives.arguments import as_tensors, require_defined
from graphon_mv.objectives.evaluation import Entries, Kernels, Partials, Weight, distinct
from graphon_mv.objectives.features import IDENTITY, Feature
from graphon_mv.tensors import plain_torch

#: The variance of a product of independent estimates grows with each factor. Past this many, the
#: exact value is used.
_MOST_ESTIMATES = 4
_COEFFICIENT = "A coefficient of an objective"


class Objective(ABC):
    """A function R(W) = F(φ₁(W), …, φₖ(W)) of a graphon, each feature φ applied entrywise.

    Objectives combine with ``+ - * / **``, among themselves and with numbers, which may be tensors
    that require grad. A subclass gives `features`, `evaluate`, `add_partials` and a ``repr``.
    """

    #: The distinct features φₖ.
    features: tuple[Feature, ...] = (IDENTITY,)
    #: The objectives that this one is built from.
    parts: tuple["Objective", ...] = ()
    #: How tightly the printed formula binds: 0 for a sum, 1 a product, 2 a power, 3 a call.
    precedence = 3

    __array_ufunc__ = None  # NumPy scalars on the left then defer to our operators.

    @abstractmethod
    def evaluate(self, kernels: Kernels) -> Tensor:
        """F(M), of shape (..., 1, 1)."""

    @abstractmethod
    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        """Add ``weight`` times each symmetric DₖF(M) to ``partials``."""

    @parameters.read_by(parameters.FOLLOWED, unless_set=True)
    @plain_torch()
    def __call__(self, graphon: GraphonLike) -> Tensor:
        """R(W) in float64, for any form of graphon or a stack of shape (..., n, n).

        A tensor keeps its device. Autograd follows it, and every tensor in R itself.
        """
        matrix, widths = as_tensors(graphon)
        value = self.value_at(Entries({IDENTITY: matrix}), widths)
        if matrix.requires_grad and not value.requires_grad:  # As for 0 * triangle().
            value = value + 0 * matrix[..., 0, 0]
        return require_defined(value, self, matrix)

    @parameters.read_by(parameters.FOLLOWED, unless_set=True)
    @plain_torch()
    def derivative(self, graphon: GraphonLike) -> Tensor:
        """DR(W) = n²·∇Rₙ(W), symmetrised, as a float64 tensor in the shape of W.

        On unequal blocks the gradient is divided by wᵢwⱼ instead.
        """
        matrix, widths = as_tensors(graphon)
        partials = self.partials_at(Entries({IDENTITY: matrix}), widths)
        slopes = partials.derivative(matrix).expand_as(matrix)
        return require_defined(slopes.add(slopes.mT).mul_(0.5).contiguous(), self, matrix)

    def at_mean(self) -> "Objective":
        """The same R, which the limit engines evaluate at Γ: the drift is -DR(Γ).

        That is the poster's equation, but for an entrywise term it is not the limit of PNSGD.
        """
        return AtMean(self)

    def complement(self) -> "Objective":
        """R at 1 - W: for the triangle, the density of three vertices with no edge among them."""
        return Complement(self)

    def value_at(self, moments: Mapping[Feature, Tensor], widths: Tensor | None) -> Tensor:
        """F(M) for feature kernels of shape (..., m, m) on ``widths``, equal if None."""
        return self.evaluate(Kernels(moments, widths))[..., 0, 0]

    def partials_at(self, moments: Mapping[Feature, Tensor], widths: Tensor | None) -> Partials:
        """The symmetric DₖF(M) by feature, each broadcastable to (..., m, m)."""
        kernels, partials = Kernels(moments, widths), Partials()
        self.add_partials(kernels, 1.0, partials)
        for feature in self.features:
            if feature not in partials:
                partials[feature] = kernels.like.new_zeros((1, 1))
        return partials

    def check_box(self, lo: float, hi: float) -> None:
        """Refuse a box on which a feature or its slope is not finite."""
        for feature in self.features:
            if feature is not IDENTITY:
                feature.check_box(lo, hi)
        for part in self.parts:
            part.check_box(*((1 - hi, 1 - lo) if isinstance(self, Complement) else (lo, hi)))

    def walk(self) -> Iterator["Objective"]:
        """This objective and all that it is built from."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def __add__(self, other: Any) -> "Objective":
        return add(self, other)

    def __radd__(self, other: Any) -> "Objective":
        return add(other, self)

    def __sub__(self, other: Any) -> "Objective":
        return self + -as_objective(other)

    def __rsub__(self, other: Any) -> "Objective":
        return add(other, -self)

    def __mul__(self, other: Any) -> "Objective":
        return multiply(self, other)

    def __rmul__(self, other: Any) -> "Objective":
        return multiply(other, self)

    def __truediv__(self, other: Any) -> "Objective":
        return self * raise_to(other, -1)

    def __rtruediv__(self, other: Any) -> "Objective":
        return multiply(other, self**-1)

    def __pow__(self, other: Any) -> "Objective":
        return raise_to(self, other)

    def __rpow__(self, other: Any) -> "Objective":
        return raise_to(other, self)

    def __neg__(self) -> "Objective":
        return self * -1

    def __pos__(self) -> "Objective":
        return self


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


class Scaled(_Combination):
    """c·R, for a tensor c that requires grad, and that is read anew at each use."""

    precedence = 1

    def __init__(self, coefficient: Tensor, objective: Objective) -> None:
        super().__init__(objective)
        self.coefficient = coefficient

    @property
    def scale(self) -> float:
        """The present value of c."""
        return checks.number(_COEFFICIENT, parameters.reader().read(self.coefficient))

    def evaluate(self, kernels: Kernels) -> Tensor:
        return self.parts[0].evaluate(kernels) * self._weight(kernels)

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        self.parts[0].add_partials(kernels, weight * self._weight(kernels), partials)

    def _weight(self, kernels: Kernels) -> Weight:
        if not parameters.reader().follows:
            return self.scale
        return parameters.as_tensor(self.coefficient).to(kernels.like).view(1, 1)

    def __repr__(self) -> str:
        return f"{_digits(self.scale)}*{_bracket(self.parts[0], 1)}".removesuffix("*1")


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


class Complement(Objective):
    """R(1 - W). Each feature φ becomes φ(1 - x), but 1 - X needs only the identity's kernel."""

    def __init__(self, objective: Objective) -> None:
        self.parts = (objective,)
        self._outer = {f: f if f is IDENTITY else f.reflected() for f in objective.features}
        self.features = distinct(self._outer.values())

    def complement(self) -> Objective:
        return self.parts[0]

    def evaluate(self, kernels: Kernels) -> Tensor:
        return self.parts[0].evaluate(self._reflected(kernels))

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        inner = Partials()
        self.parts[0].add_partials(self._reflected(kernels), weight, inner)
        for feature, partial in inner.items():
            partials.add(self._outer[feature], -1.0 if feature is IDENTITY else 1.0, partial)

    def _reflected(self, kernels: Kernels) -> Kernels:
        moments = {inner: kernels.moments[outer] for inner, outer in self._outer.items()}
        if IDENTITY in moments:
            moments[IDENTITY] = 1 - moments[IDENTITY]
        return Kernels(moments, kernels.widths, kernels.vertices)

    def __repr__(self) -> str:
        return f"{_bracket(self.parts[0], 3)}.complement()"


_ONE = Sum([], 1.0)


def as_objective(value: Any) -> Objective:
    """An objective as it is, or a number as a constant one."""
    if isinstance(value, Objective):
        return value
    if callable(value):
        raise TypeError(
            f"An objective combines with objectives and numbers, got {checks.brief(value)}. "
            "Call it, as in edge(), or wrap a function of the matrix in functional()."
        )
    number = checks.number(_COEFFICIENT, value)
    return Scaled(value, _ONE) if parameters.held_by(value) else Sum([], number)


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
    left, right = as_objective(left), as_objective(right)
    for number, factor in (as_sum(left), right), (as_sum(right), left):
        (scale, term), *rest = number.terms
        if isinstance(term, Scaled) and term.parts == (_ONE,) and not (rest or number.constant):
            return scale * Scaled(term.coefficient, factor)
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
