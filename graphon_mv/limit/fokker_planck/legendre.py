"""Densities on z ∈ [-1, 1] as piecewise polynomials, in a basis where diffusion is diagonal."""

import math
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
import torch
from scipy.special import roots_legendre
from torch import Tensor

from graphon_mv.checks import Array


@lru_cache(maxsize=64)
def gauss_rule(nodes: int) -> tuple[Tensor, Tensor]:
    """Gauss-Legendre nodes and weights."""
    z, weights = roots_legendre(nodes)
    return torch.from_numpy(z), torch.from_numpy(weights)


class Basis:
    """Orthonormal functions ψₖ with ∫ψⱼ′ψₖ′ = λₖδⱼₖ, for a density with kinks at ``cuts``.

    They are continuous, and on each *element* between cuts they are polynomials of degree below
    ``modes``, or less if it is short. They approach the eigenfunctions of diffusion between
    no-flux walls. A density is the row of its coefficients E ψₖ(Z), and each matrix here multiplies
    such rows from the right. *Legendre coefficients* are those of all elements, one after another.
    """

    def __init__(self, modes: int, cuts: tuple[float, ...]) -> None:
        self.modes, self.elements = modes, list(pairwise([-1.0, *cuts, 1.0]))
        self.counts = self.counts_for(modes)
        blocks = [_derivative(n) * 2 / (b - a) for (a, b), n in self._each()]
        #: From Legendre coefficients to those of the derivative within each element.
        self._derivative = torch.block_diag(*blocks).T
        low = self._low_powers()
        # The constant, and then a basis of the continuous functions that are orthogonal to it.
        ends = self._legendre_at_ends()
        constraints = torch.cat([low[:, :1].T, ends[1:-1:2] - ends[2::2]])
        rest = torch.linalg.qr(constraints.T, mode="complete").Q[:, len(constraints) :].T
        # Singular values of the derivative lose half the digits that eigenvalues of its square do.
        left, singular, _ = torch.linalg.svd(rest @ self._derivative, full_matrices=False)
        self.decay = torch.cat([singular.new_zeros(1), singular.flip(0) ** 2])
        #: To Legendre coefficients; its transpose leads back.
        self.to_legendre = torch.cat([low[:, :1].T / math.sqrt(2), (left.T @ rest).flip(0)])
        slopes = self.to_legendre @ self._derivative.T @ self.to_legendre.T
        #: To the total mass, and to E Z and E Z².
        self.mass, self.powers = (self.to_legendre @ low).split([1, 2], dim=1)
        self.mass[1:] = 0
        #: To the density at the two walls.
        self.at_walls = self.to_legendre @ ends[[0, -1]].T
        #: To E f′(Z) for f = ψ₀, ψ₁, …, z, z².
        self.all_slopes = padded(torch.column_stack([slopes, self.mass, 2 * self.powers[:, 0]]))
        self.all_slopes[:, 0] = 0  # No rounding in the total mass.
        #: The decay of a state, whose two integrals have none.
        self.state_decay = torch.cat([self.decay, self.decay.new_zeros(2)])
        #: Errors are measured as in the distribution function, where fine ripples count for little.
        self.error_weights = 1 / (1 + self.state_decay)
        #: From a column of Legendre coefficients to a state.
        self.to_state = padded(self.to_legendre)
        unexplained = torch.cat([self.powers, -torch.eye(2, dtype=torch.float64)])
        local_times = unexplained @ self.powers.new_tensor([[0.5, -0.5], [-0.25, -0.25]])
        #: From a state to E Z and E Z², and to L⁻ and L⁺ plus a constant, by Itô's formula.
        self.to_readings = torch.cat([padded(self.powers), local_times], dim=1)
        self._from: dict[int, Tensor] = {}
        self._tails: dict[int, Tensor] = {}
        self._masses: dict[int, tuple[Tensor, Tensor]] = {}

    def counts_for(self, modes: int) -> list[int]:
        """The polynomials on each element. A layer at its end needs the root of its length."""
        return [math.ceil(modes * max((b - a) / 2, 0.25) ** 0.5) for a, b in self.elements]

    def columns(self, first: list[int], last: list[int]) -> list[int]:
        """Where each element's degrees from ``first`` to below ``last`` are, among Legendre's."""
        starts = np.cumsum([0, *self.counts[:-1]]).tolist()
        return [k + d for k, a, b in zip(starts, first, last, strict=True) for d in range(a, b)]

    def legendre_at(self, z: Tensor) -> Tensor:
        """The elements' orthonormal Legendre polynomials at z, along a new last axis."""
        return torch.from_numpy(np.moveaxis(self._legendre_at(z.numpy()), 0, -1))

    def at(self, z: Tensor) -> Tensor:
        """To the density at points z."""
        return self.to_legendre @ self.legendre_at(z).T

    def slopes_at(self, z: Tensor, order: int = 1) -> Tensor:
        """ψₖ′, or a higher derivative, at points z, of shape (modes, points)."""
        return self.to_legendre @ self._derivative.matrix_power(order) @ self.legendre_at(z).T

    def slope_jumps(self) -> tuple[Tensor, Tensor]:
        """The cuts and then the two walls, and the jump of ψₖ′ at each, taken as 0 outside."""
        slopes = self.to_legendre @ self._derivative @ self._legendre_at_ends().T
        jumps = [slopes[:, 2::2] - slopes[:, 1:-1:2], slopes[:, :1], -slopes[:, -1:]]
        ends = [a for a, _ in self.elements[1:]] + [-1, 1]
        return slopes.new_tensor(ends), torch.cat(jumps, dim=1)

    def project(self, z: Tensor, weights: Tensor) -> Tensor:
        """The Legendre coefficients of atoms of shape (cells, atoms)."""
        rows = max(2**21 // (z.shape[1] * sum(self.counts)), 1)
        values, masses = z.numpy(), weights.numpy()
        sums = [
            np.einsum("kca,ca->kc", self._legendre_at(values[k : k + rows]), masses[k : k + rows])
            for k in range(0, len(values), rows)
        ]
        return torch.from_numpy(np.hstack(sums) if len(sums) > 1 else sums[0]).T

    def adopt(self, density: Tensor, old: "Basis") -> Tensor:
        """Rows of coefficients in another basis with the same cuts, in this one."""
        return density @ self.from_basis(old)[:-2, :-2]

    def from_basis(self, old: "Basis") -> Tensor:
        """The matrix that does so for whole states."""
        if old.modes not in self._from:
            shared = np.minimum(old.counts, self.counts).tolist()
            before, after = (
                b.to_legendre[:, b.columns([0] * len(shared), shared)] for b in (old, self)
            )
            matrix = torch.block_diag(before @ after.T, torch.eye(2, dtype=torch.float64))
            matrix[:, 0] = torch.eye(1, len(matrix))  # No rounding in the total mass.
            self._from[old.modes] = matrix
        return self._from[old.modes]

    def to_tails(self, lower: int) -> Tensor:
        """To each element's last two Legendre coefficients, and to those of ``lower`` modes."""
        if lower not in self._tails:
            columns = [
                column
                for counts in (self.counts, self.counts_for(lower))
                for column in self.columns([n - 2 for n in counts], counts)
            ]
            self._tails[lower] = padded(self.to_legendre[:, columns])
        return self._tails[lower]

    def rule(self, fewest: int, degree: float = math.inf) -> tuple[Tensor, Tensor]:
        """Gauss nodes and weights on each element: twice its polynomials, and ``fewest`` in all.

        Fewer do if they are exact for two ψₖ times a polynomial of this ``degree``.
        """
        nodes, weights = [], []
        for (a, b), n in self._each():
            z, w = gauss_rule(max(n + int(min(n, degree / 2)), fewest // len(self.elements)))
            nodes.append((a + b) / 2 + (b - a) / 2 * z)
            weights.append((b - a) / 2 * w)
        return torch.cat(nodes), torch.cat(weights)

    def to_masses(self, fewest: int) -> tuple[Tensor, Tensor]:
        """The nodes of a `rule`, and the matrix to the density's mass at each."""
        if fewest not in self._masses:
            nodes, weights = self.rule(fewest)
            self._masses = {fewest: (nodes, self.at(nodes) * weights)}
        return self._masses[fewest]

    @cached_property
    def quadrature(self) -> tuple[Tensor, Tensor]:
        """To the density at the nodes of a `rule`, and the rule's weights."""
        nodes, weights = self.rule(48)
        return self.at(nodes), weights

    def fading(self, steepness: float) -> Tensor:
        """A filter on Legendre coefficients, which falls smoothly from 1 in each element."""
        degrees = torch.cat([torch.arange(n, dtype=torch.float64) / (n - 1) for n in self.counts])
        return torch.special.erfc(steepness * (degrees - 0.68)) / math.erfc(-0.68 * steepness)

    def bin_masses(self, bins: int, singular: bool) -> Tensor:
        """To the probability of each of equal ``bins``.

        The series of a density that is ``singular`` on a wall rings everywhere, unless it is faded.
        """
        edges, masses = np.linspace(-1, 1, bins + 1), []
        for (a, b), n in self._each():
            integrals = np.polynomial.legendre.legint(np.diag(np.sqrt(np.arange(n) + 0.5)))
            local = np.clip((2 * edges - a - b) / (b - a), -1, 1)
            masses.append(
                np.diff(np.polynomial.legendre.legval(local, integrals)) * ((b - a) / 2) ** 0.5
            )
        fading = self.fading(5) if singular else 1
        return (self.to_legendre * fading) @ torch.from_numpy(np.concatenate(masses))

    def _legendre_at(self, z: Array) -> Array:
        if len(self.elements) == 1:
            return _polynomials(z, self.modes)
        owner = np.searchsorted([a for a, _ in self.elements[1:]], z)
        parts = [
            _polynomials(((2 * z - a - b) / (b - a)).clip(-1, 1), n)
            * ((owner == k) * math.sqrt(2 / (b - a)))
            for k, ((a, b), n) in enumerate(self._each())
        ]
        return np.concatenate(parts)

    def _each(self) -> list[tuple[tuple[float, float], int]]:
        return list(zip(self.elements, self.counts, strict=True))

    def _legendre_at_ends(self) -> Tensor:
        """`legendre_at` the left and right end of each element in turn, from within it."""
        ends = np.array([-1.0, 1.0])
        blocks = (_polynomials(ends, n).T * (2 / (b - a)) ** 0.5 for (a, b), n in self._each())
        return torch.block_diag(*map(torch.from_numpy, blocks))

    def _low_powers(self) -> Tensor:
        """The Legendre coefficients of 1, z and z², exactly: quadrature would lose digits."""
        blocks = []
        for (a, b), n in self._each():
            c, r, block = (a + b) / 2, (b - a) / 2, np.zeros((n, 3))
            block[:3] = [[1, c, c * c + r * r / 3], [0, r, 2 * c * r], [0, 0, 2 * r * r / 3]]
            blocks.append(block * np.sqrt(r / (np.arange(n) + 0.5))[:, None])
        return torch.from_numpy(np.concatenate(blocks))


basis_of = lru_cache(maxsize=32)(Basis)


def padded(matrix: Tensor, rows: int = 2) -> Tensor:
    """With rows of zeros added; by default for a state's two integrals, which act on nothing."""
    return torch.nn.functional.pad(matrix, (0, 0, 0, rows))


def _polynomials(z: Array, modes: int) -> Array:
    """The orthonormal Legendre polynomials eₖ at points z, along a new first axis."""
    values = np.empty((modes, *z.shape))
    values[0], values[1] = 0.5**0.5, 1.5**0.5 * z
    for k in range(2, modes):  # Bonnet's recurrence in place, which is faster than any library's.
        row = np.multiply(z, values[k - 1], out=values[k])
        row -= (k - 1) / math.sqrt(4 * (k - 1) ** 2 - 1) * values[k - 2]
        row *= math.sqrt(4 * k * k - 1) / k
    return values


def _derivative(modes: int) -> Tensor:
    """∫eⱼeₖ′."""
    k = torch.arange(modes, dtype=torch.float64)
    norms, lag = (k + 0.5).sqrt(), k - k[:, None]
    return 2 * norms[:, None] * norms * ((lag > 0) & (lag % 2 == 1))
