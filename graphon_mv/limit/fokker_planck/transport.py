"""The matrices by which the drift acts on a density's coefficients."""

from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import UndefinedError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.quadrature import adaptive_rule
from graphon_mv.limit.fokker_planck.legendre import Basis, padded
from graphon_mv.objectives.features import Feature


class Transport:
    """The drift -Σₖ DₖF·φₖ′(x), for x = centre + radius·z, on a row of a state.

    Attributes
    ----------
    moments : tensor of shape (modes + 2, features)
        To Mₖ = E φₖ(X).
    rates : list of tensors of shape (modes + 2, modes + 2)
        For each feature, to E[b·f′(Z)] for f = ψ₀, ψ₁, …, z, z², where b = -φₖ′/radius.
    """

    def __init__(self, classes: CellClasses, basis: Basis, accuracy: float) -> None:
        self._classes, self._basis, self._accuracy = classes, basis, accuracy
        box = classes.problem.box
        self._centre, self._radius = centre, radius = sum(box) / 2, classes.problem.width / 2
        self.moments, rate = _of_identity(basis, centre, radius)
        self.rates = [rate]
        for feature in classes.field.entrywise:
            z, x, at_nodes = self._rule(feature.slope, str(feature))
            moment = padded((at_nodes @ feature(x))[:, None])
            self.moments = torch.cat([self.moments, moment], dim=1)
            tests = slopes_of_tests(basis, z)
            self.rates.append(padded((at_nodes * (feature.slope(x) / -radius)) @ tests))

    @cached_property
    def wall_moments(self) -> Tensor:
        """φₖ at the walls, of shape (2, features)."""
        walls = self.moments.new_tensor(self._classes.problem.box)
        return torch.stack([phi(walls) for phi in self._classes.field.features], dim=1)

    def to_mean_of(self, feature: Feature) -> Tensor:
        """From a density's coefficients to E φ(X), for any feature."""
        features = self._classes.field.features
        if feature in features:
            return self.moments[:-2, features.index(feature)]
        _, x, at_nodes = self._rule(feature, str(feature))
        return at_nodes @ feature(x)

    def _rule(
        self, function: Callable[[Tensor], Tensor], name: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Nodes z and x, and the weighted basis there, to integrate ``function`` times two ψₖ."""
        box, basis = self._classes.problem.box, self._basis

        def x_at(angles: Array) -> Tensor:
            x = self._centre - self._radius * np.cos(np.pi * angles)
            return torch.from_numpy(x).clamp(*box)

        def integrand(angles: Array) -> Array:
            return function(x_at(angles)).detach().numpy() * np.sin(np.pi * angles)

        # Panels crowd towards the ends of each element as its polynomials' zeros do, and also end
        # wherever the slope does something.
        cuts = [(self._classes.kinks.edges - self._centre) / self._radius]
        for (a, b), count in zip(basis.elements, basis.counts, strict=True):
            cuts.append((a + b) / 2 - (b - a) / 2 * np.cos(np.linspace(0, np.pi, count + 9)))
        edges = np.unique((np.arccos(-np.concatenate(cuts).clip(-1, 1)) / np.pi).round(14))
        size = np.abs(integrand((edges[None, 1:] + edges[:-1]) / 2)).mean()
        if not np.isfinite(size):
            raise UndefinedError(f"The term {name} or its slope is not finite on box={box}.")
        angles, weights = (
            part[0] for part in adaptive_rule(integrand, 1, edges, self._accuracy * size, name)
        )
        z = torch.from_numpy(-np.cos(np.pi * angles))
        weights = np.pi * weights * np.sin(np.pi * angles)
        return z, x_at(angles), basis.at(z) * torch.from_numpy(weights)


def slopes_of_tests(basis: Basis, z: Tensor) -> Tensor:
    """f′(z) for f = ψ₀, ψ₁, …, z, z², of shape (points, modes + 2)."""
    slopes = torch.column_stack([basis.slopes_at(z).T, torch.ones_like(z), 2 * z])
    slopes[:, 0] = 0  # No rounding in the total mass.
    return slopes


@lru_cache(maxsize=32)
def _of_identity(basis: Basis, centre: float, radius: float) -> tuple[Tensor, Tensor]:
    moment = torch.add(centre * basis.mass, basis.powers[:, :1], alpha=radius)
    return padded(moment), basis.all_slopes / -radius
