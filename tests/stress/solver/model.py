"""A problem as plain numbers: dX = (b - force(x, y) - V′(X)) dt + σ dB + dL⁻ - dL⁺, after Itô.

`Drift` and `Profile` are in units of the box: u is the entry, and G = U∘U and d, the mean of the
two degrees, belong to the graphon U, each moved and scaled so that the box becomes [0, 1].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import zip_longest

import numpy as np
from numba import njit
from numpy.polynomial import Polynomial
from scipy.special import xlogy


@dataclass(frozen=True)
class Energy:
    """R: motif densities, penalties on two of them, and the mean of a potential V of the entry."""

    edge: float = 0
    star: float = 0
    triangle: float = 0
    cycle: float = 0
    #: (κ, c) for κ(e - c)², and for κ(t - c)².
    edge_penalty: tuple = (0, 0)
    triangle_penalty: tuple = (0, 0)
    #: The terms of V: a multiple of the entropy, (κ, c) for κ(z - c)², (κ, a, b) for
    #: κ(z - a)²(z - b)², and (κ, c) for κ|z - c|.
    entropy: float = 0
    well: tuple = (0, 0)
    double_well: tuple = (0, 0, 0)
    kink: tuple = (0, 0)

    def motifs(self, e, s, t, c):
        """The value without V, from the densities of edges, 2-stars, triangles and 4-cycles."""
        (ke, e0), (kt, t0) = self.edge_penalty, self.triangle_penalty
        linear = self.edge * e + self.star * s + self.triangle * t + self.cycle * c
        return linear + ke * (e - e0) ** 2 + kt * (t - t0) ** 2

    def force(self, e, t, degrees, square, cube):
        """The derivative of `motifs`, from d(x) + d(y), Γ∘Γ and Γ∘Γ∘Γ."""
        (ke, e0), (kt, t0) = self.edge_penalty, self.triangle_penalty
        edge, triangle = self.edge + 2 * ke * (e - e0), self.triangle + 2 * kt * (t - t0)
        return edge + self.star * degrees + 3 * triangle * square + 4 * self.cycle * cube

    def potential(self, z):
        """V(z)."""
        value = self._polynomial()(z) + self.kink[0] * np.abs(z - self.kink[1])
        return value + self.entropy * (xlogy(z, z) + xlogy(1 - z, 1 - z)) if self.entropy else value

    def slope(self, z):
        """V′(z)."""
        value = self._polynomial().deriv()(z) + self.kink[0] * np.sign(z - self.kink[1])
        return value + self.entropy * np.log(z / (1 - z)) if self.entropy else value

    def smooth_terms(self):
        """V without its kink, for `smooth_slope`."""
        coefficients = self._polynomial().deriv().coef
        return (float(self.entropy), *np.pad(coefficients, (0, 4 - len(coefficients))))

    def _polynomial(self):
        (k, c), (kk, a, b) = self.well, self.double_well
        return k * Polynomial.fromroots([c, c]) + kk * Polynomial.fromroots([a, a, b, b])


@njit(cache=True, error_model="numpy")
def smooth_slope(terms, z):
    """V′ and V″ without the kink."""
    entropy, a, b, c, d = terms
    slope, curvature = a + z * (b + z * (c + z * d)), b + z * (2 * c + z * 3 * d)
    if entropy:
        return slope + entropy * np.log(z / (1 - z)), curvature + entropy / (z * (1 - z))
    return slope, curvature


@dataclass(frozen=True)
class Noise:
    """level·(1 + swing·sin(frequency·t)), with a new level after each of ``breaks``.

    It is σ(t), or the factor in time of a `Drift`.
    """

    levels: tuple
    breaks: tuple = ()
    swing: float = 0
    frequency: float = 0

    def level(self, t):
        return self.levels[sum(t >= moment for moment in self.breaks)]

    def factor(self, t):
        return 1 + self.swing * np.sin(self.frequency * t)


@dataclass(frozen=True)
class Drift:
    """b = width·schedule(t)·(plain(u) + G·square(u) + d·degree(u) + κ|u - c|)."""

    #: The coefficients of three polynomials, from the constant up, of degree 3 at most.
    plain: tuple = ()
    square: tuple = ()
    degree: tuple = ()
    #: (κ, c).
    bend: tuple = (0, 0)
    schedule: Noise = Noise((1,))

    def polynomial(self, square, degree):
        """The coefficients in u, given G and d."""
        columns = zip_longest(self.plain, self.square, self.degree, fillvalue=0)
        return [a + b * square + c * degree for a, b, c in columns]


@dataclass(frozen=True)
class Profile:
    """The factor polynomial(u)^power·(1 + coupling·d) by which σ differs from σ(t)."""

    polynomial: tuple = (1,)
    power: float = 1
    coupling: float = 0

    def __call__(self, u):
        return horner(self.polynomial, u) ** self.power


def horner(coefficients, u):
    """For arrays and tensors alike. u - u² is exactly 0 on both walls."""
    return reduce(lambda value, coefficient: value * u + coefficient, coefficients[::-1])


@njit(cache=True, error_model="numpy")
def added_drift(added, box, z):
    """b and ∂b/∂z, from one row of `Case.coefficients`."""
    a, b, c, d, bend, corner = added[0], added[1], added[2], added[3], added[4], added[5]
    width = box[1] - box[0]
    u = (z - box[0]) / width
    value = a + u * (b + u * (c + u * d)) + bend * abs(u - corner)
    return width * value, b + u * (2 * c + u * 3 * d) + bend * np.sign(u - corner)


@dataclass(frozen=True)
class Blocks:
    """A start that is constant on blocks. A Bernoulli start has ``values`` as probabilities."""

    values: list
    widths: tuple = (1.0,)
    bernoulli: bool = False


@dataclass(frozen=True)
class Function:
    """The start W(fold(x), fold(y)), where W is ``inside`` on ``region`` and else ``value``.

    Attributes
    ----------
    value, inside
        Symmetric functions with values in the box on the whole square.
    jumps, panels
        The labels at which W jumps, and further ones at which a quadrature should be cut.
    crossings
        For labels x, every y at which the edge of ``region`` may be met.
    fold
        A map that preserves Lebesgue measure, so that Γ is W's own limit at the folded labels.
    bernoulli
        Whether ``value`` is the probability of a 1, in place of the entry.
    """

    name: str
    value: Callable
    jumps: tuple = ()
    panels: tuple = ()
    region: Callable | None = None
    inside: Callable | None = None
    crossings: Callable | None = None
    fold: Callable = np.positive
    bernoulli: bool = False

    def __call__(self, x, y):
        x, y = self.fold(x), self.fold(y)
        if self.region is None:
            return self.value(x, y)
        return np.where(self.region(x, y), self.inside(x, y), self.value(x, y))

    def __repr__(self):
        return f"<{self.name}>"


@dataclass(frozen=True)
class Case:
    """A problem, the times to save, and the number of equal bins for the density."""

    energy: Energy
    start: Blocks | Function
    noise: Noise
    times: tuple
    box: tuple = (0.0, 1.0)
    bins: int = 0
    drift: Drift = Drift()
    profile: Profile = Profile()

    @property
    def width(self):
        return self.box[1] - self.box[0]

    @property
    def is_general(self):
        """Whether it is more than a gradient drift with the noise σ(t)."""
        return (self.drift, self.profile) != (Drift(), Profile())

    @property
    def objective(self):
        """R. Beside a `Drift` the jump of V′ counts as a part of b, so R leaves it out."""
        return self.energy if self.drift == Drift() else replace(self.energy, kink=(0, 0))

    @property
    def corner(self):
        """Where the whole drift has its jump or its kink, or else the lower wall."""
        (jump, at), (bend, unit) = self.energy.kink, self.drift.bend
        return at if jump else self.box[0] + self.width * unit * bool(bend)

    def coefficients(self, period, t, fields):
        """For each atom: the force, σ²/2 without its factor in u, and what `added_drift` reads.

        ``fields`` are those of `Labels.fields`. The levels are those at the time ``period``.
        """
        force, square, degree = fields if self.is_general else (fields[0], 0, 0)
        sigma, pace = (s.level(period) * s.factor(t) for s in (self.noise, self.drift.schedule))
        added = np.zeros((len(force), 6))
        for k, coefficient in enumerate(self.drift.polynomial(square, degree)):
            added[:, k] = pace * coefficient
        added[:, 4:] = pace * self.drift.bend[0], self.drift.bend[1]
        sigma = np.full(len(force), sigma * (1 + self.profile.coupling * degree))
        return force, sigma**2 / 2, added
