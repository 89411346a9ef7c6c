"""Densities on z ∈ [-1, 1] as polynomials, in the basis in which diffusion is diagonal."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from scipy.special import roots_legendre
from torch import Tensor

from graphon_mv.limit.deterministic.quadrature import adaptive_rule
from graphon_mv.objectives.features import Feature


def polynomials(z: Tensor, modes: int) -> Tensor:
    """The orthonormal Legendre polynomials eₖ at points z, of shape (points, modes)."""
    values = np.polynomial.legendre.legvander(z.numpy(), modes - 1)
    return torch.from_numpy(values * np.sqrt(np.arange(modes) + 0.5))


def project(z: Tensor, weights: Tensor, modes: int) -> Tensor:
    """E eₖ(Z) for atoms of shape (cells, atoms), of shape (cells, modes)."""
    rows = max(2**21 // (z.shape[1] * modes), 1)
    pieces = zip(z.split(rows), weights.split(rows), strict=True)
    return torch.cat([(polynomials(v, modes) * w[..., None]).sum(dim=1) for v, w in pieces])


@lru_cache(maxsize=64)
def gauss_rule(nodes: int) -> tuple[Tensor, Tensor]:
    """Gauss-Legendre nodes and weights."""
    z, weights = roots_legendre(nodes)
    return torch.from_numpy(z), torch.from_numpy(weights)


def positive_rule(z: Tensor, masses: Tensor, most: int = 16) -> tuple[Tensor, Tensor]:
    """Sorted atoms in [-1, 1] that share as many moments as they can with signed ``masses``.

    They are the longest Gauss rule of each row that stays inside, by Stieltjes' recurrence,
    padded with weight 0 to the shape of ``masses``.
    """
    points = torch.cat([z, z.new_tensor([-1, 1])])
    masses = torch.nn.functional.pad(masses, (0, 2))
    jacobi, valid = z.new_zeros(len(masses), most, most), torch.ones(len(masses), dtype=torch.bool)
    previous, current, link = masses * 0, masses * 0 + 1, z.new_zeros(len(masses))
    for k in range(most):
        centre = (masses * current**2) @ points
        # Either bound puts an atom on a wall (Radau's rule), which ends the recurrence.
        low, high = (points[-2:] - link[:, None] * previous[:, -2:] / current[:, -2:]).T
        valid &= low <= high
        jacobi[:, k, k - 1] = torch.where(valid, link, 0)
        jacobi[:, k, k] = torch.where(valid, centre.clamp(low, high), 1)
        valid &= (low < centre) & (centre < high)
        following = (points - centre[:, None]) * current - link[:, None] * previous
        link = (masses * following**2).sum(dim=1).sqrt()
        previous, current = current, following / link[:, None]
    nodes, vectors = torch.linalg.eigh(jacobi)
    padding = 0, len(z) - most
    return (
        torch.nn.functional.pad(nodes.clamp(-1, 1), padding, value=1),
        torch.nn.functional.pad(vectors[:, 0] ** 2, padding),
    )


class Basis:
    """Orthonormal polynomials ψₖ of degree below ``modes``, with ∫ψⱼ′ψₖ′ = λₖδⱼₖ.

    They approach the eigenfunctions of diffusion between no-flux walls. A density is the row of
    its coefficients E ψₖ(Z), and each matrix here multiplies such rows from the right.
    """

    def __init__(self, modes: int) -> None:
        k = torch.arange(modes, dtype=torch.float64)
        norms, lag = (k + 0.5).sqrt(), k - k[:, None]
        slopes = 2 * norms[:, None] * norms * ((lag > 0) & (lag % 2 == 1))
        # Singular values of the derivative lose half the digits that eigenvalues of its square do.
        _, singular, right = torch.linalg.svd(slopes[:-1, 1:])
        self.modes = modes
        self.decay = torch.cat([k[:1], singular.flip(0) ** 2])
        #: To coefficients in the Legendre polynomials; its transpose leads back.
        self.to_legendre = torch.block_diag(k.new_ones(1, 1), right.flip(0))
        #: To E ψₖ′(Z).
        self.slopes = self.to_legendre @ slopes @ self.to_legendre.T
        #: A Gauss rule with nodes to spare.
        self.rule = gauss_rule(max(2 * modes, 48))
        # 1, z and z² in Legendre polynomials, exactly: quadrature loses digits with many modes.
        low = k.new_tensor([[1, 0, 1 / 3], [0, 1, 0], [0, 0, 2 / 3]]) / norms[:3, None]
        #: To the total mass, and to E Z and E Z².
        self.mass, self.powers = (self.to_legendre[:, :3] @ low).split([1, 2], dim=1)

    def at(self, z: Tensor) -> Tensor:
        """To the density at points z."""
        return self.to_legendre @ polynomials(z, self.modes).T

    def bin_masses(self, bins: int) -> Tensor:
        """To the probability of each of equal ``bins``."""
        edges = np.linspace(-1, 1, bins + 1)
        integrals = np.polynomial.legendre.legint(np.diag(np.sqrt(np.arange(self.modes) + 0.5)))
        masses = np.diff(np.polynomial.legendre.legval(edges, integrals))
        return self.to_legendre @ torch.from_numpy(masses)


basis_of = lru_cache(maxsize=32)(Basis)


class Transport:
    """The matrices of a drift -Σₖ DₖF·φₖ′(x), for x = centre + radius·z.

    Attributes
    ----------
    moments : tensor of shape (modes, features)
        To Mₖ = E φₖ(X), for the identity and then the ``entrywise`` features.
    rates : list of tensors of shape (modes, modes + 2)
        For each feature, to E[b·f′(Z)] for f = ψ₀, ψ₁, …, z, z², where b = -φₖ′/radius.
    """

    def __init__(
        self, basis: Basis, entrywise: Sequence[Feature], box: tuple[float, float], accuracy: float
    ) -> None:
        centre, radius = (box[0] + box[1]) / 2, (box[1] - box[0]) / 2
        mean = basis.powers[:, :1]
        moments = [(centre * basis.mass + radius * mean)[:, 0]]
        self.rates = [torch.column_stack([basis.slopes, basis.mass, 2 * mean]) / -radius]
        for feature in entrywise:
            z, weights = feature_rule(feature, box, basis.modes, accuracy)
            x = (centre + radius * z).clamp(*box)
            at_nodes = basis.at(z)
            tests = torch.column_stack([at_nodes.T @ basis.slopes, torch.ones_like(z), 2 * z])
            moments.append(at_nodes @ (weights * feature(x)))
            self.rates.append((at_nodes * (weights * feature.slope(x) / -radius)) @ tests)
            self.rates[-1][:, 0] = 0  # No rounding in the total mass.
        self.moments = torch.stack(moments, dim=1)


def feature_rule(
    feature: Feature, box: tuple[float, float], modes: int, accuracy: float
) -> tuple[Tensor, Tensor]:
    """Nodes z and weights for φ′ times polynomials of degree 2·modes; φ′ may jump."""
    centre, radius = (box[0] + box[1]) / 2, (box[1] - box[0]) / 2

    def slope(angles: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(centre - radius * np.cos(np.pi * angles)).clamp(*box)
        return feature.slope(x).numpy() * np.sin(np.pi * angles)

    size = np.abs(slope(np.linspace(0, 1, 66)[None, 1:-1])).mean()
    if not np.isfinite(size):
        raise ValueError(
            f"objective has a term, {feature}, whose slope is not finite on box={box}."
        )
    angles, weights = adaptive_rule(slope, 1, modes + 8, accuracy * size, f"The slope of {feature}")
    angles = np.pi * angles[0]
    return torch.from_numpy(-np.cos(angles)), torch.from_numpy(np.pi * weights[0] * np.sin(angles))
